"""Which columns form a spectrum, and where it is cut."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter1d

from pfr_numpyro import datasets
from pfr_numpyro.spectral.stretches import find_stretches

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
QUICK = settings(max_examples=20, derandomize=True, deadline=None)
RNGS = st.integers(0, 10_000).map(np.random.default_rng)


def spectra(rng, n=40, p=120, width=6.0, noise=0.03):
    X = gaussian_filter1d(rng.normal(size=(n, p + 60)), width)[:, 30:-30]
    return X / X.std() + noise * rng.normal(size=(n, p))


def assays(rng, p, n=40):
    return rng.normal(size=(n, p)) * rng.lognormal(3, 3, p)


def autoregression(rng, n, p):
    X = rng.normal(size=(n, p))
    for j in range(1, p):
        X[:, j] = 0.5 * X[:, j - 1] + 0.75**0.5 * X[:, j]
    return X


def blocks(rng, n, p, noise):
    return rng.normal(size=(n, p))[:, np.arange(p) // rng.integers(2, 40)] + noise * rng.normal(size=(n, p))


def markers(rng, n, p):
    return 1.0 * (np.cumsum(rng.random((2, n, p)) < 0.03, axis=2) % 2).sum(axis=0)


OTHER_TABLES = {
    "independent": lambda rng, n, p: assays(rng, p, n),
    "autoregression": autoregression,
    "blocks": lambda rng, n, p: blocks(rng, n, p, rng.uniform(0.05, 1)),
    "duplicates": lambda rng, n, p: blocks(rng, n, p, 0),
    "markers": markers,
    "shuffled": lambda rng, n, p: spectra(rng, n, p, width=20)[:, rng.permutation(p)],
}


@QUICK
@given(RNGS, st.integers(10, 60), st.integers(24, 300), st.floats(3, 12))
def test_a_spectrum_is_one_stretch_in_any_units(rng, n, p, width):
    X = spectra(rng, n, p, width)
    for units in (1, 1e-9, 1 / X.std(axis=0), rng.lognormal(0, 3, p)):
        assert find_stretches(X * units + rng.normal(size=p) * units) == ((0, p),)


@pytest.mark.parametrize("kind", OTHER_TABLES)
@QUICK
@given(rng=RNGS, n=st.integers(3, 60), p=st.integers(16, 200))
def test_other_tables_have_no_stretch(kind, rng, n, p):
    assert find_stretches(OTHER_TABLES[kind](rng, n, p)) == ()


@pytest.mark.parametrize("flaw", ["gaps", "wild row", "wild cells", "channels", "noisy region", "sign"])
@QUICK
@given(rng=RNGS)
def test_flaws_do_not_cut_a_spectrum(flaw, rng):
    X = spectra(rng)
    match flaw:
        case "gaps":
            X[rng.random(X.shape) < 0.15] = np.nan
        case "wild row":
            X[0] = 1e3 * rng.normal(size=120)
        case "wild cells":
            X[rng.random(X.shape) < 0.01] = 1e6
        case "channels":
            X[:, [30, 31, 80]] = rng.normal(size=(40, 3)) * [1e-4, 1e-4, 1e4]
        case "noisy region":
            X[:, 50:70] += 3 * rng.normal(size=(40, 20))
        case "sign":
            X[:, 60:] *= -1
    assert find_stretches(X) == ((0, 120),)


@QUICK
@given(RNGS, st.sampled_from([0, 1, 2, 50]), st.sampled_from([0, 1, 3, 500]), st.booleans())
def test_other_columns_are_left_outside(rng, left, right, standardised):
    X = np.hstack([assays(rng, left), spectra(rng), assays(rng, right)])
    assert find_stretches(X / X.std(axis=0) if standardised else X) == ((left, left + 120),)


@QUICK
@given(RNGS, st.integers(40, 80), st.booleans())
def test_joins_show_in_correlations_or_in_units(rng, at, declared):
    X = spectra(rng)
    for second in (spectra(rng)[:, at:], 1e3 * X[:, at:]):
        assert find_stretches(np.hstack([X[:, :at], second]), declared=declared) == ((0, at), (at, 120))


def test_a_huge_column_beside_a_noisy_end_is_left_outside():
    X = spectra(rng := np.random.default_rng(0))
    X += np.linspace(0, 1.3, 120) ** 6 * rng.normal(size=X.shape)
    assert find_stretches(np.column_stack([X, 1e4 * rng.normal(size=40)])) == ((0, 120),)


STEPS = np.arange(120.0)
WHOLE, HALVES = ((0, 120),), ((0, 60), (60, 120))


@pytest.mark.parametrize(
    ("axis", "expected"),
    [
        pytest.param(1e7 / (400 + 20 * STEPS), WHOLE, id="wavenumbers"),
        pytest.param(np.round(1.4 * STEPS), WHOLE, id="rounded"),
        pytest.param(np.round(0.2 * STEPS), WHOLE, id="repeated"),
        pytest.param(STEPS + 2 * (STEPS >= 60), WHOLE, id="two dropped channels"),
        pytest.param(np.full(120, np.nan), WHOLE, id="names"),
        pytest.param(STEPS + 10 * (STEPS >= 60), HALVES, id="removed band"),
        pytest.param(STEPS - 3 * (STEPS >= 60), HALVES, id="overlap"),
        pytest.param(np.where(STEPS < 60, STEPS, 121 - STEPS), HALVES, id="turn"),
        pytest.param(np.where(STEPS < 2, np.nan, STEPS), ((2, 120),), id="named columns"),
    ],
)
def test_labels_cut_only_at_gaps(axis, expected):
    X = spectra(np.random.default_rng(0))
    assert find_stretches(X, axis) == find_stretches(X, -axis) == expected


@QUICK
@given(RNGS, st.integers(3, 30), st.floats(0, 1), st.booleans())
def test_reversed_columns_give_the_mirror_image(rng, n, noise, declared):
    X = np.hstack([assays(rng, 5, n), spectra(rng, n, 70, noise=noise), 20 * spectra(rng, n, 75, width=2)])
    axis = np.cumsum(rng.choice([1.0, 9, -2], 150, p=[0.98, 0.01, 0.01]))
    mirrored = find_stretches(X[:, ::-1], axis[::-1], declared=declared)
    assert find_stretches(X, axis, declared=declared) == tuple((150 - b, 150 - a) for a, b in mirrored[::-1])


@pytest.mark.parametrize("p", [0, 1, 2, 15, 16, 100])
def test_a_declared_order_is_believed(p):
    X = np.random.default_rng(p).normal(size=(3, p))
    assert find_stretches(X) == ()
    assert find_stretches(X, declared=True) == (((0, p),) if p >= 2 else ())


def test_a_tall_table_is_read_from_some_of_its_rows():
    X = spectra(np.random.default_rng(0), n=4100, p=30)
    X[::3, 10] = np.nan  # Empty in the rows that are read.
    assert find_stretches(X) == ((0, 30),)


@QUICK
@given(RNGS)
def test_pectin_is_one_stretch_in_subsets_of_its_rows(rng):
    table = datasets.load_pectin().X
    X = table.to_numpy()[rng.permutation(37)[:28]]
    assert find_stretches(X) == find_stretches(X, table.columns.to_numpy(float)) == ((0, 148),)
    assert find_stretches(X[:, rng.permutation(148)]) == ()
