"""Every factored operation against the same operation on dense matrices."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from pfr_numpyro import combine_shards, split_shards
from pfr_numpyro.core.factor_model import FactorModel
from pfr_numpyro.covariance import posterior as covariance
from pfr_numpyro.covariance.combiner import posterior_tree
from pfr_numpyro.run import memory
from pfr_numpyro.spectral.alignment import align_loadings
from tests.covariance_support import made_up_posterior, made_up_shards

quick = settings(max_examples=15, deadline=None, derandomize=True)
problems = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 10**6),
        "p": st.integers(3, 9),
        "k": st.integers(0, 4),
        "n_shards": st.integers(1, 3),
        "rho": st.sampled_from([None, 0.0, 1.0]),
    }
)


@quick
@given(problems)
def test_entries_and_blocks(problem):
    posterior, dense, _ = made_up_posterior(**problem)
    rows, cols = [0, 1, 2, -1], [2, 1, 0, 0]
    scales = np.sqrt(np.diagonal(dense, axis1=2, axis2=3))
    correlations = dense / scales[..., None] / scales[..., None, :]
    assert_allclose(posterior.entry_draws(rows, cols), dense[..., rows, cols])
    assert_allclose(posterior.correlation_draws(rows, cols), correlations[..., rows, cols])
    assert_allclose(posterior.variances(), np.diag(dense.mean((0, 1))))
    for correlation, matrices in ((False, dense), (True, correlations)):
        part = matrices[..., rows, :][..., [2, 0]]
        wanted = [part.mean((0, 1)), *np.quantile(part, [0.1, 0.9], axis=(0, 1))]
        assert_allclose(posterior.block(rows, [2, 0], 0.8, correlation=correlation), wanted)


@quick
@given(problems)
def test_products_and_solves(problem):
    posterior, dense, _ = made_up_posterior(**problem)
    mean, vectors = dense.mean((0, 1)), np.random.default_rng(0).standard_normal((2, problem["p"]))
    assert_allclose(posterior.dense, mean)
    assert_allclose(posterior.dense_precision @ mean, np.eye(len(mean)), atol=1e-7)
    assert_allclose(posterior.multiply(vectors), vectors @ mean)
    assert_allclose(posterior.multiply_draws(vectors[0]), dense @ vectors[0])
    assert_allclose(posterior.solve(vectors), np.linalg.solve(mean, vectors.T).T, rtol=1e-6)
    assert_allclose(posterior.solve_draws(vectors), np.linalg.solve(dense, vectors.T).mT, rtol=1e-6)
    assert_allclose(posterior.portfolio_variance_draws(vectors[0]), dense @ vectors[0] @ vectors[0])


@quick
@given(problems)
def test_regression_is_the_conditional_normal(problem):
    posterior, dense, means = made_up_posterior(**problem)
    x = np.arange(problem["p"]) != 1
    beta = np.linalg.solve(dense[..., x, :][..., x], dense[..., x, 1:2])[..., 0]
    found = posterior.regression_draws(1)
    assert_allclose(found.coef, beta, rtol=1e-6, atol=1e-10)
    assert_allclose(found.intercept, means[..., 1] - np.vecdot(beta, means[..., x]), rtol=1e-6)
    assert_allclose(found.residual_variance, dense[..., 1, 1] - np.vecdot(beta, dense[..., x, 1]), rtol=1e-6)


@quick
@given(problems)
def test_log_density_passes_over_gaps_and_constant_columns(problem):
    posterior, dense, means = made_up_posterior(**problem, constant=1)
    mean, location, rng = dense.mean((0, 1)), means.mean((0, 1)), np.random.default_rng(1)
    scale = np.sqrt(np.diag(mean))
    X = location + (scale + 1) * rng.standard_normal((8, len(mean)))
    X[rng.random(X.shape) < np.linspace(0, 1, 8)[:, None]] = np.nan

    def oracle(row):
        kept = ~np.isnan(row) & (scale > 0)
        if not kept.any():
            return 0.0
        correlation = mean[kept][:, kept] / scale[kept] / scale[kept, None]
        unit = stats.multivariate_normal(cov=correlation).logpdf((row - location)[kept] / scale[kept])
        return unit - np.log(scale[kept]).sum()

    assert_allclose(posterior.log_density(X), [oracle(row) for row in X], atol=1e-7)
    assert not posterior.dense_precision[scale == 0].any()
    assert not posterior.solve(np.ones(len(mean)))[scale == 0].any()


def test_scores_and_distances_with_few_and_many_gaps():
    rng = np.random.default_rng(0)
    model = FactorModel(rng.standard_normal((3, 12)), rng.uniform(0.5, 1, 12))
    dense = model.loadings.T @ model.loadings + np.diag(model.noise_variance)
    rows = np.where(np.tri(12, k=-1, dtype=bool), np.nan, rng.standard_normal((12, 12)))
    assert_allclose(model.condition_by_pattern(rows)[0], model.fill(rows))
    for row, scores, squares, log_size in zip(
        rows, model.scores(rows), *model.mahalanobis(rows), strict=True
    ):
        seen = ~np.isnan(row)
        solved = np.linalg.solve(dense[seen][:, seen], row[seen])
        assert_allclose(scores, model.loadings[:, seen] @ solved)
        assert_allclose(
            [squares, log_size], [row[seen] @ solved, np.linalg.slogdet(2 * np.pi * dense[seen][:, seen])[1]]
        )


def rotated_draws(rng, truth, count, spare, noise):
    k = len(truth) + spare
    draws = np.pad(truth, ((0, spare), (0, 0))) + noise * rng.standard_normal((count, k, truth.shape[1]))
    return stats.ortho_group.rvs(k, count, random_state=rng) @ draws


def test_the_compressed_mean_of_a_large_matrix_is_within_monte_carlo_error(monkeypatch):
    rng, p, count = np.random.default_rng(0), 300, 100
    loadings = rotated_draws(rng, rng.standard_normal((4, p)), count, 1, 0.1)[None]
    columns = dict.fromkeys(["position", "feature"], np.arange(p)) | {"shard": np.zeros(p, int)}
    columns |= {"center": np.zeros(p), "scale": np.ones(p), "complete": np.ones(p, bool)}
    trees = [
        posterior_tree(
            loadings, np.zeros((1, count, p)), np.ones((1, count, p)), np.ones((1, count)), columns
        )
    ]
    exact = combine_shards(trees).dense
    monkeypatch.setattr(covariance, "EXACT_MEAN_LIMIT", 10)
    compressed = np.linalg.inv(combine_shards(trees).solve(np.eye(p)))
    standard_error = (loadings.mT @ loadings).std(axis=1) / np.sqrt(count)
    assert_allclose(np.diag(compressed), np.diag(exact))
    assert np.linalg.norm(compressed - exact) < np.linalg.norm(standard_error)


def test_alignment_recovers_sparse_loadings_from_rotated_draws():
    rng = np.random.default_rng(0)
    truth = np.kron(np.diag([3.0, 2.0, 1.0]), np.ones(10))
    draws = rotated_draws(rng, truth, 100, 2, 0.1)
    mean, rotations = align_loadings(draws, 3)
    assert_allclose(mean, truth, atol=5 * 0.1 / np.sqrt(100))
    assert_allclose((rotations @ draws).std(axis=0).mean(), 0.1, rtol=0.15)


def test_splitting_and_combining_round_trips():
    posterior = made_up_posterior(0, constant=2)[0]
    shards = split_shards(posterior.tree)
    assert len(shards) == 4
    assert combine_shards(shards[::-1]).tree.identical(posterior.tree)


def test_shards_that_do_not_belong_together_are_refused():
    trees, others = made_up_shards(0)[0], made_up_shards(1)[0]
    with pytest.raises(ValueError, match="missing or repeated"):
        combine_shards([*trees, trees[0]])
    with pytest.raises(ValueError, match="not from one run"):
        combine_shards([trees[0], *others[1:]])
    with pytest.raises(ValueError, match="no shards"):
        combine_shards([])


def test_labelled_weights_are_matched_by_name():
    posterior = made_up_posterior(0)[0]
    weights = pd.Series(np.arange(7.0), [f"v{j}" for j in range(7)])
    assert_allclose(posterior.multiply(weights[::-1]), posterior.multiply(weights.to_numpy()))
    with pytest.raises(ValueError, match="labels differ"):
        posterior.multiply(weights.rename({"v0": "other"}))
    with pytest.raises(ValueError, match="labels differ"):
        posterior.multiply(weights.add_prefix("other"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda posterior: posterior.entry_draws([0, 1], [0]), "lengths are 2 and 1"),
        (lambda posterior: posterior.entry_draws([7], [0]), "position 7"),
        (lambda posterior: posterior.entry_draws([0.5], [0]), "integer positions"),
        (lambda posterior: posterior.solve(np.ones(3)), "Expected shape"),
        (lambda posterior: posterior.multiply(np.full(7, np.nan)), "finite"),
        (lambda posterior: posterior.entries([0], [0], prob=1), "strictly between"),
    ],
)
def test_bad_requests_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(made_up_posterior(0)[0])


def test_a_dense_matrix_that_cannot_fit_is_refused(monkeypatch):
    posterior = made_up_posterior(0)[0]
    monkeypatch.setattr(memory, "available_memory", lambda: 100)
    with pytest.raises(MemoryError, match=r"dense 7 x 7 .* never form it"):
        _ = posterior.dense
