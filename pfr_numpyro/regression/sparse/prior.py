"""The point-mass priors of sparse partial factor regression."""

import math
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from pfr_numpyro.regression.prior import HALF_CAUCHY, RegressionPrior, ScalePrior
from pfr_numpyro.spectral import rank as spectrum
from pfr_numpyro.spectral.factor_analysis import clear_scores

PAPER_LOADING_RATE = 0.5
PAPER_THETA_RATE = 0.9
PAPER_DIRECT_RATE = 0.1

# A slab that could shrink to nothing would be a second point mass, and the data could not tell them apart.
LEAST_EFFECT_SCALE = 0.2
LOADING_SCALE = ScalePrior(2.0, low=0.3)
LOADING_SPREAD = ScalePrior(1.0, low=0.2)
OVERLAP_SCALE = ScalePrior(2.0)
FURTHER_EFFECT = 1 / 3
MERGER_DECAY = 2.0
TOTAL_CONCENTRATION = 2.0
# One loading is no different from that predictor's own noise, so a factor needs two to have an effect.
LEAST_MEMBERS = 2
TYPICAL_DIRECT_EFFECTS = 5
SPARE_FACTORS = 4
MOST_WEAK_FACTORS = 6
WIDE = 20
FACTOR_STEP = 4


class Rate(NamedTuple):
    """A rate of inclusion: Beta(``included``, ``excluded``) if it is learned, or else that Beta's mean."""

    included: float
    excluded: float
    learned: bool

    @classmethod
    def fixed(cls, rate: float) -> "Rate":
        return cls(rate, 1 - rate, learned=False)


@dataclass(frozen=True)
class SparsePrior(RegressionPrior):
    """A ``RegressionPrior`` with point masses at zero in B, θ and Λ.

    ``expected_direct_effects`` fixes the prior mean number of direct effects. With None the default
    family learns their rate, and the paper's has 0.1.
    """

    expected_direct_effects: float | None = None

    @classmethod
    def over(cls, prior: RegressionPrior, expected_direct_effects: Any, n_features: int) -> "SparsePrior":
        """Add point masses to a resolved prior for ``n_features`` predictors."""
        expected = expected_direct_effects
        if expected is not None:
            if (
                isinstance(expected, bool)
                or not isinstance(expected, Real)
                or not 0 < float(expected) < n_features
            ):
                raise ValueError(
                    "expected_direct_effects must be None, or a number above 0 and below the number of "
                    f"predictors ({n_features}), not {expected!r}."
                )
            expected = float(expected)
        return cls(**asdict(prior) | {"expected_direct_effects": expected})

    def global_scales(self, n_features: int, n_factors: int, binary: bool) -> dict[str, ScalePrior]:
        scales = super().global_scales(n_features, n_factors, binary)
        if self.is_paper:
            return scales
        slab = ScalePrior(HALF_CAUCHY, LEAST_EFFECT_SCALE, self.max_effect / 2 if binary else math.inf)
        # Only ratios to σ matter in a probit, so a large σ would shrink the slabs past their bound.
        sigma = scales["sigma"]._replace(high=1.0) if binary else scales["sigma"]
        scales = {"sigma": sigma, "direct_scale": slab}
        # Scores and y have unit variance, which limits θ. Effects of collinear predictors can be far larger.
        return scales | {"theta_scale": slab if binary else slab._replace(high=1.0)} if n_factors else scales

    def direct_rate(self, n_features: int) -> Rate:
        if self.expected_direct_effects is not None:
            return Rate.fixed(self.expected_direct_effects / n_features)
        if self.is_paper:
            return Rate.fixed(PAPER_DIRECT_RATE)
        mean = min(PAPER_DIRECT_RATE, TYPICAL_DIRECT_EFFECTS / max(n_features, 1))
        return Rate(1.0, 1 / mean - 1, learned=True)

    @property
    def theta_rate(self) -> Rate:
        """The paper's. The default's prior is on the number of factors that bear on y."""
        return Rate.fixed(PAPER_THETA_RATE)

    @staticmethod
    def weight_concentration(n_factors: int) -> list[float]:
        """The shapes of the gamma priors on the factors' weights, mostly near zero, and last on none's."""
        return [TOTAL_CONCENTRATION / n_factors] * n_factors + [1.0]


def choose_n_factors(X: Float[np.ndarray, "n p"], prior: RegressionPrior) -> int:
    """The default prior switches surplus factors off, so it gets more, in steps that programs can share.

    It can also describe a factor on a few columns of many, which the singular values do not show. Two groups
    that must share a factor are selected together, and clear factors make it likely that weak ones remain.
    Those can be found only in a table that is not much wider than it is long.
    """
    count, most = spectrum.choose_n_factors(X), spectrum.most_automatic_factors(*X.shape)
    if prior.is_paper:
        return count
    clear = max(count - spectrum.SPARE_FACTORS, clear_scores(X, most).shape[1])
    wanted = clear + SPARE_FACTORS + min(clear, MOST_WEAK_FACTORS) * (X.shape[1] <= WIDE * len(X))
    return min(-(-wanted // FACTOR_STEP) * FACTOR_STEP, most)


def cluster_count_log_prior(n_factors: int) -> Float[np.ndarray, " k"]:
    """The log probability that the factors form 1, 2, …, k clusters. Most probably each is alone."""
    weights = np.arange(n_factors, 0, -1) ** -MERGER_DECAY
    return np.log(weights / weights.sum())


def clear_strength(count: int) -> float:
    """A squared t statistic that chance seldom gives to any of ``count`` loadings."""
    return 2 * math.log(count + 20)


def slab_moments(mean_square: Any, squared_spread: Any) -> tuple[Any, Any]:
    """The place m and variance v of the loadings' slab, N(±m, v), from m² + v and v / m²."""
    squared_place = mean_square / (1 + squared_spread)
    return squared_place**0.5, squared_place * squared_spread
