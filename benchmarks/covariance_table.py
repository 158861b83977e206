"""The simulation of Bhattacharya and Dunson (2011): the posterior mean, the mode and banding, at n = 200.

Errors are in hundredths. As in Bhattacharya's program, they are for the standardised data: the estimate and
the true matrix are both divided by the sample standard deviations.
"""

import numpy as np
import pandas as pd

from benchmarks.covariance_common import describe, read_seeds, timed_fit
from pfr_numpyro import datasets

MEASURES = ("mean square", "mean absolute", "largest")
# For each (p, k), estimate and measure: the mean, least and greatest over 50 datasets.
PUBLISHED = {
    (100, 5): {
        "posterior mean": [(0.2, 0.1, 0.3), (1.9, 1.3, 2.5), (50.9, 38.8, 74.1)],
        "mode": [(0.2, 0.1, 0.3), (1.0, 0.6, 1.5), (44.8, 24.7, 105)],
        "banding": [(1.3, 0.9, 1.6), (3.1, 2.5, 4.9), (111, 99.8, 131)],
    },
    (500, 10): {
        "posterior mean": [(0.1, 0.02, 0.2), (0.6, 0.4, 0.9), (95.4, 50.2, 152)],
        "mode": [(0.1, 0.05, 0.3), (0.3, 0.2, 0.5), (97.7, 64.4, 162)],
        "banding": [(0.4, 0.4, 0.5), (0.6, 0.6, 0.9), (117.8, 105, 131)],
    },
    (1000, 15): {
        "posterior mean": [(0.1, 0.02, 0.4), (0.4, 0.2, 0.6), (115, 52.6, 242)],
        "mode": [(0.1, 0.05, 0.3), (0.3, 0.2, 0.5), (108, 74.7, 221)],
        "banding": [(0.3, 0.2, 0.5), (0.5, 0.4, 0.5), (115, 111, 240)],
    },
}
BANDING_SPLITS = 10


def banding(X, rng):
    """Bickel and Levina (2008): the band with which a third of the rows best predicts the rest."""
    n, p = X.shape
    lag, risk = np.abs(np.subtract.outer(np.arange(p), np.arange(p))), np.zeros(p)
    for _ in range(BANDING_SPLITS):
        few, rest = (np.cov(part.T) for part in np.split(rng.permutation(X), [n // 3]))
        risk += np.bincount(lag.ravel(), ((few - rest) ** 2 - rest**2).ravel()).cumsum()
    return np.cov(X.T) * (lag <= risk.argmin())


def estimates(X, rng):
    """By estimate and prior."""
    methods = {"posterior mean": {"num_chains": 1, "thinning": 2}, "mode": {"method": "map"}}
    return {
        (name, prior): timed_fit(X, prior=prior, **settings)[0].covariance_
        for name, settings in methods.items()
        for prior in ("paper", "default")
    } | {("banding", ""): banding(X, rng), ("sample covariance", ""): np.cov(X.T)}


def errors(p, k, seed):
    simulation = datasets.make_sparse_covariance(n_features=p, n_factors=k, random_state=seed)
    scale, found = simulation.X.std(axis=0, ddof=1), {}
    truth = simulation.covariance / np.outer(scale, scale)
    for key, estimate in estimates(simulation.X / scale, np.random.default_rng([seed, 1])).items():
        error = np.abs(estimate - truth)
        for measure, value in zip(MEASURES, ((error**2).mean(), error.mean(), error.max()), strict=True):
            found[measure, *key] = 100 * value
    return found


def table(found, published):
    """``found`` has a row for each dataset."""
    rows = {}
    for (measure, name, prior), values in found.items():
        row = {"mean": describe(values), "range": f"{values.min():.3g} to {values.max():.3g}"}
        if name in published:
            mean, least, most = published[name][MEASURES.index(measure)]
            row |= {
                "published": mean,
                "its range": f"{least} to {most}",
                "ratio": f"{values.mean() / mean:.2f}",
            }
        rows[measure, name, prior] = row
    return pd.DataFrame(rows).T.fillna("").loc[list(MEASURES)]


if __name__ == "__main__":
    seeds = read_seeds(__doc__, 50)
    for (p, k), published in PUBLISHED.items():
        found = pd.DataFrame(errors(p, k, seed) for seed in seeds)
        print(f"\np = {p}, k = {k}, {len(seeds)} datasets\n{table(found, published).to_string()}", flush=True)
