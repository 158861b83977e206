"""Normal noise."""

from typing import Any

from jax import Array

from pfr_numpyro.regression.likelihoods.base import Likelihood


class Normal(Likelihood):
    name = "normal"

    def distribution(self, mean: Array, sd: Array) -> Any:
        import numpyro.distributions as dist

        return dist.Normal(mean, sd)
