"""The updates of which responses are wrong, and of how often they are. See ``likelihoods.contaminated``."""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import logit
from jaxtyping import Bool, Float

from pfr_numpyro.core.random import try_gamma
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.collapsed import Factorization, System, inverse_root
from pfr_numpyro.regression.likelihoods import Likelihood
from pfr_numpyro.regression.state import Errors, ResponseData, ResponseState

# The rate of errors has a beta prior with these counts of wrong and right responses.
PRIOR_COUNTS = (1.0, 199.0)


def log_densities(
    likelihood: Likelihood, y: Array, mean: Array, variance: Array, rate: Float[Array, ""]
) -> tuple[Array, Array]:
    """The joint density of each response and its being right, and that with its being wrong."""
    right = jnp.log1p(-rate) + likelihood.log_density(y, mean, variance)
    return right, jnp.log(rate) + likelihood.log_error_density(y)


def draw_latent(
    likelihood: Likelihood, stream: Stream, state: ResponseState, data: ResponseData, mean: Array, sd: Array
) -> ResponseState:
    """Each row's flag, if the likelihood has errors, and then its latent response, which is N(mean, sd²)."""
    latent = likelihood.draw_latent_y(stream.uniform(len(mean)), data.y, mean, sd)
    if state.errors is None:
        return state._replace(latent_y=latent)
    right, wrong = log_densities(likelihood, data.y, mean, sd**2, state.errors.rate)
    flags = (logit(stream.uniform(len(mean))) < wrong - right) & (data.weights > 0)
    latent = jnp.where(flags, mean + sd * stream.normal(len(mean)), latent)
    return state._replace(latent_y=latent, errors=state.errors._replace(flags=flags))


def update_rate(stream: Stream, errors: Errors, weights: Float[Array, " n"]) -> Errors:
    """From its beta conditional."""
    counts = jnp.stack([errors.flags.sum(), ((weights > 0) & ~errors.flags).sum()])
    gammas, success = try_gamma(counts + jnp.array(PRIOR_COUNTS), stream.normal(2), stream.uniform(2))
    return errors._replace(rate=jnp.where(success.all(), gammas[0] / gammas.sum(), errors.rate))


def scan_collapsed(
    likelihood: Likelihood,
    stream: Stream,
    system: System,
    factorization: Factorization,
    errors: Errors,
    y: Float[Array, " n"],
    roots: Float[Array, " n"],
) -> tuple[Float[Array, " n"], Factorization, Bool[Array, " n"]]:
    """Targets each row's flag and latent response in turn, with all coefficients integrated out.

    With p > n the coefficients absorb a wrong row, so only its prediction from the other rows shows it up.
    A row that was right and is drawn right again keeps its latent response. Most do, so the scan draws all
    rows at once and jumps to the next that changes. The system's rows are multiplied by ``roots``.
    """
    design, n = system.design, len(y)
    whitener = inverse_root(factorization.root)
    covariates = (whitener @ design.covariates).T @ whitener
    to_alpha = solve_triangular(factorization.covariate_root, covariates, lower=True)
    given_alpha = (whitener**2).sum(0)
    precision = given_alpha - (to_alpha**2).sum(0)
    # A row with a covariate to itself has no prediction, and rounding is all that is left of its precision.
    movable = (roots > 0) & (precision > given_alpha * jnp.finfo(y.dtype).eps ** 0.5)
    roots, sd = jnp.where(movable, roots, 1), lax.rsqrt(jnp.where(movable, precision, 1))
    thresholds, uniforms, normals = logit(stream.uniform(n)), stream.uniform(n), stream.normal(n)

    def times_precision(vector: Array) -> Array:
        return whitener @ vector @ whitener - to_alpha @ vector @ to_alpha

    def next_change(after: Array, latent: Array, flags: Array, linear: Array) -> tuple[Array, ...]:
        mean = (latent - linear * sd**2) / roots
        right, wrong = log_densities(likelihood, y, mean, (sd / roots) ** 2, errors.rate)
        drawn = thresholds < wrong - right
        row = jnp.where(movable & (flags | drawn) & (jnp.arange(n) > after), jnp.arange(n), n).min()
        return row, drawn[row], mean[row], latent, flags, linear

    def change(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        row, flag, mean, latent, flags, linear = carry
        if_right = roots[row] * likelihood.draw_latent_y(uniforms[row], y[row], mean, sd[row] / roots[row])
        value = jnp.where(flag, roots[row] * mean + sd[row] * normals[row], if_right)
        linear += (value - latent[row]) * (whitener[:, row] @ whitener - to_alpha[:, row] @ to_alpha)
        return next_change(row, latent.at[row].set(value), flags.at[row].set(flag), linear)

    linear = times_precision(design.response - design.offset)
    first = next_change(jnp.array(-1), design.response, errors.flags, linear)
    *_, latent, flags, _ = lax.while_loop(lambda carry: carry[0] < n, change, first)
    return latent, factorization._replace(covariate_whitened=to_alpha @ (latent - design.offset)), flags
