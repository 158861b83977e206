"""The scores' posterior in the factor model x = μ + Bᵀf + Ψz, where f and z are standard normal.

Given x, the scores have precision I + BΨ⁻²Bᵀ and linear term BΨ⁻²(x − μ). Loadings are factor-major, (k, p).
"""

from typing import Any, NamedTuple

from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float


class ScorePosterior(NamedTuple):
    """BΨ⁻², which maps x − μ to the linear term, and BΨ⁻²Bᵀ. Both are NumPy or both JAX arrays."""

    projection: Float[Any, "*row k p"]
    information: Float[Any, "*row k k"]

    @property
    def precision(self) -> Float[Any, "*row k k"]:
        information = self.information
        return information + information.__array_namespace__().eye(information.shape[-1])


def score_posterior(loadings: Float[Any, "k p"], noise_precision: Float[Any, "*row p"]) -> ScorePosterior:
    """A noise precision of zero leaves a variable out. Rows with gaps can each have their own."""
    projection = loadings * noise_precision[..., None, :]
    return ScorePosterior(projection, projection @ loadings.T)


def cholesky(matrix: Float[Array, "m m"]) -> Float[Array, "m m"]:
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def solve_scores(
    precision: Float[Array, "k k"], linear: Float[Array, "k n"], noise: Float[Array, "k n"]
) -> Float[Array, "k n"]:
    """Each column from N(precision⁻¹ linear, precision⁻¹), given standard normals (Rue 2001)."""
    root = cholesky(precision)
    return solve_triangular(root, solve_triangular(root, linear, lower=True) + noise, lower=True, trans=1)
