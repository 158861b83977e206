"""The updates of which responses are wrong, and of how often they are. See ``likelihoods.contaminated``."""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import logit
from jaxtyping import Bool, Float

from pfr_numpyro.core.random import try_gamma
from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.collapsed import Factorization, System, inverse_root
from pfr_numpyro.regression.likelihoods import Likelihood
from pfr_numpyro.regression.state import Errors, ResponseData, ResponseState

PLAIN_SWEEPS = 80


def log_densities(
    likelihood: Likelihood, data: ResponseData, errors: Errors, mean: Array, variance: Array
) -> tuple[Array, Array]:
    """The joint density of each response and its being right, and that with its being wrong."""
    y, rate = data.y, data.error_prior.probabilities(errors.rate)
    right = jnp.log1p(-rate) + likelihood.log_density(y, mean, variance)
    return right, jnp.log(rate) + likelihood.log_error_density(y)


def draw_latent(
    likelihood: Likelihood, stream: Stream, state: ResponseState, data: ResponseData, mean: Array, sd: Array
) -> ResponseState:
    """Each row's flag, if the likelihood has errors, and then its latent response, which is N(mean, sd²)."""
    latent = likelihood.draw_latent_y(stream.uniform(len(mean)), data.y, mean, sd)
    if state.errors is None:
        return state._replace(latent_y=latent)
    right, wrong = log_densities(likelihood, data, state.errors, mean, sd**2)
    flags = (logit(stream.uniform(len(mean))) < wrong - right) & (data.weights > 0)
    flags = jnp.where(state.errors.frozen, state.errors.flags, flags)
    latent = jnp.where(flags, mean + sd * stream.normal(len(mean)), latent)
    return state._replace(latent_y=latent, errors=state.errors._replace(flags=flags))


def update_rate(stream: Stream, errors: Errors, data: ResponseData, clock: Clock) -> Errors:
    """From its beta conditional. The prior is worth one error.

    Warm-up starts with the flags frozen. Rows that were flagged before the coefficients had found what
    explains them, such as a rare 0/1 column, would take that evidence with them and stay flagged.
    """
    counted = (data.weights > 0) & (data.error_prior.suspicion == 0)
    counts = jnp.stack([(counted & errors.flags).sum(), (counted & ~errors.flags).sum()])
    counts += jnp.stack([1, 1 / data.error_prior.rate - 1])
    gammas, success = try_gamma(counts, stream.normal(2), stream.uniform(2))
    rate = jnp.where(success.all(), gammas[0] / gammas.sum(), errors.rate)
    return Errors(errors.flags, rate, flags_frozen(clock))


def flags_frozen(clock: Clock) -> Bool[Array, ""]:
    return clock.sweep + 1 < jnp.minimum(clock.num_warmup // 2, PLAIN_SWEEPS)


def scan_collapsed(
    likelihood: Likelihood,
    stream: Stream,
    system: System,
    factorization: Factorization,
    errors: Errors,
    data: ResponseData,
    roots: Float[Array, " n"],
) -> tuple[Float[Array, " n"], Factorization, Bool[Array, " n"]]:
    """Targets each row's flag and latent response in turn, with all coefficients integrated out.

    With p > n the coefficients absorb a wrong row, so only its prediction from the other rows shows it up.
    A row that was right and is drawn right again keeps its latent response. Most do, so the scan draws all
    rows at once and jumps to the next that changes. The system's rows are multiplied by ``roots``.
    """
    design, y, n = system.design, data.y, len(data.y)
    whitener = inverse_root(factorization.root)
    covariates = (whitener @ design.covariates).T @ whitener
    to_alpha = solve_triangular(factorization.covariate_root, covariates, lower=True)
    given_alpha = (whitener**2).sum(0)
    precision = given_alpha - (to_alpha**2).sum(0)
    # A row with a covariate to itself has no prediction, and rounding is all that is left of its precision.
    movable = (roots > 0) & (precision > given_alpha * jnp.finfo(y.dtype).eps ** 0.5)
    roots, sd = jnp.where(movable, roots, 1), lax.rsqrt(jnp.where(movable, precision, 1))
    thresholds, uniforms, normals = logit(stream.uniform(n)), stream.uniform(n), stream.normal(n)

    def change_next(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Past the last row, the updates fall outside their arrays and are dropped."""
        after, latent, flags = carry
        centered = latent - design.offset
        linear = whitener @ centered @ whitener - to_alpha @ centered @ to_alpha
        mean = (latent - linear * sd**2) / roots
        right, wrong = log_densities(likelihood, data, errors, mean, (sd / roots) ** 2)
        drawn = jnp.where(errors.frozen, flags, thresholds < wrong - right)
        row = jnp.where(movable & (flags | drawn) & (jnp.arange(n) > after), jnp.arange(n), n).min()
        if_right = likelihood.draw_latent_y(uniforms[row], y[row], mean[row], sd[row] / roots[row])
        value = roots[row] * jnp.where(drawn[row], mean[row], if_right) + drawn[row] * sd[row] * normals[row]
        return row, latent.at[row].set(value, mode="drop"), flags.at[row].set(drawn[row], mode="drop")

    start = jnp.array(-1, int), design.response, errors.flags
    _, latent, flags = lax.while_loop(lambda carry: carry[0] < n, change_next, start)
    return latent, factorization._replace(covariate_whitened=to_alpha @ (latent - design.offset)), flags
