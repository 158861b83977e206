"""The default prior on the clusters of factors, and on which predictors load on which factors."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample

from pfr_numpyro.regression.sparse.memberships import (
    cluster_log_prior,
    count_memberships,
    draw_clusters,
    membership_log_prior,
    predictor_clusters,
)


class FactorClusters(Distribution):
    """A label for each of k factors."""

    def __init__(self, k: int, *, validate_args: bool | None = None) -> None:
        super().__init__(event_shape=(k,), validate_args=validate_args)

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.integer_interval(0, self.event_shape[0] - 1), 1)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Int[Array, "... k"]:
        uniforms = jax.random.uniform(key, (*sample_shape, 4, *self.event_shape))
        return jnp.vectorize(draw_clusters, signature="(4,k)->(k)")(uniforms).astype(int)

    @validate_sample
    def log_prob(self, value: Int[Array, "... k"]) -> Float[Array, "..."]:
        return jnp.vectorize(cluster_log_prior, signature="(k)->()")(value)


class Memberships(Distribution):
    """A (p, k) matrix of indicators, with the prior that ``pfr_numpyro.memberships`` describes."""

    arg_constraints = {  # noqa: RUF012
        "weights": constraints.independent(constraints.positive, 1),
        "overlap": constraints.positive,
    }
    support = constraints.independent(constraints.boolean, 2)
    pytree_data_fields = ("clusters",)

    def __init__(
        self,
        weights: Float[Array, " k+1"],
        overlap: Float[Array, ""],
        clusters: Int[Array, " k"],
        p: int,
        *,
        validate_args: bool | None = None,
    ) -> None:
        self.weights, self.overlap, self.clusters = weights, overlap, clusters
        super().__init__(event_shape=(p, len(clusters)), validate_args=validate_args)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Int[Array, "... p k"]:
        """A row's first factor, with the weight of all sets that start there, then its later ones."""
        first_key, later_key = jax.random.split(key)
        p, k = self.event_shape
        later = jnp.pad(jnp.triu(self.clusters[:, None] == self.clusters, 1), ((0, 1), (0, 0)))
        odds = self.overlap * jnp.asarray(self.weights)[:k]
        logits = jnp.log(self.weights) + later @ jnp.log1p(odds)
        first = jax.random.categorical(first_key, logits, shape=(*sample_shape, p))
        joins = jax.random.bernoulli(later_key, odds / (1 + odds), (*sample_shape, p, k))
        return ((jnp.arange(k) == first[..., None]) | (later[first] & joins)).astype(int)

    @validate_sample
    def log_prob(self, value: Int[Array, "... p k"]) -> Float[Array, "..."]:
        def one(matrix: Array) -> Array:
            members, clusters = matrix.T != 0, jnp.asarray(self.clusters)
            within = ~members | (clusters[:, None] == predictor_clusters(members, clusters))
            parameters = jnp.log(self.weights), jnp.log(self.overlap), clusters
            return jnp.where(
                within.all(), membership_log_prior(count_memberships(members), *parameters), -jnp.inf
            )

        return jnp.vectorize(one, signature="(p,k)->()")(value)
