"""Rows that are scans or copies of one sample."""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.stats import false_discovery_control
from sklearn.neighbors import NearestNeighbors

from pfr_numpyro.spectral.components import fill_gaps
from pfr_numpyro.spectral.gross_values import robust_units
from pfr_numpyro.spectral.rank import centered, principal_scores

MOST_SCANS = 40
MOST_DAMPED = 10
CLIP = 6.0
# Repeats are at most this share as far apart as the next row is. Where y is seldom tied, and most rows' ties
# are their nearest neighbours, the second is enough.
CLEAR_RATIO, LEAST_RATIO = 0.7, 0.9
FALSE_DISCOVERY_RATE = 0.02
ROUNDING = 1e-6


def find_repeats(
    X: Float[np.ndarray, "n p"], y: Float[np.ndarray, " n"], groups: Int[np.ndarray, " n"]
) -> Int[np.ndarray, " n"]:
    """A number for each row's sample. Repeats share a group, and their responses are equal or NaN.

    A row's nearest neighbours are its repeats if they are far closer than the next. Among points that are
    scattered in d dimensions, a ratio of distances under r has the chance r^d. That and the chance of the tie
    in y are judged over all rows by the procedure of Benjamini and Hochberg (1995).
    """
    n, (units, _) = len(y), robust_units(X)
    _, level, counts = np.unique(y, return_inverse=True, return_counts=True)
    unlabelled = np.isnan(y)
    if n < 6 or not units.shape[1] or not (unlabelled.any() or counts.max() > 1):
        return np.arange(n)
    units = np.clip(units, -CLIP, CLIP)
    damped = min(MOST_DAMPED, n // 8, units.shape[1] // 2, n if len(counts) <= 2 else len(counts) // 2)
    search = NearestNeighbors(n_neighbors=min(MOST_SCANS, n // 2), algorithm="brute")
    distances, nearest = search.fit(_damp_factors(fill_gaps(units, MOST_DAMPED), damped)).kneighbors()
    identical = distances <= ROUNDING * np.sqrt(units.shape[1])
    # Among a few discrete columns, rows coincide by chance. So no distance counts as less than one step.
    distances = np.maximum(distances, max(_least_step(units), ROUNDING))

    tied = (level[nearest] == level[:, None]) | unlabelled[nearest] | unlabelled[:, None]
    tied = np.logical_and.accumulate(tied & (groups[nearest] == groups[:, None]), axis=1)
    ratios = np.where(tied[:, :-1], distances[:, :-1] / distances[:, 1:], 1)
    # Copies of one scan are closer still than the other scans, so the last clear gap counts.
    clear = ratios <= CLEAR_RATIO
    last_clear = ratios.shape[1] - 1 - clear[:, ::-1].argmax(axis=1)
    last = np.where(clear.any(axis=1), last_clear, ratios.argmin(axis=1))
    linked = np.arange(nearest.shape[1]) <= last[:, None]
    ratio = np.where(linked[:, :-1], ratios, 1).min(axis=1)

    tie_chance = np.where(unlabelled | unlabelled[nearest[:, 0]], 1, (counts[level] - 1) / (n - 1))
    dimension = _dimension(distances, np.where(ratio <= CLEAR_RATIO, last + 1, 0), units.shape[1])
    chance = tie_chance * np.where(ratio <= CLEAR_RATIO, ratio**dimension, 1)
    chance = np.where(ratio <= LEAST_RATIO, chance, 1)
    linked &= (false_discovery_control(chance) <= FALSE_DISCOVERY_RATE)[:, None]
    if _ties_are_copies(identical, level[nearest] == level[:, None], counts[level] * ~unlabelled):
        linked |= identical & (level[nearest] == level[:, None]) & (groups[nearest] == groups[:, None])
    rows, places = np.nonzero(linked)
    samples = connected_components(coo_array((np.ones(len(rows)), (rows, nearest[rows, places])), (n, n)))[1]
    # An unlabelled row may have joined rows whose responses differ.
    pairs = np.unique(np.column_stack([samples, level])[~unlabelled], axis=0)
    mixed = np.bincount(pairs[:, 0], minlength=n)[samples] > 1
    return np.unique(np.column_stack([samples, level * mixed]), axis=0, return_inverse=True)[1]


def _damp_factors(X: Float[np.ndarray, "n p"], count: int) -> Float[np.ndarray, "n r"]:
    """Principal scores, with the first ``count`` shrunk to the size of the next.

    Different samples of one concentration or class are close along the factors alone. Scans are close in
    every other direction too, and may differ along the factors, as by a baseline.
    """
    scores, singular = principal_scores(centered(X))
    return scores * np.minimum(singular, singular[min(count, len(singular) - 1)])


def _least_step(X: Float[np.ndarray, "n p"]) -> float:
    """The least difference between two values of any column."""
    steps = np.diff(np.sort(X, axis=0), axis=0)
    return float(np.where(steps > 0, steps, np.inf).min())


def _dimension(distances: Float[np.ndarray, "n m"], skipped: Int[np.ndarray, " n"], most: int) -> float:
    """The local dimension, from the growth of the distances past each row's own repeats (Levina and Bickel 2004)."""
    first, last = (
        np.minimum(skipped + 1, distances.shape[1] - 1),
        np.minimum(skipped + 9, distances.shape[1] - 1),
    )
    rows = np.arange(len(distances))
    growth = np.log(distances[rows, last] / distances[rows, first]).sum()
    return float(np.clip(np.log((last + 1) / (first + 1)).sum() / max(growth, ROUNDING), 1, most))


def _ties_are_copies(
    identical: Bool[np.ndarray, "n m"], tied: Bool[np.ndarray, "n m"], sharing: Int[np.ndarray, " n"]
) -> bool:
    """Whether nearly all ties in y are between identical rows, and y takes too many values to tie by chance."""
    ties, n = np.maximum(sharing - 1, 0).sum(), len(sharing)
    return bool(
        (identical & tied & (sharing[:, None] > 0)).sum() >= 0.9 * ties > 0 and ties < 0.1 * n * (n - 1)
    )
