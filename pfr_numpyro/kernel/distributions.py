"""The distributions that NumPyro lacks: the paper's prior on scales, and a precise low-rank normal."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, PRNGKeyArray
from numpyro.distributions import Distribution, LowRankMultivariateNormal, constraints
from scipy import special

from pfr_numpyro.core.scales import HALF_CAUCHY, STRAWDERMAN_BERGER
from pfr_numpyro.run.runner import full_precision


class BetaPrimeScale(Distribution):
    """A scale s in (low, high), with density ∝ s^(2a − 1) (1 + s²)^−(a + tail), so that s² is beta prime.

    The concentration a = 1/2 gives the half-Cauchy. It, ``high`` and ``tail`` are plain numbers, and so is
    ``low`` but for Strawderman–Berger.
    """

    arg_constraints = {"low": constraints.nonnegative}  # noqa: RUF012
    pytree_data_fields = ("low", "mass")
    pytree_aux_fields = ("concentration", "high", "tail")

    def __init__(
        self,
        concentration: float,
        low: ArrayLike = 0.0,
        high: float = math.inf,
        tail: float = 0.5,
        *,
        validate_args: bool | None = None,
    ) -> None:
        self.concentration, self.low, self.high, self.tail = concentration, low, high, tail
        self.mass = self._survival(low) - self._survival(high)
        super().__init__(batch_shape=np.shape(low), validate_args=validate_args)

    def _survival(self, scale: Any) -> Any:
        """The mass above ``scale``, before truncation."""
        if (self.concentration, self.tail) == (STRAWDERMAN_BERGER, 0.5):
            return (1 + scale**2) ** -0.5
        return float(special.betainc(self.tail, self.concentration, 1 / (1 + scale**2)))

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        if math.isinf(self.high):
            return constraints.greater_than(self.low)
        return constraints.interval(self.low, self.high)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Float[Array, "..."]:
        shape = sample_shape + self.batch_shape
        if self.concentration not in (HALF_CAUCHY, STRAWDERMAN_BERGER) or self.tail != 0.5:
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
            numerator = jax.random.loggamma(numerator_key, self.concentration, shape)
            denominator = jax.random.loggamma(denominator_key, self.tail, shape)
            return key, jnp.where(inside(value), value, jnp.exp((numerator - denominator) / 2))

        return lax.while_loop(lambda carry: ~inside(carry[1]).all(), retry, (key, jnp.zeros(shape)))[1]

    def log_prob(self, value: Float[Array, "..."]) -> Float[Array, "..."]:
        a, b = self.concentration, self.tail
        density = -(a + b) * jnp.log1p(value**2) - float(special.betaln(a, b)) - jnp.log(self.mass / 2)
        if a != HALF_CAUCHY:
            density += (2 * a - 1) * jnp.log(value)
        return jnp.where((value >= self.low) & (value <= self.high), density, -jnp.inf)


class StrawdermanBerger(BetaPrimeScale):
    """A scale with density ∝ s (1 + s²)^−3/2 in (low, high)."""

    def __init__(
        self, low: ArrayLike = 0.0, high: float = math.inf, *, validate_args: bool | None = None
    ) -> None:
        super().__init__(STRAWDERMAN_BERGER, low, high, validate_args=validate_args)


class LowRankNormal(LowRankMultivariateNormal):
    """Its log density is a small difference of large products, which a GPU's default TF32 would ruin."""

    @full_precision()
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    @full_precision()
    def log_prob(self, value: Any) -> Float[Array, "..."]:
        return super().log_prob(value)
