"""The regression of y on X that a factor model implies, without any p × p matrix."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve
from jaxtyping import Float


class Marginal(NamedTuple):
    """What X alone says of the scores, and the regression of y on X with the scores integrated out."""

    precision: Float[Array, "k k"]
    weights: Float[Array, "k p"]
    beta: Float[Array, " p"]
    intercept_shift: Float[Array, ""]
    factor_variance: Float[Array, ""]


def integrate_scores(
    loadings: Float[Array, "k p"],
    psi: Float[Array, " p"],
    x_mean: Float[Array, " p"],
    theta_star: Float[Array, " k"],
    gamma: Float[Array, " p"],
) -> Marginal:
    """β = γ + Ψ⁻² B P⁻¹ θ* and var(y | x) − σ² = θ*ᵀ P⁻¹ θ*, where P = I + Bᵀ Ψ⁻² B."""
    weights = loadings / psi**2
    precision = jnp.eye(len(loadings)) + weights @ loadings.T
    solved = cho_solve((jnp.linalg.cholesky(precision), True), theta_star)
    through_factors = solved @ weights
    return Marginal(
        precision, weights, gamma + through_factors, -through_factors @ x_mean, solved @ theta_star
    )
