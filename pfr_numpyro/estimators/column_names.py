"""The columns that a user's names stand for: labels, or else positions."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from pfr_numpyro.estimators.inputs import name_some


def find_columns(names: Iterable[Any], labels: pd.Index, noun: str) -> list[list[int]]:
    """The columns that each name stands for. Integers are positions, unless some label is a number."""
    by_position = not any(isinstance(label, int | float) for label in labels.tolist())
    names, found = list(names), []
    for name, columns in zip(names, _labelled(names, labels), strict=True):
        if isinstance(name, bool | np.bool_):
            raise ValueError(f"{noun}s must hold column names or positions, not a mask of booleans.")
        if by_position and isinstance(name, Integral) and 0 <= int(name) < len(labels):
            columns = [int(name)]
        if not columns:
            raise ValueError(f"The {noun} {name_some([name])} is not a column of X.")
        found.append(columns)
    return found


def find_one_each(names: Iterable[Any], labels: pd.Index, noun: str) -> Int[np.ndarray, " m"]:
    """As ``find_columns``, but a label that several columns share is refused."""
    found = find_columns(names, labels, noun)
    if repeated := [columns[0] for columns in found if len(columns) > 1]:
        raise ValueError(f"More than one column of X is labelled {name_some(labels[repeated].unique())}.")
    return np.array([column for (column,) in found], int)


def find_in_matrix(names: pd.Index, labels: pd.Index) -> Int[np.ndarray, " m"]:
    """As ``find_one_each``, for Σ. That is an array, so positions serve whatever the labels are.

    Integers that would name one set of columns as positions, and another as labels, are refused.
    """
    p = len(labels)
    if names.inferred_type != "integer" or names.min() < -p or names.max() >= p:
        return find_one_each(names, labels, "variable")
    distinct = names.unique().tolist()
    as_labels = _labelled(distinct, labels)
    ambiguous = [name for name, columns in zip(distinct, as_labels, strict=True) if name % p not in columns]
    if ambiguous and all(as_labels):
        raise ValueError(
            f"{ambiguous[0]} is the label of one column and the position of another. Write labels as floats, "
            f"as in {ambiguous[0]}.0, or give positions to the entry_draws or regression_draws of posterior_."
        )
    return names.to_numpy(int) % p


def _labelled(names: list[Any], labels: pd.Index) -> list[list[int]]:
    """The columns, if any, that have each name as their label."""
    codes, distinct = labels.to_flat_index().factorize(use_na_sentinel=False)
    if isinstance(distinct, pd.IntervalIndex):  # It would match a number to the interval around it.
        distinct = distinct.astype(object)
    columns: dict[int, list[int]] = {}
    for position, code in enumerate(codes.tolist()):
        columns.setdefault(code, []).append(position)
    return [columns.get(code, []) for code in distinct.get_indexer(pd.Index(names, tupleize_cols=False))]
