"""The joint samplers leave the joint distribution of their NumPyro statements unchanged."""

import jax.numpy as jnp
import pytest

from pfr_numpyro.regression.joint import responses
from pfr_numpyro.regression.joint.utilities import Redraw
from tests.joint_problems import JointProblem
from tests.regression_problems import wrap

PROBLEMS = 20_000


def without_jacobian(on, original, stream, unmixing, coupling, forms, n):
    return original(stream, unmixing, coupling, forms, jnp.where(on, 1e-3, n))


def with_wide_level(on, original, redraw, errors, means):
    return original(redraw._replace(level=redraw.level * (1 + 2 * on)), errors, means)


RESPONSES = JointProblem(
    n=6, gaps=True, wrong=True, faults={"no Jacobian": wrap(responses, "update_unmixing", without_jacobian)}
)
CLASSES = JointProblem(
    n=6,
    kind="binary",
    wrong=True,
    stretches=((0, 3),),
    faults={"wide level": wrap(Redraw, "lead", with_wide_level)},
)
OTHERS = {
    "responses on every term": JointProblem(size=2, stretches=((0, 3),), nonlinear=True, n_groups=2, k=1),
    "tall responses": JointProblem(size=2, n=14, p=2, k=0, wrong=True),
    "tall classes": JointProblem(kind="binary", size=4, n=16, p=2, k=1, gaps=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("problem", [RESPONSES, CLASSES], ids=["responses", "classes"])
def test_the_sweep_is_exact_and_a_fault_is_caught(problem):
    problem.invariance.drift(problems=PROBLEMS).assert_exact()
    problem.invariance.drift(*problem.faults, problems=PROBLEMS // 4).assert_caught()


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_the_sweep_is_exact_with_other_terms_and_shapes(name):
    OTHERS[name].invariance.drift(problems=PROBLEMS).assert_exact()
