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


class Columns(NamedTuple):
    """The modelled columns: covariates and constant columns are left out.

    ``along`` names the measured axis, such as wavelength, that ``places`` lie on. It is None if the
    columns are merely in a row.
    """

    positions: Int[np.ndarray, " p"]
    labels: pd.Index
    places: Float[np.ndarray, " p"]
    along: str | None

    @property
    def few(self) -> bool:
        return len(self.positions) <= MOST_TICKS

    def curve(self, *series: Float[np.ndarray, " p"]) -> list[np.ndarray]:
        """The places and each series in order along the axis, with NaN to break the line at each gap."""
        order = np.argsort(self.places, kind="stable")
        steps = np.diff(self.places[order])
        breaks = np.flatnonzero(steps > GAP * np.median(steps)) + 1 if len(steps) else order[:0]
        return [np.insert(values[order], breaks, np.nan) for values in (self.places, *series)]

    def label_axis(self, ax: Axes) -> None:
        if self.along is not None:
            ax.set_xlabel(self.along, **VERBATIM)
        elif self.few:
            name_ticks(ax.xaxis, self.labels, self.places)
        else:
            ax.set_xlabel("column")
        ax.margins(x=0.03 if self.few else 0.01)


def modelled_columns(model: Fitted, wavelengths: Any = None) -> Columns:
    """Without ``wavelengths``, labels that are numbers in fairly even steps are taken for them."""
    modelled = model.posterior_.varies if isinstance(model, FactorCovariance) else model._design.is_predictor
    positions = np.flatnonzero(modelled)
    if not len(positions):
        raise ValueError("Every column is a covariate or constant, so there is none to plot.")
    labels = model._labels.to_flat_index()[positions]
    if wavelengths is not None:
        places = np.asarray(wavelengths, float)
        if places.shape != (model.n_features_in_,) or not np.isfinite(places[positions]).all():
            raise ValueError(
                f"wavelengths must hold a number for each of the {model.n_features_in_} columns."
            )
        return Columns(positions, labels, places[positions], _axis_name(wavelengths, "wavelength"))
    places = pd.to_numeric(labels.astype(str), errors="coerce").to_numpy(float)
    if len(places) > MOST_TICKS and _evenly_spaced(places) and not np.array_equal(places, positions):
        return Columns(positions, labels, places, _axis_name(labels, "column"))
    return Columns(positions, labels, positions.astype(float), None)


def _axis_name(values: Any, default: str) -> str:
    name = getattr(values, "name", None)
    return default if name is None else short(name)


def _evenly_spaced(places: Float[np.ndarray, " p"]) -> bool:
    """True of a spectrum's axis, and false of numbers that merely identify columns."""
    if not np.isfinite(places).all():
        return False
    steps = np.diff(places) * np.sign(places[-1] - places[0])
    return bool((steps > 0).all() and np.mean(np.abs(np.diff(np.log(steps))) < 0.7) > 0.8)
