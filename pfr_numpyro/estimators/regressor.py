"""Partial factor regression of a continuous response."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.base import RegressorMixin

from pfr_numpyro.estimators.regression_base import PartialFactorEstimator
from pfr_numpyro.estimators.regression_design import Response
from pfr_numpyro.estimators.scaling import fit_scaling
from pfr_numpyro.regression.mixture import NormalMixture
from pfr_numpyro.run.diagnostics import interval_tails


class PartialFactorRegressor(RegressorMixin, PartialFactorEstimator):
    """Bayesian regression that leans on the predictors' factors without being confined to them.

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
        ``thinning="auto"`` starts at 1, and runs on with more while the chains have not converged.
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
                stacklevel=5,
            )
        return Response(numbers, 0.0, 1.0, {})

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean and, on request, standard deviation. Gaps in X are integrated out."""
        predictive = self._predictive(X)
        return (predictive.mean(), predictive.apply(NormalMixture.std)) if return_std else predictive.mean()

    def predict_interval(self, X: Any, prob: float = 0.9) -> Float[np.ndarray, "n 2"]:
        """Central intervals that hold each new y with probability ``prob``."""
        tails = interval_tails(prob)
        return self._predictive(X).apply(
            lambda mixture: np.column_stack([mixture.quantile(tail) for tail in tails])
        )

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², over the rows that have a response."""
        return super().score(*self._labelled_rows(X, y, sample_weight))
