"""The NumPyro statement of the default sparse prior, whose arithmetic is in ``memberships``."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample

from pfr_numpyro.kernel.blocks import Block
from pfr_numpyro.regression.factors import FactorState
from pfr_numpyro.regression.sparse import memberships, prior


def sample_rate(block: Block, role: str, rate: prior.Rate) -> Any:
    return block.sample(role, dist.Beta(rate.included, rate.excluded)) if rate.learned else rate.included


def sample_clustered_loadings(block: Block, factors: FactorState) -> FactorState:
    """The slab is a normal on each side of zero, in units of ψ."""
    scale = block.scale("loading_scale", prior.LOADING_SCALE, "factor")
    block.follow_draws(factor=(k := len(scale)))
    weights = block.sample("factor_weight", dist.Gamma(np.array(prior.weight_concentration(k))).to_event(1))
    overlap_scale = block.scale("overlap_scale", prior.OVERLAP_SCALE)
    clusters = block.sample("factor_cluster", FactorClusters(k), "factor")
    pattern = Memberships(weights, overlap_scale**2, clusters, len(factors.psi))
    included = block.sample("loading_included", pattern, "feature", "factor")

    spread = block.scale("loading_spread", prior.LOADING_SPREAD)
    location, variance = prior.slab_moments(scale[:, None] ** 2, spread**2)
    normals = dist.Normal(np.array([-1, 1]) * location, jnp.sqrt(variance))
    mixture = dist.MixtureSameFamily(dist.Categorical(np.full(2, 0.5)), normals)
    units = included * block.sample("loading_slab", mixture, "feature", "factor")
    loadings = block.record("loadings", factors.psi[:, None] * units, "feature", "factor")
    clustering = memberships.Clustering(clusters, jnp.log(weights), overlap_scale, spread)
    return factors._replace(loadings=loadings.T, loading_scale=scale, loading_prior=clustering)


class FactorClusters(Distribution):
    """A label for each of k factors."""

    def __init__(self, k: int, *, validate_args: bool | None = None) -> None:
        super().__init__(event_shape=(k,), validate_args=validate_args)

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.integer_interval(0, self.event_shape[0] - 1), 1)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Int[Array, "*sample k"]:
        uniforms = jax.random.uniform(key, (*sample_shape, 4, *self.event_shape))
        return jnp.vectorize(memberships.draw_clusters, signature="(4,k)->(k)")(uniforms).astype(int)

    @validate_sample
    def log_prob(self, value: Int[Array, "*sample k"]) -> Float[Array, "..."]:
        return jnp.vectorize(memberships.cluster_log_prior, signature="(k)->()")(value)


class Memberships(Distribution):
    """A (p, k) matrix of indicators of the loadings."""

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

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Int[Array, "*sample p k"]:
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
    def log_prob(self, value: Int[Array, "*sample p k"]) -> Float[Array, "..."]:
        def one(matrix: Array) -> Array:
            members, clusters = matrix.T != 0, jnp.asarray(self.clusters)
            within = ~members | (clusters[:, None] == memberships.predictor_clusters(members, clusters))
            parameters = jnp.log(self.weights), jnp.log(self.overlap), clusters
            log_prior = memberships.membership_log_prior(memberships.count_memberships(members), *parameters)
            return jnp.where(within.all(), log_prior, -jnp.inf)

        return jnp.vectorize(one, signature="(p,k)->()")(value)


class ActiveFactors(Distribution):
    """Which factors have an effect on y. One with too few members has none."""

    support = constraints.independent(constraints.boolean, 1)
    pytree_data_fields = ("occupied", "clusters")

    def __init__(
        self, loadings: Float[Array, "p k"], clusters: Int[Array, " k"], *, validate_args: bool | None = None
    ) -> None:
        self.occupied, self.clusters = memberships.occupied(loadings.T), jnp.asarray(clusters)
        super().__init__(event_shape=self.occupied.shape, validate_args=validate_args)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Int[Array, "*sample k"]:
        """The first few clusters in a random order, and the first few factors of each in another."""
        count_key, order_key = jax.random.split(key)
        clusters, sizes = self.clusters, memberships.cluster_totals(self.occupied, self.clusters)
        logits = memberships.active_count_log_prior(jnp.arange(len(sizes) + 1), sizes)
        count = jax.random.categorical(count_key, logits, shape=(*sample_shape, 1))
        cluster_order, shares, order = jax.random.uniform(order_key, (3, *sample_shape, len(sizes)))
        taken = jnp.where(sizes > 0, cluster_order, 2).argsort(-1).argsort(-1) < count
        counts = taken * (1 + jnp.floor(shares * sizes))
        ahead = (order[..., None, :] < order[..., None]) & (clusters[:, None] == clusters) & self.occupied
        return (self.occupied & (ahead.sum(-1) < counts[..., clusters])).astype(int)

    @validate_sample
    def log_prob(self, value: Int[Array, "*sample k"]) -> Float[Array, "..."]:
        log_prior = jnp.vectorize(memberships.active_set_log_prior, signature="(k),(k),(k)->()")
        return log_prior(value != 0, self.occupied, self.clusters)
