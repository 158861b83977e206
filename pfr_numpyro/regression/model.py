"""Partial factor regression (Hahn, Carvalho and Mukherjee 2013)."""

from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from pfr_numpyro.kernel.arguments import read_n_factors
from pfr_numpyro.kernel.blocks import Block
from pfr_numpyro.kernel.distributions import BetaPrimeScale
from pfr_numpyro.kernel.shrinkage import sample_horseshoe
from pfr_numpyro.regression.prior import RegressionPrior
from pfr_numpyro.regression.response import Parameters, PartialFactor, observe_data, read_data, sample_shared


def partial_factor(
    X: Float[ArrayLike, "n p"],
    y: Float[ArrayLike, " n"] | None = None,
    n_factors: int | str = "auto",
    offset: Float[ArrayLike, "#n"] = 0.0,
    *,
    covariates: Float[ArrayLike, "n c"] | None = None,
    prior: str | RegressionPrior = "default",
    noise_floor: Float[ArrayLike, ""] | None = None,
    binary: bool = False,
    marginal: bool = False,
) -> PartialFactor:
    """A factor model of X, and a regression of y on both the factors and the predictors.

    Parameters
    ----------
    X, y
        The priors suit standardised data. NaN is a missing value. Without y, the response is latent.
    n_factors, noise_floor
        The number of factors, and the least noise standard deviation of a column of X. By default both
        are read from X's singular values.
    offset, covariates
        A known part of y's mean, and columns that get a wide normal prior and stay out of the factor model.
    binary
        Whether y is 0 or 1, through a probit.
    marginal
        The form for plain NUTS and SVI: the scores are integrated out, and coefficients are non-centred.
    """
    prior = RegressionPrior.resolve(prior, binary=binary, dtype=jnp.result_type(float).name)
    block = Block("regression", centered=not marginal, settings={"prior": prior, "binary": binary})
    X = read_data(block, X, y, offset, covariates, binary)
    p, k = X.shape[1], read_n_factors(block, n_factors, X)
    scales, x_mean, psi, alpha = sample_shared(block, k, noise_floor)
    direct_high = prior.local_scale(p, binary).high
    gamma = sample_horseshoe(block, "direct", scales["direct_scale"], "feature", high=direct_high)
    loadings, theta = jnp.zeros((p, 0)), jnp.zeros(0)
    if k:
        loadings, theta = _sample_factors(block, prior, scales, k, binary)
    if prior.is_paper:
        gamma = gamma / psi
        theta = theta - gamma @ loadings
    elif k:
        gamma = gamma + block.shrunk("ridge", scales["ridge_scale"], "feature")
    return observe_data(
        block, Parameters(x_mean, loadings, psi, alpha, theta, gamma, scales["sigma"]), binary
    )


def _sample_factors(
    block: Block, prior: RegressionPrior, scales: dict[str, Any], k: int, binary: bool
) -> tuple[Float[Array, "p k"], Float[Array, " k"]]:
    """The loadings and θ."""
    block.dimensions(factor=k)
    theta_local = block.sample(
        "theta_local_scale", BetaPrimeScale(*prior.theta_local_scale(binary)), "factor"
    )
    block.follow_draws(factor=len(theta_local))
    if prior.is_paper:
        theta_spread = block.sample("loading_scale", dist.HalfCauchy())
        loadings = sample_horseshoe(
            block, "loadings", theta_spread, "feature", "factor", local="loading_local_scale"
        )
    else:
        loading_scale = block.sample("loading_scale", dist.HalfCauchy(), "factor")
        loadings = block.shrunk("loadings", loading_scale, "feature", "factor")
        theta_spread = scales["theta_scale"] * loading_scale
    return loadings, block.shrunk(
        "theta", theta_spread * theta_local, "factor", local_scale="theta_local_scale"
    )
