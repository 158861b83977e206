"""A covariance in ``pfr run``: weights, evaluation in the order of time, and hosts with their own columns."""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from pfr_numpyro import FactorCovariance, load
from pfr_numpyro.cli import own_columns
from pfr_numpyro.cli.config_file import load_config
from pfr_numpyro.cli.plan import make_plan
from pfr_numpyro.cli.samples import read_samples
from pfr_numpyro.run.hosts import Hosts
from tests import test_cli_run
from tests.test_cli_run import SHORT, TABLE, configure, pfr, project, record, table, two_hosts  # noqa: F401

DATED = TABLE.set_axis(pd.Index(pd.date_range("2024-01-01", periods=24).strftime("%F"), name="date"))
MODE = {"method": "map", "n_factors": 1}
# The results take longer to write than JAX lets one process wait for another at the end.
SLOW_WRITER = """
import time
from pfr_numpyro.cli import folder, main
publish = folder.OutputFolder.publish
folder.OutputFolder.publish = lambda self: (time.sleep(25), publish(self))
main()
"""


def configure_covariance(data, **sections):
    return configure(model="factor_covariance", data={"response": None} | data, **sections)


def splits(path):
    config = load_config(path, {})
    found = make_plan(config, read_samples(config)).targets[0].splits
    return [[(rows[0], rows[-1]) for rows in (split.train, split.test)] for split in found]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"test_fraction": 0.25}, [[(0, 17), (18, 23)]]),
        ({"folds": 2}, [[(0, 7), (8, 15)], [(0, 15), (16, 23)]]),
        ({"folds": 2, "window": 15}, [[(1, 15), (16, 19)], [(5, 19), (20, 23)]]),
    ],
)
def test_an_ordered_evaluation_fits_only_earlier_rows(keys, expected):
    assert splits(configure(evaluation={"ordered": True, **keys})) == expected


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"evaluation": {"folds": 2, "ordered": True}}, "dates that rise"),
        ({"estimator": {"half_life": 9}}, "dates that rise"),
        ({"estimator": {"half_life": 9}, "evaluation": {"folds": 2}}, "set evaluation.ordered"),
        ({"evaluation": {"folds": 2, "window": 9}}, "needs ordered"),
    ],
)
def test_rows_out_of_order_are_refused(sections, message):
    DATED[::-1].to_csv("data.csv")
    configure_covariance({}, **sections)
    assert message in pfr("run config.toml", code=2).stderr


def test_a_backtest_with_weights_gives_the_estimators_densities():
    X, weights = DATED.drop(columns="y"), np.tile([1, 1.1], 12)
    X.assign(w=weights).to_csv("data.csv")
    evaluation = {"ordered": True, "folds": 2, "window": 18}
    configure_covariance({"sample_weight": "w"}, estimator=MODE, evaluation=evaluation)
    pfr("run config.toml")
    last = FactorCovariance(**MODE).fit(X[3:21], sample_weight=weights[3:21])
    np.testing.assert_allclose(table("out/held_out.csv")["log_density"][-3:], last.score_samples(X[21:]))
    np.testing.assert_allclose(table("out/samples.csv")["weight"], weights / weights.mean())


@pytest.mark.parametrize(
    ("save", "data"),
    [
        (DATED.to_parquet, {"path": "data.parquet", "drop": ["y", "e"], "keep": "b"}),
        (DATED.reset_index().to_parquet, {"path": "data.parquet", "sample_weight": "f"}),
        (lambda path: np.save(path, DATED), {"path": "data.npy", "drop": 5}),
        (lambda path: np.save(path, DATED.T), {"path": "data.npy", "samples": "columns"}),
    ],
)
def test_the_processes_shares_make_up_the_table(save, data):
    save(data["path"])
    config = load_config(configure_covariance(data), {})
    whole, shares = read_samples(config), []
    for place in range(2):
        part, roles = own_columns._own_table(config, Hosts(place, 2))
        assert len(part.labels) <= 6
        shares.append(read_samples(config.model_copy(update={"data": roles}), part))
        np.testing.assert_equal(shares[-1].weights, whole.weights)
    pd.testing.assert_frame_equal(pd.concat([share.X for share in shares], axis=1), whole.X)


@pytest.mark.slow
def test_two_hosts_read_their_own_columns_and_wait_for_a_slow_writer():
    DATED.to_parquet("data.parquet")
    estimator = SHORT | {"n_factors": 1, "n_shards": 2, "num_chains": 1}
    sections = {"compute": {"device": "cpu"}, "distributed": {"shutdown_timeout_seconds": 15}}
    configure_covariance({"path": "data.parquet"}, estimator=estimator, **sections)
    with (
        mock.patch.object(test_cli_run, "PFR", [sys.executable, "-c", SLOW_WRITER]),
        two_hosts() as processes,
    ):
        assert "Read 24 samples of 3 features" in (log := processes[1].stderr.read()), log
        assert Path("out/run.json").exists(), log
        assert [process.wait(600) for process in processes] == [0, 0]
    assert [*load("out/model.nc").feature_names_in_] == [*DATED]
    assert record()["n_features"] == 7
    assert table("out/samples.csv").index.equals(DATED.index)
