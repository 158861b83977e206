"""Raw files in, through steps and text covariates, and predictions out."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from pfr_numpyro import load
from pfr_numpyro.cli import compute
from pfr_numpyro.cli.app import app
from tests.regression_support import short_fit
from tests.test_preprocessed_fits import NEW, STEPS, X, y

# These share the compiled program of the fits in Python.
SETTINGS = {"n_factors": 2, "num_samples": 200, "preprocess": STEPS}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(compute, "_use_cache", lambda cache: None)


def pfr(arguments, code=0):
    result = CliRunner().invoke(app, arguments.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def predictions(arguments):
    return pd.read_csv(io.StringIO(pfr(f"predict {arguments}").stdout), index_col=0)


@pytest.mark.parametrize(
    "levels",
    [["a", "NA", "c "], [3, 10, 2], pd.date_range("2020", periods=3).tolist()],
    ids=["words", "numbers", "dates"],
)
def test_predict_takes_a_raw_file_and_gives_the_answers_first(levels):
    def relabelled(table):
        return table.assign(site=table["site"].map(dict(zip("abc", levels, strict=True))).astype("category"))

    model, new = short_fit(relabelled(X), y, covariates=["site"], **SETTINGS), relabelled(NEW[:3])
    model.save("saved.nc")
    new.iloc[:, ::-1].to_csv("new.csv", sep=";", decimal=",")
    found, whole = predictions("saved.nc new.csv"), predictions("saved.nc new.csv --scores")
    assert found.columns[:5].tolist() == ["predicted", "lower", "upper", "outlier", "sd"]
    np.testing.assert_allclose(found[["lower", "upper"]], model.predict_interval(new))
    pd.testing.assert_frame_equal(whole.iloc[:, :-2], found)
    np.testing.assert_allclose(whole[["factor0", "factor1"]], model.transform(new))
    for site, message in (("77", "The covariate 'site' has"), (None, "has NaN")):
        new.assign(site=site).to_csv("new.csv")
        assert message in pfr("predict saved.nc new.csv", code=2).stderr


def test_predict_codes_the_text_covariates_of_an_earlier_run():
    model = load(Path(__file__).parent / "saved" / "regressor_2.nc")
    model = model._adopt(model.idata_, pd.Index([*"abcd", "site=south"]))
    model.idata_.attrs["table"] = json.dumps({"layout": {}, "levels": {"site": ["north", "south"]}})
    model.save("saved.nc")
    new = pd.DataFrame([[0.5, -1, 2, 0], [1.5, 1, -0.5, 0.3]], columns=[*"abcd"])
    new.assign(site=["south", "north"]).to_csv("new.csv")
    expected = model.predict(new.assign(**{"site=south": [1, 0]}))
    np.testing.assert_allclose(predictions("saved.nc new.csv")["predicted"], expected)
