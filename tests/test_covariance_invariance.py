"""The covariance sweep leaves the joint distribution of the NumPyro models unchanged."""

from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from numpyro import handlers

from pfr_numpyro import CovariancePrior, models
from pfr_numpyro.core import group_moves
from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.covariance import scores as row_updates
from pfr_numpyro.covariance import shrinkage
from pfr_numpyro.covariance.links import LINK_SCALE, Links
from pfr_numpyro.covariance.shards import Partition, random_shards
from pfr_numpyro.covariance.state import enlarge, sites_from_state, split_data, state_from_sites
from pfr_numpyro.covariance.sweep import CovarianceSampler
from pfr_numpyro.covariance.tails import DOF_RANGE
from tests.invariance import Invariance

N, P, K = 4, 5, 3
GAPS = np.zeros((N, P), bool)
GAPS[[0, 1, 2, 3, 1], [0, 0, 0, 2, 4]] = True
# A unit scale for the means, and a floor that binds, give those parts of the sweep something to get wrong.
DEFAULT = CovariancePrior(mean_scale=1.0, min_noise_rate=0.3)
PAPER = replace(CovariancePrior.resolve("paper"), mean_scale=1.0)
WEIGHTS = np.array([0.78, 1.7, 0.76, 0.76])


def weighted_prior(key, prior, observed):
    """ν, u and the noise under the weighted model, whose site "weighting" tilts their priors to other gammas.

    The rest of a weighted row is an ordinary one, with its weight times u as its precision.
    """
    dof_key, row_key, noise_key = jax.random.split(key, 3)
    half = np.geomspace(*DOF_RANGE, 2001)[1::2, None] / 2
    shapes, rates = WEIGHTS * half + (WEIGHTS - 1) * observed.sum(1) / 2, WEIGHTS * half
    log_mass = gammaln(shapes) - shapes * np.log(rates) + WEIGHTS * (half * np.log(half) - gammaln(half))
    at = jax.random.categorical(dof_key, log_mass.sum(1))
    half, shapes, rates = (jnp.asarray(values)[at] for values in (half[:, 0], shapes, rates))
    noise = jax.random.gamma(noise_key, 1 + (WEIGHTS - 1) @ observed / 2) / prior.noise_rate
    row_precision = jax.random.gamma(row_key, shapes) / rates
    return {"tail_dof": 2 * half, "row_precision": row_precision, "noise_precision": noise}


def invariance(
    prior, n_shards=1, rho=1.0, gaps=False, multiple=1, buffer=K, faults=(), weighted=False, **options
):
    partition = Partition.from_labels(random_shards(P, n_shards, np.random.default_rng(0)), multiple)
    sampler = CovarianceSampler(prior, rho == "learn", int(GAPS.sum()) if gaps else 0)
    weights, pairs = WEIGHTS if weighted else np.ones(N), np.triu_indices(K, 1)

    def run_model(key, values=None):
        model = handlers.seed(handlers.substitute(models.divide_and_conquer, values or {}), key)
        with handlers.trace() as trace:
            result = model(None, K, n_shards, rho, prior=prior, shape=(N, P), **options)
        return result, {name: site["value"] for name, site in trace.items() if site["type"] == "sample"}

    def simulate(key):
        tilted = weighted_prior(jax.random.fold_in(key, 99), prior, ~(GAPS & gaps)) if weighted else {}
        scaled = tilted and tilted | {"row_precision": weights * tilted["row_precision"]}
        sites = run_model(key, scaled)[1] | tilted
        X = sites.pop("X")
        return sites, jnp.where(GAPS & gaps, jnp.nan, X)

    def sweep(key, sites, X):
        state = enlarge(state_from_sites(sites | {"weights": weights}, partition, prior, rho), buffer)
        state = sampler.sweep(key, state, split_data(X, partition, gaps), Clock(0, 0))
        moved = sites_from_state(state, partition, prior, rho)
        if state.shared.links is not None:
            slopes = state.shared.links.slopes[pairs]
            moved |= {"link_slab": slopes, "link_included": (slopes != 0).astype(int)}
        return {name: moved[name][tuple(map(slice, sites[name].shape))] for name in sites}

    def statistics(sites, X):
        result = run_model(jax.random.key(0), sites | {"X": X})[0]
        row_scale = jnp.sqrt(weights * sites.get("row_precision", 1.0))
        residuals = (
            jnp.nan_to_num(X - result.fitted) * jnp.sqrt(sites["noise_precision"]) * row_scale[:, None]
        )
        whitened = sites["loadings"] * jnp.sqrt(jnp.cumprod(sites["delta"]))[:, None]
        scores = sites["scores"].T * row_scale
        positive = ("rate", "precision")
        found = {name: jnp.log(sites[name]) for name in sites if name.endswith(positive)}
        if "tail_dof" in sites:
            found["tail_dof"] = jnp.log(sites["tail_dof"] / 20)
            found["row sizes"] = jnp.log(sites["row_precision"]) * jnp.sqrt(sites["tail_dof"] / 2)
        if "link_rate" in sites:
            slopes, overlaps = sites["link_included"] * sites["link_slab"], (scores @ scores.T)[pairs]
            found |= {
                "links": slopes / LINK_SCALE,
                "links by rate": (sites["link_included"] - sites["link_rate"]).sum(),
                "links by scores": slopes * overlaps,
                "innovations": result.scores * row_scale[:, None],
            }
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


def the_moves_take_factors_as_independent(on):
    whitener = Links.whitener.fget
    faulty = property(lambda links: whitener(links._replace(slopes=jnp.where(on, 0, links.slopes))))
    return mock.patch.object(Links, "whitener", faulty)


def the_scatter_has_no_prior(on):
    log_prior = row_updates._log_scale_prior
    return mock.patch.object(
        row_updates, "_log_scale_prior", lambda *each: jnp.where(on, 0, log_prior(*each))
    )


WHOLE = {"robust": True, "correlated": True}
FIRST = "tails, links, a factor switched off"
CASES = {
    FIRST: invariance(
        DEFAULT,
        buffer=K + 1,
        faults=[
            rotation_ignores_the_scores_prior,
            the_moves_take_factors_as_independent,
            the_scatter_has_no_prior,
        ],
        **WHOLE,
    ),
    "tails, links, weights, rho learned, gaps": invariance(
        replace(DEFAULT, noise_rate=0.5), n_shards=2, rho="learn", gaps=True, weighted=True, **WHOLE
    ),
    "links, rho 1": invariance(DEFAULT, n_shards=2, correlated=True),
    "default, rho 0.6, gaps": invariance(DEFAULT, n_shards=2, rho=0.6, gaps=True, **WHOLE),
    "default, empty shard": invariance(DEFAULT, n_shards=2, rho="learn", multiple=3),
    "paper, rho 1, gaps": invariance(PAPER, n_shards=2, gaps=True),
    "paper, rho 0.6": invariance(PAPER, n_shards=3, rho=0.6),
    "paper, rho learned, gaps": invariance(
        PAPER, n_shards=2, rho="learn", gaps=True, faults=[padding_counts_as_data]
    ),
}
# These run every update between them. The others combine the same updates in other ways.
QUICK = (FIRST, "paper, rho learned, gaps")


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in QUICK else pytest.mark.slow) for case in CASES]
)
def test_sweep_is_exact(case):
    CASES[case].drift().assert_exact()


@pytest.mark.parametrize(
    ("case", "fault", "statistics"),
    [
        (FIRST, "rotation_ignores_the_scores_prior", []),
        (FIRST, "the_moves_take_factors_as_independent", []),
        (FIRST, "the_scatter_has_no_prior", ["noise_rate²"]),
        ("paper, rho learned, gaps", "padding_counts_as_data", ["delta0"]),
    ],
)
def test_a_planted_fault_is_caught(case, fault, statistics):
    CASES[case].drift(fault, problems=20_000).assert_caught(*statistics)
