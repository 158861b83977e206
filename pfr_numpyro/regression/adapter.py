"""The adapter of ``models.partial_factor``."""

from collections.abc import Callable, Collection
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray

from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.stream import Stream, with_stream
from pfr_numpyro.kernel.blocks import Block
from pfr_numpyro.kernel.tracing import Values
from pfr_numpyro.regression import factors
from pfr_numpyro.regression.coefficients import update_coefficients
from pfr_numpyro.regression.response_adapter import ResponseAdapter
from pfr_numpyro.regression.rows import update_rows
from pfr_numpyro.regression.sites import sites_from_state, state_from_sites
from pfr_numpyro.regression.start import starting_states
from pfr_numpyro.regression.state import RegressionData, RegressionState
from pfr_numpyro.regression.sweep import RegressionSampler

# The sites that each part of the sweep samples. The group moves only speed up the others.
SAMPLED = {
    "loadings": {"loadings", "loading_scale", "loading_local_scale"},
    "means": {"x_mean", "psi"},
    "group moves": set(),
    "coefficients": {"sigma", "alpha", "ridge", "ridge_scale"}
    | {f"{role}{suffix}" for role in ("direct", "theta") for suffix in ("", "_scale", "_local_scale")},
    "rows": {"sigma", "scores", "X_missing"},
}


class RegressionAdapter(ResponseAdapter):
    """Runs the estimator's sweep or, if sites are held, those parts of it that leave them alone."""

    def __init__(self, block: Block, held: Collection[str], unused: Collection[str]) -> None:
        super().__init__(block, held, unused, frozen=("direct_scale", "theta_scale", "ridge_scale"))
        self.parts = self._parts_that_spare(self.held, block) if self.held else None
        sampled = set().union(*(SAMPLED[part] for part in (SAMPLED if self.parts is None else self.parts)))
        self.swept = frozenset(sampled & set(block.sites) - self.frozen)

    def start(
        self, inputs: dict[str, np.ndarray], rng: np.random.Generator, fixed: Collection[str]
    ) -> dict[str, np.ndarray]:
        data = self.start_data(inputs)
        (state,) = starting_states(data, self.k, self.prior, self.binary, 1, rng)
        sites = sites_from_state(state, self.prior, np.nonzero(np.isnan(inputs["X"])))
        # A slice step would shrink the local scale of an exact zero without end.
        sites["direct"] = (
            0.1 * sites["direct_scale"] * sites["direct_local_scale"] * rng.standard_normal(self.p)
        )
        if self.k:
            sites["theta"] = 0.01 * state.loading_scale * rng.standard_normal(self.k)
        return sites

    def sweep(self, key: PRNGKeyArray, block: Block, tuning: Array, clock: Clock) -> tuple[Values, Array]:
        def update(stream: Stream) -> tuple[Values, Array]:
            before, data = self.read_state(stream, block)
            state = before._replace(log_steps=tuning)
            if self.parts is None:
                state = RegressionSampler(self.prior, self.binary).update(stream, state, data, clock)
            for part in self.parts or ():
                state = self._parts(data, clock)[part](stream, state)
            sites = sites_from_state(state, self.prior, self.gaps(block))
            return {
                role: sites[role] for role in _moved(before, state) & set(sites) - self.frozen
            }, state.log_steps

        return with_stream(update, key)

    def columns(self, design: Array, state: RegressionState) -> Values:
        return {"direct": design, "theta": state.scores.T, "ridge": design}

    def read_state(self, stream: Stream, block: Block) -> tuple[RegressionState, RegressionData]:
        data = self.read_data(block)
        sites = self.read_sites(stream, block, data)
        state = state_from_sites(sites, data, self.prior, self.binary)
        return state._replace(latent_y=sites["y"]) if self.binary else state, data

    def _parts(self, data: RegressionData, clock: Clock) -> dict[str, Callable[..., RegressionState]]:
        """In the sweep's order. "coefficients" leaves y's gaps stale, so only "rows" may follow it."""
        model, noise = (
            {"data": data, "prior": self.prior},
            self.prior.global_scales(self.p, self.k, self.binary)["sigma"],
        )
        parts = {
            "loadings": partial(factors.update_normal_loadings, data=data),
            "means": partial(factors.update_means_and_noise, **model),
            "group moves": partial(factors.move_factors, **model),
            "coefficients": partial(update_coefficients, **model, clock=clock, binary=self.binary),
            "rows": partial(update_rows, **model, noise=noise, binary=self.binary),
        }
        if self.prior.is_paper:
            parts["loadings"] = partial(factors.update_horseshoe_loadings, **model)
        return {
            name: part for name, part in parts.items() if self.k or name not in ("loadings", "group moves")
        }

    def _parts_that_spare(self, held: set[str], block: Block) -> list[str]:
        """What a part moves is seen by tracing it, so that no list of its effects can go stale."""
        spare: list[str] = []

        def trace(values: Values, inputs: Values) -> None:
            state, data = self.read_state(Stream(), block.with_arrays(values, inputs))
            parts = self._parts(data, Clock(jnp.array(0), jnp.array(0)))
            spare.extend(
                name for name, part in parts.items() if not held & _moved(state, part(Stream(), state))
            )

        arrays = block.values, block.inputs
        jax.eval_shape(
            trace, *jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x)), arrays)
        )
        return spare


def _moved(before: RegressionState, after: RegressionState) -> set[str]:
    old, new = ({**state._asdict(), **state.scales, "X_missing": state.filled_X} for state in (before, after))
    return {role for role in old if old[role] is not new[role]}
