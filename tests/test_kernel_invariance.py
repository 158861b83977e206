"""The composed kernel leaves the joint distribution of users' models unchanged, by every route."""

from dataclasses import replace
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers

from pfr_numpyro import CovariancePrior, GibbsWithinHMC, RegressionPrior, models
from pfr_numpyro.covariance.adapter import CovarianceAdapter
from pfr_numpyro.kernel import plan
from pfr_numpyro.kernel.tracing import Program
from pfr_numpyro.run.runner import numerics
from pfr_numpyro.spectral.spectrum import Spectrum
from tests.invariance import PROBLEMS, Invariance
from tests.kernel_support import quick_compilation, with_gaps  # noqa: F401
from tests.regression_problems import LARGEST_DATUM

N, P = 4, 3
DEFAULT = RegressionPrior(location_scale=1.0)
PAPER = replace(RegressionPrior.resolve("paper"), location_scale=1.0)
COVARIANCE = CovariancePrior(mean_scale=1.0, min_noise_rate=0.3)
COLUMN = np.linspace(-1, 1.5, N)
WHOLE = {"X": np.zeros((N, P)), "y": np.zeros(N)}
GAPPED = {"X": with_gaps(WHOLE["X"], (0, 0), (1, 2)), "y": with_gaps(WHOLE["y"], 1)}
ROWS = np.random.default_rng(1).random((N, P))
SPECTRUM = Spectrum.of(ROWS, ((0, P),), 1.0, [3, 0.4, 1])
KERNELS = models.read_kernels(ROWS)


def invariance(model, template):
    """``model(data)`` observes each site that ``template`` names, with the gaps that it shows.

    A site's log density is a statistic too, unless it is flat: it ties the site to those it depends on.
    What the model reads from X, such as a kernel's columns, comes from one example and stays fixed.
    """
    kernel = GibbsWithinHMC(model, step_size=0.15, max_tree_depth=2)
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
        trace = handlers.trace(handlers.seed(handlers.uncondition(model), key)).get_trace(example)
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
            if name not in ("rho", "derivative_order") and not (name in z and site["fn"].support.is_discrete):
                found[f"density of {name}"] = 1 + site["fn"].log_prob(site["value"]).sum() / np.size(
                    site["value"]
                )
        return found

    return Invariance(simulate, sweep, statistics)


def effect(name="effect"):
    return numpyro.sample(name, dist.Normal())


def watch(name, value, data, noise=0.15):
    """A user's term: a noisy reading of a bounded function of ``value``."""
    numpyro.sample(name, dist.Normal(jnp.arctan(value).mean(), noise), obs=data[name])


def offset_and_latent_counts(data):
    fit = models.partial_factor(data["X"], None, 1, effect() * COLUMN, prior=DEFAULT, noise_floor=0.3)
    numpyro.sample("counts", dist.Poisson(4 * jax.nn.sigmoid(fit.y)), obs=data["counts"])
    numpyro.sample("forecast", dist.Poisson(2 * jax.nn.sigmoid(fit.beta[0])))


def offset_of_a_tall_probit(data):
    offset = effect() * np.linspace(-1, 2, len(data["y"]))
    models.partial_factor(data["X"], data["y"], 1, offset, prior=PAPER, binary=True)


def offset_of_a_sparse_model(data):
    models.sparse_partial_factor(data["X"], data["y"], 2, effect() * COLUMN, prior=DEFAULT, noise_floor=0.3)


def offset_with_errors_groups_and_weights(data):
    rows = {"groups": [0, 1, 1, 0], "weights": [0.3, 1, 1, 2], "suspicion": [0, 0, 0.5, 0]}
    settings = {"robust": True, "expected_error_rate": 0.25, **rows, **FLOORED}
    settings |= {"spectrum": SPECTRUM, "kernels": KERNELS}
    models.partial_factor(data["X"], data["y"], 1, effect() * COLUMN, **settings)


def mean_and_hyperparameter_of_a_covariance(data):
    shift = numpyro.deterministic("X shift", effect() * COLUMN[:, None])
    rho = numpyro.sample("users' rho", dist.Beta(2, 2))
    models.divide_and_conquer(data["X"] - shift, 2, 2, rho, prior=COVARIANCE, robust=True, correlated=True)


def counts_on_the_mean(data):
    fit = models.partial_factor(data["X"], None, 1, prior=DEFAULT, noise_floor=0.3)
    numpyro.sample("counts", dist.Poisson(4 * jax.nn.sigmoid(fit.mean)), obs=data["counts"])


def terms_on_the_loadings_and_a_global_scale(data):
    with handlers.trace() as trace:
        models.partial_factor(data["X"], data["y"], 1, spectrum=SPECTRUM, **FLOORED)
    watch("on loadings", trace["loadings"]["value"], data)
    watch("on direct_scale", trace["direct_scale"]["value"], data)
    watch("on derivative_scale", trace["derivative_scale"]["value"], data)


def priors_alone(data):
    coefficients = (
        models.horseshoe("a", P) + models.point_mass("b", P) + models.mgps_loadings("c", P, 2)[:, 1]
    )
    numpyro.sample("y", dist.Normal(jnp.arctan(coefficients), 0.5), obs=data["y"])


def terms_on_every_site(function, template, **settings):
    """A model with a term on each latent and deterministic site of ``function``, and its template."""

    def sites(data):
        with handlers.trace() as trace:
            function(*(data[name] for name in template), n_factors=2, **settings)
        return {
            f"on {name}": site["value"]
            for name, site in trace.items()
            if name not in template and site["type"] != "plate"
        }

    def model(data):
        for name, value in sites(data).items():
            watch(name, value, data, 0.4)

    return model, template | dict.fromkeys(jax.eval_shape(handlers.seed(partial(sites, template), 0)), 0.0)


COUNTS = {"X": GAPPED["X"], "counts": np.zeros(N, int)}
X_ALONE = {"X": WHOLE["X"]}
FLOORED = {"prior": DEFAULT, "noise_floor": 0.3}
CASES = {
    "feeding: offset and latent counts": lambda: (offset_and_latent_counts, COUNTS),
    "feeding: offset of a tall probit": lambda: (
        offset_of_a_tall_probit,
        {"X": np.zeros((7, 2)), "y": with_gaps(np.zeros(7), 1)},
    ),
    "feeding: mean and rho": lambda: (mean_and_hyperparameter_of_a_covariance, X_ALONE),
    "depending: loadings and two scales": lambda: (
        terms_on_the_loadings_and_a_global_scale,
        WHOLE | {"on loadings": 0.0, "on direct_scale": 0.0, "on derivative_scale": 0.0},
    ),
    "depending: priors alone": lambda: (priors_alone, {"y": np.zeros(P)}),
    "depending: all of sharded": partial(
        terms_on_every_site, models.divide_and_conquer, X_ALONE, rho="learn", prior=COVARIANCE
    ),
    "feeding: offset of a robust fit with a spectrum and kernels": lambda: (
        offset_with_errors_groups_and_weights,
        GAPPED,
    ),
    "feeding: offset of sparse": lambda: (offset_of_a_sparse_model, GAPPED),
    "depending: counts on the mean": lambda: (counts_on_the_mean, COUNTS),
    "depending: all of dense": partial(terms_on_every_site, models.partial_factor, GAPPED, **FLOORED),
    "depending: all of dense, paper": partial(terms_on_every_site, models.partial_factor, WHOLE, prior=PAPER),
    "depending: all of sparse, paper": partial(
        terms_on_every_site, models.sparse_partial_factor, WHOLE, prior=PAPER
    ),
    "depending: all of mgps": partial(terms_on_every_site, models.mgps, X_ALONE, prior=COVARIANCE),
    "depending: all of sparse": partial(terms_on_every_site, models.sparse_partial_factor, WHOLE, **FLOORED),
}


QUICK = {"feeding: offset and latent counts"}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[] if case in QUICK else pytest.mark.slow) for case in CASES]
)
def test_the_kernel_is_exact(case):
    invariance(*CASES[case]()).drift(problems=PROBLEMS // 2).assert_exact(min_moved=0.05)


def test_a_kernel_that_overlooked_a_users_term_would_fail():
    """This fault changes which steps run, so it cannot be a traced flag."""
    plan_sweep = CovarianceAdapter.__init__

    def model(data):
        watch("on mean", models.mgps(data["X"], 0, prior=COVARIANCE).mean, data)

    with mock.patch.object(
        CovarianceAdapter, "__init__", lambda self, block, _, unused: plan_sweep(self, block, ["X"], unused)
    ):
        drift = invariance(model, {"X": WHOLE["X"], "on mean": 0.0}).drift(problems=5000)
    drift.assert_caught("density of on mean")
