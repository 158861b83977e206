"""Dispersed starting points for the sparse sweep, in NumPy."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse.csgraph import connected_components

from pfr_numpyro.regression.sparse import prior as sparse
from pfr_numpyro.regression.sparse.prior import SparsePrior
from pfr_numpyro.regression.sparse.state import Grouping, SparseState
from pfr_numpyro.regression.start import starting_states, with_gaps
from pfr_numpyro.regression.state import RegressionData, RegressionState
from pfr_numpyro.spectral.factor_analysis import clear_scores, varimax
from pfr_numpyro.spectral.rank import centered
from pfr_numpyro.spectral.screening import normal_scores, unit_columns

# The precision with which its predictors measure a factor, below which it counts as loosely measured.
LOOSE_PRECISION = 30
# Among more factors than this, single chance links would join nearly all of them.
FEW_FACTORS = 20


class Columns(NamedTuple):
    """X less its means, the same with unit norms, and its normal scores with unit norms."""

    deviations: Float[np.ndarray, "n p"]
    unit: Float[np.ndarray, "n p"]
    ranked: Float[np.ndarray, "n p"]


def sparse_starting_states(
    data: RegressionData, prior: SparsePrior, binary: bool, count: int, rng: np.random.Generator
) -> list[SparseState]:
    """Turn the dense starts towards the zeros that the prior favours. No effect on y is included yet."""
    k, X = int(data.n_factors), with_gaps(data)
    clear = clear_scores(X, k) if k and not prior.is_paper else None
    starts = [
        _with(dense, direct_local_scale=np.ones_like(dense.psi), theta_local_scale=np.ones(k))
        for dense in starting_states(data, k, prior, binary, count, rng, clear)
    ]
    if clear is None:
        return [SparseState(_triangular_start(dense) if k else dense) for dense in starts]
    deviations = centered(X)
    columns = Columns(deviations, unit_columns(deviations), unit_columns(normal_scores(deviations, rng)))
    return [_grouped_start(dense, columns, clear.shape[1], rng) for dense in starts]


def _with(state: RegressionState, **fields: Any) -> RegressionState:
    """A start holds NumPy arrays where a running chain holds JAX's."""
    return state._replace(**fields)


def _triangular_start(dense: RegressionState) -> RegressionState:
    rotation = np.linalg.qr(dense.loadings[:, : len(dense.theta)], mode="complete")[0].T
    return _with(dense, scores=rotation @ dense.scores, loadings=np.triu(rotation @ dense.loadings))


def _simplest_scores(
    scores: Float[np.ndarray, "k n"], unit: Float[np.ndarray, "n p"], rng: np.random.Generator
) -> Float[np.ndarray, "k n"]:
    """Orthonormal scores with the same span, turned by varimax from a random angle."""
    basis = np.linalg.qr(rng.standard_normal((len(scores),) * 2))[0] @ np.linalg.qr(scores.T)[0].T
    return varimax(basis @ unit) @ basis


def _find_clusters(
    correlations: Float[np.ndarray, "k p"], ranked: Float[np.ndarray, "n p"], n_clear: int
) -> tuple[Int[np.ndarray, " k"], Int[np.ndarray, " p"]]:
    """The clusters of the factors and of the predictors, from their correlations with each other.

    A principal component takes in its chance correlations with unrelated predictors. So the sum of the
    predictors that a factor leads stands in for it, and joins it to the leader of any two related ones.
    One is enough between a few loosely measured factors, which chains part more easily than they join.
    """
    (k, p), n = correlations.shape, len(ranked)
    least_to_lead, least_related = (
        -np.expm1(-sparse.clear_strength(count) / (n - 1)) for count in (k * p, p)
    )
    leader = np.abs(correlations).argmax(0)
    leads = (np.arange(k)[:, None] == leader) & (correlations**2 > least_to_lead)
    related = (unit_columns(ranked @ (leads * correlations).T).T @ ranked) ** 2 > least_related
    loose = (leads * correlations**2 / np.maximum(1 - correlations**2, 1e-9)).sum(1) < LOOSE_PRECISION
    clusters = connected_components(
        1.0 * related @ leads.T >= 2 - np.outer(loose, loose) * (k <= FEW_FACTORS)
    )[1]
    # A factor that leads no predictor goes with those that it describes best. One that is only noise stays
    # alone, since within a cluster it would take thousands of sweeps to empty.
    shares = correlations**2 @ (leads.any(0)[:, None] & (clusters[leader, None] == np.arange(k)))
    totals = (correlations**2).sum(1)
    followers = ~leads.any(1) & (shares.max(1) > totals / 4) & ((-totals).argsort().argsort() < n_clear)
    clusters = np.where(followers, shares.argmax(1), clusters)
    return clusters, clusters[leader]


def _grouped_start(
    dense: RegressionState, columns: Columns, n_clear: int, rng: np.random.Generator
) -> SparseState:
    """All factors start, each from the predictors of its own cluster, with their clear loadings.

    Surplus factors die far sooner than missing ones are born. Among collinear predictors, factors that
    start as blends of unrelated groups take thousands of sweeps to part.
    """
    (k, p), n = dense.loadings.shape, len(columns.unit)
    scores = _simplest_scores(np.asarray(dense.scores), columns.unit, rng)
    clusters, homes = _find_clusters(scores @ columns.unit, columns.ranked, n_clear)
    for cluster in np.unique(homes):
        own, unit = clusters == cluster, columns.unit[:, homes == cluster]
        scores[own] = _simplest_scores(scores[own] @ unit @ unit.T, unit, rng)
    turned = _with(dense, scores=np.sqrt(n) * scores)
    units = scores @ columns.deviations / np.sqrt(n) / np.asarray(dense.psi)
    units = np.where((clusters[:, None] == homes) & (n * units**2 > sparse.clear_strength(p)), units, 0)
    members = units != 0
    scale = np.sqrt((units**2).sum(1) / np.maximum(members.sum(1), 1))
    fields = {
        "loadings": units * turned.psi,
        "loading_scale": np.maximum(scale, 2 * sparse.LOADING_SCALE.low),
    }
    counts = np.append(members.sum(1), p - members.any(0).sum()) + 0.5
    weights = sum(SparsePrior.weight_concentration(k)) * counts / counts.sum()
    scales = rng.uniform(0.5, 2, 2) + np.array([sparse.OVERLAP_SCALE.low, sparse.LOADING_SPREAD.low])
    return SparseState(_with(turned, **fields), Grouping._make([clusters, np.log(weights), *scales]))
