"""Partial factor regression with exact zeros in B, θ and Λ (section 3 of the paper)."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from pfr_numpyro.kernel.arguments import read_n_factors
from pfr_numpyro.kernel.blocks import Block
from pfr_numpyro.kernel.distributions import BetaPrimeScale
from pfr_numpyro.kernel.shrinkage import sample_point_mass
from pfr_numpyro.regression.prior import HALF_CAUCHY, RegressionPrior
from pfr_numpyro.regression.response import Parameters, PartialFactor, observe_data, read_data, sample_shared
from pfr_numpyro.regression.sparse import prior as sparse
from pfr_numpyro.regression.sparse.distributions import FactorClusters, Memberships
from pfr_numpyro.regression.sparse.factor_effects import FactorEffects
from pfr_numpyro.regression.sparse.prior import Rate, SparsePrior


def sparse_partial_factor(
    X: Float[ArrayLike, "n p"],
    y: Float[ArrayLike, " n"] | None = None,
    n_factors: int | str = "auto",
    offset: Float[ArrayLike, "#n"] = 0.0,
    *,
    covariates: Float[ArrayLike, "n c"] | None = None,
    prior: str | RegressionPrior = "default",
    expected_direct_effects: float | None = None,
    noise_floor: Float[ArrayLike, ""] | None = None,
    binary: bool = False,
) -> PartialFactor:
    """``partial_factor`` with point masses: each coefficient is a slab value times an indicator.

    ``expected_direct_effects`` fixes the prior mean number of predictors with a direct effect.
    """
    block = Block("sparse regression")
    X = read_data(block, X, y, offset, covariates, binary)
    p, dense = X.shape[1], RegressionPrior.resolve(prior, binary=binary, dtype=jnp.result_type(float).name)
    resolved = SparsePrior.over(dense, expected_direct_effects, p)
    block.settings |= {"prior": resolved, "binary": binary}
    k = read_n_factors(block, n_factors, X, lambda X: sparse.choose_n_factors(X, resolved))
    scales, x_mean, psi, alpha = sample_shared(block, k, noise_floor)

    gamma = _effects(block, "direct", scales["direct_scale"], resolved.direct_rate(p), "feature")
    gamma, loadings, theta = block.record("direct", gamma, "feature"), jnp.zeros((p, 0)), jnp.zeros(0)
    if k:
        block.dimensions(factor=k)
        if resolved.is_paper:
            tau = block.sample("loading_scale", dist.HalfCauchy())
            theta = _effects(block, "theta", tau, resolved.theta_rate, "factor")
            loadings = _triangular_loadings(block, tau)
        else:
            clusters, units = _grouped_loadings(block, resolved)
            loadings = psi[:, None] * units
            bearing = block.sample("theta_included", FactorEffects(loadings, clusters), "factor")
            theta = bearing * block.shrunk("theta_slab", scales["theta_scale"], "factor", included=bearing)
        loadings = block.record("loadings", loadings, "feature", "factor")
        theta = block.record("theta", theta, "factor")
    if resolved.is_paper:
        gamma = gamma / psi
        theta = theta - gamma @ loadings
    return observe_data(
        block, Parameters(x_mean, loadings, psi, alpha, theta, gamma, scales["sigma"]), binary
    )


def _effects(block: Block, role: str, scale: Array, rate: Rate, dim: str) -> Float[Array, " size"]:
    """The paper's slabs are horseshoes, and the default's are normal."""
    prior, local = block.settings["prior"], None
    if prior.is_paper:
        bounds = prior.local_scale(block.plates[dim].size, block.settings["binary"])
        scale = scale * block.sample(local := f"{role}_local_scale", BetaPrimeScale(*bounds), dim)
        block.follow_draws(**{dim: len(scale)})
    return sample_point_mass(block, role, _rate(block, f"{role}_rate", rate), scale, dim, local=local)


def _rate(block: Block, role: str, rate: Rate) -> Any:
    if rate.learned:
        return block.sample(role, dist.Beta(rate.included, rate.excluded))
    return rate.included / (rate.included + rate.excluded)


def _triangular_loadings(block: Block, tau: Array) -> Float[Array, "p k"]:
    dims, local = ("feature", "factor"), "loading_local_scale"
    spread = tau * block.sample(local, BetaPrimeScale(HALF_CAUCHY), *dims)
    return jnp.tril(
        sample_point_mass(block, "loading", sparse.PAPER_LOADING_RATE, spread, *dims, local=local)
    )


def _grouped_loadings(block: Block, prior: SparsePrior) -> tuple[Int[Array, " k"], Float[Array, "p k"]]:
    """The factors' clusters, and loadings in units of ψ. The slab is a normal on each side of zero."""
    scale = block.sample("loading_scale", BetaPrimeScale(*sparse.LOADING_SCALE), "factor")
    block.follow_draws(factor=(k := len(scale)))
    weights = block.sample("factor_weight", dist.Gamma(np.array(prior.weight_concentration(k))).to_event(1))
    overlap = block.sample("overlap_scale", BetaPrimeScale(*sparse.OVERLAP_SCALE)) ** 2
    clusters = block.sample("factor_cluster", FactorClusters(k), "factor")
    memberships = Memberships(weights, overlap, clusters, block.plates["feature"].size)
    included = block.sample("loading_included", memberships, "feature", "factor")

    spread = block.sample("loading_spread", BetaPrimeScale(*sparse.LOADING_SPREAD))
    place, variance = sparse.slab_moments(scale[:, None] ** 2, spread**2)
    normals = dist.Normal(np.array([-1, 1]) * place, jnp.sqrt(variance))
    slab = dist.MixtureSameFamily(dist.Categorical(np.full(2, 0.5)), normals)
    return clusters, included * block.sample("loading_slab", slab, "feature", "factor")
