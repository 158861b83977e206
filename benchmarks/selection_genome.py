"""Five direct effects among 20,000 correlated predictors and 200 samples, and the cost of a sweep."""

import argparse
import resource
import time
import warnings

import numpy as np

from pfr_numpyro import PartialFactorRegressor, datasets


def simulate(p):
    return datasets.make_sparse_regression(n_samples=200, n_features=p, n_factors=5, random_state=1)


def two_seeds(num_samples):
    truth, results = simulate(20_000), []
    for seed in (0, 1):
        start = time.process_time()
        model = PartialFactorRegressor(
            sparse=True, num_warmup=num_samples // 2, num_samples=num_samples, random_state=seed
        ).fit(truth.X, truth.y)
        direct, selected = model.direct_inclusion_probability_, model.select(direct=True).index
        print(
            f"seed {seed}: P(λ ≠ 0) at least {direct[truth.relevant].min():.3f} for the five, at most "
            f"{direct[~truth.relevant].max():.3f} otherwise; selects {truth.relevant[selected].sum()} true "
            f"of {len(selected)}; {time.process_time() - start:.0f} CPU seconds",
            flush=True,
        )
        results.append([model.inclusion_probability_, direct])
        del model
    print("greatest difference in P(β ≠ 0) and P(λ ≠ 0):", np.ptp(results, axis=0).max(1).round(3))
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")


def sweep_milliseconds(truth, sparse, sweeps):
    """From two fits that differ by ``sweeps`` sweeps of warm-up, after one that compiles."""
    seconds = []
    for warmup in (0, 20, 20 + sweeps):
        model = PartialFactorRegressor(
            sparse=sparse, num_warmup=warmup, num_samples=2, num_chains=1, random_state=0
        )
        start = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):
            model.fit(truth.X, truth.y)
        seconds.append(time.perf_counter() - start)
    return 1000 * (seconds[2] - seconds[1]) / sweeps


def sweep_costs():
    for p in (2_500, 10_000, 20_000):
        dense, sparse = (sweep_milliseconds(simulate(p), sparse, 2_000_000 // p) for sparse in (False, True))
        print(
            f"{p}: {sparse:.1f} ms, {1000 * sparse / p:.2f} µs a predictor, {sparse / dense:.2f} of dense",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["seeds", "sweeps"])
    parser.add_argument("--num-samples", type=int, default=1000, help="after half as many sweeps of warm-up")
    arguments = parser.parse_args()
    two_seeds(arguments.num_samples) if arguments.part == "seeds" else sweep_costs()
