"""What a covariance posterior says about the factors: their number, their loadings and rows' scores."""

from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from pfr_numpyro.core.factor_model import FactorModel
from pfr_numpyro.covariance.posterior import CovariancePosterior
from pfr_numpyro.covariance.shards import expand_shards
from pfr_numpyro.spectral.alignment import Alignment, align_loadings, match_loadings
from pfr_numpyro.spectral.rank import count_factors

SIGNAL_CANDIDATES = 400
SIGNAL_ENTRIES = 100


def _independent_blocks(posterior: CovariancePosterior) -> list[slice | np.ndarray]:
    """The sets of variables whose factors rotate together: all of them if ρ = 1, else each shard."""
    if (posterior.rho == 1).all():
        return [slice(None)]
    return [np.flatnonzero(posterior.shard == label) for label in range(posterior.shard.max() + 1)]


def count_each_draw(posterior: CovariancePosterior, n: int, threshold: float | None) -> np.ndarray:
    """Each (chain, draw)'s factors above the noise or, given a ``threshold``, with a loading that large."""
    blocks = _independent_blocks(posterior)

    def count(loadings: Float[np.ndarray, "k p"], noise_variance: Float[np.ndarray, " p"]) -> int:
        if threshold is not None:
            return int((np.abs(loadings).max(axis=1) >= threshold).sum())
        varies = noise_variance > 0
        whitened = loadings / np.sqrt(np.where(varies, noise_variance, 1))
        return max(count_factors(whitened[:, block], n, int(varies[block].sum())) for block in blocks)

    counts = list(map(count, posterior.scaled_loadings, posterior.scaled_noise_variance, strict=True))
    return np.reshape(counts, posterior.draw_shape)


def signal_entries(posterior: CovariancePosterior) -> tuple[Int[np.ndarray, " m"], Int[np.ndarray, " m"]]:
    """Entries on which to judge mixing: most entries are near zero, and look well mixed whatever happens.

    Among the variables that the factors explain best, evenly spaced ones are each paired with the
    variable most correlated with it. A few variances follow.
    """
    varying = np.flatnonzero(posterior.varies)
    communality = 1 - posterior.scaled_mean_noise[varying] / posterior.scaled_variances[varying]
    order = np.argsort(-communality, kind="stable")[:SIGNAL_CANDIDATES]
    best = varying[order[communality[order] >= communality.max() / 4]]
    anchors = np.arange(0, len(best), -(-len(best) // SIGNAL_ENTRIES)) if len(best) else order[:0]
    if len(best) < 2 or not posterior.scaled_loadings.size:
        return varying[:SIGNAL_ENTRIES], varying[:SIGNAL_ENTRIES]
    loadings = posterior.scaled_loadings[-1][:, best] / np.sqrt(posterior.scaled_variances[best])
    loadings = expand_shards(loadings, posterior.shard[best], float(posterior.rho[-1]))
    strength = np.abs(loadings[:, anchors].T @ loadings)
    strength[np.arange(len(anchors)), anchors] = -1
    pairs = np.unique(np.sort([best[anchors], best[strength.argmax(axis=1)]], axis=0), axis=1)
    return np.append(pairs[0], best[anchors[::5]]), np.append(pairs[1], best[anchors[::5]])


class AlignedFactors:
    """The ``rank`` leading factors, aligned across draws and chains, on the model's scale."""

    def __init__(self, posterior: CovariancePosterior, rank: int) -> None:
        self.posterior, self.rank = posterior, rank

    @cached_property
    def _alignments(self) -> list[tuple[slice | np.ndarray, Alignment]]:
        """Where ρ < 1 each shard's factors drift on their own, so each is matched to one draw of all."""
        draws, blocks = self.posterior.scaled_loadings, _independent_blocks(self.posterior)
        if len(blocks) == 1:
            return [(blocks[0], align_loadings(draws, self.rank))]
        target = align_loadings(draws[-1:], self.rank).mean
        return [(block, match_loadings(draws[..., block], target[:, block])) for block in blocks]

    @cached_property
    def mean_model(self) -> FactorModel:
        """The mean loadings, with the noise that makes up each variable's posterior mean variance."""
        loadings = np.zeros((self.rank, self.posterior.n_features))
        for block, alignment in self._alignments:
            loadings[:, block] = alignment.mean
        return FactorModel(loadings, self.posterior.scaled_variances - (loadings**2).sum(axis=0))

    def draw(self, index: int) -> Float[np.ndarray, "rank p"]:
        loadings = np.zeros((self.rank, self.posterior.n_features))
        for block, alignment in self._alignments:
            loadings[:, block] = alignment.rotations[index] @ self.posterior.scaled_loadings[index][:, block]
        return loadings

    def explained_share_draws(self) -> Float[np.ndarray, "chain draw rank"]:
        """Each factor's share of the total variance."""
        draws = zip(self.posterior.scaled_loadings, self.posterior.scaled_noise_variance, strict=True)
        totals = [(loadings**2).sum(dtype=float) + noise.sum(dtype=float) for loadings, noise in draws]
        shares = [(self.draw(index) ** 2).sum(axis=1) / total for index, total in enumerate(totals)]
        return np.reshape(shares, (*self.posterior.draw_shape, self.rank))

    def scores(self, X: Float[np.ndarray, "m p"]) -> Float[np.ndarray, "m rank"]:
        """E(scores | x) under the mean loadings. Where ρ < 1 it is the average over the shards."""
        posterior, mean, rho = self.posterior, self.mean_model, float(self.posterior.rho.mean())
        model = FactorModel(expand_shards(mean.loadings, posterior.shard, rho), mean.noise_variance)
        scores = model.scores(model.condition_by_pattern(posterior.deviations(X))[0])
        if rho == 1 or not self.rank:
            return scores
        scores = scores.reshape(len(X), -1, self.rank)
        return np.sqrt(rho) * scores[:, 0] + np.sqrt(1 - rho) * scores[:, 1:].mean(axis=1)
