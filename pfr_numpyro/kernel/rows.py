"""The rows of X under a factor model: given their scores, with the scores integrated out, or new."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float
from numpyro.distributions.transforms import AffineTransform

from pfr_numpyro.core.low_rank import score_posterior
from pfr_numpyro.kernel.arguments import count_gaps, gap_positions, is_gap, is_traced
from pfr_numpyro.kernel.blocks import Block
from pfr_numpyro.kernel.distributions import LowRankNormal


def sample_scores(block: Block, n_factors: int, sd: Any = 1.0) -> Float[Array, "n k"]:
    if not n_factors:
        return jnp.zeros((block.plates["row"].size, 0))
    return block.sample("scores", dist.Normal(0, sd), "row", "factor")


def observe_given_scores(
    block: Block, X: Any, expected: Float[Array, "n p"], noise_sd: Float[Array, "*#n p"]
) -> Float[Array, "n p"]:
    """The site "X", with its gaps integrated out."""
    fn = dist.Normal(expected, noise_sd)
    if X is not None and count_gaps(block, "X", X):
        fn = fn.mask(~is_gap(X))
    return block.sample("X", fn, "row", "feature", obs=X)


def observe_predictors(
    block: Block, mean: Float[Array, " p"], loadings: Float[Array, "p k"], noise_sd: Float[Array, " p"]
) -> tuple[Float[Array, "n p"], Float[Array, "n k"] | None]:
    """X with its gaps filled by the site "X_missing", and its scores unless they are integrated out.

    The block's input "weights", if it has one, divides the variances of each row's scores and noise.
    """
    X, k = block.inputs["X"], loadings.shape[1]
    if block.predicting:
        X, scores = draw_new_rows(block, X, mean, loadings, noise_sd)
        if not block.centered:
            return X, None
        return X, block.record("scores", scores, "row", "factor") if k else scores
    if not block.centered:
        return observe_without_scores(block, X, mean, loadings, noise_sd), None
    row_sd = block.inputs["weights"][:, None] ** -0.5 if "weights" in block.inputs else 1.0
    scores = sample_scores(block, k, row_sd)
    expected, noise_sd = mean + scores @ loadings.T, jnp.broadcast_to(noise_sd * row_sd, X.shape)
    observed = observe_given_scores(block, X, expected, noise_sd)
    if count := count_gaps(block, "X", X):
        gaps = gap_positions(X, count)
        observed = _fill(block, observed, gaps, dist.Normal(expected[gaps], noise_sd[gaps]))
    return observed, scores


def observe_without_scores(
    block: Block,
    X: Any,
    mean: Float[Array, " p"],
    loadings: Float[Array, "p k"],
    noise_sd: Float[Array, " p"],
) -> Float[Array, "n p"]:
    """The site "X" with the scores integrated out. Its density then covers "X_missing" too."""
    if X is not None and (count := count_gaps(block, "X", X)):
        X = _fill(block, X, gap_positions(X, count), dist.Normal().mask(False))
    return block.sample("X", _row_distribution(mean, loadings, noise_sd), "row", "feature", obs=X)


def draw_new_rows(
    block: Block,
    X: Any,
    mean: Float[Array, " p"],
    loadings: Float[Array, "p k"],
    noise_sd: Float[Array, " p"],
    row_sd: Float[Array, "n 1"] | None = None,
) -> tuple[Float[Array, "n p"], Float[Array, "n k"]]:
    """X with its gaps filled, and its scores, both drawn given what these rows show.

    They are no sample sites, so ``Predictive`` cannot put the training rows' draws in their place.
    ``row_sd`` multiplies each row's scores and noise.
    """
    fn = _row_distribution(mean, loadings, noise_sd)
    if row_sd is not None:
        stretch = AffineTransform(mean * (1 - row_sd), row_sd)
        fn = dist.TransformedDistribution(fn.expand((len(row_sd),)), stretch)
    X = block.sample("X", fn, "row", "feature", obs=X)
    (n, p), k = X.shape, loadings.shape[1]
    # The posterior mean for data and a prior that are both perturbed by their own noise is a posterior draw.
    normals = jax.random.normal(prediction_key(), (n, k + p))
    scores, noise = jnp.split(normals if row_sd is None else row_sd * normals, [k], axis=1)
    gaps, posterior = is_gap(X), score_posterior(loadings.T, noise_sd**-2)
    linear = scores + jnp.where(gaps, 0, X - mean + noise_sd * noise) @ posterior.projection.T
    if not is_traced(gaps) and not gaps.any():
        return X, jnp.linalg.solve(posterior.precision, linear.T).T

    def solve_row(row: tuple[Array, Array]) -> Array:
        return jnp.linalg.solve(score_posterior(loadings.T, ~row[0] / noise_sd**2).precision, row[1])

    if k:
        scores = jax.lax.map(solve_row, (gaps, linear), batch_size=min(n, 32))
    filled = jnp.where(gaps, mean + scores @ loadings.T + noise_sd * noise, X)
    return block.record("X_filled", filled, "row", "feature"), scores


def prediction_key() -> Array:
    key = numpyro.prng_key()
    if key is None:
        raise ValueError("Under mask(False), as in Predictive, this model draws new rows, and needs a seed.")
    return key


def _row_distribution(
    mean: Float[Array, " p"], loadings: Float[Array, "p k"], noise_sd: Float[Array, " p"]
) -> dist.Distribution:
    if not loadings.shape[1]:
        return dist.Normal(mean, noise_sd).to_event(1)
    return LowRankNormal(mean, loadings, noise_sd**2)


def _fill(block: Block, X: Any, positions: tuple[Any, ...], fn: dist.Distribution) -> Float[Array, "n p"]:
    block.dimensions(gap=len(positions[0]))
    return jnp.asarray(X).at[positions].set(block.sample("X_missing", fn, "gap"))
