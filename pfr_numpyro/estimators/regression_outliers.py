"""What a fit found odd in its training rows and did about it, as a group of its tree and as a table."""

import contextlib
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool, Float

from pfr_numpyro.estimators.labels import coordinate, decode_labels, encode_labels
from pfr_numpyro.estimators.regression_samples import Samples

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
    variables: dict[str, Any] = {
        name: (("row", "response")[: values.ndim], values[samples.of_row])
        for name, values in by_sample.items()
    }
    cells = zip(("cell_row", "cell_feature"), np.nonzero(samples.gross_cells), strict=True)
    variables |= {name: ("cell", positions) for name, positions in cells}
    group = xr.Dataset(variables, {"row": coordinate(rows)})
    with contextlib.suppress(TypeError):  # Labels of a type that cannot be saved come back as text.
        group.attrs = {"rows": encode_labels(rows), "row_levels": encode_labels(rows.names)}
    return group


def training_table(group: xr.Dataset, columns: pd.Index, responses: pd.Index | None) -> pd.DataFrame:
    rows = pd.Index(group["row"].values)
    if "rows" in group.attrs:
        rows, names = decode_labels(group.attrs["rows"]), decode_labels(group.attrs["row_levels"])
        rows = rows.set_names(list(names)) if len(names) == rows.nlevels else rows
    first, weight, wrong = (group[name].values for name in ("first_row", "weight", "wrong_probability"))
    named = {}
    if responses is not None and wrong.ndim == 2:
        named["wrong_responses"] = labels_by_row(wrong > WRONG_PROBABILITY, responses)
        wrong = np.fmax.reduce(wrong, axis=1)
    cells = np.zeros((len(rows), len(columns)), bool)
    cells[group["cell_row"].values, group["cell_feature"].values] = True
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
