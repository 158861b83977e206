"""Factor models with the multiplicative gamma process prior (Bhattacharya and Dunson 2011)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int
from numpyro.distributions import constraints
from numpyro.distributions.transforms import AffineTransform

from pfr_numpyro.covariance.adapter import CovarianceAdapter
from pfr_numpyro.covariance.prior import CAUCHY_SCALE2, DELTA_RATE_SHAPE, NORMAL_SCALE2, CovariancePrior
from pfr_numpyro.covariance.shards import random_shards
from pfr_numpyro.kernel import rows
from pfr_numpyro.kernel.arguments import is_traced, read_n_factors, read_table
from pfr_numpyro.kernel.blocks import Block
from pfr_numpyro.kernel.shrinkage import name_dimensions


class Factors(NamedTuple):
    """X is ``fitted`` plus noise. ``scores`` are the shared ones, and ``shard`` labels the columns.

    With ``marginal=True`` there are no scores, and so no fitted values.
    """

    loadings: Float[Array, "p k"]
    scores: Float[Array, "n k"] | None
    noise_variance: Float[Array, " p"]
    mean: Float[Array, " p"]
    fitted: Float[Array, "n p"] | None
    rho: Float[ArrayLike, ""]
    shard: Int[np.ndarray, " p"]


def mgps(
    X: Float[ArrayLike, "n p"] | None = None,
    n_factors: int | str = "auto",
    *,
    prior: str | CovariancePrior = "default",
    shape: tuple[int, int] | None = None,
    marginal: bool = False,
) -> Factors:
    """Rows of X are normal with covariance ΛΛᵀ + Ω. The prior suits standardised columns.

    NaN is a missing value. ``n_factors`` is the truncation, which ``"auto"`` reads from X's singular values.
    To draw X, give ``shape=(n, p)`` in its place. ``marginal=True`` is the form for plain NUTS and SVI:
    the scores are integrated out, and the loadings are non-centred.
    """
    return divide_and_conquer(X, n_factors, n_shards=1, prior=prior, shape=shape, marginal=marginal)


def divide_and_conquer(
    X: Float[ArrayLike, "n p"] | None = None,
    n_factors: int | str = "auto",
    n_shards: int = 2,
    rho: Float[ArrayLike, ""] | str = 1.0,
    *,
    prior: str | CovariancePrior = "default",
    shape: tuple[int, int] | None = None,
    partition_seed: int = 0,
    marginal: bool = False,
) -> Factors:
    """As ``mgps``, with the columns split at random into shards whose scores have correlation ``rho``.

    ``rho="learn"`` gives it a uniform prior, and ``rho=1`` is ``mgps``.
    """
    prior = CovariancePrior.resolve(prior)
    block = Block(CovarianceAdapter, centered=not marginal)
    p, k = _read_data(block, X, n_factors, shape)
    unsharded = block.fact("unsharded", lambda: _check_coupling(n_shards, rho))
    shard = random_shards(p, n_shards, np.random.default_rng(partition_seed))
    block.settings |= {"prior": prior, "shard": shard}

    noise_rate = prior.noise_rate
    if noise_rate is None:
        shift = AffineTransform(prior.min_noise_rate, 1.0, domain=constraints.positive)
        noise_rate = block.sample("noise_rate", dist.TransformedDistribution(dist.Exponential(), shift))
    noise_precision = block.sample("noise_precision", dist.Exponential(noise_rate), "feature")
    mean = block.sample("mean", dist.Normal(0, prior.mean_scale), "feature")
    if isinstance(rho, str):
        rho = block.sample("rho", dist.Uniform())
    else:
        block.inputs["rho"] = rho
    loadings = _sample_loadings(block, prior, k, "", "factor", "feature").T if k else jnp.zeros((p, 0))

    k = loadings.shape[1]
    # Each shard's own scores act as further factors, which load on that shard alone.
    own_loadings = None
    if k and not unsharded:
        block.dimensions(shard=int(shard.max()) + 1)
        members = shard == np.arange(shard.max() + 1)[:, None]
        own_loadings = jnp.sqrt(1 - rho) * members[..., None] * loadings
    scores, fitted = _observe(block, mean, jnp.sqrt(rho) * loadings, own_loadings, noise_precision**-0.5)
    return Factors(loadings, scores, 1 / noise_precision, mean, fitted, rho, shard)


def mgps_loadings(
    name: str,
    n_features: int,
    n_factors: int,
    *,
    prior: str | CovariancePrior = "default",
    centered: bool = True,
) -> Float[Array, "n_features n_factors"]:
    """Loadings whose later columns shrink ever more strongly towards zero.

    The site ``name`` holds their transpose, one row for each factor. The others are ``{name}_delta`` and,
    if the prior learns it, ``{name}_delta_rate``. ``centered=False`` is the form for plain NUTS and SVI.
    """
    block = Block(centered=centered)
    dims = name_dimensions(block, name, (n_factors, n_features))
    return _sample_loadings(block, CovariancePrior.resolve(prior), n_factors, name, *dims).T


def _read_data(block: Block, X: Any, n_factors: int | str, shape: tuple[int, int] | None) -> tuple[int, int]:
    """The numbers of columns and of factors."""
    if X is not None:
        X = read_table(block, X, *(shape or (None, None)))
        shape = X.shape
    if shape is None or (X is None and n_factors == "auto"):
        raise ValueError("Without X, give shape=(n, p) and an integer n_factors.")
    block.dimensions(row=shape[0], feature=shape[1])
    return shape[1], read_n_factors(block, n_factors, X)


def _check_coupling(n_shards: int, rho: Any) -> bool:
    """Whether ρ is fixed at one, so that shards have no scores of their own."""
    if n_shards < 1:
        raise ValueError(f"n_shards must be at least 1, not {n_shards!r}.")
    if is_traced(rho) or (isinstance(rho, str) and rho == "learn"):
        return False
    if isinstance(rho, str) or np.ndim(rho) or not 0 <= rho <= 1:
        raise ValueError(f'rho must be a number from 0 to 1, or "learn", not {rho!r}.')
    # An array's value could be hidden from a later run, which would then have other sites.
    return isinstance(rho, int | float) and rho == 1


def _sample_loadings(
    block: Block, prior: CovariancePrior, k: int, name: str, factor: str, feature: str
) -> Float[Array, "k p"]:
    """One row for each factor, with the local precisions and the mixture component integrated out."""
    prefix, rate = name and f"{name}_", prior.delta_rate
    block.dimensions(**{factor: k})
    if rate is None:
        rate = block.sample(f"{prefix}delta_rate", dist.Gamma(DELTA_RATE_SHAPE), factor)
        block.follow_draws(**{factor: (k := len(rate))})
    delta = block.sample(f"{prefix}delta", dist.Gamma(np.array(prior.shapes(k)), rate), factor)
    block.follow_draws(**{factor: (k := len(delta))})

    def law(scale: Any) -> dist.Distribution:
        scale = jnp.broadcast_to(scale, (k, block.plates[feature].size))
        components = (
            dist.Cauchy(0, CAUCHY_SCALE2**0.5 * scale),
            dist.StudentT(3, 0, scale),
            dist.Normal(0, NORMAL_SCALE2**0.5 * scale),
        )
        weights = np.array(prior.mixture_weights)
        possible = [part.to_event(1) for part, weight in zip(components, weights, strict=True) if weight]
        return dist.MixtureGeneral(dist.Categorical(weights[weights > 0]), possible)

    scale = jnp.exp(-jnp.cumsum(jnp.log(delta)) / 2)[:, None]
    return block.shrunk(name or "loadings", scale, factor, feature, law=law)


def _observe(
    block: Block,
    mean: Float[Array, " p"],
    shared: Float[Array, "p k"],
    own: Float[Array, "shard p k"] | None,
    noise_sd: Float[Array, " p"],
) -> tuple[Float[Array, "n k"] | None, Float[Array, "n p"] | None]:
    """The site "X". Returns the shared scores and the fitted values."""
    X, k = block.inputs.get("X"), shared.shape[1]
    if block.predicting or not block.centered:
        loadings = shared if own is None else jnp.concatenate([shared, *own], axis=1)
        if not block.predicting:
            rows.observe_without_scores(block, X, mean, loadings, noise_sd)
            return None, None
        scores = rows.draw_new_rows(block, X, mean, loadings, noise_sd)[1]
        if not block.centered:
            return None, None
        shared_scores = block.record("scores", scores[:, :k], "row", "factor") if k else scores
        return shared_scores, mean + scores @ loadings.T
    scores = rows.sample_scores(block, k)
    fitted = mean + scores @ shared.T
    if own is not None:
        own_scores = block.sample("shard_scores", dist.Normal(), "shard", "row", "factor")
        fitted += jnp.einsum("gnk,gpk->np", own_scores, own)
    rows.observe_given_scores(block, X, fitted, noise_sd)
    return scores, fitted
