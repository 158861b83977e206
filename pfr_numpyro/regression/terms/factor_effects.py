"""The regression on the scores. A factor's effect shrinks with its loadings: θ_h ~ N(0, κ² τ_h² q_h²)."""

from typing import Any

from pfr_numpyro.core.scales import ScalePrior
from pfr_numpyro.regression.factors import FactorState
from pfr_numpyro.regression.terms.base import Term
from pfr_numpyro.regression.terms.horseshoe import local_scale_prior


class FactorEffects(Term):
    name = "theta"
    source = "scores"
    typical_scale = 0.3

    @property
    def scale_prior(self) -> ScalePrior | None:
        return ScalePrior(high=self.max_effect) if self.size else None

    @property
    def local_prior(self) -> ScalePrior:
        return local_scale_prior(1, self.max_effect)

    def unit_sd(self, local_scale: Any, factors: FactorState) -> Any:
        return local_scale * factors.loading_scale
