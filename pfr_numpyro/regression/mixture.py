"""A posterior predictive distribution: for each row, an equal mixture of one normal a draw."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize.elementwise import find_root
from scipy.special import log_ndtr, logsumexp, ndtr, ndtri

HALLEY_STEPS = 5
# As a share of a quantile's tail probability. 10,000 independent draws leave an error of 4% in a 5% tail.
TOLERANCE = 1e-3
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

        Most mixtures are so near to normal that one step of Halley's method, from the normal's quantile, is
        enough. Rows that a few steps have not solved go to ``find_root``, which cannot fail.
        """
        values, rows, rest = self.mean() + ndtri(level) * self.std(), np.arange(len(self.means)), self
        tolerance = TOLERANCE * min(level, 1 - level)
        with np.errstate(all="ignore"):
            for _ in range(HALLEY_STEPS):
                step, slope = rest._halley_step(values[rows], level)
                values[rows] -= step
                # The step's error is of its third order, in units of the narrowest component.
                size = np.abs(step) / rest.sds.min(axis=1)
                unsolved = ~((slope * np.abs(step) * size**2 <= tolerance) & (size <= 1 / 4))
                if not unsolved.any():
                    return values
                rows, rest = rows[unsolved], NormalMixture(rest.means[unsolved], rest.sds[unsolved])
        values[rows] = rest._bracketed_quantile(level, tolerance / 100)
        return values

    def _halley_step(self, values: Float[np.ndarray, " row"], level: float) -> tuple[np.ndarray, np.ndarray]:
        """What to subtract from ``values``, and the density there. Derivatives need only single precision."""
        z = values[:, None] - self.means
        z /= self.sds
        excess, unit = ndtr(z).mean(axis=1) - level, self.sds[:, 0]
        z, precisions = z.astype(np.float32), np.divide(unit[:, None], self.sds).astype(np.float32)
        densities = np.exp(z * z * -0.5) * precisions
        total = densities.sum(axis=1)
        slope, curvature = (
            total / (z.shape[1] * np.sqrt(2 * np.pi)),
            -np.vecdot(densities, z * precisions) / total,
        )
        return unit * excess / (slope - excess * curvature / 2), slope / unit

    def _bracketed_quantile(self, level: float, tolerance: float) -> Float[np.ndarray, " row"]:
        """The components' own quantiles bracket the mixture's."""

        def excess(value: np.ndarray, row: np.ndarray) -> np.ndarray:
            return ndtr((value[:, None] - self.means[row]) / self.sds[row]).mean(axis=1) - level

        own, margin = self.means + ndtri(level) * self.sds, self.sds.max(axis=1) / 100
        bracket = (own.min(axis=1) - margin, own.max(axis=1) + margin)
        return find_root(excess, bracket, args=(np.arange(len(own)),), tolerances={"fatol": tolerance}).x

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
