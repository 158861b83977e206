"""The data and state of a regression, in two halves: X's factor model, and y's regression on it.

Whatever the prior, y_i = offset_i + c_iᵀα + f_iᵀθ* + x_iᵀγ + h_i + u_g(i) + σ ε_i / √v_i. The covariates c
start with a one, h_i is any kernel terms' sum, and u_g(i) is any effect of the row's group. Row i has the
weight v_i, which is zero if it has no response, and must be zero if X's half leaves it out.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve
from jaxtyping import Bool, Float, Int

from pfr_numpyro.core.low_rank import cholesky, score_posterior
from pfr_numpyro.regression.error_prior import ErrorPrior
from pfr_numpyro.regression.factors import FactorData, FactorState
from pfr_numpyro.regression.terms.base import TermState
from pfr_numpyro.spectral.spectrum import SpectrumScales


class ResponseData(NamedTuple):
    """By their place among the terms, ``grams`` has the terms' caches, and ``features`` the kernels' columns.

    ``groups`` numbers each row's group, if the groups have a random effect. ``complete_grams`` has the
    ridges' Gram matrices over the columns that are not among X's ``gap_columns``.
    """

    y: Float[Array, " n"]
    weights: Float[Array, " n"]
    covariates: Float[Array, "n c"]
    groups: Int[Array, " n"] | None
    offset: Float[Array, " n"]
    error_prior: ErrorPrior
    grams: dict[int, Float[Array, "... n n"]]
    features: dict[int, Float[Array, "n basis"]] = {}  # noqa: RUF012
    spectrum: SpectrumScales | None = None
    complete_grams: dict[int, Float[Array, "n n"]] = {}  # noqa: RUF012


class Errors(NamedTuple):
    """Which responses are wrong, and the probability that any one is. Only warm-up has ``frozen`` flags."""

    flags: Bool[Array, " n"]
    rate: Float[Array, ""]
    frozen: Bool[Array, ""]


class ResponseState(NamedTuple):
    """``terms`` start with the direct effects and the factor effects, and end with any group effects.

    ``log_steps`` are the sizes of the scales' Metropolis steps. The next three fields are the likelihood's.
    If the state has ``shares``, each sweep leaves there the terms' shares of the explained variance.
    """

    terms: tuple[TermState, ...]
    alpha: Float[Array, " c"]
    sigma: Float[Array, ""]
    log_steps: Float[Array, " move"]
    latent_y: Float[Array, " n"] | None = None
    precisions: Float[Array, " n"] | None = None
    errors: Errors | None = None
    shares: Float[Array, " term"] | None = None

    @property
    def direct(self) -> TermState:
        return self.terms[0]

    @property
    def theta(self) -> TermState:
        return self.terms[1]

    @property
    def scales(self) -> Float[Array, " scale"]:
        """σ and the terms' global scales."""
        return jnp.stack([self.sigma, *(term.scale for term in self.terms)])

    def with_effects(self, *, direct: Any = None, theta: Any = None) -> "ResponseState":
        """The same state with other coefficients in the first two terms."""
        first = (
            term if values is None else term._replace(coefficients=values)
            for term, values in zip(self.terms, (direct, theta), strict=False)
        )
        return self._replace(terms=(*first, *self.terms[2:]))

    def with_each(self, field: str, values: Sequence[Any]) -> "ResponseState":
        """The same state with one field of every term replaced."""
        pairs = zip(self.terms, values, strict=True)
        return self._replace(terms=tuple(term._replace(**{field: value}) for term, value in pairs))

    def group_effects(self, data: ResponseData) -> TermState:
        return TermState(jnp.zeros(0), jnp.zeros(()), jnp.ones(0)) if data.groups is None else self.terms[-1]

    def working_y(self, data: ResponseData) -> Float[Array, " n"]:
        """The response whose noise is normal."""
        return data.y if self.latent_y is None else self.latent_y

    def row_weights(self, data: ResponseData) -> Float[Array, " n"]:
        """Each row's noise precision, times σ²."""
        return data.weights if self.precisions is None else data.weights * self.precisions


class Data(NamedTuple):
    factors: FactorData
    response: ResponseData


class State(NamedTuple):
    factors: FactorState
    response: ResponseState


class Effects(NamedTuple):
    """All terms together: θ*, the coefficients of the scores, and γ, those of X."""

    theta_star: Float[Array, " k"]
    gamma: Float[Array, " p"]


class Marginal(NamedTuple):
    """The regression of y on X alone. The scores add ``factor_variance`` to σ², at unit weights."""

    beta: Float[Array, " p"]
    intercept_shift: Float[Array, ""]
    factor_variance: Float[Array, ""]


def integrate_scores(
    loadings: Float[Array, "k p"], psi: Float[Array, " p"], x_mean: Float[Array, " p"], effects: Effects
) -> Marginal:
    """β = γ + Ψ⁻²BᵀP⁻¹θ* and var(y | x) − σ² = θ*ᵀP⁻¹θ*, where P is the scores' precision given x."""
    posterior = score_posterior(jnp.asarray(loadings), psi**-2)
    solved = cho_solve((cholesky(posterior.precision), True), effects.theta_star)
    through_factors = solved @ posterior.projection
    return Marginal(effects.gamma + through_factors, -through_factors @ x_mean, solved @ effects.theta_star)


def known_mean(state: State, data: Data, slopes: Float[Array, " p"]) -> Float[Array, " n"]:
    """offset + Cα + X ``slopes``, any kernel terms, and the effect of each row's group."""
    response, given = state.response, data.response
    linear = given.covariates @ response.alpha + state.factors.predictors(data.factors) @ slopes
    linear += sum(columns @ response.terms[index].coefficients for index, columns in given.features.items())
    if given.groups is not None:
        linear += response.group_effects(given).coefficients[given.groups]
    return given.offset + linear


def factor_target(state: State, data: Data, gamma: Float[Array, " p"]) -> Float[Array, " n"]:
    """The part of y that is left for Fθ* and the noise."""
    return state.response.working_y(data.response) - known_mean(state, data, gamma)
