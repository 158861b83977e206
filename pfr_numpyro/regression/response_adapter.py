"""What the adapters of the dense and the sparse regression share."""

from collections.abc import Collection
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray

from pfr_numpyro.core.stream import Stream, with_stream
from pfr_numpyro.kernel.arguments import gap_positions, is_gap, is_traced
from pfr_numpyro.kernel.blocks import Block
from pfr_numpyro.kernel.tracing import Values
from pfr_numpyro.regression.coefficients import is_tall, scale_moves, untuned_steps
from pfr_numpyro.regression.collapsed_response import CollapsedResponse, Term
from pfr_numpyro.regression.probit import signed_normal
from pfr_numpyro.regression.start import prepare_data
from pfr_numpyro.regression.state import RegressionData, RegressionState, direct_design
from pfr_numpyro.spectral.rank import refuse_improper


class ResponseAdapter:
    """A block's data in the sweeps' form, and y's density without the coefficients.

    ``held`` is what keeps the whole sweep from running: neither data, nor a scale in ``frozen``.
    """

    optional: ClassVar[frozenset[str]] = frozenset({"y"})

    def __init__(
        self, block: Block, held: Collection[str], unused: Collection[str], frozen: Collection[str] = ()
    ) -> None:
        self.prior, self.binary = block.settings["prior"], block.settings["binary"]
        self.p, self.k = block.inputs["X"].shape[1], block.facts["n_factors"]
        self.unused_response = "y" in unused
        self.frozen = set(held) & set(frozen)
        self.held = set(held) - {"X", "y"} - self.frozen
        X, floor = block.inputs["X"], block.inputs["noise_floor"]
        if self.k and not (is_traced(X) or is_traced(floor) or floor):
            refuse_improper(X, self.k, range(self.p))

    def untuned(self) -> Array:
        """The sizes of the global scales' Metropolis steps. One of size zero holds a scale where it is."""
        frozen = [name in self.frozen for name in self.prior.global_scales(self.p, self.k, self.binary)]
        still = scale_moves(len(frozen), self.binary)[:, :-1] @ frozen > 0
        return jnp.asarray(np.where(still, -np.inf, untuned_steps(len(frozen), self.binary)))

    def collapsible(self, moving: Collection[str]) -> bool:
        allowed = {"mean", "offset"} if self.binary else {"mean", "offset", "y"}
        return not (self.held or self.unused_response) and allowed.issuperset(moving)

    def collapse(self, key: PRNGKeyArray, block: Block) -> CollapsedResponse:
        state, data = with_stream(self.read_state, key, block)
        design = direct_design(state, data, self.prior)
        sites = {
            role: (block.sites.get(role), columns) for role, columns in self.columns(design, state).items()
        }
        return CollapsedResponse(
            {"alpha": Term(data.covariates, jnp.asarray(self.prior.location_scale))},
            {
                role: Term(columns * site.included, site.spread)
                for role, (site, columns) in sites.items()
                if site
            },
            state.scales["sigma"],
            jnp.ones(len(design), bool) if data.y_gaps is None else ~data.y_gaps,
            state.latent_y if self.binary else None,
        )

    def columns(self, design: Array, state: RegressionState) -> Values:
        """The columns of y's regression that each site of coefficients multiplies."""
        raise NotImplementedError

    def read_state(self, stream: Stream, block: Block) -> tuple[RegressionState, RegressionData]:
        raise NotImplementedError

    def read_data(self, block: Block) -> RegressionData:
        inputs, X, y = block.inputs, block.values["X"], block.values["y"]
        n, X_gaps = len(X), None
        y_gaps: Any = None
        if block.facts["X_gaps"]:
            X_gaps = is_gap(inputs["X"])
        if self.unused_response:
            y_gaps = np.ones(n, bool)
        elif block.facts.get("y_gaps"):
            y_gaps = is_gap(inputs["y"])
        y = 2.0 * y - 1 if self.binary else y
        data = RegressionData(
            X if X_gaps is None else jnp.where(X_gaps, 0, X),
            y if y_gaps is None else jnp.where(y_gaps, 0, y),
            inputs["design"],
            jnp.broadcast_to(inputs["offset"], n),
            jnp.asarray(inputs["noise_floor"], float),
            np.int32(self.k),
            X_gaps,
            y_gaps,
        )
        known = not (is_traced(X) or is_traced(y_gaps)) and X_gaps is None
        if known and "ridge" in block.sites and not is_tall(X.shape, self.k + data.covariates.shape[1]):
            rows = np.asarray(X) if y_gaps is None else np.asarray(X) * ~y_gaps[:, None]
            data = data._replace(gram=rows @ rows.T)
        return jax.tree.map(jnp.asarray, data)

    def read_sites(self, stream: Stream, block: Block, data: RegressionData) -> Values:
        """The sites, with X's gaps filled, and with a fresh draw for each response that is latent."""
        sites = {role: jnp.asarray(value) for role, value in block.values.items()}
        if data.X_gaps is not None:
            sites["X"] = data.X.at[self.gaps(block)].set(sites["X_missing"])
        y, mean = data.y, block.inputs["mean"]
        if self.binary:
            y = signed_normal(stream.uniform(len(y)), mean, sites["sigma"], data.y)
        if data.y_gaps is not None:
            y = jnp.where(data.y_gaps, mean + sites["sigma"] * stream.normal(len(y)), y)
        return sites | {"y": y}

    def gaps(self, block: Block) -> tuple[Any, ...]:
        return gap_positions(block.inputs["X"], block.facts["X_gaps"])

    def start_data(self, inputs: dict[str, Any]) -> RegressionData:
        X, y = inputs["X"], inputs.get("y", np.zeros(len(inputs["X"])))
        y = 2 * y - 1 if self.binary else y - inputs["offset"]
        data = prepare_data(X, y, inputs["design"][:, 1:], self.k, 0, self.prior)
        return data._replace(noise_floor=inputs["noise_floor"])
