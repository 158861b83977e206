"""The sparse sweep's fast paths and the selection arithmetic, against slow and obvious versions."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from scipy.sparse.csgraph import connected_components

from pfr_numpyro.regression.collapsed import WeightedDesign
from pfr_numpyro.regression.sparse import inclusion, selection
from pfr_numpyro.regression.sparse.memberships import log_total_weight
from pfr_numpyro.regression.sparse.model import ActiveFactors, FactorClusters, Memberships
from pfr_numpyro.regression.sparse.point_masses import two_sided_evidence
from pfr_numpyro.run.runner import numerics
from tests.sparse_support import nonzero_beta

seeded = settings(derandomize=True, deadline=None, max_examples=25)
seeds = st.integers(0, 2**31)


@jax.jit
def weigh_then_swap(regression, included):
    weighed = inclusion.weigh_columns(regression, included)
    return weighed, inclusion.flip(regression, inclusion.flip(regression, weighed, 0, False), 1, True)


@seeded
@given(seeds, st.floats(0, 1))
def test_column_evidence_matches_a_dense_inverse(seed, rate):
    rng = np.random.default_rng(seed)
    design, target, variances = rng.normal(size=(20, 40)), rng.normal(size=20), rng.lognormal(size=40)
    included = np.append([True, False], rng.random(38) < rate)
    with numerics("float64"):
        regression = inclusion.Candidates((design[:, :3], design[:, 3:]), variances, target, 0.3)
        results = jax.device_get(weigh_then_swap(regression, included))
    for (_, evidence), chosen in zip(
        results, (included, np.append([False, True], included[2:])), strict=True
    ):
        inverse = np.linalg.inv(0.09 * np.eye(20) + design * variances * chosen @ design.T)
        np.testing.assert_allclose(evidence.precision, np.diag(design.T @ inverse @ design), rtol=1e-8)
        np.testing.assert_allclose(evidence.linear, target @ inverse @ design, atol=1e-8)


@pytest.mark.parametrize("chosen", [[], [6], [0, 3, 6]])
def test_compressed_rows_keep_the_inner_products_of_the_included_columns(chosen):
    rng, included = np.random.default_rng(0), np.isin(np.arange(7), chosen)
    blocks = [rng.normal(size=(30, *shape)) for shape in [(7,), (2,), (1,), (0,), (), ()]]
    with numerics("float64"):
        design = WeightedDesign(*map(jnp.asarray, blocks), jnp.asarray(30.0))
        short = np.column_stack(inclusion.compress_included(design, jnp.asarray(included), 3)[:6])
    full = np.column_stack([blocks[0] * included, *blocks[1:]])
    assert len(short) == 8
    np.testing.assert_allclose(short.T @ short, full.T @ full, atol=1e-10)


def test_taking_out_an_overwhelming_effect_keeps_its_digits():
    design = np.random.default_rng(0).normal(size=(20, 40))
    with numerics("float64"):
        regression = inclusion.Candidates((design,), np.ones(40), design[:, 0], 1e-4)
        swapped = jax.device_get(weigh_then_swap(regression, np.arange(40) == 0)[1][1])
    rest = design - np.outer(design[:, 1], design[:, 1] @ design) / (1e-8 + design[:, 1] @ design[:, 1])
    np.testing.assert_allclose(swapped.precision[2:], (design * rest).sum(0)[2:] / 1e-8, rtol=1e-4)


@seeded
@given(st.floats(0.1, 100), st.floats(-20, 20), st.floats(0.01, 4), st.floats(0, 3))
def test_two_sided_evidence_is_a_ratio_of_normal_densities(precision, linear, variance, location):
    slab = stats.norm.logpdf(linear / precision, [-location, location], np.sqrt(variance + 1 / precision))
    expected = special.logsumexp(slab, b=0.5) - stats.norm.logpdf(linear / precision, 0, precision**-0.5)
    with numerics("float64"):
        assert float(two_sided_evidence(precision, linear, variance, location)) == pytest.approx(
            expected, abs=1e-8
        )


@pytest.mark.parametrize(
    ("make", "levels"),
    [
        (lambda: FactorClusters(4), 4),
        (lambda: Memberships(jnp.array([0.7, 0.2, 0.4]), jnp.array(6.0), jnp.array([1, 1]), 2), 2),
        (
            lambda: Memberships(
                jnp.array([0.7, 0.2, 0.4, 1, 0.3]), jnp.array(3.0), jnp.array([2, 0, 2, 2]), 1
            ),
            2,
        ),
        (lambda: ActiveFactors(jnp.repeat(jnp.eye(4), np.array([2, 2, 1, 3]), axis=0), jnp.arange(4)), 2),
        (lambda: ActiveFactors(jnp.ones((2, 4)), jnp.array([3, 1, 3, 3])), 2),
        (lambda: ActiveFactors(jnp.zeros((2, 4)), jnp.array([3, 1, 3, 3])), 2),
    ],
)
def test_discrete_priors_sample_their_own_densities(make, levels):
    patterns = np.array(list(itertools.product(range(levels), repeat=4)))
    with numerics("float64"):
        prior = make()
        chances = np.exp(jax.jit(prior.log_prob)(patterns.reshape(-1, *prior.event_shape)))
        draws = np.asarray(jax.jit(lambda key: prior.sample(key, (50_000,)))(jax.random.key(0)))
    counts = np.bincount(draws.reshape(-1, 4) @ levels ** np.arange(4)[::-1], minlength=len(patterns))
    assert chances.sum() == pytest.approx(1)
    assert counts[chances == 0].sum() == 0
    possible = chances > 0
    assert possible.sum() == 1 or stats.chisquare(counts[possible], 50_000 * chances[possible]).pvalue > 1e-3


@seeded
@given(seeds)
def test_the_total_weight_is_a_sum_over_the_sets_within_a_cluster(seed):
    rng = np.random.default_rng(seed)
    weights, overlap, clusters = rng.lognormal(0, 3, 6), rng.lognormal(0, 3), rng.integers(5, size=5)
    sets = [list(each) for size in range(1, 6) for each in itertools.combinations(range(5), size)]
    within = [each for each in sets if len(set(clusters[each])) == 1]
    expected = weights[-1] + sum(weights[each].prod() * overlap ** (len(each) - 1) for each in within)
    with numerics("float64"):
        found = float(jax.jit(log_total_weight)(np.log(weights), np.log(overlap), clusters))
    assert found == pytest.approx(np.log(expected), abs=1e-10)


@seeded
@given(seeds, st.sampled_from(["default", "paper"]))
def test_nonzero_coefficients_are_those_connected_to_an_effect(seed, family):
    rng = np.random.default_rng(seed)
    loadings, theta, direct = (1.0 * (rng.random(shape) < 0.13) for shape in ((6, 14), 6, 14))
    _, component = connected_components(np.block([[np.eye(6), loadings], [loadings.T, np.eye(14)]]))
    sources = component[np.append(theta, direct * (family == "paper")) != 0]
    found = nonzero_beta(family, loadings, theta, direct)
    np.testing.assert_array_equal(found, np.isin(component[6:], sources) | (direct != 0))


@seeded
@given(st.lists(st.floats(0, 1) | st.just(0.7), max_size=30), st.floats(0.01, 0.6))
def test_a_selection_is_the_longest_that_keeps_to_its_rate(probabilities, fdr):
    ranked = sorted((value for value in probabilities if value > 0.5), reverse=True)
    while ranked and sum(1 - value for value in ranked) > fdr * len(ranked) + 1e-12:
        ranked = [value for value in ranked if value > ranked[-1]]
    chosen, _ = selection.bayesian_selection(np.array(probabilities), fdr)
    assert [probabilities[index] for index in chosen] == ranked


@pytest.mark.parametrize("gaps", [0, 0.25])
def test_near_copies_share_a_leader_whatever_their_sign_and_gaps(gaps):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 200))
    X[:, [70, 150]] = X[:, [3]] * [-2, 1] + 0.1 * rng.normal(size=(80, 2))
    X[rng.random(X.shape) < gaps] = np.nan
    expected = np.arange(200)
    expected[[3, 70]] = 150
    np.testing.assert_array_equal(selection.near_copy_groups(X, np.arange(200)[::-1]), expected)


def test_a_copy_that_the_data_rule_out_leaves_its_group():
    included = np.zeros((1, 100, 4), bool)
    included[0, :60, 0] = included[0, 60:95, 1] = included[0, :10, 2] = included[0, :30, 3] = True
    leaders, probability = selection.group_inclusion(included, np.array([0, 0, 0, 3]))
    assert leaders.tolist() == [0, 0, 2, 3]
    np.testing.assert_allclose(probability, [0.95, 0.95, 0.1, 0.3])


@seeded
@given(seeds)
def test_labelling_undoes_permutations_and_signs(seed):
    rng = np.random.default_rng(seed)
    loadings, theta = np.repeat(np.diag([3.0, 2, 1]), 4, axis=0), np.array([0, -1.0, 2])
    turns = [np.eye(3)[rng.permutation(3)] * rng.choice([-1, 1], 3) for _ in range(6)]
    factors = selection.label_factors(loadings @ np.array(turns), theta @ np.array(turns))
    np.testing.assert_allclose(factors.loadings, loadings.T)
    np.testing.assert_array_equal(factors.membership, loadings.T != 0)
    np.testing.assert_array_equal(factors.theta, np.tile(theta, (6, 1)))
