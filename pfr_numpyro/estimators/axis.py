"""The axis that the columns' labels spell out: its numbers, its unbroken runs, and bands of it."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from pfr_numpyro.estimators.column_names import find_one_each
from pfr_numpyro.spectral.stretches import axis_breaks

# With a larger share of labels that are one of a kind, the labels are names and not places on an axis.
MOST_STRAYS = 1 / 3


def read_axis(labels: pd.Index) -> Float[np.ndarray, " feature"]:
    """The number in each label, such as "nm1100", if most are distinct. Otherwise the positions."""
    numbers = _label_numbers(labels)
    return numbers if np.unique(numbers).size > len(labels) / 2 else np.arange(len(labels), dtype=float)


def stray_labels(labels: pd.Index) -> Bool[np.ndarray, " feature"]:
    """The few labels that are unlike any other, as "temperature" is among "nm1100", "nm1102" and so on."""
    kinds = _kinds(labels)
    return np.bincount(kinds)[kinds] == 1


def run_starts(labels: pd.Index, consecutive: Int[np.ndarray, " feature"]) -> Int[np.ndarray, " run"]:
    """A new run starts where the labels leap, turn or change kind, or where ``consecutive`` skips."""
    kinds = _kinds(labels)
    breaks = axis_breaks(_label_numbers(labels)) | (np.diff(kinds) != 0) | (np.diff(consecutive) != 1)
    return np.flatnonzero([True, *breaks])


def find_bands(
    bands: Iterable[Any], labels: pd.Index, eligible: Bool[np.ndarray, " feature"]
) -> list[Int[np.ndarray, " _"]]:
    """The ``eligible`` columns of each (first, last) pair, both ends included and in either order.

    Two numbers bound the labels' numbers, and need not be labels. Other ends are labels, and bound a span of
    the table.
    """
    axis, found = _label_numbers(labels), []
    for band in bands:
        if not (pd.api.types.is_list_like(band) and len(band) == 2):
            raise ValueError(f"A band is a pair (first, last), as in [(1100, 1200)], and {band!r} is not.")
        ends = _as_numbers(_as_text(band)) if all(isinstance(end, str | Real) for end in band) else [np.nan]
        if np.isnan(ends).any():
            first, last = sorted(find_one_each(band, labels, "band's end"))
            columns = first + np.flatnonzero(eligible[first : last + 1])
        else:
            columns = np.flatnonzero(eligible & (axis >= min(ends)) & (axis <= max(ends)))
            if ((steps := np.diff(axis[columns])) > 0).any() and (steps < 0).any():
                raise ValueError(
                    f"The band {tuple(band)!r} lies in more than one run of the labels. Put the columns in "
                    'order or, for joined spectra, give each a prefix and name the ends, as in "nir1100".'
                )
        if not len(columns):
            span = labels[eligible][[0, -1]].tolist() if eligible.any() else ["nothing"] * 2
            raise ValueError(
                f"No predictor lies in the band {tuple(band)!r}. They run from {span[0]!r} to {span[1]!r}."
            )
        found.append(columns)
    return found


def _label_numbers(labels: pd.Index) -> Float[np.ndarray, " feature"]:
    """Each label's number, or NaN. If most have none, the columns' positions.

    Of the last two in a label it is the one that varies more, since a unit may have one too: "1650 cm-1".
    """
    text = _as_text(labels)
    found = text.str.findall(r"\d+\.?\d*")
    within = max((found.str[at].astype(float) for at in (-1, -2)), key=pd.Series.nunique).to_numpy()
    # A dash is a sign only where the whole label is a number.
    whole = _as_numbers(text)
    numbers = np.where(np.isfinite(whole), whole, within)
    return numbers if np.isfinite(numbers).sum() >= len(labels) / 2 else np.arange(len(labels), dtype=float)


def _as_text(labels: Iterable[Any]) -> pd.Series:
    return pd.Series([str(label) for label in labels]).str.replace(",", ".")


def _as_numbers(text: pd.Series) -> Float[np.ndarray, " _"]:
    return pd.to_numeric(text, errors="coerce").to_numpy(float, na_value=np.nan)


def _kinds(labels: pd.Index) -> Int[np.ndarray, " feature"]:
    """A code for what each label says besides its numbers. Labels that are mostly names all get zero."""
    text = _as_text(labels)
    kinds = pd.factorize(
        text.str.replace(r"[\d.-]", "", regex=True).mask(np.isfinite(_as_numbers(text)), "")
    )[0]
    return kinds * ((np.bincount(kinds) == 1).sum() <= MOST_STRAYS * len(kinds))
