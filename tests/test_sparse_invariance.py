"""The sparse sweeps leave the NumPyro model's joint distribution unchanged, and planted faults do not."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import pytest

from pfr_numpyro import models
from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.stream import Stream, with_stream
from pfr_numpyro.regression.sparse import clusters, loadings, sweep
from pfr_numpyro.regression.sparse.prior import Rate
from pfr_numpyro.regression.sweep import run_steps
from tests.regression_problems import Problem, wrap


@dataclass(frozen=True)
class SparseProblem(Problem):
    """The chain's state is the model's sites, so that the maps to and from the sweep's are tested too."""

    expected: float | None = None

    sparse = True

    def sampler(self, k):
        return super().sampler(k, expected=self.expected)

    def simulate(self, key):
        site_key, latent_key = jax.random.split(key)
        sites, mean, data = self.sample_sites(
            site_key, models.sparse_partial_factor, expected_direct_effects=self.expected
        )
        state = with_stream(self.sampler(self.k).from_sites, latent_key, sites, data, mean)
        del sites["y"]
        return (sites, state.response.latent_y, state.response.errors), data

    def state(self, chain, data):
        (sites, latent_y, errors), mean = chain, jnp.zeros(self.n)
        state = self.sampler(self.k).from_sites(Stream(), sites, data, mean)
        return state._replace(response=state.response._replace(latent_y=latent_y, errors=errors))

    def sweep(self, key, chain, data):
        sampler = self.sampler(self.k)

        def update(stream):
            state = run_steps(stream, sampler.steps, self.state(chain, data), data, Clock(0, 0))
            sites = sampler.to_sites(state, ()) | sampler.draw_sites(stream, state)
            sites["X"] = state.factors.predictors(data.factors)
            return {name: sites[name] for name in chain[0]}, state.response.latent_y, state.response.errors

        return self.unless_extreme(with_stream(update, key), chain, data)

    def statistics(self, chain, data):
        sites, state = chain[0], self.state(chain, data)
        (factors, response), result = state, super().statistics(state, data)
        own = ("_included", "_slab", "_rate", "_weight", "_spread", "overlap_scale")
        result |= {name: 1.0 * value for name, value in sites.items() if name.endswith(own)}
        active, members = response.theta.coefficients != 0, 1.0 * (factors.loadings != 0)
        result |= {
            "nonzero_beta": 1.0 * self.sampler(self.k).nonzero_beta(state),
            "size": (response.direct.coefficients != 0).sum() / 2,
        }
        if not self.k:
            return result
        result |= {
            "degree": members.sum(0),
            "members": members.sum(1) / 2,
            "theta_by_members": active * members.sum(1),
            "loadings_over_noise": jnp.abs(factors.loadings / factors.psi) / factors.loading_scale[..., None],
        }
        if "factor_cluster" in sites:
            together = jnp.triu(sites["factor_cluster"][:, None] == sites["factor_cluster"], 1)
            result |= {
                "label": 1.0 * sites["factor_cluster"],
                "together": together.sum() / 2,
                "shared_members": together * (members @ members.T),
                "together_by_overlap": together.sum() * jnp.log(sites["overlap_scale"]),
                "together_by_effects": together * jnp.outer(active, active).sum() / 4,
            }
        return result


FAULTS = {
    "moves ignore how many are included": (
        wrap(Rate, "log_odds", lambda on, odds, rate, count, size: odds(rate, count * ~on, size)),
        "direct_included",
    ),
    "loadings ignore the prior of theta": (
        wrap(loadings, "active_set_log_prior", lambda on, prior, *args: jnp.where(on, 0, prior(*args))),
    ),
    "clusters ignore the loadings that they gain and lose": (
        wrap(
            clusters,
            "two_sided_evidence",
            lambda on, evidence, *args: jnp.where(on, -jnp.inf, evidence(*args)),
        ),
        "together",
    ),
}
DEFAULT = SparseProblem(
    p=5, k=3, floor=0.5, robust=True, n_groups=2, faults={name: plant for name, (plant, *_) in FAULTS.items()}
)
OTHERS = {
    "paper": SparseProblem("paper", expected=1.0, n_groups=2),
    "default probit with gaps": SparseProblem(
        p=4, kind="binary", gaps=True, expected=1.5, robust=True, n_groups=2, collapses_groups=False
    ),
    "paper probit, tall, with gaps, unit weights": SparseProblem(
        "paper", n=16, p=2, k=1, kind="binary", gaps=True, floor=0.8, weighted=False, n_groups=2
    ),
}


@pytest.mark.parametrize(
    "problem",
    [
        pytest.param(DEFAULT, id="default"),
        *(pytest.param(OTHERS[name], id=name, marks=pytest.mark.slow) for name in OTHERS),
    ],
)
def test_sweep_leaves_the_joint_distribution_unchanged(problem):
    problem.invariance.drift().assert_exact(min_moved=0.1)


@pytest.mark.slow
def test_the_sweep_is_exact_where_it_compresses_the_rows_for_few_effects(monkeypatch):
    """About half of the problems have at most two effects, and so are compressed."""
    monkeypatch.setattr(sweep, "FEW_EFFECTS", 2)
    monkeypatch.setattr(sweep, "ROWS_A_COLUMN", 1)
    compress, calls = sweep.compress_included, []
    monkeypatch.setattr(sweep, "compress_included", lambda *args: calls.append(0) or compress(*args))
    problem = SparseProblem(n=10, p=5, k=0, expected=2.5, robust=True, n_groups=2)
    problem.invariance.drift().assert_exact(min_moved=0.1)
    assert calls


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    DEFAULT.invariance.drift(fault, problems=20_000).assert_caught(*FAULTS[fault][1:])
