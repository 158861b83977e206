"""Correlated factors: each factor's scores are a sparse regression on those of the factors before it.

f_h = Σ_(l<h) b_lh f_l + z_h, with independent standard normal z. Each link b_lh is zero, or with probability
``rate`` it is N(0, ``LINK_SCALE``²). A factor without links can be rotated as if all were independent.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jaxtyping import Bool, Float, Int

from pfr_numpyro.core.loadings import draw_normal, scan_factors
from pfr_numpyro.core.random import try_gamma
from pfr_numpyro.core.stream import Stream

# The size of a correlation that matters. A learned one would follow the spare factors, whose links are free.
LINK_SCALE = 0.4


class Links(NamedTuple):
    """``slopes`` holds b, above its diagonal. With k factors, ``rate`` is Beta(1, k)."""

    slopes: Float[Array, "k k"]
    rate: Float[Array, ""]

    @property
    def linked(self) -> Bool[Array, " k"]:
        return self.slopes.any(axis=0) | self.slopes.any(axis=1)

    @property
    def whitener(self) -> Float[Array, "k k"]:
        """The matrix that takes (k, n) scores f to z."""
        return jnp.eye(len(self.slopes)) - self.slopes.T

    def stretched(self, log_ratio: Float[Array, " k"]) -> "Links":
        """For scores whose variances are exp(``log_ratio``) times as large."""
        stretch = jnp.exp(log_ratio / 2)
        return self._replace(slopes=self.slopes * stretch / stretch[:, None])

    def stretch_log_odds(self, log_ratio: Float[Array, " k"]) -> Float[Array, " k"]:
        """The change in the log prior, with the Jacobian, if each factor alone were stretched."""
        squares, included = (self.slopes / LINK_SCALE) ** 2, self.slopes != 0
        growth = squares.sum(0) * jnp.expm1(log_ratio) + squares.sum(1) * jnp.expm1(-log_ratio)
        return ((included.sum(0) - included.sum(1)) * log_ratio - growth) / 2


def score_root(slopes: Float[Array, "k k"]) -> Float[Array, "k k"]:
    """The Cholesky factor of the scores' covariance, which takes z to f."""
    identity = jnp.eye(len(slopes), dtype=slopes.dtype)
    return solve_triangular(identity - slopes.T, identity, lower=True)


def draw_links(stream: Stream, links: Links, gram: Float[Array, "k k"], truncation: Int[Array, ""]) -> Links:
    """Each factor's links to the later ones, given the scores' Gram matrix. Then their rate."""
    k = len(gram)
    noise, uniforms, children = stream.normal(k, k), stream.uniform(k, k), jnp.arange(k)
    thresholds = jnp.log((1 / uniforms - 1) * (1 / links.rate - 1) * LINK_SCALE)

    def redraw(parent: Array, current: Array, precision: Array, linear: Array, _: None) -> tuple[Array, None]:
        precision = precision + LINK_SCALE**-2
        included = (linear**2 / precision - jnp.log(precision)) / 2 > thresholds[parent]
        included &= (parent < children) & (children < truncation)
        return jnp.where(included, draw_normal(precision, linear, noise[parent]), 0), None

    slopes, _ = scan_factors(redraw, links.slopes, gram, gram, jnp.ones(k), None, truncation)
    count = (slopes != 0).sum()
    shapes = jnp.stack([1 + count, truncation * (truncation + 1) // 2 - count]).astype(gram.dtype)
    gammas, success = try_gamma(shapes, stream.normal(2), stream.uniform(2))
    return Links(slopes, jnp.where(success.all(), gammas[0] / gammas.sum(), links.rate))
