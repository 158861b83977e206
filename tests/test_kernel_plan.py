"""Which step each site gets, and what is refused."""

import itertools
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.interpreters.partial_eval import dce_jaxpr
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from numpyro.infer import init_to_value
from numpyro.infer.reparam import LocScaleReparam

from pfr_numpyro import GibbsWithinHMC, datasets, models
from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.kernel.plan import make_plan
from pfr_numpyro.kernel.tracing import Program
from tests.kernel_support import MODELS, factor_data, quick_compilation, run, with_gaps  # noqa: F401

X, y = factor_data(8, 4)
regression = partial(models.partial_factor, X, y, 1)


def steps(model):
    return GibbsWithinHMC(model).steps()


def start(model, **settings):
    return GibbsWithinHMC(model, **settings).init(jax.random.key(0), 0)


@pytest.mark.parametrize("name", MODELS)
def test_our_own_models_need_only_their_sweep(name):
    assert list(steps(MODELS[name])) == ["Gibbs"]


@pytest.mark.parametrize("name", MODELS)
def test_a_term_on_any_site_reaches_the_steps_that_move_it(name):
    """No sweep may move what the term depends on, and the steps that do must have it in their density."""
    sites = {}

    def with_term(site):
        with handlers.trace() as trace:
            MODELS[name]()
        sites.update(trace)
        numpyro.factor("term", jnp.sin(trace[site]["value"]).sum())

    own = make_plan(Program(partial(with_term, "X"), (), {}))
    z = jax.tree.map(lambda like: np.ones(like.shape, like.dtype), own.latent)

    def used_by(site):
        """By JAX's own pruning of unused arguments, which shares nothing with the kernel's analysis."""
        value = jax.make_jaxpr(
            lambda z: handlers.trace(handlers.substitute(MODELS[name], z)).get_trace()[site]["value"]
        )
        return set(itertools.compress(sorted(z), dce_jaxpr(value(z).jaxpr, [True])[1]))

    @cache
    def moved_by(*_):
        def sweep(z):
            block = Program(MODELS[name], (), {}, plan.facts).run(z).blocks[0]
            return adapter.sweep(jax.random.key(0), block, adapter.untuned(), Clock(0, 0))[0]

        return set(jax.eval_shape(sweep, z))

    for site in [site for site, msg in sites.items() if site in z or msg["type"] == "deterministic"]:
        plan, needs = (
            make_plan(Program(partial(with_term, site), (), {})),
            {site} if site in z else used_by(site),
        )
        adapter = plan.sweeps[0].adapter
        shape = getattr(adapter, "moved", None), adapter.swept
        assert needs and needs <= {*plan.nuts, *plan.flips}, site
        assert not needs & (moved_by(*shape) | set(plan.slices)), site
        assert "term" not in plan.dropped, site
        assert {name for names in plan.steps.values() for name in names} == set(z), site


def test_print_steps_says_what_goes_where_and_why(capsys):
    def model():
        numpyro.sample(
            "counts", dist.Poisson(jnp.exp(models.partial_factor(X, None, 1).mean)), obs=np.ones(8, int)
        )

    GibbsWithinHMC(model).print_steps()
    printed = capsys.readouterr().out
    assert printed.startswith(
        "Gibbs       x_mean, psi, loading_scale, loadings\nslice       direct_local_scale"
    )
    assert (
        "forward     y\n'counts' depends on 'alpha', 'direct', 'theta', 'ridge', 'noise_ridge', 'scores'"
        in printed
    )


def test_predictions_inside_the_model_keep_the_fast_route():
    def model():
        fit = regression()
        rate = numpyro.deterministic("rate", jnp.exp(fit.beta[0]))
        numpyro.sample("later", dist.Normal(numpyro.sample("forecast", dist.Poisson(rate))))

    assert steps(model) == steps(regression) | {"forward": ["forecast", "later"]}


def through_a_support():
    numpyro.sample("flat", dist.ImproperUniform(constraints.interval(0, regression().sigma), (), ()))


def through_an_observed_value():
    numpyro.sample("term", dist.Normal(), obs=jax.lax.stop_gradient(regression().sigma))


def through_a_scan():
    def step(sigma, value):
        return sigma, numpyro.sample("term", dist.Normal(0, sigma), obs=value)

    scan(step, regression().sigma, jnp.ones(3))


def through_a_second_model():
    sigma = regression().sigma
    with handlers.scope(prefix="second", divider="."):
        models.partial_factor(X, y, 1, offset=sigma)


@pytest.mark.parametrize(
    "model", [through_a_support, through_an_observed_value, through_a_scan, through_a_second_model]
)
def test_indirect_dependence_is_seen(model):
    found = steps(model)
    assert "sigma" in found["NUTS"] and "sigma" not in found["Gibbs"]


@pytest.mark.parametrize("handler", [handlers.condition, handlers.substitute])
def test_a_fixed_site_leaves_the_chain(handler):
    whole = steps(regression)["Gibbs"]
    assert steps(handler(regression, {"direct_scale": 0.1})) == {
        "Gibbs": [s for s in whole if s != "direct_scale"]
    }
    found = steps(handler(regression, {"psi": np.full(4, 0.5)}))
    assert found["NUTS"] == ["x_mean"] and "psi" not in found["Gibbs"]


def test_a_conditioned_response_is_like_an_observed_one():
    assert steps(handlers.condition(partial(models.partial_factor, X, None, 1), {"y": y})) == steps(
        regression
    )


@pytest.mark.parametrize(
    "model",
    [
        handlers.reparam(regression, {"direct": LocScaleReparam(0)}),
        handlers.do(regression, {"sigma": 0.5}),
        handlers.block(handlers.condition(regression, {"sigma": 0.5}), hide=["sigma"]),
        partial(regression, marginal=True),
    ],
    ids=["reparam", "do", "block", "marginal"],
)
def test_a_changed_model_gets_no_sweep(model):
    assert "Gibbs" not in steps(model)


def in_a_plate():
    with numpyro.plate("copies", 2):
        regression()


def subsampled():
    with numpyro.plate("rows", 8, subsample_size=4) as rows:
        numpyro.sample("term", dist.Normal(numpyro.sample("level", dist.Normal())), obs=jnp.asarray(y)[rows])


REFUSED = {
    "'count' is discrete": lambda: regression(offset=numpyro.sample("count", dist.Poisson(1.0))),
    "scale.* prior of 'sigma'": handlers.scale(regression, 0.5),
    "mask changes the prior of 'b_scale'": handlers.mask(partial(models.horseshoe, "b", 2), np.array(False)),
    "inside the plate 'copies'": in_a_plate,
    "Two sites are named 'sigma'": lambda: (regression(), regression()),
    "density of 'term' is random": subsampled,
    "density of 'y' is random": handlers.block(regression, hide=["sigma"]),
    "X depends on 'shift'": lambda: models.partial_factor(X - numpyro.sample("shift", dist.Normal()), y, 1),
    "n_factors must be a plain integer": lambda: models.mgps(jnp.sin(X)),
    "density of 'X' is not finite": lambda: models.mgps(jnp.sin(with_gaps(X, (0, 0))), 1),
    "Columns 0, 4 repeat": partial(models.partial_factor, X[:, [0, 1, 2, 3, 0]], y, 1, noise_floor=0),
    "Column 0 never varies": partial(models.sparse_partial_factor, X * [0, 1, 1, 1], y, 1, noise_floor=0),
    "no latent site": lambda: None,
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_site(message):
    with pytest.raises(ValueError, match=message):
        start(REFUSED[message])


def test_a_start_is_retried_until_its_density_is_finite():
    def model():
        numpyro.factor("wall", jnp.where(numpyro.sample("level", dist.Normal()) > 1.5, 0, -jnp.inf))

    assert start(model).z["level"] > 1.5
    with pytest.raises(ValueError, match="'wall' is not finite"):
        start(model, init_strategy=init_to_value(values={"level": 0.0}))


AWKWARD = {
    "constant column": np.column_stack([X, np.full(8, 3.0)]),
    "empty column": with_gaps(X, np.s_[:, 1]),
    "one column": X[:, :1],
    "two rows": X[:2],
}


@pytest.mark.parametrize("model", [models.partial_factor, models.sparse_partial_factor, models.mgps])
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_tables_start_inside_the_support(model, name):
    table = AWKWARD[name]
    data = (table,) if model is models.mgps else (table, y[: len(table)])
    program = Program(partial(model, n_factors=2), data, {})
    plan = make_plan(program)
    inputs = (
        program.run(jax.tree.map(lambda like: np.ones(like.shape, like.dtype), plan.latent)).blocks[0].inputs
    )
    sites = plan.sweeps[0].adapter.start(jax.tree.map(np.asarray, inputs), np.random.default_rng(0), ())
    trace = program.run({name: jnp.asarray(sites[name], like.dtype) for name, like in plan.latent.items()})
    assert [name for name in trace.samples if not np.isfinite(trace.log_probability(name))] == []


GROUPS = datasets.make_grouped_regression(n_samples=60, n_groups=2, loading=2, random_state=0)[:2]
HELD = {
    "loading_included": np.ones((20, 4), int),
    "theta_included": np.ones(4, int),
    "factor_cluster": np.arange(4),
}


@pytest.mark.parametrize("name", HELD)
def test_a_sparse_start_suits_the_structure_that_a_user_holds(name):
    model = partial(models.sparse_partial_factor, *GROUPS, 4)
    assert set(HELD) - set(start(handlers.condition(model, {name: HELD[name]})).z) == {name}


def test_a_term_on_the_coefficients_leaves_independent_groups_apart_at_the_start():
    def model():
        numpyro.factor("term", -(models.sparse_partial_factor(*GROUPS, 2).beta.sum() ** 2))

    assert len(set(start(model).z["factor_cluster"].tolist())) == 2


def test_a_categorical_site_matches_a_closed_form():
    chances, means = np.array([0.5, 0.1, 0.3, 0.1]), np.array([0.0, 1, 2, 1.5])

    def model():
        label = numpyro.sample("label", dist.Categorical(chances))
        numpyro.sample("seen", dist.Normal(jnp.asarray(means)[label]), obs=1.5)

    found = np.array(run(model, draws=4000).get_samples()["label"])[:, None] == np.arange(4)
    expected = chances * np.exp(-((1.5 - means) ** 2) / 2)
    errors = found.std(0) / np.sqrt(numpyro.diagnostics.effective_sample_size(1.0 * found[None]))
    assert (abs(found.mean(0) - expected / expected.sum()) < 4 * errors).all()
    assert errors.max() < 0.02


def test_a_users_own_sites_match_a_closed_form():
    """A Bernoulli site by Metropolis steps, and sites inside a scan by NUTS."""

    def model():
        on = numpyro.sample("on", dist.Bernoulli(0.3))

        def step(level, _):
            return (level := numpyro.sample("level", dist.Normal(level))), level

        numpyro.sample("seen", dist.Normal(scan(step, 0.0, None, length=2)[0] + 2 * on), obs=2.0)

    draws = run(model, draws=4000).get_samples()
    odds = 0.3 / 0.7 * np.exp(4 / 6)
    chance = odds / (1 + odds)
    for values, expected in ((draws["on"], chance), (draws["level"][:, 1], (1 - chance) * 4 / 3)):
        error = values.std() / np.sqrt(
            numpyro.diagnostics.effective_sample_size(np.array(values, float)[None])
        )
        assert abs(values.mean() - expected) < 4 * error < 0.15
