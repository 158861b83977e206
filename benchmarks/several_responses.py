"""One joint fit of each corpus file's responses, beside separate fits and tuned PLS2.

python -m benchmarks.several_responses FOLDER [--quick] [--methods joint separate pls2] [--out FILE]

Times are CPU seconds. A method's first split of a file includes compiling, so they are taken from the others.
"""

import time
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.cross_decomposition import PLSRegression
from sklearn.impute import SimpleImputer
from sklearn.model_selection import KFold

from benchmarks.corpus import (
    ONE_CHAIN,
    Records,
    corpus_parser,
    geometric_mean,
    has_row,
    read_index,
    split_task,
)
from benchmarks.corpus_accuracy import print_markdown
from pfr_numpyro import PartialFactorRegressor

MOST_RESPONSES, MOST_COMPONENTS = 6, 20
COLUMNS = ["task", "seed", "method", "response", "mse", "seconds", "sum_coverage"]


def read_responses(folder, name):
    table = pd.read_csv(folder / f"{name}.csv.gz")
    responses = table.filter(regex="^y_")
    return table.drop(columns=responses.columns), responses.iloc[:, :MOST_RESPONSES]


def joint(X, Y, X_test, settings):
    model = PartialFactorRegressor(**settings).fit(X, Y)
    return model.predict(X_test), model


def separate(X, Y, X_test, settings):
    return np.column_stack([PartialFactorRegressor(**settings).fit(X, y).predict(X_test) for y in Y.T]), None


def pls2(X, Y, X_test, settings):
    """On standardised columns and responses, with the number of components from ten-fold cross-validation."""
    imputer = SimpleImputer().fit(X)
    X, X_test, errors = imputer.transform(X), imputer.transform(X_test), np.zeros(MOST_COMPONENTS)
    for train, test in KFold(10, shuffle=True, random_state=0).split(X):
        model = PLSRegression(MOST_COMPONENTS).fit(X[train], Y[train])
        scale = Y[train].std(axis=0, ddof=1)
        parts = model.transform(X[test])[:, :, None] * model.y_loadings_.T * scale
        residuals = (Y[test] - Y[train].mean(axis=0))[:, None] - parts.cumsum(axis=1)
        errors += ((residuals / Y.std(axis=0)) ** 2).sum(axis=(0, 2))
    return PLSRegression(int(errors.argmin()) + 1).fit(X, Y).predict(X_test), None


METHODS = {"joint": joint, "separate": separate, "pls2": pls2}


def measure(method, X, Y, seed, settings):
    X, Y, X_test, Y_test = split_task(X, Y, seed)
    Y, Y_test, start = np.asarray(Y), np.asarray(Y_test), time.process_time()
    predicted, model = METHODS[method](X, Y, X_test, settings | {"random_state": seed})
    seconds, coverage = time.process_time() - start, np.nan
    if model is not None:
        low, high = np.quantile(model.predict_draws(X_test, random_state=0).sum(axis=2), [0.05, 0.95], axis=0)
        coverage = np.mean((low <= Y_test.sum(axis=1)) & (Y_test.sum(axis=1) <= high))
    for response, mse in enumerate(((predicted - Y_test) ** 2).mean(axis=0)):
        yield {"response": response, "mse": mse, "seconds": seconds, "sum_coverage": coverage}


def report(fits):
    mse = fits.pivot_table("mse", ["task", "response"], "method")
    ratios = mse.drop(columns="joint").rdiv(mse["joint"], axis=0).add_prefix("MSE / ")
    table = ratios.groupby("task").apply(geometric_mean)
    table["worst response"] = ratios["MSE / separate"].groupby("task").max()
    seconds = fits.query("seed > 0").pivot_table("seconds", "task", "method")
    table["time / separate"] = seconds["joint"] / seconds["separate"]
    table.loc["geometric mean"] = geometric_mean(table)
    table["sum covered"] = fits.groupby("task")["sum_coverage"].mean()
    print_markdown(table, "file")
    print(f"90% intervals of the sum cover {table['sum covered'].mean():.1%} in the mean over files.")


if __name__ == "__main__":
    parser = corpus_parser(__doc__)
    parser.add_argument("--quick", action="store_true", help="one short chain")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=[*METHODS])
    parser.add_argument("--out", type=Path, metavar="FILE", help="a CSV of the fits; those in it are skipped")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    index, fits = read_index(options.folder).query("kind == 'regression'"), Records(options.out, COLUMNS)
    names = options.tasks or index.index[index["responses"].str.contains(";")].tolist()
    settings = ONE_CHAIN if options.quick else {"progress_bar": False}
    for name, method, seed in product(names, options.methods, range(options.seeds)):
        if not has_row(fits.table(), task=name, seed=seed, method=method):
            for row in measure(method, *read_responses(options.folder, name), seed, settings):
                fits.add(task=name, seed=seed, method=method, **row)
    if {"joint", "separate"} <= set(
        (done := fits.table().query("task in @names and seed < @options.seeds"))["method"]
    ):
        report(done)
