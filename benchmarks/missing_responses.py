"""A response that lacks 80% of its values, fitted alone and beside a related one that is complete.

python -m benchmarks.missing_responses FOLDER [--quick] [--tasks simulated cookie ...]

Both fits get all the training rows of X. The table has mean test MSEs, over the response's variance.
"""

import warnings

import numpy as np
import pandas as pd

from benchmarks.corpus import ONE_CHAIN, corpus_parser, read_task, split_task
from benchmarks.corpus_accuracy import print_markdown
from pfr_numpyro import PartialFactorRegressor, datasets

MISSING, SIMULATED_ROWS = 0.8, 100
# The response with gaps, and the complete one.
PAIRS = {
    "cookie": ("y_dry_flour", "y_sucrose"),
    "csf_tau": ("y_p_tau", "y_tau"),
    "nirsoil": ("y_Ciso", "y_Nt"),
}


def simulated(seed):
    """The responses' effects have a correlation of about 0.95, and their noises one of 0.5."""
    rng, n = np.random.default_rng(seed), SIMULATED_ROWS + 500
    X = datasets.make_sparse_regression(n_samples=n, n_features=200, random_state=seed).X
    signals = X @ (rng.normal(size=(200, 2)) * (rng.random((200, 2)) < 0.05))
    signals = signals / signals.std(axis=0) @ [[0.95, 1], [0.31, 0]]
    Y = signals + 0.3 * rng.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], n)
    return X[:SIMULATED_ROWS], Y[:SIMULATED_ROWS], X[SIMULATED_ROWS:], Y[SIMULATED_ROWS:]


def real(folder, name, seed):
    (X, gapped), (_, complete) = (read_task(folder, name, response) for response in PAIRS[name])
    return split_task(X, pd.concat([gapped, complete], axis=1), seed)


def measure(X, Y, X_test, Y_test, seed, settings):
    Y, truth = np.array(Y), np.asarray(Y_test)[:, 0]
    Y[np.random.default_rng(seed).permutation(len(Y))[: round(MISSING * len(Y))], 0] = np.nan
    model = PartialFactorRegressor(random_state=seed, **settings)
    predicted = {
        "alone": model.fit(X, Y[:, 0]).predict(X_test),
        "joint": model.fit(X, Y).predict(X_test)[:, 0],
    }
    return {name: np.mean((each - truth) ** 2) / truth.var() for name, each in predicted.items()}


if __name__ == "__main__":
    parser = corpus_parser(__doc__)
    parser.add_argument("--quick", action="store_true", help="one short chain")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    settings, rows = ONE_CHAIN if options.quick else {"progress_bar": False}, {}
    for name in options.tasks or ["simulated", *PAIRS]:
        splits = [
            simulated(seed) if name == "simulated" else real(options.folder, name, seed)
            for seed in range(options.seeds)
        ]
        rows[name] = pd.DataFrame(measure(*each, seed, settings) for seed, each in enumerate(splits)).mean()
    table = pd.DataFrame(rows).T
    print_markdown(table.assign(ratio=table["joint"] / table["alone"]), "data")
