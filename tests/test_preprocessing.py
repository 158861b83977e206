"""The steps of ``preprocess`` and the coding of covariates, against their textbook forms. Nothing samples."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import savgol_filter
from scipy.stats import gmean, zscore

from pfr_numpyro.estimators.axis import find_bands
from pfr_numpyro.estimators.features import fit_features
from pfr_numpyro.estimators.inputs import read_table
from pfr_numpyro.estimators.steps import read_steps
from tests.regression_support import scattered_spectra

X, NEW = scattered_spectra(30, p=100)[0], scattered_spectra(6, seed=1, p=100)[0]
COUNTS = pd.DataFrame(np.random.default_rng(0).poisson(3, (20, 12))).add_prefix("otu")
SLOPE = {"savgol": {"window": 9, "derivative": 1}}
quick = settings(max_examples=15, deadline=None, derandomize=True, database=None)


def prepared(preprocess, train=X, new=NEW, covariates=None, robust=True):
    """The features of new rows, and their wild cells."""
    features = fit_features(train, covariates, read_steps(preprocess), robust)[0]
    table, wild = features.apply(read_table(new, expected=features.columns, recode=features.number_levels))
    return pd.DataFrame(table.values, columns=table.labels), wild


def scatter_corrected(rows, reference):
    lines = [np.polyfit(reference, row, 1) for row in rows]
    return [(row - offset) / slope for row, (slope, offset) in zip(rows, lines, strict=True)]


@pytest.mark.parametrize(
    ("preprocess", "expected"),
    [
        (["snv"], zscore(NEW, axis=1, ddof=1)),
        (["msc"], scatter_corrected(NEW.to_numpy(), X.mean())),
        (["savgol"], savgol_filter(NEW, 15, 2)),
        ([{"savgol": {"window": np.int64(7), "polyorder": 3, "derivative": 2}}], savgol_filter(NEW, 7, 3, 2)),
        (["log1p"], np.log1p(NEW)),
        (["clr"], np.log(NEW / gmean(NEW, axis=1, keepdims=True))),
        ([{"range": (1131, 1109.5)}, "snv"], zscore(NEW.loc[:, 1110:1130], axis=1, ddof=1)),
        (["snv", {"range": ["1110", "1130"]}], zscore(NEW.to_numpy(), axis=1, ddof=1)[:, 5:16]),
        ([SLOPE, "msc"], scatter_corrected(savgol_filter(NEW, 9, 2, 1), savgol_filter(X, 9, 2, 1).mean(0))),
    ],
    ids=lambda value: str(value) if isinstance(value[:1], list) and len(value) < 3 else "",
)
def test_steps_are_the_textbook_ones_and_learn_from_training_rows_only(preprocess, expected):
    before = NEW.copy()
    np.testing.assert_allclose(prepared(preprocess)[0], expected, atol=1e-9)
    np.testing.assert_allclose(prepared(preprocess, new=NEW[:1])[0], np.asarray(expected)[:1], atol=1e-9)
    pd.testing.assert_frame_equal(NEW, before)


def test_the_log_ratio_takes_zeros_and_gaps():
    def clr(parts):
        return np.log(parts / gmean(parts, axis=1, keepdims=True))

    assert (COUNTS == 0).any(axis=None)
    np.testing.assert_allclose(prepared(["clr"], COUNTS, COUNTS)[0], clr(COUNTS.replace(0, 0.5)), atol=1e-12)
    shifted = prepared([{"clr": {"pseudocount": 1}}], COUNTS, COUNTS)[0]
    np.testing.assert_allclose(shifted, clr(COUNTS + 1), atol=1e-12)
    # Losing the largest part must not raise all the others.
    parts = pd.DataFrame(np.outer(np.arange(1, 10), [1e6, 1, 2, 3]))
    found = prepared(["clr"], parts, parts.mask(parts >= 1e6))[0]
    np.testing.assert_allclose(found, clr(parts).mask(parts >= 1e6))


@pytest.mark.parametrize("first", [X, X.iloc[:, ::-1]], ids=["rising", "falling"])
@pytest.mark.parametrize("relabel", [lambda at: at, lambda at: at + 500, lambda at: f"raman{at + 200}"])
@pytest.mark.parametrize("unit", ["", " cm-1"])
def test_a_filter_stops_where_two_spectra_join(first, relabel, unit):
    second = (50 + X).rename(columns=relabel)
    joined = pd.concat([first, second], axis=1)
    joined = joined.add_suffix(unit) if unit else joined
    expected = np.hstack([savgol_filter(part, 9, 2, 1) for part in (first, second)])
    np.testing.assert_allclose(prepared([SLOPE], joined, joined)[0], expected, atol=1e-9)


def test_a_filter_stops_at_a_cut_and_a_step_keeps_to_its_columns():
    found = prepared([{"range": [[0, 19], [22, 50]]}, SLOPE], X.to_numpy(), NEW.to_numpy())[0]
    assert found.columns.tolist() == [*range(20), *range(22, 51)]
    pieces = [savgol_filter(NEW.to_numpy()[:, part], 9, 2, 1) for part in (slice(20), slice(22, 51))]
    np.testing.assert_allclose(found, np.hstack(pieces), atol=1e-9)
    table = X.add_prefix("nm").assign(temperature=20.0 + np.arange(len(X)))
    found = prepared([{"snv": {"columns": ["nm1100", "nm1298"]}}], table, table)[0]
    np.testing.assert_allclose(found, np.column_stack([zscore(X, axis=1, ddof=1), table["temperature"]]))


@quick
@given(st.sampled_from(["snv", "msc"]), st.floats(1e-3, 1e3), st.floats(-100, 100), st.integers(0, 99))
def test_scaling_and_shifting_a_row_changes_nothing_even_with_gaps_and_spikes(step, scale, shift, column):
    rows = NEW.mask(np.random.default_rng(column).random(NEW.shape) < 0.2)
    rows.iloc[0, column] = -999
    (expected, wild), (found, also_wild) = (prepared([step], new=new) for new in (rows, scale * rows + shift))
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert np.argwhere(wild).tolist() == np.argwhere(also_wild).tolist() == [[0, column]]


@pytest.mark.parametrize("preprocess", [["snv"], ["msc"], ["snv", SLOPE]], ids=str)
def test_gaps_and_codes_stay_in_their_cells_and_barely_move_the_rest(preprocess):
    clean, spoiled = prepared(preprocess, X, X)[0], X.copy()
    spoiled.iloc[0, 20], spoiled.iloc[1, 50:52], spoiled.iloc[2, 70] = np.nan, np.nan, -999
    found, wild = prepared(preprocess, spoiled, spoiled)
    assert np.argwhere(found.isna()).tolist() == [[0, 20], [1, 50], [1, 51], [2, 70]]
    assert np.argwhere(wild).tolist() == [[2, 70]]
    assert ((found - clean).abs() / clean.std().mean()).max(axis=None) < 0.2
    assert not prepared(preprocess, spoiled, spoiled, robust=False)[1].any()


def test_a_filter_invents_nothing_beside_a_long_gap_or_a_missing_end():
    rows = NEW.copy()
    rows.iloc[0, 40:50], rows.iloc[1, 0], rows.iloc[2, 93:96], rows.iloc[3] = (np.nan,) * 4
    found = prepared([SLOPE], new=rows)[0]
    gaps = [np.flatnonzero(row).tolist() for row in found.isna().to_numpy()[:4]]
    assert gaps == [[*range(36, 54)], [*range(5)], [*range(89, 100)], [*range(100)]]
    np.testing.assert_allclose(found, np.where(found.isna(), np.nan, savgol_filter(NEW, 9, 2, 1)), atol=1e-9)


@pytest.mark.parametrize("step", ["snv", "msc"])
def test_a_flat_or_huge_training_row_spoils_no_other(step):
    table = pd.concat([X, 0 * X[:1] - 999, 1e4 * X[:1]])
    found, wild = prepared([step], table, table)
    assert found.iloc[-2].isna().all() and wild[-2].all() and wild.sum() == X.shape[1]
    if step == "msc":
        np.testing.assert_allclose(found[:-2], prepared([step], X, X)[0])


def test_tall_true_peaks_are_no_spikes():
    rng = np.random.default_rng(0)
    lines = rng.normal(size=(60, 200))
    lines[:, 50] += rng.lognormal(5, 1.5, 60)
    assert not prepared(["snv"], lines, lines)[1].any()


@pytest.mark.parametrize(
    ("preprocess", "table", "message"),
    [
        ("snv", X, "must be a list of named steps"),
        ([zscore], X, "must be a list of named steps"),
        (["svn"], X, "no step 'svn'. The steps are snv, msc"),
        ([{"snv": {}, "msc": {}}], X, "no step"),
        ([{"savgol": {"deriv": 1}}], X, "which are columns, window, polyorder, derivative"),
        ([{"savgol": {"window": 10}}], X, "odd number"),
        ([{"savgol": {"window": 9.5}}], X, "window: Input should be a valid integer"),
        ([{"savgol": {"derivative": 3}}], X, "at most polyorder=2"),
        (["range"], X, r"takes \[first, last\]"),
        ([{"range": [1.1, 2.5]}], X, "No predictor lies in the band .* from 1100 to 1298"),
        ([{"range": ["a", "b"]}], X, "'a' is not a column"),
        ([{"range": [1100, 1110]}, SLOPE], X, "run from 1100 to 1110 has 6"),
        (
            [{"range": [1100, 1110]}],
            pd.concat([X, X.add_prefix("raman").iloc[:, :20]], axis=1),
            "than one run",
        ),
        (["snv"], X.assign(sensor2=1.0), "take 'sensor2' for part of the spectrum"),
        (["snv"], X.iloc[:, :1], "1 feature"),
        (["msc"], X - X.mean(), "flat"),
        (["snv"], X.mask(np.outer(X.index == 3, X.columns > 1180)), "Row 3 lacks over half"),
        (["log1p"], COUNTS.replace(0, -999), r"gets -999 in row \d+, column 'otu"),
        (["clr"], COUNTS - 0.5, "values of 0 or more"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_done_is_refused_by_name(preprocess, table, message):
    with pytest.raises(ValueError, match=message):
        prepared(preprocess, table, table)


@pytest.mark.parametrize(
    ("labels", "band", "expected"),
    [
        ([1004, 1003, 1002, 1001], (1001.5, 1003), [1, 2]),
        (["nm10", "nm20", "nm30", "nm40"], (15, np.inf), [1, 2, 3]),
        (["1656 cm-1", "1654 cm-1", "1652 cm-1", "1650 cm-1"], (1651, 1655), [1, 2]),
        (["X1650.cm.1", "X1652.cm.1", "X1654.cm.1", "X1656.cm.1"], (1651, 1655), [1, 2]),
        (["ch2_10", "ch2_20", "ch2_30", "ch2_40"], (15, 35), [1, 2]),
        (["0,5", "1,5", "2,5", "3,5"], ("1,5", "2.5"), [1, 2]),
        (list("abcd"), ("d", "b"), [1, 2, 3]),
        (list("abcd"), (0, 1), [0, 1]),
        (pd.date_range("2020", periods=4), pd.to_datetime(["2020-01-02", "2020-01-03"]), [1, 2]),
    ],
)
def test_a_band_is_bounded_by_numbers_or_by_labels(labels, band, expected):
    assert find_bands([band], pd.Index(labels), np.ones(4, bool))[0].tolist() == expected


SITES = np.array(["north", "east", "south"] * 10)
CODED = np.column_stack([SITES == "north", SITES == "south", zscore(X, axis=1, ddof=1)])


@pytest.mark.parametrize(
    "convert",
    [
        lambda table: table,
        lambda table: table.astype({"site": object}),
        lambda table: table.astype({"site": "category"}),
        lambda table: pa.table(table.rename(columns=str)),
        lambda table: table.to_numpy(),
        lambda table: table.to_numpy().tolist(),
    ],
    ids=["text", "objects", "categorical", "arrow", "array", "lists"],
)
def test_a_text_covariate_becomes_indicators_that_no_step_touches(convert):
    table = convert(pd.concat([pd.Series(SITES, name="site"), X], axis=1))
    name = "site" if hasattr(table, "columns") else 0
    found = prepared(["snv"], table, table, [name])[0]
    assert found.columns[:2].tolist() == [f"{name}=north", f"{name}=south"]
    np.testing.assert_allclose(found, CODED)


def test_a_categorical_keeps_its_order_and_new_rows_are_matched_by_value():
    table = X.assign(day=pd.Categorical([3, 1, 2] * 10, [9, 3, 2, 1]), one="same")
    new = NEW[:2].assign(day=[1.0, 3.0], one="same").iloc[:, ::-1]
    found = prepared(None, table, new, ["day", "one"])[0]
    assert found.iloc[:, 100:].to_dict("list") == {"day=2": [0, 0], "day=1": [1, 0]}
    with pytest.raises(ValueError, match="'day' has 9; the fit saw 3, 2, 1"):
        prepared(None, table, new.assign(day=9), ["day", "one"])


@pytest.mark.parametrize("convert", [np.asarray, np.ma.asarray, np.ndarray.tolist])
def test_an_array_of_numbers_names_levels_by_value_too(convert):
    table = X.assign(day=pd.Categorical([1, 2, 3] * 10))
    rows = NEW[:3].assign(day=[3, 1, 2]).to_numpy(float)
    found = prepared(None, table, convert(rows), ["day"])[0]
    assert found.iloc[:, 100:].to_dict("list") == {"day=2": [0, 0, 1], "day=3": [1, 0, 0]}
    with pytest.raises(ValueError, match="the fit saw 'east', 'north', 'south'"):
        prepared(None, table.assign(day=SITES), convert(rows), ["day"])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"site": [f"id{row}" for row in range(30)]}, "too many to be levels"),
        ({"site": ["n.d.", *range(29)]}, "holds 'n.d.', which is not a number"),
        ({"site": [None, *SITES[1:]]}, "'site' has NaN"),
        ({"site": SITES, "site=north": 1.0}, "would repeat the names"),
        ({"site": SITES, "other": SITES}, "'other' of X holds 'north'.* name it in covariates"),
    ],
)
def test_covariates_that_cannot_be_levels_are_refused(columns, message):
    with pytest.raises(ValueError, match=message):
        fit_features(X.assign(**columns), ["site"], [], True)
