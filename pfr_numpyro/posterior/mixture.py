"""A posterior predictive distribution: for each row, an equal mixture of one normal a draw."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize.elementwise import find_root
from scipy.special import log_ndtr, logsumexp, ndtr, ndtri


class NormalMixture(NamedTuple):
    means: Float[np.ndarray, "row draw"]
    sds: Float[np.ndarray, "row draw"]

    def mean(self) -> Float[np.ndarray, " row"]:
        return self.means.mean(axis=1)

    def std(self) -> Float[np.ndarray, " row"]:
        return np.sqrt(self.means.var(axis=1) + (self.sds**2).mean(axis=1))

    def quantile(self, level: float) -> Float[np.ndarray, " row"]:
        """The root of the distribution function, which the components' own quantiles bracket."""

        def excess(value: np.ndarray, row: np.ndarray) -> np.ndarray:
            return ndtr((value[:, None] - self.means[row]) / self.sds[row]).mean(axis=1) - level

        own, margin = self.means + ndtri(level) * self.sds, self.sds.max(axis=1) / 100
        bracket = (own.min(axis=1) - margin, own.max(axis=1) + margin)
        return find_root(excess, bracket, args=(np.arange(len(own)),), tolerances={"fatol": 1e-11}).x

    def log_sign_probabilities(self) -> Float[np.ndarray, "row 2"]:
        """log P(y < 0) and log P(y > 0), each accurate in its own tail."""
        z = self.means / self.sds
        return np.column_stack([logsumexp(log_ndtr(side), axis=1) for side in (-z, z)]) - np.log(z.shape[1])
