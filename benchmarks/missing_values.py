"""Error and coverage with a fifth of X missing, in training and new rows: modelled against mean-imputed."""

import numpy as np
import pandas as pd

from benchmarks.real_data import folder_parser, read_dataset, split
from benchmarks.regression_accuracy import evaluate
from pfr_numpyro import datasets

MISSING = 0.2


def compare(X, y, X_test, y_test, seed):
    rng = np.random.default_rng(seed)
    X, X_test = (np.where(rng.random(rows.shape) < MISSING, np.nan, rows) for rows in (X, X_test))
    imputed, imputed_test = (np.where(np.isnan(rows), np.nanmean(X, axis=0), rows) for rows in (X, X_test))
    modelled = evaluate(X, y, X_test, y_test)
    return modelled | {"imputed": evaluate(imputed, y, imputed_test, y_test)["ours"]}


if __name__ == "__main__":
    parser = folder_parser(__doc__)
    parser.add_argument("--splits", type=int, default=6)
    arguments = parser.parse_args()
    seeds = range(arguments.splits)
    simulations = {
        "simulation 2": lambda seed: datasets.make_factor_regression(2, n_samples=350, random_state=seed),
        "five predictors": lambda seed: datasets.make_sparse_regression(
            n_samples=350, n_features=80, random_state=seed
        ),
    }
    cases = {name: [split(*make(seed)[:2], seed, 50) for seed in seeds] for name, make in simulations.items()}
    for name in ("gasoline", "nutrimouse"):
        cases[name] = [split(*read_dataset(arguments.folder, name), seed) for seed in seeds]
    for name, splits in cases.items():
        results = pd.DataFrame(compare(*rows, seed) for seed, rows in enumerate(splits))
        print(
            f"{name}: MSE {results.ours.mean() / results.imputed.mean():.2f} of mean imputation's, coverage "
            f"{results.coverage.mean():.2f}, {results.warned.sum()} warned",
            flush=True,
        )
