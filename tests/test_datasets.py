from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

from pfr_numpyro import datasets

SIMULATORS = [
    partial(datasets.make_factor_regression, 1, n_features=12, n_factors=3),
    partial(datasets.make_factor_regression, 2, n_features=12, n_factors=3),
    partial(datasets.make_sensitivity_study, n_features=12),
    partial(datasets.make_selection_study, n_factors=3),
    partial(datasets.make_selection_study, n_factors=0),
    partial(datasets.make_sparse_regression, n_features=12),
    partial(datasets.make_grouped_regression, n_groups=3, group_size=4),
]


def test_pectin_is_labelled_and_keeps_the_yield_out_of_the_spectra():
    X, y, groups = datasets.load_pectin()
    assert X.shape == (37, 148)
    assert (X.columns[0], X.columns[-1]) == (991, 1557)
    assert (X.iloc[0, 0], y.iloc[0], y.iloc[-1]) == (-0.027642, 0.0922, 0.3264)
    assert groups.value_counts().to_dict() == {1: 23, 2: 7, 3: 7}
    np.testing.assert_allclose(X.mean(axis=1), 0, atol=1e-6)


@pytest.mark.parametrize("simulate", SIMULATORS)
def test_stated_truth_matches_a_large_sample(simulate):
    n = 40_000
    truth = simulate(n_samples=n, random_state=0)
    residuals = truth.y - truth.X @ truth.beta
    covariance = truth.loadings @ truth.loadings.T + np.diag(truth.noise_variance)
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), truth.X.T)
    joint = np.vstack([whitened, residuals / np.sqrt(truth.residual_variance)])
    np.testing.assert_allclose(joint @ joint.T / n, np.eye(len(joint)), atol=4.5 * np.sqrt(2 / n))

    coef = 0.5 * truth.beta + 0.01
    errors = (truth.y - 0.3 - truth.X @ coef) ** 2 / truth.residual_variance
    assert truth.relative_mspe(coef, 0.3) == pytest.approx(errors.mean(), abs=4 * errors.std() / np.sqrt(n))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(seed=st.integers(0, 10_000), p=st.integers(1, 8))
def test_relevant_predictors_are_those_connected_to_y(seed, p):
    truth = datasets.make_selection_study(n_features=p, random_state=seed)
    edges = np.zeros((1 + p + len(truth.factor_effects),) * 2)
    edges[0, 1:] = np.concatenate([truth.direct_effects, truth.factor_effects])
    edges[1 : p + 1, p + 1 :] = truth.loadings
    _, component = connected_components(edges != 0, directed=False)
    np.testing.assert_array_equal(truth.relevant, component[1 : p + 1] == component[0])


def test_sparse_and_grouped_designs_have_exact_zeros():
    assert datasets.make_sparse_regression(random_state=0).relevant.sum() == 5
    assert datasets.make_grouped_regression(random_state=0).relevant.sum() == 20
    assert not datasets.make_grouped_regression(n_informative=0, random_state=0).relevant.any()


@pytest.mark.parametrize("noise_variance", [0.5, (1, 5)])
def test_grouped_covariance_has_its_stated_design(noise_variance):
    n, (low, high) = 40_000, np.broadcast_to(noise_variance, 2)
    truth = datasets.make_grouped_covariance(
        n_samples=n, n_features=25, n_factors=4, noise_variance=noise_variance, random_state=0
    )
    assert np.count_nonzero(truth.loadings, axis=0).tolist() == [3] * 4
    assert 0.1 <= truth.loadings[truth.loadings != 0].min() < truth.loadings.max() <= 3
    assert low <= truth.noise_variance.min() <= truth.noise_variance.max() <= high
    whitened = np.linalg.solve(np.linalg.cholesky(truth.covariance), truth.X.T)
    np.testing.assert_allclose(whitened @ whitened.T / n, np.eye(25), atol=4.5 * np.sqrt(2 / n))
