"""Values that stand far beyond all the others of their column, and a scaling that they cannot sway."""

import warnings

import numpy as np
from jaxtyping import Bool, Float

# At most this share of a column can be gross, or three values in a short one.
GROSS_SHARE = 0.1
FEWEST_VALUES = 10
# A gross value is more times as far from the median as the next than the column's tail can account for.
# The factor is exp(TAIL_MARGIN × the tail index), within these limits.
TAIL_MARGIN = 5.0
LEAST_JUMP, MOST_JUMP = 4.0, 20.0
# A column that mostly holds one value, such as a count, needs the most. With few others it needs this.
SPARSE_JUMP = 60.0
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

    Several can lie beyond one jump, so they do not mask each other. A skewed column has jumps of its own,
    which Hill's (1975) estimate of the tail index foretells: it is averaged with that of the median column.
    """
    (n, p), counts = deviations.shape, (~np.isnan(deviations)).sum(axis=0)
    if n < FEWEST_VALUES or not p:
        return np.zeros((n, p), bool)
    sizes, most = _falling_sizes(deviations), np.maximum(GROSS_SHARE * counts, np.minimum(counts // 6, 3))
    ranks = np.arange(1, max(n // 3, 5) + 1)[:, None]
    top, below = sizes[: len(ranks)], sizes[1 : len(ranks) + 1]
    jumps = np.log(np.where(below > 0, top, 1)) - np.log(np.where(below > 0, below, 1))
    # Under a Pareto tail, rank × jump is exponential with the tail index as its mean.
    modest = (jumps < np.log(LEAST_JUMP)) & (ranks <= np.maximum(counts // 6, 5))
    index = (ranks * jumps * modest).sum(axis=0) / np.maximum(modest.sum(axis=0), 1)
    needed = np.clip(TAIL_MARGIN * (index + np.median(index)) / 2, np.log(LEAST_JUMP), np.log(MOST_JUMP))
    varying = (sizes > 0).sum(axis=0)
    sparse = np.log(np.where(varying < FEWEST_VALUES, SPARSE_JUMP, MOST_JUMP))
    needed = np.where(varying <= counts / 2, sparse, needed)
    beyond = (jumps > needed) & (ranks <= most) & (counts >= FEWEST_VALUES)
    return np.abs(deviations) >= np.where(beyond, top, np.inf).min(axis=0)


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
