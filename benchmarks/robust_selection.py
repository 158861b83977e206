"""The false discovery rate and power of select(fdr=0.1), with up to three rows that are scaled or shifted.

python -m benchmarks.robust_selection
"""

import argparse
import warnings

import numpy as np
import pandas as pd

from benchmarks.corpus import ONE_CHAIN
from benchmarks.real_data import with_error
from pfr_numpyro import PartialFactorRegressor

N, P, EFFECTS = 60, 100, np.array([1.0, 0.7, 0.5, 0.4])


def measure(seed, odd):
    """Each odd row is 2 to 10 times too large, or 1 to 5 standard deviations too high in every column."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(N, P))
    y = X[:, : len(EFFECTS)] @ EFFECTS + 0.7 * rng.normal(size=N)
    for row in range(rng.integers(1, 4) * odd):
        X[row] = X[row] * rng.uniform(2, 10) if rng.random() < 0.5 else X[row] + rng.uniform(1, 5)
    model = PartialFactorRegressor(sparse=True, random_state=seed, **ONE_CHAIN).fit(X, y)
    true = model.select(fdr=0.1).index < len(EFFECTS)
    named = model.training_outliers()["outlier"].mean()
    return {
        "false share": (~true).sum() / max(len(true), 1),
        "power": true.sum() / len(EFFECTS),
        "named": named,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--datasets", type=int, default=50)
    warnings.simplefilter("ignore")
    for name, odd in {"clean": False, "odd rows": True}.items():
        results = pd.DataFrame([measure(seed, odd) for seed in range(parser.parse_args().datasets)])
        print(f"{name:<10}", *(f"{column} {with_error(results[column], 3)}" for column in results), sep="  ")
