"""The corpus's tasks, and the tuned baselines' test errors on those that its baselines.csv lacks.

python -m benchmarks.corpus_baselines FOLDER --response 1 --baselines FILE
python -m benchmarks.corpus_baselines FOLDER --classes --baselines FILE
"""

import warnings
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.metrics import log_loss, mean_squared_error

from benchmarks.corpus import Records, corpus_parser, has_row, read_index, read_task, split_task, task_names
from benchmarks.regression_table import TUNED
from pfr_numpyro.estimators.baselines import fit_logistic_ridge

LINEAR = {name.lower(): fit for name, fit in TUNED.items()}
LOGISTIC = {"logistic_ridge": partial(fit_logistic_ridge, scoring="neg_log_loss", decades=10)}


class Task(NamedTuple):
    field: str
    X: pd.DataFrame
    y: pd.Series


def task_parser(description):
    parser = corpus_parser(description)
    parser.set_defaults(seeds=5)
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--response", type=int, default=0, help="which response of each file, from 0")
    kind.add_argument("--classes", action="store_true", help="the two-class sets, by log loss")
    parser.add_argument("--baselines", type=Path, metavar="FILE", help="a CSV that keeps computed baselines")
    return parser


def read_tasks(options):
    """By name, which for a later response is FILE:RESPONSE. Files without such a task are left out."""
    index, tasks = read_index(options.folder), {}
    for name in task_names(options, "classification" if options.classes else "regression"):
        if options.response >= len(index.loc[name, "responses"].split(";")):
            continue
        X, y = read_task(options.folder, name, options.response)
        if not options.classes or y.nunique() == 2:
            tasks[f"{name}:{y.name}" if options.response else name] = Task(index.loc[name, "field"], X, y)
    if not tasks:
        raise SystemExit("None of these files has such a task.")
    return tasks


def held_out_loss(model, X, y, classes):
    if classes:
        return {"log_loss": log_loss(y, model.predict_proba(X), labels=model.classes_)}
    return {"mse": mean_squared_error(y, model.predict(X))}


def baseline_loss(fit, task, seed, classes):
    X, y, X_test, y_test = split_task(task.X, task.y, seed)
    imputer = SimpleImputer().fit(X)
    return held_out_loss(fit(imputer.transform(X), y), imputer.transform(X_test), y_test, classes)


def baseline_table(options, tasks):
    """The rows of baselines.csv and of the cache for these tasks and splits. Missing ones are computed."""
    given = pd.read_csv(options.folder / "baselines.csv")
    cache = Records(options.baselines, [*given, "log_loss"])
    known, fits = pd.concat([given, cache.table()]), LOGISTIC if options.classes else LINEAR
    for name, seed, method in product(tasks, range(options.seeds), fits):
        key = {"dataset": name, "seed": seed, "method": method}
        if not has_row(known, **key):
            cache.add(**key, **baseline_loss(fits[method], tasks[name], seed, options.classes))
    table = pd.concat([given, cache.table()]).astype({"mse": float, "log_loss": float})
    table = table[table["dataset"].isin([*tasks]) & (table["seed"] < options.seeds)]
    return table.drop_duplicates(["dataset", "seed", "method"])


def mean_losses(table, loss):
    """A row for each task and a column for each method."""
    return table.pivot_table(loss, "dataset", "method", sort=False)


if __name__ == "__main__":
    options = task_parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    table = baseline_table(options, read_tasks(options))
    print(
        mean_losses(table, "log_loss" if options.classes else "mse").to_string(float_format="{:.4g}".format)
    )
