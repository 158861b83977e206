"""What the covariance benchmarks share."""

import argparse
import time
import warnings

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.covariance import ledoit_wolf

from pfr_numpyro import FactorCovariance, datasets

DESIGNS = {"sparse": datasets.make_sparse_covariance, "dense": datasets.make_dense_covariance}


def read_seeds(description, default):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int, default=default, help="how many datasets")
    return range(parser.parse_args().seeds)


def timed_fit(X, clock=time.perf_counter, **settings):
    """The fitted estimator, and the seconds that it took."""
    start = clock()
    with warnings.catch_warnings(action="ignore", category=UserWarning):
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


def ledoit_wolf_of_correlations(X):
    scale = X.std(axis=0)
    return ledoit_wolf(X / scale)[0] * np.outer(scale, scale)


def nonlinear_shrinkage_of_correlations(X):
    """The quadratic-inverse shrinkage of Ledoit and Wolf (2022), on standardised columns."""
    (n, p), scale = X.shape, X.std(axis=0, ddof=1)
    values, vectors = np.linalg.eigh(np.corrcoef(X.T))
    ratio, inverse = p / (n - 1), 1 / np.maximum(values[-min(p, n - 1) :], 1e-12)
    bandwidth, gaps = (min(ratio, 1 / ratio) ** 2 / p) ** 0.35, inverse - inverse[:, None]
    stein = (inverse / (gaps - 1j * bandwidth * inverse)).mean(axis=1)
    if p < n:
        shrunk = 1 / (inverse * np.abs(1 - ratio + ratio * stein) ** 2)
    else:
        null = np.full(p - n + 1, 1 / ((ratio - 1) * inverse.mean()))
        shrunk = np.append(null, 1 / (inverse * np.abs(stein) ** 2))
    return (vectors * shrunk * p / shrunk.sum()) @ vectors.T * np.outer(scale, scale)
