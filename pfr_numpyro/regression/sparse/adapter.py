"""The adapter of ``models.sparse_partial_factor``."""

from collections.abc import Collection

import numpy as np
from jax import Array
from jaxtyping import Float, PRNGKeyArray
from scipy.optimize import linear_sum_assignment

from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.stream import Stream, with_stream
from pfr_numpyro.kernel.blocks import Block
from pfr_numpyro.kernel.tracing import Values
from pfr_numpyro.regression import sites as regression_sites
from pfr_numpyro.regression.response_adapter import ResponseAdapter
from pfr_numpyro.regression.sparse.prior import LEAST_MEMBERS
from pfr_numpyro.regression.sparse.sites import sites_from_state, state_from_sites
from pfr_numpyro.regression.sparse.start import sparse_starting_states
from pfr_numpyro.regression.sparse.state import SparseState
from pfr_numpyro.regression.sparse.sweep import SparseSampler
from pfr_numpyro.regression.state import RegressionData, RegressionState


class SparseAdapter(ResponseAdapter):
    """Runs the estimator's sweep, unless a site is held."""

    def __init__(self, block: Block, held: Collection[str], unused: Collection[str]) -> None:
        super().__init__(block, held, unused)
        self.swept = frozenset(() if self.held else set(block.sites) - {"X", "y"})

    def start(
        self, inputs: dict[str, np.ndarray], rng: np.random.Generator, fixed: Collection[str]
    ) -> dict[str, np.ndarray]:
        (state,) = sparse_starting_states(self.start_data(inputs), self.prior, self.binary, 1, rng)
        sites = regression_sites.sites_from_state(
            state.regression, self.prior, np.nonzero(np.isnan(inputs["X"]))
        )
        values = {"direct": sites["direct"]}
        if self.k:
            values |= {"theta": sites["theta"], "loading": sites["loadings"]}
        if (grouping := state.grouping) is not None:
            values["loading"] = sites["loadings"] / sites["psi"][:, None]
            sites |= {"factor_weight": np.exp(grouping.log_weights), "overlap_scale": grouping.overlap_scale}
            sites |= {"factor_cluster": grouping.clusters, "loading_spread": grouping.spread}
            if {"factor_cluster", "loading_included", "theta_included"}.intersection(fixed):
                values["loading"], sites["factor_cluster"] = _spread_out(values["loading"]), np.zeros(self.k)
        for name, value in values.items():
            sites[f"{name}_included"] = value != 0
            sites[f"{name}_slab"] = np.where(value != 0, value, 0.1 * rng.standard_normal(value.shape))
        return sites | {"direct_rate": np.array(1 / (self.p + 1))}

    def sweep(self, key: PRNGKeyArray, block: Block, tuning: Array, clock: Clock) -> tuple[Values, Array]:
        def update(stream: Stream) -> tuple[SparseState, Values]:
            state, data = self._read(stream, block)
            state = state._replace(regression=state.regression._replace(log_steps=tuning))
            state = SparseSampler(self.prior, self.binary).update(stream, state, data, clock)
            return state, sites_from_state(stream, state, self.prior)

        if not self.swept:
            return {}, tuning
        state, sites = with_stream(update, key)
        if (filled := state.regression.filled_X) is not None:
            sites["X_missing"] = filled[self.gaps(block)]
        return sites, state.regression.log_steps

    def columns(self, design: Array, state: RegressionState) -> Values:
        return {"direct_slab": design, "theta_slab": state.scores.T}

    def read_state(self, stream: Stream, block: Block) -> tuple[RegressionState, RegressionData]:
        state, data = self._read(stream, block)
        return state.regression, data

    def _read(self, stream: Stream, block: Block) -> tuple[SparseState, RegressionData]:
        data = self.read_data(block)
        sites = self.read_sites(stream, block, data)
        state = state_from_sites(sites, data, self.prior, self.binary)
        if self.binary:
            state = state._replace(regression=state.regression._replace(latent_y=sites["y"]))
        return state, data


def _spread_out(loadings: Float[np.ndarray, "p k"]) -> Float[np.ndarray, "p k"]:
    """One loading a predictor, which suits any clusters, and members enough for any factor to bear on y."""
    k, sizes = loadings.shape[1], np.abs(loadings)
    home = np.where(sizes.any(1), sizes.argmax(1), -1)
    rows, places = linear_sum_assignment(sizes.repeat(LEAST_MEMBERS, axis=1), maximize=True)
    home[rows] = places // LEAST_MEMBERS
    return (home[:, None] == np.arange(k)) * np.where(loadings == 0, 0.1, loadings)
