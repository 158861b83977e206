"""The Bayesian regressions that the paper compares. Each gives its mean coefficients and intercept."""

import warnings
from functools import partial

import numpy as np

from pfr_numpyro import ConvergenceWarning, FactorCovariance, PartialFactorRegressor

MOST_FACTORS = 3
SHORT = {"num_chains": 2, "thinning": 1}


def heuristic_n_factors(X):
    """The paper's rule: the place of the widest gap in the singular values, or 3 if that is less."""
    singular = np.linalg.svd(X, compute_uv=False)
    return min(1 + int(np.diff(singular).argmin()), MOST_FACTORS)


def quiet_fit(estimator, *data):
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return estimator.set_params(random_state=0, progress_bar=False).fit(*data)


def partial_factor(X, y, **settings):
    model = quiet_fit(PartialFactorRegressor(**settings), X, y)
    return model.coef_, model.intercept_


def published_partial_factor(X, y):
    return partial_factor(X, y, prior="paper", n_factors=heuristic_n_factors(X - X.mean(axis=0)), **SHORT)


def horseshoe(X, y):
    return partial_factor(X, y, n_factors=0, robust=False, **SHORT)


def pure_factor(X, y, prior):
    """The model of Bhattacharya and Dunson (2011) for X and y together, which the paper calls BFR."""
    model = quiet_fit(FactorCovariance(prior=prior, num_chains=2, thinning=2), np.column_stack([X, y]))
    draws = model.regression_draws(X.shape[1])
    return draws.coef.mean(axis=(0, 1)), draws.intercept.mean()


FACTOR_METHODS = {
    ("partial factor", "paper"): published_partial_factor,
    ("partial factor", "default"): partial_factor,
    ("pure factor", "paper"): partial(pure_factor, prior="paper"),
    ("pure factor", "default"): partial(pure_factor, prior="default"),
}
