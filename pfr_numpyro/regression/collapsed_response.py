"""A normal regression's response with its coefficients integrated out, for steps that change the response.

Given the coefficients, an offset or a latent response is pinned to within σ, which is small when p > n.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jaxtyping import Bool, Float, PRNGKeyArray


class Term(NamedTuple):
    """Columns of the regression, and the standard deviations of their coefficients' normal priors."""

    design: Float[Array, "n m"]
    spread: Float[Array, "#m"]

    @property
    def scaled(self) -> Float[Array, "n m"]:
        return self.design * self.spread


class CollapsedResponse:
    """response − offset ~ N(0, σ² I + Σ design diag(spread²) designᵀ), on the rows that are ``observed``.

    The ``wide`` terms have so wide a prior that they would swamp the rows' covariance, and are solved for
    in their own space. So are all terms if the rows outnumber them. A probit gives its ``latent`` response.
    """

    def __init__(
        self,
        wide: dict[str, Term],
        others: dict[str, Term],
        sigma: Float[Array, ""],
        observed: Bool[Array, " n"],
        latent: Float[Array, " n"] | None = None,
    ) -> None:
        self.terms, self.sigma, self.observed, self.latent = wide | others, sigma, observed, latent
        self.design = observed[:, None] * jnp.concatenate(
            [term.scaled for term in self.terms.values()], axis=1
        )
        n, m = self.design.shape
        split = m if n > m else sum(term.design.shape[1] for term in wide.values())
        self.by_rows, self.whitener = self.design[:, split:], None
        if split < m:
            self.whitener = _inverse_root(sigma**2 * jnp.eye(n) + self.by_rows @ self.by_rows.T)
        self.by_columns = self._whiten(self.design[:, :split])
        root = _inverse_root(jnp.eye(split) + self.by_columns.T @ self.by_columns)
        self.projector = root.T @ (root @ self.by_columns.T)

    @property
    def log_precision(self) -> Float[Array, ""]:
        """How tightly a typical row is held, if the wide terms' coefficients were known."""
        rows = self.sigma**-2 if self.whitener is None else (self.whitener**2).sum(0)
        return jnp.log((rows * self.observed).mean())

    def log_density(self, response: Float[Array, " n"], offset: Float[Array, "#n"]) -> Float[Array, ""]:
        """Up to a constant."""
        coefficients, residuals = self._solve(self._target(response, offset))
        return -(coefficients @ coefficients + residuals @ residuals) / 2

    def draw_coefficients(
        self, key: PRNGKeyArray, response: Float[Array, " n"], offset: Float[Array, "#n"]
    ) -> dict[str, Array]:
        """Each term's coefficients: a prior draw, corrected by what it leaves of the response."""
        n, m = self.design.shape
        unit, noise = jnp.split(jax.random.normal(key, (m + n,)), [m])
        correction, residuals = self._solve(
            self._target(response, offset) - self.design @ unit - self.sigma * noise
        )
        if self.whitener is not None:
            correction = jnp.append(correction, residuals @ self.whitener @ self.by_rows)
        parts = jnp.split(
            unit + correction, np.cumsum([term.design.shape[1] for term in self.terms.values()])[:-1]
        )
        return {
            name: term.spread * part for (name, term), part in zip(self.terms.items(), parts, strict=True)
        }

    def _target(self, response: Array, offset: Array) -> Array:
        return jnp.where(self.observed, (response if self.latent is None else self.latent) - offset, 0)

    def _whiten(self, rows: Array) -> Array:
        return rows / self.sigma if self.whitener is None else self.whitener @ rows

    def _solve(self, target: Array) -> tuple[Array, Array]:
        whitened = self._whiten(target)
        coefficients = self.projector @ whitened
        return coefficients, whitened - self.by_columns @ coefficients


def _inverse_root(matrix: Float[Array, "m m"]) -> Float[Array, "m m"]:
    """Explicit, so that each of NUTS's many gradients costs only products."""
    return solve_triangular(jnp.linalg.cholesky(matrix), jnp.eye(len(matrix)), lower=True)
