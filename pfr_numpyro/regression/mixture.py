"""A posterior predictive distribution: for each row, an equal mixture of one normal a draw."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize.elementwise import find_root
from scipy.special import log_ndtr, logsumexp, ndtr, ndtri

HALLEY_STEPS = 5
TOLERANCE = 1e-11
LEAST_SUM = 1e-280


class NormalMixture(NamedTuple):
    means: Float[np.ndarray, "row draw"]
    sds: Float[np.ndarray, "row draw"]

    def mean(self) -> Float[np.ndarray, " row"]:
        return self.means.mean(axis=1)

    def std(self) -> Float[np.ndarray, " row"]:
        return np.sqrt(self.means.var(axis=1) + (self.sds**2).mean(axis=1))

    def quantile(self, level: float) -> Float[np.ndarray, " row"]:
        """The root of the distribution function.

        Most mixtures are so near to normal that Halley's method, from the normal's quantile, needs two
        steps. Rows that it has not solved go to ``find_root``, which cannot fail.
        With ``find_root`` alone, ``predict_interval`` takes 1.5 to 2.7 times as long.
        """
        values, rows, rest = self.mean() + ndtri(level) * self.std(), np.arange(len(self.means)), self
        with np.errstate(all="ignore"):
            for _ in range(HALLEY_STEPS):
                z = (values[rows, None] - rest.means) / rest.sds
                excess = ndtr(z).mean(axis=1) - level
                unsolved = ~(np.abs(excess) <= TOLERANCE)
                if not unsolved.all():
                    rows, z, excess = rows[unsolved], z[unsolved], excess[unsolved]
                    rest = NormalMixture(rest.means[unsolved], rest.sds[unsolved])
                if not len(rows):
                    return values
                densities = np.exp(-(z**2) / 2) / rest.sds
                slope = densities.mean(axis=1) / np.sqrt(2 * np.pi)
                curvature = -np.vecdot(densities, z / rest.sds) / densities.sum(axis=1)
                values[rows] -= excess / (slope - excess * curvature / 2)
        values[rows] = rest._bracketed_quantile(level)
        return values

    def _bracketed_quantile(self, level: float) -> Float[np.ndarray, " row"]:
        """The components' own quantiles bracket the mixture's."""

        def excess(value: np.ndarray, row: np.ndarray) -> np.ndarray:
            return ndtr((value[:, None] - self.means[row]) / self.sds[row]).mean(axis=1) - level

        own, margin = self.means + ndtri(level) * self.sds, self.sds.max(axis=1) / 100
        bracket = (own.min(axis=1) - margin, own.max(axis=1) + margin)
        return find_root(excess, bracket, args=(np.arange(len(own)),), tolerances={"fatol": TOLERANCE}).x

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
