"""What a user reads off any fitted regression: its coefficients, terms, factors and odd rows."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from pfr_numpyro.core.factor_model import FactorModel
from pfr_numpyro.estimators.bands import Columns, band_table, clear_bands
from pfr_numpyro.estimators.defining_columns import rank_columns
from pfr_numpyro.estimators.joint_tree import by_response
from pfr_numpyro.estimators.regression_outliers import labels_by_row, training_table
from pfr_numpyro.estimators.selection import SelectionMixin
from pfr_numpyro.regression.factor_model import distance_limits
from pfr_numpyro.run.diagnostics import interval_tails, summarize
from pfr_numpyro.spectral.guard import Guard


class SummaryMixin(SelectionMixin):
    """``_stretches`` has each stretch of spectrum's features, and ``_responses`` a joint fit's labels."""

    _factor_model: FactorModel
    _guard: Guard | None
    _stretches: list[Columns]
    _responses: pd.Index | None

    def diagnostics(self) -> pd.DataFrame:
        """The worst R-hat, and the least and median ESS, of the coefficients, predictions and noise."""
        check_is_fitted(self)
        return self.idata_["diagnostics"].to_dataset().to_dataframe()

    def summary(self, prob: float = 0.9) -> pd.DataFrame:
        """Each coefficient's mean, standard deviation, central interval, ESS and R-hat.

        A sparse fit adds the probabilities of inclusion and of each sign. Those of a nonlinear fit are
        its linear part only.
        """
        check_is_fitted(self)
        table = by_response(self.idata_, "beta", lambda draws: summarize(draws, self._labels, prob))
        return table.assign(**self._inclusion_columns()) if self._is_sparse else table

    def band_effects(self, bands: Any = None, prob: float = 0.9) -> pd.DataFrame:
        """For each (first, last) pair of labels, the posterior of the sum of its predictors' coefficients.

        Without ``bands``, it searches the spectrum for bands whose central interval excludes zero.
        """
        check_is_fitted(self)
        interval_tails(prob)
        beta = self.idata_["posterior"].dataset["beta"]
        return band_table(beta, *self._bands(bands, prob), prob)

    def _bands(self, bands: Any, prob: float) -> tuple[list[np.ndarray], list[Any]]:
        """Each band's features, and its two ends."""
        if bands is not None:
            return self._features.find_bands(bands := list(bands), self._design.is_predictor), bands
        stretches = self._stretches or self._features.runs(self._design.is_predictor)
        found = clear_bands(self.idata_["posterior"].dataset["beta"], stretches, prob)
        return found, [self._labels[columns[[0, -1]]].tolist() for columns in found]

    def term_shares(self, prob: float = 0.9) -> pd.DataFrame:
        """Each term's share of the explained variance: its posterior mean and central interval."""
        check_is_fitted(self)
        if "share" not in self.idata_["posterior"]:
            raise ValueError("This model was saved before format 3, and has no shares. Fit it again.")
        terms = pd.Index(self.idata_["posterior"].dataset["term"].values.tolist(), name="term")

        def table(shares: np.ndarray) -> pd.DataFrame:
            lower, upper = np.quantile(shares, interval_tails(prob), axis=(0, 1))
            return pd.DataFrame(
                {"share": shares.mean(axis=(0, 1), dtype=float), "lower": lower, "upper": upper}, terms
            )

        return by_response(self.idata_, "share", table)

    @property
    def spectrum_(self) -> list[tuple[Any, Any]]:
        """The first and last label of each stretch of columns that the fit took for a spectrum."""
        check_is_fitted(self)
        return [tuple(self._labels[columns[[0, -1]]].tolist()) for columns in self._stretches]

    @property
    def loadings_(self) -> pd.DataFrame:
        """The change in each column, in its own units, for one unit of each of ``transform``'s scores."""
        check_is_fitted(self)
        design, loadings = self._design, np.zeros((len(self._labels), self.n_factors_))
        loadings[design.is_predictor] = (self._factor_model.loadings * design.scale[design.is_predictor]).T
        return pd.DataFrame(loadings, index=self._labels, columns=self.get_feature_names_out())

    def defining_columns(self, count: int = 10) -> pd.DataFrame:
        """For each factor, the ``count`` columns that correlate most with it. A sparse fit lists members."""
        loadings, correlations = self.loadings_, np.zeros((self.n_factors_, len(self._labels)))
        correlations[:, self._design.is_predictor] = self._factor_model.factor_correlations
        members = self.factor_membership().to_numpy().T > 0.5 if self._is_sparse else True
        return rank_columns(correlations, loadings, count, members)

    def training_outliers(self) -> pd.DataFrame:
        """For each training row: whether it is an ``outlier``, what is odd, and the fit's ``action``."""
        check_is_fitted(self)
        if "training" not in self.idata_.children:
            raise ValueError(
                "This model was saved in format 1, which has no record of its rows. Fit it again."
            )
        return training_table(self.idata_.children["training"].dataset, self._labels, self._responses)

    def outlier_distances(self, X: Any, prob: float = 0.99) -> pd.DataFrame:
        """Each new row's distances within and from the factor space, their limits, and whether it passes one.

        A row like the training rows stays within both limits with probability about ``prob``. A row
        with ``wild_columns``, which the guard pulls in before a prediction, is an outlier too.
        """
        interval_tails(prob)
        table, wild = self._preprocess(X)
        predictors = self._design.predictors(table.values)
        distances = self._factor_model.distances(predictors)
        if self._guard is not None:
            wild[:, self._design.is_predictor] |= np.abs(self._guard.apply(predictors) - predictors) > 0
        limits = distance_limits(self.idata_["factor_model"].dataset["held_out"].values, prob)
        columns = {
            "score_distance": distances[:, 0],
            "score_limit": limits[0],
            "residual_distance": distances[:, 1],
            "residual_limit": limits[1],
            "outlier": (distances > limits).any(axis=1) | wild.any(axis=1),
            "wild_columns": labels_by_row(wild, self._labels),
        }
        return pd.DataFrame(columns, index=table.rows)
