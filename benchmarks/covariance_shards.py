"""The divide-and-conquer study: the exact model beside approximations with k/g factors in each of g shards.

The error is the operator norm of the posterior mean less the true matrix. Seconds are processor time for
one chain, with all shards together and without compiling. The source gives the results of its models 1 and
2 only as plots, and does not give its loadings or its rho.
"""

import argparse
import time
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.covariance_common import describe, timed_fit
from pfr_numpyro import datasets

LOADINGS = {"grouped": datasets.make_grouped_covariance, "dense": datasets.make_dense_covariance}
KRYLOV_WIDTH, KRYLOV_DEPTH = 24, 7


class Problem(NamedTuple):
    n_samples: int
    n_features: int
    n_factors: int
    noise_variance: float | tuple[float, float]


class Study(NamedTuple):
    problems: list[Problem]
    shard_counts: tuple[int, ...]
    rhos: tuple[float | str, ...]
    chain: dict[str, int]
    datasets: int


SIZES = [(252, 6), (504, 12), (1008, 24), (2016, 36)]
CHAIN = {"num_warmup": 250, "num_samples": 100, "thinning": 3}
SHORT_CHAIN = {"num_warmup": 80, "num_samples": 40, "thinning": 2}
STUDIES = {
    "model-1": Study([Problem(100, p, k, 0.5) for p, k in SIZES], (3, 6), (0.5, "learn"), CHAIN, 5),
    "model-2": Study([Problem(200, p, k, (1, 5)) for p, k in SIZES], (3, 6), (0.5, "learn"), CHAIN, 5),
    "large": Study(
        [Problem(100, 10_000, 100, 0.5), Problem(200, 20_000, 200, 0.5)], (10, 20), (0.5,), SHORT_CHAIN, 3
    ),
}
# By p and g: the mean error, its range, and the time, whose unit is not given. At p = 20,000 the source's
# rows for the least and the greatest error are exchanged.
PUBLISHED = {
    (10_000, 1): ("fails", "", ""),
    (10_000, 10): ("46.81 ± 0.11", "46.62 to 47.30", 1626),
    (10_000, 20): ("47.28 ± 0.09", "47.06 to 47.37", 998),
    (20_000, 1): ("fails", "", ""),
    (20_000, 10): ("49.35 ± 0.16", "49.31 to 49.65", 2234),
    (20_000, 20): ("51.39 ± 0.11", "50.11 to 52.39", 1276),
}


def operator_error(multiply, truth):
    """The distance of a symmetric matrix from the truth, by a block Krylov space that needs only products."""

    def difference(rows):
        return multiply(rows) - rows @ truth.loadings @ truth.loadings.T - rows * truth.noise_variance

    basis = images = np.zeros((0, len(truth.loadings)))
    block = np.random.default_rng(0).standard_normal((KRYLOV_WIDTH, len(truth.loadings)))
    for _ in range(KRYLOV_DEPTH):
        fresh = np.linalg.qr(np.vstack([basis, block]).T)[0].T[len(basis) :]
        block = difference(fresh)
        basis, images = np.vstack([basis, fresh]), np.vstack([images, block])
    return np.abs(np.linalg.eigvalsh(basis @ images.T)).max()


def methods(study, k):
    """Settings, by name. At rho = 1 the posterior is the same for any number of shards."""
    return {
        "exact, automatic k": {},
        "exact, true k": {"n_factors": k},
        **{
            f"g = {g}, rho = {rho}": {"n_factors": k // g, "n_shards": g, "rho": rho}
            for g in study.shard_counts
            for rho in study.rhos
        },
    }


def summary(errors):
    return {"error": describe(errors), "range": f"{min(errors):.1f} to {max(errors):.1f}"}


def measure(simulations, settings):
    timed_fit(simulations[0].X, **settings | {"num_warmup": 1, "num_samples": 1})
    errors, seconds = [], []
    for simulation in simulations:
        model, spent = timed_fit(simulation.X, time.process_time, **settings)
        errors.append(operator_error(model.posterior_.multiply, simulation))
        seconds.append(spent)
    row = summary(errors) | {"median seconds": f"{np.median(seconds):.2f}"}
    published = PUBLISHED.get((model.n_features_in_, model.n_shards), ())
    return row | dict(zip(("published", "its range", "its time"), published, strict=False))


def table(study, simulations):
    diagonal = [operator_error(each.X.var(axis=0, ddof=1).__mul__, each) for each in simulations]
    rows = {("", "sample variances alone"): summary(diagonal)}
    for prior in ("paper", "default"):
        for name, settings in methods(study, simulations[0].loadings.shape[1]).items():
            rows[prior, name] = measure(
                simulations, settings | study.chain | {"prior": prior, "num_chains": 1}
            )
    return pd.DataFrame(rows).T.fillna("")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=STUDIES)
    parser.add_argument("--features", nargs="+", type=int, help="only these values of p")
    parser.add_argument("--loadings", choices=LOADINGS, default="grouped")
    parser.add_argument("--seeds", type=int, help="how many datasets; the source has 20")
    arguments = parser.parse_args()
    for name in arguments.studies:
        study, simulate = STUDIES[name], LOADINGS[arguments.loadings]
        for problem in study.problems:
            if arguments.features and problem.n_features not in arguments.features:
                continue
            seeds = range(arguments.seeds or study.datasets)
            found = table(study, [simulate(**problem._asdict(), random_state=seed) for seed in seeds])
            print(f"\n{name}: {problem}, {len(seeds)} datasets\n{found.to_string()}", flush=True)
