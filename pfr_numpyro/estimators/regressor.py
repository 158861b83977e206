"""Partial factor regression of one continuous response or several."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags

from pfr_numpyro.estimators.base import require_count
from pfr_numpyro.estimators.inputs import Table, name_some
from pfr_numpyro.estimators.labels import coordinate
from pfr_numpyro.estimators.regression_base import PartialFactorEstimator
from pfr_numpyro.estimators.regression_design import Response, SeparateFits, split_responses
from pfr_numpyro.estimators.regression_draws import JointPredictive
from pfr_numpyro.estimators.regression_predictive import Predictive
from pfr_numpyro.estimators.scaling import fit_scaling
from pfr_numpyro.regression.mixture import NormalMixture
from pfr_numpyro.run.diagnostics import interval_tails

MOST_RESPONSES = 24


class PartialFactorRegressor(RegressorMixin, PartialFactorEstimator):
    """Bayesian regression that leans on the predictors' factors without being confined to them.

    A y of several columns gets one joint fit, and any of them may have gaps. ``coef_`` and the tables then
    start with an axis of responses, and predictions have one after the rows.

    Parameters
    ----------
    n_factors
        ``"auto"`` reads the number of factors from the singular values. An integer is lowered to what
        the data allow, and 0 gives a plain horseshoe regression.
    prior
        ``"default"``, ``"paper"`` or a ``RegressionPrior``.
    robust
        True averages repeated rows, allows for gross errors in X and y, and guards predictions against wild
        cells: see ``training_outliers``. False, or the paper's prior, gives the plain normal model.
    preprocess
        Steps for each row, which are saved with the model, as in ``["snv", {"savgol": {"derivative": 1}}]``.
        They are "snv", "msc", "savgol", "range", "log1p" and "clr". Results describe ``preprocessed(X)``.
    spectrum
        ``"auto"`` adds a ridge on a smoothed derivative where the columns form a spectrum. True declares
        that their order matters, and False that it does not.
    nonlinear
        True adds Gaussian processes on the rows, for at most 1,000 samples. The fit, and its saved file,
        then hold the training rows.
    standardize
        False keeps the columns' relative scales, as spectra often need.
    covariates
        Names or positions of columns that get a wide normal prior and stay out of the factor model.
        Text or a categorical becomes a 0/1 column for each level but the first.
    sparse
        True gives loadings and effects point masses at zero, for variable selection.
    expected_direct_effects
        With ``sparse``, the prior mean number of predictors with a direct effect. None learns it.
    num_warmup, num_samples, num_chains, thinning
        Each chain makes ``num_warmup`` sweeps, then keeps ``num_samples`` draws, ``thinning`` sweeps apart.
        Unless ``num_samples`` or ``thinning`` is given, the chains run until they have converged.
    max_seconds
        Sampling stops this long after ``fit`` began, with a warning if it has not converged.
    dtype
        ``"float64"`` or ``"float32"``.
    random_state
        An integer, a NumPy generator or None.
    progress_bar
        None shows one in terminals and notebooks only.

    Attributes
    ----------
    coef_, intercept_
        Posterior means, in the units of ``preprocessed(X)`` and y. A constant column's coefficient is
        zero. With ``nonlinear`` they are the linear part only, and ``predict`` gives the whole.
    n_factors_
        The number of factors used.
    spectrum_
        The first and last label of each stretch of spectrum.
    inclusion_probability_, direct_inclusion_probability_
        With ``sparse``, the probabilities that each column's coefficient and direct effect are not zero.
    idata_
        The draws, as a ``DataTree`` for ArviZ.
    """

    _response_kind = "continuous"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self._can_fit_jointly()
        return tags

    def _read_response(self, y: Any, table: Table) -> Response:
        if (several := split_responses(y)) is None:
            return super()._read_response(y, table)
        (labels, columns), values = several, []
        if len(labels) > MOST_RESPONSES:
            raise SeparateFits(
                f"y has {len(labels)} columns, and one fit takes at most {MOST_RESPONSES}. Fit them in sets."
            )
        if (repeated := pd.Index(coordinate(labels)).duplicated()).any():
            raise ValueError(f"y has several columns named {name_some(labels[repeated])}.")
        for label, column in zip(labels, columns, strict=True):
            try:
                values.append(super()._read_response(column, table).values)
            except ValueError as error:
                raise ValueError(f"In y's column {label!r}: {error}") from None
        return Response(np.column_stack(values), 0.0, 1.0, {}, labels)

    def _encode_response(self, y: pd.Series) -> Response:
        if y.dtype.kind in "cmM":
            raise ValueError(f"y must hold real numbers, not {y.dtype}.")
        numbers = pd.to_numeric(y.astype(object), errors="coerce").to_numpy(float, na_value=np.nan)
        text = np.isnan(numbers) & y.notna().to_numpy()
        if text.any():
            raise ValueError(
                f"y holds {y[text].iloc[0]!r}, which is not a number. For classes, use the classifier."
            )
        if np.isinf(numbers).any():
            raise ValueError("y contains infinity. Use NaN for a row without a response.")
        center, _, varies = fit_scaling(numbers[:, None])
        if not varies[0]:
            raise ValueError(f"y is {center[0]:g} in every row, so there is nothing to regress.")
        if len(levels := np.unique(numbers[~np.isnan(numbers)])) == 2:
            warnings.warn(
                f"y has only the values {levels[0]:g} and {levels[1]:g}. If they are classes, use "
                "PartialFactorClassifier, which gives their probabilities.",
                skip_file_prefixes=(str(Path(__file__).parent),),
            )
        return Response(numbers, 0.0, 1.0, {})

    def for_response(self, label: Any) -> Self:
        """A joint fit's regressor of one response, with the same draws. It can be saved on its own."""
        return self._one_response(label)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean and, on request, standard deviation. Gaps in X are integrated out."""
        parts = self._predictives(X)
        mean = _side_by_side(parts, Predictive.mean)
        return (
            (mean, _side_by_side(parts, lambda part: part.apply(NormalMixture.std))) if return_std else mean
        )

    def predict_interval(self, X: Any, prob: float = 0.9) -> Float[np.ndarray, "n *response 2"]:
        """Central intervals that hold each new y with probability ``prob``."""
        ends = partial(NormalMixture.quantiles, levels=interval_tails(prob))
        return _side_by_side(self._predictives(X), lambda part: part.apply(ends))

    def predict_draws(
        self, X: Any, num_draws: int | None = None, *, random_state: Any = None
    ) -> Float[np.ndarray, "draw n *response"]:
        """Joint draws of the new rows' responses, for an interval of any sum or ratio of them.

        By default there is one for each draw of the posterior.
        """
        if num_draws is not None:
            require_count("num_draws", num_draws, 1)
        joint = JointPredictive.of(self._predictives(X), self.idata_)
        draws = joint.draw(num_draws, np.random.default_rng(random_state))
        return draws[..., 0] if self._responses is None else draws

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², over the rows that have a response. For several, the mean of their R²."""
        rows = self._read_new(X)
        if self._responses is None:
            return super().score(*self._labelled_rows(rows, y, sample_weight))
        scores = []
        for index, column in enumerate(self._response_columns(y).values()):
            known, observed, weights = self._labelled_rows(rows, column, sample_weight)
            if len(observed):
                scores.append(
                    r2_score(observed, self._predictives(known)[index].mean(), sample_weight=weights)
                )
        if not scores:
            raise ValueError("Every y is missing, so there is nothing to score.")
        return float(np.mean(scores))

    def _response_columns(self, y: Any) -> dict[Any, Any]:
        """A joint fit's responses in its order. If the fit and y both have names, those are matched."""
        assert self._responses is not None
        fitted, (labels, columns) = self._responses, split_responses(y) or (pd.RangeIndex(1), [y])
        numbered = any(each.equals(pd.RangeIndex(len(each))) for each in (fitted, labels))
        if len(labels) != len(fitted) or not (numbered or set(labels) == set(fitted)):
            raise ValueError(f"y must have a column for each fitted response: {name_some(fitted)}.")
        given = dict(zip(fitted if numbered else labels, columns, strict=True))
        return {label: given[label] for label in fitted}


def _side_by_side(parts: list[Predictive], statistic: Callable[[Predictive], np.ndarray]) -> np.ndarray:
    """Several responses get an axis after the rows'."""
    found = [statistic(part) for part in parts]
    return found[0] if len(found) == 1 else np.stack(found, axis=1)
