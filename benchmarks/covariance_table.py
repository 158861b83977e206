"""The simulation of Bhattacharya and Dunson (2011): the posterior mean, the mode and banding, at n = 200.

Banding (Bickel and Levina 2008) gets the bandwidth that is best against the true matrix.
"""

import numpy as np

from benchmarks.covariance_common import print_means, read_seeds, timed_fit
from pfr_numpyro import datasets

SIZES = [(100, 5), (500, 10), (1000, 15)]


def best_banding(X, truth):
    sample, lag = np.cov(X.T), np.abs(np.subtract.outer(*[np.arange(len(truth))] * 2))
    cost_of_each_lag = np.bincount(lag.ravel(), ((sample - truth) ** 2 - truth**2).ravel())
    return sample * (lag <= cost_of_each_lag.cumsum().argmin())


def estimates(simulation):
    X, short = simulation.X, {"num_chains": 1, "thinning": 2}
    return {
        "default prior": timed_fit(X, **short)[0].covariance_,
        "published prior": timed_fit(X, prior="paper", **short)[0].covariance_,
        "mode": timed_fit(X, method="map")[0].covariance_,
        "banding": best_banding(X, simulation.covariance),
        "sample covariance": np.cov(X.T),
    }


if __name__ == "__main__":
    records, seeds = [], read_seeds(__doc__, 3)
    for p, k in SIZES:
        for seed in seeds:
            simulation = datasets.make_sparse_covariance(n_features=p, n_factors=k, random_state=seed)
            for name, estimate in estimates(simulation).items():
                error = np.abs(estimate - simulation.covariance)
                figures = {
                    "mean square": (error**2).mean(),
                    "mean absolute": error.mean(),
                    "largest": error.max(),
                }
                records.append({"p": p, "estimate": name, **figures})
    print_means(records, ["p", "estimate"], digits=2)
