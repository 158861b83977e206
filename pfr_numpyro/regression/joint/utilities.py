"""The multinomial probit's latent utilities. A row's class is the one whose utility is largest.

Only their contrasts matter, so the state has those alone, and an update draws the common level for itself.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import log_ndtr, logit
from jaxtyping import Bool, Float

from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.likelihoods.probit import signed_normal

ELLIPSES = 16
# The trapezoid rule's nodes for the largest utility, in deviations from the largest mean.
NODES = np.arange(-7.5, 6.1, 0.5)


def class_probabilities(means: Float[Any, "*row k"], ndtr: Any) -> Float[Any, "*row k"]:
    """Those of utilities with unit variance: ∫ φ(t − μ_k) ∏_{l≠k} Φ(t − μ_l) dt, in NumPy or JAX.

    Probabilities are right to 1e-6, and those under 1e-12 come out too small.
    """
    xp = means.__array_namespace__()
    below = NODES[:, None].astype(means.dtype) + (means.max(axis=-1, keepdims=True) - means)[..., None, :]
    cumulative = ndtr(below)
    sums = (xp.exp(-(below**2) / 2) / cumulative * cumulative.prod(axis=-1, keepdims=True)).sum(axis=-2)
    return xp.maximum(sums / sums.sum(axis=-1, keepdims=True), xp.finfo(means.dtype).tiny)


class Redraw(NamedTuple):
    """What the Gibbs steps of each row's utilities need: its label, and its random numbers.

    A wrong label names any class with equal chance. The row is flagged as having one if ``threshold`` is
    below −log P(its label's utility is the largest).
    """

    label: Bool[Array, "*row k"]
    threshold: Float[Array, "*row"]
    level: Float[Array, "*row"]
    uniforms: Float[Array, "*row k"]
    normals: Float[Array, "*row k"]

    @classmethod
    def draw(cls, stream: Stream, labels: Bool[Array, "n k"], rates: Float[Array, " n"]) -> "Redraw":
        n, k = labels.shape
        threshold, level = logit(stream.uniform(n)) - logit(rates) + np.log(k), stream.normal(n) / k**0.5
        return cls(labels, threshold, level, stream.uniform(n, k), stream.normal(n, k))

    def lead(self, errors: Float[Array, "*row k"], means: Float[Array, "*row k"]) -> tuple[Array, Array]:
        """The flag, and the error of the label's utility, given the others. All is in units of the noise."""
        utilities = means + errors + self.level[..., None]
        margin = self._own(means) - utilities.max(-1, where=~self.label, initial=-jnp.inf)
        uniform = jnp.where(self.label.any(-1), self._own(self.uniforms), 0.5)
        error = signed_normal(uniform, margin, jnp.ones(()), jnp.ones(())) - margin
        return self.threshold < -log_ndtr(margin), error

    def margins(self, error: Float[Array, "*row"], means: Float[Array, "*row k"]) -> Float[Array, "*row k"]:
        """How far the label's utility is above each class's mean."""
        return (self._own(means) + error)[..., None] - means

    def follow(self, flag: Array, error: Array, means: Float[Array, "*row k"]) -> Float[Array, "*row k"]:
        """All utilities' errors, given the label's. Under a flag nothing limits them."""
        margins = self.margins(error, means)
        below = margins - signed_normal(self.uniforms, margins, jnp.ones(()), jnp.ones(()))
        return jnp.where(flag[..., None], self.normals, jnp.where(self.label, error[..., None], below))

    def _own(self, values: Float[Array, "*row k"]) -> Float[Array, "*row"]:
        return values.sum(-1, where=self.label)


def scan_collapsed(
    redraw: Redraw, utilities: Float[Array, "n k"], precision: Float[Array, "n n"]
) -> tuple[Float[Array, "n k"], Bool[Array, " n"]]:
    """Targets each row's centred utilities and flag in turn, where each class's have this ``precision``."""

    def update(utilities: Array, inputs: tuple[Array, Array, Redraw]) -> tuple[Array, Array]:
        row, column, own = inputs
        sd = lax.rsqrt(column[row])
        errors = sd * (column @ utilities)
        means = utilities[row] / sd - errors
        flag, error = own.lead(errors, means)
        errors = own.follow(flag, error, means)
        moved = jnp.where(own.label.any(), sd * (means + errors - errors.mean()), 0)
        return utilities.at[row].set(moved), flag & own.label.any()

    return lax.scan(update, utilities, (jnp.arange(len(utilities)), precision, redraw))


def move_along_ellipses(
    stream: Stream,
    utilities: Float[Array, "n k"],
    draws: Float[Array, "ellipse n k"],
    labels: Bool[Array, "n k"],
) -> Float[Array, "n k"]:
    """Elliptical slice steps towards prior ``draws``, each uniform on the arc that keeps the ``labels``."""
    limited = labels.any(-1, keepdims=True) & ~labels

    def leads(values: Array) -> Array:
        return values.sum(-1, where=labels, keepdims=True) - values

    def step(utilities: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
        draw, uniform = inputs
        slopes = leads(draw) / jnp.maximum(leads(utilities), jnp.finfo(draw.dtype).tiny)
        low = jnp.arctan(slopes.max(where=limited, initial=-jnp.inf)) - jnp.pi / 2
        high = jnp.arctan(slopes.min(where=limited, initial=jnp.inf)) + jnp.pi / 2
        angle = low + uniform * (high - low)
        return utilities * jnp.cos(angle) + draw * jnp.sin(angle), None

    return lax.scan(step, utilities, (draws, stream.uniform(len(draws))))[0]
