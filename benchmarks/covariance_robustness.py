"""Wild rows and cells, and the coverage and convergence of fits to Student t rows."""

import argparse
import time

import numpy as np
import pandas as pd

from benchmarks.covariance_common import DESIGNS, nonzero_entries, print_means, timed_fit
from pfr_numpyro import datasets
from pfr_numpyro.estimators.covariance_fit import worst_tenth
from pfr_numpyro.run.convergence import shortfalls

SHARE = 0.03
SIZES = {"n_samples": 100, "n_features": 200}
TABLES = {
    "sparse": lambda seed: DESIGNS["sparse"](**SIZES, n_factors=6, random_state=seed),
    "dense": lambda seed: DESIGNS["dense"](**SIZES, n_factors=6, random_state=seed),
    "returns": lambda seed: datasets.make_returns(**SIZES, random_state=seed),
}


def student_rows(X, dof, rng):
    """With the same covariance."""
    return X * np.sqrt((dof - 2) / rng.chisquare(dof, (len(X), 1)))


def damaged(X, rng):
    """Some rows are 8 to 100 times too large, or some columns hold a cell 20 to 1,000 deviations out."""
    (n, p), rows, cells = X.shape, X.copy(), X.copy()
    count, columns = round(SHARE * n), rng.choice(p, round(SHARE * p), replace=False)
    rows[rng.choice(n, count, replace=False)] *= np.exp(rng.uniform(np.log(8), np.log(100), (count, 1)))
    sizes = rng.choice([-1, 1], len(columns)) * np.exp(rng.uniform(np.log(20), np.log(1000), len(columns)))
    cells[rng.integers(n, size=len(columns)), columns] = sizes * X.std(axis=0)[columns]
    return {"rows": rows, "cells": cells}


def errors(seeds):
    records = []
    for name, make in TABLES.items():
        for seed in seeds:
            simulation = make(seed)
            tables = {"clean": simulation.X} | damaged(simulation.X, np.random.default_rng([1, seed]))
            found = {
                kind: np.linalg.norm(timed_fit(X, method="mean")[0].covariance_ - simulation.covariance)
                for kind, X in tables.items()
            }
            records.append(
                {"table": name} | {kind: found[kind] / found["clean"] for kind in ("rows", "cells")}
            )
    print_means(records, "table")
    print("The worst:", pd.DataFrame(records).groupby("table").max().round(2), sep="\n", flush=True)


def coverage(seeds):
    """Of 90% intervals, on entries whose correlation is beyond three of its standard errors."""
    records = []
    for dof in (3, 5, 8):
        for name in DESIGNS:
            for seed in seeds:
                truth = (simulation := TABLES[name](seed)).covariance
                X = student_rows(simulation.X, dof, np.random.default_rng([dof, seed]))
                clear = truth**2 > 9 / len(X) * np.outer(np.diag(truth), np.diag(truth))
                rows, cols = nonzero_entries(truth * clear, 500)
                model, _ = timed_fit(X, num_chains=1, thinning=2)
                _, lower, upper = model.posterior_.entries(rows, cols, 0.9)
                covered = np.mean((lower < truth[rows, cols]) & (truth[rows, cols] < upper))
                records.append({"dof": dof, "table": name, "coverage": covered})
    print_means(records, ["dof", "table"])


def convergence(seeds):
    """Default fits at n = 200 and p = 1000."""
    for seed in seeds:
        for dof in (3, 8):
            for name, make in DESIGNS.items():
                X = student_rows(make(random_state=seed).X, dof, np.random.default_rng([dof, seed]))
                model, seconds = timed_fit(X, time.process_time)
                (r_hat, ess), draws = (found := worst_tenth(model.idata_)).iloc[0], model.idata_["posterior"]
                print(
                    f"{name}, t{dof}: R-hat {r_hat:.3f}, ESS {ess:.0f}, converged {shortfalls(found).empty}, "
                    f"ν {draws['tail_dof'].values.mean():.1f}, {model.n_factors_} factors, {seconds:.0f} s",
                    flush=True,
                )


if __name__ == "__main__":
    studies = {"errors": (errors, 8), "coverage": (coverage, 12), "convergence": (convergence, 1)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", default=list(studies), choices=list(studies))
    parser.add_argument("--seeds", type=int, help="how many datasets")
    arguments = parser.parse_args()
    for study, count in map(studies.get, arguments.studies):
        study(range(arguments.seeds or count))
