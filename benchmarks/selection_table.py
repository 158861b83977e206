"""The paper's Table 4: errors of variable selection on sparse factor data, with the published ones beside."""

import argparse
import warnings

import numpy as np
from sklearn.linear_model import ElasticNetCV

from benchmarks.real_data import with_error
from benchmarks.selection_reference import known_prior_inclusion
from pfr_numpyro import PartialFactorRegressor, datasets

# The comparisons get shorter runs. Only the first method is the default in every setting.
SHORT = {"num_chains": 2, "num_warmup": 250, "num_samples": 500, "thinning": 1}


def sparse_fit(truth, seed, **settings):
    model = PartialFactorRegressor(sparse=True, random_state=seed, **settings).fit(truth.X, truth.y)
    return model.coef_, model.inclusion_probability_


def elastic_net(truth, _):
    scale = truth.X.std(0)
    coef = ElasticNetCV(l1_ratio=0.5, cv=5).fit(truth.X / scale, truth.y).coef_ / scale
    return coef, coef != 0


METHODS = {
    "default prior, k unknown": (sparse_fit, "0.10, 0.10, 0.08"),
    "paper's prior, true k": (
        lambda truth, seed: sparse_fit(
            truth, seed, prior="paper", n_factors=truth.loadings.shape[1], **SHORT
        ),
        "0.10, 0.10, 0.08",
    ),
    "paper's prior, k = 5": (
        lambda truth, seed: sparse_fit(truth, seed, prior="paper", n_factors=5, **SHORT),
        "",
    ),
    "two-groups horseshoe": (
        lambda truth, seed: sparse_fit(
            truth, seed, prior="paper", n_factors=0, expected_direct_effects=10, **SHORT
        ),
        "0.10, 0.44, 0.24",
    ),
    "elastic net": (elastic_net, "0.15, 0.41, none"),
}


def report(name, truths, coefs, probabilities, published=""):
    relevant, probabilities = np.array([truth.relevant for truth in truths]), np.array(probabilities, float)
    errors = [(probabilities > 0.5) != relevant, (probabilities - relevant) ** 2]
    cells = [with_error(error.mean(1), 3) for error in errors]
    squared = (
        ""
        if coefs is None
        else with_error([np.mean((c - t.beta) ** 2) for c, t in zip(coefs, truths, strict=True)], 3)
    )
    print("|", " | ".join([name, squared, *cells, published]), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=int, default=60, help="a sixth for each number of factors, 0 to 5")
    truths = [
        datasets.make_selection_study(n_factors=seed % 6, random_state=seed)
        for seed in range(parser.parse_args().datasets)
    ]
    print("| method | squared error | misclassification | probability error | published |")
    for name, (method, published) in METHODS.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = [method(truth, seed) for seed, truth in enumerate(truths)]
        report(f"{name} ({len(caught)} warnings)", truths, *zip(*results, strict=True), published)
    report("selecting everything", truths, None, np.ones((len(truths), 20)))
    report("knowing the generating prior", truths, None, known_prior_inclusion(truths))
