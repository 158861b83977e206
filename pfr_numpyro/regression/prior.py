"""The priors of partial factor regression."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

HALF_CAUCHY = 0.5
STRAWDERMAN_BERGER = 1.0
# A pole at zero lets a term that the data do not need switch itself off.
SWITCHABLE = 0.25
PROBIT_MIN_NOISE = 0.3
PROBIT_LOCAL_BOUND = 5.0


class ScalePrior(NamedTuple):
    """The density ∝ s^(2 shape − 1) (1 + s²)^−(shape + 1/2) of a scale s in (low, high)."""

    shape: float
    low: float = 0.0
    high: float = math.inf


@dataclass(frozen=True)
class RegressionPrior:
    """A prior for partial factor regression, stated for standardised X and y.

    Parameters
    ----------
    family
        ``"paper"`` centres y's regression on the factor model, with horseshoe loadings. ``"default"``
        adds factor effects and a ridge term to a horseshoe regression, with one scale for each factor.
    noise_floor
        The least noise standard deviation of a predictor, as a share of the median residual standard
        deviation of a rank-k SVD.
    min_noise
        The least noise standard deviation of any predictor, whatever the data, and a third of y's.
        In float32 it is at least 0.01.
    max_effect
        For a probit only: about the largest standard deviation that one term may give the latent
        response. Separable classes put no upper limit on the coefficients, so the prior must.
    location_scale
        The standard deviation of the normal priors on means and on covariates' coefficients.
        A probit uses at most 5.
    """

    family: Literal["default", "paper"] = "default"
    noise_floor: float = 0.5
    min_noise: float = 1e-4
    max_effect: float = 3.0
    location_scale: float = 100.0

    def __post_init__(self) -> None:
        if self.family not in ("default", "paper"):
            raise ValueError(f'family must be "default" or "paper", not {self.family!r}.')
        for name in ("noise_floor", "min_noise"):
            if not 0 <= getattr(self, name) < 1:
                raise ValueError(f"{name} must lie in [0, 1), not {getattr(self, name)!r}.")
        if not 1 <= self.max_effect < math.inf:
            raise ValueError(f"max_effect must be finite and at least 1, not {self.max_effect!r}.")
        if not 0 < self.location_scale < math.inf:
            raise ValueError(f"location_scale must be positive and finite, not {self.location_scale!r}.")

    @classmethod
    def resolve(cls, prior: "str | RegressionPrior", *, binary: bool = False, dtype: str = "float64") -> Self:
        """The prior that a name or object stands for, for this kind of response and precision."""
        if isinstance(prior, cls):
            resolved = prior
        elif prior in ("default", "paper"):
            resolved = cls("paper", noise_floor=0.0, min_noise=0.0) if prior == "paper" else cls()
        else:
            raise ValueError(f'prior must be "default", "paper" or a RegressionPrior, not {prior!r}.')
        if dtype == "float32":
            resolved = replace(resolved, min_noise=max(resolved.min_noise, 1e-2))
        return replace(resolved, location_scale=min(resolved.location_scale, 5.0)) if binary else resolved

    @property
    def is_paper(self) -> bool:
        return self.family == "paper"

    def local_scale(self, size: int, binary: bool) -> ScalePrior:
        """The local scales of the horseshoe on ``size`` direct effects."""
        return ScalePrior(HALF_CAUCHY, high=max(size / 2, PROBIT_LOCAL_BOUND) if binary else math.inf)

    def theta_local_scale(self, binary: bool) -> ScalePrior:
        """The local scales of the factors' effects."""
        return ScalePrior(HALF_CAUCHY, high=PROBIT_LOCAL_BOUND if binary else math.inf)

    def global_scales(self, n_features: int, n_factors: int, binary: bool) -> dict[str, ScalePrior]:
        """The global scales of y's regression, by site name. Without factors it is a plain horseshoe."""
        most = self.max_effect if binary else math.inf
        largest_local = self.local_scale(n_features, binary=True).high
        # σ has a higher floor than ψ, below which a float32 cannot resolve a large effect.
        scales = {
            "sigma": ScalePrior(STRAWDERMAN_BERGER, PROBIT_MIN_NOISE if binary else 3 * self.min_noise, most),
            "direct_scale": ScalePrior(HALF_CAUCHY, high=most / largest_local),
        }
        if n_factors and not self.is_paper:
            scales["theta_scale"] = ScalePrior(HALF_CAUCHY, high=most)
            scales["ridge_scale"] = ScalePrior(SWITCHABLE, high=most / math.sqrt(n_features))
        return scales
