"""The terms that a regression's settings add: what they read from the table, and what the tree keeps."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Float

from pfr_numpyro.core.factor_model import FactorModel
from pfr_numpyro.estimators.axis import read_axis
from pfr_numpyro.estimators.regression_training import Training
from pfr_numpyro.spectral.kernels import Kernels, read_kernels
from pfr_numpyro.spectral.spectrum import Spectrum, SpectrumScales, read_spectrum


class AddedTerms(NamedTuple):
    spectrum: Spectrum | None
    kernels: Kernels | None


class KernelDraws(NamedTuple):
    """A fit's kernels, and views of their draws. The coefficients are ``units`` times ``scales``."""

    kernels: Kernels
    scales: Float[np.ndarray, "draw kernel"]
    units: Float[np.ndarray, "draw kernel basis"]
    mean: Float[np.ndarray, "kernel basis"]

    @classmethod
    def of(cls, kernels: Kernels, posterior: xr.Dataset) -> "KernelDraws":
        scales = posterior["kernel_scale"].values.reshape(-1, len(kernels.names))
        units = posterior["kernel_coefficients"].values.reshape(*scales.shape, -1)
        return cls(kernels, scales, units, np.einsum("dg,dgm->gm", scales, units) / len(scales))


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
    if not nonlinear:
        return AddedTerms(found, None)
    return AddedTerms(found, read_kernels(training.predictors, found, ordinary=training.samples.ordinary))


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
