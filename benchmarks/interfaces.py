"""CPU seconds of every public feature, on a small table and on one ten times the usual width.

python -m benchmarks.interfaces regressor    # or sparse, classifier, covariance: a fit, then each method
python -m benchmarks.interfaces commands     # imports, and each pfr command
python -m benchmarks.interfaces overhead     # what follows the sampling, where its share is greatest

Pin it to one core, as with ``taskset -c 0``: idle threads otherwise count as work.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from benchmarks.timing import seconds
from pfr_numpyro import (
    FactorCovariance,
    PartialFactorClassifier,
    PartialFactorRegressor,
    datasets,
    load,
    plots,
)
from pfr_numpyro.run.runner import run_chains

# Training rows, columns and new rows.
SIZES = {"small": (40, 150, 100), "large": (60, 4000, 1000)}
# Few rows make a sweep cheap, and leave the draws as large.
WIDE = (20, 10_000, 0)
# The defaults, except that a run is never lengthened, which would flatter the overhead's share.
ESTIMATORS = {
    "regressor": partial(PartialFactorRegressor, num_samples=200),
    "sparse": partial(PartialFactorRegressor, sparse=True, num_samples=500),
    "classifier": partial(PartialFactorClassifier, num_samples=200),
    "covariance": partial(FactorCovariance, thinning=2),
}
CONFIG = """
model = "partial_factor"
output = "out"
data = { path = "data.csv", response = "y" }
estimator = { random_state = 0, num_samples = 200 }
compute = { cache = "cache" }
"""


def problem(kind, n, p, new_rows):
    """Training X and y, then new ones."""
    truth = datasets.make_sparse_regression(n_samples=n + new_rows, n_features=p, random_state=0)
    X, y = pd.DataFrame(truth.X).add_prefix("x"), truth.y > 0 if kind == "classifier" else truth.y
    return X[:n], y[:n], X[n:], y[n:]


def time_fit(kind, X, y):
    """A fit after compilation, and the share of it that comes after a run of the sampler."""
    make = partial(ESTIMATORS[kind], random_state=0, progress_bar=False)
    compiling = seconds(lambda: make(num_samples=2, num_chains=1).fit(X, y))
    model, spans = make(), []

    def timed_run(*arguments, **options):
        start = time.process_time()
        run = run_chains(*arguments, **options)
        spans.append((start, time.process_time()))
        return run

    caller = "covariance.chains" if kind == "covariance" else "estimators.regression_sampling"
    with mock.patch(f"pfr_numpyro.{caller}.run_chains", timed_run):
        whole = seconds(lambda: model.fit(X, y))
        after = time.process_time() - spans[0][0] - sum(stop - start for start, stop in spans)
    return model, {
        "compile, with one warm-up": compiling,
        "fit": whole,
        "diagnostics and tree, %": 100 * after / whole,
    }


def render(plot, *arguments):
    figure = plot(*arguments)
    figure.savefig(io.BytesIO())
    plt.close(figure)


def methods(kind, model, X, y, path):
    gapped = X.mask(np.random.default_rng(0).random(X.shape) < 0.02)
    actions = {
        "summary": model.summary,
        "notebook display": model._repr_mimebundle_,
        "alignment": lambda: model.loadings_,
        "transform": lambda: model.transform(X),
        "transform, gaps": lambda: model.transform(gapped),
        "save": lambda: model.save(path),
        "load": lambda: load(path),
    }
    pictures = {name: () for name in ("loadings", "correlations", "variance_explained", "trace", "ranks")}
    pictures |= {"scores": (X,), "outliers": (X,)}
    if kind == "covariance":
        weights = np.ones(X.shape[1])
        pictures["n_factors"] = ()
        actions |= {
            "outlier distances": lambda: model.mahalanobis(X),
            "score, gaps": lambda: model.score(gapped),
            "factor_summary": model.factor_summary,
            "portfolio variance draws": lambda: model.posterior_.portfolio_variance_draws(weights),
            "regression draws": lambda: model.regression_draws(0),
            "dense covariance": lambda: model.covariance_,
        }
    else:
        spread = model.predict_proba if kind == "classifier" else model.predict_interval
        pictures |= {"coefficients": (), "predictions": (X, y)}
        actions |= {
            "outlier distances": lambda: model.outlier_distances(X),
            "predict": lambda: model.predict(X),
            "predict, gaps": lambda: model.predict(gapped),
            "intervals or probabilities": lambda: spread(X),
            "LOO": lambda: az.loo(model.idata_),
        }
    if kind == "sparse":
        pictures |= {"inclusion": (), "n_factors": ()}
        actions |= {"select": model.select, "factor_summary": model.factor_summary}
    return actions | {
        f"plots.{name}": partial(render, getattr(plots, name), model, *more)
        for name, more in pictures.items()
    }


def time_estimator(kind, size, folder):
    X, y, X_new, y_new = problem(kind, *size)
    model, found = time_fit(kind, X, y)
    actions = methods(kind, model, X_new, y_new, folder / "model.nc")
    return found | {name: seconds(action) for name, action in actions.items()}


def time_commands(size, folder):
    X, y, X_new, _ = problem("regressor", *size)
    X.assign(y=y).to_csv(folder / "data.csv", index=False)
    X_new.to_csv(folder / "new.csv", index=False)
    (folder / "config.toml").write_text(CONFIG)
    commands = ["check config.toml", "run config.toml", "predict out/model.nc new.csv"]
    scripts = []
    if size == SIZES["small"]:
        commands += ["--help", "demo"]
        scripts = ["import pfr_numpyro", *(f"from pfr_numpyro import {name}" for name in ("load", "plots"))]
    calls = {script: ["-c", script] for script in scripts}
    calls |= {f"pfr {command}": ["-m", "pfr_numpyro.cli", *command.split()] for command in commands}
    environment = os.environ | {"XDG_CACHE_HOME": str(folder)}
    run = partial(subprocess.run, cwd=folder, env=environment, check=True, capture_output=True)
    return {name: seconds(partial(run, [sys.executable, *call])) for name, call in calls.items()}


def measure(part):
    if part == "overhead":
        return {
            kind: time_fit(kind, *problem(kind, *WIDE)[:2])[1] for kind in ESTIMATORS if kind != "classifier"
        }
    found = {}
    for name, size in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            timer = time_commands if part == "commands" else partial(time_estimator, part)
            found[name] = timer(size, Path(folder))
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=[*ESTIMATORS, "commands", "overhead"])
    warnings.simplefilter("ignore")
    for part in parser.parse_args().parts:
        print(
            part,
            pd.DataFrame(measure(part)).to_string(float_format="{:.2f}".format, na_rep=""),
            sep="\n",
            flush=True,
        )
