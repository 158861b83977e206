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


def timed_fit(X, clock=time.perf_counter, **settings):
    """The fitted estimator, and the seconds that it took."""
    start = clock()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = FactorCovariance(**({"random_state": 0, "progress_bar": False} | settings)).fit(X)
    return model, clock() - start


def nonzero_entries(truth, count):
    """A random sample of the truly non-zero entries above the diagonal."""
    rows, cols = np.nonzero(np.triu(truth, 1))
    chosen = np.random.default_rng(0).permutation(len(rows))[:count]
    return rows[chosen], cols[chosen]


def describe(values, digits=3):
    """The mean, with its standard error if there are several values."""

    def rounded(value, digits):
        return f"{float(f'{value:.{digits}g}'):g}"

    error = f" ± {rounded(stats.sem(values), digits - 1)}" if len(values) > 1 else ""
    return rounded(np.mean(values), digits) + error


def print_means(records, by, digits=3):
    """Each figure's mean over datasets, with its standard error."""
    print(pd.DataFrame(records).groupby(by, sort=False).agg(describe, digits).to_string(), flush=True)
