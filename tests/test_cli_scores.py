"""Held-out scores that can be compared."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pfr_numpyro.cli.config import Report
from pfr_numpyro.cli.models import Covariance, Regression
from pfr_numpyro.cli.summary import summary
from pfr_numpyro.estimators.baselines import fit_lasso


@pytest.mark.parametrize("name", ["independent", "ledoit_wolf"])
def test_the_covariance_baselines_leave_out_a_constant_column_as_the_model_does(name):
    X = np.random.default_rng(0).normal(size=(30, 4))
    padded = np.column_stack([X, np.full(30, 0.1)])
    assert padded[:24].std(axis=0)[-1] > 0
    plain, found = (Covariance(Report()).baselines(rows[:24], None, None, rows[24:]) for rows in (X, padded))
    np.testing.assert_allclose(found[name], plain[name])


def test_every_regression_method_gets_the_chemometric_scores_of_the_pooled_folds():
    observed, errors = np.array([0.0, 4, 8]), np.array([1.0, 2, 3])
    held_out = pd.DataFrame({"fold": [1, 1, 2], "observed": observed, "lower": 1, "upper": 9})
    held_out = held_out.assign(predicted=observed + errors, lasso=observed - 2 * errors)
    scores = Regression(Report()).scores(held_out, ["lasso"])
    assert [*scores] == ["rmse", "mse", "r2", "coverage", "rmsep", "bias", "sep", "rpd"]
    np.testing.assert_allclose(
        scores.loc[["partial_factor", "lasso"], "rmsep":],
        [[np.sqrt(14 / 3), 2, 1, 4], [np.sqrt(56 / 3), -4, 2, 2]],
    )


def test_the_lasso_is_a_baseline_and_is_tuned_with_the_groups():
    rng, groups = np.random.default_rng(0), np.arange(30) // 3
    X, y, new = rng.normal(size=(10, 20))[groups], rng.normal(size=10)[groups], rng.normal(size=(5, 20))
    found = Regression(Report()).baselines(X, y, groups, new)
    assert [*found] == ["pls", "ridge", "lasso"]
    np.testing.assert_allclose(found["lasso"], fit_lasso(X, y, groups).predict(new))
    assert not np.allclose(found["lasso"], fit_lasso(X, y).predict(new))


def test_the_summary_tells_large_negative_scores_apart():
    scores = {"ours": {"mean_log_density": -28391.4}, "theirs": {"mean_log_density": -28394.2}}
    result = {"response": None, "n_factors": 2, "diagnostics": {"entries": {"r_hat": None}}, "warnings": []}
    result["evaluation"] = {"n_samples": 5, "scores": scores}
    text = summary({"n_samples": 20, "n_features": 20_000, "results": [result]}, Path("out"))
    assert "-28391" in text and "-28394" in text
