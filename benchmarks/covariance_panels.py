"""Real panels: the risk of minimum-variance portfolios, backtested and as foretold, and log density."""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.covariance_common import (
    ledoit_wolf_of_correlations,
    nonlinear_shrinkage_of_correlations,
    timed_fit,
)

# Each panel's window and holding period, in rows.
RETURNS = {"sp500_daily_2010": (126, 21), "ftse100_weekly": (104, 16)}
OTHERS = ("fred_md_panel", "lusc_rnaseq", "glass_epxma")
SPLITS = 3


def read_panel(folder, name):
    return pd.read_csv(folder / f"{name}.csv.gz").select_dtypes("number").to_numpy(float)


def backtest(X, estimate, window, step):
    """The standard deviation of the returns of a portfolio that is chosen again every ``step`` rows."""
    returns = []
    for stop in range(window, len(X), step):
        weights = np.linalg.solve(estimate(X[stop - window : stop]), np.ones(X.shape[1]))
        returns.extend(X[stop : stop + step] @ weights / weights.sum())
    return np.std(returns)


def held_out_density(X, estimate, seed):
    """The normal log density of a held-out cell, on the scale of the training rows."""
    order = np.random.default_rng(seed).permutation(len(X))
    train, test = np.split(X[order], [min(round(0.75 * len(X)), 150)])
    varies = np.ptp(train, axis=0) > 0
    train, test = ((part - train.mean(0))[:, varies] / train.std(0)[varies] for part in (train, test))
    covariance = stats.Covariance.from_cholesky(np.linalg.cholesky(estimate(train)))
    return stats.multivariate_normal(cov=covariance).logpdf(test).mean() / varies.sum()


def portfolio_variances(X, window, seed):
    """With the rows shuffled: a portfolio's variance on the rest, and its held-out and in-sample ones."""
    train, test = np.split(np.random.default_rng(seed).permutation(X), [window])
    risk = timed_fit(train, method="mean")[0].held_out_risk(train)
    return np.var(test @ risk.weights), risk.variance, risk.in_sample_variance


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds each panel as NAME.csv.gz")
    parser.add_argument("--panels", nargs="+", default=[*RETURNS, *OTHERS])
    parser.add_argument("--settings", nargs="+", default=['{"method": "mean"}'], help="as JSON")
    parser.add_argument("--shuffles", type=int, default=0, help="of the returns, to test held_out_risk on")
    arguments = parser.parse_args()
    methods = {"Ledoit-Wolf": ledoit_wolf_of_correlations, "nonlinear": nonlinear_shrinkage_of_correlations}
    for text in arguments.settings:
        methods[text] = lambda X, text=text: timed_fit(X, **json.loads(text))[0].covariance_
    for name in arguments.panels:
        X = read_panel(arguments.folder, name)
        if arguments.shuffles and name in RETURNS:
            found = [portfolio_variances(X, RETURNS[name][0], seed) for seed in range(arguments.shuffles)]
            realised, *foretold = np.transpose(found)
            for kind, variances in zip(("held-out", "in-sample"), foretold, strict=True):
                ratio, each = realised.sum() / variances.sum(), np.round(realised / variances, 2)
                print(f"{name}, realised over {kind} variance: {ratio:.2f}, by shuffle {each}", flush=True)
            continue
        for method, estimate in methods.items():
            if name in RETURNS:
                figure = f"risk {100 * backtest(X, estimate, *RETURNS[name]):.4f}%"
            else:
                densities = [held_out_density(X, estimate, seed) for seed in range(SPLITS)]
                figure = f"log density {np.mean(densities):.3f}, by split {np.round(densities, 3)}"
            print(f"{name}, {method}: {figure}", flush=True)
