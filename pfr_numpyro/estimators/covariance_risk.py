"""The risk of an optimised portfolio, from rows that played no part in choosing it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.base import clone

from pfr_numpyro.core.factor_model import MaskedRows
from pfr_numpyro.covariance.posterior import CovariancePosterior
from pfr_numpyro.estimators.base import require_count
from pfr_numpyro.estimators.covariance_training import FEWEST_ROWS, Training

type Portfolio = Callable[[Any], Any]


class PortfolioRisk(NamedTuple):
    """The ``weights`` that the fit gives, and the variance of a row's return under portfolios so chosen.

    ``in_sample_variance`` is wᵀΣw under the fit that chose w, which flatters it.
    """

    weights: pd.Series
    variance: float
    standard_error: float
    in_sample_variance: float


def minimum_variance(model: Any) -> Float[np.ndarray, " p"]:
    """Weights that add up to one. A constant column, such as cash, gets none."""
    direction = model.posterior_.solve(np.ones(model.n_features_in_))
    return direction / direction.sum()


def held_out_risk(model: Any, training: Training, portfolio: Portfolio, folds: int) -> PortfolioRisk:
    """Choose the portfolio again without each block of the fitted rows, and hold it over that block."""
    require_count("folds", folds, 2)
    values, powers = training.values, training.weights[training.fitted]
    size = len(values) - -(-len(values) // folds)
    if folds > len(values) or size < FEWEST_ROWS:
        raise ValueError(f"{len(values)} fitted rows are too few for {folds} folds.")

    def choose(fitted: Any) -> Float[np.ndarray, " p"]:
        weights = model.posterior_._vectors(portfolio(fitted))
        if weights.ndim != 1:
            raise ValueError("portfolio must return one weight for each column.")
        return weights

    weights, squares = choose(model), np.empty(len(values))
    refit = clone(model).set_params(half_life=None, method="map" if model.method == "map" else "mean")
    for block in np.array_split(np.arange(len(values)), folds):
        # All folds fit equally many rows, so that they share a compiled program.
        others = np.delete(np.arange(len(values)), block)[-size:]
        rows = (
            values[others] if model._columns is None else pd.DataFrame(values[others], columns=model._columns)
        )
        refit.fit(rows, sample_weight=powers[others])
        squares[block] = _squared_returns(refit.posterior_, values[block], choose(refit))
    shares = powers / powers.sum()
    variance = float(shares @ squares)
    error, in_sample = (
        np.linalg.norm(shares * (squares - variance)),
        weights @ model.posterior_.multiply(weights),
    )
    return PortfolioRisk(pd.Series(weights, model._labels), variance, float(error), float(in_sample))


def _squared_returns(
    posterior: CovariancePosterior, X: Float[np.ndarray, "m p"], weights: Float[np.ndarray, " p"]
) -> Float[np.ndarray, " m"]:
    """About the fit's mean. For a row with gaps it is the expected square, given the other cells."""
    rows = MaskedRows.of(posterior.deviations(X))
    mean, variance = posterior.draw(-1).project(rows, (weights * posterior.scale)[None])
    return mean[:, 0] ** 2 + variance[:, 0, 0]
