"""Inclusion probabilities of tiny problems, worked out in NumPy and SciPy with nothing from the package."""

import itertools

import numpy as np
from scipy import special, stats


def standardized(values):
    return (values - values.mean(0)) / values.std(0, ddof=1)


def by_enumeration(X, y):
    """P(λ_j ≠ 0) under the default prior without factors, for p < 50: every subset, and σ and ω on a grid."""
    X, y = standardized(X), standardized(y)
    n, p = X.shape
    sigma, omega = np.geomspace(0.02, 5, 200)[:, None], np.geomspace(0.2, 500, 801)[1::2]
    log_prior = 2 * np.log(sigma) - 1.5 * np.log1p(sigma**2) + np.log(omega) - np.log1p(omega**2)
    subsets, weights = np.array(list(itertools.product([False, True], repeat=p))), []
    for subset in subsets:
        values, vectors = np.linalg.eigh(X[:, subset] @ X[:, subset].T + 100**2)
        fixed = np.arange(n) == n - 1
        variance = sigma[..., None] ** 2 + np.where(fixed, values, omega[:, None] ** 2 * np.abs(values))
        log_likelihood = -(np.log(variance) + (y @ vectors) ** 2 / variance).sum(-1) / 2
        size = subset.sum()
        weights.append(special.logsumexp(log_likelihood + log_prior) + special.betaln(1 + size, 9 + p - size))
    return special.softmax(weights) @ subsets


def by_importance_sampling(X, y, draws=1_000_000):
    """P(β_j ≠ 0) and then P(λ_j ≠ 0) under the default prior with one factor and no floor, and their errors.

    Draws are weighted by the joint normal likelihood of (x, y), with scores and means integrated out.
    All but the noise scales come from the prior.
    """
    rng, table = np.random.default_rng(0), standardized(np.column_stack([X, y]))
    n, p = X.shape

    def scale(shape, low=0.0, high=np.inf, size=(draws, 1)):
        values = np.zeros(size)
        while (outside := (values <= low) | (values >= high)).any():
            values[outside] = np.sqrt(stats.betaprime(shape, 0.5).rvs(outside.sum(), rng))
        return values

    proposal, spread = stats.lognorm(0.6, scale=0.7), scale(1, 0.2)
    noise = proposal.rvs((draws, p + 1), rng)
    psi, sigma = noise[:, :p], noise[:, p:]
    log_ratio = (np.log(noise) - 1.5 * np.log1p(noise**2) - proposal.logpdf(noise)).sum(1)
    slab = (rng.choice([-1, 1], (draws, p)) + spread * rng.normal(size=(draws, p))) / np.hypot(1, spread)
    members = rng.random((draws, p)) < rng.beta(2, 1, (draws, 1))
    loadings = members * psi * scale(2, 0.3) * slab
    bears = (members.sum(1, keepdims=True) > 1) & (rng.random((draws, 1)) < 0.5)
    theta = bears * scale(0.5, 0.2, 1) * rng.normal(size=(draws, 1))
    direct = rng.random((draws, p)) < rng.beta(1, 9, (draws, 1))
    gamma = direct * scale(0.5, 0.2) * rng.normal(size=(draws, p))

    # (x, y − γᵀx) is a one-factor model, whose covariance is diagonal plus rank one.
    axis, scatter = np.column_stack([loadings, theta]) / noise, table.T @ table
    residual, along = np.column_stack([-gamma, np.ones(draws)]), axis / noise
    along = np.column_stack([along[:, :p], np.zeros(draws)]) + along[:, p:] * residual
    squares = (n - 1) * (psi**-2).sum(1) + (residual @ scatter * residual).sum(1) / sigma[:, 0] ** 2
    size = 1 + (axis**2).sum(1)
    log_determinant = np.log(size) + 2 * np.log(noise).sum(1)
    weights = special.softmax(
        log_ratio - ((n - 1) * log_determinant + squares - (along @ scatter * along).sum(1) / size) / 2
    )
    indicators = np.column_stack([direct | (members & bears), direct])
    mean = weights @ indicators
    return mean, np.sqrt(weights**2 @ (indicators - mean) ** 2)
