"""Gaps and spikes in raw spectra, which a step along the row would otherwise spread over other columns.

Scaling or shifting a row changes nothing that is found here, so it keeps the invariances of those steps.
"""

from itertools import pairwise

import numpy as np
from jaxtyping import Bool, Float, Int

from pfr_numpyro.spectral.gross_values import gross_values

# A spike stands this many times as high as the highest peak of any ordinary training spectrum.
SPIKE_HEIGHT = 10.0
REFERENCE_PASSES = 4

type Rows = Float[np.ndarray, "n p"]
type Starts = Int[np.ndarray, " run"]


def runs(starts: Starts, size: int) -> list[slice]:
    return [slice(*ends) for ends in pairwise([*starts.tolist(), size])]


def heights(X: Rows) -> Rows:
    """Each cell's distance from its row's median, over the upper quartile of those. Zero if that is zero."""
    last = np.maximum((~np.isnan(X)).sum(axis=1, keepdims=True) - 1, 0)
    distances = np.abs(X - np.take_along_axis(np.sort(X, axis=1), last // 2, axis=1))
    quartile = np.take_along_axis(np.sort(distances, axis=1), 3 * last // 4, axis=1)
    return np.nan_to_num(distances / np.where(quartile > 0, quartile, np.inf))


def spike_height(X: Rows) -> float:
    """The height beyond which a cell is no measurement."""
    highest = heights(X).max(axis=1)
    return float(SPIKE_HEIGHT * highest[_ordinary(highest)].max(initial=0) or np.inf)


def mean_spectrum(X: Rows, starts: Starts) -> Float[np.ndarray, " p"]:
    """The mean of the rows with their gaps bridged, leaving out any of gross size."""
    X, mean = X[~np.isnan(X).all(axis=1)], np.zeros(X.shape[1])
    for _ in range(REFERENCE_PASSES if np.isnan(X).any() else len(X) > 0):
        whole = bridge(X, mean, starts)
        mean = whole[_ordinary(np.abs(whole).max(axis=1))].mean(axis=0)
    return mean


def bridge(X: Rows, reference: Float[np.ndarray, " p"], starts: Starts) -> Rows:
    """X without gaps. Across each, a row follows the reference, scaled and shifted to fit its other cells.

    What that fit leaves is interpolated linearly within each run. An empty row takes the reference.
    """
    whole, gaps = X.copy(), np.isnan(X)
    shapes = np.column_stack(
        [np.ones(len(reference)), (reference - reference.mean()) / (np.ptp(reference) or 1)]
    )
    for row in np.flatnonzero(gaps.any(axis=1)):
        known = ~gaps[row]
        fitted = (
            shapes @ np.linalg.lstsq(shapes[known], X[row, known])[0] if known.any() else reference.copy()
        )
        for run in runs(starts, len(reference)):
            if len(places := run.start + np.flatnonzero(known[run])):
                fitted[run] += np.interp(np.arange(run.start, run.stop), places, (X[row] - fitted)[places])
        whole[row, ~known] = fitted[~known]
    return whole


def _ordinary(sizes: Float[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
    return ~gross_values(sizes[:, None])[:, 0]
