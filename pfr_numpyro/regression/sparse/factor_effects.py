"""The default prior on which factors bear on y."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample

from pfr_numpyro.regression.sparse.memberships import (
    bearing_count_log_prior,
    cluster_totals,
    effect_set_log_prior,
    occupied,
)


class FactorEffects(Distribution):
    """k indicators, which are off wherever a factor has too few members."""

    support = constraints.independent(constraints.boolean, 1)
    pytree_data_fields = ("occupied", "clusters")

    def __init__(
        self, loadings: Float[Array, "p k"], clusters: Int[Array, " k"], *, validate_args: bool | None = None
    ) -> None:
        self.occupied, self.clusters = occupied(loadings.T), jnp.asarray(clusters)
        super().__init__(event_shape=self.occupied.shape, validate_args=validate_args)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Int[Array, "... k"]:
        """Clusters and their factors each queue in a random order, and the first few of each are taken."""
        count_key, order_key = jax.random.split(key)
        clusters, sizes = self.clusters, cluster_totals(self.occupied, self.clusters)
        logits = bearing_count_log_prior(jnp.arange(len(sizes) + 1), sizes)
        count = jax.random.categorical(count_key, logits, shape=(*sample_shape, 1))
        cluster_places, shares, places = jax.random.uniform(order_key, (3, *sample_shape, len(sizes)))
        taken = jnp.where(sizes > 0, cluster_places, 2).argsort(-1).argsort(-1) < count
        counts = taken * (1 + jnp.floor(shares * sizes))
        ahead = (places[..., None, :] < places[..., None]) & (clusters[:, None] == clusters) & self.occupied
        return (self.occupied & (ahead.sum(-1) < counts[..., clusters])).astype(int)

    @validate_sample
    def log_prob(self, value: Int[Array, "... k"]) -> Float[Array, "..."]:
        log_prior = jnp.vectorize(effect_set_log_prior, signature="(k),(k),(k)->()")
        return log_prior(value != 0, self.occupied, self.clusters)
