import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from pfr_numpyro import FactorCovariance, datasets
from pfr_numpyro.spectral import screening
from pfr_numpyro.spectral.factor_analysis import spectral_fit

SHORT = {"num_warmup": 100, "num_samples": 100, "num_chains": 1, "thinning": 1, "random_state": 0}


def start(X):
    return spectral_fit((X - np.nanmean(X, axis=0)) / np.nanstd(X, axis=0), (len(X) - 1) // 2)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(p=st.integers(2, 30), block=st.integers(1, 12))
def test_the_blocked_search_finds_each_columns_best_partner(p, block):
    columns = np.random.default_rng(p).standard_normal((6, p))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(screening, "BLOCK", block)
        strength, partner = screening.best_earlier_partners(columns)
    squares = np.tril((columns.T @ columns) ** 2, -1)
    assert_allclose(strength, squares.max(axis=1))
    assert partner.tolist() == squares.argmax(axis=1).tolist()


@pytest.mark.parametrize("columns", ["normal", "fat tails", "rare ones", "shared gaps"])
def test_independent_columns_make_no_group(columns):
    rng, shape = np.random.default_rng(0), (100, 1000)
    X = {"fat tails": rng.standard_t(3, shape), "rare ones": 1.0 * (rng.random(shape) < 0.15)}.get(
        columns, rng.standard_normal(shape)
    )
    if columns == "shared gaps":
        X[12:, :300] = np.nan
    residuals = np.nan_to_num(X - np.nanmean(X, axis=0))
    assert not screening.find_groups(X, residuals, X[:, :0], np.zeros(shape[1]), 20)[0].size


@pytest.mark.slow
def test_the_columns_that_dominate_a_known_factor_make_no_group():
    sizes = {"n_features": 500, "n_factors": 10}
    tables = (datasets.make_sparse_covariance(**sizes, random_state=seed).X for seed in range(40))
    # Chance gives one table in fifty a false pair.
    assert sum(start(X).rank != 10 for X in tables) <= 3


@pytest.mark.parametrize(("broad", "gaps"), [(0, 0), (3, 0), (3, 0.1)])
def test_the_start_has_the_broad_factors_and_one_for_each_group(broad, gaps):
    rng = np.random.default_rng(0)
    X = datasets.make_dense_covariance(n_samples=100, n_factors=broad, random_state=0).X
    X[:, :60] += 1.5 * np.repeat(rng.standard_normal((100, 20)), 3, axis=1)
    X[rng.random(X.shape) < gaps] = np.nan
    found = start(X)
    assert (found.rank, found.mostly_groups) == (broad + 20, not broad)


@pytest.mark.filterwarnings("ignore::pfr_numpyro.ConvergenceWarning")
@pytest.mark.parametrize("method", [pytest.param("gibbs", marks=pytest.mark.slow), "map"])
def test_strong_correlations_in_small_groups_are_recovered(method):
    truth = datasets.make_grouped_covariance(random_state=0)
    scale = np.sqrt(np.diag(truth.covariance))
    correlation = truth.covariance / scale / scale[:, None]
    rows, cols = np.nonzero(np.triu(correlation, 1) > 0.7)
    model = FactorCovariance(method=method, **SHORT).fit(truth.X)
    found = model.posterior_.entries(rows, cols, correlation=True).mean
    standard_error = (1 - correlation[rows, cols] ** 2) / np.sqrt(len(truth.X))
    assert np.mean(np.abs(found - correlation[rows, cols]) < 4 * standard_error) > 0.9


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pfr_numpyro.ConvergenceWarning")
def test_more_groups_than_rows_are_all_recovered():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((50, 800))
    X[:, :180] += 3 * np.repeat(rng.standard_normal((50, 60)), 3, axis=1)
    model = FactorCovariance(**SHORT).fit(X)
    found = model.posterior_.entries(np.arange(0, 180, 3), np.arange(1, 180, 3), correlation=True).mean
    assert np.mean(np.abs(found - 0.9) < 4 * (1 - 0.9**2) / np.sqrt(50)) > 0.9
