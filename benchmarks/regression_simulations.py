"""Relative MSPE on the paper's two simulations, and where y depends on five observed predictors."""

import argparse
import warnings
from functools import partial

from benchmarks.real_data import with_error
from pfr_numpyro import ConvergenceWarning, PartialFactorRegressor, datasets

DESIGNS = {
    "case one": partial(datasets.make_factor_regression, 1),
    "case two": partial(datasets.make_factor_regression, 2),
    "five predictors": datasets.make_sparse_regression,
}
METHODS = {
    "default": {},
    "paper's prior, k = 3": {"prior": "paper", "n_factors": 3, "thinning": 1},
    "horseshoe": {"n_factors": 0, "thinning": 1},
}
PUBLISHED = {
    ("case one", "paper's prior, k = 3"): 1.31,
    ("case two", "paper's prior, k = 3"): 1.59,
    ("case one", "horseshoe"): 1.49,
    ("case two", "horseshoe"): 1.84,
}


def relative_mspe(truth, settings):
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = PartialFactorRegressor(random_state=0, **settings).fit(truth.X, truth.y)
    return truth.relative_mspe(model.coef_, model.intercept_)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=int, default=40, help="for the default on the paper's cases")
    parser.add_argument("--rivals", type=int, default=12, help="datasets for everything else")
    arguments = parser.parse_args()
    for design, simulate in DESIGNS.items():
        for name, settings in METHODS.items():
            count = (
                arguments.datasets if name == "default" and design != "five predictors" else arguments.rivals
            )
            errors = [relative_mspe(simulate(random_state=seed), settings) for seed in range(count)]
            published = PUBLISHED.get((design, name), "none")
            print(f"{design}, {name}: {with_error(errors)} on {count}; published {published}", flush=True)
