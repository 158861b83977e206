import jax.numpy as jnp
import pytest

from pfr_numpyro.core import scales
from pfr_numpyro.regression import coefficients as regression_coefficients
from pfr_numpyro.regression import factors as regression_factors
from tests.regression_problems import PROBLEM_KINDS


@pytest.mark.parametrize("kind", PROBLEM_KINDS)
def test_sweep_leaves_the_joint_distribution_unchanged(kind):
    PROBLEM_KINDS[kind].drift().assert_exact()


def test_a_psi_step_that_leaves_out_y_is_caught(monkeypatch):
    def without_y(stream, values, count, squares, shape, low=0.0, shrinkage=None):
        return scales.update_scales(stream, values, count, squares, shape, low)

    monkeypatch.setattr(regression_factors, "update_scales", without_y)
    assert PROBLEM_KINDS["paper"].drift().drifting


def test_a_relocation_that_ignores_the_data_is_caught(monkeypatch):
    relocate = regression_coefficients.relocate_scales

    def blind(stream, local, omega, sigma, design, target, *rest):
        return relocate(stream, local, omega, sigma, design, jnp.zeros_like(target), *rest)

    monkeypatch.setattr(regression_coefficients, "relocate_scales", blind)
    assert PROBLEM_KINDS["default"].drift().drifting
