"""Check every model on a GPU against float64 on the CPU, and time it.

python -m benchmarks.gpu                        # on a GPU
python -m benchmarks.gpu --device cpu --small   # the same code without one
"""

import argparse
import itertools
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import pandas as pd
from joblib import cpu_count

from pfr_numpyro import (
    ConvergenceWarning,
    FactorCovariance,
    PartialFactorClassifier,
    PartialFactorRegressor,
    SamplingError,
    datasets,
)
from pfr_numpyro.run.diagnostics import mixing
from pfr_numpyro.run.runner import Chunk, advance, chunk_arguments, first_state, numerics

MODELS = {
    "regression": PartialFactorRegressor,
    "regression, paper's prior": partial(PartialFactorRegressor, prior="paper"),
    "nonlinear regression of spectra": partial(PartialFactorRegressor, spectrum=True, nonlinear=True),
    "classifier, with gaps": PartialFactorClassifier,
    "sparse regression": partial(PartialFactorRegressor, sparse=True),
    "sparse classifier": partial(PartialFactorClassifier, sparse=True),
    "covariance": FactorCovariance,
    "covariance in shards, with gaps": partial(FactorCovariance, n_shards=3, rho="learn"),
}
MAX_Z = 5.0


def problem(name, n, p):
    """X and y for one of ``MODELS``."""
    X, y, *_ = datasets.make_sparse_regression(n_samples=n, n_features=p, random_state=0)
    if "gaps" in name:
        X[np.random.default_rng(0).random(X.shape) < 0.02] = np.nan
    return X, y > 0 if "classifier" in name else y


def watched_draws(name, device, dtype, seed):
    """Draws of 20 predictions, or of 20 covariances, on a small problem."""
    X, y = problem(name, 40, 60)
    with jax.default_device(device):
        fitted = MODELS[name](3, thinning=2, dtype=dtype, random_state=seed, progress_bar=False).fit(X, y)
    if isinstance(fitted, FactorCovariance):
        return fitted.covariance_draws(np.arange(20), np.arange(20) ** 2 % 60)
    return fitted.idata_["posterior"]["beta"].values @ np.nan_to_num(X[:20]).T


def largest_z(draws, reference):
    """The largest difference in a mean or a spread, in Monte Carlo standard errors."""

    def estimates(values):
        statistics = np.concatenate([values, np.abs(values - values.mean((0, 1)))], axis=2).astype(float)
        return statistics.mean((0, 1)), statistics.var((0, 1)) / mixing(statistics).ess

    (first, first_variance), (second, second_variance) = estimates(draws), estimates(reference)
    return np.max(np.abs(first - second) / np.sqrt(first_variance + second_variance))


def check_models(device, names):
    """Most of the time goes to compiling, so the fits share the cores."""
    draws, reference = np.random.default_rng(0).normal(size=(2, 4, 1000, 20))
    wrong = min(largest_z(draws + 0.15, reference), largest_z(1.15 * draws, reference))
    assert largest_z(draws, reference) < MAX_Z < wrong, (
        "The comparison must notice a shift or a wrong spread."
    )
    settings = {"reference": (jax.devices("cpu")[0], "float64", 0)}
    settings |= {dtype: (device, dtype, 1) for dtype in ("float64", "float32")}
    with ThreadPoolExecutor(max(1, cpu_count() // 2)) as pool:
        fits = {
            (name, kind): pool.submit(watched_draws, name, *settings[kind])
            for name in names
            for kind in settings
        }
    z = pd.DataFrame(np.inf, names, ["float64", "float32"])
    for name, dtype in itertools.product(z.index, z.columns):
        try:
            z.loc[name, dtype] = largest_z(fits[name, dtype].result(), fits[name, "reference"].result())
        except SamplingError as error:
            print(f"{name}, {dtype}: {error}")
    return z


def milliseconds_a_sweep(name, n, p, k, dtype, sweeps):
    """For one chain, after compiling."""
    estimator = MODELS[name](k, num_chains=1, dtype=dtype, random_state=0)
    job = estimator._prepare(*problem(name, n, p)).job
    with numerics(dtype):
        chain, chunk = range(1), Chunk(0, sweeps, range(0))
        sampler, keys, state, data, counts = chunk_arguments(job, chain, first_state(job, chain), chunk)
        state = jax.block_until_ready(advance(sampler, keys, state, data, counts))[0]
        start = time.perf_counter()
        jax.block_until_ready(advance(sampler, keys, state, data, counts))
    return 1000 * (time.perf_counter() - start) / sweeps


def regression_ess_a_second(n, p):
    """The median over β, for a whole fit of four chains, warm-up included and compilation not."""
    X, y = problem("regression", n, p)
    estimator = PartialFactorRegressor(
        num_warmup=0, num_samples=1, thinning=1, random_state=0, progress_bar=False
    )
    estimator.fit(X, y)
    start = time.perf_counter()
    estimator.set_params(num_warmup=200, num_samples=300).fit(X, y)
    return estimator.diagnostics().loc["beta", "median_ess"] / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--small", action="store_true", help="time at p = 500, not 20,000")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS], metavar="NAME")
    parser.add_argument("--minutes", type=float, default=7, help="start no timing after this long")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    start = time.perf_counter()
    try:
        device = jax.devices(options.device)[0]
    except RuntimeError as error:
        parser.exit(2, f"No {options.device} works here: {error}\n")
    print(f"{device.device_kind}, {cpu_count()} CPU cores, jax {jax.__version__}", flush=True)

    z = check_models(device, options.models)
    print(f"\nLargest z against float64 on the CPU (passes under {MAX_Z})\n{z.round(1)}\n", flush=True)

    n, p, many_factors = (50, 500, 20) if options.small else (200, 20_000, 200)
    timings = {f"regression, {n} x {p}: median ESS/s of beta": partial(regression_ess_a_second, n, p)}
    for dtype in ("float64", "float32"):
        for name in sorted(options.models, key=lambda name: name != "covariance"):
            k = many_factors if name == "covariance" else 8
            measure = partial(
                milliseconds_a_sweep, name, n, p, k, dtype, 25 if options.device == "gpu" else 3
            )
            timings[f"{name}, {n} x {p}, k = {k}, {dtype}: ms a sweep"] = measure
    with jax.default_device(device):
        for title, measure in timings.items():
            in_time = time.perf_counter() - start < 60 * options.minutes
            print(f"{title:<80}{f'{measure():.2f}' if in_time else 'skipped: out of time'}", flush=True)
    print(f"\n{time.perf_counter() - start:.0f} s in all")
    parser.exit(0 if (z < MAX_Z).all(axis=None) else 1)


if __name__ == "__main__":
    main()
