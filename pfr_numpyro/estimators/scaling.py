"""The map between the user's units and the unit scale on which the priors are stated."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float


class Scaling(NamedTuple):
    """Each column's centre and divisor, and whether it varies. Constant and empty columns do not."""

    center: Float[np.ndarray, " p"]
    scale: Float[np.ndarray, " p"]
    varies: Bool[np.ndarray, " p"]

    def apply(self, values: Float[np.ndarray, "n p"]) -> Float[np.ndarray, "n varying"]:
        """The varying columns, on the model's scale."""
        return (values[:, self.varies] - self.center[self.varies]) / self.scale[self.varies]


def fit_scaling(values: Float[np.ndarray, "n p"], standardize: bool = True) -> Scaling:
    """Centre each column, and divide by its own standard deviation or by one common to all.

    NaN is ignored. A column whose spread is within rounding of its size counts as constant.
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
    scale = spread * magnitude
    if not standardize and varies.any():
        largest = scale[varies].max()
        scale[:] = largest * np.sqrt(np.mean((scale[varies] / largest) ** 2))
    return Scaling(center * magnitude, np.where(varies, scale, 1.0), varies)
