"""The CPU time of each model's sweep, as a ratio to another checkout's in the same run.

git worktree add ../baseline COMMIT && python -m benchmarks.sweeps ../baseline
"""

import argparse
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np

REGRESSOR, CLASSIFIER, COVARIANCE = "PartialFactorRegressor", "PartialFactorClassifier", "FactorCovariance"
# The estimator, n, p, the share of gaps, and its settings.
CASES = {
    "regression, small": (REGRESSOR, 40, 30, 0, {}),
    "regression": (REGRESSOR, 100, 700, 0, {}),
    "regression, wide": (REGRESSOR, 70, 4000, 0, {}),
    "regression, tall": (REGRESSOR, 3000, 40, 0, {}),
    "regression, gaps": (REGRESSOR, 100, 700, 0.05, {}),
    "regression, no factors": (REGRESSOR, 100, 700, 0, {"n_factors": 0}),
    "regression, paper": (REGRESSOR, 100, 700, 0, {"prior": "paper"}),
    "classifier": (CLASSIFIER, 100, 700, 0, {}),
    "sparse": (REGRESSOR, 100, 700, 0, {"sparse": True}),
    "sparse, no factors": (REGRESSOR, 300, 1200, 0, {"sparse": True, "n_factors": 0}),
    "sparse, paper": (REGRESSOR, 100, 700, 0, {"sparse": True, "prior": "paper"}),
    "covariance": (COVARIANCE, 100, 2000, 0, {}),
    "covariance, shards and gaps": (COVARIANCE, 100, 2000, 0.05, {"n_shards": 4, "rho": "learn"}),
}
SECONDS = 0.6


def serve(case):
    """For each line of input, with sweeps of warm-up and a seed, print the CPU seconds of that fit."""
    import pfr_numpyro

    warnings.simplefilter("ignore")
    name, n, p, gaps, settings = CASES[case]
    X, y, *_ = pfr_numpyro.datasets.make_sparse_regression(n_samples=n, n_features=p, random_state=0)
    X[np.random.default_rng(0).random(X.shape) < gaps] = np.nan
    model = getattr(pfr_numpyro, name)(
        **{"n_factors": 8, "num_samples": 1, "num_chains": 1, "thinning": 1} | settings
    )
    for line in sys.stdin:
        sweeps, seed = map(int, line.split())
        start = time.process_time()
        model.set_params(num_warmup=sweeps, random_state=seed, progress_bar=False).fit(
            X, y > 0 if name == CLASSIFIER else y
        )
        print(time.process_time() - start, flush=True)


def compare(case, checkouts, rounds):
    """The checkouts take turns, each on one core. A fit without warm-up gives the time to subtract."""
    command, pipes = (
        [sys.executable, __file__, "--serve", case],
        {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE},
    )
    workers = [
        subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(path)}, text=True, **pipes)
        for path in checkouts
    ]

    def seconds(sweeps, seed=0):
        found = []
        for worker in workers:
            print(sweeps, seed, file=worker.stdin, flush=True)
            found.append(float(worker.stdout.readline()))
        return np.array(found)

    first, overhead = seconds(0), np.min([seconds(0) for _ in range(3)], axis=0)
    sweeps = max(int(100 * SECONDS / (seconds(100) - overhead).max()), 100)
    times = np.array([seconds(sweeps, seed) - overhead for seed in range(rounds)]) * 1000 / sweeps
    for worker in workers:
        worker.communicate()
    (theirs, ours), ratios = np.median(times, axis=0), times[:, 1] / times[:, 0]
    ratio = f"{np.median(ratios):.2f} ± {ratios.std() / rounds**0.5:.2f}"
    compiling = f"first fit {first[0]:.1f}, {first[1]:.1f} s"
    print(f"{case:<30}{theirs:8.3f}{ours:8.3f} ms  ratio {ratio}  {compiling}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("baseline", type=Path, nargs="?")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[*CASES], metavar="NAME")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.serve)
    elif options.baseline is None:
        parser.error("Give the folder of the checkout to compare with.")
    else:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        for case in options.cases:
            compare(
                case, [options.baseline.resolve(), Path(__file__).resolve().parent.parent], options.rounds
            )
