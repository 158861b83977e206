"""Factor scores: normal rows that share one precision matrix."""

from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float


def solve_scores(
    precision: Float[Array, "k k"], linear: Float[Array, "k n"], noise: Float[Array, "k n"]
) -> Float[Array, "k n"]:
    """Each sample's scores from N(precision⁻¹ linear, precision⁻¹), given standard normals."""
    root = lax.linalg.cholesky(precision, symmetrize_input=False)
    return solve_triangular(root, solve_triangular(root, linear, lower=True) + noise, lower=True, trans=1)
