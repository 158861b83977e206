"""The columns that a model's plots show, and where they stand along the horizontal axis."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from matplotlib.axes import Axes

from pfr_numpyro.estimators.covariance import FactorCovariance
from pfr_numpyro.plots.canvas import MOST_TICKS, VERBATIM, name_ticks, short
from pfr_numpyro.plots.structure import Fitted

# A step this many times the usual one is a stretch of the spectrum that was cut out.
GAP = 4


class FeatureAxis(NamedTuple):
    """The modelled columns: covariates and constant columns are left out.

    ``x`` has their coordinates. For spectra, ``spectral_name`` says what those measure, such as wavelength.
    """

    positions: Int[np.ndarray, " p"]
    labels: pd.Index
    x: Float[np.ndarray, " p"]
    spectral_name: str | None

    @property
    def few(self) -> bool:
        return len(self.positions) <= MOST_TICKS

    def curve(self, *series: Float[np.ndarray, " p"]) -> list[np.ndarray]:
        """``x`` and each series in order along the axis, with NaN to break the line at each gap."""
        order = np.argsort(self.x, kind="stable")
        steps = np.diff(self.x[order])
        breaks = np.flatnonzero(steps > GAP * np.median(steps)) + 1 if len(steps) else order[:0]
        return [np.insert(values[order], breaks, np.nan) for values in (self.x, *series)]

    def label_axis(self, ax: Axes) -> None:
        if self.spectral_name is not None:
            ax.set_xlabel(self.spectral_name, **VERBATIM)
        elif self.few:
            name_ticks(ax.xaxis, self.labels, self.x)
        else:
            ax.set_xlabel("column")
        ax.margins(x=0.03 if self.few else 0.01)


def feature_axis(model: Fitted, wavelengths: Any = None) -> FeatureAxis:
    """Without ``wavelengths``, labels that are numbers in fairly even steps are taken for them."""
    modelled = model.posterior_.varies if isinstance(model, FactorCovariance) else model._design.is_predictor
    positions = np.flatnonzero(modelled)
    if not len(positions):
        raise ValueError("Every column is a covariate or constant, so there is none to plot.")
    labels = model._labels.to_flat_index()[positions]
    if wavelengths is not None:
        x = np.asarray(wavelengths, float)
        sources = positions if isinstance(model, FactorCovariance) else model._features.sources[positions]
        if x.shape != (model.n_features_in_,) or not np.isfinite(x[sources]).all():
            raise ValueError(
                f"wavelengths must hold a number for each of the {model.n_features_in_} columns."
            )
        return FeatureAxis(positions, labels, x[sources], _axis_name(wavelengths, "wavelength"))
    x = pd.to_numeric(labels.astype(str), errors="coerce").to_numpy(float)
    if len(x) > MOST_TICKS and _evenly_spaced(x) and not np.array_equal(x, positions):
        return FeatureAxis(positions, labels, x, _axis_name(labels, "column"))
    return FeatureAxis(positions, labels, positions.astype(float), None)


def _axis_name(values: Any, default: str) -> str:
    name = getattr(values, "name", None)
    return default if name is None else short(name)


def _evenly_spaced(x: Float[np.ndarray, " p"]) -> bool:
    """True of a spectrum's axis, and false of numbers that merely identify columns."""
    if not np.isfinite(x).all():
        return False
    steps = np.diff(x) * np.sign(x[-1] - x[0])
    # Monotone, and most steps within about a factor of two of the one before.
    return bool((steps > 0).all() and np.mean(np.abs(np.diff(np.log(steps))) < 0.7) > 0.8)
