"""Held-out scores that can be compared."""

from pathlib import Path

import numpy as np
import pytest

from pfr_numpyro.cli.config import Report
from pfr_numpyro.cli.models import Covariance
from pfr_numpyro.cli.summary import summary


@pytest.mark.parametrize("name", ["independent", "ledoit_wolf"])
def test_the_covariance_baselines_leave_out_a_constant_column_as_the_model_does(name):
    X = np.random.default_rng(0).normal(size=(30, 4))
    padded = np.column_stack([X, np.full(30, 0.1)])
    assert padded[:24].std(axis=0)[-1] > 0
    plain, found = (Covariance(Report()).baselines(rows[:24], None, None, rows[24:]) for rows in (X, padded))
    np.testing.assert_allclose(found[name], plain[name])


def test_the_summary_tells_large_negative_scores_apart():
    scores = {"ours": {"mean_log_density": -28391.4}, "theirs": {"mean_log_density": -28394.2}}
    result = {"response": None, "n_factors": 2, "diagnostics": {"entries": {"r_hat": None}}, "warnings": []}
    result["evaluation"] = {"n_samples": 5, "scores": scores}
    text = summary({"n_samples": 20, "n_features": 20_000, "results": [result]}, Path("out"))
    assert "-28391" in text and "-28394" in text
