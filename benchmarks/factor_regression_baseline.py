"""The pure factor regression ("BFR") of the paper's Tables 1 to 3, by FactorCovariance on X and y."""

import warnings

import numpy as np
import pandas as pd

from benchmarks.real_data import RESPONSES, folder_parser, read_dataset, split, with_error
from pfr_numpyro import ConvergenceWarning, FactorCovariance, datasets
from pfr_numpyro.estimators.baselines import fit_ridge

PUBLISHED_MSPE = {1: 1.33, 2: 5.86}
# Table 3's BFR column over its ridge column. The paper has one split, and does not say which.
PUBLISHED_RATIO = {
    "nutrimouse": 517.73 / 296.2,
    "cereal": 62.34 / 41.86,
    "yarn": 7.80 / 0.50,
    "gasoline": 0.71 / 0.68,
    "multidrug": 212.13 / 154.0,
}


def factor_regression(X, y, prior):
    """The posterior means of the coefficients and the intercept."""
    model = FactorCovariance(prior=prior, num_chains=2, thinning=2, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        draws = model.fit(np.column_stack([X, y])).regression_draws(X.shape[1])
    return draws.coef.mean(axis=(0, 1)), draws.intercept.mean()


def simulations(count, prior):
    for case, published in PUBLISHED_MSPE.items():
        truths = (datasets.make_factor_regression(case, random_state=seed) for seed in range(count))
        errors = [truth.relative_mspe(*factor_regression(truth.X, truth.y, prior)) for truth in truths]
        print(
            f"case {case}, {prior} prior: MSPE {with_error(errors)} (median {np.median(errors):.2f}); "
            f"published {published}",
            flush=True,
        )


def held_out_errors(X, y, X_test, y_test, prior):
    coef, intercept = factor_regression(X, y, prior)
    predicted = {"ours": intercept + X_test @ coef, "ridge": fit_ridge(X, y).predict(X_test)}
    return {name: np.mean((values - y_test) ** 2) for name, values in predicted.items()}


def real_data(folder, splits, prior):
    for name in RESPONSES:
        X, y = read_dataset(folder, name)
        errors = pd.DataFrame(held_out_errors(*split(X, y, seed), prior) for seed in range(splits))
        ratio = errors.ours.mean() / errors.ridge.mean()
        # The delta method's error for a ratio of paired means.
        error = (errors.ours - ratio * errors.ridge).sem() / errors.ridge.mean()
        print(
            f"{name}, {prior} prior: MSE {errors.ours.mean():.3g}, {ratio:.2f} ± {error:.2f} of ridge's; "
            f"published {PUBLISHED_RATIO[name]:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    parser = folder_parser(__doc__)
    parser.add_argument("--datasets", type=int, default=12, help="simulated, for each case")
    parser.add_argument("--splits", type=int, default=4)
    arguments = parser.parse_args()
    for prior in ("paper", "default"):
        simulations(arguments.datasets, prior)
        real_data(arguments.folder, arguments.splits, prior)
