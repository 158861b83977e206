"""From a covariance's training table to the rows that are fitted, and the report of what was left out."""

import json
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool, Float, Int

from pfr_numpyro.covariance.weights import thin_rows
from pfr_numpyro.estimators.inputs import Table, name_some
from pfr_numpyro.estimators.labels import decode_labels, encode_labels
from pfr_numpyro.estimators.regression_design import read_column
from pfr_numpyro.estimators.regression_outliers import labels_by_row
from pfr_numpyro.estimators.row_report import rows_and_cells, rows_group
from pfr_numpyro.estimators.scaling import Scaling, fit_scaling
from pfr_numpyro.run.hosts import Hosts
from pfr_numpyro.spectral.outliers import Screen
from pfr_numpyro.spectral.repeats import find_repeats
from pfr_numpyro.spectral.tails import screen_beyond_tails

# A variance is the square of a scale, and must itself be a normal floating-point number.
SCALE_RANGE = (1e-150, 1e150)
FEWEST_ROWS = 2


class Training(NamedTuple):
    """``weights`` are the powers of the rows' likelihoods, and zero for a row that is left out.

    Of rows that repeat each other, ``first_row`` is the one that counts: the first of the heaviest.
    ``table`` and ``cells`` have this process's ``own`` columns, and ``columns`` labels all the ``hosts``.
    """

    table: Table
    weights: Float[np.ndarray, " n"]
    first_row: Int[np.ndarray, " n"]
    cells: Bool[np.ndarray, "n p"]
    distance: Float[np.ndarray, " n"]
    wild: Bool[np.ndarray, " n"]
    carries_factor: Bool[np.ndarray, " n"]
    hosts: Hosts
    own: slice
    columns: pd.Index | None

    @property
    def fitted(self) -> Bool[np.ndarray, " n"]:
        return self.weights > 0

    @property
    def values(self) -> Float[np.ndarray, "fitted p"]:
        """The fitted rows, with gaps for gross cells."""
        if self.fitted.all() and not self.cells.any():
            return self.table.values
        return np.where(self.cells, np.nan, self.table.values)[self.fitted]

    def scaling(self, standardize: bool) -> Scaling:
        """Of all hosts' columns, about their weighted means."""
        with self.hosts.failing_together():
            scaling = self._own_scaling()
        scaling = Scaling._make(map(self.hosts.join, scaling))
        return scaling if standardize else scaling.in_common_units()

    def scaled(self, scaling: Scaling) -> Float[np.ndarray, "fitted varying"]:
        return Scaling._make(values[self.own] for values in scaling).apply(self.values)

    def _own_scaling(self) -> Scaling:
        """Or an error that names the columns whose variance cannot be estimated."""
        values, labels, weights = self.values, self.table.labels, self.weights[self.fitted]
        observed = ~np.isnan(values)
        if (scarce := observed.sum(axis=0) < 2).any():
            among = "" if self.fitted.all() else f" in the {len(values)} rows that are fitted"
            raise ValueError(
                f"Column {name_some(labels[scarce])} of X has fewer than two values{among}. Drop it."
            )
        scaling = fit_scaling(values)
        if not scaling.varies.any():
            raise ValueError("Every column of X is constant, so there is no covariance to estimate.")
        extreme = (scaling.scale < SCALE_RANGE[0]) | (scaling.scale > SCALE_RANGE[1])
        if extreme.any():
            names = name_some(labels[extreme])
            raise ValueError(f"The variance of column {names} is beyond floating point. Change its units.")
        if (weights == 1).all():
            return scaling
        shift = weights @ np.nan_to_num(values - scaling.center) / (weights @ observed)
        return scaling._replace(center=scaling.center + shift)

    def group(self) -> xr.Dataset:
        names = ("first_row", "distance", "wild", "carries_factor")
        by_row = {name: getattr(self, name) for name in names} | {"weight": self.weights}
        cells = self.hosts.join((np.argwhere(self.cells) + np.array([0, self.own.start])).T)
        return rows_group(by_row, cells, self.table.row_labels)


def read_weights(sample_weight: Any, half_life: float | None, table: Table) -> Float[np.ndarray, " n"]:
    """Their product, if both are given, with a largest weight of one."""
    weights = np.ones(len(table.values))
    if sample_weight is not None:
        if np.asarray(sample_weight).ndim != 1:
            raise ValueError("sample_weight must hold one number for each row of X.")
        given = read_column(sample_weight, table, "sample_weight")
        weights = pd.to_numeric(given, errors="coerce").to_numpy(float, na_value=np.nan)
        if (bad := ~(np.isfinite(weights) & (weights >= 0))).any():
            rows = name_some(table.row_labels[bad])
            raise ValueError(
                f"sample_weight must be a finite number of at least zero, and is not in row {rows}."
            )
        if not weights.any():
            raise ValueError("Every sample_weight is zero, so there is no row to fit.")
    if half_life is not None:
        dated = isinstance(table.rows, pd.DatetimeIndex | pd.PeriodIndex)
        if dated and not table.row_labels.is_monotonic_increasing:
            raise ValueError("half_life counts back from the last row, but X's dates do not rise. Sort them.")
        ages = np.flatnonzero(weights)[-1] - np.arange(len(weights))
        weights = weights * 0.5 ** (np.maximum(ages, 0) / half_life)
    return weights / weights.max()


def prepare_training(table: Table, weights: Float[np.ndarray, " n"], robust: bool, hosts: Hosts) -> Training:
    """Count each repeat once, thin the light rows, and screen the rest.

    Rows repeat each other if all hosts find so, and a row is wild if any does.
    """
    (n, width), present, columns = table.values.shape, np.flatnonzero(weights), _all_columns(table, hosts)
    varies = fit_scaling(table.values[present]).varies if robust else np.zeros(width, bool)
    first_row, sample = np.arange(n), np.arange(len(present))
    if varies.any():
        X = table.values[np.ix_(present, varies)]
        sample = find_repeats(X, np.full(len(X), np.nan), np.zeros(len(X), int))
    first_row[present] = (
        pd.Series(weights[present], present).groupby(hosts.gather(sample)).transform("idxmax")
    )
    weights = thin_rows(weights * (first_row == np.arange(n)), int(sum(hosts.gather(width))))
    rows = np.flatnonzero(weights)
    if len(rows) < FEWEST_ROWS:
        raise ValueError(
            f"The weights leave {len(rows)} effective row, and a covariance needs {FEWEST_ROWS}. "
            "Use a longer half_life, or more even weights."
        )
    cells, *by_row = Screen.blank(n, width)
    if varies.any():
        cells[np.ix_(rows, varies)], *found = screen_beyond_tails(table.values[np.ix_(rows, varies)])
        for values, screened in zip(by_row, found, strict=True):
            values[rows] = screened
    distances, trust, carriers = (np.array(hosts.gather(values)) for values in by_row)
    wild = (trust < 1).any(axis=0)
    weights[wild] = 0
    findings = first_row, cells, distances.mean(axis=0), wild, carriers.any(axis=0)
    return Training(table, weights / weights[weights > 0].mean(), *findings, hosts, hosts.own(width), columns)


def _all_columns(table: Table, hosts: Hosts) -> pd.Index | None:
    """The labels of every process's columns, once their rows are known to agree."""
    if hosts.size == 1:
        return table.columns
    if len({str(rows) for rows in hosts.gather(json.dumps([*map(str, table.row_labels)]))}) > 1:
        raise ValueError("Every process must have the same rows, in the same order.")
    parts = hosts.gather(encode_labels([] if table.columns is None else table.columns))
    first, *others = labels = [decode_labels(str(text)) for text in parts]
    if not all(map(len, labels)):
        return None
    if (columns := first.append(others)).has_duplicates:
        raise ValueError(
            f"Column {name_some(columns[columns.duplicated()])} is given twice among the processes."
        )
    return columns


def training_table(group: xr.Dataset, columns: pd.Index) -> pd.DataFrame:
    rows, cells = rows_and_cells(group, columns)
    first, weight, wild = (group[name].values for name in ("first_row", "weight", "wild"))
    is_repeat = first != np.arange(len(rows))
    findings = {
        "repeat left out": is_repeat,
        "left out for its low weight": (weight == 0) & ~is_repeat & ~wild,
        "wild cells made gaps": cells.any(axis=1),
        "wild row left out": wild,
        "carries a factor, kept": group["carries_factor"].values,
    }
    found = np.column_stack([*findings.values()])
    table = {
        "outlier": found[:, 2:].any(axis=1),
        "action": ["; ".join(names) for names in labels_by_row(found, pd.Index(findings))],
        "n_repeats": np.bincount(first)[first],
        "first_repeat": rows.to_flat_index()[first],
        "wild_columns": labels_by_row(cells, columns),
        "distance": group["distance"].values,
        "weight": weight,
        "carries_factor": group["carries_factor"].values,
    }
    return pd.DataFrame(table, index=rows)


def count_left_out(group: xr.Dataset) -> dict[str, int]:
    """From ``Training.group``."""
    repeats, wild = (
        int((group["first_row"].values != np.arange(group.sizes["row"])).sum()),
        int(group["wild"].sum()),
    )
    return {
        "repeats left out": repeats,
        "light rows left out": int((group["weight"] == 0).sum()) - repeats - wild,
        "wild cells made gaps": group.sizes["cell"],
        "wild rows left out": wild,
        "rows that carry a factor": int(group["carries_factor"].sum()),
    }
