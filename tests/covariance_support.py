"""Small posteriors with made-up draws, and dense matrices to check them against."""

import jax
import numpy as np

from pfr_numpyro.covariance.combiner import combine_shards, posterior_tree


def watch_compilations():
    """A list that gains the name of each program that is compiled from now on."""
    names = []

    def note(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(note)
    return names


def made_up_shards(seed, p=7, k=2, n_shards=3, rho=None, draws=(2, 5), constant=0):
    """Shards' trees of random draws, and each draw's dense Σ and mean in the user's units."""
    rng = np.random.default_rng(seed)
    shard = rng.permutation(p) % n_shards
    shard = np.append(shard, np.full(constant, -1))[rng.permutation(p + constant)]
    varies = shard >= 0
    loadings = rng.standard_normal((*draws, k, len(shard))) * varies
    mean = rng.standard_normal((*draws, len(shard))) * varies
    noise = rng.uniform(0.2, 2, mean.shape) * varies
    rho = rng.uniform(size=draws) if rho is None else np.full(draws, rho)
    center, scale = rng.normal(0, 5, len(shard)), rng.lognormal(0, 2, len(shard))
    columns = {"shard": shard, "center": center, "scale": scale, "complete": np.zeros(len(shard), bool)}
    columns |= {
        "position": np.arange(len(shard)),
        "feature": np.array([f"v{j}" for j in range(len(shard))], object),
    }
    trees = [
        posterior_tree(
            *(array[..., shard == label] for array in (loadings, mean, noise)),
            rho,
            {name: values[shard == label] for name, values in columns.items()},
        )
        for label in rng.permutation(np.unique(shard))
    ]
    link = np.where(shard[:, None] == shard, 1, rho[..., None, None])
    dense = link * (loadings.mT @ loadings) + noise[..., None] * np.eye(len(shard))
    return trees, dense * scale * scale[:, None], center + scale * mean


def made_up_posterior(seed, **settings):
    trees, dense, means = made_up_shards(seed, **settings)
    return combine_shards(trees), dense, means
