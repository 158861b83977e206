"""The conditionals of the multiplicative gamma process, and of the rates above it."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from pfr_numpyro.core.random import try_gamma
from pfr_numpyro.covariance.prior import CAUCHY_SPREAD, DELTA_RATE_SHAPE, NORMAL_SPREAD

CAUCHY, STUDENT, NORMAL = range(3)


def kind_log_likelihoods(squares: Float[Array, "k p"], real: Float[Array, " p"]) -> Float[Array, "3 k"]:
    """The log density of each factor's √τ λ under each kind of prior, from τλ² over the real columns."""
    cauchy = -math.log(math.pi * CAUCHY_SPREAD**0.5) * real - jnp.log(1 + squares / CAUCHY_SPREAD)
    student = -math.log(math.pi * 3**0.5 / 2) * real - 2 * jnp.log(1 + squares / 3)
    normal = -math.log(2 * math.pi * NORMAL_SPREAD) / 2 * real - squares / (2 * NORMAL_SPREAD)
    return jnp.stack([cauchy.sum(1), student.sum(1), normal.sum(1)])


def draw_local_precisions(
    squares: Float[Array, "k p"], kind: Int[Array, " k"], uniforms: Float[Array, "2 k p"]
) -> Float[Array, "k p"]:
    """φ given τλ²: one exponential for a Cauchy factor, and the sum of two for a Student t one."""
    cauchy, normal = (kind == CAUCHY)[:, None], (kind == NORMAL)[:, None]
    exponentials = -jnp.log(uniforms[0] * jnp.where(cauchy, 1, uniforms[1]))
    return jnp.where(
        normal, 1 / NORMAL_SPREAD, 2 * exponentials / (jnp.where(cauchy, CAUCHY_SPREAD, 3) + squares)
    )


def draw_log_ratios(
    count: ArrayLike,
    squares: Float[Array, " k"],
    log_tau: Float[Array, " k"],
    shapes: Float[Array, " k"],
    rates: Float[Array, " k"],
    active: Bool[Array, " k"],
    normals: Float[Array, " k"],
    uniforms: Float[Array, "2 k"],
) -> Float[Array, " k"]:
    """Draw log u_h for the move τ_h → u_h τ_h, whose likelihood is u^(count/2) exp(-u squares/2).

    That is the likelihood both of τ_h given the loadings, and of trading scale between a factor's
    loadings and scores. τ_h enters δ_h and δ_(h+1). The proposal is the gamma that ignores the rate term
    of δ_(h+1). Even factors move together, then odd ones.
    """

    def following(values: Array) -> Array:
        return jnp.append(jnp.where(active, values, 0)[1:], 0)

    power = jnp.asarray(count) / 2 + shapes - following(shapes)
    concentration = jnp.maximum(power, 1)
    trial, success = try_gamma(concentration, normals, uniforms[0])

    def move(parity: Array, log_ratio: Array) -> Array:
        rate_term = rates * jnp.exp(jnp.diff(log_tau + log_ratio, prepend=0.0))
        proposal = jnp.log(trial / (squares / 2 + rate_term))
        log_odds = (power - concentration) * proposal - following(rate_term) * jnp.expm1(-proposal)
        turn = active & (jnp.arange(len(squares)) % 2 == parity)
        return jnp.where(turn & success & (jnp.log(uniforms[1]) < log_odds), proposal, log_ratio)

    return lax.fori_loop(0, 2, move, jnp.zeros_like(log_tau))


def draw_delta_rates(
    rates: Float[Array, " k"],
    log_tau: Float[Array, " k"],
    shapes: Float[Array, " k"],
    normals: Float[Array, " k"],
    uniforms: Float[Array, " k"],
) -> Float[Array, " k"]:
    """The rate of each δ_h, given δ_h."""
    trial, success = try_gamma(DELTA_RATE_SHAPE + shapes, normals, uniforms)
    return jnp.where(success, trial / (1 + jnp.exp(jnp.diff(log_tau, prepend=0.0))), rates)


def draw_noise_rate(
    current: Float[Array, ""],
    count: Float[Array, ""],
    total_precision: Float[Array, ""],
    floor: Float[Array, ""],
    normal: Float[Array, ""],
    uniforms: Float[Array, " 2"],
) -> Float[Array, ""]:
    """The rate of ``count`` exponential precisions: one rejection trial at a gamma above ``floor``.

    Where the floor cuts off most of the mass, the envelope is the tangent of the log density there.
    """
    rate = 1 + total_precision
    plain, plain_success = try_gamma(1 + count, normal, uniforms[0])
    slope = rate * floor - count
    pressed = slope > 0.4 * jnp.sqrt(count)
    excess = -jnp.log(uniforms[1]) / jnp.where(pressed, slope, 1)
    tangent_success = jnp.log(uniforms[0]) < count * (jnp.log1p(excess) - excess)
    success = jnp.where(pressed, tangent_success, plain_success & (plain > rate * floor))
    return jnp.where(success, jnp.where(pressed, floor * (1 + excess), plain / rate), current)
