"""Sharded fits on several CPU devices, and in two processes joined over loopback."""

import os
import socket
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from pfr_numpyro import FactorCovariance, datasets, load
from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.covariance.shards import Shard
from pfr_numpyro.run import runner
from tests.covariance_support import watch_compilations

pytestmark = pytest.mark.filterwarnings("ignore::pfr_numpyro.errors.ConvergenceWarning")
SETTINGS = {"n_shards": 5, "num_warmup": 3, "num_samples": 4, "num_chains": 2, "random_state": 0}


def make_data():
    X = datasets.make_dense_covariance(n_samples=12, n_features=23, n_factors=2, random_state=0).X
    X[0, :9] = np.nan
    return X


def worker(output, rho, devices, address=None, rank=0):
    """Fit in this process, checking that its devices hold their own shards and no others."""
    jax.config.update("jax_num_cpu_devices", devices)
    if address:
        jax.distributed.initialize(
            address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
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


def run_workers(*argument_lists):
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    commands = (f"from {__name__} import worker; worker(*{arguments!r})" for arguments in argument_lists)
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


@pytest.mark.parametrize("p", [23, 230])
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
    assert sizes == 2 * [n * k + k * k, 3 * k, 2, 2 * (k + 1), k + 1]


@pytest.mark.slow
def test_three_devices_give_the_draws_of_one(tmp_path):
    run_workers((str(tmp_path / "model.nc"), "learn", 3))
    assert_same_draws(tmp_path / "model.nc", "learn")


@pytest.mark.slow
def test_two_processes_give_the_draws_of_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    run_workers(*((str(tmp_path / f"{rank}.nc"), 1.0, 2, address, rank) for rank in range(2)))
    for rank in range(2):
        assert_same_draws(tmp_path / f"{rank}.nc", 1.0)
