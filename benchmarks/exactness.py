"""The regression sampler against its proofs: a long invariance test, and NUTS on a small problem."""

import argparse

import numpy as np

from benchmarks.nuts_baseline import run_nuts
from pfr_numpyro import PartialFactorRegressor, datasets
from tests.regression_problems import PROBLEM_KINDS
from tests.regression_support import z_scores


def nuts_disagreement():
    """z-scores between the two samplers' means, then variances, of β, the intercept and the noise."""
    truth = datasets.make_sparse_regression(
        n_samples=30, n_features=5, n_factors=1, n_informative=2, random_state=0
    )
    X, y = ((values - values.mean(0)) / values.std(0, ddof=1) for values in (truth.X, truth.y))
    ours = (
        PartialFactorRegressor(1, prior="paper", num_samples=2500, thinning=2, random_state=0)
        .fit(X, y)
        .idata_
    )
    theirs, _, _ = run_nuts(X, y, 1, 500, 4000, target_accept_prob=0.95)
    runs = [
        np.dstack([np.asarray(draws[name]) for name in ("beta", "intercept", "residual_sd")])
        for draws in (ours.posterior, theirs)
    ]
    center = runs[0].mean(axis=(0, 1))
    return z_scores(*runs), z_scores(*((run - center) ** 2 for run in runs))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=400_000)
    problems = parser.parse_args().problems
    for name, problem in PROBLEM_KINDS.items():
        drift = problem.drift(problems)
        print(
            f"{name}: largest |z| {max(map(abs, drift.z.values())):.1f}, limit {drift.limit:.1f}", flush=True
        )
    means, variances = (np.abs(z).max() for z in nuts_disagreement())
    print(f"against NUTS: largest |z| {means:.1f} for means, {variances:.1f} for variances")
