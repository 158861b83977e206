"""The latent responses of a probit: normals that keep their signs."""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Float

from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.collapsed import Collapsed, Factorization

TURNS = 32


def signed_normal(
    uniform: Float[Array, "*batch"], mean: Float[Array, "*batch"], scale: Array, sign: Float[Array, "*batch"]
) -> Float[Array, "*batch"]:
    """N(mean, scale²) restricted to the given sign, by inverting its tail probability."""
    bound = -sign * mean / scale
    tail = uniform * ndtr(-bound)
    # Where the tail probability underflows, the tail is Rayleigh to within 1/bound².
    far = tail < jnp.finfo(tail.dtype).tiny
    z = jnp.where(far, jnp.sqrt(bound**2 - 2 * jnp.log(uniform)), -ndtri(tail))
    return sign * scale * jnp.maximum(z - bound, jnp.finfo(tail.dtype).eps)


def turn_latents(
    stream: Stream, system: Collapsed, root: Float[Array, "n n"], signs: Float[Array, " n"]
) -> Float[Array, " n"]:
    """Move all latent responses at once, along ellipses through draws from their normal distribution.

    Each move is uniform on the arc that keeps every sign (Gessner, Kanjilal and Hennig 2020). Where a
    few directions dwarf the noise, these go much further than updates of one response at a time.
    """
    n, c = system.covariates.shape
    draws = (
        stream.normal(TURNS, n) @ root.T
        + system.location_scale * stream.normal(TURNS, c) @ system.covariates.T
    )

    def turn(centered: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
        draw, uniform = inputs
        middle = jnp.arctan2(signs * draw, signs * centered)
        cosine = -signs * system.offset / jnp.hypot(centered, draw)
        half_width = jnp.where((signs != 0) & (cosine > -1), jnp.arccos(jnp.clip(cosine, -1, 1)), jnp.inf)
        low, high = (middle - half_width).max(), (middle + half_width).min()
        angle = jnp.where(jnp.isfinite(low), low + uniform * (high - low), 2 * jnp.pi * uniform)
        return centered * jnp.cos(angle) + draw * jnp.sin(angle), None

    inputs = (draws * jnp.abs(signs), stream.uniform(TURNS))
    return system.offset + lax.scan(turn, system.response - system.offset, inputs)[0]


def update_collapsed_latents(
    stream: Stream, system: Collapsed, factors: Factorization, signs: Float[Array, " n"]
) -> tuple[Float[Array, " n"], Factorization]:
    """Each latent response given the others, with every coefficient integrated out. Sign 0 stays 0.

    The factorization comes back with α's linear term for the new responses.
    """
    n = len(signs)
    inverse = cho_solve((factors.root, True), jnp.eye(n))
    pulled = solve_triangular(factors.covariate_root, system.covariates.T @ inverse, lower=True)
    precision = inverse - pulled.T @ pulled
    uniforms = stream.uniform(n)

    def update(row: Array, latent: Array) -> Array:
        variance = 1 / precision[row, row]
        mean = latent[row] - variance * precision[row] @ (latent - system.offset)
        return latent.at[row].set(signed_normal(uniforms[row], mean, jnp.sqrt(variance), signs[row]))

    latent = lax.fori_loop(0, n, update, turn_latents(stream, system, factors.root, signs))
    return latent, factors._replace(covariate_whitened=pulled @ (latent - system.offset))
