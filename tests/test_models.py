"""The model functions as NumPyro building blocks, without our kernel."""

import inspect
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import numpyro
import optax
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.infer import NUTS, SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.inspect import get_model_relations
from numpyro.infer.util import log_density
from scipy import integrate, stats

from pfr_numpyro import models
from pfr_numpyro.core.scales import ScalePrior, log_scale_density
from pfr_numpyro.kernel.distributions import BetaPrimeScale
from tests.kernel_support import MODELS, factor_data, quick_compilation, with_gaps  # noqa: F401

X, y = factor_data(8, 4)
KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64(True):
        yield


def abstract_trace(model):
    found = {}
    jax.eval_shape(lambda: found.update(handlers.trace(handlers.seed(model, 0)).get_trace()))
    return found


def moderate_values(model, seed=0):
    """A value inside the support of each latent site."""
    rng = np.random.default_rng(seed)
    latent = [(name, site) for name, site in abstract_trace(model).items() if site["type"] == "sample"]
    return {
        name: rng.uniform(0.6, 0.9, site["fn"].shape()) for name, site in latent if not site["is_observed"]
    }


@pytest.mark.parametrize("name", MODELS)
def test_a_model_runs_twice_under_scopes_and_its_sites_are_documented(name, pytestconfig):
    def twice():
        for prefix in "ab":
            handlers.scope(MODELS[name], prefix, ".")()

    own, page = (
        abstract_trace(MODELS[name]),
        (pytestconfig.rootpath / "docs" / "numpyro.md").read_text("utf-8"),
    )
    assert set(abstract_trace(twice)) == {f"{prefix}.{site}" for prefix in "ab" for site in own}
    assert [site for site in own if f"`{site}`" not in page] == []


def test_the_graph_behind_render_model_has_our_plates():
    if numpyro.__version__.startswith("0.21"):
        pytest.skip("NumPyro 0.21 cannot draw any model with array constants on this JAX")
    graph = get_model_relations(MODELS["partial_factor"])
    assert {"psi", "loadings", "beta"} <= set(graph["plate_sample"]["feature"])
    assert set(graph["sample_sample"]["direct"]) == {"direct_scale", "direct_local_scale"}
    assert graph["observed"] == ["X", "y"]


def joint_normal(values, prior):
    """The mean and covariance of (x, y), from dense matrices."""
    B, psi, theta = values["loadings"], values["psi"], values["theta"]
    terms = ("direct", "ridge", "noise_ridge")
    gamma = values["direct"] / psi if prior == "paper" else sum(values[name] for name in terms)
    theta = theta - gamma @ B if prior == "paper" else theta
    root = np.block([[B, np.diag(psi), np.zeros((4, 1))], [theta + gamma @ B, gamma * psi, values["sigma"]]])
    return np.append(values["x_mean"], values["alpha"][0] + gamma @ values["x_mean"]), root @ root.T


def data_density(model, values):
    trace = log_density(model, (), {}, values)[1]
    data = [trace[name] for name in ("X", "y") if name in trace]
    return sum(site["fn"].log_prob(site["value"]).sum() for site in data), {
        name: site["value"] for name, site in trace.items()
    }


@pytest.mark.parametrize("prior", ["default", "paper"])
def test_the_marginal_regression_is_the_dense_normal(prior):
    model = partial(
        models.partial_factor, with_gaps(X, (1, 2)), with_gaps(y, 0), 2, prior=prior, marginal=True
    )
    density, values = jax.device_get(jax.jit(partial(data_density, model))(moderate_values(model)))
    mean, covariance = joint_normal(values, prior)
    rows = np.column_stack([X, y])
    rows[1, 2] = values["X_missing"][0]
    expected = stats.multivariate_normal(mean, covariance).logpdf(rows[1:]).sum()
    assert density == pytest.approx(
        expected + stats.multivariate_normal(mean[:4], covariance[:4, :4]).logpdf(X[0])
    )
    np.testing.assert_allclose(values["beta"], np.linalg.solve(covariance[:4, :4], covariance[4, :4]))
    np.testing.assert_allclose(
        values["direct"], values["direct_unit"] * values["direct_scale"] * values["direct_local_scale"]
    )


def sharded_covariance(values, shard):
    shared = values["loadings"].T @ values["loadings"]
    return shared * np.where(shard[:, None] == shard, 1, 0.6) + np.diag(1 / values["noise_precision"])


SHARDED = partial(models.divide_and_conquer, n_factors=2, n_shards=2, rho=0.6)
SHARD = np.random.default_rng(0).permutation(4) % 2


def test_the_marginal_sharded_model_is_the_dense_normal():
    model = partial(SHARDED, X, marginal=True)
    density, values = jax.device_get(jax.jit(partial(data_density, model))(moderate_values(model)))
    expected = stats.multivariate_normal(values["mean"], sharded_covariance(values, SHARD))
    assert density == pytest.approx(expected.logpdf(X).sum())


def predict(model, values, *args, count=4000, **kwargs):
    draws = {name: np.broadcast_to(value, (count, *value.shape)) for name, value in values.items()}
    return jax.device_get(jax.jit(lambda: Predictive(model, draws, parallel=True)(KEY, *args, **kwargs))())


def assert_conditional(draws, row, mean, covariance):
    """``draws`` of the entries that ``row`` lacks have their conditional normal distribution."""
    gaps = np.isnan(row)
    slope = np.linalg.solve(covariance[np.ix_(~gaps, ~gaps)], covariance[np.ix_(~gaps, gaps)])
    spread = covariance[np.ix_(gaps, gaps)] - covariance[np.ix_(gaps, ~gaps)] @ slope
    z = np.linalg.solve(
        np.linalg.cholesky(spread), (draws[:, gaps] - mean[gaps] - (row - mean)[~gaps] @ slope).T
    )
    error = len(draws) ** -0.5
    assert abs(z.mean(1)).max() < 4 * error
    assert abs(z @ z.T / len(draws) - np.eye(len(z))).max() < 4 * np.sqrt(2) * error


@pytest.mark.parametrize(
    "new", [X[:1] + 1, X[::-1], with_gaps(X[:3], (0, 0), (0, 2))], ids=["one", "as many", "gaps"]
)
def test_predictions_follow_new_rows_and_not_the_training_rows(new):
    """The draws hold the training rows' scores, gap and latent response, and three factors."""
    values = moderate_values(partial(models.partial_factor, with_gaps(X, (0, 0)), None, 3))
    predicted = predict(models.partial_factor, values, new)
    draws = np.column_stack([predicted.get("X_filled", predicted["X"])[:, 0], predicted["y"][:, 0]])
    assert_conditional(draws, np.append(new[0], np.nan), *joint_normal(values, "default"))


def test_a_covariance_model_predicts_gaps_and_whole_rows():
    values = moderate_values(partial(SHARDED, X))
    normal, new = (values["mean"], sharded_covariance(values, SHARD)), with_gaps(X[:2], (0, 1), (0, 3))
    assert_conditional(predict(SHARDED, values, new, n_factors="auto")["X_filled"][:, 0], new[0], *normal)
    assert_conditional(predict(SHARDED, values, shape=(3, 4))["X"][:, 0], np.full(4, np.nan), *normal)


@pytest.mark.parametrize("name", MODELS)
def test_predictions_take_their_number_of_factors_from_the_draws(name):
    model = MODELS[name]
    draws = {
        site: jax.ShapeDtypeStruct((5, *msg["value"].shape), msg["value"].dtype)
        for site, msg in abstract_trace(model).items()
        if msg["type"] == "sample" and not msg["is_observed"]
    }
    others = model.args[2:] if "divide" in name else ()
    new = partial(model.func, X[:1], *(("auto", *others) if others else ()), **model.keywords)
    assert jax.eval_shape(lambda draws: Predictive(new, draws)(KEY), draws)["scores"].shape == (5, 1, 2)
    assert jax.eval_shape(Predictive(model, num_samples=5), KEY)["scores"].shape == (5, 8, 2)


@pytest.mark.parametrize(
    "model", [MODELS["sparse_partial_factor, paper"], partial(models.point_mass, "b", 3)]
)
def test_plain_nuts_refuses_a_point_mass_and_names_our_kernel(model):
    with pytest.raises(RuntimeError, match="GibbsWithinHMC"):
        jax.eval_shape(lambda: NUTS(model).init(KEY, 10))


@pytest.mark.slow
def test_svi_with_optax_fits_the_marginal_form():
    X, y = factor_data(40, 6)
    model = partial(models.partial_factor, n_factors=2, marginal=True)
    guide = AutoNormal(model)

    def fit_and_predict():
        result = SVI(model, guide, optax.adam(0.03), Trace_ELBO()).run(
            KEY, 1500, X[:30], y[:30], progress_bar=False
        )
        return Predictive(model, guide=guide, params=result.params, num_samples=100)(KEY, X[30:])["y"].mean(0)

    assert np.mean((jax.jit(fit_and_predict)() - y[30:]) ** 2) < 0.5 * np.mean(y[30:] ** 2)


def test_the_priors_alone_draw_what_they_say():
    def model():
        models.horseshoe("a", 2, 0.5)
        models.horseshoe("a2", 2, 0.5, centered=False)
        models.point_mass("b", (2, 3), 0.3, 2.0)

    draws = jax.jit(Predictive(model, num_samples=4000, parallel=True))(KEY)
    rng = np.random.default_rng(0)
    for name in ("a", "a2"):
        assert (
            stats.ks_2samp(draws[name][:, 0], 0.5 * rng.standard_cauchy(4000) * rng.normal(size=4000)).pvalue
            > 1e-3
        )
    values = np.ravel(draws["b"])
    assert stats.binomtest(int((values != 0).sum()), values.size, 0.3).pvalue > 1e-3
    assert stats.kstest(values[values != 0] / 2, "norm").pvalue > 1e-3


@pytest.mark.parametrize(
    "bounds",
    [
        *[(0.5, 0.0, np.inf), (0.5, 0.2, 3.0), (1.0, 1e4, np.inf), (1.0, 0.5, 2.0), (0.25, 0.0, 2.0)],
        *[(0.5, 0.0, 1e3, 0.125), (0.15, 0.0, 100.0, 0.125), (1.0, 0.5, np.inf, 2.0)],
    ],
)
def test_scales_have_a_normalised_density_that_their_draws_follow(bounds):
    scale = BetaPrimeScale(*bounds)
    grid = np.geomspace(max(bounds[1], 1e-20), min(bounds[2], 1e12), 20_001)
    mass = integrate.cumulative_trapezoid(np.exp(scale.log_prob(grid)) * grid, np.log(grid), initial=0)
    assert mass[-1] == pytest.approx(1, abs=1e-3)
    assert stats.kstest(scale.sample(KEY, (4000,)), partial(np.interp, xp=grid, fp=mass)).pvalue > 1e-3
    # The sweep's density is that of the logarithm, up to a constant.
    inner = grid[1:-1:1000]
    assert (
        np.ptp(log_scale_density(np.log(inner), ScalePrior(*bounds)) - np.log(inner) - scale.log_prob(inner))
        < 1e-9
    )


def test_the_published_prior_is_that_of_the_paper():
    model = partial(models.partial_factor, X, y, 2, prior="paper")
    values = moderate_values(model)
    trace, site = log_density(model, (), {}, values)[1], SimpleNamespace(**values)
    sds = {
        "loadings": site.loading_scale * site.loading_local_scale,
        "theta": site.loading_scale * site.theta_local_scale,
        "direct": site.direct_scale * site.direct_local_scale,
    }
    expected = {
        name: stats.halfcauchy.logpdf(value) for name, value in values.items() if name.endswith("scale")
    }
    expected |= {name: np.log(values[name] * (1 + values[name] ** 2) ** -1.5) for name in ("sigma", "psi")}
    for name, sd in (sds | {"x_mean": 100, "alpha": 100, "scores": 1}).items():
        expected[name] = stats.norm.logpdf(values[name], 0, sd)
    found = {name: float(trace[name]["fn"].log_prob(value).sum()) for name, value in values.items()}
    assert found == pytest.approx({name: value.sum() for name, value in expected.items()})


# As users have it, without the tests' check of its annotations.
unchecked_partial_factor = inspect.unwrap(models.partial_factor)
BAD_CALLS = {
    r"X\[1, 2\] is inf": lambda: models.mgps(np.where(np.isnan(with_gaps(X, (1, 2))), np.inf, X)),
    r"X must be .* shape \(any, any\), not \(8,\)": lambda: unchecked_partial_factor(y, y),
    r"y must be .* shape \(8\), not \(8, 1\)": lambda: unchecked_partial_factor(X, y[:, None]),
    r"offset must be .* not \(3,\)": lambda: models.partial_factor(X, y, offset=np.ones(3)),
    r"covariates\[0, 0\] is nan": lambda: models.partial_factor(X, y, covariates=with_gaps(X, (0, 0))),
    "X must hold numbers": lambda: models.sparse_partial_factor(pd.DataFrame(X).assign(name="a"), y),
    "only 0, 1 and NaN": lambda: models.partial_factor(X, np.sign(y), binary=True),
    "n_factors must be": lambda: models.partial_factor(X, y, 1.5),
    "noise_floor must be": lambda: models.partial_factor(X, y, noise_floor=-1),
    "rho must be": lambda: models.divide_and_conquer(X, rho=1.5),
    "give shape": lambda: models.mgps(),
    "rate must lie": lambda: models.point_mass("b", 3, rate=1),
    "scale of 'b'": lambda: models.horseshoe("b", 3, scale=0),
    "shape of 'b'": lambda: models.horseshoe("b", 0),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_named(message):
    with pytest.raises(ValueError, match=message):
        abstract_trace(BAD_CALLS[message])


@pytest.mark.parametrize("name", MODELS)
def test_sites_fixed_at_whole_numbers_act_as_floats(name):
    model = MODELS[name]
    whole = {site: jax.numpy.ones(value.shape, int) for site, value in moderate_values(model).items()}
    jax.eval_shape(lambda: log_density(model, (), {}, whole)[0])
    fixed = abstract_trace(handlers.condition(model, whole))
    continuous = [site for site in whole if not fixed[site]["fn"].support.is_discrete]
    assert {fixed[site]["infer"]["pfr_site"].value.dtype.kind for site in continuous} == {"f"}
