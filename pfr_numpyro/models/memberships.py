"""The default prior on which predictors load on which factors."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample

from pfr_numpyro.memberships import count_memberships, regime_log_likelihoods
from pfr_numpyro.priors.sparse import OVERLAP_PROBABILITY


class Memberships(Distribution):
    """A (p, k) matrix of indicators, with the prior that ``pfr_numpyro.memberships`` describes."""

    arg_constraints = {  # noqa: RUF012
        "weights": constraints.independent(constraints.positive, 1),
        "overlap": constraints.positive,
    }
    support = constraints.independent(constraints.boolean, 2)

    def __init__(
        self,
        weights: Float[Array, " k+1"],
        overlap: Float[Array, ""],
        p: int,
        *,
        validate_args: bool | None = None,
    ) -> None:
        self.weights, self.overlap = weights, overlap
        super().__init__(event_shape=(p, len(weights) - 1), validate_args=validate_args)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Int[Array, "... p k"]:
        """A row's first factor, with the weight of all sets that start there, then its later ones."""
        regime_key, first_key, later_key = jax.random.split(key, 3)
        p, k = self.event_shape
        overlapping = jax.random.bernoulli(regime_key, OVERLAP_PROBABILITY, (*sample_shape, 1, 1))
        odds = overlapping * self.overlap * self.weights.at[k].set(0)
        later = jax.lax.cumsum(jnp.log1p(odds), odds.ndim - 1, reverse=True) - jnp.log1p(odds)
        first = jax.random.categorical(first_key, jnp.log(self.weights) + later, shape=(*sample_shape, p))
        joins = jax.random.bernoulli(later_key, (odds / (1 + odds))[..., :k], (*sample_shape, p, k))
        offset = jnp.arange(k) - first[..., None]
        return ((offset == 0) | ((offset > 0) & joins)).astype(int)

    @validate_sample
    def log_prob(self, value: Int[Array, "... p k"]) -> Float[Array, "..."]:
        def one(matrix: Array) -> Array:
            counts, log_weights = count_memberships(matrix.T != 0), jnp.log(self.weights)
            regimes = regime_log_likelihoods(counts, log_weights, jnp.log(self.overlap))
            return counts.members @ log_weights + jnp.logaddexp(*regimes)

        return jnp.vectorize(one, signature="(p,k)->()")(value)
