"""Partial factor regression with exact zeros in B, θ and Λ (section 3 of the paper)."""

from typing import Any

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
from pfr_numpyro.models.memberships import Memberships
from pfr_numpyro.models.regression import PartialFactor
from pfr_numpyro.priors import sparse, spectrum
from pfr_numpyro.priors.regression import RegressionPrior
from pfr_numpyro.priors.sparse import Rate, SparsePrior


def sparse_partial_factor(
    X: Float[ArrayLike, "n p"],
    y: Float[ArrayLike, " n"] | None = None,
    n_factors: int | str = "auto",
    offset: Float[ArrayLike, "#n"] = 0.0,
    *,
    covariates: Float[ArrayLike, "n c"] | None = None,
    prior: str | RegressionPrior = "default",
    expected_direct_effects: float | None = None,
    noise_floor: float | None = None,
    binary: bool = False,
) -> PartialFactor:
    """``partial_factor`` with point masses: each coefficient is a slab value times an indicator.

    ``expected_direct_effects`` fixes the prior mean number of predictors with a direct effect.
    """
    n, p = np.shape(X)
    dense = RegressionPrior.resolve(prior, binary=binary, dtype=jnp.result_type(float).name)
    prior = SparsePrior.over(dense, expected_direct_effects, p)
    k = sparse.choose_n_factors(np.asarray(X, float), prior) if n_factors == "auto" else int(n_factors)
    if noise_floor is None:
        noise_floor = spectrum.noise_floor(np.asarray(X, float), k, prior)
    design = jnp.ones((n, 1)) if covariates is None else jnp.column_stack([jnp.ones(n), covariates])
    wide = dist.Normal(0, prior.location_scale)

    scales = {
        name: _sample(name, BetaPrimeScale(*scale))
        for name, scale in prior.global_scales(p, k, binary).items()
    }
    x_mean = _sample("x_mean", wide, p)
    psi = _sample("psi", StrawdermanBerger(noise_floor), p)
    alpha = _sample("alpha", wide, design.shape[1])

    def point_masses(name: str, scale: Array, rate: Rate, size: int) -> Array:
        if prior.is_paper:
            scale *= _sample(f"{name}_local_scale", BetaPrimeScale(*prior.local_scale(size, binary)), size)
        included = _sample(f"{name}_included", dist.Bernoulli(_rate(f"{name}_rate", rate)), size)
        return included * _sample(f"{name}_slab", dist.Normal(0, scale), size)

    direct = point_masses("direct", scales["direct_scale"], prior.direct_rate(p), p)
    direct = numpyro.deterministic("direct", direct)
    scores, loadings, theta = jnp.zeros((n, 0)), jnp.zeros((p, 0)), jnp.zeros(0)
    if k:
        scores = _sample("scores", dist.Normal(), n, k)
        if prior.is_paper:
            tau = _sample("loading_scale", dist.HalfCauchy())
            loadings = _triangular_loadings(tau, p, k)
            theta = point_masses("theta", tau, prior.theta_rate, k)
        else:
            loadings = psi[:, None] * _grouped_loadings(prior, p, k)
            theta = point_masses("theta", scales["theta_scale"], prior.theta_rate, k)
            theta *= (loadings != 0).sum(0) >= sparse.LEAST_MEMBERS
        loadings, theta = numpyro.deterministic("loadings", loadings), numpyro.deterministic("theta", theta)

    gamma = direct / psi if prior.is_paper else direct
    theta_star = theta - gamma @ loadings if prior.is_paper else theta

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


def _sample(name: str, distribution: dist.Distribution, *shape: int) -> Any:
    return numpyro.sample(name, distribution.expand(shape).to_event())


def _rate(name: str, rate: Rate, *shape: int) -> Any:
    if rate.learned:
        return _sample(name, dist.Beta(rate.included, rate.excluded), *shape)
    return rate.included / (rate.included + rate.excluded)


def _triangular_loadings(tau: Array, p: int, k: int) -> Float[Array, "p k"]:
    spread = tau * _sample("loading_local_scale", dist.HalfCauchy(), p, k)
    included = _sample("loading_included", dist.Bernoulli(sparse.PAPER_LOADING_RATE), p, k)
    return jnp.tril(included * _sample("loading_slab", dist.Normal(0, spread), p, k))


def _grouped_loadings(prior: SparsePrior, p: int, k: int) -> Float[Array, "p k"]:
    """Loadings in units of ψ. The slab is two normals, one on each side of zero."""
    shares = _sample("primary_share", dist.Dirichlet(jnp.array(prior.primary_concentration(k))))
    rates = _rate("loading_rate", prior.loading_rate(k), k)
    included = _sample("loading_included", Memberships(shares, rates), p)

    spread = _sample("loading_spread", BetaPrimeScale(*sparse.LOADING_SPREAD))
    scale = _sample("loading_scale", BetaPrimeScale(*sparse.LOADING_SCALE), k)
    place, variance = sparse.slab_moments(scale[:, None] ** 2, spread**2)
    normals = dist.Normal(jnp.array([-1, 1]) * place, jnp.sqrt(variance))
    slab = dist.MixtureSameFamily(dist.Categorical(jnp.full(2, 0.5)), normals)
    return included * _sample("loading_slab", slab, p, k)
