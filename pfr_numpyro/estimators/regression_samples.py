"""From a regression's training rows to its samples: repeats are averaged, and gross errors are found."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array

from pfr_numpyro.estimators.inputs import Table, name_some
from pfr_numpyro.estimators.regression_design import read_column
from pfr_numpyro.spectral.gross_values import column_medians
from pfr_numpyro.spectral.outliers import Screen, screen
from pfr_numpyro.spectral.repeats import find_repeats

# Ties in y within named groups mark repeats if at most this share of them could be chance, or if at most this
# share of the groups' pairs of rows are not tied.
CHANCE_SHARE = 0.1

type Codes = Int[np.ndarray, " n"]


class Samples(NamedTuple):
    """The observations that a fit is given, each the mean of its rows. ``values`` has NaN for gross cells.

    ``groups`` has a 0/1 column for each group with a random effect.
    """

    values: Float[np.ndarray, "sample feature"]
    y: Float[np.ndarray, " sample"]
    groups: Float[np.ndarray, "sample g"]
    distance: Float[np.ndarray, " sample"]
    weights: Float[np.ndarray, " sample"]
    carries_factor: Bool[np.ndarray, " sample"]
    of_row: Codes
    gross_cells: Bool[np.ndarray, "n feature"]

    @property
    def first_rows(self) -> Int[np.ndarray, " sample"]:
        return np.unique(self.of_row, return_index=True)[1]

    @property
    def ordinary(self) -> Bool[np.ndarray, " sample"]:
        return self.weights == 1

    def scan_variance(
        self, rows: Float[np.ndarray, "n feature"], coef: Float[np.ndarray, " feature"]
    ) -> float:
        """What one scan's noise adds to the variance of a prediction, beyond that of the averaged samples."""
        counts = np.bincount(self.of_row)
        if not (freedom := (counts - 1) @ self.ordinary):
            return 0.0
        scatter = np.nan_to_num(np.where(self.gross_cells, np.nan, rows) - self.values[self.of_row]) @ coef
        return float(scatter**2 @ self.ordinary[self.of_row] / freedom * (1 - np.mean(1 / counts)))


def read_groups(groups: Any, table: Table) -> Codes | None:
    if groups is None:
        return None
    labels = read_column(groups, table, "groups")
    if labels.isna().any():
        rows = table.row_labels[labels.isna().to_numpy()]
        raise ValueError(f"groups is missing in row {name_some(rows)}. Give every row a group.")
    return pd.factorize(labels)[0]


def gather_samples(
    rows: Float[np.ndarray, "n feature"],
    y: Float[np.ndarray, " n"],
    groups: Codes | None,
    screened: Bool[np.ndarray, " feature"],
    robust: bool,
) -> Samples:
    """Only the ``screened`` columns can show a repeat or hold a gross cell, and only in a ``robust`` fit."""
    of_row = pd.factorize(_sample_of_each_row(rows[:, screened], y, groups, robust))[0]
    values, sample_y = _average(rows, of_row), pd.Series(y).groupby(of_row).first().to_numpy()
    found = screen(values[:, screened], sample_y) if robust else Screen.blank(len(values), screened.sum())

    gross_cells = np.zeros(rows.shape, bool)
    gross_cells[:, screened] = found.cells[of_row]
    if (columns := gross_cells.any(axis=0)).any():
        # Of a sample's scans, only those that made its mean gross lose the cell.
        center = column_medians(values[:, columns])
        gross_cells[:, columns] &= (
            np.abs(rows[:, columns] - center) >= np.abs(values[:, columns] - center)[of_row] / 2
        )
        values = _average(np.where(gross_cells, np.nan, rows), of_row)

    indicators = np.zeros((len(values), 0))
    if groups is not None:
        of_sample, labelled = pd.Series(groups).groupby(of_row).first().to_numpy(), ~np.isnan(sample_y)
        seen = np.unique(of_sample[labelled])
        if 1 < len(seen) < labelled.sum():
            indicators = 1.0 * (of_sample[:, None] == seen)
    return Samples(
        values, sample_y, indicators, found.distance, found.weights, found.carries_factor, of_row, gross_cells
    )


def _sample_of_each_row(
    X: Float[np.ndarray, "n p"], y: Float[np.ndarray, " n"], groups: Codes | None, robust: bool
) -> Codes:
    if groups is not None and _ties_mark_repeats(y, groups):
        # A scan without a response belongs to its group's sample, if that has just one.
        by_group = pd.Series(y).groupby(groups)
        responses = by_group.transform("first").where(by_group.transform("nunique") == 1, y)
        alone = responses.isna() & (by_group.transform("count") > 0)
        keys = pd.DataFrame({"group": groups, "y": responses, "alone": alone * np.arange(1, len(y) + 1)})
        return keys.groupby([*keys], dropna=False).ngroup().to_numpy()
    if not robust:
        return np.arange(len(y))
    return find_repeats(X, y, np.zeros(len(y), int) if groups is None else groups)


def _ties_mark_repeats(y: Float[np.ndarray, " n"], groups: Codes) -> bool:
    """Whether a group's rows with equal responses are one sample. In a batch of two classes they are not."""

    def pairs(*keys: np.ndarray) -> int:
        counts = np.unique(np.column_stack(keys)[~np.isnan(y)], axis=0, return_counts=True)[1]
        return int(counts @ (counts - 1))

    within, tied_within = pairs(groups), pairs(groups, y)
    if len(np.unique(groups)) == len(groups) or tied_within >= (1 - CHANCE_SHARE) * within:
        return len(np.unique(groups)) < len(groups)
    between = pairs(np.zeros(len(y))) - within
    return between > 0 and (pairs(y) - tied_within) / between < CHANCE_SHARE * tied_within / within


def _average(rows: Float[np.ndarray, "n feature"], of_row: Codes) -> Float[np.ndarray, "sample feature"]:
    """Each sample's mean over the rows that have the cell."""
    if of_row.max() + 1 == len(rows):
        return rows
    members = csr_array((np.ones(len(rows)), (of_row, np.arange(len(rows)))))
    counts = members @ (1.0 * ~np.isnan(rows))
    # Summing differences from the median keeps a constant column exactly constant.
    center = column_medians(rows)
    return center + members @ np.nan_to_num(rows - center) / np.where(counts > 0, counts, np.nan)
