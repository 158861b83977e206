"""What the regression models share: their data, and the sites of X and y given the parameters."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import log_ndtr
from jaxtyping import Float, Shaped

from pfr_numpyro.kernel import rows
from pfr_numpyro.kernel.arguments import (
    count_gaps,
    is_gap,
    is_traced,
    read_array,
    read_noise_floor,
    read_table,
)
from pfr_numpyro.kernel.blocks import Block
from pfr_numpyro.kernel.distributions import BetaPrimeScale, StrawdermanBerger
from pfr_numpyro.regression.marginal import integrate_scores


class PartialFactor(NamedTuple):
    """What a regression model returns.

    E(y | x) is ``intercept + x @ beta`` plus the covariates' terms and the offset, and y scatters around
    that by ``residual_sd``. ``mean`` also knows the rows' scores, and y scatters around it by ``sigma``.
    With ``marginal=True`` there are no scores, so the second pair is the first. For a probit, ``beta``
    and ``intercept`` are divided by ``residual_sd``.
    """

    beta: Float[Array, " p"]
    intercept: Float[Array, ""]
    residual_sd: Float[Array, ""]
    scores: Float[Array, "n k"] | None
    loadings: Float[Array, "p k"]
    psi: Float[Array, " p"]
    x_mean: Float[Array, " p"]
    mean: Float[Array, " n"]
    sigma: Float[Array, ""]
    y: Float[Array, " n"]


class Parameters(NamedTuple):
    """X = x_mean + F Bᵀ + noise of sd ψ, and y = offset + C α + F θ* + X γ + noise of sd σ."""

    x_mean: Float[Array, " p"]
    loadings: Float[Array, "p k"]
    psi: Float[Array, " p"]
    alpha: Float[Array, " c"]
    theta_star: Float[Array, " k"]
    gamma: Float[Array, " p"]
    sigma: Float[Array, ""]


def read_data(block: Block, X: Any, y: Any, offset: Any, covariates: Any, binary: bool) -> Any:
    """Check the data, keep it as the block's inputs, and name its axes. Returns X."""
    X = read_table(block, X, None, None)
    n, p = X.shape
    design = np.ones((n, 1))
    if covariates is not None:
        covariates = read_array("covariates", covariates, n, None)
        design = (jnp if is_traced(covariates) else np).column_stack([design, covariates])
    offset = read_array("offset", offset, *[n][: np.ndim(offset)])
    block.inputs |= {"design": design, "offset": offset}
    if y is not None:
        y = block.inputs["y"] = read_array("y", y, n, gaps=True)
        if binary and not is_traced(y) and not np.isin(y[~np.isnan(y)], (0, 1)).all():
            raise ValueError("With binary=True, y must hold only 0, 1 and NaN.")
    block.dimensions(row=n, feature=p, covariate=design.shape[1])
    return X


def sample_shared(
    block: Block, n_factors: int, noise_floor: Any
) -> tuple[dict[str, Array], Float[Array, " p"], Float[Array, " p"], Float[Array, " c"]]:
    """The global scales by name, X's means, ψ and α."""
    prior, binary, X = block.settings["prior"], block.settings["binary"], block.inputs["X"]
    floor = block.inputs["noise_floor"] = read_noise_floor(block, noise_floor, X, n_factors, prior)
    scales = prior.global_scales(X.shape[1], n_factors, binary)
    return (
        {name: block.sample(name, BetaPrimeScale(*scale)) for name, scale in scales.items()},
        block.sample("x_mean", dist.Normal(0, prior.location_scale), "feature"),
        block.sample("psi", StrawdermanBerger(floor), "feature"),
        block.sample("alpha", dist.Normal(0, prior.location_scale), "covariate"),
    )


def observe_data(block: Block, parameters: Parameters, binary: bool) -> PartialFactor:
    """The scores, X and y, and the regression of y on X alone."""
    x_mean, loadings, psi, alpha, theta_star, gamma, sigma = parameters
    X, scores = _observe_predictors(block, x_mean, loadings, psi)
    marginal = integrate_scores(loadings.T, psi, x_mean, theta_star, gamma)
    residual_sd = jnp.sqrt(sigma**2 + marginal.factor_variance)
    mean = block.inputs["offset"] + block.inputs["design"] @ alpha
    if scores is None:
        mean, sigma = mean + marginal.intercept_shift + X @ marginal.beta, residual_sd
    else:
        mean = mean + scores @ theta_star + X @ gamma
    block.inputs["mean"] = mean
    y = _observe_response(block, mean, sigma, binary)
    unit = residual_sd if binary else 1
    return PartialFactor(
        block.record("beta", marginal.beta / unit, "feature"),
        block.record("intercept", (alpha[0] + marginal.intercept_shift) / unit),
        block.record("residual_sd", residual_sd),
        scores,
        loadings,
        psi,
        x_mean,
        mean,
        sigma,
        y,
    )


def _observe_predictors(
    block: Block, x_mean: Float[Array, " p"], loadings: Float[Array, "p k"], psi: Float[Array, " p"]
) -> tuple[Float[Array, "n p"], Float[Array, "n k"] | None]:
    X, has_factors = block.inputs["X"], loadings.shape[1] > 0
    if block.predicting:
        X, scores = rows.draw_new_rows(block, X, x_mean, loadings, psi)
        if not block.centered:
            return X, None
        return X, block.record("scores", scores, "row", "factor") if has_factors else scores
    if not block.centered:
        return rows.observe_without_scores(block, X, x_mean, loadings, psi), None
    scores = rows.sample_scores(block, loadings.shape[1])
    return rows.impute_given_scores(block, X, x_mean + scores @ loadings.T, psi), scores


def _observe_response(
    block: Block, mean: Float[Array, " n"], sigma: Float[Array, ""], binary: bool
) -> Shaped[Array, " n"]:
    """Gaps are integrated out, and stay NaN in the result."""
    fn = dist.Normal(mean, sigma)
    if binary:
        fn = dist.Bernoulli(logits=log_ndtr(mean / sigma) - log_ndtr(-mean / sigma))
    y = block.inputs.get("y")
    if y is None and block.predicting:
        return block.record("y", fn.sample(rows.prediction_key()), "row")
    if y is not None and count_gaps(block, "y", y):
        fn = fn.mask(~is_gap(y))
    return block.sample("y", fn, "row", obs=y)
