"""Factor models with the multiplicative gamma process prior (Bhattacharya and Dunson 2011)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int
from numpyro.distributions import constraints
from numpyro.distributions.transforms import AffineTransform

from pfr_numpyro.priors import spectrum
from pfr_numpyro.priors.covariance import (
    CAUCHY_SPREAD,
    DELTA_RATE_SHAPE,
    NORMAL_SPREAD,
    CovariancePrior,
    random_shards,
)


class Factors(NamedTuple):
    """X is ``fitted`` plus noise. ``scores`` are the shared ones, and ``shard`` labels the columns."""

    loadings: Float[Array, "p k"]
    scores: Float[Array, "n k"]
    noise_variance: Float[Array, " p"]
    mean: Float[Array, " p"]
    fitted: Float[Array, "n p"]
    rho: Float[ArrayLike, ""]
    shard: Int[np.ndarray, " p"]


def mgps(
    X: Float[ArrayLike, "n p"] | None = None,
    n_factors: int | str = "auto",
    *,
    prior: str | CovariancePrior = "default",
    shape: tuple[int, int] | None = None,
) -> Factors:
    """Rows of X are normal with covariance ΛΛᵀ + Ω. The prior suits standardised columns.

    NaN is a missing value. ``n_factors`` is the truncation, which ``"auto"`` reads from X's singular values.
    To draw X from the prior, give ``shape=(n, p)`` in its place.
    """
    return divide_and_conquer(X, n_factors, n_shards=1, prior=prior, shape=shape)


def divide_and_conquer(
    X: Float[ArrayLike, "n p"] | None = None,
    n_factors: int | str = "auto",
    n_shards: int = 2,
    rho: Float[ArrayLike, ""] | str = 1.0,
    *,
    prior: str | CovariancePrior = "default",
    shape: tuple[int, int] | None = None,
    partition_seed: int = 0,
) -> Factors:
    """As ``mgps``, with the columns split at random into shards whose scores have correlation ``rho``.

    ``rho="learn"`` gives it a uniform prior, and ``rho=1`` is ``mgps``.
    """
    prior = CovariancePrior.resolve(prior)
    n, p, k = _sizes(X, n_factors, shape)
    if n_shards < 1:
        raise ValueError(f"n_shards must be at least 1, not {n_shards!r}.")
    if (isinstance(rho, str) and rho != "learn") or (isinstance(rho, int | float) and not 0 <= rho <= 1):
        raise ValueError(f'rho must be a number from 0 to 1, or "learn", not {rho!r}.')
    shard = random_shards(p, n_shards, np.random.default_rng(partition_seed))

    noise_rate = prior.noise_rate
    if noise_rate is None:
        shift = AffineTransform(prior.min_noise_rate, 1.0, domain=constraints.positive)
        noise_rate = _sample("noise_rate", dist.TransformedDistribution(dist.Exponential(), shift))
    noise_precision = _sample("noise_precision", dist.Exponential(noise_rate), p)
    mean = _sample("mean", dist.Normal(0, prior.mean_scale), p)
    unsharded = isinstance(rho, int | float) and rho == 1
    correlation = _sample("rho", dist.Uniform()) if isinstance(rho, str) else rho

    loadings, scores = _sample_loadings(prior, k, p), _sample("scores", dist.Normal(), n, k)
    fitted = mean + jnp.sqrt(correlation) * scores @ loadings
    if not unsharded:
        own = _sample("shard_scores", dist.Normal(), int(shard.max()) + 1, n, k)
        members = shard == np.arange(len(own))[:, None]
        fitted += jnp.sqrt(1 - correlation) * jnp.einsum("gnk,gkp->np", own, members[:, None] * loadings)

    likelihood = dist.Normal(fitted, noise_precision**-0.5)
    if X is None:
        numpyro.sample("X", likelihood.to_event())
    else:
        observed = ~jnp.isnan(X)
        numpyro.sample("X", likelihood.mask(observed).to_event(), obs=jnp.where(observed, X, 0))
    return Factors(loadings.T, scores, 1 / noise_precision, mean, fitted, correlation, shard)


def _sizes(X: Any, n_factors: int | str, shape: tuple[int, int] | None) -> tuple[int, int, int]:
    if X is None and (shape is None or n_factors == "auto"):
        raise ValueError("Without X, give shape=(n, p) and an integer n_factors.")
    n, p = np.shape(X) if shape is None or X is not None else shape
    return n, p, spectrum.choose_n_factors(np.asarray(X, float)) if n_factors == "auto" else int(n_factors)


def _sample(name: str, distribution: dist.Distribution, *shape: int) -> Any:
    return numpyro.sample(name, distribution.expand(shape).to_event())


def _sample_loadings(prior: CovariancePrior, k: int, p: int) -> Float[Array, "k p"]:
    """One row for each factor, with the local precisions and the kind of tails integrated out."""
    rate = prior.delta_rate
    if rate is None:
        rate = _sample("delta_rate", dist.Gamma(DELTA_RATE_SHAPE), k)
    delta = _sample("delta", dist.Gamma(jnp.array(prior.shapes(k)), rate), k)
    scale = jnp.broadcast_to(jnp.exp(-jnp.cumsum(jnp.log(delta)) / 2)[:, None], (k, p))
    kinds = (
        dist.Cauchy(0, CAUCHY_SPREAD**0.5 * scale),
        dist.StudentT(3, 0, scale),
        dist.Normal(0, NORMAL_SPREAD**0.5 * scale),
    )
    possible = [
        (kind.to_event(1), chance)
        for kind, chance in zip(kinds, prior.kind_probabilities, strict=True)
        if chance
    ]
    components, chances = zip(*possible, strict=True)
    return _sample("loadings", dist.MixtureGeneral(dist.Categorical(jnp.array(chances)), list(components)), k)
