"""Ridge regressions on X."""

import math

import numpy as np
from jaxtyping import Float

from pfr_numpyro.core.scales import ScalePrior
from pfr_numpyro.regression.terms.base import Term
from pfr_numpyro.spectral.rank import centered, choose_n_factors, principal_scores, residual_scale

# This shape has a pole at zero, which lets a term that the data do not need switch itself off.
SWITCHABLE = 0.25
NOISE_FACTORS = 8
LEAST_NOISE = 1e-6


class Ridge(Term):
    name = "ridge"

    @property
    def scale_prior(self) -> ScalePrior:
        return ScalePrior(SWITCHABLE, high=self.max_effect / math.sqrt(self.size))

    @property
    def typical_scale(self) -> float:
        return 0.1 / math.sqrt(self.size)


class NoiseRidge(Ridge):
    """Each coefficient's scale is inverse to its column's noise: the paper's λ = γψ, made dense."""

    name = "noise_ridge"

    def read_local_scales(self, X: Float[np.ndarray, "n p"]) -> Float[np.ndarray, " p"]:  # type: ignore[override]
        deviations = centered(X)
        count = min(choose_n_factors(X), NOISE_FACTORS)
        noise = residual_scale(deviations, principal_scores(deviations)[0][:, :count])
        scales = 1 / np.maximum(noise, max(np.median(noise) / 2, LEAST_NOISE))
        return scales / np.sqrt(np.mean(scales**2))
