"""The paper's Table 3: the sum of squared errors on held-out rows of its five datasets.

The paper has one split, and does not say which. Ours are means over random splits of the same size.
"""

import numpy as np
import pandas as pd
from scipy.stats import gmean
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.covariance_common import describe
from benchmarks.real_data import RESPONSES, folder_parser, read_dataset, split
from benchmarks.regression_methods import FACTOR_METHODS
from pfr_numpyro.estimators import baselines

PUBLISHED = pd.DataFrame(
    {
        "nutrimouse": [377.3, 296.2, 418.5, 492.3, 391.2, 517.73],
        "cereal": [31.8, 41.86, 51.30, 42.97, 45.01, 62.34],
        "yarn": [0.29, 0.50, 0.37, 0.30, 0.42, 7.80],
        "gasoline": [0.54, 0.68, 0.74, 0.81, 0.70, 0.71],
        "multidrug": [183.0, 154.0, 164.0, 220.4, 170.6, 212.13],
    },
    index=["partial factor", "ridge", "PLS", "lasso", "PCR", "pure factor"],
)


def fit_pcr(X, y):
    """Principal component regression, with the number of components of least cross-validated error."""
    folds = baselines.shuffled_folds(y, None, baselines.MAX_FOLDS, stratify=False)
    most = min(baselines.MAX_COMPONENTS, *(len(train) - 1 for train, _ in folds))
    model = make_pipeline(PCA(svd_solver="full"), LinearRegression())
    grid = {"pca__n_components": range(1, most + 1)}
    search = GridSearchCV(model, grid, cv=folds, scoring="neg_mean_squared_error")
    return make_pipeline(StandardScaler(), search).fit(X, y)


TUNED = {"ridge": baselines.fit_ridge, "PLS": baselines.fit_pls, "lasso": baselines.fit_lasso, "PCR": fit_pcr}


def squared_errors(X, y, X_test, y_test):
    """By method and prior."""
    predictions = {(name, ""): fit(X, y).predict(X_test) for name, fit in TUNED.items()}
    for key, fit in FACTOR_METHODS.items():
        coef, intercept = fit(X, y)
        predictions[key] = intercept + X_test @ coef
    return {key: np.sum((values - y_test) ** 2) for key, values in predictions.items()}


def table(errors, published):
    """``errors`` has a row for each split."""
    rows = {
        (method, prior): {
            "error": describe(values),
            "range": f"{values.min():.3g} to {values.max():.3g}",
            "published": published[method],
            "ratio": round(values.mean() / published[method], 2),
        }
        for (method, prior), values in errors.items()
    }
    return pd.DataFrame(rows).T


if __name__ == "__main__":
    parser = folder_parser(__doc__)
    parser.add_argument("--splits", type=int, default=10)
    arguments = parser.parse_args()
    means = {}
    for name in RESPONSES:
        X, y = read_dataset(arguments.folder, name)
        errors = pd.DataFrame(squared_errors(*split(X, y, seed)) for seed in range(arguments.splits))
        means[name] = errors.mean()
        print(f"\n{name}, {len(errors)} splits\n{table(errors, PUBLISHED[name]).to_string()}", flush=True)
    print("\nOver ridge's error, as a geometric mean of the datasets")
    ours = pd.DataFrame(means).T
    for (method, prior), values in ours.items():
        published = gmean(PUBLISHED.loc[method] / PUBLISHED.loc["ridge"])
        print(f"{method} {prior}: {gmean(values / ours['ridge', '']):.2f}, published {published:.2f}")
