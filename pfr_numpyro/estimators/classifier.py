"""Partial factor probit regression of a binary response."""

from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float, Shaped
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags

from pfr_numpyro.estimators.inputs import name_some
from pfr_numpyro.estimators.labels import decode_labels, encode_labels
from pfr_numpyro.estimators.regression_base import PartialFactorEstimator
from pfr_numpyro.estimators.regression_design import Response


class PartialFactorClassifier(ClassifierMixin, PartialFactorEstimator):
    """The probit form of ``PartialFactorRegressor``, with the same parameters, for any two labels.

    At each draw, the probability of ``classes_[1]`` is Φ(intercept + xᵀβ). With ``nonlinear`` that is
    the linear part, and the kernel terms are added within Φ.
    """

    _response_kind = "binary"
    # Any more would let a wild cell in a useless column turn every probability into a half.
    _most_doubt = 1.0

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _encode_response(self, y: pd.Series) -> Response:
        known = y.dropna().astype(object).infer_objects()
        classes = pd.Index(known.unique())
        if classes.dtype.kind == "f" and not np.isfinite(classes).all():
            raise ValueError("y contains infinity. Use NaN for a row without a class.")
        if len(classes) == 1:
            raise ValueError(f"y has one class, {name_some(classes)}, and a classifier needs two.")
        if len(classes) > 2 and classes.dtype.kind == "f" and (classes % 1 != 0).any():
            raise ValueError("Unknown label type: y is continuous. Use PartialFactorRegressor.")
        if len(classes) > 2:
            raise ValueError(
                f"Only binary classification is supported. y has {len(classes)} classes "
                f"({name_some(classes)}): wrap the classifier in sklearn.multiclass.OneVsRestClassifier."
            )
        classes = classes.sort_values(
            key=(lambda labels: labels.map(str)) if classes.dtype == object else None
        )
        signs = np.full(len(y), np.nan)
        signs[y.notna().to_numpy()] = np.where(known == classes[1], 1, -1)
        return Response(signs, 0.0, 1.0, {"classes": encode_labels(classes)})

    def _adopt(self, idata: xr.DataTree, columns: pd.Index | None) -> Self:
        self.classes_ = decode_labels(idata["observed_data"].attrs["classes"]).to_numpy()
        return super()._adopt(idata, columns)

    def predict_log_proba(self, X: Any) -> Float[np.ndarray, "n 2"]:
        return self._predictive(X).apply(self._likelihood.log_class_probabilities)

    def predict_proba(self, X: Any) -> Float[np.ndarray, "n 2"]:
        """Each class's posterior predictive probability. Gaps in X are integrated out."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> Shaped[np.ndarray, " n"]:
        """The more probable class."""
        more_probable = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[more_probable]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy, over the rows that have a response."""
        return super().score(*self._labelled_rows(X, y, sample_weight))
