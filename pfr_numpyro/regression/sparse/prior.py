"""The constants of the default sparse prior, and the rate of direct effects."""

import math
from numbers import Real
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pfr_numpyro.core.scales import ScalePrior

# A slab that could shrink to nothing would be a second point mass, and the data could not tell them apart.
LEAST_EFFECT_SCALE = 0.2
LOADING_SCALE = ScalePrior(2.0, low=0.3)
LOADING_SPREAD = ScalePrior(1.0, low=0.2)
OVERLAP_SCALE = ScalePrior(2.0)
TOTAL_CONCENTRATION = 2.0
# One loading is no different from that predictor's own noise, so a factor needs two to have an effect.
LEAST_MEMBERS = 2


class Rate(NamedTuple):
    """A rate of inclusion: Beta(``included``, ``excluded``) if it is learned, or else that Beta's mean."""

    included: float
    excluded: float
    learned: bool

    @classmethod
    def fixed(cls, rate: float) -> "Rate":
        return cls(rate, 1 - rate, learned=False)

    def log_odds(self, others_included: ArrayLike, size: int) -> Array:
        """For one of ``size`` indicators given the others, with the rate integrated out."""
        if not self.learned:
            return jnp.log(self.included / self.excluded)
        excluded = jnp.maximum(self.excluded + size - 1 - others_included, 1e-30)
        return jnp.log((self.included + others_included) / excluded)


def direct_rate(expected: Any, p: int, default: Rate) -> Rate:
    """The rate that gives the ``expected`` number of direct effects, unless that is None."""
    if expected is None:
        return default
    if isinstance(expected, bool) or not isinstance(expected, Real) or not 0 < float(expected) < p:
        raise ValueError(
            "expected_direct_effects must be None, or a number above 0 and below the number of "
            f"predictors ({p}), not {expected!r}."
        )
    return Rate.fixed(float(expected) / p)


def weight_concentration(n_factors: int) -> list[float]:
    """The shapes of the gamma priors on the factors' weights, and last on the empty set's."""
    return [TOTAL_CONCENTRATION / n_factors] * n_factors + [1.0]


def slab_moments(mean_square: Any, squared_spread: Any) -> tuple[Any, Any]:
    """The location m and variance v of the loadings' slab, N(±m, v), from m² + v and v / m²."""
    squared_location = mean_square / (1 + squared_spread)
    return squared_location**0.5, squared_location * squared_spread


def significance_threshold(count: int) -> float:
    """A squared t statistic that chance seldom gives to any of ``count`` loadings."""
    return 2 * math.log(count + 20)
