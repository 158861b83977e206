"""What the regressor and the classifier share: their settings, the fit, and the predictive distributions."""

import copy
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from pfr_numpyro.estimators.base import require_flag
from pfr_numpyro.estimators.features import fit_features
from pfr_numpyro.estimators.inputs import Table, name_some
from pfr_numpyro.estimators.joint_run import make_joint
from pfr_numpyro.estimators.joint_tree import (
    add_responses,
    marginal_posteriors,
    one_response,
    response_labels,
)
from pfr_numpyro.estimators.regression_design import (
    MIN_ROWS,
    Design,
    Response,
    SeparateFits,
    read_response,
    refuse_covariate_gaps,
)
from pfr_numpyro.estimators.regression_outliers import training_group
from pfr_numpyro.estimators.regression_predictive import Predictive, guard_rows
from pfr_numpyro.estimators.regression_run import InUserUnits, Units, require_room
from pfr_numpyro.estimators.regression_samples import read_groups
from pfr_numpyro.estimators.regression_sampling import affordable_sweeps, sample_regression, unreliable_parts
from pfr_numpyro.estimators.regression_summaries import SummaryMixin
from pfr_numpyro.estimators.regression_terms import (
    AddedTerms,
    KernelDraws,
    added_groups,
    read_added_terms,
    stored_terms,
)
from pfr_numpyro.estimators.regression_training import Training, prepare_training
from pfr_numpyro.estimators.regression_tree import factor_groups, guard_group, posterior_groups, read_guard
from pfr_numpyro.estimators.selection_tree import found_factors, selection_group
from pfr_numpyro.estimators.steps import read_steps
from pfr_numpyro.regression.coefficients import with_complete_grams, with_fixed_grams
from pfr_numpyro.regression.factor_model import STORED, from_stored
from pfr_numpyro.regression.groups import collapsing_pays
from pfr_numpyro.regression.likelihoods import Likelihood, ResponseKind, likelihoods_for
from pfr_numpyro.regression.padding import pad_data, pad_state, padded_size
from pfr_numpyro.regression.prior import RegressionPrior
from pfr_numpyro.regression.variants import sampler_type
from pfr_numpyro.run.convergence import longer_run, warn_if_unconverged
from pfr_numpyro.run.runner import make_job, numerics
from pfr_numpyro.run.schedule import Schedule
from pfr_numpyro.run.stores import Job
from pfr_numpyro.run.watch import Watch
from pfr_numpyro.spectral import rank
from pfr_numpyro.spectral.kernels import VIEWS
from pfr_numpyro.spectral.spectrum import BANDS

SNAPSHOTS = 25
# The draws of a run whose thinning is given, and whose length is not.
THINNED_SAMPLES = 1000


class PreparedRegression(NamedTuple):
    """The first run of the chains, the seed of any later ones, and what the tree needs besides the draws."""

    job: Job
    seed: np.random.SeedSequence
    likelihood: Likelihood
    training: Training
    n_factors: int
    noise_floor: float
    added: AddedTerms
    term_names: list[str]
    watch: Watch


class PartialFactorEstimator(TransformerMixin, SummaryMixin):
    """The parameters are described under ``PartialFactorRegressor``."""

    prior_type = RegressionPrior
    _automatic = ("n_factors", "thinning", "num_warmup", "num_samples")
    _response_kind: ClassVar[ResponseKind]
    # How many training ranges of a guarded cell's move may widen its prediction.
    _most_doubt: ClassVar[float] = 1e100

    def __init__(
        self,
        n_factors: int | str = "auto",
        *,
        prior: str | RegressionPrior = "default",
        robust: bool = True,
        preprocess: Any = None,
        spectrum: bool | str = "auto",
        nonlinear: bool = False,
        standardize: bool = True,
        covariates: Any = None,
        sparse: bool = False,
        expected_direct_effects: float | None = None,
        num_warmup: int | str = "auto",
        num_samples: int | str = "auto",
        num_chains: int = 4,
        thinning: int | str = "auto",
        max_seconds: float | None = None,
        dtype: str = "float64",
        random_state: Any = None,
        progress_bar: bool | None = None,
    ) -> None:
        self.n_factors = n_factors
        self.prior = prior
        self.robust = robust
        self.preprocess = preprocess
        self.spectrum = spectrum
        self.nonlinear = nonlinear
        self.standardize = standardize
        self.covariates = covariates
        self.sparse = sparse
        self.expected_direct_effects = expected_direct_effects
        self.num_warmup = num_warmup
        self.num_samples = num_samples
        self.num_chains = num_chains
        self.thinning = thinning
        self.max_seconds = max_seconds
        self.dtype = dtype
        self.random_state = random_state
        self.progress_bar = progress_bar

    def _check_settings(self) -> None:
        super()._check_settings()
        require_flag("sparse", self.sparse)
        require_flag("robust", self.robust)
        require_flag("nonlinear", self.nonlinear)
        if not (isinstance(self.spectrum, str) and self.spectrum == "auto"):
            require_flag('spectrum, unless "auto",', self.spectrum)
        if not sampler_type(RegressionPrior.resolve(self.prior), self.sparse).takes_added_terms:
            for name in ("nonlinear", "spectrum"):
                if getattr(self, name) and getattr(self, name) != "auto":
                    raise ValueError(
                        f'{name}=True goes with neither sparse=True nor prior="paper". Its terms use every '
                        "column, so a zero coefficient would no longer mean that a column has no effect."
                    )
        if self.expected_direct_effects is not None and not self.sparse:
            raise ValueError("expected_direct_effects needs sparse=True.")

    def _encode_response(self, y: pd.Series) -> Response:
        raise NotImplementedError

    def _read_response(self, y: Any, table: Table) -> Response:
        y = read_response(y, table, type(self).__name__)
        if y.count() < MIN_ROWS:
            raise ValueError(
                f"y has {y.count()} sample(s) that are not NaN, and a fit needs at least {MIN_ROWS}."
            )
        return self._encode_response(y)

    def _can_fit_jointly(self) -> bool:
        """Tags read it, so it must not raise on a bad setting."""
        return not self.sparse and getattr(self.prior, "family", self.prior) != "paper"

    def _read_training(self, X: Any, y: Any, groups: Any, robust: bool) -> Training:
        features, rows, is_covariate = fit_features(X, self.covariates, read_steps(self.preprocess), robust)
        table = rows.table
        response, groups = self._read_response(y, table), read_groups(groups, table)
        if response.labels is not None and not self._can_fit_jointly():
            kind, wrapper = "responses", "multioutput.MultiOutputRegressor"
            if response.numbers_classes:
                kind, wrapper = "classes", "multiclass.OneVsRestClassifier"
            raise SeparateFits(
                f'y has {len(response.labels)} {kind}, and neither sparse=True nor prior="paper" fits them '
                f"together. Fit each alone, as sklearn.{wrapper} does, or use the defaults."
            )
        require_room(len(table.values), len(table.labels), self.num_chains, self.n_factors)
        return prepare_training(
            features,
            rows,
            response,
            self._response_kind,
            groups,
            is_covariate,
            standardize=self.standardize,
            robust=robust,
            nonlinear=self.nonlinear,
        )

    def _prepare(self, X: Any, y: Any, groups: Any = None) -> PreparedRegression:
        """All of ``fit`` that comes before the runner, and so every check of its input."""
        self._check_settings()
        watch = Watch(self.progress_bar, self.max_seconds)
        prior = RegressionPrior.resolve(self.prior, dtype=self.dtype)
        variant = sampler_type(prior, self.sparse)
        training = self._read_training(X, y, groups, bool(self.robust) and variant.can_be_robust)
        ordinary, (n, p), n_groups = training.ordinary, training.predictors.shape, training.n_groups
        if isinstance(self.n_factors, str):
            capacity = variant.capacity(n_factors := variant.choose_n_factors(ordinary), n, p)
        else:
            capacity = n_factors = min(self.n_factors, rank.most_factors(*ordinary.shape))
        wanted = (
            self.spectrum if variant.takes_added_terms and (capacity or self.spectrum != "auto") else False
        )
        added = read_added_terms(training, wanted, self.nonlinear)
        size = padded_size(n)
        width = p + size * self.nonlinear
        count = 0 if (labels := training.response.labels) is None else len(labels)
        columns = width + capacity + training.covariates.shape[1] + 1
        collapses = bool(count) or collapsing_pays(size, columns, n_groups)
        caches = BANDS * bool(added.spectrum) + 3 * len(VIEWS) * self.nonlinear + 2 * count * self.num_chains
        require_room(size, width + n_groups * collapses, self.num_chains, self.n_factors, caches)
        sampler = variant.build(
            prior,
            self._response_kind,
            p,
            capacity,
            robust=training.error_prior is not None,
            n_groups=n_groups,
            collapses_groups=collapses,
            spectrum=added.spectrum,
            kernels=added.kernels,
            basis=size,
            expected=self.expected_direct_effects,
        )
        if n_factors and not (prior.noise_floor or prior.min_noise):
            labels = training.table.labels[training.design.is_predictor]
            rank.refuse_improper(ordinary, n_factors, labels.tolist())

        floor = rank.noise_floor(ordinary, n_factors, prior.noise_floor, prior.min_noise)
        data, seed = training.data(n_factors, floor, added.spectrum), self._seed()
        if added.kernels is not None:
            features = zip(
                sampler.kernel_places, added.kernels.expand(added.kernels.rows).features, strict=True
            )
            data = data._replace(response=data.response._replace(features=dict(features)))
        states = sampler.start(data, self.num_chains, np.random.default_rng(seed.spawn(1)[0]))
        data, states = pad_data(data, size), [pad_state(state, size) for state in states]
        local_scales = [term.local_scale for term in states[0].response.terms]
        data = with_complete_grams(sampler, with_fixed_grams(sampler, data, local_scales), local_scales)
        parts: Any = sampler, data, states
        if count:
            parts = make_joint(
                sampler, data, states, training.response, training.error_priors, training.robust
            )
        inputs = parts[1], Units.of(training.design, training.response, size)
        schedule = self._schedule(variant.first_run(n_factors))
        with numerics(self.dtype):
            job = make_job(InUserUnits(parts[0]), inputs, parts[2], seed.spawn(1)[0], schedule)
        return PreparedRegression(
            job, seed, sampler.likelihood, training, n_factors, floor, added, sampler.explaining_terms, watch
        )

    def _schedule(self, first_run: tuple[int, int]) -> Schedule:
        """That of the first run, given the sampler's own warm-up and draws."""
        given = self.num_warmup, self.num_samples, self.thinning
        automatic = first_run[0], first_run[1] if self.thinning == "auto" else THINNED_SAMPLES, 1
        warmup, draws, thinning = (
            b if a == "auto" else int(a) for a, b in zip(given, automatic, strict=True)
        )
        return Schedule(warmup, draws, thinning, SNAPSHOTS)

    def _most_sweeps(self, training: Training) -> int:
        """How far the chains may go on past their first run."""
        automatic = self.num_samples == self.thinning == "auto"
        n, p = training.predictors.shape
        return affordable_sweeps(n, p, self.sparse) if automatic else 0

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Sample the posterior. NaN in X is modelled, and rows with NaN in y still inform the factors.

        Rows with equal ``groups`` come from one sample or subject. They are averaged if their responses
        agree, and share a random effect if those differ.
        """
        job, seed, likelihood, training, n_factors, floor, added, term_names, watch = self._prepare(
            X, y, groups
        )
        table, samples, design, response, *_ = training
        most = self._most_sweeps(training)
        with watch:
            attempt, lagging = sample_regression(job, likelihood.noise_sites, seed, most, watch)
        run, ordinary, labels = attempt.draws, training.ordinary, table.labels[design.is_predictor]

        tree = posterior_groups(run, table, samples, design, response, likelihood.noise_sites, term_names)
        tree |= added_groups(added) | training.features.groups()
        if likelihood != likelihoods_for(self._response_kind)[0]:
            tree["posterior"].attrs["likelihood"] = likelihood.name
        tree["diagnostics"] = attempt.mixing.to_xarray().assign_attrs(thinning=int(attempt.thinning))
        wrong = 1.0 * np.isnan(response.values)
        if "wrong" in run.draws:
            wrong = np.maximum(wrong, run.draws["wrong"].mean(axis=(0, 1))[: len(wrong)])
        tree["training"] = training_group(samples, wrong, table.row_labels)
        if training.robust and labels.size:
            tree["guard"] = guard_group(table, samples, design)
        axes = None
        if self.sparse:
            factors = found_factors(run, keep_all=self.n_factors != "auto")
            tree["selection"] = selection_group(run, factors, ordinary, labels, response.scale)
            axes = factors.loadings
        tree |= factor_groups(run, ordinary, labels, n_factors, floor, axes)
        tree = tree if response.labels is None else add_responses(tree, run, training)
        self._adopt(xr.DataTree.from_dict(tree), training.features.columns)
        remedy = longer_run(attempt, job.schedule.num_warmup, self.max_seconds is not None)
        warn_if_unconverged(attempt, remedy, unreliable_parts(attempt, table.labels[lagging]))
        if self.sparse:
            self._warn_if_chains_disagree(remedy)
        return self

    def _adopt(self, idata: xr.DataTree, columns: pd.Index | None) -> Self:
        self._design = Design(*(idata["constant_data"].dataset[name].values for name in Design._fields))
        self._factor_model = from_stored(*(idata["factor_model"].dataset[name].values for name in STORED))
        # A tree that names no likelihood has the plain one.
        named, listed = idata["posterior"].attrs.get("likelihood"), likelihoods_for(self._response_kind)
        if not (matches := [each for each in listed if named in (None, each.name)]):
            raise ValueError(f"This model has the likelihood {named!r}, which this release lacks.")
        self._likelihood, self._guard = matches[0], read_guard(idata)
        spectrum, kernels = stored_terms(idata)
        self._kernels = [
            KernelDraws.of(kernels, each) if kernels else None for each in marginal_posteriors(idata)
        ]
        places = np.flatnonzero(self._design.is_predictor)
        self._stretches = [places[start:stop] for start, stop in spectrum.stretches] if spectrum else []
        self.n_factors_ = len(self._factor_model.loadings)
        self.coef_ = idata["posterior"].dataset["beta"].values.mean(axis=(0, 1), dtype=float)
        self._responses, intercept = response_labels(idata), idata["posterior"].dataset["intercept"].values
        self.intercept_: Any = (
            float(intercept.mean()) if self._responses is None else intercept.mean(axis=(0, 1))
        )
        super()._adopt(idata, columns)._adopt_selection()
        return self

    def _one_response(self, label: Any) -> Self:
        """A joint fit's draws of one response, or of one class's utility, as a single regression."""
        check_is_fitted(self)
        if self._responses is None:
            raise ValueError("This fit has just one response, or two classes, so there is none to choose.")
        if label not in (labels := self._responses.tolist()):
            raise ValueError(
                f"There is no response or class {label!r}. The fit has {name_some(self._responses)}."
            )
        return copy.copy(self)._adopt(one_response(self.idata_, labels.index(label)), self._columns)

    def transform(self, X: Any) -> Float[np.ndarray, "n k"]:
        """Factor scores, strongest factor first."""
        values = self._read_new(X).values
        return self._factor_model.scores(self._design.predictors(values))

    def _labelled_rows(self, X: Any, y: Any, sample_weight: Any) -> tuple[Table, np.ndarray, Any]:
        """The arguments of ``score``, checked as in ``fit``, and without the rows that have no response."""
        table = self._read_new(X)
        y = read_response(y, table, type(self).__name__)
        known = y.notna().to_numpy()
        weights = None if sample_weight is None else np.asarray(sample_weight)[known]
        return Table(table.values[known], table.columns, None), np.array(y[known].tolist()), weights

    def _predictives(self, X: Any) -> list[Predictive]:
        """One for each response, or each of several classes."""
        values, design, found = self._read_new(X).values, self._design, []
        refuse_covariate_gaps(values[:, design.is_covariate], self._labels[design.is_covariate])
        values, doubt = guard_rows(self._guard, design, values, self._most_doubt)
        unmeasured = np.isin(self._features.sources, [*self._features.levels]) & ~design.is_covariate
        unadjusted = (values[:, unmeasured] != design.center[unmeasured]).any(axis=1)
        values = np.where(design.is_predictor | design.is_covariate, values, 0)
        means = zip(self._kernels, np.atleast_2d(self.coef_), np.atleast_1d(self.intercept_), strict=True)
        for posterior, own in zip(marginal_posteriors(self.idata_), means, strict=True):
            sds = self._likelihood.predictive_sd(posterior).ravel()
            sds = np.sqrt(sds**2 + posterior.attrs.get("scan_variance", 0))
            shared = self.idata_.children["factor_draws"], design, self._factor_model
            found.append(Predictive(values, doubt, unadjusted, sds, posterior, *shared, *own))
        return found
