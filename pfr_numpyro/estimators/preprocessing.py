"""The steps of ``preprocess``: what each learns from the training rows, and what it does to any row."""

import json
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool, Float, Int
from scipy import ndimage

from pfr_numpyro.estimators import steps
from pfr_numpyro.estimators.axis import find_bands, run_starts, stray_labels
from pfr_numpyro.estimators.inputs import Table, name_some
from pfr_numpyro.spectral.bridging import bridge, heights, mean_spectrum, runs, spike_height
from pfr_numpyro.spectral.gross_values import column_medians

# A row whose cells differ by less than this share of their size is flat.
FLAT = 1e-12
MOST_GAPS = 0.5

type Rows = Float[np.ndarray, "n p"]
type Cells = Bool[np.ndarray, "n p"]


class FittedStep(NamedTuple):
    """A step, the positions of its ``columns`` in X, and what it learned. It needs no more to act on a row.

    ``starts`` has the first of each run of those columns, and ``reference`` their typical row. ``limit`` is
    the height of a spike or, for the log-ratio, what stands in for zero.
    """

    step: steps.RowStep
    columns: Int[np.ndarray, " column"]
    starts: Int[np.ndarray, " run"]
    reference: Float[np.ndarray, " column"]
    limit: float

    def to_dataset(self) -> xr.Dataset:
        variables = {"columns": ("column", self.columns), "reference": ("column", self.reference)}
        attrs = {"name": self.step.name, "options": self.step.model_dump_json()}
        return xr.Dataset(variables | {"starts": ("run", self.starts), "limit": self.limit}, attrs=attrs)

    @classmethod
    def from_dataset(cls, group: xr.Dataset) -> "FittedStep":
        (step,) = steps.read_steps([{group.attrs["name"]: json.loads(group.attrs["options"])}])
        assert isinstance(step, steps.RowStep)
        columns, starts, reference, limit = (group[name].values for name in cls._fields[1:])
        return cls(step, columns, starts, reference, float(limit))

    def apply(self, table: Table, gaps: Bool[np.ndarray, "n input"]) -> Bool[np.ndarray, "n input"]:
        """Change the table's values in place, and return the cells that were wild and became gaps.

        ``gaps`` are those that the table had before any step.
        """
        X, wild = table.values[:, self.columns], np.zeros(gaps.shape, bool)
        if not isinstance(self.step, steps.Log1p):
            _refuse_long_gaps(self.step, gaps[:, self.columns], table.row_labels)
        if isinstance(self.step, steps.SpectralStep):
            wild[:, self.columns] = spoiled = _spoiled(self.step, X, self.limit)
            X = self._along_spectrum(np.where(spoiled, np.nan, X))
        else:
            _refuse_logarithms(self.step, table, self.columns)
            X = _logarithms(self.step, X, self.limit)
        if isinstance(self.step, steps.CenteredLogRatio):
            # A missing part is taken to stand as far above the reference as the row's other parts do.
            shift = np.ma.masked_invalid(X - self.reference).mean(axis=1, keepdims=True).filled(0)
            X -= shift + self.reference.mean()
        table.values[:, self.columns] = X
        return wild

    def _along_spectrum(self, X: Rows) -> Rows:
        # This is slow to import, which a fit without steps is spared.
        from scipy.signal import savgol_filter

        step, gaps, whole = self.step, np.isnan(X), bridge(X, self.reference, self.starts)
        if isinstance(step, steps.SavitzkyGolay):
            for run in runs(self.starts, X.shape[1]):
                whole[:, run] = savgol_filter(whole[:, run], step.window, step.polyorder, step.derivative)
                gaps[:, run] = _unfiltered(gaps[:, run], step.window)
            return np.where(gaps, np.nan, whole)
        whole -= whole.mean(axis=1, keepdims=True)
        if isinstance(step, steps.ScatterCorrection):
            shape = self.reference - self.reference.mean()
            scale, level = whole @ shape / (shape @ shape), self.reference.mean()
        else:
            scale, level = whole.std(axis=1, ddof=1), 0
        return np.where(gaps, np.nan, level + whole / np.where(scale == 0, np.nan, scale)[:, None])


def fit_steps(
    listed: list[steps.Step], table: Table, is_covariate: Bool[np.ndarray, " input"], robust: bool
) -> tuple[list[FittedStep], Bool[np.ndarray, " input"]]:
    """The steps that change rows, each fitted to what those before it give, and the columns that are kept."""
    table, gaps = table._replace(values=table.values.copy()), np.isnan(table.values)
    labels, active, fitted = table.labels, ~is_covariate, []
    for step in listed:
        if not active.any():
            raise ValueError("preprocess leaves covariates alone, and X has no other column.")
        if isinstance(step, steps.Range):
            active = np.isin(np.arange(len(labels)), np.concatenate(find_bands(step.bands, labels, active)))
            continue
        assert isinstance(step, steps.RowStep)
        (columns,) = find_bands([step.columns], labels, active) if step.columns else np.nonzero(active)
        starts = run_starts(labels[columns], np.cumsum(~is_covariate)[columns])
        _refuse_columns(step, labels[columns], starts)
        fitted.append(_learn(step, table, columns, starts, robust))
        fitted[-1].apply(table, gaps)
    return fitted, active | is_covariate


def _learn(
    step: steps.RowStep,
    table: Table,
    columns: Int[np.ndarray, " column"],
    starts: Int[np.ndarray, " run"],
    robust: bool,
) -> FittedStep:
    X, reference, limit = table.values[:, columns], np.zeros(len(columns)), np.inf
    if isinstance(step, steps.SpectralStep):
        limit = spike_height(X) if robust else np.inf
        reference = mean_spectrum(np.where(_spoiled(step, X, limit), np.nan, X), starts)
        typical = np.median(np.abs(np.nan_to_num(X)))
        if isinstance(step, steps.ScatterCorrection) and np.ptp(reference) <= FLAT * typical:
            raise ValueError(
                'The preprocess step "msc" needs a mean spectrum with a shape, and this is flat.'
            )
    elif isinstance(step, steps.CenteredLogRatio):
        _refuse_logarithms(step, table, columns)
        limit = X[X > 0].min() / 2 if (X > 0).any() else 1.0
        reference = column_medians(_logarithms(step, X, limit))
    return FittedStep(step, columns, starts, reference, float(limit))


def _logarithms(step: steps.RowStep, X: Rows, zero: float) -> Rows:
    if not isinstance(step, steps.CenteredLogRatio):
        return np.log1p(X)
    return np.log(X + step.pseudocount if step.pseudocount else np.where(X == 0, zero, X))


def _spoiled(step: steps.SpectralStep, X: Rows, limit: float) -> Cells:
    """Spikes and, where a step divides by the row's size, every cell of a flat row."""
    spoiled = heights(X) > limit
    if not isinstance(step, steps.SavitzkyGolay):
        kept = ~(spoiled | np.isnan(X))
        low, high = X.min(axis=1, where=kept, initial=np.inf), X.max(axis=1, where=kept, initial=-np.inf)
        spoiled |= (high - low <= FLAT * np.abs(high))[:, None] & kept
    return spoiled


def _unfiltered(gaps: Cells, window: int) -> Cells:
    """What a filter cannot give: gaps, and cells whose window reaches a long gap or a missing end."""
    if not gaps.any():
        return gaps
    half, longest = window // 2, max(window // 4, 1)
    long = ndimage.binary_opening(gaps, np.ones((1, longest + 1), bool))
    long[:, [0, -1]] = gaps[:, [0, -1]]
    # The columns near an end all take their values from the first or the last whole window.
    centers = np.clip(np.arange(gaps.shape[1]), half, gaps.shape[1] - half - 1)
    return gaps | ndimage.maximum_filter1d(long, window, axis=1)[:, centers]


def _refuse_columns(step: steps.RowStep, labels: pd.Index, starts: Int[np.ndarray, " run"]) -> None:
    named = f'The preprocess step "{step.name}"'
    if len(labels) < 2 and not isinstance(step, steps.Log1p):
        raise ValueError(f"{named} compares a row's columns, and has only 1 feature(s).")
    if isinstance(step, steps.SpectralStep) and not step.columns and (strays := stray_labels(labels)).any():
        raise ValueError(
            f"{named} would take {name_some(labels[strays])} for part of the spectrum. Name such columns in "
            f'covariates, or give the step its own: {{"{step.name}": {{"columns": [first, last]}}}}.'
        )
    if isinstance(step, steps.SavitzkyGolay):
        for run in (labels[run] for run in runs(starts, len(labels))):
            if len(run) < step.window:
                raise ValueError(
                    f"{named} has a window of {step.window} columns, and the run from {name_some(run[:1])} "
                    f"to {name_some(run[-1:])} has {len(run)}. Narrow the window, filter before a range cuts "
                    "the run, or leave those columns out."
                )


def _refuse_long_gaps(step: steps.RowStep, gaps: Cells, rows: pd.Index) -> None:
    if (short := (gaps.mean(axis=1) > MOST_GAPS) & ~gaps.all(axis=1)).any():
        raise ValueError(
            f"Row {name_some(rows[short])} lacks over half of the columns of the preprocess step "
            f'"{step.name}", which is too many to bridge. Drop the row, or first keep a range that it has.'
        )


def _refuse_logarithms(step: steps.RowStep, table: Table, columns: Int[np.ndarray, " column"]) -> None:
    X, is_ratio = table.values[:, columns], isinstance(step, steps.CenteredLogRatio)
    for row, place in np.argwhere(X < 0 if is_ratio else X <= -1)[:1]:
        raise ValueError(
            f'The preprocess step "{step.name}" needs values {"of 0 or more" if is_ratio else "above -1"}, '
            f"and gets {X[row, place]:g} in row {name_some(table.row_labels[[row]])}, column "
            f"{name_some(table.labels[columns[[place]]])}. Use NaN for gaps."
        )
