import csv
import gzip
import io
import logging
import tempfile
import unicodedata
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pfr_numpyro.cli.config_file import load_config
from pfr_numpyro.cli.outputs import csv_text
from pfr_numpyro.cli.samples import read_samples
from tests.cli_support import sample_table, write_config

TABLE = sample_table()
TABLE.loc["s03", "c"] = np.nan
CLEAN = TABLE.to_csv()
LINES = CLEAN.splitlines(keepends=True)


def read(folder, content=None, path="data.csv", model="partial_factor", **keys):
    if content is not None:
        (folder / path).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_samples(load_config(write_config(folder, model, data={"path": path, **keys}), {}))


def assert_clean(samples, table=TABLE):
    assert [*samples.X.index] == [*table.index]
    assert [*samples.X.columns] == [*table.columns[1:]]
    np.testing.assert_array_equal(samples.X, table.iloc[:, 1:])
    np.testing.assert_array_equal(samples.responses["y"], table["y"])


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def saved_array(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


ROWS = [
    ["sample", *TABLE],
    *TABLE.astype(object).where(TABLE.notna(), None).reset_index().to_numpy().tolist(),
]
R_TABLE = TABLE.to_csv(sep=" ", na_rep="NA", index_label=False)
SAME = {
    "plain": (CLEAN, {}),
    "byte-order mark and CRLF": ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
    "old Mac line ends": (CLEAN.replace("\n", "\r"), {}),
    "semicolons and decimal commas": (TABLE.to_csv(sep=";", decimal=","), {}),
    "quoted decimal commas": (TABLE.to_csv(decimal=","), {}),
    "R write.csv": (TABLE.to_csv(index_label="", na_rep="NA", quoting=csv.QUOTE_NONNUMERIC), {}),
    "R write.table": (R_TABLE, {}),
    "R write.table, tabs": (R_TABLE.replace(" ", "\t"), {"path": "data.txt"}),
    "gzipped TSV": (gzip.compress(TABLE.to_csv(sep="\t").encode()), {"path": "data.tsv.GZ"}),
    "title": ("Run 7 of March\n,,,,,,,\n" + CLEAN, {}),
    "Excel's separator line": ("sep=;\n" + TABLE.to_csv(sep=";"), {}),
    "empty rows": ("".join([*LINES[:3], "\n", "  \n", *LINES[3:], ",,,,,,,\n"]), {}),
    "trailing separators": (CLEAN.replace("\n", ",\n"), {}),
    "trailing separators below the header": (LINES[0] + "".join(LINES[1:]).replace("\n", ",\n"), {}),
    "spaces": (CLEAN.replace(",", " , "), {}),
    "decomposed accents": (unicodedata.normalize("NFD", CLEAN), {}),
    "typographic minus": (CLEAN.replace("-", "−"), {}),
    "Windows encoding": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "UTF-16": (TABLE.to_csv(sep="\t").encode("utf-16"), {"encoding": "utf-16"}),
    "details above": ('Operator,A\n"Date,today\n' + CLEAN, {"skip_rows": 2}),
    "units below": ("".join([LINES[0], ",g" * 7 + "\n", *LINES[1:]]), {"skip_rows": [2]}),
    "a code for gaps": (TABLE.to_csv(na_rep="-999.0"), {"missing": [-999]}),
    "samples in columns": (TABLE.T.to_csv(index_label="gene"), {"samples": "columns"}),
    "a description beside the genes": (
        TABLE.T.assign(description="a kinase").to_csv(),
        {"samples": "columns", "drop_samples": "description"},
    ),
    "dropped by pattern": (TABLE.assign(y_2=1.5, y_3="x").to_csv(), {"drop": "y*"}),
    "Parquet with an index": (TABLE.to_parquet(), {"path": "data.parquet"}),
    "Parquet with an id column": (TABLE.reset_index().to_parquet(), {"path": "data.parquet"}),
    "xlsx": (workbook(notes=[["Read me"]], data=[["Title"], [], *ROWS]), {"path": "data.xlsx"}),
    "xlsx, a chosen sheet": (workbook(raw=[[1, 2]], tidy=ROWS), {"path": "data.xlsx", "sheet": "tidy"}),
}
NUMBERED = TABLE.reset_index(drop=True)
TOTAL = pd.concat([TABLE, TABLE.sum().to_frame("Summe").T])
REFUSED = {
    "Windows encoding": (CLEAN.encode("cp1252"), {}, "data.encoding"),
    "details above": ("Operator,A\nDate,today\n" + CLEAN, {}, "skip_rows = 2"),
    "units below": ("".join([LINES[0], ",g" * 7 + "\n", *LINES[1:]]), {}, "row 2.*data.skip_rows"),
    "cut short": (CLEAN[:-20], {}, "Line 25 .* cells"),
    "cut short, gzipped": (gzip.compress(CLEAN.encode())[:-20], {"path": "data.csv.gz"}, "cut short"),
    "a stray separator": (CLEAN.replace("s05,", "s,05,"), {}, "Line 7 .* 9 cells"),
    "a stray word": (CLEAN.replace(",,", ",#DIV/0!,"), {}, "'c' has '#DIV/0!' in row 5.*data.missing"),
    "an underscore": (CLEAN.replace(",,", ",1_2,"), {}, "'1_2'"),
    "infinity": (CLEAN.replace(",,", ",Inf,"), {}, "'c' is infinite in row 5"),
    "a text column": (TABLE.assign(site="north").to_csv(), {}, "'site'.*data.covariates"),
    "both decimal marks": (TABLE.to_csv(sep=";", decimal=",", na_rep="1.234"), {}, "'1.234'.*data.decimal"),
    "thousands or decimals": ("y;a\n1,234;2\n2,500;7\n", {}, "'1,234'.*data.decimal"),
    "thousands points": ("y;a\n1.234;2\n2.500;7\n", {}, "'1.234'.*data.decimal"),
    "thousands points in the response alone": ("y\ta\n950\t0,5\n1.234\t7,25\n", {}, "'1.234'.*data.decimal"),
    "a repeated name": (CLEAN.replace(",b,", ",c,"), {}, "named 'c'"),
    "a misspelt response": (CLEAN, {"response": "Y1"}, "Did you mean 'y'"),
    "a misspelt drop": (CLEAN, {"drop": ["cafeine"]}, "data.drop.*'caféine'"),
    "two roles": (CLEAN, {"covariates": ["y"]}, "named twice"),
    "samples in columns": (TABLE.T.to_csv(), {}, "data.samples"),
    "no header": (NUMBERED.to_csv(header=False, index=False), {}, "data.header"),
    "no header, with ids": (TABLE.to_csv(header=False), {}, "data.header"),
    "a row count": (TABLE.assign(X=range(1, 25)).to_csv(), {}, "'X' looks like an id"),
    "a numeric id": (TABLE.assign(PatientID=[7, 3, 5] * 8).to_csv(), {}, "'PatientID' looks like an id"),
    "a leading code": (NUMBERED.set_axis(np.arange(24) ** 3 % 1009).to_csv(index_label="tube"), {}, "'tube'"),
    "units in the first column": (NUMBERED.rename("{} kg".format).to_csv(index_label="w"), {}, "units"),
    "a total": (TOTAL.to_csv(), {}, "'Summe' in row 26 looks like a summary"),
    "an average": (CLEAN + "Average" + ",1" * 7, {}, "data.drop_samples"),
    "an id as a covariate": (CLEAN, {"covariates": "sample"}, "too many to be levels"),
    "one class": (TABLE.assign(y="a").to_csv(), {"model": "partial_factor_classifier"}, "has 1"),
    "empty": ("", {}, "is empty"),
    "only a header": (LINES[0], {}, "no data"),
    "no file": (None, {}, "Cannot read"),
    "two sheets": (workbook(raw=ROWS, tidy=ROWS), {"path": "data.xlsx"}, "data.sheet"),
    "not a workbook": (CLEAN, {"path": "data.xlsx"}, "not a readable xlsx"),
    "not Parquet": (CLEAN, {"path": "data.parquet"}, "not a readable Parquet"),
    "a pickled array": (saved_array(np.array([[None]])), {"path": "data.npy"}, "not a readable .npy"),
    "an old workbook": (CLEAN, {"path": "data.xls"}, "Save it as"),
}


@pytest.mark.parametrize("name", SAME)
def test_ways_of_saving_give_the_clean_table(tmp_path, name):
    content, keys = SAME[name]
    samples = read(tmp_path, content, **keys)
    assert_clean(samples)
    assert samples.digest() == read(tmp_path, CLEAN).digest()


@pytest.mark.parametrize("name", REFUSED)
def test_a_doubtful_table_is_refused_with_its_cause(tmp_path, name):
    content, keys, message = REFUSED[name]
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content, **keys)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    seed=st.integers(0, 1000),
    separator=st.sampled_from(",;\t"),
    decimal=st.sampled_from(".,"),
    gap=st.sampled_from(["", "NA", "NaN"]),
    labels=st.lists(st.text('qé ,;"=', min_size=1, max_size=4), min_size=1, max_size=4),
    turned=st.booleans(),
)
def test_any_dialect_gives_back_every_bit(seed, separator, decimal, gap, labels, turned):
    rng = np.random.default_rng(seed)
    labels = ["y", *(f"q{label}{number}" for number, label in enumerate(labels))]
    values = rng.normal(size=(6, len(labels))) * 10.0 ** rng.integers(-20, 9, len(labels))
    values[rng.integers(6), rng.integers(len(labels))] = np.nan
    table = pd.DataFrame(values, TABLE.index[:6], labels)
    content = (table.T if turned else table).to_csv(sep=separator, decimal=decimal, na_rep=gap)
    with tempfile.TemporaryDirectory() as folder:
        assert_clean(read(Path(folder), content, samples="columns" if turned else "rows"), table)


def test_what_is_skipped_or_assumed_is_logged(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    read(tmp_path, "Title\n;;\n" + TABLE.to_csv(sep=";", decimal=","), drop="f")
    for note in (
        "empty rows: 2",
        "row 1, a title",
        "'sample' as the",
        "Dropping 'f'",
        "commas as",
        "1 of 120",
    ):
        assert note in caplog.text


@pytest.mark.parametrize("mark", ".,")
def test_the_predictors_settle_the_decimal_mark_of_the_response_and_covariates(tmp_path, mark):
    content = "y;pH;a\n1.234;7.125;0.5\n2.500;6.875;1.25\n".replace(".", mark)
    samples = read(tmp_path, content, covariates="pH")
    assert (samples.responses["y"].tolist(), samples.X["pH"].tolist()) == ([1.234, 2.5], [7.125, 6.875])


def test_tables_without_labels_go_by_position(tmp_path):
    for samples in (
        read(tmp_path, saved_array(TABLE.to_numpy()), "data.npy", response=0),
        read(tmp_path, saved_array(TABLE.to_numpy().T), "data.npy", response=0, samples="columns"),
        read(tmp_path, TABLE.to_csv(header=False, index=False), response=0, header=False),
    ):
        assert [*samples.X] == [*"123456"]
        np.testing.assert_array_equal(samples.X, TABLE.iloc[:, 1:])


def test_ids_and_wavelengths_keep_their_spelling(tmp_path):
    samples = read(tmp_path, "id,y,900.50,901\n007,1,2,3\nNA,4,5,7\n1e3,2,0,1\n", id="id")
    assert ([*samples.X.index], [*samples.X]) == (["007", "NA", "1e3"], ["900.50", "901"])
    large = NUMBERED.assign(id=2**60 + np.arange(24)).to_parquet()
    assert read(tmp_path, large, "data.parquet", id="id").X.index[1] == str(2**60 + 1)


@pytest.mark.parametrize(("name", "pattern"), [("sample_id", "7{}"), ("day", "{:02d}.01.2020")])
def test_id_numbers_and_dates_are_taken_as_ids(tmp_path, name, pattern):
    table = TABLE.set_axis(pd.Index([pattern.format(number + 1) for number in range(24)], name=name))
    assert_clean(read(tmp_path, table.to_csv()), table)


def test_keep_confirms_a_predictor_that_looks_like_an_id(tmp_path):
    assert read(tmp_path, TABLE.assign(day=range(24)).to_csv(), keep="day").X["day"].tolist() == [*range(24)]


def test_text_covariates_become_categories_and_numeric_classes_stay_numbers(tmp_path):
    table = TABLE.assign(y=[10, 2, None] * 8, batch=[*"ABC"] * 8, age=[40, 50] * 12)
    samples = read(tmp_path, table.to_csv(), model="partial_factor_classifier", covariates=["batch", "age"])
    assert samples.covariates == ["batch", "age"] and samples.X["batch"].dtype == "category"
    assert samples.X[samples.covariates][:3].to_numpy().tolist() == [["A", 40], ["B", 50], ["C", 40]]
    assert samples.responses["y"][:3].tolist() == [10, 2, None]


def test_users_text_cannot_become_a_formula():
    table = pd.DataFrame(
        {"=1+1": [-1.5] * 4, "class": ["@a", " =b", "x;=c", "-7"]}, ["+x", "-y", "\tz", "ok"]
    )
    header, *rows = csv.reader(io.StringIO(csv_text(table.rename_axis("=id"))))
    assert header == ["'=id", "'=1+1", "class"]
    assert rows == [
        ["'+x", "-1.5", "'@a"],
        ["'-y", "-1.5", "' =b"],
        ["'\tz", "-1.5", "x;=c"],
        ["ok", "-1.5", "-7"],
    ]
    assert '"x;=c"' in csv_text(table)
