"""Rank-normalised, folded split R-hat and bulk ESS (Vehtari et al. 2021), vectorised over quantities.

ArviZ computes the same numbers one quantity at a time, which would outlast the sampling.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from joblib import cpu_count
from scipy import fft, special

BLOCK = 32
MIN_DRAWS = 8


class Mixing(NamedTuple):
    """R-hat and bulk effective sample size of each quantity: NaN for a constant, or too few draws."""

    r_hat: Float[np.ndarray, " quantity"]
    ess: Float[np.ndarray, " quantity"]

    def overall(self) -> dict[str, float]:
        """The worst R-hat, and the least and median ESS, of the quantities that have them."""
        r_hat, ess = (pd.Series(values).dropna() for values in self)
        return {"r_hat": r_hat.max(), "ess": ess.min(), "median_ess": ess.median()}


def mixing(draws: Float[np.ndarray, "chain draw quantity"]) -> Mixing:
    """Diagnose every quantity."""
    if draws.shape[1] < MIN_DRAWS or draws.shape[2] == 0:
        return Mixing(*np.full((2, draws.shape[2]), np.nan))
    return Mixing(*_in_blocks(_block_mixing, draws))


def describe(draws: Float[np.ndarray, "chain draw quantity"], prob: float) -> Float[np.ndarray, "4 quantity"]:
    """Each quantity's mean, standard deviation, and the two ends of its equal-tailed interval."""
    count = draws.shape[0] * draws.shape[1]
    place = np.array(interval_tails(prob)) * (count - 1)
    below, above = np.floor(place).astype(int), np.ceil(place).astype(int)

    def block_statistics(block: Float[np.ndarray, "chain draw block"]) -> Float[np.ndarray, "4 block"]:
        # Sorting is several times faster than the partitions of np.quantile, whose values these are.
        ordered = np.sort(_by_quantity(block)).astype(float, copy=False)
        ends = ordered[:, below] + (place - below) * (ordered[:, above] - ordered[:, below])
        return np.array([ordered.mean(1), ordered.std(1), *ends.T])

    return _in_blocks(block_statistics, draws) if draws.shape[2] else np.empty((4, 0))


def summarize(
    draws: Float[np.ndarray, "chain draw quantity"], index: pd.Index, prob: float = 0.9
) -> pd.DataFrame:
    """Mean, standard deviation, equal-tailed interval and diagnostics, a row for each quantity."""
    table = dict(zip(("mean", "sd", "lower", "upper"), describe(draws, prob), strict=True))
    r_hat, ess = mixing(draws)
    return pd.DataFrame({**table, "ess": ess, "r_hat": r_hat}, index=index)


def interval_tails(prob: float) -> tuple[float, float]:
    """The two quantiles that bound a central interval of probability ``prob``."""
    if not 0 < prob < 1:
        raise ValueError(f"prob must lie strictly between 0 and 1, not {prob!r}.")
    return (1 - prob) / 2, (1 + prob) / 2


def _in_blocks(
    statistics: Callable[[np.ndarray], np.ndarray], draws: Float[np.ndarray, "chain draw quantity"]
) -> Float[np.ndarray, "statistic quantity"]:
    """Work on blocks of quantities that stay in the cache, on all cores."""
    blocks = (draws[:, :, start : start + BLOCK] for start in range(0, draws.shape[2], BLOCK))
    with ThreadPoolExecutor(cpu_count()) as pool:
        return np.concatenate(list(pool.map(statistics, blocks)), axis=1)


def _by_quantity(draws: Float[np.ndarray, "chain draw quantity"]) -> Float[np.ndarray, "quantity all"]:
    """Gathering the block first keeps the transposition inside the cache."""
    return np.ascontiguousarray(np.ascontiguousarray(draws).reshape(-1, draws.shape[2]).T)


def _block_mixing(draws: Float[np.ndarray, "chain draw quantity"]) -> Float[np.ndarray, "2 quantity"]:
    chains, n = 2 * len(draws), draws.shape[1] // 2
    halves = _by_quantity(np.concatenate([draws[:, :n], draws[:, -n:]]))
    z, total = _normal_scores(halves).reshape(-1, chains, n), chains * n
    means, median = z.mean(-1), np.median(halves, axis=1, keepdims=True)
    z -= means[..., None]
    size = fft.next_fast_len(2 * n, real=True)
    # The power spectrum, summed over chains, from the real and imaginary parts side by side.
    parts = fft.rfft(z, size).view(np.float32)
    squares = np.einsum("qcf,qcf->qf", parts, parts)
    autocovariance = fft.irfft(squares[:, ::2] + squares[:, 1::2], size)[:, :n] / total
    within = autocovariance[:, 0] * n / (n - 1)
    pooled = autocovariance[:, 0] + means.var(1, ddof=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        time = _autocorrelation_time(1 - (within[:, None] - autocovariance) / pooled[:, None])
        # Chains that differ only in their spread show in the distances from the median.
        folded = _normal_scores(np.abs(halves - median)).reshape(-1, chains, n)
        spread = (n - 1) / n + folded.mean(-1).var(1, ddof=1) / folded.var(-1, ddof=1).mean(1)
        result = np.array(
            [np.sqrt(np.fmax(pooled / within, spread)), total / np.maximum(time, 1 / np.log10(total))]
        )
    return np.where(np.ptp(halves, axis=1) > 0, result, np.nan)


def _normal_scores(values: Float[np.ndarray, "quantity draw"]) -> Float[np.ndarray, "quantity draw"]:
    """The normal quantile of each value's rank in its row. Ties share their mean rank."""
    order, size = values.argsort(axis=1), values.shape[1]
    by_half_rank, places = _half_rank_scores(size), np.arange(size, dtype=np.int32)
    rises = np.diff(np.take_along_axis(values, order, axis=1)) != 0
    ordered = np.tile(by_half_rank[::2], (len(values), 1))
    # Folding always ties the least two.
    ordered[~rises[:, 0], :2] = by_half_rank[1]
    if (tied := ~rises[:, 1:].all(axis=1)).any():
        first = np.maximum.accumulate(np.pad(rises[tied], ((0, 0), (1, 0))) * places, axis=1)
        behind = np.maximum.accumulate(np.pad(rises[tied, ::-1], ((0, 0), (1, 0))) * places, axis=1)
        ordered[tied] = by_half_rank[first + size - 1 - behind[:, ::-1]]
    scores = np.empty(values.shape, np.float32)
    np.put_along_axis(scores, order, ordered, axis=1)
    return scores


@lru_cache(maxsize=1)
def _half_rank_scores(size: int) -> Float[np.ndarray, " 2*size-1"]:
    return special.ndtri((np.arange(2 * size - 1) / 2 + 5 / 8) / (size + 1 / 4)).astype(np.float32)


def _autocorrelation_time(acf: Float[np.ndarray, "quantity lag"]) -> Float[np.ndarray, " quantity"]:
    """Geyer's initial monotone sequence estimate, from the autocorrelation function."""
    acf[:, 0] = 1
    pairs = acf[:, : acf.shape[1] // 2 * 2].reshape(len(acf), -1, 2).sum(-1)
    return 2 * np.maximum(np.minimum.accumulate(pairs, axis=1), 0).sum(1) - 1
