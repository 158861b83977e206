"""What lets a regression take raw rows, and answer in terms of its features."""

from typing import Any, Self

import pandas as pd
import xarray as xr
from sklearn.utils.validation import check_is_fitted

from pfr_numpyro.estimators.base import BayesianEstimator
from pfr_numpyro.estimators.features import Features, Preprocessed
from pfr_numpyro.estimators.inputs import Recode, Table


class FeatureMixin(BayesianEstimator):
    """``n_features_in_`` and ``feature_names_in_`` describe X. All results describe the features."""

    def preprocessed(self, X: Any) -> pd.DataFrame:
        """The columns that ``coef_`` multiplies: X after ``preprocess``, with its text covariates coded."""
        table = self._read_new(X)
        return pd.DataFrame(table.values, table.row_labels, self._labels, copy=True)

    def _adopt(self, idata: xr.DataTree, columns: pd.Index | None) -> Self:
        super()._adopt(idata, columns)
        self._features = Features.stored(idata, columns)
        self.n_features_in_ = len(self._features.kept)
        return self

    @property
    def _labels(self) -> pd.Index:
        return self._features.labels

    def _preprocess(self, X: Any) -> Preprocessed:
        check_is_fitted(self)
        features = self._features
        return features.apply(super()._read_new(X, features.number_levels if features.levels else None))

    def _read_new(self, X: Any, recode: Recode | None = None) -> Table:
        """The features of new rows. A ``Table`` has them already."""
        return X if isinstance(X, Table) else self._preprocess(X).table
