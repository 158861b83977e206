"""A quick factor analysis, which counts factors, and from which chains and the optimiser start."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from pfr_numpyro.spectral.rank import centered, principal_scores
from pfr_numpyro.spectral.screening import find_groups

MAX_ROUNDS = 8
# A row's noise is judged as if it had this many more values, of average noise.
ROW_PRIOR_COUNT = 30
MIN_NOISE_SHARE = 1e-5
VARIMAX_STEPS = 60


class Spectral(NamedTuple):
    """The first ``rank`` factors stand above the noise, and the others follow by falling strength.

    ``row_variance`` is each row's noise variance relative to the average row's. ``median_noise`` is the
    columns' before small groups are fitted, since those fit repeated columns exactly. ``mostly_groups`` says
    that the groups, which normal loadings could not describe, explain more than the broad factors do.
    """

    loadings: Float[np.ndarray, "k p"]
    scores: Float[np.ndarray, "n k"]
    noise_variance: Float[np.ndarray, " p"]
    row_variance: Float[np.ndarray, " n"]
    mean: Float[np.ndarray, " p"]
    rank: int
    median_noise: float
    mostly_groups: bool = False


def spectral_fit(X: Float[np.ndarray, "n p"], max_rank: int) -> Spectral:
    """The factors that eigenvalues show, then those of small groups, which no chain would find by itself."""
    broad = _eigen_fit(X, max_rank)
    fit = _with_groups(X, broad, max_rank)
    outside = ~fit.loadings[broad.rank : fit.rank].any(axis=0)
    if fit.rank == broad.rank or outside.mean() <= 0.5:
        return fit
    if broad.rank:
        broad = _supported_by(X, broad, outside)
        fit = _with_groups(X, broad, max_rank)
    explained = (fit.loadings[: fit.rank] ** 2).sum(axis=1)
    by_chance = fit.noise_variance.sum() / len(X)
    by_groups, by_broad = explained[broad.rank :].sum(), (explained[: broad.rank] - by_chance).sum()
    return fit._replace(mostly_groups=by_groups > by_broad)


def clear_scores(X: Float[np.ndarray, "n p"], most: int) -> Float[np.ndarray, "n r"]:
    """The scores of at most ``most`` factors that stand above the noise, in a table with any columns."""
    deviations, gaps = centered(X), np.isnan(X)
    usable = ((~gaps).sum(axis=0) > 2) & (np.ptp(deviations, axis=0) > 1e-12)
    most = min(most, len(X) - 2, usable.sum() - 1)
    if most < 1:
        return np.zeros((len(X), 0))
    table = np.where(gaps, np.nan, deviations)[:, usable] / deviations[:, usable].std(axis=0)
    fit = spectral_fit(table, most)
    return fit.scores[:, : fit.rank]


def _with_groups(X: Float[np.ndarray, "n p"], fit: Spectral, max_rank: int) -> Spectral:
    """Add a factor for each group of columns whose residuals are significantly correlated."""
    (n, p), rank, row_scale = X.shape, fit.rank, np.sqrt(fit.row_variance)[:, None]
    known = fit.scores[:, :rank]
    residuals = np.nan_to_num(X - fit.mean - known @ fit.loadings[:rank], copy=False)
    residuals /= row_scale
    basis = np.linalg.qr(known / row_scale)[0]
    residuals -= basis @ (basis.T @ residuals)
    leverage = (np.linalg.qr((fit.loadings[:rank] / np.sqrt(fit.noise_variance)).T)[0] ** 2).sum(axis=1)
    scores, correlations = find_groups(X, residuals, known, leverage, min(max_rank, p - 1) - rank)
    variance = np.einsum("np,np->p", residuals, residuals) / (n - 1)
    unexplained = variance * np.maximum(1 - (correlations**2).sum(axis=0), MIN_NOISE_SHARE)
    return fit._replace(
        loadings=np.insert(fit.loadings, [rank], correlations * np.sqrt(variance), axis=0)[:max_rank],
        scores=np.insert(fit.scores, [rank], scores.T * row_scale * np.sqrt(n - 1), axis=1)[:, :max_rank],
        noise_variance=np.where(correlations.any(axis=0), unexplained, fit.noise_variance),
        rank=rank + len(scores),
    )


def _supported_by(X: Float[np.ndarray, "n p"], fit: Spectral, columns: Bool[np.ndarray, " p"]) -> Spectral:
    """Keep as many factors as these columns show by themselves. The rest were blends of small groups."""
    rank = fit.rank
    whitened = (fit.loadings[:rank] / np.sqrt(fit.noise_variance))[:, columns]
    directions = np.linalg.eigh(whitened @ whitened.T)[1][:, ::-1]
    kept = directions[:, : _eigen_fit(X[:, columns], rank).rank]
    return fit._replace(
        loadings=np.vstack([kept.T @ fit.loadings[:rank], fit.loadings[rank:]]),
        scores=np.hstack([fit.scores[:, :rank] @ kept, fit.scores[:, rank:]]),
        rank=kept.shape[1],
    )


def _eigen_fit(X: Float[np.ndarray, "n p"], max_rank: int) -> Spectral:
    """Alternate between the noise of rows and columns, and the eigenvectors of the data divided by it.

    The rank counts eigenvalues beyond the edge of the Marchenko–Pastur law. Without the rows' weights, each
    unusually noisy row would count. Gaps take the current fit. X is roughly centred.
    """
    n, p = X.shape
    missing = np.isnan(X)
    observed, filled = n - missing.sum(axis=0), np.where(missing, 0, X)
    variance = np.einsum("np,np->p", filled, filled) / (observed - 1)
    noise_variance, ranks = variance, [0]
    row_variance = np.einsum("np,np,p->n", filled, filled, 1 / variance) + ROW_PRIOR_COUNT
    while len(ranks) <= MAX_ROUNDS and not (len(ranks) > 3 and ranks[-1] == ranks[-3]):
        row_variance /= row_variance.mean()
        # A filled gap has no noise, so a column with gaps would otherwise look quieter than it is.
        row_scale, column_scale = np.sqrt(row_variance)[:, None], np.sqrt(noise_variance * observed / n)
        mean = (1 / row_variance) @ filled / (1 / row_variance).sum()
        whitened = filled - mean
        whitened /= row_scale
        whitened /= column_scale

        scores, singular = principal_scores(whitened)
        scores, eigenvalues = scores[:, :max_rank], singular[:max_rank] ** 2
        above_edge = int((eigenvalues > _noise_edge(n - 1 - ranks[-1], p - ranks[-1])).sum())
        rank = min(above_edge, 4 * (n - 1) // 5, p - 1)
        ranks.append(rank)
        projections = scores.T @ whitened * column_scale
        # Noise adds about n - 1 to every eigenvalue, which the loadings leave out.
        signal_share = np.maximum(1 - (n - 1) / np.maximum(eigenvalues, n - 1), 0.01)
        loadings = projections * np.sqrt(signal_share / (n - 1))[:, None]

        column_squares = np.einsum("np,np->p", whitened, whitened) * column_scale**2
        residual_share = (column_squares - (n - 1) * (loadings[:rank] ** 2).sum(axis=0)) / variance
        # A column with few values is fitted exactly, so each is given one more value, of typical noise.
        dof = np.maximum(observed - 1 - rank, 0)
        typical_share = np.median(residual_share / np.maximum(dof, 1))
        noise_variance = variance * np.maximum((residual_share + typical_share) / (dof + 1), MIN_NOISE_SHARE)

        leverage = scores[:, :rank] ** 2
        row_squares = np.maximum(np.einsum("np,np->n", whitened, whitened) - leverage @ eigenvalues[:rank], 0)
        row_squares *= row_variance / np.maximum(1 - leverage.sum(axis=1), 0.05)
        row_variance = row_squares + ROW_PRIOR_COUNT * max(row_squares.mean() / p, MIN_NOISE_SHARE)
        scores = scores * row_scale
        if missing.any():
            np.copyto(filled, mean + scores[:, :rank] @ projections[:rank], where=missing)
    scores, row_variance = scores * np.sqrt(n - 1), row_variance / row_variance.mean()
    median_noise = float(np.median(noise_variance))
    return Spectral(loadings, scores, noise_variance, row_variance, mean, rank, median_noise)


def _noise_edge(n: int, p: int) -> float:
    """The largest squared singular value of n x p unit noise, plus four times its Tracy–Widom scale."""
    root = np.sqrt(n) + np.sqrt(p)
    return root * (root + 4 * (n**-0.5 + p**-0.5) ** (1 / 3))


def varimax(loadings: Float[np.ndarray, "k p"]) -> Float[np.ndarray, "k k"]:
    """The rotation that makes each factor's squared loadings most unequal (Kaiser 1958)."""
    rotation, criterion = np.eye(len(loadings)), 0.0
    for _ in range(VARIMAX_STEPS):
        rotated = rotation @ loadings
        squares = rotated**2
        gradient = rotated * (squares - squares.mean(axis=1, keepdims=True)) @ loadings.T
        left, values, right = np.linalg.svd(gradient)
        rotation, previous, criterion = left @ right, criterion, values.sum()
        if criterion <= previous * (1 + 1e-5):
            break
    return rotation
