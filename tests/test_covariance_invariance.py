"""The covariance sweep leaves the joint distribution of the NumPyro models unchanged."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import handlers

from pfr_numpyro import CovariancePrior, models
from pfr_numpyro.core import group_moves
from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.covariance import shrinkage
from pfr_numpyro.covariance.prior import random_shards
from pfr_numpyro.covariance.shards import Partition
from pfr_numpyro.covariance.state import enlarge, sites_from_state, split_columns, state_from_sites
from pfr_numpyro.covariance.sweep import CovarianceSampler, rho_mode
from tests.invariance import PROBLEMS, measure_drift

N, P, K = 4, 5, 3
GAPS = np.zeros((N, P), bool)
GAPS[[0, 1, 2, 3, 1], [0, 0, 0, 2, 4]] = True
# A unit scale for the means, and a floor that binds, give those parts of the sweep something to get wrong.
DEFAULT = CovariancePrior(mean_scale=1.0, min_noise_rate=0.3)
PAPER = replace(CovariancePrior.resolve("paper"), mean_scale=1.0)


def drift(prior, n_shards=1, rho=1.0, gaps=False, multiple=1, buffer=K, problems=PROBLEMS):
    partition = Partition.from_labels(random_shards(P, n_shards, np.random.default_rng(0)), multiple)
    sampler = CovarianceSampler(prior, rho_mode(rho), int(GAPS.sum()) if gaps else 0)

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
        state = sampler.sweep(key, state, split_columns(X, partition, gaps), Clock(0, 0))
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

    return measure_drift(simulate, sweep, statistics, problems=problems)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param({"prior": DEFAULT, "buffer": K + 1}, id="default, a factor switched off"),
        pytest.param(
            {"prior": DEFAULT, "n_shards": 2, "rho": 0.6, "gaps": True}, id="default, rho 0.6, gaps"
        ),
        pytest.param(
            {"prior": DEFAULT, "n_shards": 2, "rho": "learn", "multiple": 3}, id="default, empty shard"
        ),
        pytest.param({"prior": PAPER, "n_shards": 2, "gaps": True}, id="paper, rho 1, gaps"),
        pytest.param({"prior": PAPER, "n_shards": 3, "rho": 0.6}, id="paper, rho 0.6"),
        pytest.param(
            {"prior": PAPER, "n_shards": 2, "rho": "learn", "gaps": True}, id="paper, rho learned, gaps"
        ),
    ],
)
def test_sweep_is_exact(case):
    drift(**case).assert_exact()


def test_a_rotation_that_ignores_the_scores_prior_is_caught(monkeypatch):
    rotate = group_moves.rotate_factors
    monkeypatch.setattr(group_moves, "rotate_factors", lambda tau, gram, *rest: rotate(tau, 0 * gram, *rest))
    assert drift(DEFAULT, problems=10_000).drifting


def test_counting_padding_as_data_is_caught(monkeypatch):
    draw = shrinkage.draw_log_ratios
    monkeypatch.setattr(
        shrinkage, "draw_log_ratios", lambda count, *rest: draw(jnp.where(count == P, P + 1, count), *rest)
    )
    assert drift(PAPER, n_shards=2, problems=10_000).drifting
