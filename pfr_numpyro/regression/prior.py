"""The settings of a regression's prior. It imports no JAX, so that a config can be checked without it."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self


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
    def resolve(cls, prior: "str | RegressionPrior", *, dtype: str = "float64") -> Self:
        """The prior that a name or object stands for, in this precision."""
        if isinstance(prior, cls):
            resolved = prior
        elif prior in ("default", "paper"):
            resolved = cls("paper", noise_floor=0.0, min_noise=0.0) if prior == "paper" else cls()
        else:
            raise ValueError(f'prior must be "default", "paper" or a RegressionPrior, not {prior!r}.')
        return replace(resolved, min_noise=max(resolved.min_noise, 1e-2)) if dtype == "float32" else resolved
