"""What the regressor and the classifier share."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from pfr_numpyro.estimators.base import require_flag
from pfr_numpyro.estimators.inputs import read_table
from pfr_numpyro.estimators.regression_design import MIN_ROWS, Design, plan_design, read_response
from pfr_numpyro.estimators.regression_predictive import Predictive
from pfr_numpyro.estimators.regression_run import Units, plan_factors, require_room, start_chains
from pfr_numpyro.estimators.regression_sampling import affordable_thinning, sample_regression
from pfr_numpyro.estimators.regression_tree import factor_groups, posterior_groups
from pfr_numpyro.estimators.selection import SelectionMixin
from pfr_numpyro.estimators.selection_tree import found_factors, selection_group
from pfr_numpyro.regression.factor_model import STORED, distance_limits, from_stored
from pfr_numpyro.regression.prior import RegressionPrior
from pfr_numpyro.regression.sparse.prior import SparsePrior
from pfr_numpyro.regression.start import prepare_data
from pfr_numpyro.run.convergence import longer_run, warn_if_unconverged
from pfr_numpyro.run.diagnostics import interval_tails, summarize
from pfr_numpyro.run.runner import Run, make_job, numerics, run_chains
from pfr_numpyro.run.schedule import Schedule
from pfr_numpyro.spectral.rank import refuse_improper

SNAPSHOTS = 25
DEFAULT_SAMPLES = 1000


class PartialFactorEstimator(TransformerMixin, SelectionMixin):
    """The parameters are described under ``PartialFactorRegressor``."""

    prior_type = RegressionPrior
    _binary: ClassVar[bool]

    def __init__(
        self,
        n_factors: int | str = "auto",
        *,
        prior: str | RegressionPrior = "default",
        standardize: bool = True,
        covariates: Any = None,
        sparse: bool = False,
        expected_direct_effects: float | None = None,
        num_warmup: int = 500,
        num_samples: int = DEFAULT_SAMPLES,
        num_chains: int = 4,
        thinning: int | str = "auto",
        dtype: str = "float64",
        random_state: Any = None,
        progress_bar: bool | None = None,
    ) -> None:
        self.n_factors = n_factors
        self.prior = prior
        self.standardize = standardize
        self.covariates = covariates
        self.sparse = sparse
        self.expected_direct_effects = expected_direct_effects
        self.num_warmup = num_warmup
        self.num_samples = num_samples
        self.num_chains = num_chains
        self.thinning = thinning
        self.dtype = dtype
        self.random_state = random_state
        self.progress_bar = progress_bar

    def _check_settings(self) -> None:
        super()._check_settings()
        require_flag("sparse", self.sparse)
        if self.expected_direct_effects is not None and not self.sparse:
            raise ValueError("expected_direct_effects needs sparse=True.")

    def _encode_response(self, y: pd.Series) -> tuple[Float[np.ndarray, " n"], float, float, dict[str, str]]:
        """y as numbers, the centre and divisor that put it on the model's scale, and attributes to keep."""
        raise NotImplementedError

    def fit(self, X: Any, y: Any) -> Self:
        """Sample the posterior. NaN in X is modelled, and rows with NaN in y still inform the factors."""
        self._check_settings()
        prior = RegressionPrior.resolve(self.prior, binary=self._binary, dtype=self.dtype)
        table = read_table(X, min_rows=MIN_ROWS)
        y = read_response(y, table, type(self).__name__)
        if y.count() < MIN_ROWS:
            raise ValueError(
                f"y has {y.count()} sample(s) that are not NaN, and a fit needs at least {MIN_ROWS}."
            )
        y, y_center, y_scale, attrs = self._encode_response(y)
        require_room(len(y), len(table.labels), self.num_chains, self.n_factors)
        design = plan_design(table, self.covariates, self.standardize, ~np.isnan(y))
        predictors, labels = design.predictors(table.values), table.labels[design.is_predictor]
        if self.sparse:
            prior = SparsePrior.over(prior, self.expected_direct_effects, len(labels))
        n_factors, capacity = plan_factors(predictors, self.n_factors, prior)
        if n_factors and not (prior.noise_floor or prior.min_noise):
            refuse_improper(predictors, n_factors, labels.tolist())

        covariates = design.standardized(table.values, design.is_covariate)
        data = prepare_data(predictors, (y - y_center) / y_scale, covariates, n_factors, capacity, prior)
        seed = self._seed()
        sampler, states = start_chains(data, capacity, prior, self._binary, self.num_chains, seed.spawn(1)[0])
        inputs = (data, Units.of(design, y_scale))

        def run_from(states: Sequence[Any], schedule: Schedule) -> Run:
            with numerics(self.dtype):
                return run_chains(
                    make_job(sampler, inputs, states, seed.spawn(1)[0], schedule), self.progress_bar
                )

        least, most = (
            (1, affordable_thinning(*predictors.shape)) if self.thinning == "auto" else [self.thinning] * 2
        )
        schedule = Schedule(self.num_warmup, self.num_samples, least, SNAPSHOTS)
        attempt = sample_regression(run_from, states, schedule, most, self._binary)
        run = attempt.draws

        groups = posterior_groups(run, table, design, y, y_center, y_scale, self._binary)
        groups["diagnostics"] = attempt.mixing.to_xarray().assign_attrs(thinning=int(attempt.thinning))
        axes = None
        if self.sparse:
            factors = found_factors(run, keep_all=self.n_factors != "auto")
            groups["selection"] = selection_group(run, factors, predictors, labels, y_scale)
            axes = factors.loadings
        groups |= factor_groups(run, schedule, predictors, labels, n_factors, float(data.noise_floor), axes)
        groups["observed_data"].attrs |= attrs
        self._adopt(xr.DataTree.from_dict(groups), table.columns)
        remedy = longer_run(self.num_warmup, max(self.num_samples, DEFAULT_SAMPLES), attempt.thinning)
        warn_if_unconverged(attempt, remedy)
        if self.sparse:
            self._warn_if_chains_disagree(remedy)
        return self

    def _adopt(self, idata: xr.DataTree, columns: pd.Index | None) -> Self:
        self._design = Design(*(idata["constant_data"].dataset[name].values for name in Design._fields))
        self._factor_model = from_stored(*(idata["factor_model"].dataset[name].values for name in STORED))
        self.n_factors_ = len(self._factor_model.loadings)
        self.coef_ = idata["posterior"].dataset["beta"].values.mean(axis=(0, 1), dtype=float)
        self.intercept_ = float(idata["posterior"].dataset["intercept"].values.mean())
        super()._adopt(idata, columns)._adopt_selection()
        return self

    def diagnostics(self) -> pd.DataFrame:
        """The worst R-hat, and the least and median ESS, of the coefficients, predictions and noise."""
        check_is_fitted(self)
        return self.idata_["diagnostics"].to_dataset().to_dataframe()

    def summary(self, prob: float = 0.9) -> pd.DataFrame:
        """Each coefficient's mean, standard deviation, central interval, ESS and R-hat.

        A sparse fit adds the probabilities of inclusion and of each sign.
        """
        check_is_fitted(self)
        table = summarize(self.idata_["posterior"].dataset["beta"].values, self._labels, prob)
        return table.assign(**self._inclusion_columns()) if self._is_sparse else table

    def transform(self, X: Any) -> Float[np.ndarray, "n k"]:
        """Factor scores, strongest factor first."""
        values = self._read_new(X).values
        return self._factor_model.scores(self._design.predictors(values))

    @property
    def loadings_(self) -> pd.DataFrame:
        """The change in each column, in its own units, for one unit of each of ``transform``'s scores."""
        check_is_fitted(self)
        design, loadings = self._design, np.zeros((self.n_features_in_, self.n_factors_))
        loadings[design.is_predictor] = (self._factor_model.loadings * design.scale[design.is_predictor]).T
        return pd.DataFrame(loadings, index=self._labels, columns=self.get_feature_names_out())

    def outlier_distances(self, X: Any, prob: float = 0.99) -> pd.DataFrame:
        """Each new row's distances within and from the factor space, their limits, and whether it passes one.

        A row like the training rows stays within both limits with probability about ``prob``.
        """
        interval_tails(prob)
        table = self._read_new(X)
        distances = self._factor_model.distances(self._design.predictors(table.values))
        limits = distance_limits(self.idata_["factor_model"].dataset["held_out"].values, prob)
        columns = {
            "score_distance": distances[:, 0],
            "score_limit": limits[0],
            "residual_distance": distances[:, 1],
            "residual_limit": limits[1],
            "outlier": (distances > limits).any(axis=1),
        }
        return pd.DataFrame(columns, index=table.rows)

    def _labelled_rows(self, X: Any, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray, Any]:
        """The arguments of ``score``, checked as in ``fit``, and without the rows that have no response."""
        table = self._read_new(X)
        y = read_response(y, table, type(self).__name__)
        known = y.notna().to_numpy()
        weights = None if sample_weight is None else np.asarray(sample_weight)[known]
        return table.values[known], np.array(y[known].tolist()), weights

    def _predictive(self, X: Any) -> Predictive:
        values = self._read_new(X).values
        self._design.refuse_covariate_gaps(values, self._labels)
        return Predictive(values, self.idata_, self._design, self._factor_model, self.coef_, self.intercept_)
