"""Gaussian processes on views of the rows, each as a ridge regression on its kernel's columns."""

from pfr_numpyro.core.scales import ScalePrior
from pfr_numpyro.regression.terms.base import Term

# Most of the prior's mass is on scales that change nothing, so that a linear truth stays linear.
RARELY_NEEDED = 0.15
HEAVY_TAIL, LARGEST_SCALE = 0.125, 100.0


class KernelTerm(Term):
    source = "features"
    typical_scale = 0.1

    @property
    def scale_prior(self) -> ScalePrior:
        return ScalePrior(RARELY_NEEDED, high=min(self.max_effect, LARGEST_SCALE), tail=HEAVY_TAIL)


class RankKernel(KernelTerm):
    name = "rank_kernel"


class RowKernel(KernelTerm):
    name = "row_kernel"


class FactorKernel(KernelTerm):
    name = "factor_kernel"


class SlopeKernel(KernelTerm):
    name = "slope_kernel"


# In the order of ``spectral.kernels.VIEWS``.
KERNEL_TERMS = (RankKernel, RowKernel, FactorKernel, SlopeKernel)
