"""Brier score and convergence of PartialFactorClassifier, beside cross-validated logistic regressions."""

import warnings

import numpy as np
import pandas as pd
from scipy.special import ndtr
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.real_data import folder_parser, read_dataset, split, with_error
from pfr_numpyro import PartialFactorClassifier, datasets
from pfr_numpyro.estimators.baselines import fit_logistic_ridge
from pfr_numpyro.run.diagnostics import mixing


def fit_logistic_lasso(X, y):
    model, strengths = (
        LogisticRegression(l1_ratio=1, solver="liblinear", random_state=0),
        np.logspace(-1.5, 2, 12),
    )
    grid = {"alpha": 1 / (strengths * len(y))} if "alpha" in model.get_params() else {"C": strengths}
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    return make_pipeline(
        StandardScaler(), GridSearchCV(model, grid, cv=folds, scoring="neg_brier_score")
    ).fit(X, y)


def evaluate(X, y, X_test, y_test):
    ours = PartialFactorClassifier(random_state=0).fit(X, y)
    with warnings.catch_warnings(action="ignore"):
        fits = {"ours": ours, "ridge": fit_logistic_ridge(X, y), "lasso": fit_logistic_lasso(X, y)}
    posterior = ours.idata_.posterior
    chances = ndtr(posterior["beta"].values @ X_test.T + posterior["intercept"].values[..., None])
    scores = {name: np.mean((fit.predict_proba(X_test)[:, 1] - y_test) ** 2) for name, fit in fits.items()}
    return scores | {"r_hat": np.nanmax(mixing(chances).r_hat)}


def simulated(case, seed):
    truth = datasets.make_factor_regression(case, n_samples=550, random_state=seed)
    return split(truth.X, truth.y > 0, seed, train_rows=50)


if __name__ == "__main__":
    parser = folder_parser(__doc__)
    parser.add_argument("--splits", type=int, default=10)
    arguments = parser.parse_args()
    seeds = range(arguments.splits)
    cases = {f"simulation {case}": [simulated(case, seed) for seed in seeds] for case in (1, 2)}
    for name in ("nutrimouse", "multidrug"):
        X, y = read_dataset(arguments.folder, name)
        cases[name] = [split(X, y > y.median(), seed) for seed in seeds]
    for name, splits in cases.items():
        results = pd.DataFrame(evaluate(*rows) for rows in splits)
        scores = ", ".join(
            f"{rival} {results[rival].mean():.3f} (gain {with_error(results[rival] - results.ours, 3)})"
            for rival in ("ridge", "lasso")
        )
        print(
            f"{name}: ours {results.ours.mean():.3f}, {scores}, worst R-hat {results.r_hat.max():.3f}",
            flush=True,
        )
