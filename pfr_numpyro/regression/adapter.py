"""Joins the regressions' NumPyro statement to their sweep, for ``GibbsWithinHMC``."""

from collections.abc import Collection
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve
from jaxtyping import Float, PRNGKeyArray

from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.stream import Stream, with_stream
from pfr_numpyro.kernel.arguments import gap_positions, is_gap, is_traced
from pfr_numpyro.kernel.blocks import Block
from pfr_numpyro.kernel.tracing import Values
from pfr_numpyro.regression import coefficients
from pfr_numpyro.regression.collapsed import WeightedDesign, inverse_root
from pfr_numpyro.regression.error_prior import ErrorPrior
from pfr_numpyro.regression.factors import FactorData
from pfr_numpyro.regression.start import prepare_data
from pfr_numpyro.regression.state import Data, ResponseData, State
from pfr_numpyro.regression.sweep import RegressionSampler, run_steps
from pfr_numpyro.regression.terms.base import Sites
from pfr_numpyro.spectral.rank import refuse_improper
from pfr_numpyro.spectral.spectrum import SpectrumScales


class RegressionAdapter:
    """Runs the estimator's sweep or, if sites are held, those of its steps that leave them alone.

    A term's global scale can be ``frozen`` within the sweep, so it does not count as ``held``.
    """

    optional: ClassVar[frozenset[str]] = frozenset({"y"})

    def __init__(self, block: Block, held: Collection[str], unused: Collection[str]) -> None:
        self.spec: RegressionSampler = block.settings["sampler"]
        spec, X, floor = self.spec, block.inputs["X"], block.inputs["noise_floor"]
        if spec.n_factors and not (is_traced(X) or is_traced(floor) or floor):
            refuse_improper(X, spec.n_factors, range(X.shape[1]))
        self.unused_response = "y" in unused
        self.frozen = set(held) & {term.scale_site for term in spec.terms if spec.separable}
        self.held = set(held) - {"X", "y"} - self.frozen
        free = frozenset(block.sites) - {"X", "y"} - self.frozen
        self.steps, self.swept, self.moved = spec.steps, free, free
        if self.held:
            moves = zip(spec.steps, self._trace_moves(block), strict=True) if spec.separable else ()
            allowed = [(step, moved) for step, moved in moves if self.held.isdisjoint(moved)]
            self.steps = [step for step, _ in allowed]
            self.swept = free & {site for step in self.steps for site in step.sites}
            self.moved = free & {site for _, moved in allowed for site in moved}

    def start(self, inputs: Sites, rng: np.random.Generator, fixed: Collection[str]) -> Sites:
        spec, X, floor = self.spec, inputs["X"], float(inputs["noise_floor"])
        covariates, weights = inputs["design"][:, 1:], inputs.get("weights")
        data = prepare_data(
            X, np.zeros(len(X)), covariates, spec.n_factors, floor, weights, spectrum=_spectrum(inputs)
        )
        (state,) = spec.start(data, 1, rng)
        return spec.to_sites(state, np.nonzero(np.isnan(X))) | spec.starting_sites(state, rng, fixed)

    def untuned(self) -> Array:
        """The sizes of the global scales' Metropolis steps. One of size zero holds a scale where it is."""
        frozen = [False, *(term.scale_site in self.frozen for term in self.spec.terms), False]
        return jnp.asarray(np.where(self.spec.scale_moves @ frozen > 0, -np.inf, self.spec.untuned_steps))

    def sweep(self, key: PRNGKeyArray, block: Block, tuning: Array, clock: Clock) -> tuple[Values, Array]:
        data = self._read_data(block)

        def update(stream: Stream) -> tuple[Values, Array]:
            state = self._read_state(stream, block, data)
            state = state._replace(response=state.response._replace(log_steps=tuning))
            state = run_steps(stream, self.steps, state, data, clock)
            sites = self.spec.to_sites(state, _gaps(block)) | self.spec.draw_sites(stream, state)
            return {role: sites[role] for role in self.moved}, state.response.log_steps

        return with_stream(update, key) if self.steps else ({}, tuning)

    def collapsible(self, moving: Collection[str]) -> bool:
        allowed = {"mean", "offset"} if self.spec.likelihood.has_latent_y else {"mean", "offset", "y"}
        return not (self.held or self.unused_response) and allowed.issuperset(moving)

    def collapse(self, key: PRNGKeyArray, block: Block) -> "CollapsedResponse":
        data = self._read_data(block)
        return CollapsedResponse(self.spec, with_stream(self._read_state, key, block, data), data)

    def _read_data(self, block: Block) -> Data:
        spec, inputs, X, y = self.spec, block.inputs, block.values["X"], block.values["y"]
        n, gaps = len(X), is_gap(inputs["X"]) if block.facts["X_gaps"] else None
        observed = ~is_gap(inputs["y"]) if block.facts.get("y_gaps") else np.full(n, not self.unused_response)
        floor, offset = jnp.asarray(inputs["noise_floor"], float), jnp.broadcast_to(inputs["offset"], n)
        weights = inputs.get("weights", np.ones(n))
        groups = inputs["groups"].astype(int) if spec.n_groups else None
        known = X if gaps is None else jnp.where(gaps, 0, X)
        factors = known, weights, gaps, floor, spec.n_factors, None, None
        y = jnp.where(observed, spec.likelihood.encode(y), 0)
        response = y, weights * observed, inputs["design"], groups, offset
        errors = ErrorPrior._make([inputs["expected_error_rate"], inputs["suspicion"]])
        features = dict(zip(spec.kernel_places, inputs.get("kernel_features", ()), strict=True))
        data = Data(
            FactorData._make(factors),
            ResponseData._make([*response, errors, {}, features, _spectrum(inputs), {}]),
        )
        if not is_traced(X):
            scales = [term.fixed_local_scale(block.statistics, data.response.spectrum) for term in spec.terms]
            data = coefficients.with_fixed_grams(spec, data, scales)
        return jax.tree.map(jnp.asarray, data)

    def _read_state(self, stream: Stream, block: Block, data: Data) -> State:
        sites = {role: jnp.asarray(value) for role, value in (block.values | block.statistics).items()}
        if data.factors.gaps is not None:
            sites["X"] = data.factors.X.at[_gaps(block)].set(sites["X_missing"])
        return self.spec.from_sites(stream, sites, data, block.inputs["mean"])

    def _trace_moves(self, block: Block) -> list[set[str]]:
        """The sites that each step moves, seen by tracing it, so that no list of them can go stale."""
        moves: list[set[str]] = []

        def trace(*arrays: Any) -> None:
            traced, clock = block.with_arrays(*arrays), Clock(jnp.array(0), jnp.array(0))
            data = self._read_data(traced)
            state = self._read_state(Stream(), traced, data)
            before = self.spec.named(state)
            for step in self.spec.steps:
                after = self.spec.named(step.update(Stream(), state, data, clock))
                moves.append({role for role in before if before[role] is not after[role]})

        arrays = block.values, block.inputs, block.statistics
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x)), arrays)
        jax.eval_shape(trace, *shapes)
        return moves


def _spectrum(inputs: Sites) -> SpectrumScales | None:
    if "spectrum_units" not in inputs:
        return None
    return SpectrumScales._make([inputs["spectrum_units"], inputs["spectrum_power"]])


def _gaps(block: Block) -> tuple[Any, ...]:
    return gap_positions(block.inputs["X"], block.facts["X_gaps"])


class CollapsedResponse:
    """The density of y less its offset, with every coefficient integrated out, for NUTS to move either.

    Given the coefficients they are pinned to within σ, which is small when p > n. Inverses are explicit, so
    that each of NUTS's many gradients costs only products. A tall design is projected onto its own span.
    """

    def __init__(self, spec: RegressionSampler, state: State, data: Data) -> None:
        self.spec, self.state, self.weights = spec, state, state.response.row_weights(data.response)
        design = coefficients.weighted_design(spec, state, data)
        self.basis = jnp.linalg.qr(jnp.hstack(design.regressors))[0] if design.tall else None
        *columns, n_observed, features = design
        self.design = WeightedDesign._make([*map(self._project, columns), n_observed, features])
        system = coefficients.build_system(spec, state, data, self.design)
        self.factorization = system.factorize(state.response.scales)
        self.whitener = inverse_root(self.factorization.root)
        self.covariates = self.whitener @ self.design.covariates
        self.to_alpha = cho_solve((self.factorization.covariate_root, True), self.covariates.T)

    @property
    def log_precision(self) -> Float[Array, ""]:
        """That of a typical row, if α were known."""
        rows = (self.whitener**2).sum(0) if self.basis is None else self.state.response.sigma**-2
        return jnp.log((rows * self.weights).mean())

    def log_density(self, block: Block) -> Float[Array, ""]:
        """Up to a constant."""
        target = self._target(block)
        whitened = self.whitener @ self._project(target)
        alpha = self.to_alpha @ whitened
        errors = [whitened - self.covariates @ alpha, alpha / self.spec.location_scale]
        if self.basis is not None:
            errors.append((target - self.basis @ self._project(target)) / self.state.response.sigma)
        return -(jnp.concatenate(errors) ** 2).sum() / 2

    def draw_coefficients(self, stream: Stream, block: Block) -> Values:
        """The sites that were integrated out, from their joint normal conditional."""
        spec, design, target = self.spec, self.design, self._project(self._target(block))
        _, root, alpha_root, _ = self.factorization
        linear = alpha_root.T @ (self.to_alpha @ (self.whitener @ target))
        sites = {"alpha": self.factorization._replace(covariate_whitened=linear).draw_alpha(stream)}
        target -= design.covariates @ sites["alpha"]
        response = coefficients.draw_coefficients(spec, stream, self.state, design, target, root)
        for term, each in spec.each_term(response):
            if term.size:
                own = term.to_sites(each) | term.draw_sites(stream, each, self.state.factors)
                sites[term.coefficient_site] = own[term.coefficient_site]
        return sites

    def _target(self, block: Block) -> Float[Array, " n"]:
        y = block.values["y"] if self.state.response.latent_y is None else self.state.response.latent_y
        return jnp.where(self.weights > 0, y - block.inputs["offset"], 0) * jnp.sqrt(self.weights)

    def _project(self, rows: Array) -> Array:
        return rows if self.basis is None else self.basis.T @ rows
