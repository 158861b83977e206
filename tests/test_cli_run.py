import errno
import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats
from typer.testing import CliRunner

from pfr_numpyro import PartialFactorRegressor, load
from pfr_numpyro.cli import compute
from pfr_numpyro.cli.app import app
from pfr_numpyro.cli.config_file import load_config
from pfr_numpyro.cli.folder import OutputFolder
from pfr_numpyro.cli.plan import make_plan
from pfr_numpyro.cli.samples import read_samples
from pfr_numpyro.errors import SamplingError
from pfr_numpyro.estimators.baselines import fit_ridge
from pfr_numpyro.run import runner
from tests.cli_support import PFR, sample_table, write_config
from tests.test_checkpoints import break_after

TABLE = sample_table()
# Three factors is the automatic choice for this table, so default runs share the compiled program.
SHORT = {"n_factors": 3, "num_warmup": 50, "num_samples": 50, "num_chains": 2, "random_state": 1}
FULL_DISK = OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Work in a folder with a table and a short run's config, and keep the suite's compilation cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(compute, "_use_cache", lambda cache: None)
    TABLE.to_csv("data.csv")
    configure()


def configure(**sections):
    return write_config(Path(), **{"estimator": SHORT, "compute": {"checkpoint_seconds": 0}, **sections})


def pfr(arguments, code=0):
    result = CliRunner().invoke(app, arguments.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def table(path):
    return pd.read_csv(path, index_col=0)


def record(folder="out"):
    return json.loads(Path(folder, "run.json").read_text(encoding="utf-8"))


def contents(folder="out"):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.csv")}


def interrupted_run(arguments="run config.toml", chunks=3):
    with pytest.MonkeyPatch.context() as patch:
        break_after(patch, runner, "advance", chunks, FULL_DISK)
        assert "same command resumes" in pfr(arguments, code=1).stderr


def test_the_least_config_gives_what_python_gives():
    write_config(Path())
    output = pfr("run config.toml")
    fitted = PartialFactorRegressor(random_state=record()["seed"]).fit(TABLE.iloc[:, 1:], TABLE["y"])
    np.testing.assert_array_equal(
        load("out/model.nc").idata_.posterior["beta"], fitted.idata_.posterior["beta"]
    )
    np.testing.assert_allclose(table("out/coefficients.csv").loc[TABLE.columns[1:], "mean"], fitted.coef_)
    assert record()["config"]["estimator"]["num_samples"] == fitted.num_samples
    assert sorted(record()["files"]) == sorted(
        {path.name for path in Path("out").glob("[!.]*")} - {"run.json"}
    )
    assert "\x1b" not in output.output and "\r" not in output.output


def test_check_samples_nothing_and_refuses_what_the_estimator_would(monkeypatch):
    break_after(monkeypatch, runner, "_run_groups", 0, AssertionError("sampled"))
    assert "GiB is free" in pfr("check config.toml").stdout
    TABLE.assign(y=np.nan).to_csv("data.csv")
    pfr("check config.toml", code=2)
    assert not Path("out").exists()


def test_held_out_answers_come_from_fits_that_never_saw_their_group():
    TABLE.assign(site=[*"AABB"] * 6).to_csv("data.csv")
    configure(evaluation={"folds": 2, "groups": "site"})
    assert "ridge" in pfr("run config.toml").stdout
    held_out, X, y = table("out/held_out.csv"), TABLE.iloc[:, 1:], TABLE["y"]
    in_a = np.arange(24) % 4 < 2
    fitted = PartialFactorRegressor(**SHORT)
    with pytest.warns(UserWarning, match="not converged"):
        fitted.fit(X[~in_a], y[~in_a])
    np.testing.assert_allclose(held_out["predicted"][in_a], fitted.predict(X[in_a]))
    np.testing.assert_allclose(held_out["ridge"][in_a], fit_ridge(X[~in_a], y[~in_a]).predict(X[in_a]))
    assert table("out/evaluation.csv").loc["pls", "mse"] == pytest.approx(np.mean((held_out["pls"] - y) ** 2))


def test_replicates_stay_together_and_unlabelled_samples_are_never_tested():
    data = TABLE.set_axis(TABLE.index[np.arange(24) // 2]).rename_axis("")
    data.iloc[[0, 2, 3], 0] = np.nan
    data.to_csv("data.csv")
    config = load_config(configure(evaluation={"folds": 3}), {})
    splits = make_plan(config, read_samples(config)).targets[0].splits
    assert sorted(np.concatenate([split.test for split in splits])) == [1, *range(4, 24)]
    for split in splits:
        assert not set(split.train // 2) & set(split.test // 2)
        assert {2, 3} <= set(split.train)


def test_each_of_separate_fits_gets_its_own_folder():
    TABLE.assign(**{"../z": -TABLE["y"]}).to_csv("data.csv")
    configure(data={"response": ["y", "../z"], "joint": False})
    pfr("run config.toml")
    first, second = (table(f"out/{name}/samples.csv")["predicted"] for name in ("y", "___z"))
    assert first.corr(second) < -0.99


def as_predicted(columns):
    return (
        table("out/samples.csv")
        .drop(columns="outlier")
        .rename(columns={"unlike_the_others": "outlier"})[columns]
    )


def test_predict_finds_columns_by_name_in_any_format():
    pfr("run config.toml")
    TABLE.iloc[:5, :0:-1].assign(note="x").reset_index().to_excel("new.xlsx", index=False)
    answers = table(io.StringIO(pfr("predict out/model.nc new.xlsx").stdout))
    pd.testing.assert_frame_equal(answers, as_predicted(answers.columns)[:5])
    pfr("predict out/model.nc data.csv -o wide.csv --set report.interval=0.99")
    assert (table("wide.csv")["upper"][:5] > answers["upper"]).all()
    assert "exists" in pfr("predict out/model.nc data.csv -o wide.csv", code=2).stderr
    assert "replace the input" in pfr("predict out/model.nc data.csv -o data.csv --overwrite", code=2).stderr
    TABLE.drop(columns="d").to_csv("new.csv")
    assert "uses: 'd'" in pfr("predict out/model.nc new.csv", code=2).stderr
    assert "netCDF" in pfr("predict data.csv data.csv", code=2).stderr


@pytest.mark.filterwarnings("ignore:The chains")
@pytest.mark.parametrize("labels", [None, range(900, 906)])
def test_predict_serves_a_model_saved_from_python(labels):
    X = TABLE.iloc[:, 1:].to_numpy()
    frame = pd.DataFrame(X, columns=labels)
    fitted = PartialFactorRegressor(**SHORT).fit(X if labels is None else frame, TABLE["y"].to_numpy())
    fitted.save("saved.nc")
    frame.to_csv("new.csv", index=False)
    answers = table(io.StringIO(pfr("predict saved.nc new.csv").stdout))
    np.testing.assert_allclose(answers["predicted"], fitted.predict(X if labels is None else frame))


def test_finished_results_are_replaced_only_when_asked_and_only_by_finished_ones():
    pfr("run config.toml")
    before, first = contents(), record()
    assert "already finished" in pfr("run config.toml").stderr
    assert "estimator.random_state (1, now 2)" in pfr("run config.toml --seed 2", code=2).stderr
    interrupted_run("run config.toml --seed 2 --overwrite")
    assert (contents(), record()) == (before, first)
    Path("out/notes.txt").write_text("mine")
    pfr("run config.toml --seed 2 --overwrite")
    assert (record()["seed"], record()["attempts"]) == (2, 2)
    assert contents() != before and Path("out/notes.txt").exists()


def test_other_files_in_the_output_folder_are_safe():
    Path("out").mkdir()
    shutil.copy("data.csv", "out/samples.csv")
    assert "already holds 'samples.csv'" in pfr("run config.toml", code=2).stderr
    assert (
        "replace the data"
        in pfr("run config.toml --set data.path=out/samples.csv --overwrite", code=2).stderr
    )
    with OutputFolder(Path("out").resolve()).locked():
        assert "Another run" in pfr("run config.toml --overwrite", code=2).stderr


def test_an_unseeded_run_resumes_and_refuses_changes():
    configure(estimator=SHORT | {"random_state": None})
    interrupted_run()
    assert "num_samples (50, now 60)" in pfr("run config.toml --set estimator.num_samples=60", code=2).stderr
    TABLE.assign(f=TABLE["f"] + 1e-9 * (TABLE.index == "s07")).to_csv("data.csv")
    assert "the data" in pfr("run config.toml", code=2).stderr
    TABLE.to_csv("data.csv", sep=";", decimal=",")
    assert "Resuming: chain" in pfr("run config.toml").stderr
    pfr(f"run config.toml -o unbroken --seed {record()['seed']}")
    assert contents() == contents("unbroken")


def test_a_run_that_sampled_nothing_does_not_block_a_corrected_one(monkeypatch):
    with monkeypatch.context() as patch:
        break_after(patch, runner, "advance", 0, SamplingError("non-finite"))
        assert "non-finite" in pfr("run config.toml", code=1).stderr
    pfr("run config.toml --seed 2")


@pytest.mark.slow
def test_a_failure_at_any_renaming_or_removal_loses_nothing(monkeypatch):
    configure(compute={})
    pfr("run config.toml -o earlier --seed 2")
    with monkeypatch.context() as patch:
        steps = {name: break_after(patch, Path, name, 1000, None) for name in ("replace", "unlink")}
        shutil.copytree("earlier", "unbroken")
        pfr("run config.toml -o unbroken --overwrite")
    for name, calls in steps.items():
        assert calls
        for count in range(len(calls)):
            folder = shutil.copytree("earlier", f"{name}-{count}")
            with monkeypatch.context() as patch:
                break_after(patch, Path, name, count, FULL_DISK)
                pfr(f"run config.toml -o {folder} --overwrite", code=1)
            if Path(folder, "run.json").exists():
                whole = contents("unbroken" if record(folder)["seed"] == 1 else "earlier")
                assert contents(folder) == whole
            pfr(f"run config.toml -o {folder} --overwrite")
            assert contents(folder) == contents("unbroken")
            assert not Path(folder, "pfr-checkpoints").exists()


def test_the_classifier_runs_with_text_covariates_and_gaps():
    data = TABLE.assign(y=np.where(TABLE["y"] > 0, "=case", "control"), batch=[*"AB"] * 12)
    data.loc["s02", "c"], data.loc["s05", "y"] = np.nan, None
    data.to_csv("data.csv")
    configure(
        model="partial_factor_classifier", data={"covariates": "batch"}, evaluation={"test_fraction": 0.3}
    )
    pfr("run config.toml")
    held_out = table("out/held_out.csv")
    errors = held_out["probability_control"] - (held_out["observed"] == "control")
    assert set(held_out["observed"]) == {"'=case", "control"}
    assert table("out/evaluation.csv")["brier"].iloc[0] == pytest.approx(np.mean(errors**2))
    data[data["batch"] == "B"].to_csv("new.csv")
    answers = table(io.StringIO(pfr("predict out/model.nc new.csv").stdout))
    pd.testing.assert_frame_equal(answers, as_predicted(answers.columns)[1::2])
    data.assign(batch="C").to_csv("new.csv")
    assert "the fit saw 'A', 'B'" in pfr("predict out/model.nc new.csv", code=2).stderr


@pytest.mark.slow
def test_signals_and_a_damaged_cache_change_no_draw():
    longer = SHORT | {"num_warmup": 2000, "num_samples": 2000}
    configure(estimator=longer, compute={"checkpoint_seconds": 0, "cache": "cache"})
    for sign, code in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 143)):
        with subprocess.Popen([*PFR, "run", "config.toml"], stderr=subprocess.PIPE, text=True) as process:
            next(line for line in process.stderr if "Checkpoint" in line)
            process.send_signal(sign)
            process.communicate()
        assert process.returncode == code
    (entry,) = Path("cache/pfr_numpyro").glob("jit_advance-*-cache")
    os.truncate(entry, 100)
    result = subprocess.run([*PFR, "run", "config.toml"], capture_output=True, text=True, check=True)
    assert "Resuming: chain" in result.stderr and entry.stat().st_size > 100
    pfr("run config.toml -o unbroken --set compute.checkpoint_seconds=30")
    xr.testing.assert_identical(load("out/model.nc").idata_, load("unbroken/model.nc").idata_)


def test_asking_for_a_gpu_where_none_works_is_an_error():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [*PFR, "run", "config.toml", "--device", "gpu", "--set", "compute.cache=false"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 2 and "no such device works" in result.stderr
    assert not Path("out").exists()


def test_the_covariance_model_runs_and_scores_new_samples():
    configure(model="factor_covariance", data={"response": None, "drop": "y"}, evaluation={"folds": 2})
    assert "GiB" in pfr("check config.toml").stdout
    pfr("run config.toml")
    fitted, X = load("out/model.nc"), TABLE.iloc[:, 1:]
    np.testing.assert_allclose(table("out/covariance.csv").loc[X.columns, X.columns], fitted.covariance_)
    np.testing.assert_allclose(table("out/coefficients.csv")["variance"], np.diag(fitted.covariance_))
    answers = table(io.StringIO(pfr("predict out/model.nc data.csv").stdout))
    np.testing.assert_allclose(answers["log_density"], fitted.score_samples(X))
    held_out = table("out/held_out.csv")
    train, test = X[held_out["fold"] == 2], X[held_out["fold"] == 1]
    expected = stats.norm.logpdf(test, train.mean(), train.std(ddof=0)).sum(axis=1)
    np.testing.assert_allclose(held_out["independent"][test.index], expected)
    assert [*table("out/evaluation.csv").index] == ["factor_covariance", "independent", "ledoit_wolf"]


def test_a_mode_is_found_from_a_table_with_samples_in_columns():
    TABLE.T.to_csv("data.csv", index_label="gene")
    data = {"response": None, "drop": "y", "samples": "columns"}
    configure(model="factor_covariance", data=data, estimator={"method": "map", "n_factors": 1})
    pfr("run config.toml")
    answers = table(io.StringIO(pfr("predict out/model.nc data.csv --scores").stdout))
    pd.testing.assert_frame_equal(answers, table("out/samples.csv").iloc[:, :3])
    pd.testing.assert_index_equal(answers.index, TABLE.index)


@contextmanager
def two_hosts(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    keys = {"coordinator_address": address, "coordinator_bind_address": address, "num_processes": 2}
    command = [
        *PFR,
        "run",
        "config.toml",
        *arguments,
        *(f"--set=distributed.{key}={keys[key]}" for key in keys),
    ]
    processes = [
        subprocess.Popen(
            [*command, f"--set=distributed.process_id={number}"],
            env=environment,
            stderr=subprocess.PIPE,
            text=True,
        )
        for number in range(2)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


@pytest.mark.slow
def test_a_run_on_two_hosts_stops_on_either_s_signal_and_resumes():
    estimator = SHORT | {"n_factors": 1, "n_shards": 2, "num_warmup": 25, "num_samples": 100, "thinning": 1}
    compute = {"checkpoint_seconds": 0, "device": "cpu"}
    configure(model="factor_covariance", data={"response": None}, estimator=estimator, compute=compute)
    with two_hosts() as (first, second):
        next(line for line in second.stderr if "chain 1 has made 5 of 100" in line)
        second.terminate()
        assert [first.wait(600), second.wait(600)] == [143, 143]
    with two_hosts() as (first, second):
        assert re.search(r"Resuming: chain 1 has made \d+ of 100", first.stderr.read())
        assert [first.wait(600), second.wait(600)] == [0, 0]
    assert record()["device"]["processes"] == 2
    with two_hosts("--output=unbroken", "--set=compute.checkpoint_seconds=30") as processes:
        assert [process.wait(600) for process in processes] == [0, 0]
    xr.testing.assert_identical(load("out/model.nc").idata_, load("unbroken/model.nc").idata_)


def test_a_sparse_fit_writes_its_selection_and_a_later_dense_one_removes_it():
    configure(estimator=SHORT | {"sparse": True, "n_factors": 1}, report={"false_discovery_rate": 0.3})
    pfr("run config.toml")
    fitted = load("out/model.nc")
    assert [*table("out/selection.csv").index] == [*fitted.select(0.3).index] != []
    np.testing.assert_allclose(table("out/coefficients.csv")["inclusion"], fitted.inclusion_probability_)
    assert [*table("out/factors.csv")["members"].map(json.loads)] == [*fitted.factor_summary()["members"]]
    config = load_config(Path("config.toml"), {})
    assert set(record()["files"]) <= set(make_plan(config, read_samples(config)).result_names())
    pfr("run config.toml --overwrite --set estimator.sparse=false --set estimator.n_factors=3")
    assert not Path("out/selection.csv").exists()


def test_a_run_reports_its_odd_rows_and_keeps_unnamed_repeats_out_of_the_folds():
    spoiled = pd.concat([TABLE, TABLE[:8].rename(lambda name: f"{name}b")])
    spoiled.loc["s10", "b"], spoiled.loc["s11", "y"] = -999, 999
    spoiled.to_csv("data.csv")
    configure(evaluation={"folds": 2, "baselines": False})
    printed = pfr("run config.toml").output
    assert "rows averaged as repeats: 16; wild cells made gaps: 1; responses taken as wrong: 1" in printed
    samples, folds = table("out/samples.csv"), table("out/held_out.csv")["fold"]
    assert samples.index[samples["outlier"]].tolist() == ["s10", "s11"]
    assert samples.loc["s10", "wild_columns"] == '["b"]' and samples.loc["s03b", "first_repeat"] == "s03"
    assert folds[:8].tolist() == folds[-8:].tolist()

    (1000 * TABLE).to_csv("raw.csv")
    assert "24 of 24 rows are unlike the training rows" in pfr("predict out/model.nc raw.csv").output


@pytest.mark.parametrize("keys", [{"id": "sample"}, {"groups": "sample"}], ids=str)
def test_repeated_ids_or_a_groups_column_reach_the_fit(keys):
    """These scans are too unlike for a fit to find."""
    pd.concat([TABLE, TABLE.assign(b=TABLE["c"], d=TABLE["e"])]).to_csv("data.csv")
    configure(data=keys, estimator=SHORT | {"robust": False})
    pfr("run config.toml")
    assert (table("out/samples.csv")["n_repeats"] == 2).all()
