"""A sweep's time against its unavoidable work, and a whole fit's peak memory. Each size gets a new process.

The unavoidable work is four matrix products (two with X, two with k x k matrices), and one normal and one
Gamma(2) for each loading, drawn by the package's own fast generator.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

from benchmarks.covariance_common import timed_fit
from pfr_numpyro import FactorCovariance, datasets
from pfr_numpyro.core.random import fast_key
from pfr_numpyro.core.stream import with_stream
from pfr_numpyro.run import runner

SIZES = [
    (100, 10_000, 100),
    (200, 20_000, 200),
    (100, 12_500, 8),
    (100, 25_000, 8),
    (100, 50_000, 8),
    (100, 100_000, 8),
]
SWEEPS = 4


def unavoidable_work(X, loadings, scores, gram, keys):
    def work(stream, loadings):
        normal, uniforms = stream.normal(*loadings.shape), stream.uniform(2, *loadings.shape)
        projected, information = X @ loadings.T, loadings @ loadings.T
        products = (scores + 1e-9 * projected.T) @ X + (gram + 1e-9 * information) @ loadings
        return 1e-9 * products + normal * uniforms[0] * uniforms[1], None

    return jax.lax.scan(lambda loadings, key: with_stream(work, fast_key(key), loadings), loadings, keys)[0]


def least_milliseconds(function, *arguments):
    times = []
    for _ in range(4):
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        times.append(time.perf_counter() - start)
    return 1000 * min(times) / SWEEPS


def measure(n, p, k, whole_fit):
    X = datasets.make_dense_covariance(n_samples=n, n_features=p, n_factors=k, random_state=0).X
    if whole_fit:
        # Fewer sweeps than the default, but enough draws to fill the default memory for them.
        samples = int(np.ceil(2**30 / (4 * 4 * p * (k + 2)))) - 1
        model, seconds = timed_fit(X, n_factors=k, num_warmup=10, num_samples=samples, thinning=1)
        model.covariance_draws([0], [1])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        return f"4 chains of {10 + samples} sweeps in {seconds:.0f} s, peak {peak:.2f} GiB"
    job = FactorCovariance(k, num_chains=1)._prepare(X).job
    with runner.numerics("float64"):
        state = jax.device_put(runner.first_state(job, range(1)))
        arguments = runner.chunk_arguments(job, range(1), state, runner.Chunk(0, SWEEPS, range(0)))
        sweep = least_milliseconds(runner.advance, *arguments)
        arrays = (
            X,
            np.ones((k, p)),
            np.ones((k, n)),
            np.eye(k),
            np.ones((SWEEPS, 2), np.uint32).cumsum(0, np.uint32),
        )
        floor = least_milliseconds(jax.jit(unavoidable_work), *jax.device_put(arrays))
    return f"{sweep:.1f} ms a sweep, {floor:.1f} ms unavoidable, ratio {sweep / floor:.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", action="store_true", help="run whole fits of the three largest sizes")
    memory = parser.parse_args().memory
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for n, p, k in [*SIZES[:2], SIZES[-1]] if memory else SIZES:
            print(f"n = {n}, p = {p}, k = {k}: {pool.submit(measure, n, p, k, memory).result()}", flush=True)
