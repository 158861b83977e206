"""What a fit found odd in its training rows and did about it, as a group of its tree and as a table."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool, Float

from pfr_numpyro.estimators.regression_samples import Samples
from pfr_numpyro.estimators.row_report import rows_and_cells, rows_group

WRONG_PROBABILITY = 0.5


def training_group(
    samples: Samples, wrong: Float[np.ndarray, "sample *column"], rows: pd.Index
) -> xr.Dataset:
    """``wrong`` is the probability that each sample's response is wrong."""
    by_sample = {
        "first_row": samples.first_rows,
        "distance": samples.distance,
        "weight": samples.weights,
        "carries_factor": samples.carries_factor,
        "wrong_probability": np.where(np.isnan(samples.y), np.nan, wrong),
    }
    by_row = {name: values[samples.of_row] for name, values in by_sample.items()}
    return rows_group(by_row, np.argwhere(samples.gross_cells).T, rows)


def training_table(group: xr.Dataset, columns: pd.Index, responses: pd.Index | None) -> pd.DataFrame:
    rows, cells = rows_and_cells(group, columns)
    first, weight, wrong = (group[name].values for name in ("first_row", "weight", "wrong_probability"))
    named = {}
    if responses is not None and wrong.ndim == 2:
        named["wrong_responses"] = labels_by_row(wrong > WRONG_PROBABILITY, responses)
        wrong = np.fmax.reduce(wrong, axis=1)
    repeats = np.bincount(first)[first]
    findings = {
        "averaged with its repeats": repeats > 1,
        "wild cells made gaps": cells.any(axis=1),
        "wild row weighted down": weight < 1,
        "response taken as wrong": wrong > WRONG_PROBABILITY,
        "carries a factor, kept": group["carries_factor"].values,
    }
    found = np.column_stack([*findings.values()])
    table = {
        "outlier": found[:, 1:].any(axis=1),
        "action": ["; ".join(names) for names in labels_by_row(found, pd.Index(findings))],
        "n_repeats": repeats,
        "first_repeat": rows.to_flat_index()[first],
        "wild_columns": labels_by_row(cells, columns),
        "distance": group["distance"].values,
        "weight": weight,
        "carries_factor": group["carries_factor"].values,
        "wrong_probability": wrong,
    }
    return pd.DataFrame(table | named, index=rows)


def labels_by_row(cells: Bool[np.ndarray, "n p"], labels: pd.Index) -> list[list[Any]]:
    """The labels of each row's marked cells."""
    listed: list[list[Any]] = [[] for _ in cells]
    for row in np.flatnonzero(cells.any(axis=1)):
        listed[row] = labels[cells[row]].tolist()
    return listed


def count_findings(table: pd.DataFrame) -> dict[str, int]:
    """From ``training_table``."""
    return {
        "rows averaged as repeats": int((table["n_repeats"] > 1).sum()),
        "wild cells made gaps": int(table["wild_columns"].map(len).sum()),
        "wild rows weighted down": int((table["weight"] < 1).sum()),
        "responses taken as wrong": int((table["wrong_probability"] > WRONG_PROBABILITY).sum()),
        "rows that carry a factor": int(table["carries_factor"].sum()),
    }
