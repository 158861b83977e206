"""The default prior on which factors bear on y."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample

from pfr_numpyro.memberships import any_overlap, effect_count_log_prior, effect_set_log_prior, occupied


class FactorEffects(Distribution):
    """k indicators, which are off wherever a factor has too few members."""

    support = constraints.independent(constraints.boolean, 1)
    pytree_data_fields = ("occupied", "overlapping")

    def __init__(self, loadings: Float[Array, "p k"], *, validate_args: bool | None = None) -> None:
        self.occupied, self.overlapping = occupied(loadings.T), any_overlap(loadings.T)
        super().__init__(event_shape=self.occupied.shape, validate_args=validate_args)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Int[Array, "... k"]:
        count_key, order_key = jax.random.split(key)
        k = len(self.occupied)
        logits = effect_count_log_prior(jnp.arange(k + 1), self.occupied.sum(), self.overlapping)
        count = jax.random.categorical(count_key, logits, shape=sample_shape)
        places = jnp.where(self.occupied, jax.random.uniform(order_key, (*sample_shape, k)), 2)
        return (places.argsort(-1).argsort(-1) < count[..., None]).astype(int)

    @validate_sample
    def log_prob(self, value: Int[Array, "... k"]) -> Float[Array, "..."]:
        possible = ((value == 0) | self.occupied).all(-1)
        return jnp.where(
            possible, effect_set_log_prior(value.sum(-1), self.occupied.sum(), self.overlapping), -jnp.inf
        )
