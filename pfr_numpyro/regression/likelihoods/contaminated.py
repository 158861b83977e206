"""Likelihoods under which a few responses are wrong: mistyped, swapped or mislabelled.

A wrong response has nothing to do with its row. The latent response is the right one, so every other update
runs as if there were no errors. Those of the flags and their rate are in ``wrong_responses``.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr
from jaxtyping import Float

from pfr_numpyro.regression.error_prior import ErrorPrior, read_error_prior
from pfr_numpyro.regression.likelihoods.normal import Normal
from pfr_numpyro.regression.likelihoods.probit import Probit

# Of a wrong value of a standardised y. Cauchy tails take in a swap and a lost decimal point alike.
ERROR_SCALE = 2.0
ERRORS_BY_SMALLER_CLASS = 0.1


class ContaminatedNormal(Normal):
    name = "contaminated_normal"
    has_latent_y = True
    has_errors = True

    def log_error_density(self, y: Array) -> Array:
        return -jnp.log(jnp.pi * ERROR_SCALE * (1 + (y / ERROR_SCALE) ** 2))

    def error_prior(self, X: Float[np.ndarray, "n p"], y: Float[np.ndarray, " n"]) -> ErrorPrior:
        return read_error_prior(X, y)

    def distribution_with_errors(self, mean: Array, sd: Array, rate: Array) -> Any:
        import numpyro.distributions as dist

        mixing = dist.Categorical(jnp.stack([1 - rate, rate], axis=-1))
        wrong = dist.Cauchy(jnp.zeros_like(mean), ERROR_SCALE)
        return dist.MixtureGeneral(mixing, [self.distribution(mean, sd), wrong])


class ContaminatedProbit(Probit):
    """A wrong label is a toss of a coin, and so names the right class half of the time."""

    name = "contaminated_probit"
    has_errors = True

    def log_error_density(self, y: Array) -> Array:
        return jnp.full_like(y, -jnp.log(2))

    def error_prior(self, X: Float[np.ndarray, "n p"], y: Float[np.ndarray, " n"]) -> ErrorPrior:
        """Errors are rare beside the smallest class, which must not pass for errors in the others."""
        counts = np.unique(y[~np.isnan(y)], return_counts=True)[1]
        share = counts.min() / counts.sum() * (len(counts) > 1)
        return ErrorPrior.even(len(y), ERRORS_BY_SMALLER_CLASS * share)

    def distribution_with_errors(self, mean: Array, sd: Array, rate: Array) -> Any:
        import numpyro.distributions as dist

        return dist.Bernoulli(rate / 2 + (1 - rate) * ndtr(mean / sd))

    def is_mistaken(self, y: Array, latent_y: Array) -> Array:
        return y * latent_y < 0
