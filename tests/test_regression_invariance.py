"""The dense sweeps leave the joint distribution of the NumPyro model unchanged, and planted faults do not."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.stream import with_stream
from pfr_numpyro.regression import coefficients, factors, interweaving, rows, wrong_responses
from pfr_numpyro.regression.collapsed import Residual
from pfr_numpyro.regression.paper import PaperSampler
from pfr_numpyro.regression.terms import derivative, horseshoe
from tests.invariance import Drift, Invariance
from tests.regression_problems import Problem, wrap


def relocation_ignores_y(on, relocate, stream, local, scale, columns, given, threshold):
    moved, after = relocate(
        stream, local, scale, columns, given._replace(target=given.target * ~on), threshold
    )
    return moved, after._replace(target=given.target)


def cached_gram_is_wrong(on, build, spec, state, data, design):
    grams = {index: gram * jnp.where(on, 4, 1) for index, gram in data.response.grams.items()}
    return build(spec, state, data._replace(response=data.response._replace(grams=grams)), design)


def loadings_ignore_weights(on, statistics, state, data):
    return statistics(state, data._replace(weights=jnp.where(on, data.weights > 0, data.weights)))


def scores_ignore_weights_of_y(on, correct, residuals, drawn, variance, sigma, weights):
    return correct(residuals, drawn, variance, sigma, jnp.where(on, weights > 0, weights))


def psi_ignores_direct_effects(on, update, sampler, stream, state, data, clock):
    """ψ is drawn from X alone, and λ follows it whatever its prior says."""
    wrong = super(PaperSampler, sampler).update_noise(stream, state, data, clock)
    direct = state.response.direct.coefficients * wrong.factors.psi / state.factors.psi
    wrong = wrong._replace(response=state.response.with_effects(direct=direct))
    return jax.tree.map(
        lambda *pair: jnp.where(on, *pair), wrong, update(sampler, stream, state, data, clock)
    )


def scan_ignores_weights(on, scan, *arguments):
    return scan(*arguments[:-1], jnp.where(on, arguments[-1] > 0, arguments[-1]))


def rate_ignores_the_flags(on, update, stream, errors, data, clock):
    return errors._replace(rate=update(stream, errors._replace(flags=errors.flags & ~on), data, clock).rate)


def smoothing_ignores_the_scales_prior(on, density, log_scale, prior):
    """It keeps the prior's bounds."""
    found = density(log_scale, prior)
    return jnp.where(on & jnp.isfinite(found), 0, found)


def rows_ignore_the_kernels(on, mean, state, data, slopes):
    features = {index: columns * ~on for index, columns in data.response.features.items()}
    return mean(state, data._replace(response=data.response._replace(features=features)), slopes)


def smoothing_ignores_y(on, move, term, stream, state, gram, given, free):
    moved, after = move(term, stream, state, gram, given._replace(target=given.target * ~on), free)
    return moved, after._replace(target=given.target)


def exchange_has_a_direction(on, update, stream, system, scales, priors, moves, pairs):
    """A proposal that is made only from one side is not reversible."""
    one_sided = (pairs @ jnp.log(scales) > 0)[:, None]
    return update(stream, system, scales, priors, moves, jnp.where(on & one_sided, 0, pairs))


ADDED_FAULTS = {
    "an exchange is one-sided": wrap(coefficients, "update_global_scales", exchange_has_a_direction),
    "the smoothing ignores y": wrap(derivative.Derivative, "move_gram", smoothing_ignores_y),
    "the rows' step ignores the kernels": wrap(rows, "known_mean", rows_ignore_the_kernels),
}
DEFAULT_FAULTS = {
    "the scan for errors ignores the weights": wrap(wrong_responses, "scan_collapsed", scan_ignores_weights),
    "the rate of errors ignores the flags": wrap(wrong_responses, "update_rate", rate_ignores_the_flags),
    "relocation ignores y": wrap(horseshoe, "relocate_scales", relocation_ignores_y),
    "the cached Gram matrix is wrong": wrap(coefficients, "build_system", cached_gram_is_wrong),
    "loadings ignore X's weights": wrap(factors, "score_statistics", loadings_ignore_weights),
    "scores ignore y's weights": wrap(rows, "condition_on_y", scores_ignore_weights_of_y),
}
PROBLEMS = {
    "default, with a cached Gram matrix": Problem(
        floor=0.8, spare_factors=1, robust=True, n_groups=2, faults=DEFAULT_FAULTS
    ),
    "paper": Problem("paper"),
    "derivative and kernels, cached": Problem(
        p=6, k=0, floor=0.3, stretches=((0, 3), (4, 6)), nonlinear=True, faults=ADDED_FAULTS
    ),
}
LONGER = {
    "default probit with gaps, derivative and kernels": Problem(
        p=4,
        kind="binary",
        gaps=True,
        floor=0.3,
        robust=True,
        n_groups=2,
        stretches=((0, 2), (2, 4)),
        nonlinear=True,
    ),
    "horseshoe and derivative, tall, with gaps": Problem(
        n=16,
        p=2,
        k=0,
        gaps=True,
        lists_gaps=True,
        robust=True,
        n_groups=5,
        collapses_groups=False,
        stretches=((0, 2),),
    ),
    "paper probit, tall, with gaps, unit weights": Problem(
        "paper", n=18, p=2, k=1, spare_factors=1, kind="binary", gaps=True, floor=0.8, weighted=False
    ),
}


@pytest.mark.parametrize(
    "name", [*PROBLEMS, *(pytest.param(name, marks=pytest.mark.slow) for name in LONGER)]
)
def test_sweep_leaves_the_joint_distribution_unchanged(name):
    (PROBLEMS | LONGER)[name].invariance.drift().assert_exact()


@pytest.mark.parametrize("fault", DEFAULT_FAULTS)
def test_a_planted_fault_is_caught(fault):
    PROBLEMS["default, with a cached Gram matrix"].invariance.drift(fault, problems=20_000).assert_caught()


@pytest.mark.parametrize("fault", ADDED_FAULTS)
def test_a_planted_fault_in_an_added_term_is_caught(fault):
    PROBLEMS["derivative and kernels, cached"].invariance.drift(fault, problems=20_000).assert_caught()


class SmoothRows(Problem):
    """As in a real spectrum, the bands' powers differ by orders of magnitude, so the scale moves far."""

    @property
    def template(self):
        return ndimage.gaussian_filter1d(super().template, 2.0)


def test_the_smoothings_step_is_exact_on_its_own():
    """Within a whole sweep, the global scales' step would mend a fault in how it moves the scale."""
    problem = SmoothRows(p=12, k=0, floor=0.3, stretches=((0, 7), (7, 12)))
    sampler = problem.sampler(0)

    def update(stream, state, data):
        response, design = state.response, coefficients.weighted_design(sampler, state, data)
        covariance = coefficients.build_system(sampler, state, data, design).covariance(response.scales)
        target = design.response - design.offset - design.covariates @ response.alpha
        given = Residual(target, response.sigma, covariance, jnp.linalg.cholesky(covariance))
        gram = coefficients.gram_functions(sampler, state, data, design)[-1]
        moved, _ = sampler.terms[-1].move_gram(stream, response.terms[-1], gram, given, True)
        return state._replace(response=response._replace(terms=(*response.terms[:-1], moved)))

    def step(key, state, data):
        return problem.unless_extreme(with_stream(update, key, state, data), state, data)

    def statistics(state, data):
        found = problem.statistics(state, data)
        return {name: found[name] for name in found if name.startswith(("order", "width", "derivative_"))}

    fault = wrap(derivative, "log_scale_density", smoothing_ignores_the_scales_prior)
    invariance = Invariance(problem.simulate, step, statistics, {"fault": fault})
    # The prior is nearly flat in the scale's logarithm, so it takes many problems to see it.
    invariance.drift(problems=200_000).assert_exact()
    invariance.drift("fault", problems=200_000).assert_caught("derivative_scale")


def test_the_probits_interweaving_is_exact_on_its_own():
    """Within a whole sweep, the collapsed moves would mend most of a fault in it."""
    problem = Problem(kind="binary", k=1, floor=0.3, robust=True, n_groups=2)

    def step(key, state, data):
        moved = with_stream(partial(interweaving.interweave, problem.sampler(problem.k)), key, state, data)
        return problem.unless_extreme(state._replace(response=moved), state, data)

    def statistics(state, data):
        found = problem.statistics(state, data)
        moved = ("direct", "theta", "ridge", "group", "latent", "y_residuals", "beta")
        return {name: found[name] for name in found if name.startswith(moved)}

    def ignores_picks(on, ratio, *arguments):
        return jnp.where(on, 1, ratio(*arguments))

    def ignores_y(on, stretch, stream, log_likelihood, *arguments):
        return stretch(stream, lambda fitted: jnp.where(on, 0, log_likelihood(fitted)), *arguments)

    faults = {
        "picks": wrap(interweaving, "pick_ratio", ignores_picks),
        "y": wrap(interweaving, "stretch_parts", ignores_y),
    }
    invariance = Invariance(problem.simulate, step, statistics, faults)
    invariance.drift().assert_exact()
    for fault in faults:
        invariance.drift(fault, problems=20_000).assert_caught()


def test_the_published_priors_psi_step_is_exact_on_its_own():
    """Within a whole sweep, the coefficients' step would mend most of a fault in it."""
    problem = Problem("paper")

    def step(key, state, data):
        moved = with_stream(problem.sampler(problem.k).update_noise, key, state, data, Clock(0, 0))
        return problem.unless_extreme(moved, state, data)

    def statistics(state, data):
        found = problem.statistics(state, data)
        return {name: found[name] for name in ("psi", "x_mean", "direct", "unit direct", "x_residuals")}

    fault = wrap(PaperSampler, "update_noise", psi_ignores_direct_effects)
    invariance = Invariance(problem.simulate, step, statistics, {"fault": fault})
    invariance.drift().assert_exact()
    invariance.drift("fault").assert_caught("unit direct²")


@pytest.mark.parametrize("check", [Drift.assert_exact, Drift.assert_caught])
def test_a_sweep_that_gives_nan_neither_passes_nor_counts_as_caught(check):
    with pytest.raises(AssertionError, match="nan"):
        check(Drift({"a": np.nan, "b": 0.0}, {"a": 1.0, "b": 1.0}))
