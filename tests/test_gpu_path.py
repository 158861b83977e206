"""What can be known of the GPU path without a GPU."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax.extend import core
from jax.sharding import Mesh
from numpyro import handlers
from numpyro.infer.util import log_density

from pfr_numpyro import FactorCovariance, PartialFactorClassifier, PartialFactorRegressor, datasets, models
from pfr_numpyro.covariance import chains
from pfr_numpyro.run.mesh import DEVICE_AXIS
from pfr_numpyro.run.runner import advance, chunk_arguments, first_state, numerics

WIDE, TALL = (12, 211), (60, 7)
MODELS = {
    "regression": PartialFactorRegressor,
    "regression, paper": partial(PartialFactorRegressor, prior="paper"),
    "classifier with gaps": PartialFactorClassifier,
    "sparse regression": partial(PartialFactorRegressor, sparse=True),
    "sparse classifier, paper": partial(PartialFactorClassifier, sparse=True, prior="paper"),
    "covariance": FactorCovariance,
    "shards with gaps": partial(FactorCovariance, n_shards=3, rho="learn"),
    "several responses with gaps": PartialFactorRegressor,
    "several classes": PartialFactorClassifier,
}
CASES = [(name, WIDE, ("float64", "float32")[number % 2]) for number, name in enumerate(MODELS)]


def first_chunk(name, shape, **settings):
    """The job, and the arguments of ``advance`` for both chains at once, as an accelerator runs them."""
    X, y, *_ = datasets.make_sparse_regression(n_samples=shape[0], n_features=shape[1], random_state=0)
    X[0, 0] = np.nan if "gaps" in name else X[0, 0]
    if "several" in name:
        y = np.arange(len(y)) % 3 if "classes" in name else np.column_stack([y, X[:, 0]])
    estimator = MODELS[name](2, num_chains=2, random_state=0, **settings)
    job = estimator._prepare(X, y > 0 if "classifier" in name else y).job
    return job, chunk_arguments(job, range(2), first_state(job, range(2)), next(job.schedule.chunks()))


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


@pytest.mark.parametrize(("name", "shape", "dtype"), [*CASES, ("regression", TALL, "float32")], ids=str)
def test_each_sweep_lowers_for_cuda_and_stays_on_the_device(name, shape, dtype):
    _, arguments = first_chunk(name, shape, dtype=dtype)
    with numerics(dtype):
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
    monkeypatch.setattr(chains, "shard_mesh", lambda _: Mesh(np.array(jax.devices()[:1]), (DEVICE_AXIS,)))
    job, (sampler, keys, states, *rest) = first_chunk("covariance", WIDE, n_shards=2)
    with numerics("float64"):
        exported = jax.export.export(advance, platforms=["cuda"])(
            sampler, keys, job.layout.place_states(states), *rest
        )
    assert "all_reduce" in exported.mlir_module()


@pytest.mark.parametrize("marginal", [False, True])
@pytest.mark.parametrize("name", ["partial_factor", "mgps"])
def test_a_model_s_density_and_gradient_ask_a_gpu_for_full_precision(name, marginal, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    X, y, *_ = datasets.make_sparse_regression(n_samples=12, n_features=20, random_state=0)
    model = partial(getattr(models, name), *((X,) if name == "mgps" else (X, y)), 2, marginal=marginal)

    def gradient(key):
        sites = handlers.trace(handlers.seed(model, key)).get_trace().values()
        drawn = {site["name"]: site["value"] for site in sites if site.get("is_observed") is False}
        return jax.grad(lambda values: log_density(model, (), {}, values)[0])(drawn)

    program = equations(jax.make_jaxpr(gradient)(jax.random.key(0)).jaxpr)
    precisions = {each.params["precision"] for each in program if each.primitive.name == "dot_general"}
    assert precisions == {(jax.lax.Precision.HIGHEST,) * 2}
