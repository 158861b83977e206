"""Covariance estimation by a factor model that finds its own size."""

import json
import math
import warnings
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from pfr_numpyro.covariance.chains import CovarianceRunner, RunSettings
from pfr_numpyro.covariance.factors import AlignedFactors, count_each_draw
from pfr_numpyro.covariance.fit_check import FitCheck, check_fit
from pfr_numpyro.covariance.map import ModeSearch
from pfr_numpyro.covariance.posterior import CovariancePosterior, RegressionDraws
from pfr_numpyro.covariance.prior import CovariancePrior
from pfr_numpyro.errors import MisfitWarning
from pfr_numpyro.estimators.base import BayesianEstimator, require_count, require_flag
from pfr_numpyro.estimators.column_names import find_in_matrix
from pfr_numpyro.estimators.covariance_fit import (
    FIRST_THINNING,
    PreparedFit,
    combine_draws,
    sample_posterior,
)
from pfr_numpyro.estimators.covariance_risk import Portfolio, PortfolioRisk, held_out_risk, minimum_variance
from pfr_numpyro.estimators.covariance_training import (
    Training,
    prepare_training,
    read_weights,
    training_table,
)
from pfr_numpyro.estimators.inputs import Table, read_table
from pfr_numpyro.run.convergence import longer_run, warn_if_unconverged
from pfr_numpyro.run.diagnostics import summarize
from pfr_numpyro.run.hosts import Hosts
from pfr_numpyro.run.memory import require_memory
from pfr_numpyro.run.runner import numerics
from pfr_numpyro.run.watch import Watch

DEFAULT_SAMPLES = 250
# The run of method="mean". Its Monte Carlo error is small beside the posterior's spread.
SHORT_RUN: dict[str, Any] = {"num_chains": 1, "num_warmup": 150, "num_samples": 125}


class FactorCovariance(TransformerMixin, BayesianEstimator):
    """The posterior of a covariance matrix ΛΛᵀ + Ω, under the multiplicative gamma process prior.

    Parameters
    ----------
    n_factors
        The number of factors in each shard. ``"auto"`` lets the data choose, and 0 is allowed.
    prior
        ``"default"``, ``"paper"`` or a ``CovariancePrior``.
    robust
        Whether rows are Student t, and repeats and gross errors are left out. ``prior="paper"`` never is.
    half_life
        The weights of the rows halve every so many rows back from the last.
    standardize
        False keeps the columns' relative scales in the prior.
    n_shards
        How many random groups the columns are split into. The groups are spread over JAX's devices.
    rho
        The correlation of the factors between shards: a number in [0, 1], or ``"learn"``. At 1 the
        posterior is that of the unsharded model. Anything else needs two shards or more.
    method
        ``"gibbs"`` samples the posterior. ``"mean"`` runs one short chain for its mean, and never warns.
        ``"map"`` finds one mode, and gives no intervals. The next four settings are for ``"gibbs"``.
    num_warmup, num_samples, num_chains, thinning
        Each chain makes ``num_warmup`` sweeps, then keeps ``num_samples`` draws, ``thinning`` sweeps apart.
        ``"auto"`` is 2, and then 10 if the chains of a small table have not converged.
    max_seconds
        Sampling stops this long after ``fit`` began, with a warning if it has not converged.
    max_draws_gib
        Draws that would take more memory than this are thinned further, down to one for each chain.
    dtype
        ``"float64"`` or ``"float32"``.
    random_state
        An integer, a NumPy generator or None.
    progress_bar
        None shows one in terminals and notebooks only.

    Attributes
    ----------
    location_, covariance_, precision_
        The posterior means of μ and Σ, and the inverse of the latter. The matrices are built on request.
    log_determinant_
        log|Σ|, without the constant columns.
    n_factors_
        The posterior mode of the number of factors.
    prior_
        The prior that was used, with the settings that the fit chose.
    posterior_
        A ``CovariancePosterior``, for blocks, intervals, products and solves in factored form.
    idata_
        The draws, as a ``DataTree`` for ArviZ.
    """

    prior_type = CovariancePrior

    def __init__(
        self,
        n_factors: int | str = "auto",
        *,
        prior: str | CovariancePrior = "default",
        robust: bool = True,
        half_life: float | None = None,
        standardize: bool = True,
        n_shards: int = 1,
        rho: float | str = 1.0,
        method: str = "gibbs",
        num_warmup: int = 250,
        num_samples: int = DEFAULT_SAMPLES,
        num_chains: int = 4,
        thinning: int | str = "auto",
        max_seconds: float | None = None,
        max_draws_gib: float = 1.0,
        dtype: str = "float64",
        random_state: Any = None,
        progress_bar: bool | None = None,
    ) -> None:
        self.n_factors = n_factors
        self.prior = prior
        self.robust = robust
        self.half_life = half_life
        self.standardize = standardize
        self.n_shards = n_shards
        self.rho = rho
        self.method = method
        self.num_warmup = num_warmup
        self.num_samples = num_samples
        self.num_chains = num_chains
        self.thinning = thinning
        self.max_seconds = max_seconds
        self.max_draws_gib = max_draws_gib
        self.dtype = dtype
        self.random_state = random_state
        self.progress_bar = progress_bar

    def _check_settings(self) -> None:
        super()._check_settings()
        require_flag("robust", self.robust)
        if not (self.half_life is None or _is_number(self.half_life, math.ulp(0), math.inf)):
            raise ValueError(f"half_life must be a positive number of rows or None, not {self.half_life!r}.")
        require_count("n_shards", self.n_shards, 1)
        if not (_is_number(self.rho, 0, 1) or (isinstance(self.rho, str) and self.rho == "learn")):
            raise ValueError(f'rho must be a number from 0 to 1, or "learn", not {self.rho!r}.')
        if self.rho != 1 and self.n_shards == 1:
            raise ValueError(f"rho={self.rho!r} links shards, so it needs n_shards of at least 2.")
        if self.method not in ("gibbs", "mean", "map"):
            raise ValueError(f'method must be "gibbs", "mean" or "map", not {self.method!r}.')
        if self.method == "map" and self.n_shards > 1:
            raise ValueError('method="map" fits the unsharded model, so it needs n_shards=1.')
        if not _is_number(self.max_draws_gib, math.ulp(0), 2**30):
            raise ValueError(f"max_draws_gib must be a positive number, not {self.max_draws_gib!r}.")

    @property
    def _is_robust(self) -> bool:
        return bool(self.robust) and CovariancePrior.resolve(self.prior) != CovariancePrior.resolve("paper")

    def _training(self, table: Table, sample_weight: Any, hosts: Hosts) -> Training:
        weights = read_weights(sample_weight, self.half_life, table)
        return prepare_training(table, weights, self._is_robust, hosts)

    def _prepare(
        self, X: Any, y: Any = None, sample_weight: Any = None, own_columns: bool = False
    ) -> PreparedFit:
        """All of ``fit``'s checks and set-up, without sampling."""
        self._check_settings()
        watch, prior = Watch(self.progress_bar, self.max_seconds), CovariancePrior.resolve(self.prior)
        hosts = Hosts.every_process() if own_columns else Hosts()
        if hosts.size > 1 and self.method == "map":
            raise ValueError('method="map" runs on one host, so it cannot go with own_columns.')
        with hosts.failing_together():
            table = read_table(X, min_rows=2)
        training = self._training(table, sample_weight, hosts)
        scaling = training.scaling(self.standardize)
        rows = training.scaled(scaling), training.weights[training.fitted]
        n_factors = None if isinstance(self.n_factors, str) else int(self.n_factors)
        if self.method == "map":
            return PreparedFit(training, scaling, ModeSearch(*rows, prior, n_factors, self._is_robust))
        rho = self.rho if isinstance(self.rho, str) else float(self.rho)
        settings = RunSettings._make(getattr(self, name) for name in RunSettings._fields)
        settings = settings._replace(prior=prior, n_factors=n_factors, n_shards=int(self.n_shards), rho=rho)
        settings = settings._replace(robust=self._is_robust, **SHORT_RUN if self.method == "mean" else {})
        with numerics(self.dtype):
            runner = CovarianceRunner(*rows, settings, self._seed(), watch, hosts)
        return PreparedFit(training, scaling, runner)

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, own_columns: bool = False) -> Self:
        """Sample the posterior. NaN is a missing value, and is modelled. ``y`` is ignored.

        ``sample_weight`` says how much each row matters beside the others. Its scale does not matter.
        With ``own_columns``, each of JAX's processes passes other columns of the same rows.
        """
        training, scaling, method = self._prepare(X, y, sample_weight, own_columns)
        with numerics(self.dtype):
            if isinstance(method, ModeSearch):
                return self._finish(combine_draws(method.run(), training, scaling), training, method.prior)
            thinning = FIRST_THINNING if self.method == "mean" else self.thinning
            with method.watch:
                attempt = sample_posterior(method, thinning, training, scaling)
        self._finish(attempt.draws, training, method.prior)
        if self.method == "mean":
            return self
        remedy = longer_run(attempt, self.num_warmup, self.max_seconds is not None)
        if (kept := attempt.shape[1]) < self.num_samples and not method.watch.expired:
            remedy = f"Only {kept} draws a chain fit in max_draws_gib: raise it if you need intervals."
        warn_if_unconverged(attempt, remedy)
        if not (check := self.fit_check()).passed:
            advice = 'Where only the estimate is used, pass method="mean".'
            warnings.warn(f"{check.verdict}. {advice}", MisfitWarning, stacklevel=2)
        return self

    def _finish(self, posterior: CovariancePosterior, training: Training, prior: CovariancePrior) -> Self:
        """Add the numbers of factors, the check of fit and the rows' report to the tree, and adopt it."""
        counts = np.full(posterior.draw_shape, posterior.scaled_loadings.shape[1])
        if self.n_factors == "auto" and self.method != "map":
            counts = count_each_draw(posterior, int(training.fitted.sum()), prior.redundancy_threshold)
        posterior.tree["posterior"]["n_factors"] = xr.DataArray(counts, dims=("chain", "draw"))
        own = CovariancePosterior(posterior.tree.isel(feature=training.own))
        checks = training.hosts.gather(check_fit(own, training.values))
        posterior.tree["diagnostics"].attrs["fit_check"] = json.dumps(np.mean(checks, axis=0).tolist())
        posterior.tree["training"] = training.group()
        return self._adopt(posterior.tree, training.columns)

    @classmethod
    def _from_saved(cls, tree: xr.DataTree) -> Self:
        parameters = json.loads(tree.attrs["parameters"])
        for prior in (parameters.get("prior"), used := json.loads(tree["diagnostics"].attrs["prior"])):
            if isinstance(prior, dict):
                prior.pop("misfit_level", None)  # Formats 1 and 2 have it.
        tree.attrs["parameters"], tree["diagnostics"].attrs["prior"] = (
            json.dumps(parameters),
            json.dumps(used),
        )
        return super()._from_saved(tree)

    def _adopt(self, idata: xr.DataTree, columns: pd.Index | None) -> Self:
        self.posterior_ = CovariancePosterior(idata)
        self.prior_ = CovariancePrior(**json.loads(idata["diagnostics"].attrs["prior"]))
        self.location_ = self.posterior_.location
        self.n_factors_ = int(np.bincount(idata["posterior"].dataset["n_factors"].values.ravel()).argmax())
        self._factors = AlignedFactors(self.posterior_, self.n_factors_)
        return super()._adopt(idata, columns)

    @property
    def covariance_(self) -> Float[np.ndarray, "p p"]:
        check_is_fitted(self)
        return self.posterior_.dense

    @property
    def precision_(self) -> Float[np.ndarray, "p p"]:
        check_is_fitted(self)
        return self.posterior_.dense_precision

    @property
    def log_determinant_(self) -> float:
        check_is_fitted(self)
        return self.posterior_.log_determinant

    def training_outliers(self) -> pd.DataFrame:
        """For each training row, under its label: what is odd about it, and what the fit did."""
        check_is_fitted(self)
        if "training" not in self.idata_.children:
            raise ValueError("This model was saved before format 3, without a report on its rows. Fit again.")
        return training_table(self.idata_["training"].to_dataset(), self._labels)

    def fit_check(self) -> FitCheck:
        """How much correlation the factors leave in the training rows, and whether the model ``passed``."""
        check_is_fitted(self)
        if "fit_check" not in (attrs := self.idata_["diagnostics"].attrs):
            raise ValueError("This model was saved before format 3, without a check of fit. Fit again.")
        return FitCheck(*json.loads(attrs["fit_check"]))

    def held_out_risk(
        self, X: Any, portfolio: Portfolio = minimum_variance, *, folds: int = 10, sample_weight: Any = None
    ) -> PortfolioRisk:
        """The variance that an optimised portfolio will have, by cross-validation on the training table X.

        ``portfolio`` takes a fitted ``FactorCovariance``, and returns weights. It is called for this fit,
        and for a quick refit without each of ``folds`` blocks of consecutive rows.
        """
        training = self._training(self._read_new(X), sample_weight, Hosts())
        return held_out_risk(self, training, portfolio, folds)

    def get_precision(self) -> Float[np.ndarray, "p p"]:
        return self.precision_

    def covariance_draws(self, rows: Any, cols: Any) -> Float[np.ndarray, "chain draw m"]:
        """Draws of Σ[rows[i], cols[i]], by label or by position. Integers that could be both are refused."""
        check_is_fitted(self)
        rows, cols = _as_names(rows), _as_names(cols)
        # An integer on one side can settle whether those on the other are labels.
        parts = [rows.append(cols)] if rows.inferred_type == cols.inferred_type == "integer" else [rows, cols]
        positions = np.concatenate([find_in_matrix(names, self._labels) for names in parts])
        return self.posterior_.entry_draws(positions[: len(rows)], positions[len(rows) :])

    def regression_draws(self, response: Any) -> RegressionDraws:
        """Draws of the regression of one column on all the others, in the data's units."""
        check_is_fitted(self)
        (position,) = find_in_matrix(_as_names([response]), self._labels)
        return self.posterior_.regression_draws(position)

    def score_samples(self, X: Any) -> Float[np.ndarray, " n"]:
        """The log density of each row's observed entries, under ``location_`` and ``covariance_``."""
        values = self._read_new(X).values
        return self.posterior_.log_density(values)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of ``score_samples``."""
        return float(self.score_samples(X).mean())

    def mahalanobis(self, X: Any) -> Float[np.ndarray, " n"]:
        """Each row's squared Mahalanobis distance, over its observed entries."""
        values = self._read_new(X).values
        return self.posterior_.mahalanobis(values)

    def error_norm(
        self, comp_cov: Any, norm: str = "frobenius", scaling: bool = True, squared: bool = True
    ) -> float:
        """The distance of ``covariance_`` from ``comp_cov``, as scikit-learn's estimators define it.

        A data frame's rows and columns are matched to the fitted columns by label.
        """
        from sklearn.covariance import EmpiricalCovariance

        holder = EmpiricalCovariance()
        holder.covariance_ = self.covariance_
        if isinstance(comp_cov, pd.DataFrame):
            in_order = self.posterior_._vectors
            comp_cov = in_order(pd.DataFrame(in_order(comp_cov), comp_cov.index).T).T
        return float(holder.error_norm(np.asarray(comp_cov), norm, scaling, squared))

    def transform(self, X: Any) -> Float[np.ndarray, "n k"]:
        """The rows' scores on the factors of ``loadings_``."""
        values = self._read_new(X).values
        return self._factors.scores(values)

    @property
    def loadings_(self) -> pd.DataFrame:
        """Mean loadings in the data's units, aligned across draws and chains, and rotated by varimax."""
        names = self.get_feature_names_out()
        return pd.DataFrame(
            (self._factors.mean_model.loadings * self.posterior_.scale).T, self._labels, names
        )

    def loading_draws(self) -> Float[np.ndarray, "chain draw p k"]:
        """The aligned draws, whose mean is ``loadings_``."""
        check_is_fitted(self)
        shape = (*self.posterior_.draw_shape, self.n_features_in_, self.n_factors_)
        require_memory(8 * math.prod(shape), "Holding all draws of the loadings", "Use loadings_.")
        draws = np.empty(shape)
        for index, place in enumerate(np.ndindex(shape[:2])):
            draws[place] = (self._factors.draw(index) * self.posterior_.scale).T
        return draws

    def factor_summary(self, prob: float = 0.9) -> pd.DataFrame:
        """Each factor's share of the total variance, on the scale that ``standardize`` sets."""
        names = pd.Index(self.get_feature_names_out())
        return summarize(self._factors.explained_share_draws(), names, prob)

    @property
    def n_factors_probability_(self) -> pd.Series:
        """The posterior of the number of factors."""
        check_is_fitted(self)
        counts = pd.Series(self.idata_["posterior"].dataset["n_factors"].values.ravel(), name="n_factors")
        return counts.value_counts(normalize=True).sort_index().rename("probability")

    def summary(self, prob: float = 0.9) -> pd.DataFrame:
        """Mean, standard deviation, central interval, ESS and R-hat of the entries that carry signal."""
        check_is_fitted(self)
        rows, cols = (self.idata_["diagnostics"][name].values for name in ("row", "col"))
        labels = self._labels.to_flat_index()
        index = pd.MultiIndex.from_arrays([labels[rows], labels[cols]], names=["row", "col"])
        return summarize(self.posterior_.entry_draws(rows, cols), index, prob)


def _as_names(names: Any) -> pd.Index:
    return pd.Index(names if pd.api.types.is_list_like(names) else [names], tupleize_cols=False)


def _is_number(value: Any, low: float, high: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and low <= float(value) <= high
