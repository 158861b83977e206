"""What the covariance benchmarks share."""

import argparse
import time
import warnings

import numpy as np
import pandas as pd
from scipy import stats

from pfr_numpyro import ConvergenceWarning, FactorCovariance, datasets

DESIGNS = {"sparse": datasets.make_sparse_covariance, "dense": datasets.make_dense_covariance}


def read_seeds(description, default):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int, default=default, help="how many datasets")
    return range(parser.parse_args().seeds)


def timed_fit(X, **settings):
    """The fitted estimator, and the seconds that it took."""
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = FactorCovariance(**({"random_state": 0, "progress_bar": False} | settings)).fit(X)
    return model, time.perf_counter() - start


def nonzero_entries(truth, count):
    """A random sample of the truly non-zero entries above the diagonal."""
    rows, cols = np.nonzero(np.triu(truth, 1))
    chosen = np.random.default_rng(0).permutation(len(rows))[:count]
    return rows[chosen], cols[chosen]


def print_means(records, by, digits=3):
    """Each figure's mean over datasets, with its standard error."""

    def describe(values):
        return (
            f"{values.mean():.{digits}g} ± {stats.sem(values):.{digits - 1}g}"
            if len(values) > 1
            else f"{values.mean():.{digits}g}"
        )

    print(pd.DataFrame(records).groupby(by, sort=False).agg(describe).to_string(), flush=True)
