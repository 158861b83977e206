"""The map between the user's units and the unit scale on which the priors are stated."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

# Rounding errors take few values, on a grid of at most this many steps.
ROUNDING_STEPS = 64
# Their size against the column's, after cancellation in float64, and from a few steps in float32.
DOUBLE_ROUNDING, SINGLE_ROUNDING = 1e-9, 5e-7
# What is left of a zero, such as 0.1 + 0.2 − 0.3, is under the first and a multiple of the second.
LARGEST_RESIDUE, RESIDUE_STEP = 1e-12, 2.0**-60


class Scaling(NamedTuple):
    """Each column's centre and divisor, and whether it varies. Constant and empty columns do not."""

    center: Float[np.ndarray, " p"]
    scale: Float[np.ndarray, " p"]
    varies: Bool[np.ndarray, " p"]

    def apply(self, values: Float[np.ndarray, "n p"]) -> Float[np.ndarray, "n varying"]:
        """The varying columns, on the model's scale."""
        return (values[:, self.varies] - self.center[self.varies]) / self.scale[self.varies]

    def in_common_units(self) -> "Scaling":
        """One divisor for all the columns that vary: the root mean square of their own."""
        if not self.varies.any():
            return self
        largest = self.scale[self.varies].max()
        common = largest * np.sqrt(np.mean((self.scale[self.varies] / largest) ** 2))
        return self._replace(scale=np.where(self.varies, common, 1.0))


def fit_scaling(values: Float[np.ndarray, "n p"], standardize: bool = True) -> Scaling:
    """Centre each column, and divide by its own standard deviation or by one common to all.

    NaN is ignored. A column that is constant up to rounding counts as constant.
    """
    observed = ~np.isnan(values)
    counts = observed.sum(axis=0)
    filled = np.where(observed, values, 0)
    # Dividing by a power of two is exact, and keeps the squares of extreme units in range.
    magnitude = np.ldexp(1.0, np.frexp(np.abs(filled).max(axis=0))[1] - 1)
    filled /= magnitude
    center = filled.sum(axis=0) / np.maximum(counts, 1)
    deviations = np.where(observed, filled - center, 0)
    deviations -= observed * (deviations.sum(axis=0) / np.maximum(counts, 1))
    spread = np.sqrt(np.einsum("np,np->p", deviations, deviations) / np.maximum(counts - 1, 1))
    varies = spread > 4 * np.finfo(float).eps
    for column in np.flatnonzero(varies & ((spread < SINGLE_ROUNDING) | (magnitude < LARGEST_RESIDUE))):
        varies[column] = not _only_rounding(values[observed[:, column], column])
    scaling = Scaling(center * magnitude, np.where(varies, spread * magnitude, 1.0), varies)
    return scaling if standardize else scaling.in_common_units()


def _only_rounding(values: Float[np.ndarray, " n"]) -> bool:
    """Whether a column differs only as results of one quantity do, such as the daily returns of cash."""
    levels, size = np.unique(values), np.abs(values).max()
    if size < LARGEST_RESIDUE and not (levels % RESIDUE_STEP).any():
        return True
    width = np.ptp(levels)
    # Whole steps are exact, whatever their offset.
    if width > ROUNDING_STEPS * np.diff(levels).min() or not (np.diff(levels) % 1).any():
        return False
    single = size < np.finfo(np.float32).max and (levels.astype(np.float32) == levels).all()
    return bool(width < (SINGLE_ROUNDING if single else DOUBLE_ROUNDING) * size)
