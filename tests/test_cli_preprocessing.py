"""Raw files in, through steps and text covariates, and predictions out."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from typer.testing import CliRunner

from pfr_numpyro import load
from pfr_numpyro.cli import compute
from pfr_numpyro.cli.app import app
from pfr_numpyro.cli.config_file import load_config
from pfr_numpyro.cli.evaluation import _with_seen_levels
from pfr_numpyro.cli.plan import make_plan
from pfr_numpyro.cli.samples import read_samples
from pfr_numpyro.estimators.baselines import fit_ridge
from pfr_numpyro.estimators.features import fit_features
from pfr_numpyro.estimators.inputs import read_table
from pfr_numpyro.estimators.labels import encode_labels
from pfr_numpyro.estimators.steps import read_steps
from tests.regression_support import short_fit
from tests.test_preprocessed_fits import NEW, NEW_Y, STEPS, X, y

CONFIG = """
model = "partial_factor"
output = "out"
[data]
path = "data.csv"
response = "y"
covariates = "site"
[estimator]
preprocess = [{ range = [1104, 1198] }, "msc", { savgol = { window = 5 } }]
n_factors = 2
num_warmup = 50
num_samples = 200
num_chains = 2
random_state = 0
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(compute, "_use_cache", lambda cache: None)


@pytest.fixture(scope="module")
def model():
    return short_fit(X, y, n_factors=2, preprocess=STEPS, covariates=["site"], num_samples=200)


def pfr(arguments, code=0):
    result = CliRunner().invoke(app, arguments.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def configure(table, more=""):
    table.to_csv("data.csv")
    Path("config.toml").write_text(CONFIG + more)


def predictions(arguments):
    return pd.read_csv(io.StringIO(pfr(f"predict {arguments}").stdout), index_col=0)


def test_a_run_preprocesses_as_python_does_for_the_model_and_the_baselines(model):
    configure(X.assign(y=y), "[evaluation]\ntest_fraction = 0.05\n[report]\nband_effects = [[1110, 1140]]")
    assert "msc then savgol; 49 columns kept; site coded against a" in pfr("run config.toml").stdout
    new = NEW.rename(columns=str)
    np.testing.assert_allclose(load("out/model.nc").predict(new), model.predict(NEW), atol=1e-6)
    bands = pd.read_csv("out/band_effects.csv", index_col=[0, 1])
    pd.testing.assert_frame_equal(bands, model.band_effects([(1110, 1140)]), rtol=1e-3)
    defining = pd.read_csv("out/defining_columns.csv", index_col=[0, 1])
    assert defining["feature"].tolist() == model.defining_columns()["feature"].tolist()
    held_out = pd.read_csv("out/held_out.csv", index_col=0)
    train = ~X.index.isin(held_out.index)
    learned = fit_features(X[train], ["site"], read_steps(STEPS), True)[0]
    features = learned.apply(read_table(X, recode=learned.number_levels)).table.values
    np.testing.assert_allclose(
        held_out["ridge"], fit_ridge(features[train], y[train]).predict(features[~train])
    )


def test_a_level_that_only_held_out_rows_have_is_scored_as_the_commonest(caplog):
    table = pd.DataFrame({"site": pd.Categorical([*"abbcac"]), "x": 1.0}, [*"sssttt"])
    assert _with_seen_levels(table, np.arange(3))["site"].tolist() == [*"abbbab"]
    assert table["site"].tolist() == [*"abbcac"] and "No training row has 'c'" in caplog.text


def test_scans_that_only_preprocessing_shows_to_be_repeats_stay_together():
    rows, rng = np.arange(len(NEW)).repeat(2), np.random.default_rng(0)
    spectra = NEW.iloc[rows, 1:].to_numpy()
    scans = spectra * rng.uniform(0.5, 1.5, (len(rows), 1)) + rng.normal(0, 1e-5, spectra.shape)
    table = pd.DataFrame(scans, columns=NEW.columns[1:]).assign(site="a", y=NEW_Y.round(0)[rows])
    configure(table, "[evaluation]\nfolds = 3")
    config = load_config(Path("config.toml"), {})
    for split in make_plan(config, read_samples(config)).targets[0].splits:
        assert not set(rows[split.train]) & set(rows[split.test])


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("estimator.preprocess=snv", 'such as ["snv", { savgol = {'),
        ("estimator.preprocess=[{savgol={window=4}}]", "window must be an odd number"),
        ("estimator.preprocess=[{range=[1,2]}]", "No predictor lies in the band (1, 2)"),
        ("report.band_effects=[[1100,1102]]", "They run from '1104' to '1198'"),
        ("report.band_effects=[1110,1140]", "report.band_effects: 1110 should be a valid list"),
    ],
)
def test_bad_steps_and_bands_are_refused_before_anything_is_written(assignment, message):
    configure(X.assign(y=y))
    assert message in pfr(f"run config.toml --set {assignment}", code=2).stderr
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "levels",
    [["a", "NA", "c "], [3, 10, 2], pd.date_range("2020", periods=3).tolist()],
    ids=["words", "numbers", "dates"],
)
def test_predict_takes_a_raw_file_and_gives_the_answers_first(model, levels):
    tree, new = model.idata_.copy(), NEW[:3].assign(site=levels)
    tree["preprocessing"].attrs["levels_0"] = encode_labels(levels)
    model = clone(model)._adopt(tree, X.columns)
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
