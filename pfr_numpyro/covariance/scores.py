"""The rows' update. A shard's scores are √ρ U + √(1 - ρ) Z, where all shards share U, and Z is its own.

``information`` is a shard's ΛᵀΩ⁻¹Λ and ``linear`` its ΛᵀΩ⁻¹(X - μ)ᵀ, with Λ on independent factors.
Only sums of size nk + k² cross shards.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Float

from pfr_numpyro.core.low_rank import cholesky, score_posterior, solve_scores
from pfr_numpyro.covariance.links import score_root
from pfr_numpyro.covariance.prior import CovariancePrior
from pfr_numpyro.covariance.shards import Shard
from pfr_numpyro.covariance.state import CovarianceState, ShardData, Shared
from pfr_numpyro.covariance.tails import RowEvidence, draw_given_rows, draw_tails


class Conditional(NamedTuple):
    """Given ρ: U's normal with every Z integrated out, as a Cholesky factor and a whitened mean.

    The factors take ``explained`` off each row's squared distance, and add ``log_determinant`` to log|Ω|.
    """

    root: Float[Array, "k k"]
    whitened: Float[Array, "k n"]
    explained: Float[Array, " n"]
    log_determinant: Float[Array, ""]

    def log_likelihood(self, row_precision: Float[Array, " n"]) -> Float[Array, ""]:
        """Without the terms that are free of ρ."""
        return (row_precision @ self.explained - len(row_precision) * self.log_determinant) / 2


def draw_rows(
    shard: Shard,
    state: CovarianceState,
    data: ShardData,
    counts: Float[Array, " n"],
    prior: CovariancePrior,
    learn_rho: bool,
    hold_rows: bool = False,
) -> CovarianceState:
    """One block: ρ and the tails with all scores integrated out, then U, then Z given U.

    At ρ = 1, row i's scores are N(P⁻¹ΛᵀΩ⁻¹(x_i - μ), P⁻¹) with P = I + ΛᵀΩ⁻¹Λ (Bhattacharya and Dunson 2011).
    A row's precision divides that variance. ``counts`` are this shard's part of ``RowEvidence``'s.
    """
    (shared, local), k = state, len(state.shared.log_tau)
    projection, information = score_posterior(local.coefficients[1:], local.noise_precision)
    linear = (data.values @ projection.T - projection @ local.coefficients[0]).T
    root = jnp.eye(k) if shared.links is None else score_root(shared.links.slopes)
    information, linear = root.T @ information @ root, root.T @ linear
    if not k:
        given = Conditional(information, linear, jnp.zeros_like(counts), jnp.zeros(()))
    elif local.scores is None:
        given = _integrate(*shard.total((information, linear)))
    elif learn_rho:
        rho, given = _draw_rho(shard, shared, information, linear)
        state = state._replace(shared=shared._replace(rho=rho))
    else:
        given = conditional(shard, shared.rho, information, linear)

    log_scale = jnp.zeros(())
    if shared.tails is not None and hold_rows:
        tails = draw_given_rows(shard.shared_stream, shared.tails, shared.row_weights)
        state = state._replace(shared=state.shared._replace(tails=tails))
    elif shared.tails is not None:
        squares = (data.values - local.coefficients[0]) ** 2 @ local.noise_precision
        noise_sums = data.mask.sum(), data.mask @ local.noise_precision
        squares, counts, noise_sums = shard.total((squares, counts, noise_sums))
        rows = RowEvidence(jnp.maximum(squares - given.explained, 0), counts, shared.row_weights)
        log_prior = partial(_log_scale_prior, prior, shared, *noise_sums)
        tails, log_scale = draw_tails(shard.shared_stream, shared.tails.dof, rows, log_prior)
        state = _rescaled(state._replace(shared=state.shared._replace(tails=tails)), log_scale, prior)
    if not k:
        return state

    (shared, local), shrink = state, jnp.exp(-log_scale / 2)
    row_sd, rho = shared.row_precision**-0.5, shared.rho
    noisy = shrink * given.whitened + row_sd * shard.shared_stream.normal(*linear.shape)
    scores, own = solve_triangular(given.root, noisy, lower=True, trans=1), None
    if local.scores is not None:
        own_linear = jnp.sqrt(1 - rho) * (shrink * linear - jnp.sqrt(rho) * information @ scores)
        noise = row_sd * shard.local_stream.normal(*linear.shape)
        own = root @ solve_scores(jnp.eye(k) + (1 - rho) * information, own_linear, noise)
    return CovarianceState(shared._replace(scores=root @ scores), local._replace(scores=own))


def conditional(
    shard: Shard, rho: Float[Array, ""], information: Float[Array, "k k"], linear: Float[Array, "k n"]
) -> Conditional:
    """Integrate out Z by Woodbury's identity, and then U."""
    k = len(linear)
    own_root = jnp.linalg.cholesky(jnp.eye(k) + (1 - rho) * information)
    solved = cho_solve((own_root, True), jnp.hstack([information, linear]))
    own = (1 - rho) * (linear * solved[:, k:]).sum(0), 2 * jnp.log(jnp.diagonal(own_root)).sum()
    solved, (explained, log_determinant) = shard.total((solved, own))
    given = _integrate(rho * solved[:, :k], jnp.sqrt(rho) * solved[:, k:])
    return Conditional(*given[:2], given.explained + explained, given.log_determinant + log_determinant)


def _integrate(information: Float[Array, "k k"], linear: Float[Array, "k n"]) -> Conditional:
    root = cholesky(jnp.eye(len(linear)) + information)
    whitened = solve_triangular(root, linear, lower=True)
    return Conditional(root, whitened, (whitened**2).sum(0), 2 * jnp.log(jnp.diagonal(root)).sum())


def _draw_rho(
    shard: Shard, shared: Shared, information: Float[Array, "k k"], linear: Float[Array, "k n"]
) -> tuple[Float[Array, ""], Conditional]:
    """Random-walk Metropolis on logit ρ, with density ρ(1 - ρ) p(X | ρ, Λ, Ω, μ) under a uniform prior."""
    # Steps of many sizes, around the spread that this many scores leave to logit ρ.
    log_size, direction = shard.shared_stream.normal(2)
    step = 4 * jnp.exp(log_size) * direction / math.sqrt(linear.size)
    pair = jnp.stack([shared.rho, jax.nn.sigmoid(jax.scipy.special.logit(shared.rho) + step)])
    both = jax.vmap(lambda value: conditional(shard, value, information, linear))(pair)
    log_likelihood = jax.vmap(lambda given: given.log_likelihood(shared.row_precision))(both)
    log_target = log_likelihood + jnp.log(pair) + jnp.log1p(-pair)
    accept = jnp.log(shard.shared_stream.uniform()) < log_target[1] - log_target[0]
    return jax.tree.map(lambda values: jnp.where(accept, values[1], values[0]), (pair, both))


def _rescaled(state: CovarianceState, log_scale: Array, prior: CovariancePrior) -> CovarianceState:
    """The scatter times exp(``log_scale``). τ follows the loadings, and a learned rate the noise."""
    (shared, local), scale = state, jnp.exp(log_scale)
    noise_rate = shared.noise_rate * (scale if prior.noise_rate is None else 1)
    shared = shared._replace(log_tau=shared.log_tau - shared.active * log_scale, noise_rate=noise_rate)
    multiples = jnp.where(jnp.arange(len(local.coefficients)) > 0, jnp.sqrt(scale), 1)[:, None]
    return CovarianceState(
        shared,
        local._replace(
            coefficients=local.coefficients * multiples, noise_precision=local.noise_precision / scale
        ),
    )


def _log_scale_prior(
    prior: CovariancePrior, shared: Shared, p: Array, total_precision: Array, log_scale: Array
) -> Float[Array, ""]:
    """What ``_rescaled`` adds to the log prior, with its Jacobian."""
    if prior.noise_rate is None:
        allowed = shared.noise_rate * jnp.exp(log_scale) >= shared.min_noise_rate
        change = jnp.where(allowed, log_scale - shared.noise_rate * jnp.expm1(log_scale), -jnp.inf)
    else:
        change = -p * log_scale - shared.noise_rate * total_precision * jnp.expm1(-log_scale)
    if not len(shared.log_tau):
        return change
    rate_term = shared.delta_rate[0] * jnp.exp(shared.log_tau[0])
    return change - prior.first_shape * log_scale - rate_term * jnp.expm1(-log_scale)
