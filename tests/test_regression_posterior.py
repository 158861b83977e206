"""What is computed from a regression's draws, against slow and obvious calculations."""

import arviz as az
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal, special, stats

from pfr_numpyro.core.factor_model import FactorModel, MaskedRows
from pfr_numpyro.regression.factor_model import mean_loadings
from pfr_numpyro.regression.mixture import NormalMixture
from pfr_numpyro.run.diagnostics import _normal_scores, describe, mixing
from pfr_numpyro.spectral.rank import SPARE_FACTORS, choose_n_factors

seeds = given(st.integers(0, 2**32 - 1))
quick = settings(max_examples=15, derandomize=True, deadline=None)


@pytest.mark.parametrize("memory", [0.0, 0.6, 0.95])
def test_mixing_agrees_with_arviz(memory):
    draws = signal.lfilter([1], [1, -memory], np.random.default_rng(0).standard_t(3, (4, 501, 4)), axis=1)
    draws[0, :, 1] += 2
    draws[..., 2] = np.maximum(draws[..., 2], 0)
    draws[..., 3] = 1
    r_hat, ess = mixing(draws)
    for index in range(3):
        assert r_hat[index] == pytest.approx(az.rhat(draws[..., index]), rel=1e-4)
        # ArviZ treats the last lags of the sum a little differently.
        assert ess[index] == pytest.approx(az.ess(draws[..., index]), rel=0.03)
    assert np.isnan([r_hat[3], ess[3]]).all()


def test_a_frozen_chain_shows_in_r_hat():
    draws = np.random.default_rng(0).normal(size=(4, 500, 1))
    draws[0] = 0
    assert mixing(draws).r_hat[0] == pytest.approx(az.rhat(draws[..., 0]), rel=1e-4)
    assert mixing(draws).r_hat[0] > 1.4


@quick
@seeds
def test_normal_scores_and_intervals_agree_with_scipy_and_numpy(seed):
    rng = np.random.default_rng(seed)
    size, unit = rng.integers(2, 70), 10 ** rng.uniform(-100, 100)
    # Rounding makes ties, and zeros of both signs.
    values = unit * np.array([rng.normal(size=size).round(digits) for digits in (0, 1, 9)])
    expected = stats.norm.ppf((stats.rankdata(values, axis=1) - 3 / 8) / (size + 1 / 4))
    np.testing.assert_allclose(_normal_scores(values), expected, atol=1e-6)
    expected = [values.mean(1), values.std(1), *np.quantile(values, [0.1, 0.9], axis=1)]
    np.testing.assert_allclose(describe(values.T[None], 0.8), expected, atol=1e-12 * unit)


@quick
@seeds
def test_mixture_quantiles_invert_the_distribution_function(seed):
    rng = np.random.default_rng(seed)
    unit, level = 10 ** rng.uniform(-20, 20), rng.uniform(0.001, 0.999)
    # The rows run from all but normal to a scatter of separate peaks.
    spread = np.logspace(-4, 3, 8)[:, None]
    mixture = NormalMixture(
        unit * spread * rng.standard_cauchy((8, 40)), unit * rng.lognormal(0, np.minimum(spread, 1), (8, 40))
    )
    reached = stats.norm.cdf(mixture.quantiles([level]), *mixture).mean(1)
    np.testing.assert_allclose(reached, level, atol=1e-3 * min(level, 1 - level))


@pytest.mark.parametrize("level", [1e-12, 1e-5, 0.05, 0.5, 0.95, 1 - 1e-9])
def test_quantiles_of_nearly_normal_mixtures_keep_their_tolerance_far_into_the_tails(level):
    rng = np.random.default_rng(0)
    mixture = NormalMixture(1e6 + 0.3 * rng.normal(size=(20, 500)), rng.lognormal(0, 0.05, (20, 500)))
    tail = stats.norm.cdf if level < 0.5 else stats.norm.sf
    reached = tail(mixture.quantiles([level]), *mixture).mean(1)
    np.testing.assert_allclose(reached, min(level, 1 - level), rtol=1e-3)


@quick
@seeds
def test_sign_probabilities_are_accurate_in_both_tails(seed):
    z = np.random.default_rng(seed).normal([[-200], [-39], [-20], [0], [1], [9], [38], [60]], 1, (8, 30))
    expected = [special.logsumexp(stats.norm.logcdf(side), axis=1) - np.log(30) for side in (-z, z)]
    found = NormalMixture(2 * z, np.full(z.shape, 2.0)).log_sign_probabilities()
    np.testing.assert_allclose(found.T, expected, rtol=1e-10, atol=1e-12)


@quick
@seeds
def test_gaps_are_conditioned_as_in_the_dense_normal(seed):
    rng = np.random.default_rng(seed)
    k = rng.integers(3)
    model = FactorModel(rng.normal(size=(k, 6)), rng.uniform(0.2, 2, 6), rng.normal(size=6))
    X, beta = np.where(rng.random((5, 6)) < 0.4, np.nan, rng.normal(size=(5, 6))), rng.normal(size=6)
    covariance = model.loadings.T @ model.loadings + np.diag(model.noise_variance)
    found = (model.fill(X), *map(np.ravel, model.project(MaskedRows.of(X), beta[None])), model.scores(X))
    np.testing.assert_allclose(model.mean + model.condition_by_pattern(X)[0], found[0], atol=1e-9)
    for row, filled, mean, variance, scores in zip(X, *found, strict=True):
        seen = ~np.isnan(row)
        gain = np.linalg.solve(covariance[seen][:, seen], covariance[seen]).T
        np.testing.assert_allclose(filled, model.mean + gain @ (row - model.mean)[seen], atol=1e-9)
        assert mean == pytest.approx(filled @ beta, abs=1e-9)
        np.testing.assert_allclose(model.scores(filled[None])[0], scores, atol=1e-9)
        assert variance == pytest.approx(beta @ (covariance - gain @ covariance[seen]) @ beta, abs=1e-9)
        weights = np.linalg.solve(covariance[seen][:, seen], model.loadings.T[seen])
        np.testing.assert_allclose(scores, (row - model.mean)[seen] @ weights, atol=1e-9)


def test_rotated_draws_average_to_the_same_covariance():
    loadings = np.random.default_rng(0).normal(size=(8, 3))
    draws = loadings @ stats.ortho_group.rvs(3, 10, random_state=0)
    mean = mean_loadings(draws.mT)
    np.testing.assert_allclose(mean.T @ mean, loadings @ loadings.T, atol=1e-9)


@pytest.mark.parametrize("k", [0, 1, 6])
@pytest.mark.parametrize(("n", "p"), [(40, 300), (300, 40)])
def test_the_number_of_factors_is_found_under_unequal_noise(n, p, k):
    rng = np.random.default_rng(k)
    X = rng.normal(size=(n, k)) @ rng.normal(size=(k, p)) + rng.normal(size=(n, p)) * rng.uniform(0.2, 2, p)
    assert choose_n_factors(X / X.std(0)) == k + SPARE_FACTORS
