"""Posteriors of tiny factor regressions by importance sampling, in NumPy and SciPy alone.

Only the constants that the prior reads from X come from the package.
"""

from types import SimpleNamespace

import numpy as np
from scipy import stats

from pfr_numpyro.regression.terms.ridge import NoiseRidge

DRAWS = 100_000


def scales(rng, shape=0.5, low=0.0, high=np.inf, size=()):
    """A scale whose square is a ratio of gammas, redrawn while it is out of bounds."""
    values = np.zeros((DRAWS, *size))
    while (outside := (values <= low) | (values >= high)).any():
        values[outside] = np.sqrt(rng.gamma(shape, size=outside.sum()) / rng.gamma(0.5, size=outside.sum()))
    return values


def given_predictors(rng, X, mean, loadings, noise_sd, **others):
    """Resample prior draws of a one-factor model by the likelihood of X, and draw their scores."""
    deviations = (X - mean[:, None]) / noise_sd[:, None]
    precision = 1 + ((loadings / noise_sd) ** 2).sum(1)
    linear = np.einsum("dnp,dp->dn", deviations, loadings / noise_sd)
    log_weights = (linear**2).sum(1) / precision / 2 - (deviations**2).sum((1, 2)) / 2
    log_weights -= len(X) * (np.log(noise_sd).sum(1) + np.log(precision) / 2)
    kept = rng.choice(DRAWS, DRAWS, p=normalized(log_weights))
    draws = {"mean": mean, "loadings": loadings, "noise_sd": noise_sd, "precision": precision, **others}
    fit = SimpleNamespace(**{name: values[kept] for name, values in draws.items()})
    fit.scores = (
        linear[kept] + np.sqrt(fit.precision)[:, None] * rng.normal(size=linear.shape)
    ) / fit.precision[:, None]
    return fit


def regression(rng, X, prior, floor, binary=False):
    """The default ``partial_factor`` with one factor, given X and before y is seen."""
    p, wide = X.shape[1], prior.location_scale
    size = abs(rng.standard_cauchy(DRAWS))
    psi = np.sqrt((1 + floor**2) / rng.uniform(size=(DRAWS, p)) ** 2 - 1)
    loadings = size[:, None] * rng.normal(size=(DRAWS, p))
    fit = given_predictors(rng, X, rng.normal(0, wide, (DRAWS, p)), loadings, psi, size=size)
    # The bounds of docs/priors.md.
    most, local = (prior.max_effect, max(p / 2, 5)) if binary else (np.inf, np.inf)
    theta = rng.normal(0, scales(rng, high=most) * fit.size * scales(rng, high=5 if binary else np.inf))
    gamma = rng.normal(
        0, scales(rng, high=most / max(p / 2, 5), size=[1]) * scales(rng, high=local, size=[p])
    )
    for unit in (1, NoiseRidge(p, most).read_local_scales(X)):
        gamma += scales(rng, 0.25, high=most / np.sqrt(p), size=[1]) * unit * rng.normal(size=(DRAWS, p))
    fit.sigma = scales(rng, 1, 0.3 if binary else 3 * prior.min_noise, most, size=[1])
    fit.y_mean = rng.normal(0, wide, (DRAWS, 1)) + fit.scores * theta[:, None] + gamma @ X.T
    fit.beta = gamma + fit.loadings / fit.noise_sd**2 * (theta / fit.precision)[:, None]
    fit.residual_sd = np.sqrt(fit.sigma[:, 0] ** 2 + theta**2 / fit.precision)
    return fit


def covariance(rng, X, prior):
    """The published ``mgps`` with one factor, given X."""
    p = X.shape[1]
    loadings = rng.standard_t(3, (DRAWS, p)) / np.sqrt(
        rng.gamma(prior.first_shape, 1 / prior.delta_rate, (DRAWS, 1))
    )
    noise_sd = rng.exponential(1 / prior.noise_rate, (DRAWS, p)) ** -0.5
    return given_predictors(rng, X, rng.normal(0, prior.mean_scale, (DRAWS, p)), loadings, noise_sd)


def normalized(log_weights):
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def posterior_means(weighted_draws, replicates=8):
    """Bounded quantities' posterior means, their standard errors, and their means before y is seen.

    ``weighted_draws(rng)`` gives each row's log likelihood, and the quantities in columns.
    """
    after, before = [], []
    for seed in range(replicates):
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            log_likelihood, quantities = weighted_draws(np.random.default_rng(seed))
        after.append(normalized(np.nan_to_num(log_likelihood.sum(1), nan=-np.inf)) @ np.arctan(quantities))
        before.append(np.arctan(quantities).mean(0))
    return np.mean(after, 0), stats.sem(after), np.mean(before, 0)
