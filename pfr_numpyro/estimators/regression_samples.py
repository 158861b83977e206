"""From a regression's training rows to its samples: repeats are averaged, and gross errors are found."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array

from pfr_numpyro.estimators.inputs import Table, name_some
from pfr_numpyro.estimators.regression_design import has_response, read_column
from pfr_numpyro.spectral.gross_values import column_medians, robust_units
from pfr_numpyro.spectral.kernels import refuse_many_rows
from pfr_numpyro.spectral.outliers import FEWEST_COLUMNS, Screen, screen
from pfr_numpyro.spectral.repeats import find_repeats

# Ties in y within named groups mark repeats if chance explains at most this share of them, or if the groups
# have at most this share of the untied pairs that chance would give them.
CHANCE_SHARE = 0.1
# Groups are scans with their own readings of y if they hold at most these shares of y's variance and of X's.
OWN_READINGS, ALIKE_ROWS = 0.05, 0.5
# A scan is spoiled if its median cell is this many robust deviations out, and times as far as another scan's.
SPOILED = 3.0
# A random effect takes this many samples more than there are groups.
FEWEST_CONTRASTS = 3

type Codes = Int[np.ndarray, " n"]


class Samples(NamedTuple):
    """The observations that a fit is given, each the mean of its rows. ``values`` has NaN for gross cells.

    ``groups`` numbers those with a random effect, if there is one.
    """

    values: Float[np.ndarray, "sample feature"]
    y: Float[np.ndarray, "sample *column"]
    groups: Int[np.ndarray, " sample"] | None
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

    def scan_covariance(
        self, rows: Float[np.ndarray, "n feature"], coef: Float[np.ndarray, "m feature"]
    ) -> Float[np.ndarray, "m m"]:
        """What one scan's noise adds to that of m predictions, beyond that of the averaged samples."""
        counts = np.bincount(self.of_row)
        if not (freedom := (counts - 1) @ self.ordinary):
            return np.zeros((len(coef), len(coef)))
        scatter = coef @ np.nan_to_num(np.where(self.gross_cells, np.nan, rows) - self.values[self.of_row]).T
        return scatter * self.ordinary[self.of_row] @ scatter.T / freedom * (1 - np.mean(1 / counts))


def read_groups(groups: Any, table: Table) -> Codes | None:
    if groups is None:
        return None
    if isinstance(groups, list | tuple):
        groups = np.fromiter(groups, object, len(groups))
    if np.ndim(groups) != 1 and np.shape(groups)[1:] != (1,):
        raise ValueError("groups must hold one label for each row of X, as a column of a table does.")
    labels = read_column(groups, table, "groups")
    if labels.isna().any():
        rows = table.row_labels[labels.isna().to_numpy()]
        raise ValueError(f"groups is missing in row {name_some(rows)}. Give every row a group.")
    return pd.factorize(labels)[0] if labels.nunique() > 1 else None


def gather_samples(
    rows: Float[np.ndarray, "n feature"],
    y: Float[np.ndarray, "n *column"],
    groups: Codes | None,
    screened: Bool[np.ndarray, " feature"],
    robust: bool,
    nonlinear: bool = False,
    nominal: bool = False,
) -> Samples:
    """Only the ``screened`` columns can show a repeat or hold a gross cell, and only in a ``robust`` fit.

    The numbers of a ``nominal`` y merely name classes.
    """
    responses = pd.DataFrame(y)
    finest = responses[responses.nunique().idxmax()].to_numpy()
    of_row = pd.factorize(_sample_of_each_row(rows[:, screened], finest, groups, robust, nominal))[0]
    of_row = of_row if y.ndim == 1 else _split_where_others_differ(of_row, responses, finest)
    if nonlinear:
        refuse_many_rows(int(of_row.max()) + 1)
    sample_y = responses.groupby(of_row).median().to_numpy().reshape(-1, *y.shape[1:])
    gross_cells = np.zeros(rows.shape, bool)
    if robust and len(sample_y) < len(y):
        gross_cells = np.outer(_spoiled_scans(rows[:, screened], of_row), screened) & ~np.isnan(rows)
    values = _average(np.where(gross_cells, np.nan, rows), of_row)
    vouching = (
        np.where(np.isnan(sample_y), np.nan, sample_y == np.unique(y[~np.isnan(y)])[:, None]).T
        if nominal
        else sample_y
    )
    found = screen(values[:, screened], vouching) if robust else Screen.blank(len(values), screened.sum())
    if found.cells.any():
        # Of a sample's scans, only those that made its mean gross lose the cell.
        center = column_medians(values[:, screened])
        far = np.abs(rows[:, screened] - center) >= np.abs(values[:, screened] - center)[of_row] / 2
        gross_cells[:, screened] |= found.cells[of_row] & far
        values = _average(np.where(gross_cells, np.nan, rows), of_row)

    effects = None
    if groups is not None:
        of_sample, labelled = pd.Series(groups).groupby(of_row).first().to_numpy(), has_response(sample_y)
        seen = np.unique(of_sample[labelled])
        if 1 < len(seen) <= labelled.sum() - FEWEST_CONTRASTS:
            effects = np.searchsorted(seen, of_sample) * labelled
    return Samples(values, sample_y, effects, *found[1:], of_row, gross_cells)


def _split_where_others_differ(
    of_row: Codes, responses: pd.DataFrame, finest: Float[np.ndarray, " n"]
) -> Codes:
    """Rows that repeat the ``finest`` response are no repeats if another truly varies among them."""
    columns = [each for each in responses.to_numpy().T if not np.array_equal(each, finest, equal_nan=True)]
    varying = [each for each in columns if _share_within(each[:, None], of_row, 0.0) > OWN_READINGS]
    return pd.DataFrame(of_row).groupby([of_row, *varying], sort=False, dropna=False).ngroup().to_numpy()


def _sample_of_each_row(
    X: Float[np.ndarray, "n p"], y: Float[np.ndarray, " n"], groups: Codes | None, robust: bool, nominal: bool
) -> Codes:
    if groups is not None and groups.max() + 1 < len(y):
        # A random effect would read nearly equal responses as proof that X has no effect.
        own_readings = pd.Series(y).nunique() > 2 and _share_within(y[:, None], groups) < OWN_READINGS
        if own_readings and not nominal and _share_within(X, groups) < ALIKE_ROWS:
            return groups
        if _ties_mark_repeats(y, groups):
            # A scan without a response belongs to its group's sample, if that has just one.
            by_group = pd.Series(y).groupby(groups)
            responses = by_group.transform("first").where(by_group.transform("nunique") == 1, y)
            alone = responses.isna() & (by_group.transform("count") > 0)
            keys = pd.DataFrame({"group": groups, "y": responses, "alone": alone * np.arange(1, len(y) + 1)})
            return keys.groupby([*keys], dropna=False).ngroup().to_numpy()
    if not robust:
        return np.arange(len(y))
    return find_repeats(X, y, np.zeros(len(y), int) if groups is None else groups, nominal)


def _ties_mark_repeats(y: Float[np.ndarray, " n"], groups: Codes) -> bool:
    """Whether a group's rows with equal responses are one sample. In a batch of two classes they are not."""

    def pairs(*keys: np.ndarray) -> int:
        counts = np.unique(np.column_stack(keys)[~np.isnan(y)], axis=0, return_counts=True)[1]
        return int(counts @ (counts - 1))

    within, tied_within = pairs(groups), pairs(groups, y)
    if tied_within == within:
        return True
    tied, by_chance = tied_within / within, pairs(y) / pairs(np.zeros(len(y)))
    between = (pairs(y) - tied_within) / max(pairs(np.zeros(len(y))) - within, 1)
    return between < CHANCE_SHARE * tied or 1 - tied < CHANCE_SHARE * (1 - by_chance)


def _share_within(X: Float[np.ndarray, "n p"], groups: Codes, default: float = 1.0) -> float:
    """The share of the columns' variance that lies within the groups, with wild cells cut back."""
    units = pd.DataFrame(np.clip(robust_units(X)[0], -SPOILED, SPOILED))
    by_group = units.groupby(groups)
    freedom = (by_group.count() - 1).clip(lower=0).sum().sum()
    squares = ((units - by_group.transform("mean")) ** 2).sum().sum()
    return float(squares / freedom / units.var().mean()) if freedom else default


def _spoiled_scans(X: Float[np.ndarray, "n p"], of_row: Codes) -> Bool[np.ndarray, " n"]:
    """Scans that are wild beside another of their sample, which they would otherwise spoil."""
    if (units := robust_units(X)[0]).shape[1] < FEWEST_COLUMNS:
        return np.zeros(len(X), bool)
    sizes = column_medians(np.abs(units).T)
    return sizes > SPOILED * np.maximum(pd.Series(sizes).groupby(of_row).transform("min").to_numpy(), 1)


def _average(rows: Float[np.ndarray, "n feature"], of_row: Codes) -> Float[np.ndarray, "sample feature"]:
    """Each sample's mean over the rows that have the cell."""
    if of_row.max() + 1 == len(rows):
        return rows
    members = csr_array((np.ones(len(rows)), (of_row, np.arange(len(rows)))))
    counts = members @ (1.0 * ~np.isnan(rows))
    # Summing differences from the median keeps a constant column exactly constant.
    center = column_medians(rows)
    return center + members @ np.nan_to_num(rows - center) / np.where(counts > 0, counts, np.nan)
