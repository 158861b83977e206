"""Factor models with the multiplicative gamma process prior (Bhattacharya and Dunson 2011)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int
from numpyro.distributions import constraints
from numpyro.distributions.transforms import AffineTransform

from pfr_numpyro.core.low_rank import score_posterior
from pfr_numpyro.covariance.adapter import CovarianceAdapter
from pfr_numpyro.covariance.links import LINK_SCALE, score_root
from pfr_numpyro.covariance.prior import CAUCHY_SCALE2, DELTA_RATE_SHAPE, NORMAL_SCALE2, CovariancePrior
from pfr_numpyro.covariance.shards import random_shards
from pfr_numpyro.covariance.state import pair_matrix
from pfr_numpyro.covariance.tails import DOF_RANGE
from pfr_numpyro.kernel import rows
from pfr_numpyro.kernel.arguments import is_gap, is_traced, read_array, read_n_factors, read_table
from pfr_numpyro.kernel.blocks import Block
from pfr_numpyro.kernel.shrinkage import name_dimensions
from pfr_numpyro.run.runner import full_precision


class Factors(NamedTuple):
    """X is ``fitted`` plus noise. ``scores`` are the shared ones, and ``shard`` labels the columns.

    The factors are independent, and ``loadings`` and ``noise_variance`` make up the covariance of a row,
    whatever the sites are. With ``marginal=True`` there are no scores, and so no fitted values.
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
    robust: bool = False,
    correlated: bool = False,
    weights: Float[ArrayLike, " n"] | None = None,
) -> Factors:
    """Rows of X are normal with covariance ΛΛᵀ + Ω. The prior suits standardised columns.

    NaN is a missing value. ``n_factors`` is the truncation, which ``"auto"`` reads from X's singular values.
    To draw X, give ``shape=(n, p)`` in its place. ``marginal=True`` is the form for plain NUTS and SVI:
    the scores are integrated out, and the loadings are non-centred.

    ``robust`` makes the rows Student t, and ``correlated`` lets the factors correlate, as they do in
    ``FactorCovariance``. ``weights``, once scaled to average one, are the powers of the rows' likelihoods.
    None of these has a marginal form.
    """
    options: dict[str, Any] = {"robust": robust, "correlated": correlated, "weights": weights}
    return divide_and_conquer(
        X, n_factors, n_shards=1, prior=prior, shape=shape, marginal=marginal, **options
    )


@full_precision()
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
    robust: bool = False,
    correlated: bool = False,
    weights: Float[ArrayLike, " n"] | None = None,
) -> Factors:
    """As ``mgps``, with the columns split at random into shards whose scores have correlation ``rho``.

    ``rho="learn"`` gives it a uniform prior, and ``rho=1`` is ``mgps``.
    """
    prior = CovariancePrior.resolve(prior)
    if marginal and (robust or correlated or weights is not None):
        raise ValueError("marginal=True cannot be combined with robust, correlated or weights.")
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
    root = score_root(_sample_links(block, k)) if correlated and k > 1 else None
    loadings = loadings if root is None else loadings @ root
    dof = block.sample("tail_dof", dist.LogUniform(*DOF_RANGE)) if robust else None
    # Each shard's own scores act as further factors, which load on that shard alone.
    own_loadings = None
    if k and not unsharded:
        block.dimensions(shard=int(shard.max()) + 1)
        members = shard == np.arange(shard.max() + 1)[:, None]
        own_loadings = jnp.sqrt(1 - rho) * members[..., None] * loadings
    parts = mean, jnp.sqrt(rho) * loadings, own_loadings, noise_precision**-0.5
    if block.predicting or marginal:
        scores, fitted = _observe_without_scores(block, *parts, dof)
    else:
        scores, fitted = _observe(block, *parts, _sample_row_sd(block, dof, weights, noise_precision), root)
    if dof is None:
        return Factors(loadings, scores, 1 / noise_precision, mean, fitted, rho, shard)
    sd = jnp.sqrt(dof / (dof - 2))
    return Factors(
        sd * loadings,
        None if scores is None else scores / sd,
        sd**2 / noise_precision,
        mean,
        fitted,
        rho,
        shard,
    )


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


def _sample_links(block: Block, k: int) -> Float[Array, "k k"]:
    block.dimensions(pair=k * (k - 1) // 2)
    rate = block.sample("link_rate", dist.Beta(1.0, float(k)))
    return pair_matrix(block.point_mass("link", rate, LINK_SCALE, "pair"), k)


def _sample_row_sd(block: Block, dof: Any, weights: Any, noise_precision: Float[Array, " p"]) -> Any:
    """What multiplies each row's scores and noise, as a column.

    A weight multiplies its row's precision, and the site "weighting" makes that a power of its likelihood.
    """
    if dof is None and weights is None:
        return 1.0
    law = None if dof is None else dist.Gamma(dof / 2, dof / 2)
    precision: Any = 1.0 if law is None else block.sample("row_precision", law, "row")
    if weights is None:
        return precision[:, None] ** -0.5
    weights, X = read_array("weights", weights, block.plates["row"].size), block.inputs.get("X")
    if X is None or (not is_traced(weights) and (weights <= 0).any()):
        raise ValueError("weights need X, and must be positive. Leave out any row of weight zero.")
    weights = block.inputs["weights"] = weights / weights.mean()
    observed, log_precision = ~is_gap(X), jnp.log(precision)
    terms = (observed @ jnp.log(noise_precision) + observed.sum(axis=1) * log_precision) / 2
    if law is not None:
        terms += law.log_prob(precision) + log_precision
    nothing = block.inputs["weighting"] = np.zeros(0)
    block.sample("weighting", dist.Unit((weights - 1) @ terms), obs=nothing)
    return (weights * precision)[:, None] ** -0.5


def _observe(
    block: Block,
    mean: Float[Array, " p"],
    shared: Float[Array, "p k"],
    own: Float[Array, "shard p k"] | None,
    noise_sd: Float[Array, " p"],
    row_sd: Any,
    root: Float[Array, "k k"] | None,
) -> tuple[Float[Array, "n k"], Float[Array, "n p"]]:
    """The site "X". Returns the shared scores of the independent factors, and the fitted values."""

    def sample_scores(role: str, *dims: str) -> Array:
        if root is None:
            return block.sample(role, dist.Normal(0, row_sd), *dims)
        spread = jnp.broadcast_to(row_sd, (block.plates["row"].size, 1))[..., None] * root
        values = block.sample(role, dist.MultivariateNormal(0.0, scale_tril=spread), *dims)
        return values @ jnp.linalg.inv(root).T

    scores = sample_scores("scores", "row", "factor") if shared.shape[1] else rows.sample_scores(block, 0)
    fitted = mean + scores @ shared.T
    if own is not None:
        fitted += jnp.einsum("gnk,gpk->np", sample_scores("shard_scores", "shard", "row", "factor"), own)
    rows.observe_given_scores(block, block.inputs.get("X"), fitted, noise_sd * row_sd)
    return scores, fitted


def _observe_without_scores(
    block: Block,
    mean: Float[Array, " p"],
    shared: Float[Array, "p k"],
    own: Float[Array, "shard p k"] | None,
    noise_sd: Float[Array, " p"],
    dof: Any,
) -> tuple[Float[Array, "n k"] | None, Float[Array, "n p"] | None]:
    """The site "X" for the marginal form, or for new rows, whose scores are drawn given them."""
    X, k = block.inputs.get("X"), shared.shape[1]
    loadings = shared if own is None else jnp.concatenate([shared, *own], axis=1)
    if not block.predicting:
        rows.observe_without_scores(block, X, mean, loadings, noise_sd)
        return None, None
    row_sd = None if dof is None else _new_row_sd(block, X, mean, loadings, noise_sd, dof)
    scores = rows.draw_new_rows(block, X, mean, loadings, noise_sd, row_sd)[1]
    if not block.centered:
        return None, None
    shared_scores = block.record("scores", scores[:, :k], "row", "factor") if k else scores
    return shared_scores, mean + scores @ loadings.T


def _new_row_sd(
    block: Block,
    X: Any,
    mean: Float[Array, " p"],
    loadings: Float[Array, "p k"],
    noise_sd: Float[Array, " p"],
    dof: Any,
) -> Float[Array, "n 1"]:
    """Student t rows' sizes, given what they show."""

    def evidence(row: Array) -> tuple[Array, Array]:
        deviations, observed = jnp.nan_to_num(row - mean), ~jnp.isnan(row)
        posterior = score_posterior(loadings.T, observed / noise_sd**2)
        linear = posterior.projection @ deviations
        explained = linear @ jnp.linalg.solve(posterior.precision, linear)
        return observed.sum(), ((deviations / noise_sd) ** 2).sum() - explained

    counts = distances = jnp.zeros(block.plates["row"].size)
    if X is not None:
        counts, distances = jax.lax.map(evidence, jnp.asarray(X), batch_size=min(len(X), 32))
    precision = dist.Gamma((dof + counts) / 2, (dof + distances) / 2).sample(rows.prediction_key())
    return precision[:, None] ** -0.5
