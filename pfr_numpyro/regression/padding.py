"""Rows of weight zero, which bring a table to one of a few sizes, so that refits share a program."""

from typing import Any

import numpy as np

from pfr_numpyro.regression.state import Data, State

FEWEST_ROWS, COARSE_UP_TO = 32, 320
# Gaps in one cell of this many, or fewer, are listed, and other cells then take no random numbers.
FEW_GAPS = 32
# If one column of this many has gaps, or fewer do, the others' Gram matrices are computed once.
FEW_COLUMNS = 8


def padded_size(n: int) -> int:
    """Three sizes to an octave while compiling costs more than the padding does, and sixteen after that."""
    octave = 2 ** (max(n - 1, 1).bit_length() - 1)
    if n > COARSE_UP_TO:
        return n + -n % (octave // 16)
    return max(FEWEST_ROWS, min(size for size in (octave * 5 // 4, octave * 3 // 2, 2 * octave) if size >= n))


def grow(array: Any, size: int, axes: tuple[int, ...] = (0,), fill: float = 0) -> Any:
    if array is None:
        return None
    widths = [(0, size - length if axis in axes else 0) for axis, length in enumerate(np.shape(array))]
    return np.pad(array, widths, constant_values=fill)


def _listed(flags: Any, one_in: int) -> Any:
    """The indices of few flags, padded with some out of range to a length that only the shape sets."""
    places, room = np.flatnonzero(flags), len(flags) // one_in
    return grow(places, room, fill=len(flags)) if len(places) <= room else None


def pad_data(data: Data, size: int) -> Data:
    """Before any Gram matrix is cached. A kernel has a column for each row, so its columns grow too."""
    factors, response = data
    by_row = ("y", "weights", "covariates", "groups", "offset")
    factors = factors._replace(
        **{name: grow(getattr(factors, name), size) for name in ("X", "weights", "gaps")}
    )
    if factors.gaps is not None:
        factors = factors._replace(
            gap_places=_listed(factors.gaps.ravel(), FEW_GAPS),
            gap_columns=_listed(factors.gaps.any(axis=0), FEW_COLUMNS),
        )
    return Data(
        factors,
        response._replace(
            **{name: grow(getattr(response, name), size) for name in by_row},
            error_prior=response.error_prior._replace(suspicion=grow(response.error_prior.suspicion, size)),
            features={index: grow(columns, size, (0, 1)) for index, columns in response.features.items()},
        ),
    )


def pad_state(state: State, size: int) -> State:
    factors, response = state
    errors = response.errors and response.errors._replace(flags=grow(response.errors.flags, size))
    return State(
        factors._replace(scores=grow(factors.scores, size, (1,)), filled_X=grow(factors.filled_X, size)),
        response._replace(
            latent_y=grow(response.latent_y, size),
            precisions=grow(response.precisions, size, fill=1),
            errors=errors,
        ),
    )
