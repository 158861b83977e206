"""The default sparse prior's number of factors, and its dispersed starting points, in NumPy."""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import connected_components

from pfr_numpyro.regression.factors import FactorData, FactorState
from pfr_numpyro.regression.sparse import prior
from pfr_numpyro.regression.sparse.memberships import Clustering
from pfr_numpyro.regression.start import leading_basis, start_factors, with_gaps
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
# The automatic number counts a cluster of more factors than the first of these as the second.
LARGE_CLUSTER, KEPT_OF_LARGE = 8, 6
CENSUS_SEED = 0xCE2505


class NormalizedX(NamedTuple):
    """X less its means, the same with unit norms, and its normal scores with unit norms."""

    deviations: Float[np.ndarray, "n p"]
    unit: Float[np.ndarray, "n p"]
    ranked: Float[np.ndarray, "n p"]

    @classmethod
    def of(cls, X: Float[np.ndarray, "n p"], rng: np.random.Generator) -> "NormalizedX":
        deviations = rank.centered(X)
        return cls(deviations, unit_columns(deviations), unit_columns(normal_scores(deviations, rng)))


class Census(NamedTuple):
    """X's significant factors' scores, and how many factors the prior would allow for all of them."""

    scores: Float[np.ndarray, "n r"]
    allowed: int

    @classmethod
    def of(cls, X: Float[np.ndarray, "n p"]) -> "Census":
        """This prior switches surplus factors off, so it gets more, in steps that programs can share.

        It can also describe a factor on a few columns of many, which the singular values do not show. Two
        groups that must share a factor are selected together, and significant factors suggest that weak ones
        remain. Those can be found only in a table that is not much wider than it is long.
        """
        most = rank.most_automatic_factors(*X.shape)
        scores = clear_scores(X, most)
        significant = max(rank.choose_n_factors(X) - rank.SPARE_FACTORS, scores.shape[1])
        weak = min(significant, MOST_WEAK_FACTORS) if X.shape[1] <= WIDE * len(X) else 0
        return cls(scores, min(_in_steps(significant + weak + FACTOR_STEP), most))

    def trimmed(self, X: Float[np.ndarray, "n p"]) -> Float[np.ndarray, "n _"] | None:
        """The scores of a few factors for each cluster, strongest first, unless no cluster is large.

        It takes factors to keep independent groups apart. Many within one group only refine its correlations,
        and have countless arrangements, between which chains do not pass.
        """
        if self.allowed <= LARGE_CLUSTER:
            return None
        rng = np.random.default_rng(CENSUS_SEED)
        columns = NormalizedX.of(X, rng)
        basis = leading_basis(columns.deviations, self.scores)[:, : self.allowed]
        correlations = _varimax_scores(basis.T, columns.unit, rng) @ columns.unit
        clusters, members = _find_clusters(correlations, columns.ranked, self.scores.shape[1])
        marked = _markers(correlations, len(X)).any(axis=0)
        sizes = np.bincount(clusters)
        if sizes.max() <= LARGE_CLUSTER:
            return None
        parts = []
        for cluster in np.flatnonzero(np.bincount(members[marked]) >= prior.LEAST_MEMBERS):
            count = KEPT_OF_LARGE if sizes[cluster] > LARGE_CLUSTER else sizes[cluster]
            vectors, singular = rank.principal_scores(columns.unit[:, marked & (members == cluster)])
            parts.append((vectors * singular)[:, :count])
        scores = np.hstack([np.zeros((len(X), 0)), *parts])
        return scores[:, np.argsort(-np.linalg.norm(scores, axis=0))]


def _in_steps(count: int) -> int:
    return math.ceil(count / FACTOR_STEP) * FACTOR_STEP


def choose_n_factors(X: Float[np.ndarray, "n p"]) -> int:
    trimmed = (census := Census.of(X)).trimmed(X)
    if trimmed is None:
        return census.allowed
    return min(max(trimmed.shape[1], KEPT_OF_LARGE), census.allowed)


def clustered_starts(data: FactorData, count: int, rng: np.random.Generator) -> list[FactorState]:
    """The dense starts, rotated towards the zeros that the prior favours."""
    k, X = int(data.n_factors), with_gaps(data)
    trimmed = census.trimmed(X) if k < (census := Census.of(X)).allowed else None
    significant = (census.scores if trimmed is None else trimmed)[:, :k]
    starts, columns = start_factors(data, k, count, rng, significant), NormalizedX.of(X, rng)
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


def _least_square(n: int, count: int) -> float:
    """A squared correlation that chance seldom gives to any of ``count``."""
    return -math.expm1(-prior.significance_threshold(count) / (n - 1))


def _markers(correlations: Float[np.ndarray, "k p"], n: int) -> Bool[np.ndarray, "k p"]:
    """A factor's markers are the predictors that correlate significantly with it, and with no other more."""
    squares = correlations**2
    return (np.arange(len(squares))[:, None] == squares.argmax(0)) & (
        squares > _least_square(n, squares.size)
    )


def _find_clusters(
    correlations: Float[np.ndarray, "k p"], ranked: Float[np.ndarray, "n p"], n_significant: int
) -> tuple[Int[np.ndarray, " k"], Int[np.ndarray, " p"]]:
    """The clusters of the factors and of the predictors, from their correlations with each other.

    A principal component takes in its chance correlations with unrelated predictors, so the sum of its
    markers stands in for it. Two factors are linked if that sum is related to two markers of the other. One
    is enough between a few weakly measured factors, which chains part more easily than they join.
    """
    (k, p), n, squares = correlations.shape, len(ranked), correlations**2
    least_related, nearest, markers = _least_square(n, p), squares.argmax(0), _markers(correlations, n)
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
