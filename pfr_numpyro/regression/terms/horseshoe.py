"""The direct effects: a horseshoe regression on the predictors, with a move between its modes."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from pfr_numpyro.core.low_rank import cholesky
from pfr_numpyro.core.random import draw_category
from pfr_numpyro.core.scales import ScalePrior
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.collapsed import ColumnEvidence, Residual, inverse_root, log_bayes_factor
from pfr_numpyro.regression.terms.base import Term, TermState

LOCAL_BOUND = 5.0
RELOCATIONS = 4
# A local scale counts as large above p over this, which about six half-Cauchy scales exceed.
LARGE_SCALES = 10
ROUNDING_TOLERANCE = 1e-3


def local_scale_prior(size: int, max_effect: float) -> ScalePrior:
    """A half-Cauchy, which has an upper bound only where the likelihood bounds the effects."""
    return ScalePrior(high=max(size / 2, LOCAL_BOUND) if math.isfinite(max_effect) else math.inf)


class Horseshoe(Term):
    name = "direct"

    @property
    def scale_prior(self) -> ScalePrior | None:
        return ScalePrior(high=self.max_effect / max(self.size / 2, LOCAL_BOUND))

    @property
    def typical_scale(self) -> float:
        return 0.3 / max(self.size, 1)

    @property
    def local_prior(self) -> ScalePrior:
        return local_scale_prior(self.size, self.max_effect)

    def start(self, X: Float[np.ndarray, "n p"], rng: np.random.Generator) -> TermState:
        largest = min(self.size, 0.9 * self.local_prior.high)
        return (
            super()
            .start(X, rng)
            ._replace(local_scale=np.minimum(abs(rng.standard_cauchy(self.size)), largest))
        )

    def move_collapsed(
        self, stream: Stream, state: TermState, columns: Array, given: Residual
    ) -> tuple[TermState, Residual]:
        """Targets the local scales with all coefficients integrated out."""
        if self.size < 2:
            return state, given
        threshold = max(self.size / LARGE_SCALES, 1.0)
        local, given = relocate_scales(stream, state.local_scale, state.scale, columns, given, threshold)
        return state._replace(local_scale=local), given


def relocate_scales(
    stream: Stream,
    local_scales: Float[Array, " p"],
    global_scale: Float[Array, ""],
    columns: Float[Array, "row p"],
    given: Residual,
    threshold: float,
) -> tuple[Float[Array, " p"], Residual]:
    """Targets the local scales with all coefficients integrated out, in moves of O(np).

    Among correlated predictors the posterior has a mode for each one that could carry an effect, and updates
    of one scale at a time rarely cross between them. Here a scale above ``threshold`` is taken from its
    predictor, which gets a prior draw from below the threshold. A Gibbs draw then gives it to any predictor
    that is below the threshold. It is a horseshoe's form of the swap move of variable selection (Brown,
    Vannucci and Fearn 1998).
    """
    p = len(local_scales)
    # Removing a variance K times the noise's leaves errors of K² roundings in the next move. Scales past
    # the ceiling therefore stay where they are, which is exact, as the ceiling does not depend on them.
    most_signal = (ROUNDING_TOLERANCE / jnp.finfo(columns.dtype).eps) ** 0.5
    ceiling = given.sigma / global_scale * jnp.sqrt(most_signal / (columns**2).sum(0).max())

    def set_scale(scales: Array, evidence: ColumnEvidence, index: Array, value: Array) -> tuple[tuple, tuple]:
        change = global_scale**2 * (value**2 - scales[index] ** 2)
        probe = evidence.probe(columns[:, index], [columns], given.target)
        return (scales.at[index].set(value), evidence.changed(probe, change)), (index, change)

    def move(state: tuple[Array, ColumnEvidence], uniforms: Array) -> tuple[tuple, list]:
        large = (state[0] > threshold) & (state[0] < ceiling)
        source = jnp.argmax(jnp.where(large, uniforms[:p], 0))
        moving = state[0][source]
        small = jnp.where(large[source], jnp.tan(uniforms[p] * jnp.arctan(threshold)), moving)
        (scales, evidence), removal = set_scale(*state, source, small)

        change = global_scale**2 * (moving**2 - scales**2)
        eligible = (scales <= threshold) & (change * evidence.precision > -1)
        gains = log_bayes_factor(evidence.precision, evidence.linear, change).reshape(-1, p).sum(0)
        log_weights = jnp.where(eligible, gains, -jnp.inf)
        # Choosing the source read only the large scales' uniforms, so only the source needs a fresh one.
        destination = draw_category(log_weights, uniforms[:p].at[source].set(uniforms[p + 1]))
        state, addition = set_scale(scales, evidence, jnp.where(large[source], destination, source), moving)
        return state, [jnp.stack(pair) for pair in zip(removal, addition, strict=True)]

    whitener = inverse_root(given.root)
    whitened = whitener @ columns
    evidence = ColumnEvidence(whitener, (whitened**2).sum(0), (whitener @ given.target.T).T @ whitened)
    uniforms = stream.uniform(RELOCATIONS, p + 2)
    (scales, _), (indices, changes) = lax.scan(move, (local_scales, evidence), uniforms)
    # The coefficients are drawn from a fresh factorisation, which is free of the updates' rounding.
    moved = columns[:, indices.ravel()]
    covariance = given.covariance + moved * changes.ravel() @ moved.T
    return scales, given._replace(covariance=covariance, root=cholesky(covariance))
