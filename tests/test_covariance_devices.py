"""Sharded fits on several CPU devices, and in two processes joined over loopback."""

import os
import socket
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from pfr_numpyro import FactorCovariance, datasets, load
from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.covariance import own_columns, start
from pfr_numpyro.covariance.shards import Shard
from pfr_numpyro.run import runner
from tests.covariance_support import watch_compilations

pytestmark = pytest.mark.filterwarnings("ignore::pfr_numpyro.errors.ConvergenceWarning")
SETTINGS = {"n_shards": 5, "num_warmup": 3, "num_samples": 4, "num_chains": 2, "random_state": 0}
OWN = {"n_shards": 4, "method": "mean", "random_state": 0}


def make_data():
    X = datasets.make_dense_covariance(n_samples=12, n_features=23, n_factors=2, random_state=0).X
    X[0, :9] = np.nan
    return X


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def join_hosts(devices, address, rank):
    jax.config.update("jax_num_cpu_devices", devices)
    if address:
        jax.distributed.initialize(
            address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )


def worker(output, rho, devices, address=None, rank=0):
    """Fit in this process, checking that its devices hold their own shards and no others."""
    join_hosts(devices, address, rank)
    advance = runner.advance

    def watched(sampler, keys, states, data, counts):
        result = advance(sampler, keys, states, data, counts)
        for array in (data.values, result[0].local.coefficients, result[2]["loadings"]):
            assert {part.data.size for part in array.addressable_shards} == {array.size // jax.device_count()}
        return result

    runner.advance = watched
    compiled = watch_compilations()
    FactorCovariance(rho=rho, **SETTINGS).fit(make_data()).save(output)
    assert compiled.count("jit(advance)") == 1
    if address:
        with pytest.raises(ValueError, match="same whole X"):
            FactorCovariance(rho=rho, **SETTINGS).fit(make_data()[rank:])


def wide_table():
    """Two broad factors, a pair of columns in two processes, a repeat, a wild row, a code and a gap."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((62, 2)) @ rng.normal(0, 0.6, (2, 200)) + rng.standard_normal((62, 200))
    X[:, [1, 151]] = rng.standard_normal((62, 1)) + 0.2 * rng.standard_normal((62, 2))
    X[60], X[61], X[4, 180], X[5, 3], X[:, 150] = X[0], 30 * X[61], -999, np.nan, 7
    return pd.DataFrame(X).add_prefix("v")


def worker_with_own_columns(output, address, rank):
    """Fit, checking that no table of more than the first fits' few columns is ever joined."""
    join_hosts(1, address, rank)
    X, fit = wide_table().iloc[:, slice(120, None) if rank else slice(120)], start.fit_and_truncation_limit
    own_columns.SAMPLE_COLUMNS, own_columns.BLOCK = 40, 50
    with mock.patch.object(start, "fit_and_truncation_limit", side_effect=fit) as first_fit:
        FactorCovariance(**OWN).fit(X, own_columns=True).save(output)
    assert [call.args[0].shape[1] <= 44 for call in first_fit.call_args_list] == [True, True]
    for table, settings, message in [
        (X.iloc[::-1] if rank else X, {}, "same rows"),
        (X.assign(word="a") if rank else X, {}, "Process 1: Column 'word'"),
        (X if rank else X.assign(v0=np.nan), {}, "Process 0: Column 'v0'"),
        (wide_table(), {}, "given twice"),
        (X, {"n_shards": 3}, "multiple of 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            FactorCovariance(**OWN | settings).fit(table, own_columns=True)


def run_workers(*argument_lists, function=worker):
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    name = function.__name__
    commands = (f"from {__name__} import {name}; {name}(*{arguments!r})" for arguments in argument_lists)
    processes = [subprocess.Popen([sys.executable, "-c", command], env=environment) for command in commands]
    try:
        assert [process.wait(timeout=240) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()


def assert_same_draws(path, rho):
    """A shard's random numbers do not depend on its device, so only rounding may differ."""
    # Older JAX releases use another generator where there are several devices.
    with mock.patch.object(jax, "device_count", return_value=2):
        found, wanted = load(path), FactorCovariance(rho=rho, **SETTINGS).fit(make_data())
    for name, draws in wanted.idata_["posterior"].data_vars.items():
        assert_allclose(found.idata_["posterior"][name], draws, rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("p", [23, 140, 230])
def test_what_crosses_shards_is_as_documented_whatever_p(p):
    n, k, sizes = 12, 4, []
    X = np.random.default_rng(0).standard_normal((n, p))
    job = FactorCovariance(k, **SETTINGS)._prepare(X).job
    total = Shard.total

    def counted(shard, tree):
        sizes.append(sum(leaf.size for leaf in jax.tree.leaves(tree)))
        return total(shard, tree)

    with runner.numerics("float64"), mock.patch.object(Shard, "total", counted):
        jax.eval_shape(job.sampler.sweep, jax.random.key(0), job.states[0], job.data, Clock(0, 0))
    # The sweep is traced twice, first to count its random numbers. The shear is a loop of three passes.
    row_sizes = [2 * n + 2] if p <= n**2 else []  # A wider table's are held.
    assert sizes == 2 * [n * k + k * k, *row_sizes, 3 * k, 2, 2 * (k + 1), k + 1]


@pytest.mark.slow
def test_three_devices_give_the_draws_of_one(tmp_path):
    run_workers((str(tmp_path / "model.nc"), "learn", 3))
    assert_same_draws(tmp_path / "model.nc", "learn")


@pytest.mark.slow
def test_two_processes_give_the_draws_of_one(tmp_path):
    address = free_address()
    run_workers(*((str(tmp_path / f"{rank}.nc"), 1.0, 2, address, rank) for rank in range(2)))
    for rank in range(2):
        assert_same_draws(tmp_path / f"{rank}.nc", 1.0)


@pytest.mark.slow
def test_two_processes_with_their_own_columns_give_the_fit_of_one(tmp_path):
    address = free_address()
    arguments = ((str(tmp_path / f"{rank}.nc"), address, rank) for rank in range(2))
    run_workers(*arguments, function=worker_with_own_columns)
    found, other = (load(tmp_path / f"{rank}.nc") for rank in range(2))
    xr.testing.assert_identical(found.idata_, other.idata_)
    wanted, again = (FactorCovariance(**OWN | {"random_state": seed}).fit(wide_table()) for seed in (0, 1))
    assert [*found.feature_names_in_] == [*wanted.feature_names_in_]
    reports = (model.training_outliers()[["action", "wild_columns"]] for model in (found, wanted))
    pd.testing.assert_frame_equal(*reports)
    assert found.training_outliers()["action"].astype(bool).sum() == 3
    assert found.covariance_[1, 151] > 0.7 * wide_table()[:60].cov().iloc[1, 151]
    between_seeds = np.linalg.norm(again.covariance_ - wanted.covariance_)
    assert np.linalg.norm(found.covariance_ - wanted.covariance_) < 2 * between_seeds
