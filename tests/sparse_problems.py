"""Tiny sparse regressions drawn from the NumPyro model, for the invariance test."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from pfr_numpyro import models
from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.stream import with_stream
from pfr_numpyro.regression.sparse.prior import SparsePrior
from pfr_numpyro.regression.sparse.sites import sites_from_state, state_from_sites
from pfr_numpyro.regression.sparse.state import nonzero_beta
from pfr_numpyro.regression.sparse.sweep import SparseSampler
from tests.regression_problems import LARGEST_DATUM, Problem


@dataclass(frozen=True)
class SparseProblem(Problem):
    """The chain's state is the model's sites, so that the maps to and from the sweep's are tested too."""

    expected: float | None = None

    @property
    def prior(self):
        return SparsePrior.over(super().prior, self.expected, self.p)

    def simulate(self, key):
        return self.sample_sites(key, models.sparse_partial_factor, expected_direct_effects=self.expected)

    def state(self, sites, data):
        state = state_from_sites(sites, data, self.prior, self.binary)
        if self.binary:
            state = state._replace(regression=state.regression._replace(latent_y=sites["y"]))
        return state

    def sweep(self, key, sites, data):
        sweep_key, site_key = jax.random.split(key)
        state = SparseSampler(self.prior, self.binary).sweep(
            sweep_key, self.state(sites, data), data, Clock(0, 0)
        )
        moved = with_stream(sites_from_state, site_key, state, self.prior)
        for name, value in (("X", state.regression.filled_X), ("y", state.regression.latent_y)):
            moved[name] = sites[name] if value is None else value
        workable = jnp.maximum(abs(data.X).max(), abs(data.y).max()) < LARGEST_DATUM
        return jax.tree.map(lambda new, old: jnp.where(workable, new, old), sites | moved, sites)

    def statistics(self, sites, data):
        state = self.state(sites, data).regression
        result = super().statistics(state, data)
        if not self.prior.is_paper:
            result = {name: value for name, value in result.items() if "local_scale" not in name}
        own = ("_included", "_slab", "_rate", "_weight", "_spread", "overlap_scale")
        result |= {name: 1.0 * value for name, value in sites.items() if name.endswith(own)}
        result |= {
            "nonzero_beta": 1.0 * nonzero_beta(state, self.prior),
            "size": (state.direct != 0).sum() / 2,
        }
        if self.k:
            members = 1.0 * (state.loadings != 0)
            result |= {
                "degree": members.sum(0),
                "members": members.sum(1) / 2,
                "theta_by_members": (state.theta != 0) * members.sum(1),
                "loadings_over_noise": jnp.abs(state.loadings / state.psi) / state.loading_scale[:, None],
            }
        if "factor_cluster" in sites and self.k > 1:
            together = jnp.triu(sites["factor_cluster"][:, None] == sites["factor_cluster"], 1)
            result |= {
                "label": 1.0 * sites["factor_cluster"],
                "together": together.sum() / 2,
                "shared_members": together * (members @ members.T),
                "together_by_overlap": together.sum() * jnp.log(sites["overlap_scale"]),
                "together_by_effects": together * jnp.outer(state.theta != 0, state.theta != 0).sum() / 4,
            }
        return result


SPARSE_PROBLEMS = {
    "default": SparseProblem(p=5, k=3, floor=0.5),
    "paper": SparseProblem("paper", expected=1.0),
    "default probit with gaps": SparseProblem(p=4, binary=True, gaps=True, expected=1.5),
    "paper probit, tall, with gaps": SparseProblem(
        "paper", n=16, p=2, k=1, binary=True, gaps=True, floor=0.8
    ),
}
