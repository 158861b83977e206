"""Real infrared spectra that ship with the package."""

from importlib.resources import files
from typing import NamedTuple

import pandas as pd


class Pectin(NamedTuple):
    """Spectra, yields, and the series of extractions (1, 2 or 3) that each sample belongs to."""

    X: pd.DataFrame
    y: pd.Series
    groups: pd.Series


def load_pectin() -> Pectin:
    """FTIR spectra of 37 samples from pectin extractions, and the yield of each.

    ``X`` is 37 x 148. Its labels are wavenumbers in cm⁻¹, the integers 991 to 1557, and each spectrum
    comes centred on its own mean. ``y`` is the pectin yield in grams. The rows are three series of 23,
    7 and 7 samples, each in roughly rising order of yield, so shuffle them before a split.

    The data are those of Baum and Vermue (2019), under the BSD 3-Clause licence in ``data/pectin.NOTICE``.
    """
    with files(__package__).joinpath("data/pectin.csv").open("rb") as file:
        table = pd.read_csv(file).rename_axis("sample")
    y, groups = table.pop("yield_g"), table.pop("extraction")
    return Pectin(table.set_axis(table.columns.astype(int).rename("wavenumber"), axis=1), y, groups)
