"""The examples of docs/numpyro.md agree with an independent reference, on a small problem."""

import ast
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, Predictive
from scipy import special, stats

from pfr_numpyro import CovariancePrior, RegressionPrior, models
from tests import kernel_reference as reference
from tests.kernel_reference import DRAWS
from tests.kernel_support import run

pytestmark = pytest.mark.slow

X = np.array([[-1.3, -0.9], [-0.6, -1.0], [-0.1, 0.5], [0.4, -0.2], [0.8, 1.1], [1.2, 0.7]])
Y = np.array([-1.2, 0.1, -0.4, 2.4, 0.6, 1.9])
BATCH, COUNTS, LABELS = np.arange(6) % 2, np.array([0, 1, 1, 4, 2, 5]), np.array([0, 0, 1, 1, 2, 2])
PRIOR, FLOOR = RegressionPrior(location_scale=1.0), 0.3
COVARIANCE = replace(CovariancePrior.resolve("paper"), mean_scale=1.0)


@pytest.fixture(scope="module")
def examples():
    """The page's imports and functions, without its runs."""
    page = (Path(__file__).parent.parent / "docs" / "numpyro.md").read_text(encoding="utf-8")
    tree = ast.parse("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)))
    tree.body = [
        node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef)
    ]
    namespace = {}
    exec(compile(tree, "numpyro.md", "exec"), namespace)
    return namespace


def sample(model, *data, draws=8000, prior=PRIOR):
    floor = {"noise_floor": FLOOR} if prior is PRIOR else {}
    model = partial(model, n_factors=1, prior=prior, **floor)
    with jax.enable_x64(True):
        return model, jax.device_get(run(model, X, *data, warmup=500, draws=draws).get_samples())


def assert_agrees(columns, weighted_draws):
    """Within Monte Carlo error, which is itself small beside what y changes."""
    ours = np.arctan(np.column_stack(columns))
    expected, their_error, without_y = reference.posterior_means(weighted_draws)
    error = np.hypot(their_error, ours.std(0) / np.sqrt(effective_sample_size(ours[None])))
    np.testing.assert_array_less(abs(ours.mean(0) - expected) / error, 4)
    assert (abs(expected - without_y) / error).max() > 12


def regression(rng):
    return reference.regression(rng, X, PRIOR, FLOOR)


def test_batch_effects(examples):
    def weighted(rng):
        fit, spread = regression(rng), abs(rng.normal(size=(DRAWS, 1)))
        effects = spread * rng.normal(size=(DRAWS, 2))
        log_likelihood = stats.norm.logpdf(Y, fit.y_mean + effects[:, BATCH], fit.sigma)
        return log_likelihood, np.hstack([fit.beta, fit.sigma, spread, effects])

    draws = sample(examples["batch_effects"], BATCH, 2, Y)[1]
    assert_agrees([draws[name] for name in ("beta", "sigma", "spread", "effects")], weighted)


def test_plain_nuts_on_the_marginal_form():
    def weighted(rng):
        fit = regression(rng)
        return stats.norm.logpdf(Y, fit.y_mean, fit.sigma), np.hstack([fit.beta, fit.sigma, fit.noise_sd])

    kernel = NUTS(partial(models.partial_factor, prior=PRIOR, noise_floor=FLOOR, n_factors=1, marginal=True))
    mcmc = MCMC(kernel, num_warmup=500, num_samples=4000, progress_bar=False)
    with jax.enable_x64(True):
        draws = jax.device_get(
            jax.jit(lambda key: mcmc.run(key, X, Y) or mcmc.get_samples())(jax.random.key(0))
        )
    assert_agrees([draws[name] for name in ("beta", "sigma", "psi")], weighted)


def test_overdispersed_counts(examples):
    def weighted(rng):
        fit = regression(rng)
        latent = rng.normal(fit.y_mean, fit.sigma)
        return COUNTS * latent - np.exp(latent), np.hstack([fit.beta, fit.sigma, latent])

    model, draws = sample(examples["overdispersed_counts"], COUNTS)
    assert_agrees([draws[name] for name in ("beta", "sigma", "y")], weighted)
    # As many new rows as training rows, in reverse: the training rows' latent responses must not come back.
    predicted = Predictive(model, {name: value[::8] for name, value in draws.items()})(
        jax.random.key(0), X[::-1]
    )
    assert np.median(predicted["counts"][:, 0]) > np.median(predicted["counts"][:, -1])


def test_poisson_counts(examples):
    def weighted(rng):
        fit = regression(rng)
        return COUNTS * fit.y_mean - np.exp(fit.y_mean), np.hstack([fit.beta, fit.noise_sd, fit.sigma])

    draws = sample(examples["poisson_counts"], COUNTS)[1]
    assert_agrees([draws[name] for name in ("beta", "psi", "sigma")], weighted)


def test_student_noise(examples):
    def weighted(rng):
        fit = regression(rng)
        return stats.t.logpdf(Y, 4, fit.y_mean, fit.sigma), np.hstack([fit.beta, fit.noise_sd, fit.sigma])

    draws = sample(examples["student_noise"], Y)[1]
    assert_agrees([draws[name] for name in ("beta", "psi", "sigma")], weighted)


def test_three_classes(examples):
    def weighted(signs, rng):
        fit = reference.regression(rng, X, PRIOR, FLOOR, binary=True)
        return special.log_ndtr(signs * fit.y_mean / fit.sigma), fit.beta / fit.residual_sd[:, None]

    model, draws = sample(examples["three_classes"], LABELS, draws=4000)
    assert_agrees([draws["first.beta"]], partial(weighted, np.array([-1, 1, 1])[LABELS]))
    assert_agrees([draws["second.beta"]], partial(weighted, np.array([0, -1, 1])[LABELS]))
    predicted = Predictive(model, draws)(jax.random.key(0), X[[0, 5]])["labels"]
    assert stats.mode(predicted).mode.tolist() == [0, 2]


def test_additive_nonlinear_model(examples):
    def weighted(rng):
        fit = reference.covariance(rng, X, COVARIANCE)
        residuals = (X - fit.mean[:, None] - fit.scores[..., None] * fit.loadings[:, None]) / fit.noise_sd[
            :, None
        ]
        basis = np.concatenate([np.tanh(residuals), np.exp(-(residuals**2) / 2)], axis=2)
        weights = rng.normal(0, abs(rng.standard_cauchy((DRAWS, 1)) * rng.standard_cauchy((DRAWS, 4))))
        slope, level = rng.normal(size=(2, DRAWS, 1))
        sigma = np.sqrt(rng.uniform(size=(DRAWS, 1)) ** -2 - 1)
        mean = level + slope * fit.scores + np.einsum("dnb,db->dn", basis, weights)
        return stats.norm.logpdf(Y, mean, sigma), np.hstack([weights, slope * fit.loadings, level, sigma])

    draws = sample(examples["additive"], Y, prior=COVARIANCE)[1]
    through_factor = draws["slopes"] * draws["loadings"][:, 0]
    assert_agrees([draws["weights"], through_factor, draws["level"], draws["sigma"]], weighted)
