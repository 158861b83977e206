"""Test error and coverage on the corpus, beside the tuned baselines.

python -m benchmarks.corpus_accuracy FOLDER [--response 1 | --classes] [--quick] [--out FILE]

A score is the mean test MSE over the splits, divided by the least of ridge, lasso, PLS and PCR.
Processes with different --tasks may share one --out, and a last run without --tasks then reports on all.
The file does not record the estimator's settings, so give each choice of them its own.
"""

import ast
import sys
import time
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.corpus import (
    LINEAR_BASELINES,
    ONE_CHAIN,
    Records,
    geometric_mean,
    has_row,
    least_linear_mse,
    split_task,
)
from benchmarks.corpus_baselines import baseline_table, held_out_loss, mean_losses, read_tasks, task_parser
from pfr_numpyro import PartialFactorClassifier, PartialFactorRegressor

RIVALS = [*LINEAR_BASELINES, "pls_preprocessed", "kernel_ridge", "extra_trees"]
COLUMNS = ["task", "seed", "mse", "coverage", "seconds", "log_loss"]


def setting(text):
    """KEY=VALUE, where the value is a Python literal or else a word."""
    key, value = text.split("=", 1)
    try:
        return key, ast.literal_eval(value)
    except ValueError, SyntaxError:
        return key, value


def fitting_parser(description):
    parser = task_parser(description)
    parser.add_argument("--set", type=setting, nargs="+", action="extend", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, metavar="FILE", help="a CSV of the fits; those in it are skipped")
    return parser


def measure(task, seed, settings, classes):
    X, y, X_test, y_test = split_task(task.X, task.y, seed)
    estimator = PartialFactorClassifier if classes else PartialFactorRegressor
    start = time.perf_counter()
    model = estimator(**{"random_state": seed, "progress_bar": False} | settings).fit(X, y)
    result = {"seconds": round(time.perf_counter() - start, 2)} | held_out_loss(
        model, X_test, y_test, classes
    )
    if not classes:
        low, high = model.predict_interval(X_test, 0.9).T
        result["coverage"] = np.mean((low <= y_test) & (y_test <= high))
    return result


def print_markdown(table, title):
    def cell(column, value):
        digits = {"tasks": 0, "seconds": 1}.get(column, 3)
        return "" if np.isnan(value) else f"{value:.{digits}f}"

    rows = [[name, *(cell(*item) for item in row.items())] for name, row in table.iterrows()]
    for cells in [[title, *table], ["---"] * (1 + table.shape[1]), *rows]:
        print("|", " | ".join(cells), "|")
    print()


def report_regression(ours, baselines, fields):
    mse = mean_losses(baselines, "mse").filter(RIVALS).reindex(ours.index)
    mse.insert(0, "ours", ours["mse"])
    scores = mse.div(least_linear_mse(baselines)[ours.index], axis=0)
    print_markdown(ours.assign(score=scores["ours"])[["score", "coverage", "seconds"]], "task")
    # A baseline is shown only where it has every task, or the means could not be compared.
    means = {
        name: {"tasks": len(part), **geometric_mean(part.dropna(axis=1))}
        for name, part in [("all", scores), *scores.groupby(fields)]
    }
    print_markdown(pd.DataFrame(means).T.filter(["tasks", *scores]), "geometric mean")
    score, coverage = scores["ours"], ours["coverage"]
    print(f"The worst score is {score.max():.3f}, on {score.idxmax()}.")
    print(f"90% intervals cover {coverage.mean():.1%} in the mean over tasks.")
    print(f"The least coverage is {coverage.min():.1%}, on {coverage.idxmin()}.")


def report_classes(ours, baselines):
    ridge = mean_losses(baselines, "log_loss")["logistic_ridge"][ours.index]
    table = pd.DataFrame({"log loss": ours["log_loss"], "logistic ridge": ridge, "seconds": ours["seconds"]})
    table.loc["total"] = table.sum()
    table.insert(2, "ratio", table["log loss"] / table["logistic ridge"])
    print_markdown(table, "set")


if __name__ == "__main__":
    parser = fitting_parser(__doc__)
    parser.add_argument("--quick", action="store_true", help="one short chain")
    parser.add_argument("--nonlinear", action="store_true", help="fit with nonlinear=True")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    settings = (ONE_CHAIN if options.quick else {}) | ({"nonlinear": True} if options.nonlinear else {})
    settings |= dict(options.set)
    tasks, fits = read_tasks(options), Records(options.out, COLUMNS)
    baselines = baseline_table(options, tasks)
    for name, seed in product(tasks, range(options.seeds)):
        if not has_row(fits.table(), task=name, seed=seed):
            fits.add(task=name, seed=seed, **measure(tasks[name], seed, settings, options.classes))
            print(*fits.rows[-1].values(), file=sys.stderr, flush=True)
    done = fits.table().query("seed < @options.seeds").drop_duplicates(["task", "seed"])
    ours = done.groupby("task").mean().loc[[*tasks]]
    if options.classes:
        report_classes(ours, baselines)
    else:
        report_regression(ours, baselines, {name: task.field for name, task in tasks.items()})
