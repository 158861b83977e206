"""Partial factor probit regression of two classes or more."""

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
from pfr_numpyro.estimators.regression_draws import JointPredictive

# Past the first, classes that are mostly single rows are taken for ids or measurements.
FEW_CLASSES, MOST_CLASSES = 10, 50


class PartialFactorClassifier(ClassifierMixin, PartialFactorEstimator):
    """The probit form of ``PartialFactorRegressor``, with the same parameters, for any labels.

    With two classes, the probability of ``classes_[1]`` at each draw is Φ(intercept + xᵀβ). With
    ``nonlinear`` that is the linear part, and the kernel terms are added within Φ. With more, the fit is a
    multinomial probit: ``coef_`` has a row for each class's utility, and the rows sum to zero.
    """

    _response_kind = "binary"
    # Any more would let a wild cell in a useless column turn every probability into a half.
    _most_doubt = 1.0

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self._can_fit_jointly()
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
        if len(classes) > min(MOST_CLASSES, max(len(known) / 2, FEW_CLASSES)):
            raise ValueError(
                f"y has {len(classes)} classes in {len(known)} rows ({name_some(classes)}). A fit takes "
                f"at most {MOST_CLASSES}, of two rows each on average. For a quantity, use "
                "PartialFactorRegressor."
            )
        ordered = classes.sort_values(
            key=(lambda labels: labels.map(str)) if classes.dtype == object else None
        )
        numbers, attrs = np.full(len(y), np.nan), {"classes": encode_labels(ordered)}
        if len(classes) == 2:
            numbers[y.notna().to_numpy()] = np.where(known == ordered[1], 1, -1)
            return Response(numbers, 0.0, 1.0, attrs)
        # The sampler takes the classes as they first appear, so that their names change no draw.
        numbers[y.notna().to_numpy()] = classes.get_indexer(known)
        return Response(numbers, 0.0, 1.0, attrs, classes)

    def _adopt(self, idata: xr.DataTree, columns: pd.Index | None) -> Self:
        self.classes_ = decode_labels(idata["observed_data"].attrs["classes"]).to_numpy()
        return super()._adopt(idata, columns)

    def predict_log_proba(self, X: Any) -> Float[np.ndarray, "n classes"]:
        parts = self._predictives(X)
        if len(parts) == 1:
            return parts[0].apply(self._likelihood.log_class_probabilities)
        sigma = self.idata_["posterior"].dataset["sigma"].values.ravel()
        sampled_as = self.idata_["responses"].dataset["sampled_as"].values
        return np.log(JointPredictive.of(parts, self.idata_).class_probabilities(sigma, sampled_as))

    def predict_proba(self, X: Any) -> Float[np.ndarray, "n classes"]:
        """Each class's posterior predictive probability. Gaps in X are integrated out."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> Shaped[np.ndarray, " n"]:
        """The most probable class."""
        most_probable = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[most_probable]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy, over the rows that have a response."""
        return super().score(*self._labelled_rows(X, y, sample_weight))
