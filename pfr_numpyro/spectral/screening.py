"""Factors on so few variables that no eigenvalue of a wide table shows them, though single pairs do."""

import numpy as np
from jaxtyping import Float, Int
from scipy import special

# The chance that independent normal columns give any pair at all.
FALSE_PAIR_RATE = 0.02
# The share of a pair's critical squared correlation that the ranks of its values must reach too.
RANK_SHARE = 2 / 3
BLOCK = 1024


def find_groups(
    X: Float[np.ndarray, "n p"],
    residuals: Float[np.ndarray, "n p"],
    known_scores: Float[np.ndarray, "n r"],
    leverage: Float[np.ndarray, " p"],
    max_groups: int,
) -> tuple[Float[np.ndarray, "k n"], Float[np.ndarray, "k p"]]:
    """Grow at most ``max_groups`` groups, each around the most correlated pair of residuals that is left.

    ``leverage`` is each column's share in the known scores. Removing those correlates the residuals of the
    columns that made them, so such pairs need a higher correlation.
    Returns each group's unit scores, and their correlations with its members' residuals.
    """
    n, p = X.shape
    scores: list[np.ndarray] = []
    correlations: list[np.ndarray] = []
    if max_groups > 0:
        unit, free, rng = unit_columns(residuals), np.ones(p, bool), np.random.default_rng(0)
        dof = (~np.isnan(X)).sum(axis=0) - 1 - known_scores.shape[1]
        pair_cutoff = critical_square(dof, FALSE_PAIR_RATE / (p * (p - 1) / 2))
        member_cutoff = critical_square(dof, FALSE_PAIR_RATE / p)
        strength, partner = best_earlier_partners(unit.astype(np.float32))
        cutoff = np.maximum(pair_cutoff, pair_cutoff[partner])
        odds = leverage / np.maximum(1 - leverage, 1e-8)
        seeds = np.flatnonzero(np.sqrt(strength) > np.sqrt(cutoff) + np.sqrt(odds * odds[partner]))
        for seed in seeds[np.argsort(-strength[seeds], kind="stable")]:
            pair = np.array([seed, partner[seed]])
            if free[pair].all() and _rank_square(X[:, pair], known_scores, rng) > RANK_SHARE * cutoff[seed]:
                score, correlation = _grow(unit, pair, member_cutoff)
                members = np.union1d(pair, np.flatnonzero(correlation))
                free[members] = False
                unit[:, members] -= np.outer(score, correlation[members])
                scores.append(score)
                correlations.append(correlation)
                if len(scores) == max_groups:
                    break
    return np.reshape(scores, (-1, n)), np.reshape(correlations, (-1, p))


def best_earlier_partners(
    unit: Float[np.ndarray, "n p"],
) -> tuple[Float[np.ndarray, " p"], Int[np.ndarray, " p"]]:
    """Each column's largest squared correlation with an earlier one, and which that is."""
    p = unit.shape[1]
    strength, partner = np.zeros(p), np.zeros(p, int)
    for start in range(0, p, BLOCK):
        rows = slice(start, start + BLOCK)
        for first in range(0, start + 1, BLOCK):
            squares = (unit[:, rows].T @ unit[:, first : first + BLOCK]) ** 2
            squares = np.tril(squares, -1) if first == start else squares
            best = squares.argmax(axis=1)
            found = squares[np.arange(len(best)), best]
            partner[rows] = np.where(found > strength[rows], first + best, partner[rows])
            strength[rows] = np.maximum(found, strength[rows])
    return strength, partner


def _grow(
    unit: Float[np.ndarray, "n p"], pair: Int[np.ndarray, " 2"], cutoff: Float[np.ndarray, " p"]
) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " p"]]:
    """The first principal component of the pair and its correlates, and its significant correlations."""
    members = pair
    for _ in range(2):
        score = np.linalg.svd(unit[:, members], full_matrices=False)[0][:, 0]
        correlation = score @ unit
        correlation[correlation**2 < cutoff] = 0
        members = np.union1d(pair, np.flatnonzero(correlation))
    return score, correlation


def _rank_square(
    pair: Float[np.ndarray, "n 2"], known_scores: Float[np.ndarray, "n r"], rng: np.random.Generator
) -> float:
    """The squared partial correlation of normal scores.

    A shared outlier, or a few coincidences in 0/1 columns, can give a large correlation but not this one.
    """
    seen = ~np.isnan(pair).any(axis=1)
    pair, design = pair[seen], np.column_stack([np.ones(seen.sum()), known_scores[seen]])
    if len(pair) < design.shape[1] + 3:
        return 0.0
    normal = normal_scores(pair, rng)
    left, right = unit_columns(normal - design @ np.linalg.lstsq(design, normal)[0]).T
    return float(left @ right) ** 2


def normal_scores(columns: Float[np.ndarray, "n p"], rng: np.random.Generator) -> Float[np.ndarray, "n p"]:
    """The normal quantile of each value's rank in its column, with ties broken at random."""
    ranks = np.lexsort((rng.random(columns.shape), columns), axis=0).argsort(axis=0)
    return special.ndtri((ranks + 0.5) / len(columns))


def unit_columns(columns: Float[np.ndarray, "n p"]) -> Float[np.ndarray, "n p"]:
    return columns / np.maximum(np.linalg.norm(columns, axis=0), 1e-8)


def critical_square(dof: Int[np.ndarray, " p"], level: float) -> Float[np.ndarray, " p"]:
    """The squared correlation that independent normal columns exceed with probability ``level``."""
    distinct, place = np.unique(dof, return_inverse=True)
    return np.where(distinct > 2, special.betainccinv(0.5, (distinct - 1) / 2, level), np.inf)[place]
