"""The terms that a regression's settings add: what they read from the table, and what the tree keeps."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float

from pfr_numpyro.core.factor_model import FactorModel
from pfr_numpyro.estimators.regression_training import Training
from pfr_numpyro.spectral.kernels import Kernels, read_kernels
from pfr_numpyro.spectral.spectrum import Spectrum, SpectrumScales, read_spectrum


class AddedTerms(NamedTuple):
    spectrum: Spectrum | None
    kernels: Kernels | None


def read_added_terms(training: Training, spectrum: Any, nonlinear: bool) -> AddedTerms:
    """``spectrum`` is "auto" or a flag."""
    design, found = training.design, None
    if not training.predictors.size:
        return AddedTerms(None, None)
    if spectrum:
        center, scale, axis = (
            values[design.is_predictor]
            for values in (design.center, design.scale, read_axis(training.table.labels))
        )
        found = read_spectrum(training.ordinary, center, scale, axis=axis, declared=spectrum != "auto")
    return AddedTerms(found, read_kernels(training.predictors, found) if nonlinear else None)


def read_axis(labels: pd.Index) -> Float[np.ndarray, " feature"]:
    """The number in each label, such as "nm1100", if most have one. Otherwise the columns' positions."""
    text = pd.Series([str(label) for label in labels]).str.replace(",", ".")
    numbers = text.str.extract(r"(\d+\.?\d*)\D*$")[0].to_numpy(float, na_value=np.nan)
    return numbers if np.unique(numbers).size > len(labels) / 2 else np.arange(len(labels), dtype=float)


def added_groups(added: AddedTerms) -> dict[str, xr.Dataset]:
    groups, (spectrum, kernels) = {}, added
    if spectrum is not None:
        groups["spectrum"] = xr.Dataset(
            {
                "stretches": (("stretch", "end"), np.array(spectrum.stretches)),
                "units": ("predictor", spectrum.scales.units),
                "power": ("band", spectrum.scales.power),
                "level": ("predictor", spectrum.level),
            }
        )
    if kernels is not None:
        groups["kernels"] = xr.Dataset(
            {
                "rows": (("basis", "predictor"), kernels.rows),
                "loadings": (("component", "predictor"), kernels.model.loadings),
                "noise_variance": ("predictor", kernels.model.noise_variance),
                "mean": ("predictor", kernels.model.mean),
                "lengths": ("kernel", kernels.lengths),
                "means": (("kernel", "basis"), kernels.means),
                "sizes": ("kernel", kernels.sizes),
                "roots": (("kernel", "basis", "earlier_basis"), kernels.roots),
            },
            {"kernel": list(kernels.names)},
        )
    return groups


def stored_terms(idata: xr.DataTree) -> AddedTerms:
    """The inverse of ``added_groups``."""

    def arrays(group: str, *names: str) -> list[np.ndarray]:
        return [idata[group].dataset[name].values for name in names]

    spectrum = kernels = None
    if "spectrum" in idata.children:
        stretches, units, power, level = arrays("spectrum", "stretches", "units", "power", "level")
        spectrum = Spectrum(tuple(map(tuple, stretches.tolist())), SpectrumScales(units, power), level)
    if "kernels" in idata.children:
        model = FactorModel(*arrays("kernels", "loadings", "noise_variance", "mean"))
        rows, *rest = arrays("kernels", "rows", "lengths", "means", "sizes", "roots")
        kernels = Kernels(rows, model, spectrum, *rest)
    return AddedTerms(spectrum, kernels)
