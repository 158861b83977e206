"""The prior on scales that the paper uses throughout."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import betainc, betaln
from jax.typing import ArrayLike
from jaxtyping import Float, PRNGKeyArray
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample

from pfr_numpyro.priors.regression import STRAWDERMAN_BERGER


class BetaPrimeScale(Distribution):
    """A scale s in (low, high), with density ∝ s^(2a − 1) (1 + s²)^−(a + 1/2), so that s² is beta prime.

    The concentration a = 1/2 gives the half-Cauchy. It and ``high`` are plain numbers.
    """

    arg_constraints = {"low": constraints.nonnegative}  # noqa: RUF012
    pytree_data_fields = ("low",)
    pytree_aux_fields = ("concentration", "high")

    def __init__(
        self,
        concentration: float,
        low: ArrayLike = 0.0,
        high: float = math.inf,
        *,
        validate_args: bool | None = None,
    ) -> None:
        self.concentration, self.low, self.high = concentration, low, high
        super().__init__(batch_shape=jnp.shape(low), validate_args=validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        if math.isinf(self.high):
            return constraints.greater_than(self.low)
        return constraints.interval(self.low, self.high)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Float[Array, "..."]:
        shape = sample_shape + self.batch_shape

        def inside(value: Array) -> Array:
            return (value > self.low) & (value < self.high)

        def retry(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            key, value = carry
            key, numerator_key, denominator_key = jax.random.split(key, 3)
            numerator = jnp.sqrt(2 * jax.random.gamma(numerator_key, self.concentration, shape))
            return key, jnp.where(
                inside(value), value, numerator / abs(jax.random.normal(denominator_key, shape))
            )

        return lax.while_loop(lambda carry: ~inside(carry[1]).all(), retry, (key, jnp.zeros(shape)))[1]

    @validate_sample
    def log_prob(self, value: Float[Array, "..."]) -> Float[Array, "..."]:
        a = self.concentration
        above_low, above_high = (betainc(0.5, a, 1 / (1 + jnp.square(end))) for end in (self.low, self.high))
        log_normalizer = betaln(a, 0.5) + jnp.log((above_low - above_high) / 2)
        return (2 * a - 1) * jnp.log(value) - (a + 0.5) * jnp.log1p(value**2) - log_normalizer


class StrawdermanBerger(BetaPrimeScale):
    """A scale with density ∝ s (1 + s²)^−3/2 in (low, high)."""

    def __init__(
        self, low: ArrayLike = 0.0, high: float = math.inf, *, validate_args: bool | None = None
    ) -> None:
        super().__init__(STRAWDERMAN_BERGER, low, high, validate_args=validate_args)
