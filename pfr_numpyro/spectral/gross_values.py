"""Values that stand far beyond all the others of their column, and a scaling that they cannot sway."""

import warnings

import numpy as np
from jaxtyping import Bool, Float

# At most this share of a column can be gross, or a few values in a short one.
GROSS_SHARE, FEW_VALUES = 0.1, 4
FEWEST_VALUES = 10
# A gross value is more times as far from the median as the next than the column's tail can account for.
# The factor is exp(TAIL_MARGIN × the tail index), within these limits.
TAIL_MARGIN = 5.0
LEAST_JUMP, MOST_JUMP = 4.0, 20.0
# Several smaller jumps must add up to this power of it.
CLIMB_MARGIN = 1.3
# Beyond this jump, values of one size are a code for "missing", even in a larger share or a shorter column.
# A column that mostly holds one value needs the most of the jumps above or, with few others, this one.
CODE_JUMP, CODE_SHARE, FEWEST_FOR_CODES = 60.0, 0.4, 6
CLIPPED_SHARE = 0.05

type Table = Float[np.ndarray, "n p"]


def column_medians(X: Table) -> Float[np.ndarray, " p"]:
    """Zero for an empty column."""
    if not np.isnan(X).any():
        return np.median(X, axis=0)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nan_to_num(np.nanmedian(X, axis=0))


def _falling_sizes(deviations: Table) -> Table:
    return -np.sort(-np.abs(np.nan_to_num(deviations)), axis=0)


def gross_values(deviations: Table) -> Bool[np.ndarray, "n p"]:
    """The deviations from a column's median that lie beyond a jump in their sorted sizes.

    Several can lie beyond one jump, or a few in a row, so they do not mask each other. A skewed column has
    jumps of its own, which Hill's (1975) tail index foretells: it is averaged with the median column's.
    """
    (n, p), counts = deviations.shape, (~np.isnan(deviations)).sum(axis=0)
    if n < FEWEST_FOR_CODES or not p:
        return np.zeros((n, p), bool)
    sizes = _falling_sizes(deviations)
    ranks, top, below = np.arange(1, n // 2 + 1)[:, None], sizes[: n // 2], sizes[1 : n // 2 + 1]
    jumps = _log_ratio(top, below)
    # Under a Pareto tail, rank × jump is exponential with the tail index as its mean.
    modest = (jumps < np.log(LEAST_JUMP / 2)) & (ranks <= np.maximum(counts // 6, 5))
    index = (ranks * jumps * modest).sum(axis=0) / np.maximum(modest.sum(axis=0), 1)
    index = (index + np.median(index)) / 2
    varying = (sizes > 0).sum(axis=0)
    needed = np.clip(TAIL_MARGIN * index, np.log(LEAST_JUMP), np.log(MOST_JUMP))
    sparse = np.log(np.where(varying < FEWEST_VALUES, CODE_JUMP, MOST_JUMP))
    needed = np.where(varying <= counts / 2, sparse, needed)

    most = np.maximum(GROSS_SHARE * counts, np.minimum(counts // 4, FEW_VALUES)).astype(int)
    climb = _log_ratio(top, np.take_along_axis(sizes, most[None], axis=0)) - index * np.log(
        (most + 1) / ranks
    )
    beyond = (
        ((jumps > needed) | (climb > CLIMB_MARGIN * needed)) & (ranks <= most) & (counts >= FEWEST_VALUES)
    )
    code = (jumps > np.log(CODE_JUMP)) & (top > top[0] / 2) & (ranks <= CODE_SHARE * counts)
    beyond |= code & (counts >= FEWEST_FOR_CODES)
    return np.abs(deviations) >= np.where(beyond, top, np.inf).min(axis=0)


def _log_ratio(upper: np.ndarray, lower: np.ndarray) -> np.ndarray:
    """Zero where either is."""
    both = (upper > 0) & (lower > 0)
    return np.log(np.where(both, upper, 1)) - np.log(np.where(both, lower, 1))


def robust_units(X: Table) -> tuple[Float[np.ndarray, "n usable"], Bool[np.ndarray, " p"]]:
    """Deviations from the medians, over their winsorised root mean square, and which columns have one.

    The others vary in a few rows at most, and are left out.
    """
    deviations, counts = X - column_medians(X), (~np.isnan(X)).sum(axis=0)
    clipped = np.minimum(np.maximum(CLIPPED_SHARE * counts, 3), counts // 4).astype(int)
    sizes = _falling_sizes(np.where(gross_values(deviations), 0, deviations))
    bound = np.take_along_axis(sizes, clipped[None], axis=0)[0]
    usable = bound > 0
    shares = np.minimum(sizes[:, usable], bound[usable]) / bound[usable]
    spread = np.sqrt((shares**2).sum(axis=0) / counts[usable])
    return deviations[:, usable] / bound[usable] / spread, usable
