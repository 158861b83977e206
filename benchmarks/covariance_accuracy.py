"""Error, coverage and the number of factors at n = 200, p = 1000 and k = 15."""

import argparse

import numpy as np
import pandas as pd

from benchmarks.covariance_common import (
    DESIGNS,
    ledoit_wolf_of_correlations,
    nonlinear_shrinkage_of_correlations,
    nonzero_entries,
    print_means,
    timed_fit,
)
from pfr_numpyro.datasets.covariance import CovarianceSimulation

CORRELATION = 0.4


def correlated(size):
    """The sparse design, in which the first ``size`` factors correlate with each other."""

    def make(random_state):
        _, loadings, noise = DESIGNS["sparse"](random_state=random_state)
        (p, k), rng = loadings.shape, np.random.default_rng([1, random_state])
        between = np.eye(k)
        between[:size, :size] = CORRELATION + (1 - CORRELATION) * np.eye(size)
        loadings = loadings @ np.linalg.cholesky(between)
        X = rng.standard_normal((200, k)) @ loadings.T + rng.standard_normal((200, p)) * np.sqrt(noise)
        return CovarianceSimulation(X, loadings, noise)

    return make


def measure(simulation, n_shards, num_chains):
    X, truth = simulation.X, simulation.covariance
    model, _ = timed_fit(X, n_shards=n_shards, num_chains=num_chains, thinning=1)
    estimates = model.covariance_, nonlinear_shrinkage_of_correlations(X), ledoit_wolf_of_correlations(X)
    ours, nonlinear, baseline = (np.linalg.norm(estimate - truth) for estimate in estimates)
    rows, cols = nonzero_entries(truth, 2000)
    _, lower, upper = model.posterior_.entries(rows, cols, 0.95)
    covered = (lower < truth[rows, cols]) & (truth[rows, cols] < upper)
    variances = np.diag(truth)
    significant = np.abs(truth[rows, cols]) > 2 * np.sqrt(variances[rows] * variances[cols] / len(X))
    return {
        "error": ours / baseline,
        "of nonlinear shrinkage": nonlinear / baseline,
        "coverage": covered.mean(),
        "of significant entries": covered[significant].mean(),
        "n_factors_": model.n_factors_,
    }


if __name__ == "__main__":
    designs = DESIGNS | {"two-correlated": correlated(2), "all-correlated": correlated(15)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=7, help="how many datasets")
    parser.add_argument("--designs", nargs="+", default=list(designs), choices=list(designs))
    parser.add_argument("--shards", type=int, default=1)
    parser.add_argument("--chains", type=int, default=2)
    arguments, records = parser.parse_args(), []
    for design in arguments.designs:
        for seed in range(arguments.seeds):
            found = measure(designs[design](random_state=seed), arguments.shards, arguments.chains)
            records.append({"design": design, **found})
            print(design, seed, *(f"{value:.3g}" for value in found.values()), flush=True)
    print_means(records, "design")
    print("The worst error:", pd.DataFrame(records).groupby("design")["error"].max().round(3).to_dict())
