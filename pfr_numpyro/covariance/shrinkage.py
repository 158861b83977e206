"""The conditionals of the multiplicative gamma process (Bhattacharya and Dunson 2011), and of its rates.

Λ_jh ~ N(0, 1/(φ_jh τ_h)) with τ_h = δ_1 ⋯ δ_h and δ_h ~ Gamma(a_h, b_h). The prior on φ makes a factor's
loadings Cauchy, Student t or normal: the three components of a mixture. ``squares`` are τ_h Λ_jh².
"""

import math

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from pfr_numpyro.core.random import draw_category, try_gamma
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.covariance.links import Links
from pfr_numpyro.covariance.prior import CAUCHY_SCALE2, DELTA_RATE_SHAPE, NORMAL_SCALE2, CovariancePrior
from pfr_numpyro.covariance.shards import Shard
from pfr_numpyro.covariance.state import Shared

CAUCHY, STUDENT, NORMAL = range(3)


def component_log_likelihoods(squares: Float[Array, "k p"], mask: Float[Array, " p"]) -> Float[Array, "3 k"]:
    """The log density of each factor's √τ_h Λ_jh under each component, over the columns in ``mask``."""
    cauchy = -math.log(math.pi * CAUCHY_SCALE2**0.5) * mask - jnp.log(1 + squares / CAUCHY_SCALE2)
    student = -math.log(math.pi * 3**0.5 / 2) * mask - 2 * jnp.log(1 + squares / 3)
    normal = -math.log(2 * math.pi * NORMAL_SCALE2) / 2 * mask - squares / (2 * NORMAL_SCALE2)
    return jnp.stack([cauchy.sum(1), student.sum(1), normal.sum(1)])


def draw_components(
    shard: Shard, squares: Float[Array, "k p"], mask: Float[Array, " p"], weights: Float[Array, " 3"]
) -> Int[Array, " k"]:
    """Each factor's component, with φ integrated out: its prior weight times the loadings' density."""
    log_weights = jnp.log(weights)[:, None] + shard.total(component_log_likelihoods(squares, mask))
    return draw_category(log_weights, shard.shared_stream.uniform(*log_weights.shape))


def draw_local_precisions(
    stream: Stream, squares: Float[Array, "k p"], component: Int[Array, " k"]
) -> Float[Array, "k p"]:
    """φ_jh ~ Gamma((ν + 1)/2, (ν s² + τ_h Λ_jh²)/2), for ν degrees of freedom and squared scale s².

    That is one exponential for a Cauchy factor, and the sum of two for a Student t one.
    """
    first, second = stream.uniform(2, *squares.shape)
    cauchy, normal = (component == CAUCHY)[:, None], (component == NORMAL)[:, None]
    unit_gamma = -jnp.log(first * jnp.where(cauchy, 1, second))
    rate = (jnp.where(cauchy, CAUCHY_SCALE2, 3) + squares) / 2
    return jnp.where(normal, 1 / NORMAL_SCALE2, unit_gamma / rate)


def draw_log_ratios(
    stream: Stream,
    count: Array,
    squares: Float[Array, " k"],
    shared: Shared,
    prior: CovariancePrior,
    links: Links | None = None,
) -> Float[Array, " k"]:
    """Metropolis for the move τ_h → u τ_h, where ``count`` normal values have these sums of ``squares``.

    log u has density u^(count/2 + a_h - a_(h+1)) exp(-u (squares/2 + b_h δ_h) - b_(h+1) δ_(h+1) / u), both
    for τ_h given the loadings and for trading scale between a factor's loadings and scores. The proposal is
    the gamma that ignores the last term. Even factors move together, then odd ones. If ``links`` stretch with
    the scores, the factors that have any move last, one at a time.
    """
    k, active = len(squares), shared.active
    shapes, log_uniform = jnp.array(prior.shapes(k)), jnp.log(stream.uniform(k))

    def following(values: Array) -> Array:
        return jnp.append(jnp.where(active, values, 0)[1:], 0)

    power = count / 2 + shapes - following(shapes)
    concentration = jnp.maximum(power, 1)
    trial, success = try_gamma(concentration, stream.normal(k), stream.uniform(k))

    turns = jnp.arange(k) % 2
    if links is not None:
        turns = jnp.where(links.linked, 1 + jnp.cumsum(links.linked), turns)

    def move(turn: Array, log_ratio: Array) -> Array:
        rate_term = shared.delta_rate * jnp.exp(jnp.diff(shared.log_tau + log_ratio, prepend=0.0))
        proposal = jnp.log(trial / (squares / 2 + rate_term))
        log_odds = (power - concentration) * proposal - following(rate_term) * jnp.expm1(-proposal)
        if links is not None:
            log_odds += links.stretched(log_ratio).stretch_log_odds(proposal)
        moving = active & (turns == turn)
        return jnp.where(moving & success & (log_uniform < log_odds), proposal, log_ratio)

    return lax.fori_loop(0, 2 if links is None else turns.max() + 1, move, jnp.zeros_like(shared.log_tau))


def draw_delta_rates(stream: Stream, shared: Shared, prior: CovariancePrior) -> Float[Array, " k"]:
    """b_h ~ Gamma(1/2 + a_h, 1 + δ_h), by conjugacy."""
    k, delta = len(shared.log_tau), jnp.exp(jnp.diff(shared.log_tau, prepend=0.0))
    shapes = DELTA_RATE_SHAPE + jnp.array(prior.shapes(k))
    trial, success = try_gamma(shapes, stream.normal(k), stream.uniform(k))
    return jnp.where(success & shared.active, trial / (1 + delta), shared.delta_rate)


def draw_noise_rate(stream: Stream, current: Array, floor: Array, count: Array, total: Array) -> Array:
    """The rate of ``count`` exponential precisions: Gamma(1 + count, 1 + their ``total``), above ``floor``.

    It is one rejection trial. Where the floor cuts off most of the mass, the envelope is the tangent of the
    log density there.
    """
    rate, (height, position) = 1 + total, stream.uniform(2)
    plain, plain_success = try_gamma(1 + count, stream.normal(), height)
    slope = rate * floor - count
    use_tangent = slope > 0.4 * jnp.sqrt(count)
    excess = -jnp.log(position) / jnp.where(use_tangent, slope, 1)
    tangent_success = jnp.log(height) < count * (jnp.log1p(excess) - excess)
    success = jnp.where(use_tangent, tangent_success, plain_success & (plain > rate * floor))
    return jnp.where(success, jnp.where(use_tangent, floor * (1 + excess), plain / rate), current)
