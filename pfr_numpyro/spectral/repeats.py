"""Rows that are scans or copies of one sample."""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import binom
from scipy.stats import false_discovery_control
from sklearn.neighbors import NearestNeighbors

from pfr_numpyro.spectral.components import fill_gaps
from pfr_numpyro.spectral.gross_values import gross_values, robust_units
from pfr_numpyro.spectral.rank import centered, principal_scores

FEWEST_ROWS, FEWEST_COLUMNS, FEWEST_LEVELS = 6, 4, 8
MOST_SCANS = 100
MOST_DAMPED = 10
CLIP = 6.0
# Repeats are at most this share as far apart as the next row is. Where y has many levels, and the rows of
# most tied levels are one another's nearest, the second is enough.
CLEAR_RATIO, LEAST_RATIO = 0.7, 0.9
FALSE_DISCOVERY_RATE = 0.02
# Once this share of the tied rows are repeats, so are the rest within this many times their median distance.
COMMON_SHARE, REACH = 0.25, 1.25
# Scans may each have their own reading of y, within this share of its spread. A tall table is not harmed.
CLOSE, TALL = 0.3, 10
ROUNDING = 1e-6

type ByNeighbour = Bool[np.ndarray, "n m"]


def find_repeats(
    X: Float[np.ndarray, "n p"],
    y: Float[np.ndarray, " n"],
    groups: Int[np.ndarray, " n"],
    nominal: bool = False,
) -> Int[np.ndarray, " n"]:
    """A number for each row's sample. Repeats share a group, and their responses agree or are NaN.

    The numbers of a ``nominal`` y name classes, so there X must tell, however many they are.
    """
    samples = _closest_repeats(X, y, groups, nominal)
    _, first, sample = np.unique(samples, return_index=True, return_inverse=True)
    if len(first) == len(y):
        return samples
    # Copies of one scan are closer still than the other scans, which therefore take a second search.
    responses = np.full(len(first), np.nan)
    np.fmax.at(responses, sample, y)
    return _closest_repeats(X[first], responses, groups[first], nominal)[sample]


def _closest_repeats(
    X: Float[np.ndarray, "n p"], y: Float[np.ndarray, " n"], groups: Int[np.ndarray, " n"], nominal: bool
) -> Int[np.ndarray, " n"]:
    n, unlabelled = len(y), np.isnan(y)
    _, level, counts = np.unique(y, return_inverse=True, return_counts=True)
    levels = 2 if nominal else len(counts) - int(unlabelled.any())
    own_readings = levels >= FEWEST_LEVELS and X.shape[1] >= max(FEWEST_COLUMNS, n / TALL)
    if n < FEWEST_ROWS or not (own_readings or unlabelled.any() or counts.max() > 1):
        return np.arange(n)
    units = robust_units(X)[0]
    units = np.where(gross_values(units), np.nan, np.clip(units, -CLIP, CLIP))
    if not (p := units.shape[1]):
        return np.arange(n)
    damped = min(MOST_DAMPED, n // 8, p // 2, n if levels <= 2 else levels // 2)
    search = NearestNeighbors(n_neighbors=min(MOST_SCANS, n // 2), algorithm="brute")
    distances, nearest = search.fit(_damp_factors(fill_gaps(units, MOST_DAMPED), damped)).kneighbors()

    together = groups[nearest] == groups[:, None]
    equal = together & (level[nearest] == level[:, None]) & ~unlabelled[:, None]
    ties = np.where(unlabelled, 0, counts[level] - 1)
    copies = equal & (distances <= ROUNDING * np.sqrt(p))
    # Copies are plain if they are nearly all the ties, and y has too many values for that to be chance.
    linked = copies & (copies.sum() >= 0.9 * ties.sum()) & (ties.mean() < 0.1 * n)
    # Among a few discrete columns, rows coincide by chance. So no distance counts as less than one step.
    distances = np.maximum(distances, max(_least_step(units), ROUNDING))
    unknown = together & (unlabelled[nearest] | unlabelled[:, None])
    if p < FEWEST_COLUMNS:
        equal, unknown = copies, unknown & (distances <= ROUNDING)
    near = _far_closer(distances, equal, unknown, ties, p, levels)
    if near.any() and (near & equal).any(axis=1).sum() >= COMMON_SHARE * (ties > 0).sum():
        near |= equal & (distances <= REACH * np.median(distances[near]))

    samples = _components(nearest, linked | near)
    if own_readings:
        tolerance = CLOSE * np.subtract(*np.nanquantile(y, [0.84, 0.16])) / 2
        ordered = np.sort(y[~unlabelled])
        close = together & (np.abs(y[nearest] - y[:, None]) <= tolerance)
        sharing = np.searchsorted(ordered, y + tolerance, "right") - np.searchsorted(ordered, y - tolerance)
        wider = _far_closer(distances, close, np.zeros_like(close), np.maximum(sharing - 1, 0), p, levels=0)
        # Real tables have some near twins, so this must be how the table was made.
        if (wider & ~equal).any(axis=1).sum() >= COMMON_SHARE * (~unlabelled).sum():
            return _components(
                nearest, linked | near | wider | (close & (distances <= REACH * np.median(distances[wider])))
            )
    # An unlabelled row may have joined rows whose responses differ.
    pairs = np.unique(np.column_stack([samples, level])[~unlabelled], axis=0)
    mixed = np.bincount(pairs[:, 0], minlength=n)[samples] > 1
    return np.unique(np.column_stack([samples, level * mixed]), axis=0, return_inverse=True)[1]


def _components(nearest: Int[np.ndarray, "n m"], linked: ByNeighbour) -> Int[np.ndarray, " n"]:
    (rows, places), n = np.nonzero(linked), len(nearest)
    return connected_components(coo_array((np.ones(len(rows)), (rows, nearest[rows, places])), (n, n)))[1]


def _far_closer(
    distances: Float[np.ndarray, "n m"],
    equal: ByNeighbour,
    unknown: ByNeighbour,
    ties: Int[np.ndarray, " n"],
    p: int,
    levels: int,
) -> ByNeighbour:
    """Each row's first few neighbours, if their y is ``equal`` or ``unknown`` and the next is much further.

    Among points that are scattered in d dimensions, a ratio of distances under r has the chance r^d. That and
    the chance of the tie in y are judged over all rows by the procedure of Benjamini and Hochberg (1995).
    """
    n, counts = len(ties), np.arange(1, distances.shape[1])
    possible = np.logical_and.accumulate(equal | unknown, axis=1)[:, :-1]
    ratios = np.where(possible, distances[:, :-1] / distances[:, 1:], 1)
    clear = ratios <= CLEAR_RATIO
    dimension = _dimension(distances, clear.any(axis=1) * (ratios.argmin(axis=1) + 1), p)
    chances = np.where(equal[:, 0], ties / (n - 1), 1)[:, None] * ratios**dimension
    chances = np.where(clear, chances, 1)
    whole = (np.cumsum(equal, axis=1)[:, :-1] == counts) & (counts == ties[:, None]) & (ratios <= LEAST_RATIO)
    if levels < FEWEST_LEVELS or whole.sum() < (ties > 0).sum() / 2:
        whole &= clear
    chances = np.where(whole, np.minimum(chances, 1 / binom(n - 1, counts)), chances)
    found = false_discovery_control(chances.min(axis=1)) <= FALSE_DISCOVERY_RATE
    count = found * (chances.argmin(axis=1) + 1)
    return np.arange(distances.shape[1]) < count[:, None]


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
    """The local dimension (Levina and Bickel 2004), from the distances past each row's own repeats."""
    first, last = (
        np.minimum(skipped + 1, distances.shape[1] - 1),
        np.minimum(skipped + 9, distances.shape[1] - 1),
    )
    rows = np.arange(len(distances))
    growth = np.log(distances[rows, last] / distances[rows, first]).sum()
    return float(np.clip(np.log((last + 1) / (first + 1)).sum() / max(growth, ROUNDING), 1, most))
