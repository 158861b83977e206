"""Coverage and test error with replicate scans that the fit must find, beside those of averaging by hand.

python -m benchmarks.robust_replicates
"""

import argparse
import itertools
import warnings

import numpy as np
import pandas as pd

from benchmarks.corpus import ONE_CHAIN
from pfr_numpyro import PartialFactorRegressor

SAMPLES, NEW, FACTORS = 40, 500, 3
RESIDUAL_SD = 0.5


def measure(seed, p, scans, share, noise):
    """``share`` of the samples have ``scans`` scans, whose noise is ``noise`` times the residual's."""
    rng = np.random.default_rng([seed, p, scans, round(100 * share), round(100 * noise)])
    scores = rng.normal(size=(SAMPLES + NEW, FACTORS))
    X = scores @ rng.normal(size=(FACTORS, p)) + RESIDUAL_SD * rng.normal(size=(SAMPLES + NEW, p))
    y = scores[:, 0] + X[:, 0] + 0.5 * rng.normal(size=SAMPLES + NEW)
    sample = rng.permutation(
        np.repeat(np.arange(SAMPLES), np.where(np.arange(SAMPLES) < share * SAMPLES, scans, 1))
    )
    rows, new = (
        part + noise * RESIDUAL_SD * rng.normal(size=part.shape) for part in (X[sample], X[SAMPLES:])
    )
    model = PartialFactorRegressor(random_state=seed, **ONE_CHAIN).fit(rows, y[sample])
    averaged = pd.DataFrame(rows).groupby(sample).mean().to_numpy()
    by_hand = PartialFactorRegressor(random_state=seed, **ONE_CHAIN).fit(averaged, y[:SAMPLES])
    (low, high), truth = model.predict_interval(new).T, y[SAMPLES:]
    return {
        "coverage": np.mean((low <= truth) & (truth <= high)),
        "mse": np.mean((model.predict(new) - truth) ** 2),
        "mse by hand": np.mean((by_hand.predict(new) - truth) ** 2),
        "samples found": model.training_outliers()["first_repeat"].nunique(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    warnings.simplefilter("ignore")
    grid = {"p": [60, 300], "scans": [2, 5], "share": [0.25, 1.0], "noise": [0.01, 0.1, 0.5]}
    cases = list(itertools.product(range(parser.parse_args().seeds), *grid.values()))
    results = pd.DataFrame(
        [measure(*case) for case in cases], pd.MultiIndex.from_tuples(cases, names=["seed", *grid])
    )
    for name in grid:
        print(results.groupby(name).mean().round(3).to_string(), end="\n\n")
    print(results.mean().round(3).to_string())
