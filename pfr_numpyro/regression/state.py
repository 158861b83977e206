"""The state and data of partial factor regression, and what follows from them.

Whatever the prior, the model can be written

    X = 1 μᵀ + F Bᵀ + noise,    y = offset + C α + F θ* + X γ + σ ε,

and ``effects`` gives θ* and γ. C starts with a column of ones.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from pfr_numpyro.regression.marginal import Marginal
from pfr_numpyro.regression.prior import RegressionPrior


class RegressionData(NamedTuple):
    """What a fit holds fixed. Only the first ``n_factors`` of the state's k factors are in use.

    A probit's ``y`` is ±1. Gaps hold zeros, and a mask is None where there are none. ``gram`` is X Xᵀ,
    if that is worth keeping.
    """

    X: Float[Array, "n p"]
    y: Float[Array, " n"]
    covariates: Float[Array, "n c"]
    offset: Float[Array, " n"]
    noise_floor: Float[Array, ""]
    n_factors: Int[Array, ""]
    X_gaps: Bool[Array, "n p"] | None = None
    y_gaps: Bool[Array, " n"] | None = None
    gram: Float[Array, "n n"] | None = None


class RegressionState(NamedTuple):
    """One point of the chain, named as the model's sites are. What a prior lacks is None."""

    scores: Float[Array, "k n"]
    loadings: Float[Array, "k p"]
    loading_scale: Float[Array, " k"]
    loading_local_scale: Float[Array, "k p"] | None
    x_mean: Float[Array, " p"]
    psi: Float[Array, " p"]
    theta: Float[Array, " k"]
    theta_local_scale: Float[Array, " k"]
    direct: Float[Array, " p"]
    direct_local_scale: Float[Array, " p"]
    ridge: Float[Array, " p"] | None
    alpha: Float[Array, " c"]
    scales: dict[str, Float[Array, ""]]
    filled_X: Float[Array, "n p"] | None
    latent_y: Float[Array, " n"] | None
    log_steps: Float[Array, " m"]


def predictors(state: RegressionState, data: RegressionData) -> Float[Array, "n p"]:
    return data.X if state.filled_X is None else state.filled_X


def direct_design(
    state: RegressionState, data: RegressionData, prior: RegressionPrior
) -> Float[Array, "n p"]:
    """The columns that the direct effects multiply: X or, in the paper's prior, its scaled residuals."""
    design = predictors(state, data)
    return (design - state.scores.T @ state.loadings) / state.psi if prior.is_paper else design


def response(state: RegressionState, data: RegressionData) -> Float[Array, " n"]:
    return data.y if state.latent_y is None else state.latent_y


def active_factors(state: RegressionState, data: RegressionData) -> Bool[Array, " k"]:
    return jnp.arange(len(state.theta)) < data.n_factors


def theta_spread(state: RegressionState) -> Float[Array, " k"]:
    """θ's prior standard deviation over its local scale."""
    return state.scales.get("theta_scale", 1.0) * state.loading_scale


def effects(state: RegressionState, prior: RegressionPrior) -> tuple[Float[Array, " k"], Float[Array, " p"]]:
    """θ* and γ."""
    if prior.is_paper:
        gamma = state.direct / state.psi
        return state.theta - state.loadings @ gamma, gamma
    return state.theta, state.direct if state.ridge is None else state.direct + state.ridge


def factor_target(
    state: RegressionState, data: RegressionData, gamma: Float[Array, " p"]
) -> Float[Array, " n"]:
    """The part of y that is left for F θ* and the noise."""
    return (
        response(state, data) - data.offset - data.covariates @ state.alpha - predictors(state, data) @ gamma
    )


def fitted_values(state: RegressionState, data: RegressionData, marginal: Marginal) -> Float[Array, " n"]:
    """E(y | x) for the training rows."""
    linear = data.covariates @ state.alpha + predictors(state, data) @ marginal.beta
    return data.offset + marginal.intercept_shift + linear
