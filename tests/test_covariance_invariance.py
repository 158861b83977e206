"""The covariance sweep leaves the joint distribution of the NumPyro models unchanged."""

from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import handlers

from pfr_numpyro import CovariancePrior, models
from pfr_numpyro.core import group_moves
from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.covariance import shrinkage
from pfr_numpyro.covariance.shards import Partition, random_shards
from pfr_numpyro.covariance.state import enlarge, sites_from_state, split_data, state_from_sites
from pfr_numpyro.covariance.sweep import CovarianceSampler
from tests.invariance import Invariance

N, P, K = 4, 5, 3
GAPS = np.zeros((N, P), bool)
GAPS[[0, 1, 2, 3, 1], [0, 0, 0, 2, 4]] = True
# A unit scale for the means, and a floor that binds, give those parts of the sweep something to get wrong.
DEFAULT = CovariancePrior(mean_scale=1.0, min_noise_rate=0.3)
PAPER = replace(CovariancePrior.resolve("paper"), mean_scale=1.0)


def invariance(prior, n_shards=1, rho=1.0, gaps=False, multiple=1, buffer=K, faults=()):
    partition = Partition.from_labels(random_shards(P, n_shards, np.random.default_rng(0)), multiple)
    sampler = CovarianceSampler(prior, rho == "learn", int(GAPS.sum()) if gaps else 0)

    def run_model(key, values=None):
        model = handlers.seed(handlers.substitute(models.divide_and_conquer, values or {}), key)
        with handlers.trace() as trace:
            result = model(None, K, n_shards, rho, prior=prior, shape=(N, P))
        return result, {name: site["value"] for name, site in trace.items() if site["type"] == "sample"}

    def simulate(key):
        sites = run_model(key)[1]
        X = sites.pop("X")
        return sites, jnp.where(GAPS & gaps, jnp.nan, X)

    def sweep(key, sites, X):
        state = enlarge(state_from_sites(sites, partition, prior, rho), buffer)
        state = sampler.sweep(key, state, split_data(X, partition, gaps), Clock(0, 0))
        moved = sites_from_state(state, partition, prior, rho)
        return {name: moved[name][tuple(map(slice, sites[name].shape))] for name in sites}

    def statistics(sites, X):
        result = run_model(jax.random.key(0), sites | {"X": X})[0]
        residuals = jnp.nan_to_num(X - result.fitted) * jnp.sqrt(sites["noise_precision"])
        whitened = sites["loadings"] * jnp.sqrt(jnp.cumprod(sites["delta"]))[:, None]
        scores = sites["scores"].T
        found = {name: jnp.log(sites[name]) for name in sites if name.endswith(("rate", "precision"))}
        found |= {name: sites[name] for name in ("mean", "loadings", "shard_scores") if name in sites}
        for h in range(K):
            found |= {
                f"delta{h}": jnp.log(sites["delta"][h]),
                f"whitened{h}": whitened[h],
                f"scores{h}": scores[h],
                f"loading overlap{h}": whitened[h] @ whitened[h - 1] / P,
                f"score overlap{h}": scores[h] @ scores[h - 1] / N,
                f"balance{h}": jnp.log((whitened[h] ** 2).mean()) * jnp.log((scores[h] ** 2).mean()),
            }
        if "delta_rate" in sites:
            found["delta by rate"] = jnp.log(sites["delta"] * sites["delta_rate"])
        if "noise_rate" in sites:
            found["precision by rate"] = jnp.log(sites["noise_precision"] * sites["noise_rate"])
        if "rho" in sites:
            across = result.shard[:, None] != result.shard
            products = jnp.nan_to_num(X - result.mean).T @ jnp.nan_to_num(X - result.mean) * across
            agreement = jnp.arctan(products * (result.loadings @ result.loadings.T)).mean()
            found |= {"rho": 4 * sites["rho"] - 2, "rho by agreement": (4 * sites["rho"] - 2) * agreement}
        return found | {
            "residuals": residuals,
            "residual means": residuals.mean(0),
            "residuals by scores": scores @ residuals / N,
            "score means": scores.mean(1),
        }

    return Invariance(simulate, sweep, statistics, faults={plant.__name__: plant for plant in faults})


def rotation_ignores_the_scores_prior(on):
    rotate = group_moves.rotate_factors

    def faulty(log_tau, gram, *rest):
        return rotate(log_tau, jnp.where(on, 0, gram), *rest)

    return mock.patch.object(group_moves, "rotate_factors", faulty)


def padding_counts_as_data(on):
    draw = shrinkage.draw_log_ratios

    def faulty(stream, count, *rest):
        return draw(stream, jnp.where(on & (count == P), P + 1, count), *rest)

    return mock.patch.object(shrinkage, "draw_log_ratios", faulty)


CASES = {
    "default, a factor switched off": invariance(
        DEFAULT, buffer=K + 1, faults=[rotation_ignores_the_scores_prior]
    ),
    "default, rho 0.6, gaps": invariance(DEFAULT, n_shards=2, rho=0.6, gaps=True),
    "default, empty shard": invariance(DEFAULT, n_shards=2, rho="learn", multiple=3),
    "paper, rho 1, gaps": invariance(PAPER, n_shards=2, gaps=True),
    "paper, rho 0.6": invariance(PAPER, n_shards=3, rho=0.6),
    "paper, rho learned, gaps": invariance(
        PAPER, n_shards=2, rho="learn", gaps=True, faults=[padding_counts_as_data]
    ),
}
# These run every update between them. The others combine the same updates in other ways.
QUICK = ("default, a factor switched off", "paper, rho learned, gaps")


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in QUICK else pytest.mark.slow) for case in CASES]
)
def test_sweep_is_exact(case):
    CASES[case].drift().assert_exact()


@pytest.mark.parametrize(
    ("case", "fault", "statistics"),
    [
        ("default, a factor switched off", "rotation_ignores_the_scores_prior", ["score overlap2²"]),
        ("paper, rho learned, gaps", "padding_counts_as_data", ["delta0"]),
    ],
)
def test_a_planted_fault_is_caught(case, fault, statistics):
    CASES[case].drift(fault, problems=10_000).assert_caught(*statistics)
