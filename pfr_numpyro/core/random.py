"""Random variates that are cheap to compile and to draw, most of them from given normals and uniforms."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int, PRNGKeyArray


def fast_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """Derive a Philox key from any key. Philox compiles in about a third of Threefry's time."""
    # Before 0.12, JAX cannot partition Philox over several devices.
    partitions = jax.__version_info__ >= (0, 12) or jax.device_count() == 1
    return jax.random.wrap_key_data(
        jax.random.key_data(key)[-2:], impl="philox4x32" if partitions else "threefry2x32"
    )


def open_uniform(key: PRNGKeyArray, shape: tuple[int, ...] = ()) -> Float[Array, "..."]:
    """Uniforms strictly inside (0, 1), so that their logarithms and reciprocals are finite."""
    return jax.random.uniform(key, shape, minval=jnp.finfo(jnp.result_type(float)).epsneg)


def try_gamma(
    concentration: ArrayLike, normal: Float[Array, "*batch"], uniform: Float[Array, "*batch"]
) -> tuple[Float[Array, "*batch"], Bool[Array, "*batch"]]:
    """One Marsaglia–Tsang trial at a unit-rate gamma with concentration >= 1, and its success.

    Success does not depend on the chain's state, so a Gibbs step that keeps its old value on
    failure (at most 5% of trials) is exact, and needs no loop.
    """
    d = jnp.asarray(concentration) - 1 / 3
    root = 1 + normal * lax.rsqrt(9 * d)
    cube = jnp.where(root > 0, root, 1) ** 3
    return d * cube, (root > 0) & (jnp.log(uniform) < normal**2 / 2 + d * (1 - cube + jnp.log(cube)))


def try_bounded_gamma(
    concentration: ArrayLike,
    rate: Float[Array, "*#batch"],
    upper: ArrayLike,
    normal: Float[Array, "*batch"],
    uniforms: Float[Array, "2 *batch"],
) -> tuple[Float[Array, "*batch"], Bool[Array, "*batch"]]:
    """One rejection trial at a gamma restricted to values under ``upper``, and its success.

    Where the bound cuts off most of the mass, the envelope is the tangent of the log density of
    the logarithm at the bound. So a trial succeeds about a third of the time at worst.
    """
    a = jnp.asarray(concentration)
    plain, plain_success = try_gamma(a, normal, uniforms[0])
    bound = rate * upper
    slope = a - bound
    binding = slope > 0.4 * jnp.sqrt(a)
    log_ratio = jnp.log(uniforms[1]) / jnp.where(binding, slope, 1)
    tangent_success = jnp.log(uniforms[0]) < bound * (log_ratio - jnp.expm1(log_ratio))
    return (
        jnp.where(binding, upper * jnp.exp(log_ratio), plain / rate),
        jnp.where(binding, tangent_success, plain_success & (plain < bound)),
    )


def draw_category(
    log_weights: Float[Array, "m *batch"], uniforms: Float[Array, "m *batch"]
) -> Int[Array, "*batch"]:
    """Categorical draws by the Gumbel-max trick."""
    # Fused into the argmax, the logarithms would not be vectorised.
    return jnp.argmax(lax.optimization_barrier(log_weights - jnp.log(-jnp.log(uniforms))), axis=0)
