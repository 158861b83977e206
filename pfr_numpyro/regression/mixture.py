"""A posterior predictive distribution: for each row, an equal mixture of one normal a draw."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize.elementwise import find_root
from scipy.special import log_ndtr, logsumexp, ndtr, ndtri

HALLEY_STEPS = 5
# As a share of a quantile's tail probability. 10,000 independent draws leave an error of 4% in a 5% tail.
TOLERANCE = 1e-3
LEAST_SUM = 1e-280
# Single precision cannot place a component that is this many times narrower than its mixture.
MOST_PRECISION = 100.0
# Φ(−a) exp(a²/2) is the ratio of these two polynomials, to a relative 2.5e-5 from 0 to 14.
TAIL_NUMERATOR, TAIL_DENOMINATOR = (0.399393, 1.777905, 3.195352), (1.0, 4.489068, 8.659504, 6.390551)


class NormalMixture(NamedTuple):
    means: Float[np.ndarray, "row draw"]
    sds: Float[np.ndarray, "row draw"]

    def mean(self) -> Float[np.ndarray, " row"]:
        return self.means.mean(axis=1)

    def std(self) -> Float[np.ndarray, " row"]:
        return np.sqrt(self.means.var(axis=1) + (self.sds**2).mean(axis=1))

    def quantiles(self, levels: Sequence[float]) -> Float[np.ndarray, "row level"]:
        """The roots of the distribution function.

        Most mixtures are so near to normal that a step or two of Halley's method, from the normal's quantile,
        is enough, and single precision too. Other rows go to ``find_root``, which cannot fail.
        """
        mean = self.mean()[:, None]
        centers = self.means - mean
        unit = np.sqrt((np.vecdot(centers, centers) + np.vecdot(self.sds, self.sds)) / centers.shape[1])[
            :, None
        ]
        with np.errstate(all="ignore"):
            standard = (centers / unit).astype(np.float32), (unit / self.sds).astype(np.float32)
            values = mean + unit * np.column_stack([_halley_roots(*standard, level) for level in levels])
        for column, level in zip(values.T, levels, strict=True):
            if (left := np.isnan(column)).any():
                column[left] = NormalMixture(self.means[left], self.sds[left])._bracketed_quantile(level)
        return values

    def _bracketed_quantile(self, level: float) -> Float[np.ndarray, " row"]:
        """The components' own quantiles bracket the mixture's."""

        def excess(value: np.ndarray, row: np.ndarray) -> np.ndarray:
            return ndtr((value[:, None] - self.means[row]) / self.sds[row]).mean(axis=1) - level

        own, margin = self.means + ndtri(level) * self.sds, self.sds.max(axis=1) / 100
        bracket = (own.min(axis=1) - margin, own.max(axis=1) + margin)
        tolerances = {"fatol": TOLERANCE * min(level, 1 - level) / 100}
        return find_root(excess, bracket, args=(np.arange(len(own)),), tolerances=tolerances).x

    def log_sign_probabilities(self) -> Float[np.ndarray, "row 2"]:
        """log P(y < 0) and log P(y > 0), each accurate in its own tail."""
        z = np.divide(self.means, self.sds, dtype=float)
        # A draw's lesser tail gives both of its probabilities. Only rows that underflow need logarithms.
        lesser, positive = ndtr(-np.abs(z)), z > 0
        sums = np.column_stack([np.abs(side - lesser).sum(axis=1) for side in (~positive, positive)])
        logs, underflow = np.log(np.maximum(sums, LEAST_SUM)), (sums < LEAST_SUM).any(axis=1)
        if underflow.any():
            logs[underflow] = np.column_stack(
                [logsumexp(log_ndtr(sign * z[underflow]), axis=1) for sign in (-1, 1)]
            )
        return logs - np.log(z.shape[1])


def _halley_roots(
    centers: Float[np.ndarray, "row draw"], precisions: Float[np.ndarray, "row draw"], level: float
) -> Float[np.ndarray, " row"]:
    """The quantile of each standardised mixture, or NaN where a few steps do not find it.

    ``precisions`` are the reciprocals of the components' standard deviations.
    """
    if level > 0.5:
        return -_halley_roots(-centers, precisions, 1 - level)
    sharpest, roots = precisions.max(axis=1), np.full(len(centers), np.nan)
    values, rows = np.full(len(centers), ndtri(level), np.float32), np.arange(len(centers))
    going = sharpest < MOST_PRECISION
    for _ in range(HALLEY_STEPS):
        if not going.all():
            centers, precisions, values, rows = centers[going], precisions[going], values[going], rows[going]
        z = values[:, None] - centers
        z *= precisions
        below, densities = _normal_cdf(z)
        densities *= precisions
        excess, total = below.mean(axis=1) - level, densities.sum(axis=1)
        slope = total / (z.shape[1] * math.sqrt(2 * math.pi))
        curvature = -np.vecdot(densities, z * precisions) / total
        step = excess / (slope - excess * curvature / 2)
        values = values - step
        # The step's error is of its third order, in units of the narrowest component, and grows in the tail.
        size = np.abs(step) * sharpest[rows]
        solved = (np.abs(excess) * size**2 * (1 + values**2 / 4) <= TOLERANCE * level) & (size <= 1 / 4)
        roots[rows[solved]] = values[solved]
        if not (going := ~solved).any():
            break
    return roots


def _normal_cdf(z: Float[np.ndarray, "row draw"]) -> tuple[np.ndarray, np.ndarray]:
    """Φ(z) and exp(−z²/2). NumPy vectorises these operations, so they are far faster than ``ndtr``."""
    size = np.abs(z)
    bell = np.exp(size * size * -0.5)
    tail = _horner(TAIL_NUMERATOR, size)
    tail /= _horner(TAIL_DENOMINATOR, size)
    tail *= bell
    return np.abs(np.subtract(z > 0, tail, out=tail), out=tail), bell


def _horner(coefficients: Sequence[float], x: Float[np.ndarray, "row draw"]) -> Float[np.ndarray, "row draw"]:
    """``np.polyval`` in place, and in the precision of x."""
    value = coefficients[0] * x
    for coefficient in coefficients[1:-1]:
        value += coefficient
        value *= x
    value += coefficients[-1]
    return value
