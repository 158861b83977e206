"""The runs of columns that form a spectrum."""

from itertools import pairwise

import numpy as np
from jaxtyping import Bool, Float
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import uniform_filter1d

from pfr_numpyro.spectral.gross_values import column_medians

FEWEST_COLUMNS, MOST_ROWS, MOST_CODES = 16, 2000, 5
WINDOW = FEWEST_COLUMNS - 1
# In this share of a spectrum at least, neighbours are at most CLOSE times as far apart as random pairs.
CLOSE, CLOSE_SHARE = 1 / 3, 1 / 3
# Of three evenly spaced columns the outer two are the furthest apart: with a chance of 1/3 in a random order,
# at most 1/2 among blocks of like columns, and in a spectrum more than this at one of the lags.
ORDERED_SHARE, LAGS = 0.6, (1, 2, 4, 8, 16)
# A break is this many times the steps beside it: in the labels, in correlation, in units.
GAP, JUMP, UNIT_JUMP = 5.5, 15.0, 10.0
MOST_DEAD, WILD = 3, 6.0

type Table = Float[np.ndarray, "n p"]


def find_stretches(
    X: Table, axis: Float[np.ndarray, " p"] | None = None, *, declared: bool = False
) -> tuple[tuple[int, int], ...]:
    """The (start, stop) of each stretch of spectrum, in order. ``axis`` has the columns' numeric labels.

    The table is cut at breaks in its labels, correlations and units. Of the pieces that are long enough, the
    spectra are kept. If the order is ``declared`` to matter, all are kept, or failing that the whole table.
    """
    p, found = X.shape[1], []
    if p >= FEWEST_COLUMNS:
        Z, spread, coded = _scores(X[:: -(-len(X) // MOST_ROWS)].astype(float))
        joins, starts, stops = _seams(Z)
        joins |= _unit_changes(np.log(spread)) | (False if axis is None else axis_breaks(axis))

        def is_spectrum(start: int, stop: int) -> bool:
            return stop - start >= FEWEST_COLUMNS and _is_smooth(Z[:, start:stop], coded[start:stop])

        for start, stop in pairwise([0, *(np.flatnonzero(joins) + 1).tolist(), p]):
            # An edge with spectrum beyond it only bounds a noisy region, so only the outermost can count.
            first = min((start + 1 + np.flatnonzero(starts[start : stop - 1])).tolist(), default=start)
            last = max((start + 1 + np.flatnonzero(stops[start : stop - 1])).tolist(), default=stop)
            ends = [(start, first), (last, stop)] if is_spectrum(first, last) else []
            pieces = pairwise(sorted({start, stop}.union(*(end for end in ends if not is_spectrum(*end)))))
            found += [(a, b) for a, b in pieces if (b - a > WINDOW if declared else is_spectrum(a, b))]
    return tuple(found or ([(0, p)] if declared and p >= 2 else []))


def _scores(X: Table) -> tuple[Table, Float[np.ndarray, " p"], Bool[np.ndarray, " p"]]:
    """Columns in their own units with NaN for wild values, those units, and which columns hold codes."""
    deviations, counts = X - column_medians(X), (~np.isnan(X)).sum(axis=0)
    sizes = np.nan_to_num(np.sort(np.abs(deviations), axis=0))
    spread = sizes[3 * counts // 4, np.arange(X.shape[1])]
    spread = np.where(spread > 0, spread, np.maximum(sizes.max(axis=0), np.finfo(sizes.dtype).tiny))
    levels = 1 + (np.diff(np.sort(X, axis=0), axis=0) > 0).sum(axis=0)
    Z = np.where(np.abs(deviations) <= WILD * spread, deviations / spread, np.nan)
    return Z, spread, (levels <= MOST_CODES) & (levels < counts)


def _correlations(A: Table, B: Table) -> Float[np.ndarray, " p"]:
    """Of each column with its counterpart, over the rows that have both."""
    both = ~np.isnan(A + B)
    A, B = (np.where(both, M - M.sum(0, where=both) / np.maximum(both.sum(0), 1), 0) for M in (A, B))
    return np.einsum("ij,ij->j", A, B) / np.maximum(np.sqrt((A * A).sum(0) * (B * B).sum(0)), 1e-30)


def _is_smooth(Z: Table, coded: Bool[np.ndarray, " p"]) -> bool:
    """Whether neighbours are close in enough of the table, and columns there drift apart gradually."""

    def distances(lag: int) -> np.ndarray:
        return 1 + 1e-9 - _correlations(Z[:, :-lag], Z[:, lag:])

    p = Z.shape[1]
    # Lags round a circle pair each column with partners from all over the table, alike in both directions.
    far = {lag: 1 - _correlations(Z, np.roll(Z, -lag, axis=1)) for lag in np.arange(1, 8, 2) * p // 16}
    usual = np.median([[d, np.roll(d, lag)] for lag, d in far.items()], axis=(0, 1))
    ratios = np.minimum(2 * distances(1) / np.maximum(usual[1:] + usual[:-1], 1e-9), 1.5)
    close = (uniform_filter1d(ratios, WINDOW) < CLOSE) & ~coded[1:] & ~coded[:-1]
    if close.mean() < CLOSE_SHARE:
        return False
    for lag in (lag for lag in LAGS if 8 * lag <= p):
        inner, counted = distances(lag), (close[1:] & close[:-1])[lag - 1 : p - lag - 1]
        ordered = distances(2 * lag) > np.maximum(inner[lag:], inner[:-lag]) + 1e-9
        # The margin is two standard errors.
        if ordered[counted].sum() > ORDERED_SHARE * counted.sum() + np.sqrt(counted.sum()):
            return True
    return False


def _sides(steps: Float[np.ndarray, " m"], beyond: float) -> Float[np.ndarray, "2 m window"]:
    """The steps before each step, and those after it."""
    windows = sliding_window_view(np.pad(steps, WINDOW, constant_values=beyond), WINDOW)
    return np.stack([windows[: len(steps)], windows[WINDOW + 1 :]])


def _seams(Z: Table) -> Bool[np.ndarray, "3 p-1"]:
    """The steps that are far rougher than those on both sides, than those after, and than those before."""
    n, p = Z.shape
    # The best pair across a step counts, whatever its sign, to bridge dead channels and zero crossings.
    shared = np.full(p - 1, 0.05)
    for lag in range(1, MOST_DEAD + 2):
        squares = np.pad(_correlations(Z[:, :-lag], Z[:, lag:]) ** 2, lag - 1)
        shared = np.maximum(shared, sliding_window_view(squares, lag).max(axis=1))
    roughness = 1 / shared - 1
    # The floor ignores breaks too slight to matter, or to be told from chance in so few rows.
    before, after = roughness > JUMP * (_sides(roughness, np.inf).max(axis=2) + 5e-4 + n**-2.0)
    return np.stack([before & after, after & (shared < 0.8), before & (shared < 0.8)])


def _unit_changes(logs: Float[np.ndarray, " p"]) -> Bool[np.ndarray, " p-1"]:
    """Where a steady spread leaps to another level or to mixed units. Arbitrary units have no such place."""
    steps = np.abs(np.diff(logs))
    steady = np.sort(_sides(steps, np.inf), axis=2)[..., -MOST_DEAD - 1].min(axis=0)
    steady = np.minimum(steady, np.quantile(steps, 0.75))
    # At the table's ends one large column is enough, as it would swamp the rest. Small ones do no harm.
    padded = np.pad(logs, WINDOW - 1, mode="maximum", stat_length=WINDOW)
    levels = np.median(sliding_window_view(padded, WINDOW), axis=1)
    mixed = 2 * np.median(_sides(steps, 0.0), axis=2).max(axis=0)
    lasting = np.maximum(np.abs(levels[WINDOW:] - levels[:-WINDOW]), mixed)
    return np.minimum(steps, lasting) > np.maximum(np.log(UNIT_JUMP), UNIT_JUMP * steady)


def axis_breaks(axis: Float[np.ndarray, " p"]) -> Bool[np.ndarray, " p-1"]:
    """Where the labels leap, turn back or cease to be numbers. Rounded labels may repeat."""
    known = np.isfinite(axis)
    gaps, steps = known[1:] != known[:-1], np.diff(np.where(known, axis, np.nan))
    if len(steps := steps[(moving := np.flatnonzero(np.abs(steps) > 0))]) > 1:
        usual = np.median(_sides(np.abs(steps), np.median(np.abs(steps))), axis=2).max(axis=0)
        gaps[moving[np.abs(steps) > GAP * usual]] = True
        turns, changes = steps[1:] * steps[:-1] < 0, np.pad(np.abs(np.diff(steps)), 1)
        # A label that repeats at a turn ends one run and starts the next.
        pauses = turns & (np.diff(moving) > 1)
        gaps[(moving[:-1] + moving[1:])[pauses] // 2], turns = True, turns & ~pauses
        # Of the two steps at any other turn, the join is the one that is less like its other neighbour.
        gaps[moving[:-1][turns & (changes[:-2] >= changes[2:])]] = True
        gaps[moving[1:][turns & (changes[:-2] <= changes[2:])]] = True
    return gaps
