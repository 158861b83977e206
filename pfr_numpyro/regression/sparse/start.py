"""The default sparse prior's number of factors, and its dispersed starting points, in NumPy."""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import connected_components

from pfr_numpyro.regression.factors import FactorData, FactorState
from pfr_numpyro.regression.sparse import prior
from pfr_numpyro.regression.sparse.memberships import Clustering
from pfr_numpyro.regression.start import start_factors, with_gaps
from pfr_numpyro.spectral import rank
from pfr_numpyro.spectral.factor_analysis import clear_scores, varimax
from pfr_numpyro.spectral.screening import normal_scores, unit_columns

# The automatic number of factors is a multiple of this, and at least this many above the significant ones.
FACTOR_STEP = 4
MOST_WEAK_FACTORS = 6
WIDE = 20
# The precision with which its predictors measure a factor, below which it counts as weakly measured.
WEAK_PRECISION = 30
# Among more factors than this, single chance links would join nearly all of them.
FEW_FACTORS = 20


class NormalizedX(NamedTuple):
    """X less its means, the same with unit norms, and its normal scores with unit norms."""

    deviations: Float[np.ndarray, "n p"]
    unit: Float[np.ndarray, "n p"]
    ranked: Float[np.ndarray, "n p"]


def choose_n_factors(X: Float[np.ndarray, "n p"]) -> int:
    """This prior switches surplus factors off, so it gets more, in steps that programs can share.

    It can also describe a factor on a few columns of many, which the singular values do not show. Two groups
    that must share a factor are selected together, and significant factors suggest that weak ones remain.
    Those can be found only in a table that is not much wider than it is long.
    """
    most = rank.most_automatic_factors(*X.shape)
    significant = max(rank.choose_n_factors(X) - rank.SPARE_FACTORS, clear_scores(X, most).shape[1])
    weak = min(significant, MOST_WEAK_FACTORS) if X.shape[1] <= WIDE * len(X) else 0
    return min((1 + math.ceil((significant + weak) / FACTOR_STEP)) * FACTOR_STEP, most)


def clustered_starts(data: FactorData, count: int, rng: np.random.Generator) -> list[FactorState]:
    """The dense starts, rotated towards the zeros that the prior favours."""
    k, X = int(data.n_factors), with_gaps(data)
    significant, deviations = clear_scores(X, k), rank.centered(X)
    starts = start_factors(data, k, count, rng, significant)
    columns = NormalizedX(deviations, unit_columns(deviations), unit_columns(normal_scores(deviations, rng)))
    row_sd = np.where(np.asarray(data.weights) > 0, data.weights, 1) ** -0.5
    starts = [dense._replace(scores=dense.scores / row_sd) for dense in starts]
    starts = [_clustered_start(dense, columns, significant.shape[1], rng) for dense in starts]
    return [start._replace(scores=start.scores * row_sd) for start in starts]


def one_loading_each(loadings: Float[np.ndarray, "k p"]) -> Float[np.ndarray, "k p"]:
    """One loading a predictor, which suits any clusters, and members enough for any factor to be active."""
    sizes = np.abs(loadings)
    factor = np.where(sizes.any(0), sizes.argmax(0), -1)
    slots, predictors = linear_sum_assignment(sizes.repeat(prior.LEAST_MEMBERS, axis=0), maximize=True)
    factor[predictors] = slots // prior.LEAST_MEMBERS
    return (np.arange(len(loadings))[:, None] == factor) * np.where(loadings == 0, 0.1, loadings)


def _varimax_scores(
    scores: Float[np.ndarray, "k n"], unit: Float[np.ndarray, "n p"], rng: np.random.Generator
) -> Float[np.ndarray, "k n"]:
    """Orthonormal scores with the same span, rotated by varimax from a random angle."""
    basis = np.linalg.qr(rng.standard_normal((len(scores),) * 2))[0] @ np.linalg.qr(scores.T)[0].T
    return varimax(basis @ unit) @ basis


def _find_clusters(
    correlations: Float[np.ndarray, "k p"], ranked: Float[np.ndarray, "n p"], n_significant: int
) -> tuple[Int[np.ndarray, " k"], Int[np.ndarray, " p"]]:
    """The clusters of the factors and of the predictors, from their correlations with each other.

    A factor's markers are the predictors that correlate significantly with it, and with no other more. A
    principal component takes in its chance correlations with unrelated predictors, so the sum of its markers
    stands in for it. Two factors are linked if that sum is related to two markers of the other. One is enough
    between a few weakly measured factors, which chains part more easily than they join.
    """
    (k, p), n, squares = correlations.shape, len(ranked), correlations**2
    least_marker, least_related = (
        -np.expm1(-prior.significance_threshold(count) / (n - 1)) for count in (k * p, p)
    )
    nearest = squares.argmax(0)
    markers = (np.arange(k)[:, None] == nearest) & (squares > least_marker)
    marker_sums = unit_columns(ranked @ (markers * correlations).T)
    related = (marker_sums.T @ ranked) ** 2 > least_related
    weak = (markers * squares / np.maximum(1 - squares, 1e-9)).sum(1) < WEAK_PRECISION
    links_needed = np.where(np.outer(weak, weak) & (k <= FEW_FACTORS), 1, 2)
    clusters = connected_components(1.0 * related @ markers.T >= links_needed)[1]

    # A factor without markers joins the cluster that it describes best. One that is only noise stays alone,
    # since within a cluster it would take thousands of sweeps to empty.
    cluster_markers = markers.any(0)[:, None] & (clusters[nearest, None] == np.arange(k))
    explained, totals = squares @ cluster_markers, squares.sum(1)
    is_significant = (-totals).argsort().argsort() < n_significant
    joins = ~markers.any(1) & (explained.max(1) > totals / 4) & is_significant
    clusters = np.where(joins, explained.argmax(1), clusters)
    return clusters, clusters[nearest]


def _clustered_start(
    dense: FactorState, columns: NormalizedX, n_significant: int, rng: np.random.Generator
) -> FactorState:
    """All factors start, each from the predictors of its own cluster, with their significant loadings.

    Surplus factors empty far sooner than missing ones form. Among collinear predictors, factors that start as
    blends of unrelated groups take thousands of sweeps to part.
    """
    (k, p), n, psi = dense.loadings.shape, len(columns.unit), np.asarray(dense.psi)
    scores = _varimax_scores(np.asarray(dense.scores), columns.unit, rng)
    clusters, predictor_clusters = _find_clusters(scores @ columns.unit, columns.ranked, n_significant)
    for cluster in np.unique(predictor_clusters):
        own, unit = clusters == cluster, columns.unit[:, predictor_clusters == cluster]
        scores[own] = _varimax_scores(scores[own] @ unit @ unit.T, unit, rng)
    units = scores @ columns.deviations / np.sqrt(n) / psi
    members = (clusters[:, None] == predictor_clusters) & (n * units**2 > prior.significance_threshold(p))
    scale = np.sqrt((members * units**2).sum(1) / np.maximum(members.sum(1), 1))
    counts = np.append(members.sum(1), p - members.any(0).sum()) + 0.5
    weights = sum(prior.weight_concentration(k)) * counts / counts.sum()
    scales = rng.uniform(0.5, 2, 2) + np.array([prior.OVERLAP_SCALE.low, prior.LOADING_SPREAD.low])
    fields: dict[str, Any] = {"scores": np.sqrt(n) * scores, "loadings": np.where(members, units * psi, 0)}
    fields["loading_scale"] = np.maximum(scale, 2 * prior.LOADING_SCALE.low)
    return dense._replace(**fields, loading_prior=Clustering._make([clusters, np.log(weights), *scales]))
