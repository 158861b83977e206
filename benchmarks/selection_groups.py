"""Selection among independent groups of predictors, of which two bear on y, or none."""

import argparse
import warnings

import numpy as np

from benchmarks.real_data import with_error
from pfr_numpyro import PartialFactorRegressor, datasets

DESIGNS = {
    "weak loadings (0.5)": {"loading": 0.5},
    "strong loadings (2)": {"loading": 2.0},
    "y pure noise (loadings 1)": {"n_informative": 0},
    "two factors a group, loadings 1": {"n_groups": 4, "group_size": 15, "factors_per_group": 2},
    "two factors a group, loadings 0.6": {
        "n_groups": 4,
        "group_size": 15,
        "factors_per_group": 2,
        "loading": 0.6,
    },
    "among 1,000 lone predictors": {"lone": 1000},
}


def measure(seed, lone=0, **design):
    """Misclassification, then the size, false share and true share of a selection at a 10% rate."""
    truth = datasets.make_grouped_regression(random_state=seed, **design)
    X = np.hstack([truth.X, np.random.default_rng([seed, 1]).normal(size=(len(truth.X), lone))])
    relevant = np.pad(truth.relevant, (0, lone))
    model = PartialFactorRegressor(sparse=True, num_samples=500, random_state=seed).fit(X, truth.y)
    # Predictors are counted one by one here, even where near-copies were selected as a group.
    correct = relevant[model.select(fdr=0.1).index]
    wrong = np.mean((model.inclusion_probability_ > 0.5) != relevant)
    return (
        wrong,
        len(correct),
        (~correct).sum() / max(len(correct), 1),
        correct.sum() / max(relevant.sum(), 1),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=int, default=16)
    count = parser.parse_args().datasets
    print("| design | misclassification | selected | false discovery rate | power | warnings |")
    for number, (name, design) in enumerate(DESIGNS.items()):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = np.array([measure(1000 * number + seed, **design) for seed in range(count)])
        print(
            "|",
            " | ".join([name, *(with_error(values, 3) for values in results.T), str(len(caught))]),
            "|",
            flush=True,
        )
