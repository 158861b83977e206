"""The term and the likelihood of docs/architecture.md work everywhere, once each is listed."""

import re
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from numpyro import handlers
from numpyro.infer import Predictive

from pfr_numpyro import GibbsWithinHMC, load, models
from pfr_numpyro.regression.likelihoods import LIKELIHOODS
from pfr_numpyro.regression.terms import ADDED_TERMS
from tests.kernel_support import run
from tests.regression_problems import Problem
from tests.regression_support import short_fit
from tests.test_kernel_invariance import COLUMN, FLOORED, GAPPED, effect, invariance

PAGE = (Path(__file__).parent.parent / "docs" / "architecture.md").read_text(encoding="utf-8")
EXAMPLES = {}
exec("\n".join(re.findall(r"^```python\n(.*?)^```", PAGE, re.M | re.S)), EXAMPLES)

# Smooth curves, of which y follows the roughness. Two responses are far off.
rng = np.random.default_rng(0)
ALL_X = rng.normal(size=(530, 1)) + 0.05 * rng.normal(size=(530, 20)).cumsum(1)
TRUTH = np.diff(ALL_X) @ rng.normal(size=19) / np.sqrt(19) / 0.05
X, y = ALL_X[:30], TRUTH[:30] + 0.1 * rng.normal(size=30) + 3 * (np.arange(30) < 2)


class WeightedSlopes(EXAMPLES["Slopes"]):
    def read_local_scales(self, X):
        return 1 / np.nanstd(np.diff(X), axis=0)


@pytest.fixture
def listed(request):
    ADDED_TERMS.append(getattr(request, "param", EXAMPLES["Slopes"]))
    LIKELIHOODS.append(EXAMPLES["StudentT"]())
    yield
    del ADDED_TERMS[-1], LIKELIHOODS[-1]


READING_FROM_X = pytest.mark.parametrize("listed", [WeightedSlopes], indirect=True)


def error(predicted):
    return np.mean((predicted - TRUTH[30:]) ** 2)


def test_the_estimator_uses_both_and_its_file_remembers_the_likelihood(request, tmp_path):
    fit = partial(short_fit, X, y, n_factors=1, standardize=False, num_warmup=300, num_samples=300)
    (plain := fit(robust=False)).save(tmp_path / "plain.nc")
    request.getfixturevalue("listed")
    (extended := fit()).save(tmp_path / "extended.nc")
    assert error(extended.predict(ALL_X[30:])) < error(plain.predict(ALL_X[30:])) / 2
    for name, model in {"plain": plain, "extended": extended}.items():
        np.testing.assert_allclose(
            load(tmp_path / f"{name}.nc").predict_interval(X), model.predict_interval(X)
        )
    # Were the name lost, the same draws would give the narrower intervals of normal noise.
    student = extended.predict_interval(X)
    del extended.idata_["posterior"].attrs["likelihood"]
    extended.save(tmp_path / "unnamed.nc")
    assert (np.diff(load(tmp_path / "unnamed.nc").predict_interval(X)) < np.diff(student)).all()
    unlisted = mock.patch("pfr_numpyro.regression.likelihoods.LIKELIHOODS", LIKELIHOODS[:2])
    with unlisted, pytest.raises(ValueError, match="the likelihood 'student_t', which this release lacks"):
        load(tmp_path / "extended.nc")


@READING_FROM_X
def test_the_kernel_samples_the_new_sites_by_gibbs_steps(listed):
    model = partial(models.partial_factor, n_factors=1, robust=True)
    steps = GibbsWithinHMC(model).steps(X, y)
    assert list(steps) == ["Gibbs"] and {"slopes", "slopes_scale"} <= set(steps["Gibbs"])
    draws = run(model, X, y, warmup=300, draws=300).get_samples()
    assert error(draws["intercept"].mean() + ALL_X[30:] @ draws["beta"].mean(0)) < 0.5 * TRUTH.var()
    # The term's fixed scales would differ on new rows, and must not reach the coefficients.
    again = Predictive(model, draws, return_sites=["beta"])(jax.random.key(0), 3 * ALL_X[30:33])
    np.testing.assert_allclose(again["beta"], draws["beta"], rtol=1e-3, atol=1e-3)


def test_the_published_prior_takes_neither(listed):
    with handlers.seed(rng_seed=0), handlers.trace() as trace:
        jax.eval_shape(lambda: models.partial_factor(X, y, 1, prior="paper", robust=True))
    assert "slopes" not in trace and "StudentT" not in type(trace["y"]["fn"]).__name__


def test_the_marginal_form_refuses_a_likelihood_with_precisions(listed):
    with pytest.raises(ValueError, match="student_t noise the scores cannot be integrated out"):
        models.partial_factor(X, y, 1, marginal=True, robust=True)


@pytest.mark.slow
@READING_FROM_X
def test_the_sweep_stays_exact(listed):
    drift = Problem(floor=0.5, robust=True).invariance.drift()
    assert {"slopes", "slopes_scale", "precisions"} <= set(drift.z)
    drift.assert_exact()


@pytest.mark.slow
def test_the_kernel_stays_exact(listed):
    def model(data):
        models.partial_factor(data["X"], data["y"], 1, effect() * COLUMN, robust=True, **FLOORED)

    drift = invariance(model, GAPPED).drift(problems=25_000)
    assert "slopes" in drift.z
    drift.assert_exact(min_moved=0.05)
