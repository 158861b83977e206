"""Partial factor regression (Hahn, Carvalho and Mukherjee 2013)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import log_ndtr
from jax.typing import ArrayLike
from jaxtyping import Float

from pfr_numpyro.marginal import integrate_scores
from pfr_numpyro.models.distributions import BetaPrimeScale, StrawdermanBerger
from pfr_numpyro.priors import spectrum
from pfr_numpyro.priors.regression import RegressionPrior


class PartialFactor(NamedTuple):
    """E(y | x) is ``intercept + x @ beta``, plus covariates and offset. ``mean`` also knows the scores."""

    beta: Float[Array, " p"]
    intercept: Float[Array, ""]
    residual_sd: Float[Array, ""]
    scores: Float[Array, "n k"]
    loadings: Float[Array, "p k"]
    psi: Float[Array, " p"]
    mean: Float[Array, " n"]


def partial_factor(
    X: Float[ArrayLike, "n p"],
    y: Float[ArrayLike, " n"] | None = None,
    n_factors: int | str = "auto",
    offset: Float[ArrayLike, "#n"] = 0.0,
    *,
    covariates: Float[ArrayLike, "n c"] | None = None,
    prior: str | RegressionPrior = "default",
    noise_floor: float | None = None,
    binary: bool = False,
) -> PartialFactor:
    """A factor model of X, and a regression of y on both the factors and the predictors.

    The priors suit standardised X and y. ``n_factors="auto"`` and ``noise_floor=None`` are read from
    X's singular values. With ``binary``, y is 0 or 1, through a probit.
    """
    prior = RegressionPrior.resolve(prior, binary=binary, dtype=jnp.result_type(float).name)
    n, p = np.shape(X)
    k = spectrum.choose_n_factors(np.asarray(X, float)) if n_factors == "auto" else int(n_factors)
    if noise_floor is None:
        noise_floor = spectrum.noise_floor(np.asarray(X, float), k, prior)
    design = jnp.ones((n, 1)) if covariates is None else jnp.column_stack([jnp.ones(n), covariates])
    wide = dist.Normal(0, prior.location_scale)

    def sample(name: str, distribution: dist.Distribution, *shape: int) -> Any:
        return numpyro.sample(name, distribution.expand(shape).to_event())

    scales = {
        name: sample(name, BetaPrimeScale(*scale))
        for name, scale in prior.global_scales(p, k, binary).items()
    }
    direct_local, theta_local = (BetaPrimeScale(*prior.local_scale(size, binary)) for size in (p, k))
    x_mean = sample("x_mean", wide, p)
    psi = sample("psi", StrawdermanBerger(noise_floor), p)
    alpha = sample("alpha", wide, design.shape[1])
    direct = sample(
        "direct", dist.Normal(0, scales["direct_scale"] * sample("direct_local_scale", direct_local, p)), p
    )

    scores, loadings, theta = jnp.zeros((n, 0)), jnp.zeros((p, 0)), jnp.zeros(0)
    if k:
        scores = sample("scores", dist.Normal(), n, k)
        if prior.is_paper:
            theta_spread = sample("loading_scale", dist.HalfCauchy())
            loading_spread = theta_spread * sample("loading_local_scale", dist.HalfCauchy(), p, k)
        else:
            loading_spread = sample("loading_scale", dist.HalfCauchy(), k)
            theta_spread = scales["theta_scale"] * loading_spread
        loadings = sample("loadings", dist.Normal(0, loading_spread), p, k)
        theta = sample("theta", dist.Normal(0, theta_spread * sample("theta_local_scale", theta_local, k)), k)

    if prior.is_paper:
        gamma = direct / psi
        theta_star = theta - gamma @ loadings
    else:
        gamma = direct + sample("ridge", dist.Normal(0, scales["ridge_scale"]), p) if k else direct
        theta_star = theta

    X = numpyro.sample("X", dist.Normal(x_mean + scores @ loadings.T, psi).to_event(), obs=X)
    mean = offset + design @ alpha + scores @ theta_star + X @ gamma
    z = mean / scales["sigma"]
    likelihood = (
        dist.Bernoulli(logits=log_ndtr(z) - log_ndtr(-z)) if binary else dist.Normal(mean, scales["sigma"])
    )
    numpyro.sample("y", likelihood.to_event(), obs=y)

    marginal = integrate_scores(loadings.T, psi, x_mean, theta_star, gamma)
    return PartialFactor(
        numpyro.deterministic("beta", marginal.beta),
        numpyro.deterministic("intercept", alpha[0] + marginal.intercept_shift),
        numpyro.deterministic("residual_sd", jnp.sqrt(scales["sigma"] ** 2 + marginal.factor_variance)),
        scores,
        loadings,
        psi,
        mean,
    )
