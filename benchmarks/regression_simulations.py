"""The paper's Tables 1 and 2, and the same comparison where y depends on five observed predictors.

MSPE is relative to the least possible. Pr(optimal) is the share of datasets on which a method beats the
other two. The horseshoe is the same under both priors.
"""

import argparse
from functools import partial

import pandas as pd

from benchmarks.real_data import with_error
from benchmarks.regression_methods import FACTOR_METHODS, horseshoe
from pfr_numpyro import datasets

DESIGNS = {
    "Table 1": partial(datasets.make_factor_regression, 1),
    "Table 2": partial(datasets.make_factor_regression, 2),
    "five predictors": datasets.make_sparse_regression,
}
# MSPE and Pr(optimal).
PUBLISHED = {
    "Table 1": {"partial factor": (1.31, 0.33), "pure factor": (1.33, 0.58), "horseshoe": (1.49, 0.09)},
    "Table 2": {"partial factor": (1.59, 0.54), "pure factor": (5.86, 0.41), "horseshoe": (1.84, 0.05)},
}


def relative_errors(truth):
    """By prior and method."""
    plain = truth.relative_mspe(*horseshoe(truth.X, truth.y))
    return {
        (prior, method): truth.relative_mspe(*fit(truth.X, truth.y))
        for (method, prior), fit in FACTOR_METHODS.items()
    } | {(prior, "horseshoe"): plain for prior in ("paper", "default")}


def table(errors, published):
    """``errors`` has a row for each dataset, and a column for each method."""
    rows, best = {}, errors.idxmin(axis=1)
    for method, values in errors.items():
        mspe, optimal = published.get(method, ("none", "none"))
        rows[method] = {
            "MSPE": with_error(values),
            "published MSPE": mspe,
            "median": f"{values.median():.2f}",
            "worst": f"{values.max():.2f}",
            "Pr(optimal)": with_error(best == method),
            "published Pr(optimal)": optimal,
        }
    return pd.DataFrame(rows).T


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=int, default=100, help="for each of the paper's tables")
    parser.add_argument("--sparse", type=int, default=12, help="datasets with five predictors")
    arguments = parser.parse_args()
    for design, simulate in DESIGNS.items():
        count = arguments.datasets if design in PUBLISHED else arguments.sparse
        if not count:
            continue
        errors = pd.DataFrame(relative_errors(simulate(random_state=seed)) for seed in range(count))
        errors.columns = pd.MultiIndex.from_tuples(errors.columns)
        tables = {prior: table(errors[prior], PUBLISHED.get(design, {})) for prior in ("paper", "default")}
        print(f"\n{design}, {count} datasets\n{pd.concat(tables).to_string()}", flush=True)
