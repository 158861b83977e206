"""What is read before sampling: repeats, gross cells, wild rows, the prior on errors, and the guard."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pfr_numpyro import datasets
from pfr_numpyro.estimators.regression_samples import gather_samples
from pfr_numpyro.estimators.scaling import fit_scaling
from pfr_numpyro.regression.error_prior import USUAL_RATE, read_error_prior
from pfr_numpyro.spectral.guard import Guard
from pfr_numpyro.spectral.outliers import screen
from pfr_numpyro.spectral.repeats import find_repeats

QUICK = settings(max_examples=25, derandomize=True, deadline=None)
SEEDS = st.integers(0, 10_000)


def table(rng, n=50, p=80, noise=0.7):
    scores = rng.normal(size=(n, 3))
    return scores @ rng.normal(size=(3, p)) + noise * rng.normal(size=(n, p)), scores[:, 0] + rng.normal(
        size=n
    )


def partition(labels):
    return pd.factorize(np.asarray(labels))[0].tolist()


def repeats(X, y):
    return partition(find_repeats(X, 1.0 * y, np.zeros(len(y), int)))


@QUICK
@given(SEEDS, st.integers(2, 5), st.sampled_from([0.2, 1.0]), st.floats(0, 0.5), st.booleans())
def test_scans_are_found_in_any_order_and_units(seed, scans, share, noise, classes):
    X, y = table(rng := np.random.default_rng(seed), n=30, p=300)
    sample = rng.permutation(np.repeat(np.arange(30), np.where(np.arange(30) < share * 30, scans, 1)))
    rows = (X[sample] + 0.7 * noise * rng.normal(size=(len(sample), 300))) * rng.lognormal(0, 3, 300)
    assert repeats(rows, (y > 0 if classes else y)[sample]) == partition(sample)


@pytest.mark.parametrize(
    "flaw", ["gaps", "a wild cell", "baselines", "copies of scans", "y on one scan", "own readings of y"]
)
def test_scans_are_found_in_an_untidy_table(flaw):
    X, y = table(rng := np.random.default_rng(0), n=25, noise=0.1)
    sample = np.repeat(np.arange(25), 3)
    rows, y = X[sample] + 0.01 * rng.normal(size=(75, 80)), y[sample]
    if flaw == "gaps":
        rows[rng.random(rows.shape) < 0.05] = np.nan
    elif flaw == "a wild cell":
        rows[4, 7] = -999
    elif flaw == "baselines":
        rows += rng.normal(size=(75, 1))
    elif flaw == "copies of scans":
        chosen = rng.integers(0, 75, 75)
        rows, y, sample = rows[chosen], y[chosen], sample[chosen]
    elif flaw == "own readings of y":
        y += 0.05 * rng.normal(size=75)
    else:
        y[np.arange(75) % 3 > 0] = np.nan
    assert repeats(rows, y) == partition(sample)


@QUICK
@given(SEEDS, st.integers(1, 8), st.sampled_from([30, 300]), st.sampled_from([0, 1]))
def test_rows_that_coincide_by_chance_stay_apart(seed, p, n, digits):
    X = 1.0 * ((rng := np.random.default_rng(seed)).random((n, p)) < 0.4)
    y = X[:, 0] + rng.normal(size=n)
    assert repeats(X, y.round(digits)) == repeats(X, y > 0.5) == [*range(n)]


@QUICK
@given(
    SEEDS, st.sampled_from([(4, 12), (10, 4), (20, 2)]), st.sampled_from([30, 500]), st.sampled_from([0, 2])
)
def test_different_samples_of_one_concentration_stay_apart(seed, design, p, interferents):
    rng, y = np.random.default_rng(seed), np.repeat(np.linspace(0, 1, design[0]), design[1])
    amounts = np.column_stack([y, 0.2 * y**2, 0.3 * rng.random((len(y), interferents))])
    assert repeats(amounts @ rng.random((2 + interferents, p)) + 0.01 * rng.normal(size=(len(y), p)), y) == [
        *range(len(y))
    ]


def samples(y, groups, robust=False):
    X = np.random.default_rng(0).normal(size=(len(y), 5))
    return X, gather_samples(X, np.array(y, float), np.array(groups), np.ones(5, bool), robust)


def test_a_named_groups_rows_are_averaged_if_their_responses_agree():
    X, found = samples([1, 2, 1, np.nan, 3, np.nan, np.nan], [0, 1, 0, 1, 2, 3, 3])
    np.testing.assert_allclose(found.values, pd.DataFrame(X).groupby(np.array([0, 1, 0, 1, 2, 3, 3])).mean())
    np.testing.assert_array_equal(found.y, [1, 2, 3, np.nan])
    assert found.groups is None


def test_a_subjects_visits_share_an_effect_and_each_visits_scans_are_averaged():
    _, found = samples(np.repeat(np.arange(12), 2), np.repeat(np.arange(4), 6))
    assert partition(found.of_row) == partition(np.repeat(np.arange(12), 2))
    np.testing.assert_array_equal(found.groups, np.repeat(np.arange(4), 3))


@pytest.mark.parametrize("y", [np.append(np.arange(70) % 2, np.ones(10)), np.arange(80) % 41 == 0])
def test_a_batch_keeps_its_samples_of_one_class_apart(y):
    _, found = samples(y, batches := np.repeat(np.arange(8), 10), robust=True)
    np.testing.assert_array_equal(found.groups, batches)


@pytest.mark.parametrize("error", [1e-15, 0.05])
def test_named_scans_with_their_own_readings_of_y_are_averaged_without_a_wild_one(error):
    X, y = table(rng := np.random.default_rng(0), n=20)
    rows, sample = np.repeat(X, 3, axis=0), np.repeat(np.arange(20), 3)
    rows[4] *= 10
    found = gather_samples(rows, y[sample] + error * rng.normal(size=60), sample, np.ones(80, bool), True)
    assert found.groups is None and np.flatnonzero(found.gross_cells.any(axis=1)).tolist() == [4]
    np.testing.assert_allclose(found.values, X, atol=1e-12)
    np.testing.assert_allclose(found.y, y, atol=3 * error)


def test_one_scans_gross_cell_leaves_the_others_mean():
    X, y = table(np.random.default_rng(0), n=20)
    rows = np.repeat(X, 3, axis=0)
    rows[4, 2] = -999
    found = gather_samples(rows, np.repeat(y, 3), np.repeat(np.arange(20), 3), np.ones(80, bool), True)
    assert np.argwhere(found.gross_cells).tolist() == [[4, 2]]
    np.testing.assert_allclose(found.values, X, atol=1e-12)


@QUICK
@given(SEEDS, st.integers(1, 5), st.sampled_from([1, 3, 80]), st.floats(100, 1e30))
def test_gross_cells_of_one_column_do_not_mask_each_other(seed, count, p, size):
    X, y = table(rng := np.random.default_rng(seed), p=p)
    X[:count, 0] += size * X[:, 0].std() * rng.choice([-1, 1, 30], count)
    found = screen(X, y)
    assert np.argwhere(found.cells).tolist() == [[row, 0] for row in range(count)]
    assert (found.weights == 1).all()


@QUICK
@given(SEEDS, st.integers(1, 3), st.sampled_from([(10, 0), (1, 8), (0, -999), (1000, 0)]))
def test_rows_that_are_wild_alike_lose_their_weight(seed, count, change):
    X, y = table(np.random.default_rng(seed))
    X[:count] = change[0] * X[:count] + change[1]
    found = screen(X, y)
    assert np.flatnonzero(found.weights < 1).tolist() == [*range(count)]
    assert (
        np.abs(X * np.sqrt(found.weights)[:, None])[:count].mean(axis=1) < 2 * np.abs(X[count:]).mean()
    ).all()


@pytest.mark.parametrize(
    ("n", "values"), [(100, [30, 100, 350]), (100, [-999] * 30), (17, [-999, 500, 90]), (8, [-999])]
)
def test_gross_cells_are_found_as_a_ladder_or_a_code_and_though_y_has_the_code_too(n, values):
    X, y = table(np.random.default_rng(0), n=n)
    X[:, 0] = y + X[:, 1] / 10
    X[: len(values), 0], y[0] = values, values[0]
    assert np.flatnonzero(screen(X, y).cells[:, 0]).tolist() == [*range(len(values))]


def test_an_on_off_marker_stays_if_y_depends_on_it():
    X, y = table(rng := np.random.default_rng(0), n=100)
    on = np.arange(100) < 8
    X[:, 5] = on + 0.01 * rng.normal(size=100)
    assert not screen(X, y + 4 * on).cells.any() and not screen(X, 2.0 * on - 1).cells.any()


@QUICK
@given(SEEDS)
def test_the_screen_ignores_the_order_of_rows_and_the_order_and_units_of_columns(seed):
    X, y = table(rng := np.random.default_rng(seed))
    X, rows, columns = np.exp(X / X.std(axis=0)), rng.permutation(50), rng.permutation(80)
    first, second = screen(X, y), screen(X[rows][:, columns] * rng.lognormal(0, 3, 80) + 5, y[rows])
    np.testing.assert_array_equal(second.cells, first.cells[rows][:, columns])
    np.testing.assert_allclose(second.weights, first.weights[rows], rtol=1e-4)


HONEST = {
    "normal": lambda rng: table(rng, 60, 300)[0],
    "narrow": lambda rng: table(rng, 300, 6)[0],
    "rare 0/1": lambda rng: 1.0 * (rng.random((60, 300)) < rng.uniform(0.01, 0.2, 300)),
    "counts": lambda rng: 1.0 * rng.negative_binomial(0.7, 1 / (1 + rng.lognormal(0, 1.5, 300)), (60, 300)),
    "lognormal": lambda rng: np.exp(0.4 * table(rng, 60, 300)[0]),
    "a small second kind": lambda rng: (
        table(rng, 60, 300)[0] + np.outer(np.arange(60) < 6, rng.normal(0, 2, 300))
    ),
}


@pytest.mark.parametrize("kind", HONEST)
def test_honest_tables_have_at_most_one_row_in_fifty_named(kind):
    found = [screen(HONEST[kind](np.random.default_rng(seed))) for seed in range(10)]
    assert (
        np.mean([each.cells.any(axis=1) | (each.weights < 1) | each.carries_factor for each in found]) <= 0.02
    )


def test_a_large_value_stays_if_y_or_the_factors_bear_it_out():
    X, _ = table(rng := np.random.default_rng(0))
    X[0, 0] = 60
    y = X[:, 0] + rng.normal(size=50)
    assert not screen(X, y).cells.any() and screen(X, np.roll(y, 1)).cells[0, 0]
    loadings = rng.normal(size=80)
    found = screen(np.outer(np.append(10, rng.normal(size=49)), loadings) + 0.3 * rng.normal(size=(50, 80)))
    assert not found.cells.any() and (found.weights == 1).all()


def test_a_row_that_carries_a_factor_is_named_though_another_is_like_it():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(60, 3)) * [1, 0.5, 0.01]
    scores[:2, 2] = 0.3
    found = screen(scores @ rng.normal(size=(3, 100)) + 0.01 * rng.normal(size=(60, 100)))
    assert np.flatnonzero(found.carries_factor | (found.weights < 1)).tolist() == [0, 1]


@pytest.mark.parametrize("kind", [[30, 31], [32, 36], [35, 36], [31, 33, 35]])
def test_a_few_samples_of_another_kind_are_named_and_kept(kind):
    """The third series of extractions lies 40 standard deviations from the other two in some bands."""
    X, y, _ = (np.asarray(part) for part in datasets.load_pectin())
    rows = [*kind, *range(30)]
    found = screen(X[rows], y[rows])
    assert found.carries_factor[: len(kind)].all() and (found.weights[: len(kind)] == 1).all()
    assert not found.cells.any()


def test_the_prior_on_errors_follows_the_tail_of_y():
    X, y = table(np.random.default_rng(0))
    plain, skewed, constant = (read_error_prior(X, each) for each in (y, np.exp(y), np.maximum(y, 2)))
    assert USUAL_RATE / 10 < plain.rate <= USUAL_RATE and 0 < skewed.rate < 1e-4 and constant.rate == 0
    assert not plain.suspicion.any() and skewed.suspicion.max() < 0.01
    y[:3] += [15, -999, 999]
    assert np.flatnonzero(read_error_prior(X, y).suspicion > 0.05).tolist() == [0, 1, 2]


def guarded_spectra(rng, n=50):
    loadings = np.exp(-((np.linspace(0, 1, 150) - np.array([[0.2], [0.5], [0.8]])) ** 2) / 0.05)

    def draw(scores):
        return scores @ loadings + 0.01 * rng.normal(size=(len(scores), 150))

    X = draw(rng.normal(size=(n, 3)))
    return X, Guard.fit(X, X), draw


@QUICK
@given(SEEDS)
def test_the_guard_leaves_rows_in_range_and_rows_far_along_the_factors(seed):
    X, guard, draw = guarded_spectra(rng := np.random.default_rng(seed))
    rows = np.vstack(
        [X, rng.uniform(X.min(axis=0), X.max(axis=0), (20, 150)), draw(10 * rng.normal(size=(20, 3)))]
    )
    rows[::7, 3] = np.nan
    np.testing.assert_array_equal(guard.apply(rows), rows)


@QUICK
@given(SEEDS, st.integers(1, 10), st.sampled_from([20, -999, 1e30]), st.sampled_from([1, 6]))
def test_the_guard_moves_wild_cells_alone(seed, count, value, reach):
    X, guard, draw = guarded_spectra(rng := np.random.default_rng(seed))
    clean, wild = draw(reach * rng.uniform(-1, 1, (1, 3))), rng.permutation(150) < count
    guarded = guard.apply(np.where(wild, value, clean))
    np.testing.assert_array_equal(guarded[:, ~wild], clean[:, ~wild])
    assert np.abs(guarded - clean).max() < (np.ptp(X) + np.abs(clean).max() if value == 20 else 0.2)


def test_the_guard_shrinks_a_row_that_is_wild_as_a_whole():
    X, guard, _ = guarded_spectra(rng := np.random.default_rng(0))
    np.testing.assert_allclose(guard.apply(rng.normal(0, 20, (1, 150)))[0], X.mean(axis=0), atol=0.05)


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(100 * 1.0001 ** np.arange(61)).pct_change()[1:],
        100 * np.diff(np.log(100 * 1.0001 ** np.arange(61))),
        np.random.default_rng(0).dirichlet(np.ones(9), 60).astype(np.float32).sum(axis=1),
        np.random.default_rng(0).dirichlet(np.ones(9), 60).sum(axis=1) - 1,
    ],
    ids=["returns of cash", "in percent", "a float32 total", "a total less one"],
)
def test_a_column_that_is_constant_up_to_rounding_is_constant(column):
    assert np.ptp(column := np.asarray(column, float)) > 0 and not fit_scaling(column[:, None]).varies[0]


def test_small_real_differences_are_no_rounding():
    noise, coin = np.random.default_rng(0).normal(size=60), np.arange(60) % 2
    columns = [1e12 + noise, 1e12 + coin, 1e7 + coin, 1e-20 * noise, 1e-15 * coin, 1550 + 0.001 * coin]
    assert fit_scaling(np.column_stack(columns)).varies.all()
