"""Gross cells and wild rows of a training table."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.linalg import orth
from scipy.stats import linregress

from pfr_numpyro.spectral.components import fill_gaps, held_out_models, least_noise
from pfr_numpyro.spectral.gross_values import (
    FEWEST_VALUES,
    LEAST_JUMP,
    column_medians,
    gross_values,
    robust_units,
)
from pfr_numpyro.spectral.rank import centered, choose_n_factors, principal_scores
from pfr_numpyro.spectral.screening import unit_columns

MOST_FACTORS = 10
FOLDS = 5
FEWEST_COLUMNS = 4
# A row with a larger share of gross cells is wrong as a whole.
MOST_GROSS_CELLS = 0.2
# A row's size leaves out this share of its cells, so that a few cannot make it wild.
TRIMMED_SHARE = 0.05
# A wild row is this many robust standard deviations out, on a log scale, and this many times the median.
ROW_DEVIATIONS, LEAST_DISTANCE = 4.0, 1.5
# Odd rows are a population if more than this many are alike, unless they are many times too large as well.
MOST_ALIKE, LEAST_COSINE, MOST_SIZE = 3, 0.5, 5.0
# Even two are a kind of sample if they are this alike, and other units explain under this share of each.
KIND_COSINE, UNITS_SHARE = 0.8, 0.5
# Large scores excuse residuals up to this many times the usual, and a row up to this many times the size.
MOST_INFLATION, GROSS_SIZE = 2.0, 15.0
# A column singles rows out if they hold this share of its variance.
LEAST_SHARE = 0.7
# A row carries a factor if its scores are this many times the usual length, and its size is not.
CARRIER_LENGTH = 5.0
# y bears a value out on a slope of this significance, within this factor, or several by a mean so far off.
LINE_LEVEL, LINE_SLACK, MARKER_DEVIATIONS = 0.02, 5.0, 3.0
LARGEST = 1e12

type Table = Float[np.ndarray, "n p"]
type ByRow = Float[np.ndarray, " n"]


class Screen(NamedTuple):
    """``distance`` is the size of a row's residuals from the other rows' factors, over the median row's.

    A wild row has a weight under one, which brings it down to the size of an ordinary row. A row that
    ``carries_factor`` is far out along a direction in which few others vary, and is kept.
    """

    cells: Bool[np.ndarray, "n p"]
    distance: ByRow
    weights: ByRow
    carries_factor: Bool[np.ndarray, " n"]

    @classmethod
    def blank(cls, n: int, p: int) -> "Screen":
        return cls(np.zeros((n, p), bool), np.full(n, np.nan), np.ones(n), np.zeros(n, bool))


def screen(X: Table, y: Float[np.ndarray, "n *column"] | None = None) -> Screen:
    """A cell is gross if it is far beyond its column's others, and neither the factors nor y explain it."""
    (n, p), deviations = X.shape, X - column_medians(X)
    (_, distance, weights, carriers), suspects = Screen.blank(n, p), gross_values(deviations)
    unclipped, usable = robust_units(X)
    units, explained = np.clip(unclipped, -LARGEST, LARGEST), np.zeros((n, p), bool)
    if n >= FEWEST_VALUES and units.shape[1] >= FEWEST_COLUMNS:
        whole = suspects[:, usable].sum(axis=1, keepdims=True) > max(MOST_GROSS_CELLS * units.shape[1], 1)
        rows = np.where(suspects[:, usable] & ~whole, np.nan, units)
        scale = np.nanmax(np.abs(deviations[:, usable]), axis=0) / np.nanmax(np.abs(unclipped), axis=0)
        changes = np.column_stack(
            [column_medians(X)[usable] / scale, scale.min() / scale, np.ones(len(scale))]
        )
        # Folds follow the rows' sizes, so that their order changes nothing.
        order = np.argsort(_sizes(rows), kind="stable")
        distance, weights, carriers, expected = (
            part[order.argsort()] for part in _screen_rows(rows[order], changes)
        )
        explained[:, usable] = np.abs(units - expected) < np.abs(units) / 2
        suspects = gross_values(deviations * np.sqrt(weights)[:, None])
        if carriers.sum() > 1:  # The rows of a kind explain each other's large cells.
            sizes = np.nan_to_num(np.abs(deviations[carriers]))
            explained[carriers] |= np.sort(sizes, axis=0)[-2] > sizes / LEAST_JUMP
    cells = suspects & ~explained
    vouched = [] if y is None else [_borne_out(X, cells, each) for each in y.reshape(n, -1).T]
    return Screen(cells & ~np.any(vouched, axis=0), distance, weights, carriers)


def _screen_rows(
    X: Table, changes: Float[np.ndarray, "p 3"]
) -> tuple[ByRow, ByRow, Bool[np.ndarray, " n"], Table]:
    """The rows' fields of a ``Screen``, and what the other rows' factors make of its cells.

    ``changes`` are the directions in which a row moves if it is scaled or shifted.
    """
    n, size = len(X), _relative(_sizes(X))
    # No row may start with more than about twice the usual pull.
    pulled = X / np.maximum(size / 2, 1)[:, None]
    n_factors = min(choose_n_factors(pulled), MOST_FACTORS, n // 4)
    pulled = fill_gaps(pulled, n_factors)
    # The first fits go without the largest rows, and those whose leverage shows that they carry a factor.
    leverage = (principal_scores(centered(pulled))[0][:, :n_factors] ** 2).sum(axis=1)
    ranks = (-np.array([leverage, size])).argsort().argsort().min(axis=0)
    residuals, _, lengths = _held_out(X, pulled, n_factors, ranks >= min(max(MOST_ALIKE, n // 12), n // 5))
    distance, lengths = _relative(_sizes(residuals)), _relative(lengths)
    carriers = (
        _beyond(lengths)
        & (lengths > np.maximum(CARRIER_LENGTH, LEAST_DISTANCE * size))
        & (distance > LEAST_DISTANCE)
    )

    odd = _beyond(distance)
    directions = np.nan_to_num(residuals[odd])
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    cosines, kind = directions @ directions.T, np.zeros(n, bool)
    natural = ~_in_other_units(np.nan_to_num(X[odd]), changes)
    kind[odd] = natural & ((cosines[:, natural] > KIND_COSINE).sum(axis=1) > 1)
    few = (cosines > LEAST_COSINE).sum(axis=1) <= MOST_ALIKE
    carriers[odd] |= kind[odd] & (few | (size[odd] > MOST_SIZE))
    odd[odd] = (few | (size[odd] > MOST_SIZE)) & ~kind[odd]
    residuals, expected, lengths = _held_out(X, pulled, n_factors, ~odd)
    distance = _relative(_sizes(residuals))
    wild = (odd & _beyond(distance)) | (_beyond(size) & (size > GROSS_SIZE) & ~kind)
    excess = np.maximum.reduce([distance, size, _relative(lengths)])
    return distance, np.where(wild, excess, 1) ** -2.0, carriers & ~wild, expected


def _in_other_units(X: Table, changes: Float[np.ndarray, "p 3"]) -> Bool[np.ndarray, " n"]:
    """Whether each row is mostly such a change, or shrinks to a quarter once a multiplier is undone."""
    medians, squares = changes[:, 0], (X**2).sum(axis=1)
    offset = np.abs(medians) > 1
    growth = np.median(X[:, offset] / medians[offset], axis=1) if offset.any() else np.zeros(len(X))
    undone = ((X - np.outer(growth, medians)) ** 2).sum(axis=1) / np.maximum(1 + growth, 1) ** 2
    explained = ((X @ orth(unit_columns(changes))) ** 2).sum(axis=1)
    return (explained > UNITS_SHARE * squares) | (undone < UNITS_SHARE**4 * squares)


def _held_out(
    X: Table, pulled: Table, n_factors: int, fitted: Bool[np.ndarray, " n"]
) -> tuple[Table, Table, ByRow]:
    """Each row's residuals in units of their deviation, its cells' predictions, and its scores' length."""
    residuals, expected, lengths = np.empty(X.shape), np.empty(X.shape), np.empty(len(X))
    floor = least_noise(pulled[fitted], n_factors)
    for rows, model in held_out_models(pulled, n_factors, np.ones(X.shape[1]), floor, FOLDS, fitted):
        scores = model.scores(X[rows])
        expected[rows], lengths[rows] = model.mean + scores @ model.loadings, np.linalg.norm(scores, axis=1)
        residuals[rows] = (X[rows] - expected[rows]) / np.sqrt(model.noise_variance)
    # The loadings' errors grow with the scores.
    inflation = np.minimum(np.sqrt(1 + lengths**2 / fitted.sum()), MOST_INFLATION)
    return residuals / inflation[:, None], expected, lengths


def _sizes(X: Table) -> ByRow:
    """Each row's trimmed root mean square. A row that is mostly gaps counts as ordinary."""
    counts = (~np.isnan(X)).sum(axis=1)
    kept = counts - np.ceil(TRIMMED_SHARE * counts).astype(int)
    squares = np.where(np.arange(X.shape[1]) < kept[:, None], np.sort(X**2, axis=1), 0)
    sizes, enough = np.sqrt(squares.sum(axis=1) / np.maximum(kept, 1)), counts >= np.median(counts) / 4
    return np.where(enough, sizes, np.median(sizes))


def _relative(sizes: ByRow) -> ByRow:
    return sizes / median if (median := np.median(sizes)) > 0 else np.ones(len(sizes))


def _beyond(relative: ByRow) -> Bool[np.ndarray, " n"]:
    spread = 1.4826 * np.median(np.abs(np.log(np.maximum(relative, 1e-8))))
    return relative > max(np.exp(ROW_DEVIATIONS * spread), LEAST_DISTANCE)


def _borne_out(X: Table, cells: Bool[np.ndarray, "n p"], y: ByRow) -> Bool[np.ndarray, "n p"]:
    """The cells for which y vouches. A code for "missing" that stands in both vouches for nothing."""
    borne_out, centered_y = np.zeros_like(cells), y - np.nanmedian(y)
    for column in np.flatnonzero(cells.any(axis=0)):
        x, suspect = X[:, column], cells[:, column] & ~np.isnan(y) & (X[:, column] != y)
        others = ~(cells[:, column] | np.isnan(x) | np.isnan(y) | gross_responses(y))
        if others.sum() > 2 and np.ptp(x[others]) > 0:
            units = (x - x[others].mean()) / np.ptp(x[others])
            borne_out[:, column] = suspect & _on_the_line(units, centered_y, others)
            for side in (units > 0, units < 0):
                is_code = len(values := np.unique(x[suspect & side])) == 1 and values[0] != 0
                if not is_code and _differ(y[suspect & side], y[others]):
                    borne_out[cells[:, column] & side, column] = True
    return borne_out


def _on_the_line(x: ByRow, y: ByRow, others: Bool[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
    """Whether each y is beyond the ``others``, and about where their significant slope leads."""
    line = linregress(x[others], y[others])
    foretold = line.slope * x * (line.pvalue < LINE_LEVEL)
    return (
        (np.abs(y) > np.abs(y[others]).max())
        & (foretold * y > 0)
        & (np.abs(foretold) < LINE_SLACK * np.abs(y))
    )


def _differ(few: Float[np.ndarray, " few"], others: Float[np.ndarray, " other"]) -> bool:
    """Whether a few responses are unlike the others, as those of an on/off marker may be. It takes two."""
    if len(few) < 2:
        return False
    errors = np.sort(few) - others.mean()
    errors = np.clip(errors, min(errors[1], 0), max(errors[-2], 0))
    return bool(np.abs(errors.mean()) * np.sqrt(len(few)) > MARKER_DEVIATIONS * others.std())


def gross_responses(y: ByRow) -> Bool[np.ndarray, " n"]:
    return gross_values(y[:, None] - np.nanmedian(y))[:, 0]


def unexplained(suspects: Bool[np.ndarray, " n"], X: Table, y: ByRow) -> Bool[np.ndarray, " n"]:
    """The ``suspects`` among the responses, less any two or more that one column singles out."""
    left, deviations, signs = suspects.copy(), centered(X), np.sign(np.nan_to_num(y - np.nanmedian(y)))
    if suspects.sum() < 2 or not X.size:
        return left
    # For each column and side, the suspects that lie beyond all the other rows.
    for side in (deviations, -deviations):
        beyond = side[suspects] > side[~suspects].max(axis=0, initial=0)
        for sign in (-1, 1):
            members = beyond & (signs[suspects] == sign)[:, None]
            share = (members * side[suspects] ** 2).sum(axis=0) / np.maximum((side**2).sum(axis=0), 1e-300)
            left[suspects] &= ~members[:, (members.sum(axis=0) > 1) & (share > LEAST_SHARE)].any(axis=1)
    return left
