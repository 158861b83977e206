"""Time a sweep and peak memory as p and n grow. Each size runs in a new process."""

import multiprocessing
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

from pfr_numpyro import PartialFactorRegressor, datasets

SIZES = [(100, 500), (100, 5_000), (100, 50_000), (1_000, 50), (10_000, 50)]
CHAINS = 2


def measure(n, p):
    """Milliseconds for one sweep of one chain, with a chain on each of two cores, and GiB in all."""
    truth = datasets.make_sparse_regression(n_samples=n, n_features=p, random_state=0)
    sweeps, seconds = max(50, min(1000, 5 * 10**7 // (n * p))), []
    for warmup in (0, 0, sweeps):
        model = PartialFactorRegressor(num_warmup=warmup, num_samples=10, num_chains=CHAINS, random_state=0)
        start = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):
            model.fit(truth.X, truth.y)
        seconds.append(time.perf_counter() - start)
    return 1000 * (seconds[2] - seconds[1]) / sweeps, resource.getrusage(
        resource.RUSAGE_SELF
    ).ru_maxrss / 2**20


if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for n, p in SIZES:
            sweep, peak = pool.submit(measure, n, p).result()
            print(
                f"{n} x {p}: {sweep:.2f} ms a sweep, {1e6 * sweep / (n * p):.1f} ns a cell, {peak:.2f} GiB",
                flush=True,
            )
