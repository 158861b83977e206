"""A random effect for each group of rows, such as a subject's visits or a batch."""

from pfr_numpyro.core.scales import ScalePrior
from pfr_numpyro.regression.terms.base import Term


class GroupEffects(Term):
    name = "group_effect"
    source = "groups"
    typical_scale = 0.3

    @property
    def scale_prior(self) -> ScalePrior:
        return ScalePrior(high=self.max_effect)
