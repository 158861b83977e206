"""The prior on wrong responses, which is read from y before sampling, as the noise floor is from X."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.linalg import orth
from scipy.special import ndtri
from scipy.stats import rankdata

from pfr_numpyro.spectral.components import held_out_ridge
from pfr_numpyro.spectral.gross_values import robust_units
from pfr_numpyro.spectral.outliers import gross_responses, unexplained

USUAL_RATE = 0.005
# A response stands apart if it is so many robust deviations out, and so many times as far as the next.
DEVIATIONS, JUMP = 4.5, 1.7
# The largest few may be errors even if they do not. The next few show y's own tail.
FEW_ERRORS, TAIL_VALUES = 3, 5
TAIL_MARGIN, MOST_GAIN = 2.3, 25.0
# y is skewed if one outer decile is this many times as far from the median as the other. A jump ends a tail.
SKEW, TAIL_SHARE, TAIL_JUMP = 1.4, 0.25, 3.0
SOLE_LEVERAGE, PAIR_LEVERAGE = 0.9, 0.45
TRUSTED = 1e-30


class ErrorPrior(NamedTuple):
    """A response is wrong with a probability that is learned, and whose prior mean is ``rate``.

    One that is suspect or trusted in itself has a fixed probability instead: its ``suspicion``, if not zero.
    """

    rate: Float[Any, ""]
    suspicion: Float[Any, " _"]

    @classmethod
    def even(cls, n: int, rate: Any = None) -> "ErrorPrior":
        return cls._make([np.float64(USUAL_RATE) if rate is None else rate, np.zeros(n)])

    def doubting(self, rows: Bool[np.ndarray, " n"]) -> "ErrorPrior":
        """The same, where these rows' responses are as likely wrong as right."""
        return self._replace(suspicion=np.where(rows, 0.5, self.suspicion))

    def trusting_pivots(
        self, covariates: Float[np.ndarray, "n c"], y: Float[np.ndarray, " n"]
    ) -> "ErrorPrior":
        """The same, where a row that a covariate's effect rests on is right, unless suspect and not alone.

        Were it wrong, that effect would be left to its wide prior.
        """
        known, leverage = ~np.isnan(y), np.zeros(len(y))
        leverage[known] = (orth(np.column_stack([np.ones(len(y)), covariates])[known]) ** 2).sum(axis=1)
        pivots = leverage > np.where(self.suspicion > self.rate, SOLE_LEVERAGE, PAIR_LEVERAGE)
        return self._replace(suspicion=np.where(pivots, TRUSTED, self.suspicion))

    def probabilities(self, rate: Any) -> Float[Any, "*draw n"]:
        """Each row's, given the learned rate."""
        return self.suspicion + (self.suspicion == 0) * rate


def read_error_prior(X: Float[np.ndarray, "n p"], y: Float[np.ndarray, " n"]) -> ErrorPrior:
    """For a continuous y. The rate is zero if errors cannot be told from y's own tail.

    Normal noise would gain from calling the whole tail of a skewed or mostly constant y wrong. So an error
    costs the log prior some times what the log likelihood gains, for each row, without part of that tail.
    Where the tail is short, a value far beyond it is as likely wrong as right. At the usual rate, a
    horseshoe's own tails would rather explain it by whatever is peculiar to its row.
    """
    units, n = np.nan_to_num(np.abs(robust_units(y[:, None])[0])).sum(axis=1), int((~np.isnan(y)).sum())
    sizes, few = np.sort(units)[::-1][:n], min(FEW_ERRORS, n // 6)
    top = sizes[: max(n // 10, few, gross_responses(y).sum())]
    jumps = np.flatnonzero((top > DEVIATIONS) & (top > JUMP * sizes[1 : len(top) + 1]))
    apart = int(jumps.max(initial=-1)) + 1
    first = max(few, apart)
    ends = first + np.arange(min(TAIL_VALUES, n // 6), n // 4 + 1)
    if not (few and sizes[ends[-1]]):
        return ErrorPrior.even(len(y), np.float64(0))
    squares = np.cumsum(sizes[::-1] ** 2)[::-1]
    gain = np.max(n / 2 * np.log(squares[first] / squares[ends]) / (ends - first))
    rate = np.minimum(np.exp(-TAIL_MARGIN * gain), USUAL_RATE) * (gain < MOST_GAIN)
    suspicion = unexplained(units > sizes[apart], X, y) * rate / USUAL_RATE / 2
    return ErrorPrior._make([rate, np.where(_foretold_tail(X, y, suspicion > 0), TRUSTED, suspicion)])


def _foretold_tail(
    X: Float[np.ndarray, "n p"], y: Float[np.ndarray, " n"], suspects: Bool[np.ndarray, " n"]
) -> Bool[np.ndarray, " n"]:
    """The responses in a skewed y's long tail that X ranks high too. No line fits them, but they hold."""
    known, foretold = ~np.isnan(y), np.zeros(len(y), bool)
    low, median, high = np.quantile(y[known], [0.1, 0.5, 0.9])
    side = 1 if high - median > median - low else -1
    if not X.size or max(high - median, median - low) < SKEW * min(high - median, median - low):
        return foretold
    along = side * (y[known] - median)
    top = np.sort(along)[::-1][: max(len(along) // 10, FEW_ERRORS) + 1]
    limit = np.min(top[:-1], initial=np.inf, where=top[:-1] > TAIL_JUMP * top[1:])
    predicted = held_out_ridge(X[known], ndtri(rankdata(along) / (len(along) + 1)), ~suspects[known])
    in_tail = (along > np.quantile(along, 1 - TAIL_SHARE)) & (along < limit)
    share = np.where(suspects[known], TAIL_SHARE / 2, TAIL_SHARE)
    foretold[known] = in_tail & (rankdata(-predicted) <= share * len(along))
    return foretold
