"""The priors of partial factor regression."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

HALF_CAUCHY = 0.5
STRAWDERMAN_BERGER = 1.0
# A pole at zero lets a term that the data do not need switch itself off.
SWITCHABLE = 0.25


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
        The least noise standard deviation of y and of any predictor, whatever the data.
    max_scale, max_local_scale
        Upper bounds on the global scales of y's regression, and on its horseshoes' local scales.
    location_scale
        The standard deviation of the normal priors on means and on covariates' coefficients.
    """

    family: Literal["default", "paper"] = "default"
    noise_floor: float = 0.5
    min_noise: float = 1e-4
    max_scale: float = math.inf
    max_local_scale: float = math.inf
    location_scale: float = 100.0

    def __post_init__(self) -> None:
        if self.family not in ("default", "paper"):
            raise ValueError(f'family must be "default" or "paper", not {self.family!r}.')
        for name in ("noise_floor", "min_noise"):
            if not 0 <= getattr(self, name) < 1:
                raise ValueError(f"{name} must lie in [0, 1), not {getattr(self, name)!r}.")
        for name in ("max_scale", "max_local_scale"):
            if not getattr(self, name) >= 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)!r}.")
        if not 0 < self.location_scale < math.inf:
            raise ValueError(f"location_scale must be positive and finite, not {self.location_scale!r}.")

    @classmethod
    def resolve(cls, prior: "str | RegressionPrior", *, binary: bool = False, dtype: str = "float64") -> Self:
        """The prior that a name stands for. A prior object is taken as it is."""
        if isinstance(prior, cls):
            return prior
        if prior not in ("default", "paper"):
            raise ValueError(f'prior must be "default", "paper" or a RegressionPrior, not {prior!r}.')
        named = cls("paper", noise_floor=0.0, min_noise=0.0) if prior == "paper" else cls()
        if prior == "default" and dtype == "float32":
            named = replace(named, min_noise=1e-2)
        # Separable classes put no upper limit on the coefficients, so the prior must.
        return replace(named, max_scale=3.0, max_local_scale=1e3, location_scale=5.0) if binary else named

    @property
    def is_paper(self) -> bool:
        return self.family == "paper"

    @property
    def local_scale(self) -> ScalePrior:
        return ScalePrior(HALF_CAUCHY, high=self.max_local_scale)

    def global_scales(self, n_factors: int, binary: bool) -> dict[str, ScalePrior]:
        """The global scales of y's regression, by site name. Without factors it is a plain horseshoe."""
        least_noise = max(self.min_noise, 0.1) if binary else self.min_noise
        scales = {
            "sigma": ScalePrior(STRAWDERMAN_BERGER, least_noise, self.max_scale),
            "direct_scale": ScalePrior(HALF_CAUCHY, high=self.max_scale),
        }
        if n_factors and not self.is_paper:
            scales["theta_scale"] = ScalePrior(HALF_CAUCHY, high=self.max_scale)
            scales["ridge_scale"] = ScalePrior(SWITCHABLE, high=self.max_scale)
        return scales
