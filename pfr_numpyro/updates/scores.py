"""Factor scores: normal rows that share one precision matrix."""

import jax
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float, PRNGKeyArray


def draw_scores(
    key: PRNGKeyArray, precision: Float[Array, "k k"], linear: Float[Array, "k n"]
) -> Float[Array, "k n"]:
    """Draw each sample's scores from N(precision⁻¹ linear, precision⁻¹)."""
    return solve_scores(precision, linear, jax.random.normal(key, linear.shape))


def solve_scores(
    precision: Float[Array, "k k"], linear: Float[Array, "k n"], noise: Float[Array, "k n"]
) -> Float[Array, "k n"]:
    """The same draw, from standard normals."""
    root = lax.linalg.cholesky(precision, symmetrize_input=False)
    return solve_triangular(root, solve_triangular(root, linear, lower=True) + noise, lower=True, trans=1)
