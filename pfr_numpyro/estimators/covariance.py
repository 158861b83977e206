"""Covariance estimation by a factor model that finds its own size."""

import json
import math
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
from pfr_numpyro.covariance.map import ModeSearch
from pfr_numpyro.covariance.posterior import CovariancePosterior, RegressionDraws
from pfr_numpyro.covariance.prior import CovariancePrior
from pfr_numpyro.estimators.base import BayesianEstimator, require_count
from pfr_numpyro.estimators.column_names import find_in_matrix
from pfr_numpyro.estimators.covariance_fit import (
    PreparedFit,
    checked_scaling,
    combine_draws,
    sample_posterior,
)
from pfr_numpyro.estimators.inputs import Table, read_table
from pfr_numpyro.run.convergence import longer_run, warn_if_unconverged
from pfr_numpyro.run.diagnostics import summarize
from pfr_numpyro.run.memory import require_memory
from pfr_numpyro.run.runner import numerics
from pfr_numpyro.run.watch import Watch

DEFAULT_SAMPLES = 250


class FactorCovariance(TransformerMixin, BayesianEstimator):
    """The posterior of a covariance matrix ΛΛᵀ + Ω, under the multiplicative gamma process prior.

    Parameters
    ----------
    n_factors
        The number of factors in each shard. ``"auto"`` lets the data choose, and 0 is allowed.
    prior
        ``"default"``, ``"paper"`` or a ``CovariancePrior``.
    standardize
        False keeps the columns' relative scales in the prior.
    n_shards
        How many random groups the columns are split into. The groups are spread over JAX's devices.
    rho
        The correlation of the factors between shards: a number in [0, 1], or ``"learn"``. At 1 the
        posterior is that of the unsharded model. Anything else needs two shards or more.
    method
        ``"gibbs"`` samples the posterior. ``"map"`` finds one mode quickly, and gives no intervals.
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
        require_count("n_shards", self.n_shards, 1)
        if not (_is_number(self.rho, 0, 1) or (isinstance(self.rho, str) and self.rho == "learn")):
            raise ValueError(f'rho must be a number from 0 to 1, or "learn", not {self.rho!r}.')
        if self.rho != 1 and self.n_shards == 1:
            raise ValueError(f"rho={self.rho!r} links shards, so it needs n_shards of at least 2.")
        if self.method not in ("gibbs", "map"):
            raise ValueError(f'method must be "gibbs" or "map", not {self.method!r}.')
        if self.method == "map" and self.n_shards > 1:
            raise ValueError('method="map" fits the unsharded model, so it needs n_shards=1.')
        if not _is_number(self.max_draws_gib, math.ulp(0), 2**30):
            raise ValueError(f"max_draws_gib must be a positive number, not {self.max_draws_gib!r}.")

    def _prepare(self, X: Any, y: Any = None) -> PreparedFit:
        """All of ``fit``'s checks and set-up, without sampling."""
        self._check_settings()
        watch = Watch(self.progress_bar, self.max_seconds)
        prior, table = CovariancePrior.resolve(self.prior), read_table(X, min_rows=2)
        scaling = checked_scaling(table, self.standardize)
        scaled = scaling.apply(table.values)
        n_factors = None if isinstance(self.n_factors, str) else int(self.n_factors)
        if self.method == "map":
            return PreparedFit(table, scaling, ModeSearch(scaled, prior, n_factors))
        rho = self.rho if isinstance(self.rho, str) else float(self.rho)
        settings = RunSettings._make(getattr(self, name) for name in RunSettings._fields)
        settings = settings._replace(prior=prior, n_factors=n_factors, n_shards=int(self.n_shards), rho=rho)
        with numerics(self.dtype):
            return PreparedFit(table, scaling, CovarianceRunner(scaled, settings, self._seed(), watch))

    def fit(self, X: Any, y: Any = None) -> Self:
        """Sample the posterior. NaN is a missing value, and is modelled. ``y`` is ignored."""
        table, scaling, method = self._prepare(X)
        with numerics(self.dtype):
            if isinstance(method, ModeSearch):
                return self._finish(combine_draws(method.run(), table, scaling), table, method.prior)
            with method.watch:
                attempt = sample_posterior(method, self.thinning, table, scaling)
        timed_out = self.max_seconds is not None
        self._finish(attempt.draws, table, method.prior)
        remedy = longer_run(attempt, self.num_warmup, timed_out)
        if (kept := attempt.shape[1]) < self.num_samples and not method.watch.expired:
            remedy = f"Only {kept} draws a chain fit in max_draws_gib: raise it if you need intervals."
        warn_if_unconverged(attempt, remedy)
        return self

    def _finish(self, posterior: CovariancePosterior, table: Table, prior: CovariancePrior) -> Self:
        """Add each draw's number of factors to the tree, and become fitted."""
        counts = np.full(posterior.draw_shape, posterior.scaled_loadings.shape[1])
        if self.n_factors == "auto" and self.method == "gibbs":
            counts = count_each_draw(posterior, len(table.values), prior.redundancy_threshold)
        posterior.tree["posterior"]["n_factors"] = xr.DataArray(counts, dims=("chain", "draw"))
        return self._adopt(posterior.tree, table.columns)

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
