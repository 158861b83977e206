"""Test error on the corpus with errors planted in the training rows, and the cost of robustness without.

python -m benchmarks.robust_errors FOLDER
"""

import warnings

import numpy as np
import pandas as pd

from benchmarks.corpus import (
    ONE_CHAIN,
    best_baseline,
    corpus_parser,
    geometric_mean,
    read_task,
    split_task,
    task_names,
)
from pfr_numpyro import PartialFactorRegressor


def nothing(X, y, rng):
    return []


def mistype(X, y, rng):
    """One response is 8 standard deviations off."""
    rows = rng.choice(len(y), 1)
    y[rows] += rng.choice([-8, 8]) * y.std()
    return rows


def swap(X, y, rng):
    """Two responses, drawn at random, change places."""
    rows = rng.choice(len(y), 2, replace=False)
    y[rows] = y[rows[::-1]]
    return rows


def spike(X, y, rng):
    """One to three cells of the column that follows y most closely are 100 to 900 standard deviations off."""
    column = pd.DataFrame(X).corrwith(pd.Series(y)).abs().idxmax()
    rows = rng.choice(np.flatnonzero(~np.isnan(X[:, column])), rng.integers(1, 4), replace=False)
    spread = np.nanstd(X[:, column])
    X[rows, column] += rng.choice([-1, 1], len(rows)) * rng.uniform(100, 900, len(rows)) * spread
    return rows


def scale(X, y, rng):
    """Two rows are ten times too large."""
    rows = rng.choice(len(y), 2, replace=False)
    X[rows] *= 10
    return rows


ERRORS = {"mistyped": mistype, "swapped": swap, "cells": spike, "scaled": scale}
CASES = {"plain": nothing, "clean": nothing, **ERRORS}


def measure(task, number, seed, case):
    X, y, X_test, y_test = (np.array(part, float) for part in split_task(*task, seed))
    rows = CASES[case](X, y, np.random.default_rng([number, seed]))
    model = PartialFactorRegressor(robust=case != "plain", random_state=seed, **ONE_CHAIN).fit(X, y)
    named, (low, high) = model.training_outliers()["outlier"].to_numpy(), model.predict_interval(X_test).T
    return {
        "mse": np.mean((model.predict(X_test) - y_test) ** 2),
        "coverage": np.mean((low <= y_test) & (y_test <= high)),
        "planted": len(rows),
        "found": named[rows].sum(),
        "named": named.mean(),
    }


def report(results, baseline):
    by_task = results.groupby(["task", "case"]).mean().unstack()
    ratios = by_task["mse"].div(by_task["mse", "clean"], axis=0).drop(columns="clean")
    ratios["score"] = by_task["mse", "clean"] / baseline
    print("\nTest MSE over the clean robust fit's, and that fit's score")
    overall = {"geometric mean": geometric_mean(ratios), "median": ratios.median(), "worst": ratios.max()}
    shown = ratios.assign(named=by_task["named", "clean"], coverage=by_task["coverage", "clean"])
    print(pd.concat([shown, pd.DataFrame(overall).T]).round(3).to_string(na_rep=""))
    by_case = results.groupby("case").agg(
        {"planted": "sum", "found": "sum", "named": "mean", "coverage": "mean"}
    )
    print(by_case.round(3).to_string())


if __name__ == "__main__":
    parser = corpus_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[*CASES])
    options, results = parser.parse_args(), []
    warnings.simplefilter("ignore")
    for name in task_names(options):
        task, number = read_task(options.folder, name), sum(name.encode())
        for seed in range(options.seeds):
            for case in dict.fromkeys(["clean", *options.cases]):
                results.append({"task": name, "case": case, **measure(task, number, seed, case)})
                print(seed, *results[-1].values(), flush=True)
    report(pd.DataFrame(results), best_baseline(options.folder, options.seeds))
