"""The screen for fat-tailed rows, among which a large row is data unless the tail cannot hold it."""

import numpy as np
from jaxtyping import Bool, Float

from pfr_numpyro.spectral.components import fill_gaps, fit_components, least_noise
from pfr_numpyro.spectral.gross_values import column_medians, gross_values, robust_units
from pfr_numpyro.spectral.outliers import LARGEST, MOST_FACTORS, TRIMMED_SHARE, Screen, screen
from pfr_numpyro.spectral.rank import choose_n_factors

# A wild row is this many times the median row's size, and a table is expected to hold this few so large.
LEAST_SIZE, MOST_EXPECTED = 5.0, 0.02
TAIL_ROWS = 10


def screen_beyond_tails(X: Float[np.ndarray, "n p"]) -> Screen:
    """As ``screen``, but a row that the other rows' tail explains keeps its weight, and its large cells."""
    found = screen(X)
    suspects = found.weights < 1
    if np.isnan(found.distance).all() or not (suspects.any() or found.cells.any()):
        return found
    variances = _row_variances(np.where(found.cells, np.nan, X), ~suspects)
    wild = beyond_the_tail(variances, suspects & (variances > LEAST_SIZE**2))
    evened = (X - column_medians(X)) / np.sqrt(np.maximum(variances, 1))[:, None]
    cells = found.cells & gross_values(evened) & ~wild[:, None]
    return found._replace(cells=cells, weights=np.where(wild, found.weights, 1))


def beyond_the_tail(
    values: Float[np.ndarray, " n"], suspects: Bool[np.ndarray, " n"]
) -> Bool[np.ndarray, " n"]:
    """The suspects from the first that a Pareto tail through the next largest values cannot reach.

    The chance is averaged over what those few values leave unknown of the tail's index (Hill 1975).
    """
    count = min(TAIL_ROWS, len(values) // 5)
    for value in np.sort(values[suspects]):
        below = np.log(np.sort(values[values < value])[-count - 1 :])
        spread = max((below - below[0]).sum(), 1e-9)
        if count * (spread / (spread + np.log(value) - below[0])) ** count < MOST_EXPECTED:
            return suspects & (values >= value)
    return np.zeros(len(values), bool)


def _row_variances(X: Float[np.ndarray, "n p"], ordinary: Bool[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """Each row's squared Mahalanobis distance for a cell, over the median row's.

    A crash moves a row along the factors, which adds little to that. A change of units moves all of it.
    Its largest few cells are clipped, so that a spike in one column does not speak for the row.
    """
    units = np.clip(robust_units(X)[0], -LARGEST, LARGEST)
    bound = np.quantile(np.abs(np.nan_to_num(units)), 1 - TRIMMED_SHARE, axis=1, method="lower")[:, None]
    bound = np.maximum(bound, LEAST_SIZE)
    units = np.clip(units, -bound, bound)
    n_factors = min(choose_n_factors(units[ordinary]), MOST_FACTORS, len(X) // 4)
    filled = fill_gaps(units[ordinary], n_factors)
    model = fit_components(filled, n_factors, np.ones(units.shape[1]), least_noise(filled, n_factors))
    variances = np.maximum(model.mahalanobis(units)[0] / np.maximum((~np.isnan(units)).sum(axis=1), 1), 1e-12)
    return variances / np.median(variances)
