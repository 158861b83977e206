"""The sweep of partial factor regression: its steps in order, where it starts, and what it records."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.stream import Stream, with_stream
from pfr_numpyro.regression import coefficients, groups, rows, wrong_responses
from pfr_numpyro.regression import factors as x_updates
from pfr_numpyro.regression.collapsed import WeightedDesign
from pfr_numpyro.regression.factors import FactorData, FactorState, variances
from pfr_numpyro.regression.interweaving import interweave
from pfr_numpyro.regression.padding import padded_size
from pfr_numpyro.regression.specification import Specification
from pfr_numpyro.regression.start import start_factors, start_response
from pfr_numpyro.regression.state import Data, ResponseState, State, integrate_scores, known_mean
from pfr_numpyro.regression.terms.base import Sites
from pfr_numpyro.spectral import rank

MOST_FACTORS = 12
UPDATES_A_FILL = 2
SHORT_RUN, LONG_RUN = (200, 200), (500, 500)


class Step(NamedTuple):
    """One part of a sweep, and the sites that it is there to sample. It may move others too."""

    update: Callable[[Stream, State, Data, Clock], State]
    sites: Collection[str]


class RegressionSampler(Specification):
    """The ``Sampler`` for ``models.partial_factor`` under the default prior, and the base of the others."""

    # Whether the kernel may run some of the steps without the rest.
    separable: ClassVar[bool] = True

    @staticmethod
    def first_run(n_factors: int) -> tuple[int, int]:
        """An estimator's sweeps of warm-up, and its draws before they are first diagnosed."""
        return SHORT_RUN

    @staticmethod
    def choose_n_factors(X: Float[np.ndarray, "n p"]) -> int:
        """More predict no better, since the ridges do their work, and they mix far worse."""
        return min(rank.choose_n_factors(X), MOST_FACTORS)

    @staticmethod
    def capacity(n_factors: int, n: int, p: int) -> int:
        """Room for an automatic number of factors, which folds share, and so their program."""
        return min(
            -(-n_factors // MOST_FACTORS) * MOST_FACTORS, rank.most_automatic_factors(padded_size(n), p)
        )

    def start_factors(self, data: FactorData, count: int, rng: np.random.Generator) -> list[FactorState]:
        return start_factors(data, self.n_factors, count, rng)

    def start(self, data: Data, count: int, rng: np.random.Generator) -> list[State]:
        starts = self.start_factors(data.factors, count, rng)
        return [State(factors, start_response(self, data, rng)) for factors in starts]

    def starting_sites(self, state: State, rng: np.random.Generator, fixed: Collection[str]) -> Sites:
        """What the kernel's start needs besides ``to_sites``, whatever the values of the ``fixed`` sites."""
        sites: Sites = {}
        for term, term_state in self.each_term(state.response):
            sites |= term.starting_sites(term_state, state.factors, rng)
        return sites

    @property
    def steps(self) -> list[Step]:
        of_terms = [name for term in self.terms for name in (term.name, term.scale_site, *term.local_sites)]
        steps = [
            Step(self.update_loadings, ["loadings", "loading_scale", "loading_local_scale"]),
            Step(self.update_noise, ["x_mean", "psi"]),
            Step(self.move_factors, []),
            Step(
                self.update_response if self.collapses_groups else self.alternate_with_groups,
                ["sigma", "alpha", *of_terms],
            ),
            Step(self.update_rows, ["sigma", "scores", "X_missing"]),
        ]
        if self.likelihood.has_errors:
            steps.append(Step(self.update_error_rate, ["error_rate"]))
        return steps if self.n_factors else [steps[1], *steps[3:]]

    def sweep(self, key: PRNGKeyArray, state: State, data: Data, clock: Clock) -> State:
        steps = self.steps
        if data.factors.gaps is not None and self.exchanges.size:
            steps = [
                step._replace(update=partial(self.repeat_response, step.update))
                if "alpha" in step.sites
                else step
                for step in steps
            ]
        return with_stream(run_steps, key, steps, state, data, clock)

    def repeat_response(
        self, update: Callable, stream: Stream, state: State, data: Data, clock: Clock
    ) -> State:
        """Filling gaps, and the ridges' Gram matrices after it, cost more than y's half, so that runs on."""
        data = coefficients.with_filled_grams(self, state, data)

        def once(stream: Stream, response: ResponseState) -> ResponseState:
            return update(stream, State(state.factors, response), data, clock).response

        return State(state.factors, stream.repeat(UPDATES_A_FILL, once, state.response))

    def update_loadings(self, stream: Stream, state: State, data: Data, clock: Clock) -> State:
        """Targets the loadings and their scales, given X, the scores and θ, whose prior shares the scales."""
        theta = state.response.theta
        units = (theta.coefficients / (theta.scale * theta.local_scale))[:, None]
        moved = x_updates.update_normal_loadings(stream, state.factors, data.factors, units)
        return state._replace(factors=moved)

    def update_noise(self, stream: Stream, state: State, data: Data, clock: Clock) -> State:
        """Targets μ and ψ given X, the scores and the loadings."""
        moved = x_updates.update_means_and_noise(stream, state.factors, data.factors, self.location_scale)
        return state._replace(factors=moved)

    def loading_sd(self, factors: FactorState) -> Float[Array, "k p"]:
        return jnp.broadcast_to(factors.loading_scale[:, None], factors.loadings.shape)

    def move_factors(self, stream: Stream, state: State, data: Data, clock: Clock) -> State:
        """Shear, shift and stretch the scores. θ and the intercept move as one more variable's parameters."""
        factors, response = state
        theta_sd = response.theta.scale * self.factor_effects.prior_sd(response.theta, factors)
        prior_sd = jnp.column_stack([self.loading_sd(factors), theta_sd])
        theta = response.theta.coefficients[:, None]
        factors, theta = x_updates.shear(stream, factors, data.factors, theta, prior_sd)

        theta_star = self.effects(State(factors, response.with_effects(theta=theta[:, 0]))).theta_star
        factors, intercept = x_updates.shift(
            stream, factors, data.factors, theta_star[:, None], response.alpha[:1], self.location_scale
        )
        factors, theta = x_updates.stretch(stream, factors, data.factors, theta)
        alpha = response.alpha.at[0].set(intercept[0])
        return State(factors, response.with_effects(theta=theta[:, 0])._replace(alpha=alpha))

    def update_collapsed(
        self, stream: Stream, state: State, data: Data, design: WeightedDesign, clock: Clock
    ) -> ResponseState:
        """Targets the global scales and all coefficients, given the factor model and the local scales."""
        return coefficients.update_collapsed(self, stream, state, data, design, clock)[0]

    def update_response(self, stream: Stream, state: State, data: Data, clock: Clock) -> State:
        """Targets y's half given X's: the collapsed block, then the local scales given the coefficients."""
        design = coefficients.weighted_design(self, state, data)
        design = design.compressed() if design.tall else design
        response = self.update_collapsed(stream, state, data, design, clock)
        response = coefficients.undo_if_singular(response, state.response)
        local = [term.update_local_scales(stream, u, state.factors) for term, u in self.each_term(response)]
        theta = jnp.where(state.factors.in_use(data.factors), response.theta.coefficients, 0)
        state = state._replace(response=response.with_each("local_scale", local).with_effects(theta=theta))
        if self.likelihood.kind == "binary":
            return state._replace(response=interweave(self, stream, state, data))
        return state

    def alternate_with_groups(self, stream: Stream, state: State, data: Data, clock: Clock) -> State:
        """``update_response`` with the group effects as an offset, and then those given the rest."""
        *terms, effects = state.response.terms
        given = data.response._replace(
            groups=None, offset=data.response.offset + effects.coefficients[data.response.groups]
        )
        rest = replace(self, terms=self.terms[:-1], collapses_groups=True)
        state = state._replace(response=state.response._replace(terms=tuple(terms)))
        factors, response = rest.update_response(stream, state, data._replace(response=given), clock)
        state = State(factors, response._replace(terms=(*response.terms, effects)))
        return groups.update_group_effects(self, stream, state, data)

    def update_rows(self, stream: Stream, state: State, data: Data, clock: Clock) -> State:
        """Targets σ and what belongs to each row, given the loadings and the coefficients."""
        state = rows.update_scores(self, stream, state, data)
        if data.factors.gaps is not None:
            state = rows.update_gaps(self, stream, state, data)
        return rows.update_precisions(self, stream, state, data) if self.likelihood.has_precisions else state

    def update_error_rate(self, stream: Stream, state: State, data: Data, clock: Clock) -> State:
        assert state.response.errors is not None
        errors = wrong_responses.update_rate(stream, state.response.errors, data.response, clock)
        return state._replace(response=state.response._replace(errors=errors))

    def record(self, state: State, data: Data) -> dict[str, Array]:
        """The regression of y on X alone, in the likelihood's unit, and each row's log likelihood."""
        factors, response = state
        marginal = integrate_scores(factors.loadings, factors.psi, factors.x_mean, self.effects(state))
        fitted = known_mean(state, data, marginal.beta) + marginal.intercept_shift
        variance = response.sigma**2 * variances(response.row_weights(data.response))
        variance += marginal.factor_variance * variances(data.factors.weights)
        group_sd = response.group_effects(data.response).scale
        draw = {
            "beta": marginal.beta,
            "alpha": response.alpha.at[0].add(marginal.intercept_shift),
            "fitted": jnp.where(data.factors.weights > 0, fitted, 0),
            "sigma": response.sigma,
            "residual_sd": jnp.sqrt(response.sigma**2 + marginal.factor_variance + group_sd**2),
        }
        if self.n_groups:
            draw["group_sd"] = group_sd
        if kernels := [response.terms[index] for index in self.kernel_places]:
            draw["kernel_coefficients"] = jnp.stack([each.coefficients for each in kernels])
            draw["kernel_scale"] = jnp.stack([each.scale for each in kernels])
        unit = self.likelihood.unit(draw["residual_sd"])
        draw, y = {name: value / unit for name, value in draw.items()}, data.response.y
        if response.shares is not None:
            draw["share"] = response.shares
        if (errors := response.errors) is None:
            return draw | {"log_likelihood": self.likelihood.log_density(y, fitted, variance)}
        parts = wrong_responses.log_densities(self.likelihood, data.response, errors, fitted, variance)
        wrong = errors.flags & self.likelihood.is_mistaken(y, response.working_y(data.response))
        return draw | {"log_likelihood": jnp.logaddexp(*parts), "wrong": wrong, "error_rate": errors.rate}

    def snapshot(self, state: State, data: Data) -> dict[str, Array]:
        return {"loadings": state.factors.loadings, "psi": state.factors.psi, "x_mean": state.factors.x_mean}


def run_steps(stream: Stream, steps: Sequence[Step], state: State, data: Data, clock: Clock) -> State:
    for step in steps:
        state = step.update(stream, state, data, clock)
    return state
