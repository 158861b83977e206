"""FactorCovariance as its users meet it. Most fits share one shape, and so one compiled program."""

import pickle
import warnings
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.covariance import LedoitWolf
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from pfr_numpyro import (
    ConvergenceWarning,
    CovariancePrior,
    FactorCovariance,
    combine_shards,
    datasets,
    load,
    split_shards,
)
from pfr_numpyro.covariance import chains, start
from pfr_numpyro.run import memory
from tests.covariance_support import watch_compilations

pytestmark = pytest.mark.filterwarnings("ignore::pfr_numpyro.errors.ConvergenceWarning")
N, P = 80, 40
SHORT = {"num_warmup": 100, "num_samples": 100, "num_chains": 2, "random_state": 0}
NAMES = [f"v{j}" for j in range(P)]


def simulate(k=3, seed=0, n=N):
    return datasets.make_dense_covariance(n_samples=n, n_features=P, n_factors=k, random_state=seed)


def fit(X, **settings):
    return FactorCovariance(**(SHORT | settings)).fit(X)


def error(model, simulation):
    return np.linalg.norm(model.covariance_ - simulation.covariance)


@pytest.fixture(scope="module")
def frame():
    return pd.DataFrame(simulate().X + np.arange(P), columns=NAMES)


@pytest.fixture(scope="module")
def model(frame):
    return FactorCovariance(random_state=0).fit(frame)


def test_defaults_converge_and_find_k(model):
    assert model.n_factors_ == 3 == model.n_factors_probability_.idxmax()
    assert model.n_factors_probability_.sum() == pytest.approx(1)
    assert model.summary().r_hat.max() < 1.05
    assert model.summary().ess.median() > 500


@pytest.mark.slow
def test_intervals_cover():
    """One dataset's entries miss together, so the error is judged across datasets."""
    (rows, cols), coverage = np.triu_indices(P), []
    for simulation in (simulate(seed=seed) for seed in range(12)):
        _, lower, upper = fit(simulation.X).posterior_.entries(rows, cols, 0.8)
        truth = simulation.covariance[rows, cols]
        coverage.append(np.mean((lower < truth) & (truth < upper)))
    assert abs(np.mean(coverage) - 0.8) < 3 * stats.sem(coverage) < 0.15


@pytest.mark.parametrize("k", [0, 1, 7])
def test_the_number_of_factors_is_found_without_compiling_again(model, k):
    compiled = watch_compilations()
    assert fit(simulate(k, seed=k).X).n_factors_ == k
    assert not compiled


def test_the_truncation_grows_when_the_first_guess_is_too_small(monkeypatch):
    guess = start.spectral_fit
    monkeypatch.setattr(start, "spectral_fit", lambda X, limit: guess(X, limit)._replace(rank=1))
    assert FactorCovariance()._prepare(simulate(6).X).job.states[0].shared.truncation == 3
    assert fit(simulate(6).X).n_factors_ == 6


def test_it_stands_in_for_ledoit_wolf(model, frame):
    new = simulate(n=N + 200).X[N:] + np.arange(P)
    normal, deviations = stats.multivariate_normal(model.location_, model.covariance_), new - model.location_
    assert_allclose(model.location_, frame.mean())
    assert_array_equal(model.covariance_, model.covariance_.T)
    assert_allclose(model.covariance_ @ model.get_precision(), np.eye(P), atol=1e-9)
    assert model.log_determinant_ == pytest.approx(np.linalg.slogdet(model.covariance_)[1])
    assert model.score(new) == pytest.approx(normal.logpdf(new).mean())
    assert_allclose(model.mahalanobis(new), np.vecdot(deviations @ model.precision_, deviations))
    assert model.score(new) > LedoitWolf().fit(frame.to_numpy()).score(new)
    assert model.error_norm(np.eye(P)) == pytest.approx(((model.covariance_ - np.eye(P)) ** 2).sum() / P)


def test_a_matrix_is_matched_by_label_and_a_mask_marks_gaps(model, frame):
    shuffled = frame.cov().iloc[::-1, np.roll(range(P), 1)]
    assert model.error_norm(shuffled) == pytest.approx(model.error_norm(frame.cov().to_numpy()))
    masked = np.ma.masked_array(frame.to_numpy(), np.eye(N, P))
    assert_allclose(model.posterior_.log_density(masked), model.score_samples(masked.filled(np.nan)))


def test_it_serves_discriminant_analysis():
    X, y = simulate(n=2 * N).X, np.arange(2 * N) % 2
    X[:, 0] += 5 * y
    analysis = LinearDiscriminantAnalysis(solver="lsqr", covariance_estimator=FactorCovariance(**SHORT))
    assert analysis.fit(X, y).score(X, y) > 0.95


def test_answers_follow_the_users_units_and_labels(model, frame):
    units = 2.0 ** np.arange(-20, 20)
    rescaled = FactorCovariance(random_state=0).fit(frame * units)
    assert_allclose(rescaled.covariance_, model.covariance_ * units * units[:, None])
    assert_allclose(rescaled.transform(frame * units), model.transform(frame[NAMES[::-1]]))
    draws = model.covariance_draws(["v3", "v5"], ["v7", "v5"])
    assert_array_equal(draws, model.covariance_draws([3, 5], [7, 5]))
    assert_allclose(draws.mean((0, 1)), model.covariance_[[3, 5], [7, 5]])
    with pytest.raises(ValueError, match="'nope' is not a column"):
        model.covariance_draws(["nope"], ["v1"])


def test_integer_labels_never_give_another_column(frame):
    spectrum, numbered = (fit(frame.set_axis(range(start, start + P), axis=1)) for start in (900, 1))
    draws, slopes = spectrum.posterior_.entry_draws([3], [7]), spectrum.posterior_.regression_draws(3).coef
    assert_array_equal(spectrum.covariance_draws([903], [907]), draws)
    assert_array_equal(spectrum.covariance_draws([3], [7]), draws)
    assert_array_equal(spectrum.regression_draws(903).coef, slopes)
    assert_array_equal(numbered.covariance_draws([4.0], [8.0]), draws)
    # Only as a label does P name a column, which settles the 4 as well.
    assert_array_equal(numbered.covariance_draws([4], [P]), spectrum.covariance_draws([3], [-1]))
    with pytest.raises(ValueError, match="4 is the label of one column and the position of another"):
        numbered.regression_draws(4)
    assert_array_equal(spectrum.covariance_draws([3], [907.0]), draws)
    with pytest.raises(ValueError, match="3 is the label of one column"):
        numbered.covariance_draws([3], [8.0])


def test_regression_predicts_nearly_as_well_as_the_truth(model):
    simulation = simulate(n=2000)
    x, y = np.hsplit(simulation.X + np.arange(P), [P - 1])
    draws = model.regression_draws(NAMES[-1])
    least = 1 / np.linalg.inv(simulation.covariance)[-1, -1]
    assert np.mean((y[:, 0] - draws.intercept.mean() - x @ draws.coef.mean((0, 1))) ** 2) < 1.25 * least


def test_loadings_are_readable():
    rng = np.random.default_rng(0)
    truth, scores = np.zeros((P, 2)), rng.standard_normal((N, 2))
    truth[:20, 0], truth[20:30, 1] = 2, 2
    X = scores @ truth.T + rng.standard_normal((N, P)) / 2
    model = fit(X)
    assert_allclose(model.loadings_, truth, atol=0.5)
    assert_allclose(model.loading_draws().mean((0, 1)), model.loadings_, atol=1e-5)
    assert_allclose(model.factor_summary()["mean"], np.array([20, 10]) * 4 / 4.25 / P, atol=0.03)
    assert np.diag(np.corrcoef(model.transform(X).T, scores.T), 2).min() > 0.97


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"method": "map"},
        pytest.param({"prior": CovariancePrior(normal_probability=0)}, marks=pytest.mark.slow),
    ],
)
def test_correlated_groups_keep_their_correlation(settings):
    """Sparse axes would describe these loadings best, and would put zeros between the groups."""
    rng, group = np.random.default_rng(0), np.arange(200) % 4
    scores = rng.multivariate_normal(np.zeros(4), 0.4 + 0.6 * np.eye(4), 125)
    X = scores[:, group] + 0.7 * rng.standard_normal((125, 200))
    across = group[:, None] != group
    model = fit(X, **settings)
    assert model.covariance_[across].mean() == pytest.approx(np.cov(X.T)[across].mean(), rel=0.25)


def test_saving_keeps_everything(model, frame, tmp_path):
    model.save(tmp_path / "model.nc")
    for copy in (load(tmp_path / "model.nc"), pickle.loads(pickle.dumps(model))):
        assert (copy.get_params(), copy.prior_) == (model.get_params(), model.prior_)
        assert_allclose(copy.covariance_, model.covariance_)
        assert_allclose(copy.transform(frame), model.transform(frame), atol=1e-5)
        pd.testing.assert_frame_equal(copy.summary(), model.summary())
        pd.testing.assert_frame_equal(copy.training_outliers(), model.training_outliers())
        assert copy.fit_check() == model.fit_check()


def test_a_column_that_is_mostly_gaps_is_modelled():
    simulation = simulate()
    X, variances = simulation.X.copy(), np.diag(simulation.covariance)
    gappy = variances.argmax()
    partner = np.argsort(simulation.covariance[gappy] ** 2 / variances)[-2]
    # The gaps fall where another column is low, so the observed values' own mean is far off.
    X[X[:, partner] < np.quantile(X[:, partner], 0.7), gappy] = np.nan
    X[5] = np.nan
    model = fit(X, num_samples=400)
    draws = model.covariance_draws([gappy] * P, range(P))
    assert np.abs((draws.mean((0, 1)) - simulation.covariance[gappy]) / draws.std((0, 1))).max() < 4
    complete_mean = simulation.X[:, gappy].mean()
    assert abs(model.location_[gappy] - complete_mean) < abs(np.nanmean(X[:, gappy]) - complete_mean) / 3
    assert np.isfinite(model.score(X))
    assert np.isfinite(model.transform(X)).all()


def test_constant_and_repeated_columns_get_sound_answers():
    X = simulate().X
    X[:, 20:] = X[:, :20]
    model = fit(np.insert(X, 1, 7.0, axis=1))
    assert not model.covariance_[1].any()
    assert not model.precision_[1].any()
    assert model.location_[1] == 7
    covariance = np.delete(np.delete(model.covariance_, 1, 0), 1, 1)
    assert_allclose(np.diag(covariance), X.var(0), rtol=0.35)
    assert np.linalg.cond(covariance) < 1e6


@pytest.mark.parametrize(
    "settings", [{"method": "map"}, {"dtype": "float32"}, {"n_shards": 3}, {"standardize": False}]
)
def test_other_routes_reach_the_same_estimate(model, frame, settings):
    other = fit(frame, **settings)
    assert other.n_factors_ == 3
    assert np.linalg.norm(other.covariance_ - model.covariance_) < 0.5 * error(model, simulate())


def test_the_mode_copes_with_gaps():
    simulation = simulate()
    X = np.where(np.random.default_rng(0).random((N, P)) < 0.2, np.nan, simulation.X)
    pairwise = pd.DataFrame(X).cov().to_numpy()
    assert error(fit(X, method="map"), simulation) < np.linalg.norm(pairwise - simulation.covariance)


def test_the_slides_approximations(frame):
    apart, learned = fit(frame, n_shards=3, rho=0.0), fit(frame, n_shards=3, rho="learn")
    shard = apart.idata_["constant_data"]["shard"].values
    assert sorted(np.bincount(shard)) == [13, 13, 14]
    assert_array_equal(apart.covariance_ != 0, shard[:, None] == shard)
    assert learned.idata_["posterior"]["rho"].mean() > 0.95
    assert learned.transform(frame).shape == (N, 3)
    assert_allclose((apart.loadings_**2).sum(axis=1), (learned.loadings_**2).sum(axis=1), rtol=0.5, atol=0.2)
    with pytest.raises(ValueError, match="missing or repeated"):
        combine_shards(split_shards(apart.idata_)[1:])


def test_the_published_rule_adds_and_drops_factors(frame):
    first = int(3 * np.log(P))
    assert fit(frame, prior="paper").n_factors_ > first
    assert 3 <= fit(frame, prior=CovariancePrior(redundancy_threshold=0.1)).n_factors_ < first


def test_no_factors_gives_the_diagonal():
    X = simulate(0).X
    model = fit(X, n_factors=0)
    assert_allclose(model.covariance_, np.diag(X.var(axis=0, ddof=1)), rtol=0.1)
    assert model.transform(X).shape == (N, 0)


def test_draws_are_thinned_to_their_memory_and_short_runs_warn(frame):
    with pytest.warns(ConvergenceWarning, match="max_draws_gib"):
        model = fit(frame, max_draws_gib=1e-4)
    assert 0 < model.idata_["posterior"]["scaled_loadings"].nbytes < 1e-4 * 2**30
    with pytest.warns(ConvergenceWarning, match="Fit again with num_warmup"):
        fit(frame, num_samples=10)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rho": 0.5}, "n_shards of at least 2"),
        ({"rho": 1.5, "n_shards": 2}, "from 0 to 1"),
        ({"n_shards": 0}, "n_shards"),
        ({"method": "nuts"}, "method"),
        ({"method": "map", "n_shards": 2}, "n_shards=1"),
        ({"method": "map", "n_factors": 60}, "at most 39"),
        ({"half_life": 0}, "half_life"),
        ({"half_life": 0.01}, "longer half_life"),
        ({"robust": "yes"}, "robust"),
        ({"prior": "flat"}, "prior"),
        ({"max_draws_gib": 0}, "max_draws_gib"),
    ],
)
def test_bad_settings_are_named_before_sampling(frame, settings, message):
    with pytest.raises(ValueError, match=message):
        FactorCovariance(**settings)._prepare(frame)


@pytest.mark.parametrize(
    ("column", "message"),
    [(np.nan, "'v2' of X has fewer"), (1e200 * np.arange(N), "variance of column 'v2'")],
)
def test_bad_columns_are_named(frame, column, message):
    with pytest.raises(ValueError, match=message):
        fit(frame.assign(v2=column))


@pytest.mark.parametrize("prior", ["default", "paper"])
def test_preparing_samples_nothing_and_gives_the_job_that_fit_runs_first(frame, prior):
    estimator = FactorCovariance(prior=prior, **SHORT)
    with mock.patch.object(chains, "run_chains", side_effect=InterruptedError) as run:
        job = estimator._prepare(frame).job
        assert not run.called
        with pytest.raises(InterruptedError):
            estimator.fit(frame)
    first = run.call_args.args[0]
    assert (job.sampler, job.schedule, job.kept) == (first.sampler, first.schedule, first.kept)
    jax.tree.map(assert_array_equal, (job.keys, job.states, job.data), (first.keys, first.states, first.data))


def test_preparing_a_mode_gives_no_job_and_checks_its_memory(frame, monkeypatch):
    assert FactorCovariance(method="map")._prepare(frame).job is None
    monkeypatch.setattr(memory, "available_memory", lambda: 100)
    with pytest.raises(MemoryError, match="Finding the mode"):
        FactorCovariance(method="map")._prepare(frame)


def test_an_absurd_number_of_factors_is_refused_at_once(frame):
    with pytest.raises(MemoryError, match="Lower n_factors"):
        fit(frame, n_factors=10**7)


def test_entries_that_independent_shards_hold_at_zero_do_not_count_as_unconverged(frame):
    """Three of the five shards have one column, whose entries with all others are exactly zero."""
    with warnings.catch_warnings(action="error", category=ConvergenceWarning):
        model = FactorCovariance(1, n_shards=5, rho=0.0, random_state=0).fit(frame.iloc[:, :7])
    assert model.summary().ess.isna().any()
    assert "draws, converged" in model._repr_mimebundle_()["text/html"]


def test_a_warning_made_an_error_keeps_the_fit(frame):
    model = FactorCovariance(**SHORT | {"num_samples": 10})
    with warnings.catch_warnings(action="error"), pytest.raises(ConvergenceWarning):
        model.fit(frame)
    assert model.covariance_draws([0], [1]).shape == (2, 10, 1)
