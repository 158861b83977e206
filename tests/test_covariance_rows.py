"""Errors, fat tails and weights of rows, the check of fit, and what a backtest needs.

Most tables leave the 80 x 40 cells of ``test_covariance`` to the sampler, and share its compiled programs.
"""

import re
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer import Predictive
from scipy import linalg, stats
from sklearn.covariance import ledoit_wolf

from pfr_numpyro import ConvergenceWarning, FactorCovariance, MisfitWarning, datasets, models
from pfr_numpyro.core.stream import with_stream
from pfr_numpyro.covariance import tails
from pfr_numpyro.covariance.weights import thin_rows
from pfr_numpyro.run.schedule import CHUNK_DRAWS
from pfr_numpyro.spectral.tails import screen_beyond_tails
from tests.invariance import Invariance
from tests.test_covariance import SHORT, N, P, error, fit, simulate

pytestmark = pytest.mark.filterwarnings("ignore::pfr_numpyro.errors.ConvergenceWarning")
DAYS = pd.bdate_range("2020-01-01", periods=400)


def student_rows(X, dof, seed):
    """With the same covariance."""
    return X * np.sqrt((dof - 2) / np.random.default_rng([1, seed]).chisquare(dof, (len(X), 1)))


def report(X, sample_weight=None, **settings):
    """What a fit would do to the rows, without sampling."""
    return FactorCovariance(**settings)._prepare(X, None, sample_weight).training


@pytest.mark.parametrize("method", ["mean", "map"])
def test_wild_and_repeated_rows_are_left_out_and_named(method):
    X = simulate(n=N + 2).X
    table = pd.DataFrame(np.vstack([X[:N], [[10], [80]] * X[N:], X[:3]]), DAYS[: N + 5])
    model = fit(table, method=method)
    assert_allclose(model.covariance_, fit(X[:N], method=method).covariance_)
    found = model.training_outliers()
    assert found.index[found["outlier"]].equals(DAYS[N : N + 2])
    assert found["action"].iloc[N:].tolist() == 2 * ["wild row left out"] + 3 * ["repeat left out"]
    assert found["first_repeat"].iloc[-3:].tolist() == DAYS[:3].tolist()
    assert "wild rows left out: 2" in model._repr_mimebundle_()["text/html"]


def test_a_code_for_missing_becomes_a_gap():
    simulation = simulate()
    X = simulation.X.copy()
    X[5, 0] = -999
    model = fit(X)
    assert model.covariance_[0, 0] == pytest.approx(np.delete(X[:, 0], 5).var(), rel=0.2)
    assert model.training_outliers()["wild_columns"].explode().dropna().to_dict() == {5: 0}


@pytest.mark.parametrize("settings", [{"robust": False}, {"prior": "paper"}])
def test_a_plain_fit_takes_the_rows_as_they_are(settings):
    X = simulate().X
    X[5, 0], X[6], X[7] = -999, 50 * X[6], X[8]
    prepared = FactorCovariance(**settings)._prepare(X)
    assert_array_equal(prepared.training.values, X)
    assert prepared.job.states[0].shared.tails is None


def test_a_crash_and_the_rows_of_a_fat_tail_are_data():
    simulation = datasets.make_returns(n_samples=100, n_features=60, tail_dof=1e6, random_state=0)
    simulation.X[7] -= 15 * simulation.loadings[:, 0]
    tables = [simulation.X, *(student_rows(simulate(seed=seed).X, 4, seed) for seed in range(10))]
    lost = [(found.weights < 1).sum() + found.cells.sum() for found in map(screen_beyond_tails, tables)]
    assert lost[0] == 0
    assert np.count_nonzero(lost) <= 1


@pytest.mark.parametrize("method", ["mean", "map"])
def test_a_column_with_spikes_of_its_own_keeps_its_variance(method):
    """The rows' tails would take up the spikes, and share them out among all columns."""
    X = simulate().X
    X[:8, 0] = X[:, 0].std() * np.geomspace(3, 25, 8) * (-1) ** np.arange(8)
    model = fit(X, method=method)
    assert not model.training_outliers()["outlier"].any()
    ratios = model.posterior_.variances() / X.var(axis=0)
    assert [ratios[0], np.median(ratios)] == pytest.approx([1, 1], abs=np.sqrt(2 / N))


def test_cash_is_constant():
    X = np.column_stack([pd.Series(50 * 1.0002 ** np.arange(N + 1)).pct_change()[1:], simulate().X])
    assert np.ptp(X[:, 0]) > 0
    assert not fit(X).precision_[0].any()


def test_the_degrees_of_freedom_are_learned():
    X = simulate().X
    normal, fat = (fit(rows).idata_["posterior"]["tail_dof"].values for rows in (X, student_rows(X, 4, 0)))
    assert np.median(normal) > 50
    assert abs(fat.mean() - 4) < 3 * fat.std() < 3


@pytest.mark.slow
def test_intervals_cover_on_fat_tailed_rows():
    coverage = []
    for seed in range(48):
        truth = (simulation := simulate(seed=seed)).covariance
        rows, cols = np.nonzero(np.triu(np.abs(truth) > 1))
        _, lower, upper = fit(student_rows(simulation.X, 5, seed)).posterior_.entries(rows, cols, 0.9)
        coverage.append(np.mean((lower < truth[rows, cols]) & (truth[rows, cols] < upper)))
    assert abs(np.mean(coverage) - 0.9) < 3 * stats.sem(coverage) < 0.1


@pytest.mark.slow
def test_two_correlated_factors_among_ten_keep_the_gain_of_sparsity():
    rng, ratios = np.random.default_rng(0), []
    _, loadings, noise = datasets.make_sparse_covariance(n_features=400, n_factors=10, random_state=0)
    scores, errors = rng.standard_normal((150, 10)), rng.standard_normal((150, 400)) * np.sqrt(noise)
    for correlation in (0, 0.4):
        mixed = loadings @ np.linalg.cholesky(linalg.block_diag(linalg.toeplitz([1, correlation]), np.eye(8)))
        X, truth = scores @ mixed.T + errors, mixed @ mixed.T + np.diag(noise)
        estimates = fit(X).covariance_, ledoit_wolf(X / X.std(0))[0] * np.outer(X.std(0), X.std(0))
        ratios.append(np.divide(*(np.linalg.norm(estimate - truth) for estimate in estimates)))
    assert ratios[1] < 1.4 * ratios[0]


def test_a_weight_of_zero_leaves_a_row_out_and_the_weights_scale_is_nothing():
    X = simulate(n=N + 5).X
    model = FactorCovariance(**SHORT).fit(X, sample_weight=7.0 * (np.arange(N + 5) < N))
    assert_allclose(model.covariance_, fit(X[:N]).covariance_)


def test_a_half_life_follows_a_change_and_gives_the_intervals_of_the_effective_rows():
    X, ages = simulate(n=400).X, np.arange(400)[::-1]
    half_life = next(
        h for h in np.arange(20, 60, 0.1) if np.count_nonzero(thin_rows(0.5 ** (ages / h), P)) == N
    )
    X[:200, ::2] *= -1
    model, weights = fit(X, half_life=half_life), 0.5 ** (ages / half_life)
    assert_allclose(model.training_outliers()["weight"], report(X, weights).weights)
    plain = fit(X[-N:])
    assert error(model, simulate()) < 2 * error(plain, simulate())
    spreads = (each.covariance_draws(range(P), range(P)).std((0, 1)).mean() for each in (model, plain))
    assert np.divide(*spreads) == pytest.approx(np.sqrt(N * (weights @ weights)) / weights.sum(), rel=0.2)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.ones(N - 1), "sample_weight"),
        (np.ones((N, 2)), "one number for each row"),
        (np.zeros(N), "Every sample_weight is zero"),
        (np.where(np.arange(N) == 3, -1, 1), "is not in row 3"),
        (np.where(np.arange(N) == 3, np.nan, 1), "is not in row 3"),
        (np.eye(N)[0], "1 effective row"),
    ],
)
def test_bad_weights_are_named(weights, message):
    with pytest.raises(ValueError, match=message):
        report(simulate().X, weights)


def test_a_half_life_refuses_dates_that_fall():
    with pytest.raises(ValueError, match="dates do not rise"):
        report(pd.DataFrame(simulate().X, DAYS[:N][::-1]), half_life=30)


def test_a_banded_covariance_fails_the_check_of_fit_and_only_intervals_warn_of_it():
    X = np.random.default_rng(0).multivariate_normal(np.zeros(P), linalg.toeplitz(0.6 ** np.arange(P)), N)
    with pytest.warns(MisfitWarning, match="intervals are too narrow"):
        fit(X)
    with warnings.catch_warnings(action="error"):
        assert not fit(X, method="mean").fit_check().passed
    assert fit(student_rows(simulate().X, 4, 0)).fit_check().passed


def test_a_wide_table_that_follows_the_model_passes_the_check_of_fit():
    """Rows less their own mean correlate by −1/n, which thousands of columns would make significant."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 2)) @ rng.normal(size=(2, 2000)) + rng.normal(size=(40, 2000))
    X[rng.random(X.shape) < 0.02] = np.nan
    assert abs(fit(student_rows(X, 5, 0), n_factors=2).fit_check().z) < 5


def test_spare_factors_take_over_no_rows_of_a_very_wide_table():
    X = np.random.default_rng(0).normal(size=(16, 2000))
    model, truth = fit(X, n_factors=6), np.eye(2000)
    assert np.linalg.norm(model.covariance_ - truth) < np.linalg.norm(ledoit_wolf(X)[0] - truth)


def test_the_degrees_of_freedom_given_held_rows_are_drawn_exactly():
    def simulate_rows(key):
        for_dof, for_rows = jax.random.split(key)
        dof = jnp.exp(jax.random.uniform(for_dof, (), float, *np.log(tails.DOF_RANGE)))
        return dof, jax.random.gamma(for_rows, dof / 2, (8,)) / (dof / 2)

    def sweep(key, dof, u):
        state = tails.Tails(dof, u, u, dof)
        return with_stream(tails.draw_given_rows, key, state, jnp.ones(8)).dof

    def statistics(dof, u):
        return {"dof": jnp.log(dof / 20), "spread": jnp.log(dof * jnp.log(u).var() / 2)}

    Invariance(simulate_rows, sweep, statistics).drift().assert_exact()


def test_the_held_out_risk_of_an_optimised_portfolio_is_its_true_risk():
    simulation = simulate(n=100)
    risk = fit(simulation.X[:N], method="map").held_out_risk(simulation.X, folds=5)
    weights = risk.weights.to_numpy()
    assert weights.sum() == pytest.approx(1)
    assert abs(risk.variance - weights @ simulation.covariance @ weights) < 3 * risk.standard_error
    assert risk.in_sample_variance < risk.variance < 10 * risk.standard_error


def test_the_held_out_risk_of_fixed_weights_is_their_variance_about_the_other_folds_mean():
    X, weights = simulate(n=100).X, np.linspace(-1, 2, P)
    model, returns = fit(X[:N], method="map"), (X @ weights).reshape(5, -1)
    others = (returns.sum() - returns.sum(axis=1, keepdims=True)) / N
    risk = model.held_out_risk(X, lambda _: weights, folds=5)
    assert risk.variance == pytest.approx(np.mean((returns - others) ** 2))
    with pytest.raises(ValueError, match="too few for 101 folds"):
        model.held_out_risk(X, folds=101)


def test_a_fit_out_of_time_warns_and_still_estimates():
    with pytest.warns(ConvergenceWarning, match="no max_seconds"):
        model = fit(simulate().X, max_seconds=1e-3)
    assert model.posterior_.draw_shape == (2, CHUNK_DRAWS)
    assert error(model, simulate()) < 1.2 * error(fit(simulate().X), simulate())


@pytest.mark.parametrize("shown", [True, False, None])
def test_one_progress_bar_counts_the_sweeps_of_all_runs(shown, capsys):
    fit(simulate().X, thinning=1, progress_bar=shown)
    text = capsys.readouterr().err
    assert re.search(r"400/400.*R-hat", text.splitlines()[-1]) if shown else text == ""


def test_new_rows_of_the_robust_model_are_student_t():
    values = {"tail_dof": 3.0, "noise_precision": np.full(2, 4.0), "mean": np.array([5.0, 0.0])}
    draws = {name: np.broadcast_to(value, (4000, *np.shape(value))) for name, value in values.items()}
    predict = Predictive(partial(models.mgps, n_factors=0, prior="paper", robust=True), draws, parallel=True)
    fresh = predict(jax.random.key(0), shape=(1, 2))["X"][:, 0, 0]
    assert stats.kstest(fresh, stats.t(3, 5, 0.5).cdf).pvalue > 1e-3
    # A cell that is three deviations out makes its row's other cell wider.
    filled = predict(jax.random.key(0), np.array([[np.nan, 1.5]]))["X_filled"][:, 0, 0]
    assert stats.kstest(filled, stats.t(4, 5, 0.5 * np.sqrt((3 + 9) / 4)).cdf).pvalue > 1e-3


def test_skfolio_optimises_with_the_estimate():
    optimization, prior = (pytest.importorskip(f"skfolio.{name}") for name in ("optimization", "prior"))
    from pfr_numpyro.skfolio import SkfolioCovariance

    X = pd.DataFrame(simulate().X / 100, DAYS[:N]).add_prefix("asset")
    moments = prior.EmpiricalPrior(covariance_estimator=SkfolioCovariance())
    found = optimization.MeanRisk(prior_estimator=moments, min_weights=None, max_weights=None).fit(X).weights_
    direction = fit(X, method="mean").posterior_.solve(np.ones(P))
    assert_allclose(found, direction / direction.sum(), atol=1e-3)
    unlisted = SkfolioCovariance().fit(X.assign(late=np.nan)).covariance_
    assert_array_equal(np.isnan(np.diag(unlisted)), np.arange(P + 1) == P)
