"""Minimum-variance portfolios on fat-tailed returns (n = 125, p = 300), and rolling refits.

Risk is the portfolio's true standard deviation, which is what a long enough future would realise.
"""

import gc

import numpy as np
import psutil
from sklearn.covariance import ledoit_wolf

from benchmarks.covariance_common import print_means, read_seeds, timed_fit
from pfr_numpyro import datasets
from pfr_numpyro.run.runner import advance

WINDOW, STEP, REFITS = 125, 21, 10


def risks(simulation):
    truth, X, ones = simulation.covariance, simulation.X, np.ones(simulation.X.shape[1])

    def risk(direction):
        return np.sqrt(direction @ truth @ direction) / direction.sum()

    directions = {
        "posterior mean": timed_fit(X)[0].posterior_.solve(ones),
        "mode": timed_fit(X, method="map")[0].posterior_.solve(ones),
        "true covariance": np.linalg.solve(truth, ones),
    }
    baseline = risk(np.linalg.solve(ledoit_wolf(X)[0], ones))
    return [
        {"estimate": name, "risk / Ledoit-Wolf": risk(weights) / baseline}
        for name, weights in directions.items()
    ]


if __name__ == "__main__":
    seeds = read_seeds(__doc__, 6)
    returns = datasets.make_returns(n_samples=WINDOW + STEP * REFITS, random_state=0).X
    for start in range(0, STEP * REFITS, STEP):
        _, seconds = timed_fit(returns[start : start + WINDOW], thinning=2)
        gc.collect()
        resident = psutil.Process().memory_info().rss / 2**20
        print(f"day {start}: {seconds:.1f} s, {advance._cache_size()} sweeps compiled, {resident:.0f} MiB")
    print_means(
        [row for seed in seeds for row in risks(datasets.make_returns(random_state=seed))], "estimate"
    )
