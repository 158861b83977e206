"""Files of every released format still open, and give the answers that they gave.

``python -m tests.test_saved_files`` adds the current format's files. Never replace older ones.
"""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pfr_numpyro import FactorCovariance, PartialFactorClassifier, PartialFactorRegressor, load
from pfr_numpyro.estimators.storage import FORMAT_VERSION
from tests.regression_support import curved_spectra, problem

FOLDER = Path(__file__).parent / "saved"
NEW = pd.DataFrame([[0.5, -1.0, 2.0, 0.0, 1.0], [1.5, np.nan, -0.5, 0.3, -2.0]], columns=list("abcde"))
METHODS = ("predict_interval", "predict_proba", "score_samples", "transform")
ATTRIBUTES = ("coef_", "inclusion_probability_", "covariance_", "loadings_")
SHORT = {"num_warmup": 50, "num_samples": 8, "num_chains": 2, "random_state": 0}
KINDS = {
    "regressor": PartialFactorRegressor(covariates=["e"], **SHORT),
    "sparse_classifier": PartialFactorClassifier(sparse=True, **SHORT),
    "covariance": FactorCovariance(n_shards=2, **SHORT),
}


WILD = NEW.assign(b=-999.0)


def answers(model):
    found = {name: getattr(model, name)(NEW) for name in METHODS if hasattr(model, name)}
    found |= {name: getattr(model, name) for name in ATTRIBUTES if hasattr(model, name)}
    if hasattr(model, "coef_"):
        found["wild"] = getattr(model, "predict_interval", getattr(model, "predict_proba", None))(WILD)
    if "training" in model.idata_.children:
        found["training"] = model.training_outliers().select_dtypes(["number", "bool"]).astype(float)
    return {
        name: np.asarray(value).tolist() for name, value in (found | {"sd": model.summary()["sd"]}).items()
    }


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("kind", KINDS)
def test_a_released_file_gives_its_answers(kind, version):
    path = FOLDER / f"{kind}_{version}.nc"
    found = answers(load(path))
    for name, expected in json.loads(path.with_suffix(".json").read_text()).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-4, atol=1e-5, err_msg=name)


def nonlinear_answers(model):
    new = curved_spectra(3, seed=1, p=16)[0]
    new.iloc[1, 4:9] = np.nan
    found = {"mean": model.predict(new), "interval": model.predict_interval(new), "coef_": model.coef_}
    return {
        name: np.asarray(value).tolist() for name, value in (found | {"shares": model.term_shares()}).items()
    }


@pytest.mark.parametrize("version", range(3, FORMAT_VERSION + 1))
def test_a_released_nonlinear_model_of_spectra_gives_its_answers(version):
    path = FOLDER / f"nonlinear_{version}.nc"
    found = nonlinear_answers(model := load(path))
    assert model.spectrum_ == [("nm1100", "nm1130")] and model.nonlinear is True
    for name, expected in json.loads(path.with_suffix(".json").read_text()).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-4, atol=1e-5, err_msg=name)


JOINT = {"responses": PartialFactorRegressor, "classes": PartialFactorClassifier}


def joint_answers(model):
    new = problem()[2][:2]
    new.iloc[1, :5] = np.nan
    predict = getattr(model, "predict_interval", getattr(model, "predict_proba", None))
    return {"predicted": predict(new).tolist(), "coef_": model.coef_[:, :3].tolist()}


@pytest.mark.parametrize("version", range(3, FORMAT_VERSION + 1))
@pytest.mark.parametrize("kind", JOINT)
def test_a_released_joint_fit_gives_its_answers(kind, version):
    path = FOLDER / f"{kind}_{version}.nc"
    found = joint_answers(load(path))
    for name, expected in json.loads(path.with_suffix(".json").read_text()).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-4, atol=1e-5, err_msg=name)


def test_a_file_of_format_2_has_no_spectrum_and_no_shares():
    model = load(FOLDER / "regressor_2.nc")
    assert (model.spectrum, model.nonlinear, model.spectrum_) == (False, False, [])
    html = model._repr_mimebundle_()["text/html"]
    assert "strongest coefficients" in html and "share" not in html
    with pytest.raises(ValueError, match="before format 3"):
        model.term_shares()


def test_a_file_of_format_1_is_a_plain_unguarded_fit():
    model = load(FOLDER / "regressor_1.nc")
    assert model.robust is False
    np.testing.assert_allclose(model.predict(WILD), WILD @ model.coef_ + model.intercept_)
    with pytest.raises(ValueError, match="format 1"):
        model.training_outliers()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    X = pd.DataFrame(2 * rng.normal(size=(30, 1)) + rng.normal(size=(30, 5)), columns=NEW.columns)
    for kind, model in KINDS.items():
        path = FOLDER / f"{kind}_{FORMAT_VERSION}.nc"
        if not path.exists():
            y = X["a"] + rng.normal(size=30)
            rows, spoiled = [*range(30), 0], X.assign(c=X["c"].mask(X.index == 3, -999))
            table, y = (X, y) if kind == "covariance" else (spoiled.iloc[rows], y.iloc[rows])
            model.fit(table, y > 0 if "classifier" in kind else y).save(path)
            path.with_suffix(".json").write_text(json.dumps(answers(model)) + "\n")
    if not (path := FOLDER / f"nonlinear_{FORMAT_VERSION}.nc").exists():
        X, linear, curved = curved_spectra(20, p=16)
        model = PartialFactorRegressor(3, spectrum=True, nonlinear=True, **SHORT)
        model.fit(X, linear + curved + 0.2 * rng.normal(size=20)).save(path)
        path.with_suffix(".json").write_text(json.dumps(nonlinear_answers(model)) + "\n")
    X, y = problem()[:2]
    targets = {
        "responses": pd.DataFrame({"fat": y, "ash": X["x5"].mask(X.index < 4) - y}),
        "classes": pd.qcut(y, 3, labels=["low", "middle", "high"]).astype(str),
    }
    for kind, estimator in JOINT.items():
        if not (path := FOLDER / f"{kind}_{FORMAT_VERSION}.nc").exists():
            (model := estimator(2, **SHORT)).fit(X, targets[kind]).save(path)
            path.with_suffix(".json").write_text(json.dumps(joint_answers(model)) + "\n")
