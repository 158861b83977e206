"""The factor structure of any fitted estimator, in one form, over its modelled columns."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from sklearn.utils.validation import check_is_fitted

from pfr_numpyro.core.factor_model import FactorModel
from pfr_numpyro.covariance.posterior import CovariancePosterior
from pfr_numpyro.estimators.base import BayesianEstimator
from pfr_numpyro.estimators.covariance import FactorCovariance
from pfr_numpyro.estimators.regression_base import PartialFactorEstimator
from pfr_numpyro.regression.sparse.selection import factors_in_use
from pfr_numpyro.spectral.alignment import match_loadings

type Fitted = FactorCovariance | PartialFactorEstimator


def require_fitted(model: Any, *, regression: bool = False) -> None:
    if not isinstance(model, PartialFactorEstimator if regression else BayesianEstimator):
        wanted = (
            "PartialFactorRegressor or PartialFactorClassifier" if regression else "pfr_numpyro estimator"
        )
        raise TypeError(f"This plot needs a fitted {wanted}, not {type(model).__name__}.")
    check_is_fitted(model)


def chosen_factors(model: Fitted, factors: Any = None, default: int | None = None) -> Int[np.ndarray, " m"]:
    """The factors' numbers, checked. None stands for the ``default`` strongest, or for all."""
    every = np.arange(model.n_factors_)
    if not len(every):
        raise ValueError("This model has no factors to plot.")
    if factors is None:
        return every[:default]
    chosen = np.atleast_1d(factors)
    is_list = chosen.ndim == 1 and chosen.size and chosen.dtype.kind in "iu"
    if not (is_list and np.isin(chosen, every).all()):
        raise ValueError(f"factors must be numbers from 0 to {every[-1]}, not {factors!r}.")
    return chosen


def mean_factor_model(model: Fitted) -> FactorModel:
    """The aligned mean loadings, and the noise that they leave, on the model's scale."""
    if not isinstance(model, FactorCovariance):
        return model._factor_model
    return model._factors.mean_model.centered_marginal(model.posterior_.varies)


def factor_correlations(model: Fitted) -> Float[np.ndarray, "k p"]:
    """The correlation of each factor with each column: its loading, in the column's standard deviations."""
    return mean_factor_model(model).factor_correlations


def explained_share_draws(model: Fitted) -> Float[np.ndarray, "chain draw k"]:
    """Each aligned factor's share of the total variance, on the model's scale."""
    if isinstance(model, FactorCovariance):
        return model._factors.explained_share_draws()
    draws, psi = _factor_draws(model)
    rotations = match_loadings(draws, model._factor_model.loadings).rotations
    grams = (draws @ draws.mT).astype(float)
    total = np.trace(grams, axis1=1, axis2=2) + (psi**2).sum(axis=1)
    return (np.vecdot(rotations @ grams, rotations) / total[:, None])[None]


def correlation_matrix(model: Fitted, columns: Int[np.ndarray, " m"]) -> Float[np.ndarray, "m m"]:
    """The correlations of the posterior mean covariance, among some of the modelled columns."""
    if isinstance(model, FactorCovariance):
        positions = np.flatnonzero(model.posterior_.varies)[columns]
        covariance = CovariancePosterior(model.idata_.isel(feature=positions)).dense
    else:
        draws, psi = _factor_draws(model)
        stacked = np.concatenate(draws[..., columns], dtype=float)
        covariance = stacked.T @ stacked + np.diag((psi[:, columns] ** 2).sum(axis=0))
    sd = np.sqrt(np.diagonal(covariance))
    return covariance / sd / sd[:, None]


def n_factors_probability(model: Fitted) -> pd.Series:
    """The posterior of the number of factors. A sparse regression counts those that join columns."""
    if isinstance(model, FactorCovariance):
        return model.n_factors_probability_
    if not hasattr(model, "inclusion_probability_"):
        raise ValueError(
            f"This regression held its number of factors at {model.n_factors_}. Only FactorCovariance and "
            "sparse=True learn it. See plots.variance_explained."
        )
    in_use = factors_in_use(_factor_draws(model)[0].mT)
    return pd.Series(in_use).value_counts(normalize=True).sort_index()


def _factor_draws(model: Fitted) -> tuple[Float[np.ndarray, "draw k p"], Float[np.ndarray, "draw p"]]:
    """A regression's loadings and noise standard deviations."""
    loadings, psi = (model.idata_["factor_draws"][name].data for name in ("loadings", "psi"))
    psi = psi.reshape(-1, psi.shape[-1])
    return loadings.reshape(*psi.shape, loadings.shape[-1]).mT, psi
