import jax.numpy as jnp
import pytest

from pfr_numpyro.regression.sparse import clusters
from pfr_numpyro.regression.sparse import coefficients as sparse_coefficients
from pfr_numpyro.regression.sparse import loadings as sparse_loadings
from tests.sparse_problems import SPARSE_PROBLEMS


@pytest.mark.parametrize("kind", SPARSE_PROBLEMS)
def test_sweep_leaves_the_joint_distribution_unchanged(kind):
    SPARSE_PROBLEMS[kind].drift().assert_exact(min_moved=0.1)


def test_moves_that_ignore_how_many_are_included_are_caught(monkeypatch):
    odds = sparse_coefficients.inclusion_log_odds
    monkeypatch.setattr(sparse_coefficients, "inclusion_log_odds", lambda rate, _, size: odds(rate, 0, size))
    assert "direct_included" in SPARSE_PROBLEMS["default"].drift(problems=20_000).drifting


def test_loadings_that_ignore_the_prior_of_theta_are_caught(monkeypatch):
    monkeypatch.setattr(sparse_loadings, "effect_set_log_prior", lambda *_, **__: jnp.zeros(()))
    assert SPARSE_PROBLEMS["default"].drift(problems=20_000).drifting


def test_clusters_that_ignore_the_loadings_they_gain_and_lose_are_caught(monkeypatch):
    monkeypatch.setattr(clusters, "two_sided_evidence", lambda *_: -jnp.inf)
    assert "together" in SPARSE_PROBLEMS["default"].drift(problems=20_000).drifting
