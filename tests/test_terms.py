"""The noise-weighted ridge, the derivative, the kernels and the shares against slow, obvious calculations."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, ndimage, stats

from pfr_numpyro import PartialFactorRegressor, RegressionPrior, models
from pfr_numpyro.estimators.regression_terms import read_added_terms
from pfr_numpyro.regression import coefficients
from pfr_numpyro.regression.collapsed import Residual
from pfr_numpyro.regression.start import prepare_data
from pfr_numpyro.regression.sweep import RegressionSampler
from pfr_numpyro.regression.terms.base import TermState
from pfr_numpyro.regression.terms.derivative import Derivative, Smoothing
from pfr_numpyro.regression.terms.ridge import NoiseRidge
from pfr_numpyro.run.runner import numerics
from pfr_numpyro.spectral import kernels as kernel_module
from pfr_numpyro.spectral.spectrum import FREQUENCIES, Spectrum, bands

seeds = given(st.integers(0, 2**32 - 1))
quick = settings(max_examples=10, derandomize=True, deadline=None)
# A column between the stretches belongs to neither.
P, STRETCHES = 14, ((0, 8), (9, 14))


@pytest.fixture(autouse=True, scope="module")
def float64():
    with numerics("float64"):
        yield


def table(rng, n=9):
    """Standardised random walks, and the spectrum that knows their units."""
    raw = 5 + rng.normal(size=(n, P)).cumsum(1)
    X = (raw - raw.mean(0)) / raw.std(0)
    return X, Spectrum.of(X, STRETCHES, raw.mean(0), raw.std(0))


def test_the_noise_weighted_ridge_is_inverse_to_each_columns_noise():
    """A standard deviation from n rows has a relative error of 1/√(2n)."""
    rng, n, noise = np.random.default_rng(0), 400, np.resize([0.1, 0.15, 0.2], 600)
    X = rng.normal(size=(n, 2)) @ rng.normal(size=(2, 600)) + noise * rng.normal(size=(n, 600))
    scales = NoiseRidge(600, np.inf).read_local_scales(X)
    assert np.mean(scales**2) == pytest.approx(1)
    assert np.log(scales * noise).std() < 1.25 / np.sqrt(2 * n) < np.log(noise).std() / 5


@pytest.mark.parametrize(("order", "width"), [(0, 4.0), (1, 2.0), (2, 3.0)])
def test_the_derivatives_prior_is_that_of_a_ridge_on_smoothed_differences(order, width):
    """It is so at the middle of each band, and takes that one value for the band's other frequencies."""
    p = 512
    term, identity = Derivative(p, np.inf, ((0, p),)), np.eye(p)
    smoother = ndimage.gaussian_filter1d(identity, width, mode="reflect", truncate=12)
    differences = np.diff(identity, axis=0)
    covariance = smoother @ np.linalg.matrix_power(differences.T @ differences, order) @ smoother
    cosines = term.transform(identity)
    rotated = cosines.T @ covariance @ cosines
    np.testing.assert_allclose(rotated, np.diag(np.diag(rotated)), atol=1e-12)

    frequencies = np.pi * np.arange(1, p) / p
    sds = np.sqrt(np.abs(np.diag(rotated)[1:]))
    expected = np.interp(np.log(FREQUENCIES), np.log(frequencies), np.log(sds + 1e-300))
    found = np.log(Smoothing(order, width, np.ones(p), np.ones(len(FREQUENCIES))).gains())
    above_floor = expected > expected.max() - 10
    assert above_floor.sum() > 10 and np.ptp((found - expected)[above_floor]) < 1e-2
    middles = FREQUENCIES[bands(term.stretches)]
    assert np.abs(np.log2(np.pi * (np.arange(p) + 0.5) / p / middles))[3:].max() <= 0.25


@quick
@seeds
def test_the_derivatives_gram_cache_and_effect_agree_with_dense_matrices(seed):
    rng = np.random.default_rng(seed)
    (X, spectrum), term = table(rng), Derivative(P, np.inf, STRETCHES)
    local = Smoothing(rng.uniform(0, 3), np.exp(rng.uniform(-0.7, 3.4)), *spectrum.scales)

    def cosines(size):
        waves = np.cos(np.pi * np.outer(np.arange(size) + 0.5, np.arange(size)) / size)
        return waves / np.linalg.norm(waves, axis=0)

    basis = spectrum.scales.units[:, None] * linalg.block_diag(cosines(8), np.zeros((1, 0)), cosines(5))
    sd, values = np.asarray(term.unit_sd(local, None)), rng.normal(size=term.size)
    gram = X @ basis * sd**2 @ (X @ basis).T
    assert np.diag(gram).mean() == pytest.approx(1)
    for rows in (X, jnp.asarray(X)):
        columns = term.columns(rows, local)
        np.testing.assert_allclose(term.gram(columns, sd), gram, atol=1e-9)
        np.testing.assert_allclose(term.cached_gram(term.cache(columns, local), local), gram, atol=1e-9)
    np.testing.assert_allclose(term.effect(TermState._make([values, 1.0, local])), basis @ values, atol=1e-9)


def dense_kernels(kernels, spectrum, rows):
    """Each kernel among ``rows``, which start with the training rows, one pair at a time."""
    training, axes = kernels.rows, kernels.model.loadings[:8]
    n, raw = len(training), rows * spectrum.scales.units + spectrum.level
    variates = [stats.zscore(raw[:, start:stop], axis=1) for start, stop in STRETCHES]
    views = [
        np.sign(rows[:, None] - training).sum(1),
        rows,
        rows @ axes.T / np.linalg.norm(axes, axis=1) ** 1.5,
        np.hstack([ndimage.gaussian_filter1d(part, 3.0, order=1) for part in variates]),
    ]
    centering = np.eye(len(rows)) - (np.arange(len(rows)) < n) / n
    for view, norm in zip(views, [1, 2, 2, 2], strict=True):
        distances = np.array([[np.linalg.norm(a - b, norm) for a in view] for b in view])
        distances /= np.median(distances[np.triu_indices(n, 1)])
        r = np.sqrt(3) * distances / 2
        kernel = centering @ (np.exp(-distances) if norm == 1 else (1 + r) * np.exp(-r)) @ centering.T
        yield kernel / np.diag(kernel)[:n].mean()


@quick
@seeds
def test_kernel_columns_and_their_leftover_give_the_dense_gaussian_process(seed):
    rng, n = np.random.default_rng(seed), 9
    X, spectrum = table(rng, n)
    kernels, rows = models.read_kernels(X, spectrum), np.vstack([X, rng.normal(size=(3, P)), X[:1]])
    y, noise = rng.normal(size=n), 0.3
    parts = *kernels.expand(rows), dense_kernels(kernels, spectrum, rows)
    for features, leftover, K in zip(*parts, strict=True):
        gain = K[:, :n] @ np.linalg.inv(K[:n, :n] + noise * np.eye(n))
        covariance = np.linalg.inv(np.eye(n) + features[:n].T @ features[:n] / noise)
        np.testing.assert_allclose(features @ covariance @ features[:n].T @ y / noise, gain @ y, atol=1e-4)
        variances = np.diag(features @ covariance @ features.T) + leftover
        np.testing.assert_allclose(variances, np.diag(K - gain @ K[:n]), atol=1e-4)


@quick
@seeds
def test_a_rows_kernel_columns_do_not_depend_on_the_rows_beside_it(seed):
    rng = np.random.default_rng(seed)
    kernels, new = models.read_kernels(*table(rng)), rng.normal(size=(4, P))
    new[1, :6], new[2] = np.nan, np.nan
    together = kernels.expand(new)
    for index, row in enumerate(new):
        for alone, among in zip(kernels.expand(row[None]), together, strict=True):
            np.testing.assert_allclose(alone[:, 0], among[:, index], atol=1e-8)


def test_a_wild_row_sets_neither_the_kernels_factors_nor_their_lengths():
    X = np.random.default_rng(0).normal(size=(40, 3)) @ np.random.default_rng(1).normal(size=(3, P))
    X += np.random.default_rng(2).normal(size=X.shape) / 3
    X[0] *= 1000
    X[[0, 1], [2, 3]] = np.nan
    prepared = PartialFactorRegressor(nonlinear=True)._read_training(X, np.arange(40.0), None, True)
    assert not prepared.samples.ordinary[0]
    found, clean = read_added_terms(prepared, False, True).kernels, models.read_kernels(prepared.ordinary)
    np.testing.assert_allclose(found.model.loadings, clean.model.loadings)
    np.testing.assert_allclose(found.lengths[1:], clean.lengths[1:])
    assert np.isfinite(found.roots).all()


def test_rounding_to_single_precision_keeps_ties_in_rank():
    X = stats.zscore(np.random.default_rng(0).integers(0, 3, (20, 6)))
    kernels = models.read_kernels(X)
    rounded = kernels.expand(X.astype(np.float32).astype(float))
    np.testing.assert_allclose(rounded.features, kernels.expand(X).features, atol=1e-4)


@pytest.mark.parametrize(
    ("X", "spectrum", "message"),
    [
        (np.ones((2, 3)), None, "at least three rows"),
        (np.full((4, 3), np.inf), None, "finite numbers"),
        (np.ones((kernel_module.MOST_ROWS + 1, 3)), None, "at most 1,000 samples"),
        (np.ones((4, 3)), table(np.random.default_rng(0))[1], "for these columns"),
    ],
)
def test_kernels_refuse_bad_rows(X, spectrum, message):
    with pytest.raises(ValueError, match=message):
        models.read_kernels(X, spectrum)


def weighted_problem(seed):
    """A state of every term, on weighted rows, and each term's columns times their prior deviations."""
    rng, n = np.random.default_rng(seed), 9
    X, spectrum = table(rng, n)
    kernels, weights = models.read_kernels(X, spectrum), rng.lognormal(size=n) * (np.arange(n) != 1)
    sampler = RegressionSampler.build(
        RegressionPrior(), "continuous", P, 1, n_groups=2, spectrum=spectrum, kernels=kernels
    )
    groups, features = np.arange(n) % 2, kernels.expand(X).features
    data = prepare_data(X, rng.normal(size=n), np.zeros((n, 0)), 1, 0.1, None, groups, None, spectrum.scales)
    given = {"weights": weights, "features": dict(zip(sampler.kernel_places, features, strict=True))}
    data = data._replace(response=data.response._replace(**given))
    factors, response = state = sampler.start(data, 1, rng)[0]
    cosines = sampler.terms[4].transform(X * spectrum.scales.units)
    sources = X, factors.scores.T, X, X, cosines, *features, np.eye(2)[groups]
    columns = [
        np.sqrt(weights)[:, None] * source * each.scale * np.asarray(term.prior_sd(each, factors))
        for source, (term, each) in zip(sources, sampler.each_term(response), strict=True)
    ]
    return SimpleNamespace(**locals())


@quick
@seeds
@pytest.mark.parametrize("cached", [False, True])
def test_shares_are_those_of_the_dense_posterior_mean(cached, seed):
    it = weighted_problem(seed)
    local_scales = [term.local_scale for term in it.response.terms]
    data = coefficients.with_fixed_grams(it.sampler, it.data, local_scales) if cached else it.data
    assert len(data.response.grams) == 8 * cached
    state, data = jax.tree.map(jnp.asarray, (it.state, data))
    design, scales = coefficients.weighted_design(it.sampler, state, data), state.response.scales
    system = coefficients.build_system(it.sampler, state, data, design)
    given = Residual(design.response, scales[0], system.covariance(scales), system.factorize(scales).root)

    Z = np.hstack(it.columns)
    mean = np.linalg.solve(Z.T @ Z + it.response.sigma**2 * np.eye(Z.shape[1]), Z.T @ design.response)
    parts = np.split(mean, np.cumsum([columns.shape[1] for columns in it.columns]))
    squares = np.array([np.sum((it.columns[index] @ parts[index]) ** 2) for index in range(9)])
    found = coefficients.explained_shares(it.sampler, system, scales, given)
    np.testing.assert_allclose(found, squares / squares.sum(), atol=1e-7)
