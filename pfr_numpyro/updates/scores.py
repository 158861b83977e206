"""Factor scores: normal rows that share one precision matrix."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float, PRNGKeyArray


def draw_scores(
    key: PRNGKeyArray, precision: Float[Array, "k k"], linear: Float[Array, "k n"]
) -> Float[Array, "k n"]:
    """Draw each sample's scores from N(precision⁻¹ linear, precision⁻¹)."""
    root = jnp.linalg.cholesky(precision)
    whitened = solve_triangular(root, linear, lower=True) + jax.random.normal(key, linear.shape)
    return solve_triangular(root, whitened, lower=True, trans=1)
