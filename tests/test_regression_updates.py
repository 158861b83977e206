"""Each fast path of the regression against a slow and obvious calculation."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pfr_numpyro import PartialFactorRegressor, RegressionPrior
from pfr_numpyro.core.random import try_bounded_gamma
from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.scales import ScalePrior
from pfr_numpyro.core.stream import Stream, with_stream
from pfr_numpyro.regression import coefficients, collapsed
from pfr_numpyro.regression.adapter import CollapsedResponse
from pfr_numpyro.regression.likelihoods.probit import signed_normal
from pfr_numpyro.regression.start import prepare_data
from pfr_numpyro.regression.state import Effects, integrate_scores
from pfr_numpyro.regression.sweep import RegressionSampler
from pfr_numpyro.regression.terms.horseshoe import relocate_scales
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

    marginal = integrate_scores(loadings.T, psi, mean, Effects(theta_star, gamma))
    np.testing.assert_allclose(marginal.beta, beta, atol=1e-9)
    np.testing.assert_allclose(marginal.factor_variance, y_variance - with_y @ beta, atol=1e-9)
    np.testing.assert_allclose(marginal.intercept_shift + beta @ mean, gamma @ mean, atol=1e-9)


def weighted_problem(n, seed):
    """A state with random scales, rows with random weights and one without a response, and dense oracles."""
    rng, sampler = np.random.default_rng(seed), RegressionSampler.build(RegressionPrior(), "continuous", 3, 1)
    X, y, offset = rng.normal(size=(n, 3)), rng.normal(size=n), rng.normal(size=n)
    X[:, 1], weights = X[:, 0], rng.lognormal(size=n) * (np.arange(n) != 1)
    data = prepare_data(X, y, rng.normal(size=(n, 1)), 1, 0.1)
    data = data._replace(response=data.response._replace(weights=weights, offset=offset))
    (factors, response), seen = (state := sampler.start(data, 1, rng)[0]), weights > 0
    data = coefficients.with_fixed_grams(sampler, data, [term.local_scale for term in response.terms])
    columns = np.hstack([data.response.covariates, X, factors.scores.T, X, X])[seen]

    def prior_sd(scales):
        direct, theta = response.direct.local_scale, response.theta.local_scale * factors.loading_scale
        ridges = np.full(3, scales[3]), scales[4] * response.terms[3].local_scale
        return np.concatenate([[100, 100], scales[1] * direct, scales[2] * theta, *ridges])

    def log_density(target, scales):
        covariance = np.diag(scales[0] ** 2 / weights[seen]) + columns * prior_sd(scales) ** 2 @ columns.T
        return stats.multivariate_normal(cov=covariance).logpdf(target[seen])

    scales = np.array(response.scales)
    scaled = columns * (weights[seen] / scales[0] ** 2)[:, None]
    precision = columns.T @ scaled + np.diag(prior_sd(scales) ** -2.0)
    posterior = np.linalg.solve(precision, (y - offset)[seen] @ scaled), precision
    state, data = jax.tree.map(jnp.asarray, (state, data))
    return SimpleNamespace(**locals())


WIDE_AND_TALL = pytest.mark.parametrize("n", [5, 20])


@quick
@seeds
@WIDE_AND_TALL
def test_the_scales_likelihood_is_the_dense_normal_density(n, seed):
    it = weighted_problem(n, seed)
    design = coefficients.weighted_design(it.sampler, it.state, it.data)
    assert design.tall == (n == 20) == (not it.data.response.grams)
    system = coefficients.build_system(
        it.sampler, it.state, it.data, design.compressed() if design.tall else design
    )
    first, second = (
        float(system.factorize(scales).log_likelihood) - it.log_density(it.y - it.offset, scales)
        for scales in (it.scales, it.rng.lognormal(size=5))
    )
    assert first == pytest.approx(second, abs=1e-5)


@quick
@seeds
@WIDE_AND_TALL
def test_the_collapsed_response_is_the_dense_normal_density(n, seed):
    it = weighted_problem(n, seed)
    y, response = it.rng.normal(size=n), CollapsedResponse(it.sampler, it.state, it.data)
    found = response.log_density(SimpleNamespace(values={"y": y}, inputs={"offset": 0.5}))
    assert found == pytest.approx(it.log_density(y - 0.5, it.scales) - it.log_density(0 * y, it.scales))


@WIDE_AND_TALL
def test_coefficients_follow_their_dense_posterior(n):
    it, count = weighted_problem(n, 0), 20_000
    response = CollapsedResponse(it.sampler, it.state, it.data)
    block = SimpleNamespace(values={"y": it.y}, inputs={"offset": it.offset})
    sites, (mean, precision) = (
        many(lambda stream: response.draw_coefficients(stream, block), count),
        it.posterior,
    )
    draws = np.hstack([sites[name] for name in ("alpha", "direct", "theta", "ridge", "noise_ridge")])
    white = (draws - mean) @ np.linalg.cholesky(precision)
    assert np.abs(white.mean(0)).max() < 4 / np.sqrt(count)
    assert np.abs(np.cov(white.T) - np.eye(12)).max() < 4 * np.sqrt(2 / count)


def test_a_row_of_weight_zero_changes_nothing_whatever_it_holds():
    it, kept = weighted_problem(5, 0), np.arange(5) != 1

    @jax.jit
    def sweep(junk):
        factors = it.data.factors._replace(X=it.data.factors.X.at[1].set(junk), weights=jnp.ones(5) * kept)
        response = it.data.response._replace(y=it.data.response.y.at[1].set(junk), grams={})
        moved = it.sampler.sweep(jax.random.key(0), it.state, it.data._make([factors, response]), Clock(0, 0))
        return moved._replace(factors=moved.factors._replace(scores=moved.factors.scores[:, kept]))

    assert (sweep(0.0).factors.loadings != it.state.factors.loadings).all()
    jax.tree.map(np.testing.assert_allclose, sweep(0.0), sweep(1e3))


def test_a_scale_on_its_bound_keeps_a_usable_factorization():
    design = collapsed.WeightedDesign(
        *jnp.zeros((2, 3, 0)), jnp.ones((3, 1)), jnp.zeros((3, 0)), jnp.arange(3.0), jnp.zeros(3), 3
    )
    arguments = (
        collapsed.System(design, [], 1.0),
        jnp.ones(1),
        [ScalePrior(1.0, low=1.0)],
        jnp.zeros((1, 2)),
        jnp.zeros((0, 1)),
    )
    _, _, factorization, _ = with_stream(collapsed.update_global_scales, jax.random.key(0), *arguments)
    np.testing.assert_allclose(factorization.root, np.eye(3))


def test_the_ridges_of_a_fill_need_only_the_columns_with_gaps():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 40)) * rng.lognormal(size=40)
    X[[1, 5, 5], [0, 0, 39]] = np.nan
    job = PartialFactorRegressor(2, robust=False, num_chains=1)._prepare(X, rng.normal(size=20)).job
    (data, _), state = job.data, job.states[0]
    filled = np.where(data.factors.gaps, rng.normal(size=data.factors.X.shape), data.factors.X)
    state = state._replace(factors=state.factors._replace(filled_X=filled))
    grams = coefficients.with_filled_grams(job.sampler.inner, state, data).response.grams
    assert set(data.response.complete_grams) == set(grams) == {2, 3}
    for index, gram in grams.items():
        scaled = filled * state.response.terms[index].local_scale
        np.testing.assert_allclose(gram, scaled @ scaled.T, atol=1e-10)


def test_relocation_returns_the_covariance_of_its_new_scales():
    rng = np.random.default_rng(1)
    design, y, local = rng.normal(size=(5, 9)), rng.normal(size=5), np.array([30, 8, *rng.uniform(0, 2, 7)])

    def covariance(scales):
        return np.eye(5) + 0.25 * design * scales**2 @ design.T

    given = collapsed.Residual(y, 1.0, covariance(local), np.linalg.cholesky(covariance(local)))
    arguments = jax.tree.map(jnp.asarray, (local, 0.5, design, given))
    moved, new = with_stream(relocate_scales, jax.random.key(0), *arguments, 3.0)
    assert sorted(moved[moved > 3]) == [8, 30]
    assert not np.array_equal(moved, local)
    np.testing.assert_allclose(new.root @ new.root.T, covariance(np.asarray(moved)), atol=1e-9)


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


@pytest.mark.parametrize(
    "repeat",
    [
        lambda take: jax.lax.fori_loop(0, 3, lambda _, total: total + take(), 0.0),
        lambda take: jax.lax.scan(lambda total, _: (total + take(), None), 0.0, length=3)[0],
        lambda take: jax.lax.while_loop(lambda total: total < 1, lambda total: total + 1 + take(), 0.0),
        lambda take: jax.vmap(lambda value: value + take())(jnp.zeros(3)),
    ],
    ids=["fori_loop", "scan", "while_loop", "vmap"],
)
@pytest.mark.parametrize("branch", [False, True])
def test_a_stream_refuses_to_repeat_its_numbers_in_a_loop(repeat, branch):
    def update(stream):
        return repeat((lambda: stream.cond(True, stream.uniform, 0.0)) if branch else stream.uniform)

    with pytest.raises(RuntimeError, match="same numbers"):
        with_stream(update, jax.random.key(0))


def test_a_branch_takes_numbers_of_its_own():
    stream = Stream({"uniform": jnp.arange(3.0)})
    taken = [stream.uniform(), stream.cond(jnp.array(True), stream.uniform, -1.0), stream.uniform()]
    assert taken == [0, 1, 2]


def test_a_start_ignores_rows_of_weight_zero():
    rng, sampler = np.random.default_rng(0), RegressionSampler.build(RegressionPrior(), "continuous", 4, 2)
    X, weights = rng.normal(size=(9, 4)), 1.0 * (np.arange(9) < 7)

    def start(padding):
        data = prepare_data(np.where(weights[:, None], X, padding), X[:, 0], np.zeros((9, 0)), 2, 0.1)
        data = data._replace(factors=data.factors._replace(weights=weights))
        return sampler.start(data, 1, np.random.default_rng(1))[0]

    jax.tree.map(np.testing.assert_array_equal, start(0.0), start(40.0))
    np.testing.assert_allclose(start(40.0).factors.x_mean, X[:7].mean(0))
