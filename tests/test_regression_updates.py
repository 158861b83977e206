"""Each fast path of the regression against a slow and obvious calculation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pfr_numpyro.core.random import try_bounded_gamma
from pfr_numpyro.core.stream import with_stream
from pfr_numpyro.regression import collapsed as block
from pfr_numpyro.regression.marginal import integrate_scores
from pfr_numpyro.regression.prior import ScalePrior
from pfr_numpyro.regression.probit import signed_normal
from pfr_numpyro.regression.relocation import relocate_scales
from pfr_numpyro.run.runner import numerics

seeds = given(st.integers(0, 2**32 - 1))
quick = settings(max_examples=15, derandomize=True, deadline=None)
KS_LEVEL = 1e-3


@pytest.fixture(autouse=True, scope="module")
def float64():
    with numerics("float64"):
        yield


def many(update, count):
    return jax.jit(jax.vmap(lambda key: with_stream(update, key)))(jax.random.split(jax.random.key(0), count))


@quick
@seeds
def test_beta_is_the_regression_of_the_dense_joint_covariance(seed):
    rng = np.random.default_rng(seed)
    loadings, theta_star, gamma, mean = rng.normal(size=(6, 2)), rng.normal(size=2), *rng.normal(size=(2, 6))
    psi = rng.uniform(0.1, 2, 6)
    covariance = loadings @ loadings.T + np.diag(psi**2)
    with_y = loadings @ theta_star + covariance @ gamma
    y_variance = theta_star @ theta_star + 2 * gamma @ loadings @ theta_star + gamma @ covariance @ gamma
    beta = np.linalg.solve(covariance, with_y)

    marginal = integrate_scores(loadings.T, psi, mean, theta_star, gamma)
    np.testing.assert_allclose(marginal.beta, beta, atol=1e-9)
    np.testing.assert_allclose(marginal.factor_variance, y_variance - with_y @ beta, atol=1e-9)
    np.testing.assert_allclose(marginal.intercept_shift + beta @ mean, gamma @ mean, atol=1e-9)


@quick
@seeds
@pytest.mark.parametrize("compress", [False, True])
def test_collapsed_likelihood_is_the_dense_normal_density(compress, seed):
    rng = np.random.default_rng(seed)
    n, blocks = 12, [rng.normal(size=(12, width)) for width in (3, 2, 1, 1)]
    blocks[0][:, 1] = blocks[0][:, 0]
    design, covariates, y, offset = block.compress_rows(*blocks) if compress else blocks
    system = block.Collapsed([jnp.eye(len(y)), design @ design.T], covariates, y[:, 0], offset[:, 0], n, 7.0)

    def gap(log_scales):
        sigma, omega = np.exp(log_scales)
        dense = sigma**2 * np.eye(n) + omega**2 * blocks[0] @ blocks[0].T + 49 * blocks[1] @ blocks[1].T
        exact = stats.multivariate_normal(blocks[3][:, 0], dense).logpdf(blocks[2][:, 0])
        return float(block.factorize(system, log_scales, 0.0).log_likelihood) - exact

    assert gap(rng.normal(size=2)) == pytest.approx(gap(np.zeros(2)), abs=1e-6)


def test_a_scale_on_its_bound_keeps_a_usable_factorization():
    system = block.Collapsed([jnp.eye(3)], jnp.ones((3, 1)), jnp.arange(3.0), jnp.zeros(3), 3, 1.0)
    arguments = (system, jnp.ones(1), [ScalePrior(1.0, low=1.0)], jnp.zeros((1, 2)))
    _, _, factors, _ = with_stream(block.update_global_scales, jax.random.key(0), *arguments)
    np.testing.assert_allclose(factors.root, np.eye(3))


def test_coefficients_follow_their_dense_posterior():
    rng = np.random.default_rng(0)
    design, y, scale, sigma, count = (
        rng.normal(size=(3, 5)),
        rng.normal(size=3),
        rng.uniform(0.5, 2, 5),
        0.7,
        20_000,
    )
    root = np.linalg.cholesky(sigma**2 * np.eye(3) + design * scale**2 @ design.T)
    draws = many(
        lambda stream: block.draw_coefficients(stream, root, y, sigma, [(design, scale[None])])[0][0], count
    )

    precision = design.T @ design / sigma**2 + np.diag(scale**-2.0)
    white = (draws - np.linalg.solve(precision, design.T @ y / sigma**2)) @ np.linalg.cholesky(precision)
    assert np.abs(white.mean(0)).max() < 4 / np.sqrt(count)
    assert np.abs(np.cov(white.T) - np.eye(5)).max() < 4 * np.sqrt(2 / count)


def test_relocation_returns_the_covariance_of_its_new_scales():
    rng = np.random.default_rng(1)
    design, y, local = rng.normal(size=(5, 9)), rng.normal(size=5), np.array([30, 8, *rng.uniform(0, 2, 7)])

    def covariance(scales):
        return np.eye(5) + 0.25 * design * scales**2 @ design.T

    start = covariance(local)
    arguments = map(jnp.asarray, (local, 0.5, 1.0, design, y, start, np.linalg.cholesky(start)))
    moved, new = with_stream(relocate_scales, jax.random.key(0), *arguments, 3.0, 6)
    assert sorted(moved[moved > 3]) == [8, 30]
    assert not np.array_equal(moved, local)
    np.testing.assert_allclose(new, covariance(np.asarray(moved)), atol=1e-9)


@pytest.mark.parametrize(
    ("shape", "upper"), [(2.0, 50.0), (2.0, 0.5), (25.0, 24.0), (25.0, 20.0), (500.0, 1e-3)]
)
def test_bounded_gamma_trials_are_exact_and_often_succeed(shape, upper):
    rng = np.random.default_rng(0)
    values, success = try_bounded_gamma(shape, 1.0, upper, rng.normal(size=20_000), rng.random((2, 20_000)))
    grid = np.linspace(0, upper, 400_001)[1:]
    log_density = stats.gamma(shape).logpdf(grid)
    mass = np.cumsum(np.exp(log_density - log_density.max()))
    assert success.mean() > 0.3
    assert stats.kstest(values[success], lambda x: np.interp(x, grid, mass / mass[-1])).pvalue > KS_LEVEL


@pytest.mark.parametrize("mean", [3.0, -1.0, -12.0, -200.0])
def test_signed_normals_are_exact_far_into_the_tail(mean):
    draws = -signed_normal(np.random.default_rng(0).random(5000), -mean, 2.0, -1.0)
    assert stats.kstest(draws, stats.truncnorm(-mean / 2, np.inf, mean, 2.0).cdf).pvalue > KS_LEVEL


def test_a_stream_hands_out_each_number_once():
    def take(stream):
        return jnp.concatenate([stream.normal(2), stream.normal(1, 3)[0]]), jnp.stack(
            [stream.uniform(), stream.uniform()]
        )

    normals, uniforms = many(take, 20_000)
    assert stats.kstest(normals.ravel(), "norm").pvalue > KS_LEVEL
    assert stats.kstest(uniforms.ravel(), "uniform").pvalue > KS_LEVEL
    for power in (1, 2):
        correlation = np.corrcoef(np.column_stack([normals, uniforms]).T ** power)
        assert np.abs(correlation - np.eye(7)).max() < 4 / np.sqrt(20_000)
