"""The covariance sweep's parts against slow, obvious versions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density
from scipy import integrate, stats

from pfr_numpyro import CovariancePrior, datasets, models
from pfr_numpyro.core import group_moves
from pfr_numpyro.core.loadings import draw_normal, scan_factors
from pfr_numpyro.core.stream import Stream, with_stream
from pfr_numpyro.covariance import map as mode
from pfr_numpyro.covariance import shrinkage
from pfr_numpyro.covariance.fit_check import remaining_correlation
from pfr_numpyro.covariance.links import LINK_SCALE, Links
from pfr_numpyro.covariance.prior import CAUCHY_SCALE2, NORMAL_SCALE2
from pfr_numpyro.covariance.scores import conditional
from pfr_numpyro.covariance.shards import Partition, Shard, over_shards, random_shards
from pfr_numpyro.covariance.state import gap_capacity, split_data
from pfr_numpyro.covariance.tails import RowEvidence
from pfr_numpyro.covariance.weights import MOST_EXCESS, thin_rows
from pfr_numpyro.run.runner import numerics
from pfr_numpyro.spectral.factor_analysis import spectral_fit

quick = settings(max_examples=25, deadline=None, derandomize=True)


@pytest.fixture(autouse=True)
def double_precision():
    with numerics("float64"):
        yield


@pytest.mark.parametrize(("k", "count"), [(5, None), (37, None), (37, 20), (48, 35)])
def test_the_scan_in_blocks_is_the_plain_scan(k, count):
    rng = np.random.default_rng(0)
    scores, X = rng.standard_normal((k, 60)), rng.standard_normal((60, 7))
    start, noise, weights = rng.standard_normal((k, 7)), rng.standard_normal((k, 7)), rng.uniform(1, 2, 7)

    def redraw(factor, current, precision, linear, visits):
        return draw_normal(precision + 1, linear, jnp.asarray(noise)[factor]), visits + 1

    arrays = map(jnp.asarray, (start, scores @ scores.T, scores @ X, weights))
    found, visits = scan_factors(redraw, *arrays, 0, count)
    wanted = start.copy()
    for h in range(count or k):
        wanted[h] = 0
        precision = scores[h] @ scores[h] * weights + 1
        wanted[h] = scores[h] @ (X - scores.T @ wanted) * weights / precision + noise[h] / np.sqrt(precision)
    assert visits == (count or k)
    assert_allclose(found, wanted, atol=1e-10)


def test_shards_share_one_stream_and_have_independent_ones_of_their_own():
    size = 20_001

    def program(shard, shared, local):
        streams = (shard.shared_stream, shard.local_stream)
        return None, [(stream.normal(size), stream.uniform(size)) for stream in streams]

    shared, own = jax.jit(lambda key: over_shards(program, key, None, np.zeros(2), None)[1])(
        jax.random.key(0)
    )
    assert all((first == second).all() for first, second in shared)
    columns = np.array([shared[0][0], stats.norm.ppf(shared[1][0]), *own[0], *stats.norm.ppf(own[1])])
    assert min(stats.kstest(column, "norm").pvalue for column in columns) > 1e-3
    for values in (columns, columns**2):
        assert np.abs(np.corrcoef(values) - np.eye(6)).max() < 4 / np.sqrt(size)


def test_components_are_weighed_by_their_densities():
    values = np.random.default_rng(0).standard_t(2, (2, 6))
    components = (stats.cauchy(0, CAUCHY_SCALE2**0.5), stats.t(3), stats.norm(0, NORMAL_SCALE2**0.5))
    found = shrinkage.component_log_likelihoods(
        np.pad(values, ((0, 0), (0, 1))) ** 2, np.append(np.ones(6), 0)
    )
    assert_allclose(found, [component.logpdf(values).sum(1) for component in components])


@jax.jit
def noise_rates(floor):
    def draw(key):
        return with_stream(shrinkage.draw_noise_rate, key, np.nan, floor, 8.0, 3.0)

    return jax.vmap(draw)(jax.random.split(jax.random.key(0), 20_000))


@pytest.mark.parametrize("floor", [0.1, 2.0, 9.0])
def test_the_noise_rate_is_a_truncated_gamma(floor):
    draws, gamma = noise_rates(floor), stats.gamma(9, scale=1 / 4)
    drawn = np.asarray(draws)[~np.isnan(draws)]
    assert len(drawn) > 0.3 * len(draws)
    assert stats.kstest(gamma.sf(drawn) / gamma.sf(floor), "uniform").pvalue > 1e-3


def test_the_likelihood_of_rho_is_the_dense_one():
    rng = np.random.default_rng(0)
    loadings, X = rng.standard_normal((3, 2, 4)), rng.standard_normal((3, 5, 4))

    @jax.jit
    def factored(rho):
        def one(information, linear):
            given = conditional(Shard(("shard",), Stream(), Stream()), rho, information, linear)
            return given.log_likelihood(jnp.ones(5))

        return jax.vmap(one, axis_name="shard")(loadings @ loadings.mT, loadings @ X.mT)[0]

    def dense(rho):
        stacked, link = np.hstack(loadings), np.kron(rho + (1 - rho) * np.eye(3), np.ones((4, 4)))
        return (
            stats.multivariate_normal(cov=link * (stacked.T @ stacked) + np.eye(12))
            .logpdf(np.hstack(X))
            .sum()
        )

    assert_allclose(factored(0.8) - factored(0.1), dense(0.8) - dense(0.1))


def test_group_moves_keep_the_product_and_leave_other_factors_alone():
    rng = np.random.default_rng(0)
    loadings, scores = jnp.asarray(rng.standard_normal((5, 9))), jnp.asarray(rng.standard_normal((5, 7)))
    gram, precision = scores @ scores.T, jnp.asarray(rng.uniform(1, 2, (5, 9)))
    sheared, score_map = group_moves.shear_factors(
        loadings, precision, gram, jnp.array([0, 2]), jnp.asarray(rng.standard_normal((2, 5))), count=4
    )
    partners = group_moves.round_robin(1, 4, 4, 5)
    loading_map, rotated = group_moves.rotate_factors(
        jnp.asarray(rng.standard_normal(5)), gram, jnp.arange(5) != 1, partners, rng.random((4, 2, 5))
    )
    for moved, moved_scores, still in (
        (sheared, score_map @ scores, [4]),
        (loading_map @ loadings, rotated @ scores, [1, 4]),
    ):
        assert_allclose(moved_scores.T @ moved, scores.T @ loadings, atol=1e-12)
        assert np.flatnonzero(np.isclose(moved, loadings).all(axis=1)).tolist() == still


@quick
@given(st.integers(1, 30), st.integers(1, 8), st.integers(1, 4))
def test_partitions_hold_every_column_once(p, n_shards, multiple):
    rng = np.random.default_rng(p)
    partition = Partition.from_labels(random_shards(p, n_shards, rng), multiple)
    X = np.where(rng.random((3, p)) < 0.3, np.nan, rng.standard_normal((3, p)))
    columns = split_data(X, partition, has_gaps=True)
    assert len(partition.columns) % multiple == 0
    assert_allclose(partition.merge(np.where(columns.gap < 0, columns.values, np.nan)), X)
    assert columns.gap.max() < gap_capacity(np.isnan(X), partition) or not np.isnan(X).any()


def test_the_optimised_likelihood_is_the_dense_one_with_gaps_links_and_weights():
    rng = np.random.default_rng(0)
    (*loadings, mean, log_precision), X = rng.standard_normal((4, 5)), rng.standard_normal((4, 5))
    slopes = np.array([[0, 0.5], [0, 0]])
    point = mode.Point(np.array(loadings), mean, log_precision, np.zeros(2), slopes, np.zeros(()))
    between = np.array([[1, 0.5], [0.5, 1.25]])
    dense = point.loadings.T @ between @ point.loadings + np.diag(np.exp(-log_precision))
    weights, precision = rng.uniform(0.5, 2, (2, 4))
    for observed in (np.ones((1, 5), bool), ~np.eye(4, 5, dtype=bool)):
        densities = [
            stats.multivariate_normal(mean[seen], dense[seen][:, seen] / size).logpdf(row[seen])
            + seen.sum() * np.log(2 * np.pi / size) / 2
            for row, seen, size in zip(X, np.broadcast_to(observed, X.shape), precision, strict=True)
        ]
        rows = mode.Rows(X, observed.astype(float), weights, precision)
        assert_allclose(mode.log_likelihood(point, rows), weights @ densities)


def test_stretching_one_factor_changes_the_links_prior_by_its_density_and_jacobian():
    links = Links(jnp.array([[0, 0.5, 0], [0, 0, -1.2], [0, 0, 0]]), jnp.array(0.3))
    slab = stats.norm(0, LINK_SCALE)
    log_ratios, before = jnp.array([0.4, -0.9, 0.2]), links.slopes[links.slopes != 0]
    for alone, found in zip(jnp.diag(log_ratios), links.stretch_log_odds(log_ratios), strict=True):
        after = links.stretched(alone).slopes[links.slopes != 0]
        change = slab.logpdf(after) - slab.logpdf(before) + np.log(after / before)
        assert_allclose(found, change.sum())


def test_the_likelihood_of_the_tails_is_the_multivariate_t():
    X = np.random.default_rng(0).standard_t(3, (6, 4))
    rows = RowEvidence(jnp.asarray((X**2).sum(1)), jnp.full(6, 4.0), jnp.ones(6))
    points = [(3.0, 0.0), (40.0, 0.5)]
    found = [rows.log_likelihood(*jnp.array(point)) for point in points]
    wanted = [stats.multivariate_t(np.zeros(4), np.exp(size), dof).logpdf(X).sum() for dof, size in points]
    assert_allclose(np.diff(found), np.diff(wanted))


def test_the_models_weights_are_powers_of_the_rows_likelihoods():
    """Two rows of one column without factors: each row's precision is integrated out on a grid."""
    X, weights, grid = np.array([[0.3], [2.0]]), np.array([1.4, 0.6]), jnp.linspace(-25, 5, 600)

    def density(log_precisions, dof, noise):
        sites = {"noise_rate": 1.0, "noise_precision": jnp.array([noise]), "mean": jnp.zeros(1)}
        sites |= {"tail_dof": dof, "row_precision": jnp.exp(log_precisions)}
        joint = log_density(models.mgps, (X, 0), {"robust": True, "weights": weights}, sites)[0]
        return jnp.exp(joint + log_precisions.sum() + noise) * dof

    pairs, ratios = jnp.stack(jnp.meshgrid(grid, grid), -1).reshape(-1, 2), []
    for dof, noise in [(5.0, 0.5), (5.0, 3.0)]:
        total = integrate.trapezoid(jax.jit(jax.vmap(density, (0, None, None)))(pairs, dof, noise))
        ratios.append(np.log(total) - weights @ stats.t(dof, scale=noise**-0.5).logpdf(X[:, 0]))
    assert_allclose(*ratios)


@quick
@given(st.integers(20, 400), st.floats(5, 500), st.integers(2, 2000))
def test_thinned_rows_stand_for_all_and_number_about_the_effective_rows(n, half_life, p):
    weights = 0.5 ** (np.arange(n)[::-1] / half_life)
    powers = thin_rows(weights, p)
    assert powers.sum() == pytest.approx(count := np.count_nonzero(powers))
    assert count <= MOST_EXCESS * weights.sum() ** 2 / (weights @ weights) + 1
    # No stretch of time gains or loses more than about one row's share.
    assert np.abs(np.cumsum(powers / count - weights / weights.sum())).max() < 1.5 / count
    assert (thin_rows(np.full(n, half_life), p) == 1).all()


@pytest.mark.parametrize("shape", [(4, 6), (6, 4)])
def test_the_remaining_correlation_is_the_sum_over_distinct_rows_and_columns(shape):
    residuals, (n, p) = np.random.default_rng(0).standard_normal(shape), shape
    residuals[0, 0] = 0
    terms = np.einsum("ij,il,kj,kl,ik,jl->ikjl", *[residuals] * 4, 1 - np.eye(n), 1 - np.eye(p))
    wanted = (p - 1) * terms[terms != 0].mean() / np.mean(residuals[residuals != 0] ** 2) ** 2
    assert remaining_correlation(residuals).remaining == pytest.approx(wanted)


@pytest.mark.parametrize("k", [0, 1, 6])
def test_the_spectral_rank_is_not_fooled_by_noisy_rows(k):
    rng = np.random.default_rng(k)
    X = datasets.make_dense_covariance(n_samples=80, n_features=300, n_factors=k, random_state=k).X
    X *= np.sqrt(5 / rng.chisquare(5, (80, 1)))
    assert spectral_fit((X - X.mean(0)) / X.std(0), 39).rank == k


@pytest.mark.parametrize(
    "bad", [{"first_shape": 0.5}, {"delta_rate": 0}, {"mean_scale": np.inf}, {"normal_probability": 0.9}]
)
def test_bad_priors_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        CovariancePrior(**bad)


@pytest.mark.parametrize("make", [datasets.make_sparse_covariance, datasets.make_dense_covariance])
def test_simulated_rows_have_the_stated_covariance(make):
    simulation = make(n_samples=20_000, n_features=8, n_factors=2, random_state=0)
    scale = np.sqrt(np.diag(simulation.covariance))
    error = (np.cov(simulation.X.T) - simulation.covariance) / scale / scale[:, None]
    assert np.abs(error).max() < 4 * np.sqrt(2 / 20_000)


def test_returns_have_the_stated_variance_and_fat_tails():
    simulation = datasets.make_returns(
        n_samples=50_000, n_features=4, n_sectors=2, tail_dof=8, random_state=0
    )
    squares = simulation.X**2 / np.diag(simulation.covariance)
    assert (np.abs(squares.mean(0) - 1) < 4 * squares.std(0) / np.sqrt(50_000)).all()
    assert (stats.kurtosis(simulation.X) > 0.75).all()
