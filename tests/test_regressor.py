import pickle

import arviz as az
import jax
import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pfr_numpyro import ConvergenceWarning, PartialFactorRegressor, SamplingError, datasets
from pfr_numpyro.regression.mixture import TOLERANCE
from pfr_numpyro.regression.paper import PaperFactorEffects
from pfr_numpyro.regression.sweep import RegressionSampler
from pfr_numpyro.regression.terms.base import TermState
from pfr_numpyro.run import memory, runner
from pfr_numpyro.run.diagnostics import mixing
from tests.regression_support import N, P, problem, short_fit, z_scores

X, y, X_new, y_new = problem()


@pytest.fixture(scope="module")
def fitted():
    return PartialFactorRegressor(random_state=0).fit(X, y)


def prediction_draws(model, rows):
    posterior = model.idata_.posterior
    return posterior["beta"].values @ np.asarray(rows).T + posterior["intercept"].values[..., None]


def test_default_fit_beats_ridge_on_a_sparse_truth(fitted):
    assert fitted.score(X_new, y_new) > RidgeCV(np.logspace(-2, 3, 20)).fit(X, y).score(X_new, y_new)
    assert fitted.idata_.posterior["beta"].dims == ("chain", "draw", "feature")
    assert list(fitted.summary().index) == list(X.columns)
    np.testing.assert_allclose(fitted.summary()["mean"], fitted.coef_)


def test_real_spectra_converge_by_default():
    spectra, yields, _ = datasets.load_pectin()
    table = PartialFactorRegressor(random_state=0).fit(spectra, yields).diagnostics()
    assert (table.r_hat < 1.05).all()


@pytest.mark.slow
@pytest.mark.parametrize("missing", [0.0, 0.2])
def test_intervals_cover_across_problems(missing):
    """The tolerance is three of the largest standard errors allowed. Wrong widths fall outside it."""
    errors = []
    for seed in range(50):
        rng = np.random.default_rng(seed)
        train, target, new, new_target = problem(seed)
        train, new = (rows.mask(rng.random(rows.shape) < missing) for rows in (train, new))
        lower, upper = short_fit(train, target, num_warmup=150, num_samples=200).predict_interval(new).T
        errors.append(abs(2 * new_target - lower - upper) / (upper - lower))
    narrow, shares, wide = (np.mean(np.array(errors) < width, axis=1) for width in (0.85, 1, 1.2))
    assert stats.sem(shares) < 0.01
    assert narrow.mean() < 0.87 < shares.mean() < 0.93 < wide.mean()


def test_predictions_are_those_of_the_draws(fitted):
    draws, sds = prediction_draws(fitted, X_new[:5]), fitted.idata_.posterior["residual_sd"].values[..., None]
    mean, std = fitted.predict(X_new[:5], return_std=True)
    np.testing.assert_allclose(mean, draws.mean(axis=(0, 1)))
    np.testing.assert_allclose(std**2, draws.var(axis=(0, 1)) + np.mean(sds**2))
    upper = fitted.predict_interval(X_new[:5], prob=0.5)[:, 1]
    np.testing.assert_allclose(stats.norm.cdf(upper, draws, sds).mean(axis=(0, 1)), 0.75, atol=TOLERANCE / 4)


def log_likelihood(model):
    sds = model.idata_.posterior["residual_sd"].values[..., None]
    rate, center, scale = model.idata_.posterior["error_rate"].values[..., None], y.mean(), y.std()
    rate = model._prepare(X, y).training.error_prior.probabilities(rate)
    right = stats.norm.pdf(y.to_numpy(), prediction_draws(model, X), sds)
    return np.log((1 - rate) * right + rate * stats.cauchy.pdf(y.to_numpy(), center, 2 * scale))


def log_mean_exp(values):
    """For each row, with its Monte Carlo error."""
    ratios = np.exp(values) / np.exp(values).mean(axis=(0, 1))
    return np.log(np.exp(values).mean(axis=(0, 1))), ratios.std(axis=(0, 1)) / np.sqrt(mixing(ratios).ess)


def test_log_likelihood_is_of_y_given_x(fitted):
    np.testing.assert_allclose(fitted.idata_.log_likelihood["y"], log_likelihood(fitted), atol=1e-8)


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_loo_matches_refits_without_each_response(fitted):
    loo = az.loo(fitted.idata_, pointwise=True)
    rows = np.flatnonzero(loo.pareto_k < 0.5)[:10]
    refits = [short_fit(X, y.mask(y.index == row), num_warmup=200, num_samples=1000) for row in rows]
    exact, error = log_mean_exp(
        np.dstack([log_likelihood(fit)[..., row] for fit, row in zip(refits, rows, strict=True)])
    )
    tolerance = 4 * np.linalg.norm([error, log_mean_exp(-log_likelihood(fitted)[..., rows])[1]])
    assert abs(loo.elpd_i.values[rows].sum() - exact.sum()) < tolerance
    # The fit to the training rows themselves is too good, by far more than that.
    assert log_mean_exp(log_likelihood(fitted))[0][rows].sum() - exact.sum() > 2 * tolerance


def test_units_offsets_and_order_do_not_matter(fitted):
    rng = np.random.default_rng(0)
    units, order = 10 ** rng.uniform(-150, 150, P) * rng.choice([-1, 1], P), rng.permutation(X.columns)

    def convert(rows):
        return ((rows + 1e4) * units)[order]

    other = PartialFactorRegressor(random_state=1).fit(convert(X), 1e-9 * y + 1e-3)
    assert other.n_factors_ == fitted.n_factors_
    converted = (prediction_draws(other, convert(X_new[:10])) - 1e-3) / 1e-9
    assert np.abs(z_scores(converted, prediction_draws(fitted, X_new[:10]))).max() < 4


def test_float32_samples_the_same_posterior(fitted):
    single = PartialFactorRegressor(dtype="float32", thinning=3, random_state=0).fit(X, y)
    assert single.idata_.posterior["beta"].dtype == np.float32
    assert np.abs(z_scores(*(prediction_draws(model, X_new[:10]) for model in (single, fitted)))).max() < 4


def test_float32_comes_back_from_a_huge_local_scale(monkeypatch):
    far_out = TermState(np.full(2, 0.1), np.float64(1), np.array([1e5, 1.0]))
    monkeypatch.setattr(PaperFactorEffects, "start", lambda *_: far_out)
    model = short_fit(X, y, n_factors=2, prior="paper", dtype="float32", num_warmup=200)
    assert model.score(X_new, y_new) > 0.5


def test_a_seed_fixes_the_draws_and_a_refit_compiles_nothing(fitted):
    compiled = runner.advance._cache_size()
    noise = np.random.default_rng(0).normal(size=(N, P + 1))
    first, second, third = (short_fit(noise[:, 1:], noise[:, 0], random_state=seed) for seed in (3, 3, 4))
    assert first.n_factors_ != fitted.n_factors_
    assert runner.advance._cache_size() == compiled
    assert np.array_equal(first.coef_, second.coef_)
    assert not np.array_equal(first.coef_, third.coef_)
    assert not jax.config.jax_enable_x64


@pytest.mark.filterwarnings("ignore::pfr_numpyro.ConvergenceWarning")
def test_works_in_a_pipeline_and_through_pickle(fitted):
    pipeline = make_pipeline(StandardScaler(), PartialFactorRegressor(num_samples=100, random_state=0))
    assert cross_val_score(pipeline, X_new[: 2 * N], y_new[: 2 * N], cv=2).min() > 0.3
    assert np.array_equal(pickle.loads(pickle.dumps(fitted)).predict(X_new), fitted.predict(X_new))


def test_a_short_run_warns_with_a_remedy():
    with pytest.warns(ConvergenceWarning, match="num_samples="):
        PartialFactorRegressor(num_warmup=0, num_samples=12, random_state=0).fit(X, y)


def test_a_given_length_is_kept_although_the_chains_have_not_converged():
    with pytest.warns(ConvergenceWarning):
        model = PartialFactorRegressor(num_warmup=0, num_samples=50, random_state=0).fit(X, X["x2"])
    assert model.idata_.posterior.sizes["draw"] == 50
    assert model.idata_["diagnostics"].attrs["thinning"] == 1


def test_a_non_finite_chain_raises(monkeypatch):
    start = RegressionSampler.start_factors

    def poisoned(*arguments):
        return [state._replace(scores=state.scores * np.nan) for state in start(*arguments)]

    monkeypatch.setattr(RegressionSampler, "start_factors", poisoned)
    with pytest.raises(SamplingError, match="non-finite"):
        short_fit(X, y)


@pytest.mark.parametrize(("free", "samples"), [(1e4, 10), (1e9, 10**8)])
def test_a_job_too_big_for_memory_is_refused(monkeypatch, free, samples):
    monkeypatch.setattr(memory, "available_memory", lambda: free)
    with pytest.raises(MemoryError, match="GiB"):
        short_fit(X, y, num_samples=samples)


def test_scores_recover_the_factors_and_rebuild_x(fitted):
    rebuilt = X.mean().to_numpy() + fitted.transform(X_new) @ fitted.loadings_.to_numpy().T
    # The noise has variance 1.
    assert np.mean((X_new.to_numpy() - rebuilt) ** 2) < 1.15


def test_a_spiked_or_extreme_row_is_flagged_and_ordinary_ones_are_not(fitted):
    assert fitted.outlier_distances(X_new)["outlier"].sum() <= stats.binom.ppf(0.999, len(X_new), 0.01)
    spiked = fitted.outlier_distances(X_new[:5].assign(x3=X_new["x3"] + 15))
    assert (spiked.residual_distance > spiked.residual_limit).all()
    extreme = fitted.outlier_distances(8 * fitted.loadings_[["factor0"]].T)
    assert (extreme.score_distance > extreme.score_limit).all()
    assert (extreme.residual_distance < extreme.residual_limit).all()


def test_a_gap_widens_the_interval_only_where_it_matters(fitted):
    strength = np.abs(fitted.coef_)
    mean, std = fitted.predict(X_new[:20], return_std=True)
    important, idle = (
        X_new[:20].assign(**{X.columns[j]: np.nan}) for j in (strength.argmax(), strength.argmin())
    )
    assert (fitted.predict(important, return_std=True)[1] > 1.1 * std).all()
    assert np.abs(fitted.predict(idle) - mean).max() < 0.05 * std.min()
    empty = X_new[:1] * np.nan
    assert fitted.predict(empty, return_std=True)[1] == pytest.approx(y.std(), rel=0.25)


@pytest.mark.slow
def test_rows_without_a_response_inform_the_factors():
    errors = []
    for seed in range(4):
        truth = datasets.make_factor_regression(
            2, n_samples=200, n_features=30, n_factors=6, random_state=seed
        )
        hidden = np.where(np.arange(200) < 14, truth.y, np.nan)
        fits = [
            short_fit(truth.X[:rows], hidden[:rows], num_warmup=150, num_samples=200) for rows in (14, 200)
        ]
        errors.append([truth.relative_mspe(fit.coef_, fit.intercept_) for fit in fits])
    assert fits[1].idata_.log_likelihood.sizes["observation"] == 14
    alone, helped = np.mean(errors, axis=0)
    assert helped < alone


def test_covariates_are_not_shrunk_and_stay_out_of_the_factors():
    age = np.random.default_rng(0).normal(50, 10, N)
    table = X.copy()
    table.insert(4, "age", age)
    by_name, by_position = (
        short_fit(table, y + 3 * age, covariates=[key], num_samples=300) for key in ("age", 4)
    )
    row = by_name.summary().loc["age"]
    assert abs(row["mean"] - 3) < 4 * row["sd"] < 0.2
    assert (by_name.loadings_.loc["age"] == 0).all()
    assert np.array_equal(by_name.coef_, by_position.coef_)
    with pytest.raises(ValueError, match="covariate 'age' has NaN"):
        by_name.predict(table.assign(age=np.nan))
