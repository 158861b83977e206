"""Text and categorical covariates: their levels, and a 0/1 column for each level but the first."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from pfr_numpyro.estimators.inputs import name_some


def holds_levels(column: pd.Series, is_word: Bool[np.ndarray, " known"]) -> bool:
    """Whether a covariate is mostly words. A stray word among numbers is an error, not a level."""
    known = column.dropna()
    if not is_word.any() or is_word.mean() < 0.5:
        return False
    if known.nunique() > len(known) / 2:
        raise ValueError(
            f"The covariate {name_some([column.name])} is text with {known.nunique()} values in {len(known)} "
            f"samples ({name_some(known.unique())}), too many to be levels. Write it as plain numbers, or "
            "drop it."
        )
    return True


def read_levels(column: pd.Series) -> list[Any] | None:
    """The levels that occur: a categorical's in its own order, and text in sorted order. None for numbers."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.remove_unused_categories().cat.categories.tolist()
    if column.dtype.kind in "biufcmM":
        return None
    known = column.dropna().astype(object)
    is_word = pd.to_numeric(known, errors="coerce").isna().to_numpy()
    return sorted(known.unique(), key=str) if holds_levels(column, is_word) else None


def level_numbers(column: pd.Series, levels: list[Any]) -> Float[np.ndarray, " n"]:
    """Each row's place among the levels, or NaN for a gap."""
    places = pd.Index(levels, dtype=object, tupleize_cols=False).get_indexer(column.astype(object))
    if (unknown := (places < 0) & column.notna().to_numpy()).any():
        raise ValueError(
            f"The covariate {name_some([column.name])} has {name_some(column[unknown].unique())}; the fit "
            f"saw {name_some(levels)}. It knows the effect of no other level."
        )
    return np.where(places < 0, np.nan, places)


def indicator_names(label: Any, levels: list[Any]) -> list[str]:
    return [f"{label}={level}" for level in levels[1:]]


def indicators(numbers: Float[np.ndarray, " n"], levels: list[Any]) -> Float[np.ndarray, "n indicator"]:
    """The columns that ``indicator_names`` names, from ``level_numbers``. A gap stays one in each."""
    return np.where(np.isnan(numbers)[:, None], np.nan, numbers[:, None] == np.arange(1, len(levels)))
