"""Rows, columns and values that only look like data, beside real data that only looks odd."""

import ast
import io
import re
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pfr_numpyro import datasets
from pfr_numpyro.cli.config import TableFormat
from pfr_numpyro.cli.gap_codes import refuse_gap_codes
from pfr_numpyro.cli.stray_rows import refuse_stray_rows, refuse_summary_features
from tests.test_cli_tables import CLEAN, LINES, ROWS, TABLE, assert_clean, read, workbook


def refusal(folder, content, **keys):
    with pytest.raises(ValueError) as error:
        read(folder, content, **keys)
    return str(error.value)


def strays(message):
    return ast.literal_eval(re.search(r"Add (\[.*\]) to data.drop_samples", message)[1])


FOOTERS = {
    "German": TABLE.agg(["mean", "std", "min", "max"]).set_axis(["Mittel", "Stabw", "Kleinster", "Größter"]),
    "describe": TABLE.describe(),
    "one median": TABLE.median().to_frame("中央値").T,
    "an unknown statistic first": TABLE.agg(["skew", "sem", "var"]),
}


@pytest.mark.parametrize("decimals", [2, 12])
@pytest.mark.parametrize("name", FOOTERS)
def test_summary_rows_are_all_named(tmp_path, name, decimals):
    content = pd.concat([TABLE, FOOTERS[name].round(decimals)]).rename_axis("sample").to_csv()
    assert strays(refusal(tmp_path, content)) == [*FOOTERS[name].index]
    assert_clean(read(tmp_path, content, drop_samples=[*FOOTERS[name].index]))


def test_a_summary_above_the_samples_is_refused_unless_it_is_kept(tmp_path):
    content = pd.concat([TABLE.mean().to_frame("pool").T, TABLE]).to_csv()
    assert strays(refusal(tmp_path, content)) == ["pool"]
    assert len(read(tmp_path, content, keep_samples="pool").X) == 25


@pytest.mark.parametrize("name", ["Summe", "Total"])
def test_totals_under_samples_in_columns_are_no_feature(tmp_path, name):
    summed = TABLE if name == "Total" else TABLE.drop(columns="y")
    content = TABLE.assign(**{name: summed.sum(axis=1)}).T.to_csv()
    assert f"Add {[name]} to data.drop " in refusal(tmp_path, content, samples="columns")
    assert_clean(read(tmp_path, samples="columns", drop=name))
    assert name in read(tmp_path, samples="columns", keep=name).X


def test_a_nearly_fixed_marker_is_no_summary():
    rng = np.random.default_rng(0)
    dosages = (rng.binomial(2, 0.15, (60, 300)) + rng.normal(0, 0.02, (60, 300))).clip(0, 2).round(3)
    table = pd.DataFrame(dosages).add_prefix("snp").assign(fixed=np.where(np.arange(60) % 20, 2, 1.987))
    assert refuse_summary_features(table, set()) is None


def test_a_second_header_of_numbers_is_named(tmp_path):
    content = "".join([LINES[0], "1/cm,,9000,8990,8980,8970,8960,8950\n", *LINES[1:]])
    assert strays(refusal(tmp_path, content)) == ["1/cm"]


@pytest.mark.parametrize("at", [0, 12])
def test_masses_and_times_beside_samples_in_columns_are_named(tmp_path, at):
    rng = np.random.default_rng(0)
    peaks = rng.lognormal(rng.normal(11, 1.5, (40, 1)), 0.6, (40, 12)) * (rng.random((40, 12)) > 0.1)
    table = pd.DataFrame(peaks.round()).add_prefix("run").rename("peak{}".format)
    table.insert(at, "rt", rng.uniform(1, 20, 40).round(2))
    table.insert(at, "m/z", rng.uniform(80, 900, 40).round(4))
    keys = {"model": "factor_covariance", "response": None, "samples": "columns"}
    assert strays(refusal(tmp_path, table.to_csv(), **keys)) == ["m/z", "rt"]
    samples = read(tmp_path, feature_names="M/Z", drop_samples="rt", **keys)
    assert [*samples.X] == [*map(str, table["m/z"])]
    np.testing.assert_array_equal(samples.X, peaks.round().T)


SECOND = (TABLE * 100).round()
STACKS = {
    "a title and the same header": "\nCounts\n" + SECOND.to_csv(),
    "the header alone": SECOND.to_csv(),
    "another header": ",,,,,,,\n" + SECOND.add_prefix("n_").rename("t{}".format).to_csv(),
    "a narrower table": "\n" + SECOND.iloc[:, :3].to_csv(),
    "no header": "Counts,,,,,,,\n" + SECOND.to_csv(header=False),
}


@pytest.mark.parametrize("name", STACKS)
def test_stacked_tables_are_read_one_at_a_time(tmp_path, name):
    message = refusal(tmp_path, "Returns\n" + CLEAN + STACKS[name])
    assert "data.rows" in message and "[2, 26] or" in message and "skip_rows" not in message
    assert_clean(read(tmp_path, rows=[2, 26]))


def test_skipping_the_second_header_does_not_join_two_tables(tmp_path):
    assert "data.rows" in refusal(tmp_path, CLEAN + SECOND.to_csv(), skip_rows=[26])
    assert "[1, 25] or [27, 51]" in refusal(tmp_path, workbook(a=[*ROWS, [], *ROWS]), path="data.xlsx")
    assert_clean(read(tmp_path, path="data.xlsx", rows=[27, 51]))


@pytest.mark.parametrize("code", [-9, -99.99, 9999, -777, 1e30])
@pytest.mark.parametrize("column", ["y", "d"])
def test_a_gap_code_is_refused_and_then_read_as_a_gap(tmp_path, code, column):
    gapped = TABLE.assign(**{column: TABLE[column].abs().mask(np.arange(24) % 9 == 1)})
    message = refusal(tmp_path, gapped.fillna({column: code}).to_csv())
    assert f"{code} stands 3 times in {column!r}" in message and "data.missing" in message
    assert_clean(read(tmp_path, missing=[code]), gapped)
    assert_clean(read(tmp_path, keep=column), gapped.fillna({column: code}))


def test_codes_are_found_among_genotypes_and_scattered_over_columns():
    rng = np.random.default_rng(0)
    for values, code in ((rng.binomial(2, 0.3, (40, 9)), 9), (rng.normal(size=(40, 9)), -555)):
        with pytest.raises(ValueError, match=f"{code} stands 9 times"):
            refuse_gap_codes(np.where(np.eye(40, 9), code, values).astype(float), [*"abcdefghi"], set())


SPECTRA = datasets.load_pectin()[0].to_numpy()
GOOD = {
    "counts": lambda rng, size: rng.negative_binomial(0.3, rng.uniform(0.005, 0.5, size[1]), size),
    "rare flags": lambda rng, size: rng.random(size) < 0.05,
    "signed genotypes": lambda rng, size: rng.binomial(2, rng.uniform(0.05, 0.95, size[1]), size) - 1,
    "a detection limit": lambda rng, size: np.where(rng.random(size) < 0.3, 0.05, rng.normal(8, 1, size)),
    "a ceiling": lambda rng, size: rng.lognormal(2, 1.5, size).clip(max=100).round(1),
    "zero-inflated": lambda rng, size: (rng.random(size) < 0.2) * rng.choice([0.1, 0.25, 12.5], size),
    "trends": lambda rng, size: (50 + rng.normal(0.5, 1, size).cumsum(axis=0)).round(2),
    "replicates": lambda rng, size: rng.standard_t(4, size).round(3).repeat(2, axis=0),
    "spectra, one in other units": lambda rng, size: np.vstack([1000 * SPECTRA[0], rng.permutation(SPECTRA)]),
    "a blank last": lambda rng, size: np.vstack([rng.poisson(2, size), np.zeros(size[1])]),
}


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.sampled_from([*GOOD]), st.integers(0, 1000), st.integers(8, 60), st.sampled_from([3, 12, 300]))
def test_good_tables_with_repeated_extremes_are_read(kind, seed, n, p):
    values = GOOD[kind](np.random.default_rng(seed), (n, p)).astype(float)
    ids = pd.RangeIndex(len(values)).astype(str)
    assert refuse_gap_codes(values, [*map(str, range(values.shape[1]))], set()) is None
    assert refuse_stray_rows(values, ids, [*ids], TableFormat(), axes=True) is None


@pytest.mark.parametrize("pseudocount", [0.25, 1e-6])
def test_the_logarithm_of_a_zero_count_is_no_gap_code(pseudocount):
    counts = GOOD["counts"](np.random.default_rng(0), (60, 30))
    logs = np.log2(1e6 * counts / counts.sum(axis=1, keepdims=True) + pseudocount).round(3)
    labels = [*map(str, range(30))]
    assert refuse_gap_codes(logs, labels, set()) is None
    with pytest.raises(ValueError, match="-9 stands"):
        refuse_gap_codes(np.where(counts, logs, -9), labels, set())


@pytest.mark.parametrize("vials", ["{:03}".format, str, lambda number: 7 * number + 1000])
def test_ids_that_repeat_are_no_predictor(tmp_path, vials):
    table = TABLE.set_axis(pd.Index([str(vials(1 + row // 2)) for row in range(24)], name="vial"))
    assert "'vial' looks like an id" in refusal(tmp_path, table.to_csv())
    assert_clean(read(tmp_path, id="vial"), table)


def test_an_index_s_name_and_a_footnote_are_no_samples(tmp_path):
    table = pd.concat({"Close": TABLE}, axis=1, names=["Price", "Ticker"])
    assert_clean(read(tmp_path, table.to_csv() + "Source: the lab,,,,,,,\n", skip_rows=1))


def test_unnamed_columns_are_dropped_and_group_nothing(tmp_path):
    content = TABLE.set_axis(pd.MultiIndex.from_product([[0.5, 1.5], range(12)])).to_csv()
    assert 'data.drop = [""]' in refusal(tmp_path, content)
    samples = read(tmp_path, drop="")
    assert_clean(samples, TABLE.set_axis([*map(str, range(1, 25))]))
    assert samples.named_groups is None


def test_names_match_in_another_letter_case_where_only_one_does(tmp_path):
    table = TABLE.assign(Y_2=1.5, Note="x").rename(columns={"y": "Y"})
    assert_clean(read(tmp_path, table.to_csv(), id="SAMPLE", drop=["y*", "note"]))
    assert "no column 'fat'" in refusal(tmp_path, TABLE.assign(Fat=1, FAT=2).to_csv(), response="fat")


def test_a_formula_needs_its_saved_value(tmp_path):
    rows = [[*row] for row in ROWS]
    rows[4][4] = '=IF(TRUE,"",1)'
    unsaved = workbook(data=rows)
    assert "Cell E5" in refusal(tmp_path, unsaved, path="data.xlsx")
    saved = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(unsaved)) as old, zipfile.ZipFile(saved, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'<c r="E5">', b'<c r="E5" t="str">'))
    assert_clean(read(tmp_path, saved.getvalue(), path="data.xlsx"))
