"""Moves a horseshoe's large local scales between predictors, with the coefficients integrated out.

Among correlated predictors the posterior has a mode for each one that could carry an effect, and
updates of one scale at a time rarely cross between them. Here a scale above a threshold is lifted
off its predictor, which gets a prior draw from below the threshold, and is put down on any
predictor that is below it, by an exact Gibbs draw over all of them.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float

from pfr_numpyro.core.stream import Stream

ROUNDING_TOLERANCE = 1e-3


def relocate_scales(
    stream: Stream,
    local_scales: Float[Array, " p"],
    global_scale: Float[Array, ""],
    sigma: Float[Array, ""],
    design: Float[Array, "n p"],
    target: Float[Array, " n"],
    covariance: Float[Array, "n n"],
    root: Float[Array, "n n"],
    threshold: float,
    count: int,
) -> tuple[Float[Array, " p"], Float[Array, "n n"]]:
    """Make ``count`` moves, at O(np) each. Returns the scales and the target's new covariance."""
    n, p = design.shape
    whitener = solve_triangular(root, jnp.eye(n), lower=True)
    whitened, whitened_target = whitener @ design, whitener @ target
    # Lifting a variance K times the noise's leaves errors of K² roundings in the next move. Scales past
    # the ceiling therefore stay where they are, which is exact, as the ceiling does not depend on them.
    most_signal = (ROUNDING_TOLERANCE / jnp.finfo(design.dtype).eps) ** 0.5
    ceiling = sigma / global_scale * jnp.sqrt(most_signal / (design**2).sum(0).max())
    uniforms = stream.uniform(count, p + 2)

    def set_scale(state: tuple, column: Array, value: Array) -> tuple:
        """Sherman–Morrison on the whitened inverse, and on each column's precision and linear term."""
        scales, covariance, inverse, precision, linear = state
        change = global_scale**2 * (value**2 - scales[column] ** 2)
        direction = inverse @ whitened[:, column]
        overlap = direction @ whitened
        gain = change / (1 + change * overlap[column])
        return (
            scales.at[column].set(value),
            covariance + change * jnp.outer(design[:, column], design[:, column]),
            inverse - gain * jnp.outer(direction, direction),
            precision - gain * overlap**2,
            linear - gain * linear[column] * overlap,
        )

    def move(state: tuple, uniforms: Array) -> tuple[tuple, None]:
        # Choosing among the large scales reads only their uniforms. Those are used again below, for
        # the source alone, so it gets a fresh one.
        large = (state[0] > threshold) & (state[0] < ceiling)
        source = jnp.argmax(jnp.where(large, uniforms[:p], 0))
        lifted = state[0][source]
        base = jnp.where(large[source], jnp.tan(uniforms[p] * jnp.arctan(threshold)), lifted)
        state = set_scale(state, source, base)
        scales, _, _, precision, linear = state
        change = global_scale**2 * (lifted**2 - scales**2)
        inflation = 1 + change * precision
        log_weight = (change * linear**2 / inflation - jnp.log(inflation)) / 2
        gumbel = -jnp.log(-jnp.log(uniforms[:p].at[source].set(uniforms[p + 1])))
        eligible = (scales <= threshold) & (inflation > 0)
        # Fused into the argmax, the logarithms would not be vectorised.
        best = jnp.argmax(lax.optimization_barrier(jnp.where(eligible, log_weight + gumbel, -jnp.inf)))
        return set_scale(state, jnp.where(large[source], best, source), lifted), None

    start = (local_scales, covariance, jnp.eye(n), (whitened**2).sum(0), whitened_target @ whitened)
    return lax.scan(move, start, uniforms)[0][:2]
