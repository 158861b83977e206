"""What the sparse regression's indicators say: groups of near-copies, selections and labelled factors."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.optimize import linear_sum_assignment

from pfr_numpyro.regression.sparse.memberships import occupied
from pfr_numpyro.spectral.rank import centered

INDICATORS = ("included", "direct_included")
MOST_DISAGREEMENT = 0.4
NEAR_COPY_CORRELATION = 0.9
NEGLIGIBLE = 0.05
MOST_LEADERS = 1024
LEADERS_AT_ONCE = 64
MATCHING_PASSES = 3


class _Columns(NamedTuple):
    """Centred columns with zero for each gap, their squares, and a mask as numbers."""

    values: Float[np.ndarray, "n p"]
    squares: Float[np.ndarray, "n p"]
    observed: Float[np.ndarray, "n p"]

    @classmethod
    def of(cls, X: Float[np.ndarray, "n p"]) -> "_Columns":
        return cls(values := centered(X), values**2, 1.0 * ~np.isnan(X))

    def squared_correlations(self, block: Int[np.ndarray, " block"]) -> Float[np.ndarray, "block p"]:
        """NaN for a pair that shares under half of the first's rows, since a few correlate by chance."""
        values, squares, observed = self
        shared = observed[:, block].T @ observed
        counts, own, other = (
            np.maximum(shared, 1),
            values[:, block].T @ observed,
            observed[:, block].T @ values,
        )
        products = values[:, block].T @ values - own * other / counts
        norms = squares[:, block].T @ observed - own**2 / counts
        norms *= observed[:, block].T @ squares - other**2 / counts
        enough = 2 * shared >= observed[:, block].sum(0)[:, None]
        return products**2 / np.where(enough & (norms > 0), norms, np.nan)


def near_copy_groups(X: Float[np.ndarray, "n p"], order: Int[np.ndarray, " m"]) -> Int[np.ndarray, " p"]:
    """Each column's leader: the first in ``order`` that it nearly copies, or else itself.

    Only the first ``MOST_LEADERS`` may lead, so the cost is linear in p. A pair of columns is compared on
    the rows where neither has a gap.
    """
    columns, leaders = _Columns.of(X), np.full(X.shape[1], -1)
    for start in range(0, min(len(order), MOST_LEADERS), LEADERS_AT_ONCE):
        block = order[start : start + LEADERS_AT_ONCE]
        close = columns.squared_correlations(block) > NEAR_COPY_CORRELATION**2
        for leader, copies in zip(block, close, strict=True):
            if leaders[leader] < 0:
                leaders[copies & (leaders < 0)] = leader
    return np.where(leaders < 0, np.arange(len(leaders)), leaders)


def group_inclusion(
    included: Bool[np.ndarray, "chain draw p"], leaders: Int[np.ndarray, " p"]
) -> tuple[Int[np.ndarray, " p"], Float[np.ndarray, " p"]]:
    """Each column's leader, and the probability that it or another with that leader is included.

    A copy that the data tell apart from its leader leaves the group. It stays if it is probably included,
    or if it stands in for the leader in more than its share of ``NEGLIGIBLE`` of the draws.
    """
    leaders, probability = leaders.copy(), included.mean(axis=(0, 1))
    for leader in np.flatnonzero(np.bincount(leaders) > 1):
        members = np.flatnonzero(leaders == leader)
        draws = included[..., members]
        instead = (draws & ~included[..., leader, None]).mean(axis=(0, 1))
        stays = (members == leader) | (probability[members] > 0.5) | (instead > NEGLIGIBLE / len(members))
        leaders[members[~stays]] = members[~stays]
        probability[members[stays]] = draws[..., stays].any(-1).mean()
    return leaders, probability


def least_correlations(
    X: Float[np.ndarray, "n p"], included: Bool[np.ndarray, "chain draw p"], leaders: Int[np.ndarray, " p"]
) -> Float[np.ndarray, " p"]:
    """The least absolute correlation within each column's group, as ``group_inclusion`` leaves the groups.

    It is 1 for a lone column, and NaN for a group that is too improbable to be selected.
    """
    leaders, probability = group_inclusion(included, leaders)
    least = np.where(np.bincount(leaders)[leaders] > 1, np.nan, 1)
    for leader in np.unique(leaders[np.isnan(least) & (probability > 0.5)]):
        members = np.flatnonzero(leaders == leader)
        columns = _Columns.of(X[:, members])
        blocks = np.array_split(np.arange(len(members)), len(members) // LEADERS_AT_ONCE + 1)
        least[members] = min(1, *(np.nanmin(columns.squared_correlations(block)) for block in blocks)) ** 0.5
    return least


def bayesian_selection(
    probability: Float[np.ndarray, " m"], fdr: float
) -> tuple[Int[np.ndarray, " selected"], Float[np.ndarray, " selected"]]:
    """The longest list of the most probable whose expected share of false ones is at most ``fdr``.

    Returns their positions, and that share for the list down to each. One that is more likely false than
    true is never listed, although sure ones would leave room for it, and equals are never parted.
    """
    order = np.argsort(-probability, kind="stable")
    running = np.cumsum(1 - probability[order]) / np.arange(1, len(order) + 1)
    ranked = probability[order]
    count = int((ranked > ranked[running > fdr].max(initial=0.5)).sum())
    return order[:count], running[:count]


def chain_range(included: Bool[np.ndarray, "chain draw p"]) -> Float[np.ndarray, "2 p"]:
    """The least and greatest of the chains' inclusion probabilities. A lone chain is cut in two."""
    parts = list(included) if len(included) > 1 else np.array_split(included[0], min(2, included.shape[1]))
    means = np.array([part.mean(axis=0) for part in parts])
    return np.stack([means.min(axis=0), means.max(axis=0)])


def chains_disagree(included: Bool[np.ndarray, "chain draw p"]) -> Bool[np.ndarray, " p"]:
    return np.ptp(chain_range(included), axis=0) > MOST_DISAGREEMENT


def factors_in_use(loadings: Float[np.ndarray, "draw p k"]) -> Int[np.ndarray, " draw"]:
    """How many factors of each draw have enough members to join predictors."""
    return occupied(loadings.mT).sum(1)


class LabelledFactors(NamedTuple):
    """Mean loadings, the probability of each membership, and θ in each draw, under one set of labels."""

    loadings: Float[np.ndarray, "k p"]
    membership: Float[np.ndarray, "k p"]
    theta: Float[np.ndarray, "draw k"]


def label_factors(
    loadings: Float[np.ndarray, "draw p k"], theta: Float[np.ndarray, "draw k"]
) -> LabelledFactors:
    """Undo the draws' relabellings and sign changes. A rotation would fill in their zeros.

    Factors come strongest first, each signed so that its loadings' cubes have a positive sum.
    """
    mean, theta = loadings[0].T.astype(float), theta.astype(float)
    for _ in range(MATCHING_PASSES):
        reference, (mean, membership) = mean, np.zeros((2, *mean.shape))
        effects = np.empty_like(theta)
        for index, draw in enumerate(loadings):
            overlap = reference @ draw
            rows, order = linear_sum_assignment(np.abs(overlap), maximize=True)
            signs = np.where(overlap[rows, order] < 0, -1, 1)
            matched = draw.T[order] * signs[:, None]
            mean += matched / len(loadings)
            membership += matched != 0
            effects[index] = theta[index, order] * signs
    signs, order = np.where((mean**3).sum(1) < 0, -1, 1), np.argsort(-(mean**2).sum(1), kind="stable")
    return LabelledFactors(
        (mean * signs[:, None])[order], membership[order] / len(loadings), (effects * signs)[:, order]
    )
