"""The derivative term and the kernel terms in users' NumPyro models."""

from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import Predictive
from numpyro.infer.util import log_density
from scipy import stats

from pfr_numpyro import GibbsWithinHMC, models
from pfr_numpyro.regression import coefficients
from tests.kernel_support import quick_compilation, run, with_gaps  # noqa: F401
from tests.regression_support import curved_spectra
from tests.test_models import abstract_trace, double_precision, moderate_values, predict  # noqa: F401

N = 40
RAW, LINEAR, CURVED = curved_spectra(N + 200)
CENTER, SCALE = RAW[:N].to_numpy().mean(0), RAW[:N].to_numpy().std(0)
ALL_X, TRUTH = (RAW.to_numpy() - CENTER) / SCALE, (LINEAR + CURVED) / np.sqrt(2)
X, y = ALL_X[:N], TRUTH[:N] + 0.1 * np.random.default_rng(1).normal(size=N)
GAPPED = with_gaps(X, (0, 3), (5, 20))
SPECTRUM = models.read_spectrum(X, CENTER, SCALE)
KERNELS = models.read_kernels(X, SPECTRUM)
ADDED = {"spectrum": SPECTRUM, "kernels": KERNELS}
SITES = {"derivative", "derivative_order", "derivative_width", *KERNELS.names}
MODEL = partial(models.partial_factor, n_factors=3)


def with_offset(X, y=None, **added):
    MODEL(X, y, offset=numpyro.sample("shift", dist.Normal()) * (np.arange(len(X)) % 2), **added)


def with_a_shared_scale(X, y, **added):
    shared = numpyro.sample("shared", dist.HalfNormal())
    handlers.condition(MODEL, {"derivative_scale": shared})(X, y, **added)


@pytest.mark.parametrize(
    ("model", "rows", "by_nuts"),
    [
        (MODEL, GAPPED, None),
        (handlers.condition(MODEL, {"derivative_scale": 2.0}), X, None),
        (with_offset, X, ["shift"]),
        (with_a_shared_scale, X, ["shared"]),
    ],
    ids=["gaps", "held", "offset", "shared"],
)
def test_the_terms_have_gibbs_steps(model, rows, by_nuts):
    steps = GibbsWithinHMC(model).steps(rows, y, **ADDED)
    assert set(steps.pop("Gibbs")) > SITES and steps.pop("NUTS", None) == by_nuts and not steps


@pytest.mark.parametrize(("rows", "cached"), [(X, range(2, 9)), (GAPPED, range(5, 9))], ids=["whole", "gaps"])
def test_a_step_on_known_data_has_constant_caches_and_no_callback(rows, cached, monkeypatch):
    """A cache that NumPy made cannot be part of the compiled step's work."""
    kernel, caches, cache = GibbsWithinHMC(MODEL), [], coefficients.with_fixed_grams
    state = jax.eval_shape(lambda key: kernel.init(key, 10, None, (rows, y), ADDED), jax.random.key(0))
    monkeypatch.setattr(
        coefficients, "with_fixed_grams", lambda *args: caches.append(cache(*args)) or caches[-1]
    )
    program = jax.make_jaxpr(lambda state: kernel.sample(state, (rows, y), ADDED))(state)
    (data,) = caches
    assert {index: type(gram) for index, gram in data.response.grams.items()} == dict.fromkeys(
        cached, np.ndarray
    )
    assert "callback" not in str(program)


def test_the_marginal_form_has_the_centred_forms_coefficients_and_a_finite_gradient():
    centred, marginal = (partial(MODEL, GAPPED, y, marginal=flag, **ADDED) for flag in (False, True))

    @jax.jit
    def evaluate(values):
        gradient = jax.value_and_grad(lambda values: log_density(marginal, (), {}, values)[0])(values)
        sites = {name: site["value"] for name, site in log_density(marginal, (), {}, values)[1].items()}
        sites["scores"] = np.zeros((N, 3))
        beta = sites.pop("beta")
        return gradient, beta, handlers.substitute(centred, sites)().beta

    (density, gradient), *betas = evaluate(moderate_values(marginal))
    assert np.isfinite(density) and all(np.isfinite(part).all() for part in gradient.values())
    assert all(gradient[name] != 0 for name in ("derivative_order", "derivative_width", "row_kernel_scale"))
    np.testing.assert_allclose(*betas)


@pytest.mark.parametrize(("marginal", "new"), [(False, ALL_X[N : N + 1]), (True, 2 * ALL_X[N : N + 3])])
def test_new_rows_keep_the_coefficients_and_get_the_gaussian_processs_spread(marginal, new):
    """``test_terms`` compares the kernels' columns and leftover with the dense process."""
    model = partial(MODEL, marginal=marginal, **ADDED)
    values = moderate_values(partial(model, X, y))
    values = {name: value * (10 if "kernel_scale" in name else 1) for name, value in values.items()}

    @jax.jit
    def fitted():
        trace = handlers.trace(handlers.substitute(model, values)).get_trace(X, y)
        return {name: site["value"] for name, site in trace.items()}

    fit, predicted = jax.device_get(fitted()), predict(model, values, new)
    np.testing.assert_allclose(predicted["beta"][0], fit["beta"])
    features, leftover = KERNELS.expand(new)
    mean, variance = fit["intercept"] + new @ fit["beta"], fit["residual_sd"] ** 2
    for name, columns, rest in zip(KERNELS.names, features, leftover, strict=True):
        mean, variance = mean + columns @ fit[name], variance + fit[f"{name}_scale"] ** 2 * rest
    assert (variance > 1.5 * fit["residual_sd"] ** 2).all()
    assert stats.kstest(((predicted["y"] - mean) / np.sqrt(variance)).ravel(), "norm").pvalue > 1e-3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"spectrum": True}, "what models.read_spectrum gave"),
        ({"kernels": SPECTRUM}, "what models.read_kernels gave"),
        ({"spectrum": SPECTRUM, "prior": "paper"}, "Only the default dense prior"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        abstract_trace(partial(MODEL, X, y, **arguments))


@pytest.mark.slow
def test_the_kernel_learns_a_curve_from_traced_arguments_and_leaves_a_held_scale_alone():
    def model(X, y, spectrum, kernels):
        with handlers.condition(data={"derivative_scale": 0.5}):
            with_offset(X, y, spectrum=spectrum, kernels=kernels)

    mcmc = run(model, GAPPED, y, SPECTRUM, KERNELS, warmup=300, draws=300, jit_model_args=True)
    draws = mcmc.get_samples()
    assert "derivative_scale" not in draws and np.unique(draws["derivative_order"]).size > 30
    # The true shift is zero, and the data must at least halve its prior deviation.
    assert abs(draws["shift"].mean()) / 4 < draws["shift"].std() < 1 / 2
    predicted = Predictive(model, draws)(jax.random.key(0), ALL_X[N:], None, SPECTRUM, KERNELS)["y"]
    # No linear model can have an error below the curved part's variance, a half.
    assert np.mean((predicted.mean(0) - TRUTH[N:]) ** 2) < 0.2
