"""A fitted regression's predictive distribution for new rows, with their gaps integrated out."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array

from pfr_numpyro.core.factor_model import FactorModel, MaskedRows
from pfr_numpyro.estimators.regression_design import Design
from pfr_numpyro.estimators.regression_terms import KernelDraws
from pfr_numpyro.regression.factor_model import STORED, from_stored
from pfr_numpyro.regression.mixture import NormalMixture
from pfr_numpyro.spectral.guard import Guard
from pfr_numpyro.spectral.kernels import Expansion

# A level that no response has measured keeps a wide prior: this many standard deviations of the noise.
UNKNOWN_EFFECT = 100
CELLS_AT_ONCE = 2**18


def guard_rows(
    guard: Guard | None, design: Design, values: Float[np.ndarray, "n feature"], most_ranges: float
) -> tuple[Float[np.ndarray, "n feature"], csr_array]:
    """The rows with their wild cells pulled in, and each such move, cut to ``most_ranges`` of its column."""
    if guard is None:
        return values, csr_array(values.shape)
    # Most rows are in range, and are ruled out in the user's units, where that takes no copy.
    low, high = np.full((2, len(design.scale)), [[-np.inf], [np.inf]])
    low[design.is_predictor], high[design.is_predictor] = guard.low, guard.high
    outside = (values < design.center + design.scale * low) | (values > design.center + design.scale * high)
    candidates = np.flatnonzero(outside.any(axis=1))
    given = design.predictors(values[candidates])
    guarded = guard.apply(given)
    if guarded is given:
        return values, csr_array(values.shape)
    rows, places = moved = np.nonzero(np.abs(guarded - given) > 0)
    cells = candidates[rows], np.flatnonzero(design.is_predictor)[places]
    reach = most_ranges * (guard.high - guard.low)[places]
    values, scale = values.copy(), design.scale[cells[1]]
    values[cells] = design.center[cells[1]] + scale * guarded[moved]
    moves = scale * np.clip(given[moved] - guarded[moved], -reach, reach)
    return values, csr_array((moves, cells), values.shape)


class Predictive:
    """The distribution of y, or of a probit's latent response, for each row of ``values``.

    Unused columns must hold zeros. ``doubt`` has how far the guard moved each cell. Its effect is added to
    the row's standard deviation. An ``unadjusted`` row has a level whose effect nothing measured.
    """

    def __init__(
        self,
        values: Float[np.ndarray, "n feature"],
        doubt: csr_array,
        unadjusted: Bool[np.ndarray, " n"],
        sds: Float[np.ndarray, " draw"],
        posterior: xr.Dataset,
        factor_draws: xr.DataTree,
        design: Design,
        mean_model: FactorModel,
        kernels: KernelDraws | None,
        coef: Float[np.ndarray, " feature"],
        intercept: float,
    ) -> None:
        self.values, self.gapped, self.unadjusted = values, np.isnan(values).any(axis=1), unadjusted
        self.doubt, self.sds, self.design, self.coef, self.intercept = doubt, sds, design, coef, intercept
        self.factor_draws, self.mean_model, self.kernels = factor_draws, mean_model, kernels
        self.unknown_effect = UNKNOWN_EFFECT * sds.mean()
        self.betas = posterior["beta"].data.reshape(-1, len(coef))
        self.intercepts = posterior["intercept"].data.ravel()
        by_chain = np.arange(len(self.betas)).reshape(self.factor_draws.sizes["chain"], -1)
        self.snapshot_draws = by_chain[:, self.factor_draws["snapshot"].data].ravel()

    def mean(self) -> Float[np.ndarray, " n"]:
        """It needs only the mean coefficients and, for gaps, the mean factor model."""
        mean = self.intercept + self.values @ self.coef
        for rows in self._blocks(self.gapped, len(self.coef)):
            mean[rows] = self.intercept + self.filled(self.values[rows]) @ self.coef
        if self.kernels is not None:
            for rows in self._blocks(np.ones(len(mean), bool)):
                mean[rows] += np.einsum("gnm,gm->n", self._expand(rows).features, self.kernels.mean)
        return mean

    def apply(self, statistic: Callable[[NormalMixture], np.ndarray]) -> Float[np.ndarray, "n ..."]:
        """A statistic of each row's distribution, a block of rows at a time."""
        order, parts = [], []
        kinds = (
            (~self.gapped, self._complete, slice(None)),
            (self.gapped, self._incomplete, self.snapshot_draws),
        )
        for chosen, linear, draws in kinds:
            for rows in self._blocks(chosen):
                mixture = self._with_kernels(linear(self.values[rows]), rows, draws)
                order.append(rows)
                parts.append(statistic(self._widened(mixture, rows)))
        return np.concatenate(parts)[np.argsort(np.concatenate(order))]

    def _expand(self, rows: Int[np.ndarray, " n"]) -> Expansion:
        assert self.kernels is not None
        return self.kernels.kernels.expand(self.design.predictors(self.values[rows]))

    def _with_kernels(self, mixture: NormalMixture, rows: Int[np.ndarray, " n"], draws: Any) -> NormalMixture:
        """The mixture's ``draws`` supply the spread, and all draws the level."""
        if self.kernels is None:
            return mixture
        (features, leftover), (_, scales, units, mean) = self._expand(rows), self.kernels
        scales, units = scales[draws], units[draws]
        effects = np.zeros(mixture.means.shape)
        for kernel, columns in enumerate(features):
            effects += columns @ units[:, kernel].T * scales[:, kernel]
        effects += (np.einsum("gnm,gm->n", features, mean) - effects.mean(axis=1))[:, None]
        return NormalMixture(mixture.means + effects, np.sqrt(mixture.sds**2 + leftover.T @ scales.T**2))

    def _widened(self, mixture: NormalMixture, rows: Int[np.ndarray, " n"]) -> NormalMixture:
        doubt, unadjusted = self.doubt[rows], self.unadjusted[rows, None]
        if not (doubt.nnz or unadjusted.any()):
            return mixture
        columns = np.unique(doubt.indices)
        variance = np.mean((doubt[:, columns] @ self.betas[:, columns].T) ** 2, axis=1, keepdims=True)
        variance += unadjusted * self.unknown_effect**2
        return mixture._replace(sds=np.sqrt(mixture.sds**2 + variance))

    def _blocks(self, chosen: Bool[np.ndarray, " n"], width: int = 0) -> list[Int[np.ndarray, " _"]]:
        width = width or len(self.betas)
        if self.kernels is not None:  # A row has its views, and its similarity to each training row.
            width = max(width, len(self.coef), self.kernels.mean.size)
        rows, size = np.flatnonzero(chosen), max(CELLS_AT_ONCE // width, 1)
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def _complete(self, rows: Float[np.ndarray, "n feature"]) -> NormalMixture:
        return NormalMixture(*np.broadcast_arrays(self.intercepts + rows @ self.betas.T, self.sds))

    def filled(self, rows: Float[np.ndarray, "n feature"]) -> Float[np.ndarray, "n feature"]:
        design, is_predictor, rows = self.design, self.design.is_predictor, rows.copy()
        filled = self.mean_model.fill(design.predictors(rows))
        rows[:, is_predictor] = design.center[is_predictor] + filled * design.scale[is_predictor]
        return rows

    def _incomplete(self, rows: Float[np.ndarray, "n feature"]) -> NormalMixture:
        """The distribution given the observed entries, at the draws that kept their factor model."""
        design, kept, draws = self.design, self.factor_draws, self.snapshot_draws
        is_predictor, predictors = design.is_predictor, design.predictors(rows)
        slopes = self.betas[draws][:, is_predictor] * design.scale[is_predictor]
        arrays = [kept[name].data for name in STORED]
        masked, moments = MaskedRows.of(predictors), np.empty((2, len(rows), len(draws)))
        for index, place in enumerate(np.ndindex(arrays[0].shape[:2])):
            model = from_stored(*(array[place] for array in arrays))
            moments[..., index] = [each.ravel() for each in model.project(masked, slopes[index, None])]
        effects, variances = moments

        # These few draws supply only the spread and the gaps' effect. The level comes from all draws, so
        # that a gap in an unimportant column leaves the prediction where it was.
        rows = self.filled(rows)
        at_filled = self.intercepts[draws] + rows @ self.betas[draws].T
        level = self.intercept + rows @ self.coef - at_filled.mean(axis=1)
        means = level[:, None] + at_filled + effects - design.predictors(rows) @ slopes.T
        return NormalMixture(means, np.sqrt(variances + self.sds[draws] ** 2))
