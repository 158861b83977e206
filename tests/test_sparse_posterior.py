"""The sparse posterior against independent calculations, and the paper's two examples."""

import numpy as np
import pytest

from tests.regression_support import short_fit
from tests.sparse_support import against_enumeration, against_importance_sampling, nonzero_beta


@pytest.mark.parametrize("compare", [against_enumeration, against_importance_sampling])
@pytest.mark.slow
def test_inclusion_probabilities_match_an_independent_calculation(compare):
    ours, theirs, errors = compare()
    gaps = abs(ours - theirs)
    print(f"greatest difference {gaps.max():.3f}, largest |z| {(gaps / errors).max():.1f}")
    assert errors.max() < 0.025 < 0.2 < np.ptp(theirs)
    assert np.all(np.abs(ours - theirs) < 4 * errors)


@pytest.mark.slow
def test_example_1_a_missing_factor_is_made_up_by_direct_effects():
    loadings = np.array([[0, -4, 0, -8, -4, -6, 1, -1, 4, 0], [1, 0, 0, -1, 0, 1, 0, 1, 0, 1]])
    covariance = loadings.T @ loadings + 0.2 * np.eye(10)
    table = np.random.default_rng(0).multivariate_normal(np.zeros(10), covariance, 300)
    model = short_fit(
        table[:, :9], table[:, 9], n_factors=1, prior="paper", sparse=True, num_warmup=300, num_samples=300
    )
    residual = np.append(-model.coef_, 1)
    least = 1 / np.linalg.inv(covariance)[9, 9]
    # The closest one-factor model predicts no better than the mean, whose error is 1.2.
    assert least < 0.3
    assert residual @ covariance @ residual < 1.1 * least


def example_2(c, last_direct):
    loadings = np.array([[-0.25, 0.1, 0.1, c, 0, 0], [0, 0, 0, -0.8, 0.2, -0.2]])
    return loadings, np.array([-0.5, 0]), np.array([0, 0.1, 0, 0, 0, last_direct])


EXAMPLE_2 = [(0, 0, False), (0.8, 0, True), (0, 0.25, True)]


@pytest.mark.parametrize(("c", "last_direct", "connected"), EXAMPLE_2)
def test_example_2_the_graph_gives_the_zeros_of_beta(c, last_direct, connected):
    loadings, theta, direct = example_2(c, last_direct)
    gamma = direct / np.sqrt(0.5)
    beta = gamma + np.linalg.solve(
        loadings.T @ loadings + 0.5 * np.eye(6), (theta - loadings @ gamma) @ loadings
    )
    found = nonzero_beta("paper", loadings, theta, direct)
    assert found.tolist() == (beta != 0).tolist() == [True] * 3 + [connected] * 3


@pytest.mark.parametrize(("c", "last_direct", "connected"), EXAMPLE_2)
@pytest.mark.slow
def test_example_2_a_fit_finds_whether_the_second_block_matters(c, last_direct, connected):
    loadings, theta, direct = example_2(c, last_direct)
    scores, residuals, noise = np.split(np.random.default_rng(0).normal(size=(4000, 9)), [2, 8], axis=1)
    X, y = (
        scores @ loadings + np.sqrt(0.5) * residuals,
        scores @ theta + residuals @ direct + 0.2 * noise[:, 0],
    )
    model = short_fit(X, y, n_factors=2, sparse=True, num_warmup=300, num_samples=300)
    assert (model.inclusion_probability_ > 0.5).tolist() == [True] * 3 + [connected] * 3
