"""Held-out error and interval coverage of PartialFactorRegressor on real data, beside tuned baselines."""

import warnings

import numpy as np
import pandas as pd
from scipy.stats import gmean
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits
from sklearn.preprocessing import PolynomialFeatures

from benchmarks.real_data import RESPONSES, folder_parser, read_dataset, split
from pfr_numpyro import ConvergenceWarning, PartialFactorRegressor, datasets
from pfr_numpyro.estimators.baselines import fit_lasso, fit_pls, fit_ridge

BASELINES = {"ridge": fit_ridge, "lasso": fit_lasso, "pls": fit_pls}


def evaluate(X, y, X_test, y_test, baselines=()):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = PartialFactorRegressor(random_state=0).fit(X, y)
        rivals = {name: BASELINES[name](X, y) for name in baselines}
    lower, upper = model.predict_interval(X_test).T
    return {
        **{
            name: np.mean((fit.predict(X_test) - y_test) ** 2)
            for name, fit in {"ours": model, **rivals}.items()
        },
        "coverage": np.mean((lower < y_test) & (y_test < upper)),
        "rows": len(y_test),
        "warned": any(warning.category is ConvergenceWarning for warning in caught),
    }


def report(name, results, best):
    ratio = results["ours"].mean() / best
    print(
        f"{name:22} MSE {results.ours.mean():.4g}, {ratio:.2f} of the best baseline's, "
        f"coverage {results.coverage.mean():.2f}, {results.warned.sum()} of {len(results)} fits warned",
        flush=True,
    )
    return ratio


def compare(cases, splits, known_best):
    ratios, everything = [], []
    for name, (X, y, train_rows) in cases.items():
        baselines = () if name in known_best else BASELINES
        results = pd.DataFrame(evaluate(*split(X, y, seed, train_rows), baselines) for seed in range(splits))
        ratios.append(report(name, results, known_best.get(name) or results[list(BASELINES)].mean().min()))
        everything.append(results)
    pooled = pd.concat(everything)
    print(
        f"geometric mean {gmean(ratios):.2f}, coverage {np.average(pooled.coverage, weights=pooled.rows):.3f}"
    )


def other_cases(folder):
    """Data that played no part in choosing the default prior."""
    cancer, (measures, progress), (pixels, digit) = (
        load_breast_cancer().data,
        load_diabetes(return_X_y=True),
        load_digits(return_X_y=True),
    )
    products = PolynomialFeatures(2, include_bias=False).fit_transform
    responses = [("nutrimouse", "y_C16.0"), ("cereal", "y_N"), ("multidrug", "y_ABCB1")]
    return {
        "pectin": (*datasets.load_pectin()[:2], None),
        **{
            f"{name} {response}": (*read_dataset(folder, name, response), None)
            for name, response in responses
        },
        "diabetes products": (products(measures), progress, 50),
        "tumour shape products": (products(cancer[:, 10:25]), cancer[:, 0], 50),
        "digits as 0/1": ((pixels > 7).astype(float), digit, 50),
    }


if __name__ == "__main__":
    parser = folder_parser(__doc__)
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--other", action="store_true", help="other data in place of the paper's five sets")
    arguments = parser.parse_args()
    folder = arguments.folder

    best = {}
    if (folder / "baselines.csv").exists():
        table = pd.read_csv(folder / "baselines.csv").query("seed < @arguments.splits")
        best = table.groupby(["dataset", "method"]).mse.mean().groupby("dataset").min().to_dict()
    five = {name: (*read_dataset(folder, name), None) for name in RESPONSES}
    compare(other_cases(folder) if arguments.other else five, arguments.splits, best)

    if (folder / "repeated_columns.csv").exists() and not arguments.other:
        X, y = read_dataset(folder, "repeated_columns", "y_response")
        train = y.index.str.startswith("train")
        print("repeated columns", evaluate(X[train], y[train], X[~train], y[~train], ["ridge"]))
