"""The scores' update. A shard's scores are √ρ U + √(1 - ρ) Z, where all shards share U, and Z is its own.

``information`` is a shard's ΛᵀΩ⁻¹Λ and ``linear`` its ΛᵀΩ⁻¹(X - μ)ᵀ. Only sums of size nk + k² cross shards.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Float

from pfr_numpyro.core.low_rank import score_posterior, solve_scores
from pfr_numpyro.covariance.shards import Shard
from pfr_numpyro.covariance.state import CovarianceState, ShardData


class Conditional(NamedTuple):
    """Given ρ: U's normal with every Z integrated out, Z's precision given U, and ρ's likelihood."""

    precision: Float[Array, "k k"]
    linear: Float[Array, "k n"]
    own_precision: Float[Array, "k k"]
    log_likelihood: Float[Array, ""]


def draw_scores(shard: Shard, state: CovarianceState, data: ShardData, learn_rho: bool) -> CovarianceState:
    """One block: ρ with all scores integrated out, then U, then Z given U.

    At ρ = 1, row i's scores are N(P⁻¹ΛᵀΩ⁻¹(x_i - μ), P⁻¹) with P = I + ΛᵀΩ⁻¹Λ (Bhattacharya and Dunson 2011).
    """
    shared, local = state
    posterior = score_posterior(local.coefficients[1:], local.noise_precision)
    information, projection = posterior.information, posterior.projection
    linear = (data.values @ projection.T - projection @ local.coefficients[0]).T
    noise = shard.shared_stream.normal(*linear.shape)
    if local.scores is None:
        information, linear = shard.total((information, linear))
        scores = solve_scores(posterior._replace(information=information).precision, linear, noise)
        return CovarianceState(shared._replace(scores=scores), local)
    if learn_rho:
        rho, given = _draw_rho(shard, shared.rho, information, linear)
    else:
        rho, given = shared.rho, conditional(shard, shared.rho, information, linear)
    scores = solve_scores(given.precision, given.linear, noise)
    own_linear = jnp.sqrt(1 - rho) * (linear - jnp.sqrt(rho) * information @ scores)
    own = solve_scores(given.own_precision, own_linear, shard.local_stream.normal(*linear.shape))
    return CovarianceState(shared._replace(scores=scores, rho=rho), local._replace(scores=own))


def conditional(
    shard: Shard, rho: Float[Array, ""], information: Float[Array, "k k"], linear: Float[Array, "k n"]
) -> Conditional:
    """Integrate out Z by Woodbury's identity, and then U. The likelihood omits terms that are free of ρ."""
    k, n = linear.shape
    own_precision = jnp.eye(k) + (1 - rho) * information
    own_root = jnp.linalg.cholesky(own_precision)
    solved = cho_solve((own_root, True), jnp.hstack([information, linear]))
    own_term = (1 - rho) / 2 * (linear * solved[:, k:]).sum() - n * jnp.log(jnp.diagonal(own_root)).sum()
    solved, own_terms = shard.total((solved, own_term))
    precision, shared_linear = jnp.eye(k) + rho * solved[:, :k], jnp.sqrt(rho) * solved[:, k:]
    root = jnp.linalg.cholesky(precision)
    whitened = solve_triangular(root, shared_linear, lower=True)
    shared_term = (whitened**2).sum() / 2 - n * jnp.log(jnp.diagonal(root)).sum()
    return Conditional(precision, shared_linear, own_precision, own_terms + shared_term)


def _draw_rho(
    shard: Shard, rho: Float[Array, ""], information: Float[Array, "k k"], linear: Float[Array, "k n"]
) -> tuple[Float[Array, ""], Conditional]:
    """Random-walk Metropolis on logit ρ, with density ρ(1 - ρ) p(X | ρ, Λ, Ω, μ) under a uniform prior."""
    # Steps of many sizes, around the spread that this many scores leave to logit ρ.
    log_size, direction = shard.shared_stream.normal(2)
    step = 4 * jnp.exp(log_size) * direction / math.sqrt(linear.size)
    pair = jnp.stack([rho, jax.nn.sigmoid(jax.scipy.special.logit(rho) + step)])
    both = jax.vmap(lambda value: conditional(shard, value, information, linear))(pair)
    log_target = both.log_likelihood + jnp.log(pair) + jnp.log1p(-pair)
    accept = jnp.log(shard.shared_stream.uniform()) < log_target[1] - log_target[0]
    return jax.tree.map(lambda values: jnp.where(accept, values[1], values[0]), (pair, both))
