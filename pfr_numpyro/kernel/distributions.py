"""The prior on scales that the paper uses throughout."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, PRNGKeyArray
from numpyro.distributions import Distribution, constraints
from scipy import special

from pfr_numpyro.core.scales import HALF_CAUCHY, STRAWDERMAN_BERGER


class BetaPrimeScale(Distribution):
    """A scale s in (low, high), with density ∝ s^(2a − 1) (1 + s²)^−(a + 1/2), so that s² is beta prime.

    The concentration a = 1/2 gives the half-Cauchy. It and ``high`` are plain numbers, and so is ``low``
    unless a = 1.
    """

    arg_constraints = {"low": constraints.nonnegative}  # noqa: RUF012
    pytree_data_fields = ("low", "mass")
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
        self.mass = self._survival(low) - self._survival(high)
        super().__init__(batch_shape=np.shape(low), validate_args=validate_args)

    def _survival(self, scale: Any) -> Any:
        """The mass above ``scale``, before truncation."""
        if self.concentration == STRAWDERMAN_BERGER:
            return (1 + scale**2) ** -0.5
        return float(special.betainc(0.5, self.concentration, 1 / (1 + scale**2)))

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        if math.isinf(self.high):
            return constraints.greater_than(self.low)
        return constraints.interval(self.low, self.high)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Float[Array, "..."]:
        shape = sample_shape + self.batch_shape
        if self.concentration not in (HALF_CAUCHY, STRAWDERMAN_BERGER):
            return self._sample_by_rejection(key, shape)
        uniform = jax.random.uniform(key, shape, minval=jnp.finfo(jnp.result_type(float)).eps)
        below = 1 - self._survival(self.low) + uniform * self.mass
        above = self._survival(self.high) + (1 - uniform) * self.mass
        if self.concentration == HALF_CAUCHY:
            return jnp.sin(jnp.pi / 2 * below) / jnp.sin(jnp.pi / 2 * above)
        return jnp.sqrt(below * (1 + above)) / above

    def _sample_by_rejection(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "..."]:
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

    def log_prob(self, value: Float[Array, "..."]) -> Float[Array, "..."]:
        a = self.concentration
        density = -(a + 0.5) * jnp.log1p(value**2) - float(special.betaln(a, 0.5)) - jnp.log(self.mass / 2)
        if a != HALF_CAUCHY:
            density += (2 * a - 1) * jnp.log(value)
        return jnp.where((value >= self.low) & (value <= self.high), density, -jnp.inf)


class StrawdermanBerger(BetaPrimeScale):
    """A scale with density ∝ s (1 + s²)^−3/2 in (low, high)."""

    def __init__(
        self, low: ArrayLike = 0.0, high: float = math.inf, *, validate_args: bool | None = None
    ) -> None:
        super().__init__(STRAWDERMAN_BERGER, low, high, validate_args=validate_args)
