"""The adapter of ``models.mgps`` and ``models.divide_and_conquer``."""

from collections.abc import Collection
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.covariance.links import LINK_SCALE
from pfr_numpyro.covariance.shards import Partition
from pfr_numpyro.covariance.start import link_sites, scatter_sites, starting_sites, tail_sites
from pfr_numpyro.covariance.state import sites_from_state, split_data, state_from_sites
from pfr_numpyro.covariance.sweep import CovarianceSampler
from pfr_numpyro.kernel.arguments import is_traced
from pfr_numpyro.kernel.blocks import Block
from pfr_numpyro.kernel.tracing import Values
from pfr_numpyro.spectral.factor_analysis import spectral_fit
from pfr_numpyro.spectral.rank import centered, most_factors

# A placeholder for a ρ under 1 that is not sampled here: the sweep reads its value from the model.
GIVEN_RHO = 0.5


class CovarianceAdapter:
    """Runs the estimator's sweep on one device, unless a site other than ρ is held."""

    optional: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, block: Block, held: Collection[str], unused: Collection[str]) -> None:
        self.prior, self.k = block.settings["prior"], block.facts["n_factors"]
        sharded = "shard_scores" in block.sites
        # At ρ = 1 the posterior does not depend on the shards, and one is fastest.
        self.partition = Partition.from_labels(block.settings["shard"] * sharded)
        self.rho: float | str = 1.0
        if sharded:
            self.rho = "learn" if "rho" in block.sites and "rho" not in held else GIVEN_RHO
        others = {"X", "weighting"} if self.rho == "learn" else {"X", "weighting", "rho"}
        self.robust, self.correlated = "tail_dof" in block.sites, "link_rate" in block.sites
        self.swept = frozenset(set(block.sites) - others if others.issuperset(held) else ())

    def start(
        self, inputs: dict[str, np.ndarray], rng: np.random.Generator, fixed: Collection[str]
    ) -> dict[str, np.ndarray]:
        deviations, gaps = centered(inputs["X"]), np.isnan(inputs["X"])
        means = np.nansum(inputs["X"] - deviations, axis=0) / np.maximum((~gaps).sum(axis=0), 1)
        # The spectral fit needs at least three rows, and some spread in every column.
        padding = np.full((max(3 - len(gaps), 0), len(means)), np.nan)
        X = np.vstack([np.where(gaps, np.nan, deviations), padding])
        flat = ~(np.abs(deviations) > 1e-6 * np.abs(means)).any(axis=0)
        X[:, flat] = 0.1 * rng.standard_normal((len(X), flat.sum()))
        spectral = spectral_fit(X, most_factors(*X.shape))
        center = starting_sites(spectral, self.k, rng)
        center |= {"mean": means + center["mean"], "scores": center["scores"][: len(gaps)]}
        rho = self.rho if self.rho != GIVEN_RHO else float(inputs.get("rho", GIVEN_RHO))
        sites = scatter_sites(center, self.prior, rho, len(self.partition.columns), rng)
        if self.robust:
            sites |= tail_sites(spectral._replace(row_variance=spectral.row_variance[: len(gaps)]), rng)
        if self.correlated:
            sites |= link_sites(self.k)
        shard_scores = np.zeros((len(self.partition.columns), len(gaps), self.k))
        return {"rho": np.array(GIVEN_RHO), "shard_scores": shard_scores} | sites

    def untuned(self) -> None:
        return None

    def sweep(self, key: PRNGKeyArray, block: Block, tuning: None, clock: Clock) -> tuple[Values, None]:
        if not self.swept:
            return {}, None
        X, gaps = block.values["X"], block.facts.get("X_gaps", 0)
        (n, p), precision = X.shape, jnp.result_type(float)
        data = split_data(X if is_traced(X) else np.asarray(X), self.partition, gaps > 0)
        # Without factors, the model has none of these sites.
        shapes = {"loadings": (0, p), "scores": (n, 0), "delta": (0,), "delta_rate": (0,)}
        sites = {} if self.k else {role: jnp.zeros(shape) for role, shape in shapes.items()}
        given = block.inputs | block.values
        sites |= {role: jnp.asarray(value, precision) for role, value in given.items() if role != "X"}
        if self.rho == 1:
            sites.pop("rho", None)
        state = state_from_sites(sites, self.partition, self.prior, self.rho)
        sampler = CovarianceSampler(self.prior, self.rho == "learn", gaps)
        key, slab_key = jax.random.split(key) if self.correlated else (key, key)
        state = sampler.sweep(key, state, jax.tree.map(jnp.asarray, data), clock)
        sites = sites_from_state(state, self.partition, self.prior, self.rho)
        if self.correlated:
            idle = LINK_SCALE * jax.random.normal(slab_key, sites["link_slab"].shape)
            sites["link_slab"] = jnp.where(sites["link_included"], sites["link_slab"], idle)
            sites["link_included"] = sites["link_included"].astype(block.values["link_included"].dtype)
        return {role: sites[role] for role in self.swept}, None
