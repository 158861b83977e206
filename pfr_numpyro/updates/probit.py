"""The latent responses of a probit: normals that keep their signs."""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Float

from pfr_numpyro.updates.regression_block import Collapsed, Factorization
from pfr_numpyro.updates.stream import Stream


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


def update_collapsed_latents(
    stream: Stream, system: Collapsed, factors: Factorization, signs: Float[Array, " n"], passes: int
) -> tuple[Float[Array, " n"], Factorization]:
    """Each latent response given the others, with every coefficient integrated out. Sign 0 stays 0.

    The factorization comes back with α's linear term for the new responses.
    """
    n = len(signs)
    inverse = cho_solve((factors.root, True), jnp.eye(n))
    pulled = solve_triangular(factors.covariate_root, system.covariates.T @ inverse, lower=True)
    precision = inverse - pulled.T @ pulled
    uniforms = stream.uniform(passes * n)

    def update(step: Array, latent: Array) -> Array:
        row = step % n
        variance = 1 / precision[row, row]
        mean = latent[row] - variance * precision[row] @ (latent - system.offset)
        return latent.at[row].set(signed_normal(uniforms[step], mean, jnp.sqrt(variance), signs[row]))

    latent = lax.fori_loop(0, passes * n, update, system.response)
    return latent, factors._replace(covariate_whitened=pulled @ (latent - system.offset))
