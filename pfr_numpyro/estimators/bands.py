"""Sums of a regression's coefficients over bands of columns, and the search for bands that have an effect."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool, Float, Int

from pfr_numpyro.run.diagnostics import describe, summarize

# The search tries widths up to this share of a stretch, each at this many offsets, on about so many draws.
WIDEST, OFFSETS, SEARCH_DRAWS = 1 / 4, 4, 1000

type Columns = Int[np.ndarray, " _"]


def band_table(
    beta: xr.DataArray, bands: Sequence[Columns], ends: Sequence[Any], prob: float
) -> pd.DataFrame:
    """A row for each band, under its two ``ends``, and within any further dimension of ``beta``."""
    beta = beta.transpose("chain", "draw", ..., "feature")
    sums = np.zeros((*beta.shape[:-1], len(bands)))
    for index, columns in enumerate(bands):
        sums[..., index] = beta.values[..., columns].sum(axis=-1, dtype=float)
    *places, band = np.indices(sums.shape[2:]).reshape(sums.ndim - 2, -1)
    levels = {dim: beta[dim].values[at] for dim, at in zip(beta.dims[2:-1], places, strict=True)}
    for end, name in enumerate(("first", "last")):
        levels[name] = pd.Index([list(pair)[end] for pair in ends], tupleize_cols=False)[band]
    index = pd.MultiIndex.from_arrays([*levels.values()], names=[*levels])
    if not bands:
        return pd.DataFrame([], index, ["n_columns", "mean", "sd", "lower", "upper", "ess", "r_hat"], float)
    table = summarize(sums.reshape(*sums.shape[:2], -1), index, prob)
    table.insert(0, "n_columns", np.array([len(columns) for columns in bands])[band])
    return table


def clear_bands(beta: xr.DataArray, stretches: Sequence[Columns], prob: float) -> list[Columns]:
    """Bands within the stretches whose sum has a central interval without zero, in the table's order.

    With a further dimension, these are the bands that are found for any of its members.
    """
    draws = beta.transpose(..., "chain", "draw", "feature").values
    found = {
        (int(band[0]), int(band[-1])): band
        for place in np.ndindex(draws.shape[:-3])
        for columns in stretches
        for band in _search(draws[place], columns, prob)
    }
    return [found[ends] for ends in sorted(found)]


def _search(draws: Float[np.ndarray, "chain draw feature"], columns: Columns, prob: float) -> list[Columns]:
    """Bands that share no column, taken in order of their mean over their standard deviation."""
    some = draws[:, :: max(draws.shape[0] * draws.shape[1] // SEARCH_DRAWS, 1)]
    totals = np.zeros((*some.shape[:2], len(columns) + 1))
    np.cumsum(some[..., columns], axis=-1, dtype=float, out=totals[..., 1:])
    candidates = []
    for width in np.unique(np.round(2 ** np.arange(0, np.log2(max(WIDEST * len(columns), 1)) + 0.1, 0.5))):
        width, last = int(width), len(columns) - int(width)
        starts = np.union1d(np.arange(0, last, max(width // OFFSETS, 1)), [last])
        mean, sd, *ends = describe(totals[..., starts + width] - totals[..., starts], prob)
        clear = _excludes_zero(*ends)
        strength = np.abs(mean[clear]) / np.maximum(sd[clear], np.finfo(float).eps * np.abs(mean[clear]))
        # Of bands that differ only by columns without any effect, the narrowest comes first.
        candidates += [(-round(z, 6), width, start) for z, start in zip(strength, starts[clear], strict=True)]
    free, bands = np.ones(len(columns), bool), []
    for _, width, start in sorted(candidates):
        if free[start : start + width].all():
            band = columns[start : start + width]
            *_, lower, upper = describe(draws[..., band].sum(axis=-1, keepdims=True, dtype=float), prob)
            if _excludes_zero(lower, upper)[0]:
                free[start : start + width] = False
                bands.append(band)
    return bands


def _excludes_zero(lower: Float[np.ndarray, " m"], upper: Float[np.ndarray, " m"]) -> Bool[np.ndarray, " m"]:
    return (lower > 0) | (upper < 0)
