"""One regression as a likelihood and a list of terms, with the maps between its state and its sites.

The methods here are those of the default dense prior. Subclasses give the published and the sparse ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from pfr_numpyro.core.scales import ScalePrior
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.factors import FactorData, FactorState, variances
from pfr_numpyro.regression.likelihoods import Likelihood, ResponseKind, likelihoods_for
from pfr_numpyro.regression.prior import RegressionPrior
from pfr_numpyro.regression.state import Data, Effects, Errors, ResponseState, State
from pfr_numpyro.regression.terms import ADDED_TERMS
from pfr_numpyro.regression.terms.base import Sites, Term, TermState
from pfr_numpyro.regression.terms.derivative import Derivative
from pfr_numpyro.regression.terms.factor_effects import FactorEffects
from pfr_numpyro.regression.terms.group_effects import GroupEffects
from pfr_numpyro.regression.terms.horseshoe import Horseshoe
from pfr_numpyro.regression.terms.kernels import KERNEL_TERMS
from pfr_numpyro.regression.wrong_responses import draw_latent
from pfr_numpyro.spectral.kernels import Kernels
from pfr_numpyro.spectral.spectrum import Spectrum

if TYPE_CHECKING:
    from pfr_numpyro.kernel.blocks import Block

UNTUNED_LOG_STEP = -0.7


@dataclass(frozen=True)
class Specification:
    """``terms`` start with the direct effects and the factor effects, and end with any group effects."""

    prior: RegressionPrior
    likelihood: Likelihood
    terms: tuple[Term, ...]
    # Whether group effects are integrated out with the other coefficients, or drawn given those.
    collapses_groups: bool = True

    # Whether the prior admits any but the plain likelihoods.
    can_be_robust: ClassVar[bool] = True
    # Whether it admits the derivative term and the kernel terms.
    takes_added_terms: ClassVar[bool] = True
    # Sweeps between collapsed scans for wrong responses. The horseshoe's relocation shares their inverse.
    error_scan_interval: ClassVar[int] = 1

    @classmethod
    def build(
        cls,
        prior: RegressionPrior,
        kind: ResponseKind,
        p: int,
        k: int,
        *,
        robust: bool = False,
        n_groups: int = 0,
        collapses_groups: bool = True,
        spectrum: Spectrum | None = None,
        kernels: Kernels | None = None,
        basis: int | None = None,
        **options: Any,
    ) -> Self:
        """For p predictors, and a state with room for k factors, and for ``basis`` columns of each kernel."""
        likelihood = likelihoods_for(kind)[-1 if robust and cls.can_be_robust else 0]
        max_effect = likelihood.max_effect(prior)
        terms = list(cls.make_terms(p, k, max_effect, **options))
        if not cls.takes_added_terms and (spectrum or kernels):
            raise ValueError("Only the default dense prior takes a spectrum or kernels.")
        if spectrum is not None:
            terms.append(Derivative(p, max_effect, spectrum.stretches))
        if kernels is not None:
            terms += [
                term(basis or len(kernels.rows), max_effect) for term in KERNEL_TERMS[: len(kernels.names)]
            ]
        groups = [GroupEffects(n_groups, max_effect)] if n_groups else []
        return cls(prior, likelihood, (*terms, *groups), collapses_groups)

    @staticmethod
    def make_terms(p: int, k: int, max_effect: float, **options: Any) -> tuple[Term, ...]:
        """Without factors the model is a plain horseshoe regression."""
        added = [term(p, max_effect) for term in ADDED_TERMS if k]
        return Horseshoe(p, max_effect), FactorEffects(k, max_effect), *added

    @property
    def factor_effects(self) -> Term:
        return self.terms[1]

    @property
    def n_factors(self) -> int:
        """Those that the state has room for. ``FactorData`` says how many are in use."""
        return self.factor_effects.size

    @property
    def n_groups(self) -> int:
        return self.terms[-1].size if self.terms[-1].source == "groups" else 0

    @property
    def kernel_places(self) -> list[int]:
        """Those of the kernel terms among all."""
        return [index for index, term in enumerate(self.terms) if term.source == "features"]

    @property
    def explaining_terms(self) -> list[str]:
        """The names of the terms that have a share of the explained variance."""
        return [
            "factors" if term.source == "scores" else term.name
            for term in self.terms
            if term.source != "groups"
        ]

    @property
    def location_scale(self) -> float:
        return self.likelihood.location_scale(self.prior)

    @property
    def noise_prior(self) -> ScalePrior:
        return self.likelihood.noise_prior(self.prior)

    @property
    def scale_moves(self) -> Float[np.ndarray, "move size"]:
        """Directions in the logarithms of σ, the terms' scales and the latent response's stretch."""
        learned = [True, *(term.scale_prior is not None for term in self.terms)]
        learned = learned if self.collapses_groups else learned[:-1]
        alone = np.eye(len(learned), len(learned) + 1)[learned]
        return np.vstack([alone, self.likelihood.joint_moves(len(learned)) * [*learned, True]])

    @property
    def exchanges(self) -> Float[np.ndarray, "pair scale"]:
        """The scales that can stand in for each other: σ and each dense term, and those terms in turn."""
        dense = [
            1 + index for index, term in enumerate(self.terms) if term.fixed_gram and term.source != "groups"
        ]
        alone = np.eye(1 + len(self.terms))
        pairs = [*((0, place) for place in dense), *pairwise(dense)]
        return np.reshape([alone[first] - alone[second] for first, second in pairs], (len(pairs), len(alone)))

    @property
    def untuned_steps(self) -> Float[np.ndarray, " move"]:
        return np.full(len(self.scale_moves), UNTUNED_LOG_STEP)

    def each_term(self, response: ResponseState) -> list[tuple[Term, TermState]]:
        return list(zip(self.terms, response.terms, strict=True))

    def direct_columns(self, factors: FactorState, data: FactorData) -> Float[Array, "n p"]:
        """What the terms on the predictors are regressions on."""
        return factors.predictors(data)

    def add_terms(self, states: Sequence[TermState]) -> tuple[Array, Array]:
        """The total coefficients of the scores and of ``direct_columns``."""
        pairs = zip(self.terms, states, strict=True)
        direct, theta, *added = (
            term.effect(each) for term, each in pairs if term.source in ("predictors", "scores")
        )
        return theta, sum(added, direct)

    def reparameterize(self, theta: Array, direct: Array, factors: FactorState) -> Effects:
        """θ* and γ from those totals."""
        return Effects(theta, direct)

    def effects(self, state: State) -> Effects:
        return self.reparameterize(*self.add_terms(state.response.terms), state.factors)

    def sample_loadings(self, block: "Block", factors: FactorState) -> FactorState:
        """The NumPyro statement of the loadings, given ψ."""
        scale = block.scale("loading_scale", ScalePrior(), "factor")
        block.follow_draws(factor=len(scale))
        loadings = block.shrunk("loadings", scale, "feature", "factor")
        return factors._replace(loadings=loadings.T, loading_scale=scale)

    def named(self, state: State) -> Sites:
        """The state's own arrays by site name, before ``to_sites`` lays them out."""
        factors, response = state
        arrays = factors._asdict() | {"sigma": response.sigma, "alpha": response.alpha}
        arrays["X_missing"], _ = arrays.pop("filled_X"), arrays.pop("loading_prior")
        if response.errors is not None:
            arrays["error_rate"] = response.errors.rate
        for term, term_state in self.each_term(response):
            arrays |= term.to_sites(term_state)
        return {name: array for name, array in arrays.items() if array is not None}

    def to_sites(self, state: State, gaps: tuple[Any, ...]) -> Sites:
        """In NumPy or JAX. ``gaps`` indexes those of X. Some names may not be sites of this model."""
        return {name: x[gaps] if name == "X_missing" else x.T for name, x in self.named(state).items()}

    def draw_sites(self, stream: Stream, state: State) -> Sites:
        """The sites that the state integrates out, drawn from their conditionals."""
        sites: Sites = {}
        for term, term_state in self.each_term(state.response):
            sites |= term.draw_sites(stream, term_state, state.factors)
        return sites

    def read_factors(self, sites: Sites, factors: FactorState) -> FactorState:
        """The scores, the loadings and their prior's parameters, from the sites."""
        scores, loadings = sites["scores"].T, sites["loadings"].T
        return factors._replace(scores=scores, loadings=loadings, loading_scale=sites["loading_scale"])

    def from_sites(self, stream: Stream, sites: Sites, data: Data, mean: Array) -> State:
        """The state, with the likelihood's latent variables drawn given y's ``mean`` at these sites."""
        (n, p), likelihood = data.factors.X.shape, self.likelihood
        filled = None if data.factors.gaps is None else sites["X"]
        no_factors = jnp.zeros((0, n)), jnp.zeros((0, p)), jnp.ones(0)
        factors = FactorState(*no_factors, sites["x_mean"], sites["psi"], filled)
        if self.n_factors:
            factors = self.read_factors(sites, factors)

        terms = tuple(
            term.with_spectrum(term.from_sites(sites), data.response.spectrum) for term in self.terms
        )
        response = ResponseState(terms, sites["alpha"], sites["sigma"], jnp.asarray(self.untuned_steps))
        y, sd = data.response.y, sites["sigma"] * jnp.sqrt(variances(data.response.weights))
        if likelihood.has_errors:
            response = response._replace(
                errors=Errors(jnp.zeros(n, bool), sites["error_rate"], jnp.array(False))
            )
        if likelihood.has_latent_y:
            response = draw_latent(likelihood, stream, response, data.response, mean, sd)
        if likelihood.has_precisions:
            response = response._replace(precisions=likelihood.draw_precisions(stream, (y - mean) / sd))
        return State(factors, response)
