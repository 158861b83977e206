"""The one place that chooses between the default and the published prior, dense or sparse."""

from pfr_numpyro.regression.paper import PaperSampler
from pfr_numpyro.regression.prior import RegressionPrior
from pfr_numpyro.regression.sparse.paper import SparsePaperSampler
from pfr_numpyro.regression.sparse.sweep import SparseSampler
from pfr_numpyro.regression.sweep import RegressionSampler

SAMPLERS: dict[str, tuple[type[RegressionSampler], type[RegressionSampler]]] = {
    "default": (RegressionSampler, SparseSampler),
    "paper": (PaperSampler, SparsePaperSampler),
}


def sampler_type(prior: RegressionPrior, sparse: bool) -> type[RegressionSampler]:
    return SAMPLERS[prior.family][bool(sparse)]
