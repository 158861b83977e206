"""The matrix W that turns several responses into independent latent ones: z = Wy.

W has ones on its diagonal, and its other entries are N(0, ρ²). At ρ = 0 the responses are fitted apart.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Bool, Float

from pfr_numpyro.core.low_rank import cholesky
from pfr_numpyro.core.scales import ScalePrior, update_scale_on_grid
from pfr_numpyro.core.stream import Stream

COUPLING_PRIOR = ScalePrior(high=1.0)
PASSES = 2


def update_unmixing(
    stream: Stream,
    unmixing: Float[Array, "m m"],
    coupling: Float[Array, ""],
    forms: Float[Array, "m m m"],
    n: Float[Array, ""],
) -> tuple[Float[Array, "m m"], Float[Array, ""]]:
    """Targets each row of W and then ρ, under the likelihood |det W|^n exp(−Σ_j w_jᵀ ``forms[j]`` w_j / 2).

    The determinant is linear in a row, so only one direction of it is not normal (Waggoner and Zha 2003).
    """
    m = len(unmixing)

    def update_row(unmixing: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, None]:
        j, normals, uniforms = inputs
        fixed = 1.0 * (jnp.arange(m) == j)
        free, cofactors = 1 - fixed, jnp.linalg.solve(unmixing, fixed)
        root = cholesky(forms[j] * jnp.outer(free, free) + jnp.diag(free / coupling**2 + fixed))
        mean, along = cho_solve((root, True), free[:, None] * jnp.stack([-forms[j, j], cofactors], axis=1)).T
        row = fixed + mean + solve_triangular(root, free * normals[:m], lower=True, trans=1)
        variance = along @ cofactors
        value, success = try_power_normal(cofactors @ (fixed + mean), variance, n, normals[m], uniforms)
        # Where the other rows have only zeros under this one's one, the determinant does not depend on it.
        row += jnp.where(variance > 0, along * (value - cofactors @ row) / variance, 0)
        return unmixing.at[j].set(jnp.where(success | (variance <= 0), row, unmixing[j])), None

    inputs = jnp.arange(PASSES * m) % m, stream.normal(PASSES * m, m + 1), stream.uniform(PASSES * m, 2)
    unmixing, _ = lax.scan(update_row, unmixing, inputs)
    count, squares = m * (m - 1), ((unmixing - jnp.eye(m)) ** 2).sum()

    def log_likelihood(variance: Array) -> Array:
        return -(count * jnp.log(variance) + squares / variance) / 2

    return unmixing, update_scale_on_grid(stream, coupling, log_likelihood, count, COUPLING_PRIOR)


def try_power_normal(
    mean: Array, variance: Array, n: Array, normal: Array, uniforms: Float[Array, "2"]
) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """One rejection trial at t ∝ |t|^n N(t; mean, variance). Its success does not depend on the old t.

    On each side of zero, the envelope replaces n log |t| by its tangent at that side's mode.
    """
    near = (jnp.abs(mean) + jnp.sqrt(mean**2 + 4 * n * variance)) / 2
    modes = jnp.where(mean < 0, -1, 1) * jnp.stack([near, -n * variance / near])
    log_masses = n * jnp.log(jnp.abs(modes)) - (modes - mean) ** 2 / variance / 2
    mode = modes[1 * (jnp.log(uniforms[0] / (1 - uniforms[0])) < log_masses[1] - log_masses[0])]
    step = jnp.sqrt(variance) * normal / mode
    return mode * (1 + step), (step > -1) & (jnp.log(uniforms[1]) < n * (jnp.log1p(step) - step))
