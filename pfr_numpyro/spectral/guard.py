"""The guard on new rows, which pulls in cells that neither the training range nor the row's factors allow."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from pfr_numpyro.core.factor_model import FactorModel
from pfr_numpyro.spectral.components import fill_gaps, fit_components, held_out_models, least_noise
from pfr_numpyro.spectral.rank import choose_n_factors

MOST_FACTORS = 12
FOLDS = 5
# The training range is widened by this share of itself on each side.
MARGIN = 0.1
DEVIATIONS = 6.0
# A cell this many ranges outside is no measurement, and takes the value that the row's factors predict.
GROSS_RANGES = 10.0
# A row is wild as a whole if its median residual is this many deviations, with allowance for its scores.
WILD_MEDIAN, MOST_INFLATION, FEWEST_COLUMNS = 3.0, 3.0, 4
STEPS = 6
DEGREES_OF_FREEDOM = 4.0
CELLS_AT_ONCE = 2**20
LARGEST = 1e12

type Rows = Float[np.ndarray, "n p"]


class Guard(NamedTuple):
    """Each column's training range, and a quick factor model whose ``deviation`` is cross-validated."""

    low: Float[np.ndarray, " p"]
    high: Float[np.ndarray, " p"]
    mean: Float[np.ndarray, " p"]
    deviation: Float[np.ndarray, " p"]
    loadings: Float[np.ndarray, "k p"]
    n_rows: int

    @classmethod
    def fit(cls, X: Rows, extent: Float[np.ndarray, "m p"]) -> "Guard":
        """The factor model is that of X, and the range is that of ``extent``."""
        n_factors = min(choose_n_factors(X), MOST_FACTORS)
        X, units = fill_gaps(X, n_factors), np.ones(X.shape[1])
        least, squares = least_noise(X, n_factors), np.zeros(X.shape[1])
        for rows, model in held_out_models(X, n_factors, units, least, FOLDS):
            squares += ((X[rows] - model.mean - model.scores(X[rows]) @ model.loadings) ** 2).sum(axis=0)
        model = fit_components(X, n_factors, units, least)
        # A cell draws its row's scores towards itself, which the other cells alone would not.
        deviation = np.maximum(np.sqrt(squares / len(X)) / model.unexplained_share, least)
        low, high = np.nanmin(extent, axis=0), np.nanmax(extent, axis=0)
        return cls(low, high, X.mean(axis=0), deviation, model.loadings, len(X))

    def apply(self, X: Rows) -> Rows:
        """X, with each wild cell at the nearer of the widened range and the bound about its prediction.

        A row within that range is left alone. One that is wild as a whole is first shrunk towards the mean.
        """
        margin = MARGIN * (self.high - self.low)
        low, high = self.low - margin, self.high + margin
        rows, guarded = np.flatnonzero(((low > X) | (high < X)).any(axis=1)), X
        model = FactorModel(self.loadings, self.deviation**2, self.mean)
        for part in np.array_split(rows, rows.size * X.shape[1] // CELLS_AT_ONCE + 1) if rows.size else ():
            given = np.clip(X[part], -LARGEST, LARGEST)
            # Least squares shows that most rows need nothing: a wild cell keeps part of its residual.
            large = (
                np.abs(self._residuals(given, model.scores(given))) > DEVIATIONS / 2 * model.unexplained_share
            )
            if (part := part[(large & ((given < low) | (given > high))).any(axis=1)]).size:
                guarded = X.copy() if guarded is X else guarded
                guarded[part] = self._pull_in(model, X[part], low, high)
        return guarded

    def _pull_in(
        self, model: FactorModel, X: Rows, low: Float[np.ndarray, " p"], high: Float[np.ndarray, " p"]
    ) -> Rows:
        """The scores are those of Student t residuals.

        A wild cell can drag them to a false optimum, so they start from both the raw and the clipped row.
        """
        X = np.clip(X, -LARGEST, LARGEST)
        first, second = (self._reweighted(model, X, model.scores(x)) for x in (X, np.clip(X, low, high)))
        scores = np.where((self._loss(X, first) < self._loss(X, second))[:, None], first, second)
        # The loadings' errors grow with the scores.
        inflation = np.sqrt(1 + (scores**2).sum(axis=1, keepdims=True) / self.n_rows)
        share, reach = self._kept_share(X, scores, inflation), DEVIATIONS * self.deviation * inflation
        expected = self.mean + share * scores @ self.loadings
        shrunk = np.where(share < 1, self.mean + share * (X - self.mean), X)
        moved = np.clip(shrunk, np.minimum(low, expected - reach), np.maximum(high, expected + reach))
        return np.where(np.abs(shrunk - moved) > GROSS_RANGES * (high - low), expected, moved)

    def _kept_share(
        self, X: Rows, scores: Float[np.ndarray, "n k"], inflation: np.ndarray
    ) -> Float[np.ndarray, "n 1"]:
        """One, unless a row is both far out along the factors and, in most cells, far off them."""
        known = (~np.isnan(X)).sum(axis=1, keepdims=True)
        sizes = -np.sort(-np.abs(self._residuals(X, scores)), axis=1)
        median = np.take_along_axis(sizes, known // 2, axis=1) * (known >= FEWEST_COLUMNS)
        off = median / np.minimum(inflation, MOST_INFLATION) / WILD_MEDIAN
        out = np.linalg.norm(scores, axis=1, keepdims=True) / (np.sqrt(scores.shape[1]) + DEVIATIONS)
        return np.maximum(np.minimum(off, out) if scores.size else off, 1) ** -2

    def _residuals(self, X: Rows, scores: Float[np.ndarray, "n k"]) -> Rows:
        return np.nan_to_num(X - self.mean - scores @ self.loadings) / self.deviation

    def _reweighted(
        self, model: FactorModel, X: Rows, scores: Float[np.ndarray, "n k"]
    ) -> Float[np.ndarray, "n k"]:
        for _ in range(STEPS):
            squares = self._residuals(X, scores) ** 2
            # While most cells are far off, the scores are to blame, and no cell should lose its weight yet.
            scale = DEGREES_OF_FREEDOM * np.maximum(np.median(squares, axis=1, keepdims=True), 1)
            scores = model.scores(X, scale / (scale + squares))
        return scores

    def _loss(self, X: Rows, scores: Float[np.ndarray, "n k"]) -> Float[np.ndarray, " n"]:
        errors = np.hstack([self._residuals(X, scores), scores])
        return np.log1p(errors**2 / DEGREES_OF_FREEDOM).sum(axis=1)
