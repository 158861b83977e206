"""A ridge regression on X."""

import math

from pfr_numpyro.core.scales import ScalePrior
from pfr_numpyro.regression.terms.base import Term

# This shape has a pole at zero, which lets a term that the data do not need switch itself off.
SWITCHABLE = 0.25


class Ridge(Term):
    name = "ridge"

    @property
    def scale_prior(self) -> ScalePrior:
        return ScalePrior(SWITCHABLE, high=self.max_effect / math.sqrt(self.size))

    @property
    def typical_scale(self) -> float:
        return 0.1 / math.sqrt(self.size)
