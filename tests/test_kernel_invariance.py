"""The composed kernel leaves the joint distribution of users' models unchanged, by every route."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers

from pfr_numpyro import CovariancePrior, GibbsWithinHMC, RegressionPrior, models
from pfr_numpyro.inference.kernel import plan
from pfr_numpyro.inference.kernel.tracing import Program
from pfr_numpyro.inference.runner import numerics
from tests.invariance import PROBLEMS, measure_drift
from tests.kernel_support import with_gaps
from tests.regression_problems import LARGEST_DATUM

N, P = 4, 3
DEFAULT = RegressionPrior(location_scale=1.0)
PAPER = replace(RegressionPrior.resolve("paper"), location_scale=1.0)
COVARIANCE = CovariancePrior(mean_scale=1.0, min_noise_rate=0.3)
COLUMN = np.linspace(-1, 1.5, N)
WHOLE = {"X": np.zeros((N, P)), "y": np.zeros(N)}
GAPPED = {"X": with_gaps(WHOLE["X"], (0, 0), (1, 2)), "y": with_gaps(WHOLE["y"], 1)}


def drift(model, template, step_size=0.15, problems=PROBLEMS // 2):
    """``model(data)`` observes each site that ``template`` names, with the gaps that it shows.

    Every site's log density is a statistic too, which ties it to the sites that it depends on.
    """
    kernel = GibbsWithinHMC(model, step_size=step_size, max_tree_depth=2)
    example = {
        name: part + np.random.default_rng(0).random(part.shape) if name == "X" else part
        for name, part in template.items()
    }
    with numerics("float64"):
        facts = plan.make_plan(Program(model, (example,), {})).facts
        fresh = kernel.init(jax.random.key(0), 0, None, (example,))
        fresh = fresh._replace(information=jax.tree.map(lambda zero: zero + 2, fresh.information))

    def simulate(key):
        key = jax.random.wrap_key_data(jax.random.key_data(key), impl="threefry2x32")
        trace = handlers.trace(handlers.seed(handlers.uncondition(model), key)).get_trace(template)
        shifts = {name: trace.get(f"{name} shift", {"value": 0})["value"] for name in template}
        data = {name: trace[name]["value"] + shifts[name] + template[name] for name in template}
        return {name: trace[name]["value"].astype(like.dtype) for name, like in fresh.z.items()}, data

    def sweep(key, z, data):
        moved = kernel.sample(fresh._replace(z=z, rng_key=key), (data,)).z
        workable = jnp.stack([jnp.nanmax(abs(part)) for part in data.values()]).max() < LARGEST_DATUM
        return jax.tree.map(lambda new, old: jnp.where(workable, new, old), moved, z)

    def statistics(z, data):
        found = {name: jnp.arcsinh(value) for name, value in z.items()}
        for name, site in Program(model, (data,), {}, facts).run(z).samples.items():
            if not name.endswith(("included", "rate", "forecast")):
                found[f"density of {name}"] = 1 + site["fn"].log_prob(site["value"]).sum() / np.size(
                    site["value"]
                )
        return found

    return measure_drift(simulate, sweep, statistics, problems=problems)


def effect(name="effect"):
    return numpyro.sample(name, dist.Normal())


def watch(name, value, data):
    """A user's term: a noisy reading of a bounded function of ``value``."""
    numpyro.sample(name, dist.Normal(jnp.arctan(value).mean(), 0.15), obs=data[name])


def offset_and_latent_counts(data):
    fit = models.partial_factor(data["X"], None, 1, effect() * COLUMN, prior=DEFAULT, noise_floor=0.3)
    numpyro.sample("counts", dist.Poisson(4 * jax.nn.sigmoid(fit.y)), obs=data["counts"])
    numpyro.sample("forecast", dist.Poisson(2 * jax.nn.sigmoid(fit.beta[0])))


def offset_of_a_tall_probit(data):
    offset = effect() * np.linspace(-1, 2, len(data["y"]))
    models.partial_factor(data["X"], data["y"], 1, offset, prior=PAPER, binary=True)


def offset_of_a_sparse_model(data):
    models.sparse_partial_factor(data["X"], data["y"], 1, effect() * COLUMN, prior=DEFAULT, noise_floor=0.3)


def mean_and_hyperparameter_of_a_covariance(data):
    shift = numpyro.deterministic("X shift", effect() * COLUMN[:, None])
    rho = numpyro.sample("users' rho", dist.Beta(2, 2))
    models.divide_and_conquer(data["X"] - shift, 2, 2, rho, prior=COVARIANCE)


def counts_on_the_mean(data):
    fit = models.partial_factor(data["X"], None, 1, prior=DEFAULT, noise_floor=0.3)
    numpyro.sample("counts", dist.Poisson(4 * jax.nn.sigmoid(fit.mean)), obs=data["counts"])


def terms_on_the_loadings_and_a_global_scale(data):
    with handlers.trace() as trace:
        models.partial_factor(data["X"], data["y"], 1, prior=DEFAULT, noise_floor=0.3)
    watch("on loadings", trace["loadings"]["value"], data)
    watch("on direct_scale", trace["direct_scale"]["value"], data)


def priors_alone(data):
    coefficients = (
        models.horseshoe("a", P) + models.point_mass("b", P) + models.mgps_loadings("c", P, 2)[:, 1]
    )
    numpyro.sample("y", dist.Normal(jnp.arctan(coefficients), 0.5), obs=data["y"])


COUNTS = {"X": GAPPED["X"], "counts": np.zeros(N, int)}
TALL = {"X": np.zeros((7, 2)), "y": with_gaps(np.zeros(7), 1)}
FEEDING = {
    offset_and_latent_counts: COUNTS,
    offset_of_a_tall_probit: TALL,
    offset_of_a_sparse_model: GAPPED,
    mean_and_hyperparameter_of_a_covariance: {"X": WHOLE["X"]},
}
DEPENDING = {
    counts_on_the_mean: COUNTS,
    terms_on_the_loadings_and_a_global_scale: WHOLE | {"on loadings": 0.0, "on direct_scale": 0.0},
    priors_alone: {"y": np.zeros(P)},
}


@pytest.mark.parametrize("model", FEEDING)
def test_users_variables_that_feed_ours(model):
    drift(model, FEEDING[model]).assert_exact(min_moved=0.05)


@pytest.mark.parametrize("model", DEPENDING)
def test_users_terms_that_depend_on_ours(model):
    drift(model, DEPENDING[model]).assert_exact(min_moved=0.05)


def test_a_kernel_that_overlooked_a_users_term_would_fail(monkeypatch):
    adapter = plan.FAMILIES["covariance"]
    monkeypatch.setitem(plan.FAMILIES, "covariance", type("Blind", (adapter,), {"__init__": blind(adapter)}))

    def model(data):
        watch("on mean", models.mgps(data["X"], 0, prior=COVARIANCE).mean, data)

    assert "density of on mean" in drift(model, {"X": WHOLE["X"], "on mean": 0.0}, problems=5000).drifting


def blind(adapter):
    return lambda self, block, held, unused: adapter.__init__(self, block, ["X"], unused)
