"""The columns of a table that form a spectrum, and the cosine basis in which it is smoothed.

With reflecting ends, smoothing and differences both only rescale each cosine. So a derivative of any order
and smoothness is one weight for each frequency.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import fft

from pfr_numpyro.spectral.rank import centered
from pfr_numpyro.spectral.stretches import find_stretches

type Stretches = tuple[tuple[int, int], ...]

# Frequencies share a weight within half an octave. These are the bands' middles, in radians a channel.
BANDS = 16
FREQUENCIES = np.pi * 2 ** (-(np.arange(BANDS) + 0.5) / 2)


class SpectrumScales(NamedTuple):
    """``units`` undo the columns' standardisation. ``power`` is a row's mean square within each band."""

    units: Float[Any, " p"]
    power: Float[Any, " band"]


@dataclass(frozen=True, eq=False)
class Spectrum:
    """What the derivative term reads from the training rows. X × units + ``level`` is the spectrum itself."""

    stretches: Stretches
    scales: SpectrumScales
    level: Float[np.ndarray, " p"]

    @classmethod
    def of(cls, X: Float[np.ndarray, "n p"], stretches: Stretches, center: Any, scale: Any) -> "Spectrum":
        """Each stretch gets a unit of its own, as two instruments' would have."""
        deviations, units, level = centered(X), np.zeros(X.shape[1]), np.zeros(X.shape[1])
        center, scale = (np.broadcast_to(np.asarray(each, float), units.shape) for each in (center, scale))
        for part in (slice(*stretch) for stretch in stretches):
            unit = np.median(scale[part] * deviations[:, part].std(axis=0)) or scale[part].max()
            units[part], level[part] = scale[part] / unit, center[part] / unit
        squares = (cosine_transform(deviations * units, stretches) ** 2).mean(axis=0)
        return cls(stretches, SpectrumScales(units, np.bincount(bands(stretches), squares, BANDS)), level)


def read_spectrum(
    X: Any, center: Any = 0.0, scale: Any = 1.0, *, axis: Any = None, declared: bool = False
) -> Spectrum | None:
    """The spectrum among the columns of the training rows X, or None if there is none.

    Parameters
    ----------
    center, scale
        What was subtracted from each column, and what it was then divided by.
    axis
        The columns' wavelengths or other positions, in which gaps and joins show.
    declared
        Whether the columns' order is known to mean something.
    """
    X = np.asarray(X, float)
    if X.ndim != 2 or any(np.shape(each) not in ((), X.shape[1:]) for each in (center, scale, axis)):
        raise ValueError("X must be a table, and center, scale and axis must have one value for each column.")
    scale, axis = np.asarray(scale, float), None if axis is None else np.asarray(axis, float)
    if not (scale > 0).all():
        raise ValueError("scale must be positive.")
    stretches = find_stretches(X * (scale / scale.max(initial=0)), axis, declared=declared)
    return Spectrum.of(X, stretches, center, scale) if stretches else None


def bands(stretches: Stretches) -> Int[np.ndarray, " size"]:
    """The band of each of ``cosine_transform``'s columns. The last band has all the lowest frequencies."""
    shares = np.concatenate([(np.arange(stop - start) + 0.5) / (stop - start) for start, stop in stretches])
    return np.minimum(-2 * np.log2(shares), BANDS - 1).astype(int)


def cosine_transform(
    rows: Float[Any, "*row p"], stretches: Stretches, dct: Any = fft.dct
) -> Float[Any, "*row size"]:
    """Each stretch's orthonormal cosine coefficients, side by side."""
    parts = [dct(rows[..., start:stop], norm="ortho") for start, stop in stretches]
    return rows.__array_namespace__().concatenate(parts, axis=-1)
