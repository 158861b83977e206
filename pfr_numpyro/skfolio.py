"""``FactorCovariance`` as a covariance estimator of skfolio, which this module needs installed."""

from typing import Any, Self

import numpy as np
import pandas as pd
from skfolio.moments import BaseCovariance
from sklearn.base import clone
from sklearn.utils.validation import validate_data

from pfr_numpyro.estimators.covariance import FactorCovariance


class SkfolioCovariance(BaseCovariance):
    """Pass it as the ``covariance_estimator`` of a skfolio prior.

    Parameters
    ----------
    estimator
        The ``FactorCovariance`` to fit. None is the fast one, with ``method="mean"`` and a fixed seed.

    Attributes
    ----------
    estimator_
        The fitted copy.
    """

    def __init__(self, estimator: FactorCovariance | None = None) -> None:
        # The estimate is positive definite as it stands.
        super().__init__(nearest=False)
        self.estimator = estimator

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """An asset with under two returns gets NaN, which is skfolio's mark for one that cannot be held."""
        values = validate_data(self, X, dtype=float, ensure_all_finite="allow-nan")
        active = (~np.isnan(values)).sum(axis=0) >= 2
        fast = FactorCovariance(method="mean", random_state=0, progress_bar=False)
        self.estimator_ = fast if self.estimator is None else clone(self.estimator)
        rows = X.loc[:, active] if isinstance(X, pd.DataFrame) else values[:, active]
        self.estimator_.fit(rows, sample_weight=sample_weight)
        self.location_, covariance = np.full(len(active), np.nan), np.full((len(active), len(active)), np.nan)
        self.location_[active] = self.estimator_.location_
        covariance[np.ix_(active, active)] = self.estimator_.covariance_
        self._set_covariance(covariance)
        return self
