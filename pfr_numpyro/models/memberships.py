"""The default prior on which factors a predictor loads on."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import xlog1py, xlogy
from jaxtyping import Float, Int, PRNGKeyArray
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample


class Memberships(Distribution):
    """k indicators. A predictor has a primary factor, or none, with chances ``shares`` (none is last).

    If it has one, it loads on each other factor at that factor's rate. Second loadings thus have rates of
    their own: where the data show none, a stray one that would join two groups becomes improbable.
    """

    arg_constraints = {  # noqa: RUF012
        "shares": constraints.simplex,
        "rates": constraints.independent(constraints.unit_interval, 1),
    }
    support = constraints.independent(constraints.boolean, 1)

    def __init__(
        self, shares: Float[Array, " k+1"], rates: Float[Array, " k"], *, validate_args: bool | None = None
    ) -> None:
        self.shares, self.rates = shares, rates
        super().__init__(event_shape=rates.shape, validate_args=validate_args)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Int[Array, "... k"]:
        primary_key, secondary_key = jax.random.split(key)
        k = len(self.rates)
        primary = jax.random.categorical(primary_key, jnp.log(self.shares), shape=sample_shape)[..., None]
        secondary = jax.random.bernoulli(secondary_key, self.rates, (*sample_shape, k))
        return ((primary == jnp.arange(k)) | ((primary < k) & secondary)).astype(int)

    @validate_sample
    def log_prob(self, value: Int[Array, "... k"]) -> Float[Array, "..."]:
        on = jnp.asarray(value, float)
        independent = (xlogy(on, self.rates) + xlog1py(1 - on, -self.rates)).sum(-1)
        claims = jnp.where(on == 1, self.shares[:-1] / self.rates, 0).sum(-1)
        some = on.any(-1)
        return jnp.where(some, independent + jnp.log(jnp.where(some, claims, 1)), jnp.log(self.shares[-1]))
