"""What batch runs cost and survive.

python -m benchmarks.batch kills      # signals at random moments, and full disks
python -m benchmarks.batch overhead   # checkpoints and streaming, against draws kept in memory
python -m benchmarks.batch memory     # peak memory against the run's length, and pfr check's estimate
python -m benchmarks.batch start      # --help, a config error, and a run with a cold and a warm cache
python -m benchmarks.batch tables     # reading time against the number of columns
"""

import argparse
import itertools
import json
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import xarray as xr

from pfr_numpyro import ConvergenceWarning, FactorCovariance, PartialFactorRegressor, datasets, load
from pfr_numpyro.cli.config_file import load_config
from pfr_numpyro.cli.samples import read_samples
from pfr_numpyro.run.checkpoints import checkpoints

PFR = [sys.executable, "-m", "pfr_numpyro.cli"]
CONFIG = """
model = "partial_factor"
output = "out"
data = { path = "data.npy", response = 0 }
estimator = { random_state = 1, thinning = 1 }
compute = { cache = "cache" }
"""


def project(folder, n, p, *assignments):
    """Write a table and a config, and return the arguments that name them."""
    X, y, *_ = datasets.make_sparse_regression(n_samples=n, n_features=p, random_state=0)
    np.save(folder / "data.npy", np.column_stack([y, X]))
    (folder / "config.toml").write_text(CONFIG)
    return [str(folder / "config.toml"), *(f"--set={assignment}" for assignment in assignments)]


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def pfr(*arguments, check=True, **options):
    return subprocess.run(
        [*PFR, *map(str, arguments)], capture_output=True, text=True, check=check, **options
    )


def assert_same_results(folder, reference):
    xr.testing.assert_identical(load(folder / "model.nc").idata_, load(reference / "model.nc").idata_)
    for table in reference.glob("*.csv"):
        assert (folder / table.name).read_bytes() == table.read_bytes(), table.name


def kills(folder, count=20):
    """Signals come a random while after a random line of the log. Each run that finishes is compared."""
    settings = ("evaluation.folds=2", "compute.checkpoint_seconds=0.02", "estimator.num_chains=2")
    run = ["run", *project(folder, 40, 150, *settings)]
    reference, out = folder / "unbroken", folder / "out"
    length = len(pfr(*run, "-o", reference).stderr.splitlines())
    rng, landed, attempts = np.random.default_rng(0), [], []

    def finish():
        pfr(*run)
        assert_same_results(out, reference)
        attempts.append(json.loads((out / "run.json").read_text())["attempts"])
        shutil.rmtree(out)

    while len(landed) < count:
        sign = (signal.SIGKILL, signal.SIGTERM)[len(landed) % 2]
        with subprocess.Popen(
            [*PFR, *run], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as process:
            log = "".join(itertools.islice(process.stderr, rng.integers(length // 3)))
            time.sleep(rng.uniform(0, 0.1))
            process.send_signal(sign)
            log += process.stderr.read()
        if process.returncode == 0:
            finish()
        else:
            assert process.returncode in (-sign, 128 + sign), log
            landed.append("Checkpoint" in log)
    finish()
    print(f"{count} kills, half SIGKILL and half SIGTERM, {sum(landed)} of them after sampling had begun")
    print(f"{len(attempts)} runs, of {attempts} attempts, all gave the unbroken run's draws and tables")

    size = (reference / "model.nc").stat().st_size
    for limit in (2**9, size // 10, size - 2**12):
        limited = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (limit, limit))
        failed = pfr(*run, check=False, preexec_fn=limited)
        print(f"Files limited to {limit} bytes: exit {failed.returncode}, {failed.stderr.splitlines()[-1]}")
        assert failed.returncode == 1
    finish()
    print("Without the limit, the same command gave the unbroken run's draws and tables")


def overhead(folder, repeats=3):
    """Whole fits without compilation, in turn with and without checkpoints. The best time of each counts."""
    warnings.simplefilter("ignore", ConvergenceWarning)
    cases = {
        "regression, 60 x 400": (PartialFactorRegressor(thinning=1), 60, 400),
        "regression, 100 x 5000": (
            PartialFactorRegressor(num_warmup=100, num_samples=200, thinning=1),
            100,
            5000,
        ),
        "covariance, 100 x 1000": (FactorCovariance(), 100, 1000),
    }
    for title, (estimator, n, p) in cases.items():
        X, y, *_ = datasets.make_sparse_regression(n_samples=n, n_features=p, random_state=0)
        fit = partial(estimator.set_params(random_state=0, progress_bar=False).fit, X, y)
        times = np.empty((repeats, 2))
        for repeat, streamed in np.ndindex(times.shape):
            with checkpoints(folder / f"{title} {repeat}", 30) if streamed else nullcontext():
                times[repeat, streamed] = seconds(fit)
        plain, streaming = times.min(axis=0)
        print(f"{title}: {plain:.2f} s in memory, {streaming:.2f} s streamed, {streaming / plain - 1:+.1%}")


def memory(folder):
    """Private memory leaves out the mapped files of draws, which the system takes back when it needs to."""
    arguments = project(
        folder, 20, 5000, "estimator.num_warmup=50", "estimator.num_chains=2", "estimator.n_factors=2"
    )
    print(re.search("memory .*", pfr("check", *arguments).stdout)[0])
    for draws in (500, 4000):
        command = [*PFR, "run", *arguments, f"--set=estimator.num_samples={draws}", "--overwrite"]
        private = resident = 0
        with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None:
                now = process.memory_info()
                private, resident = max(private, now.rss - now.shared), max(resident, now.rss)
                time.sleep(0.01)
        assert process.returncode == 0
        sizes = (size / 2**20 for size in ((folder / "out/model.nc").stat().st_size, private, resident))
        print(
            "{} draws a chain: model {:.0f} MiB, private {:.0f} MiB, resident {:.0f} MiB".format(
                draws, *sizes
            )
        )


def start(folder):
    arguments = project(folder, 60, 400)
    commands = {
        "pfr --help": ["--help"],
        "a config error": ["run", *arguments, "--set=estimator.n_factor=3"],
        "60 x 400, cold cache": ["run", *arguments],
        "60 x 400, warm cache": ["run", *arguments, "--overwrite"],
    }
    for title, command in commands.items():
        print(f"{title}: {seconds(partial(pfr, *command, check='error' not in title)):.2f} s")


def tables(folder, n=50):
    for p in (10_000, 100_000):
        config, *_ = project(folder, n, p)
        frame = pd.DataFrame(np.load(folder / "data.npy").round(4))
        frame.to_parquet(folder / "data.parquet")
        np.savetxt(folder / "data.csv", frame, "%.4f", ",", header=",".join(map(str, frame)), comments="")
        for name in ("data.csv", "data.parquet", "data.npy"):
            read = partial(read_samples, load_config(Path(config), {"data.path": str(folder / name)}))
            print(f"{n} x {p}, {name}: {seconds(read):.2f} s")


def main():
    parts = {part.__name__: part for part in (kills, overhead, memory, start, tables)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    with tempfile.TemporaryDirectory() as folder:
        parts[parser.parse_args().part](Path(folder))


if __name__ == "__main__":
    main()
