"""What can be known of the GPU path without a GPU."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax.extend import core
from jax.sharding import Mesh

from benchmarks.gpu import MAX_Z, MODELS, largest_z, problem, vectorised_chunk
from pfr_numpyro import FactorCovariance
from pfr_numpyro.covariance import chains as covariance
from pfr_numpyro.covariance.shards import DEVICE_AXIS
from pfr_numpyro.run.runner import advance, numerics
from pfr_numpyro.run.stores import first_job

WIDE, TALL = (12, 211), (60, 7)
CASES = [(name, WIDE, ("float64", "float32")[number % 2]) for number, name in enumerate(MODELS)]


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


@pytest.mark.parametrize(("name", "shape", "dtype"), [*CASES, ("regression", TALL, "float32")], ids=str)
def test_each_sweep_lowers_for_cuda_and_stays_on_the_device(name, shape, dtype):
    estimator = MODELS[name](2, num_chains=2, dtype=dtype, random_state=0)
    job = first_job(partial(estimator.fit, *problem(name, *shape)))
    with numerics(dtype):
        arguments = vectorised_chunk(job, 1)
        module = jax.export.export(advance, platforms=["cuda"])(*arguments).mlir_module()
        program = list(equations(advance.trace(*arguments).jaxpr.jaxpr))
    assert not [
        call for call in re.findall(r"custom_call @(\w+)", module) if re.search("lapack|callback", call)
    ]
    assert not re.search(r"stablehlo\.(infeed|outfeed|send|recv)\b", module)
    if shape == WIDE and "sparse" not in name:
        lengths = [equation.params["length"] for equation in program if equation.primitive.name == "scan"]
        assert max(lengths, default=0) < WIDE[1] // 3


def test_the_sweep_that_spans_devices_lowers_for_cuda(monkeypatch):
    monkeypatch.setattr(covariance, "shard_mesh", lambda _: Mesh(np.array(jax.devices()[:1]), (DEVICE_AXIS,)))
    estimator = FactorCovariance(2, n_shards=2, num_chains=2, random_state=0)
    job = first_job(partial(estimator.fit, *problem("covariance", *WIDE)))
    with numerics("float64"):
        sampler, keys, states, *rest = vectorised_chunk(job, 1)
        exported = jax.export.export(advance, platforms=["cuda"])(
            sampler, keys, job.layout.place_states(states), *rest
        )
    assert "all_reduce" in exported.mlir_module()


def test_the_comparison_with_the_cpu_notices_a_shift_or_a_wrong_spread():
    draws, reference = np.random.default_rng(0).normal(size=(2, 4, 1000, 20))
    assert largest_z(draws, reference) < MAX_Z
    assert min(largest_z(draws + 0.15, reference), largest_z(1.15 * draws, reference)) > MAX_Z
