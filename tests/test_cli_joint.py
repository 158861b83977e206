"""``pfr`` with several responses, or several classes."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from pfr_numpyro import load
from pfr_numpyro.cli.config_file import load_config
from pfr_numpyro.cli.plan import make_plan
from pfr_numpyro.cli.samples import read_samples
from tests.test_cli_run import (  # noqa: F401  (project is a fixture)
    TABLE,
    configure,
    interrupted_run,
    pfr,
    project,
    record,
    table,
)

ROW = np.arange(len(TABLE))
PAIR = TABLE.assign(**{"../z": (-TABLE["y"]).where(ROW % 4 > 0)})
LISTED = {"response": ["y", "../z"]}
CLASSIFIER = "partial_factor_classifier"


def test_listed_responses_share_a_fit_and_each_keeps_its_folder():
    PAIR.to_csv("data.csv")
    configure(data=LISTED, evaluation={"test_fraction": 0.15, "baselines": False, "random_state": 1})
    pfr("check config.toml")
    interrupted_run()
    assert "share one fit" in pfr("run config.toml").stdout
    assert [result["response"] for result in record()["results"]] == LISTED["response"]
    assert table("out/residual_correlations.csv").loc["y", "../z"] < -0.99

    pfr("predict out/model.nc data.csv --output both.csv")
    pfr("predict out/___z/model.nc data.csv --output z.csv")
    both, own = table("both.csv"), table("z.csv")
    assert [*both][:4] == ["predicted_y", "lower_y", "upper_y", "predicted_../z"]
    np.testing.assert_allclose(both["upper_../z"], own["upper"])
    np.testing.assert_allclose(table("out/y/samples.csv")["predicted"], both["predicted_y"])
    np.testing.assert_allclose(table("out/___z/coefficients.csv")["mean"], load("out/model.nc").coef_[1])
    held_out = [table(f"out/{name}/held_out.csv") for name in ("y", "___z")]
    assert held_out[1].index.equals(held_out[0].index[PAIR["../z"][held_out[0].index].notna()])
    assert table("out/___z/evaluation.csv").notna().all(axis=None)
    assert "already holds" in pfr("run config.toml --set data.joint=false", code=2).stderr


@pytest.mark.parametrize(
    "sections",
    [
        {"data": {"joint": False}},
        {"estimator": {"sparse": True}},
        {"estimator": {"prior": "paper"}},
        {"data": {"covariates": "site", "drop": []}},
    ],
)
def test_responses_that_cannot_share_a_fit_get_one_each(sections):
    PAIR.assign(site=np.where(ROW % 4 > 0, "A", "B")).to_csv("data.csv")
    sections = sections | {"data": LISTED | {"drop": "site"} | sections.get("data", {})}
    config = load_config(configure(**sections), {})
    plan = make_plan(config, read_samples(config))
    assert [target.y.name for target in plan.targets] == LISTED["response"]
    assert "model.nc" not in plan.result_names()


def test_several_classes_are_scored_beside_multinomial_ridge():
    labels = pd.qcut(TABLE["y"], 3, labels=[10, 2, 7])
    TABLE.assign(y=labels).to_csv("data.csv")
    configure(model=CLASSIFIER, evaluation={"test_fraction": 0.125})
    assert "7: direct" in pfr("run config.toml").stdout
    held_out, scores = table("out/held_out.csv"), table("out/evaluation.csv")
    for method, prefix in {CLASSIFIER: "probability", "logistic_ridge": "logistic_ridge"}.items():
        found = held_out["observed"], held_out[[f"{prefix}_{label}" for label in (2, 7, 10)]]
        expected = {
            "brier": metrics.brier_score_loss(*found, scale_by_half=True),
            "log_loss": metrics.log_loss(*found),
            "auc": metrics.roc_auc_score(*found, multi_class="ovr"),
        }
        assert scores.loc[method, [*expected]].to_dict() == pytest.approx(expected)
    assert pd.read_csv("out/coefficients.csv").iloc[6, :2].tolist() == [7, "caféine"]
    pfr("predict out/model.nc data.csv --output new.csv")
    np.testing.assert_allclose(table("new.csv").filter(like="probability").sum(axis=1), 1)


def test_a_class_in_two_spellings_is_refused():
    TABLE.assign(y=["case", "control", "Case"] * 8).to_csv("data.csv")
    configure(model=CLASSIFIER)
    assert "letter case" in pfr("check config.toml", code=2).stderr
    assert not Path("out").exists()
