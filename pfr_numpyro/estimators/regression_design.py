"""A regression's inputs, checked, split into predictors and covariates, and put on the model's scale."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from sklearn.utils import column_or_1d

from pfr_numpyro.estimators.column_names import find_columns
from pfr_numpyro.estimators.inputs import Table, name_some
from pfr_numpyro.estimators.scaling import fit_scaling

MIN_ROWS = 3
# A standardised value is cut here, where it is wrong beyond doubt and a float32 can still square it.
LARGEST = 1e8
# The spread of fewer values than this can be far too small by chance, so their column counts as empty.
FEWEST_VALUES = 5


class Design(NamedTuple):
    """Each column's centre, divisor and role. A column that never varies has neither role."""

    center: Float[np.ndarray, " feature"]
    scale: Float[np.ndarray, " feature"]
    is_predictor: Bool[np.ndarray, " feature"]
    is_covariate: Bool[np.ndarray, " feature"]

    def standardized(
        self, values: Float[np.ndarray, "n feature"], role: Bool[np.ndarray, " feature"]
    ) -> Float[np.ndarray, "n _"]:
        return (values.compress(role, axis=1) - self.center[role]) / self.scale[role]

    def predictors(self, values: Float[np.ndarray, "n feature"]) -> Float[np.ndarray, "n p"]:
        return self.standardized(values, self.is_predictor)


class SeparateFits(ValueError):
    """Responses that one fit refuses, although each might be fitted alone."""


class Response(NamedTuple):
    """y as numbers, the centre and divisor that put it on the model's scale, and attributes to save.

    A joint fit has ``labels``: those of y's columns, or of the classes that its one column numbers.
    """

    values: Float[np.ndarray, "_ *column"]
    center: Any
    scale: Any
    attrs: dict[str, str]
    labels: pd.Index | None = None

    @property
    def standardized(self) -> Float[np.ndarray, "_ *column"]:
        return np.clip((self.values - self.center) / self.scale, -LARGEST, LARGEST)

    @property
    def numbers_classes(self) -> bool:
        return self.labels is not None and self.values.ndim == 1


def has_response(y: Float[np.ndarray, "n *column"]) -> Bool[np.ndarray, " n"]:
    return ~np.isnan(y).reshape(len(y), -1).all(axis=1)


def covariate_mask(table: Table, covariates: Any) -> Bool[np.ndarray, " feature"]:
    named = np.zeros(table.values.shape[1], bool)
    named[listed_columns(covariates, table.labels)] = True
    refuse_covariate_gaps(table.values[:, named], table.labels[named])
    return named


def refuse_covariate_gaps(covariates: Float[np.ndarray, "n c"], labels: pd.Index) -> None:
    if (gapped := np.isnan(covariates).any(axis=0)).any():
        raise ValueError(
            f"The covariate {name_some(labels[gapped])} has NaN. Covariates stay out "
            "of the factor model, so nothing can fill their gaps: fill them, or drop those rows."
        )


def plan_design(
    values: Float[np.ndarray, "n feature"],
    named: Bool[np.ndarray, " feature"],
    standardize: bool,
    labelled: Bool[np.ndarray, " n"],
    ordinary: Bool[np.ndarray, " n"],
) -> Design:
    """The ``named`` covariates are scaled one by one, since their units are unrelated to the predictors'.

    Only the ``labelled`` rows, those with a response, say anything of a covariate's effect. Only the
    ``ordinary`` ones set the predictors' scales.
    """
    known = (~np.isnan(values[ordinary])).sum(axis=0) >= min(FEWEST_VALUES, ordinary.sum())
    center, scale, varies = np.zeros(len(named)), np.ones(len(named)), np.zeros(len(named), bool)
    for role, rows, separately in ((named, labelled, True), (known & ~named, ordinary, standardize)):
        center[role], scale[role], varies[role] = fit_scaling(values.compress(role, axis=1)[rows], separately)
    return Design(center, scale, varies & ~named, varies & named)


def listed_columns(covariates: Any, labels: pd.Index, noun: str = "covariate") -> list[int]:
    """Every column that a list of names stands for."""
    if covariates is None:
        return []
    if not pd.api.types.is_list_like(covariates):
        raise ValueError(f"{noun}s must be a list of column names or positions, such as [{covariates!r}].")
    return [column for columns in find_columns(covariates, labels, noun) for column in columns]


def read_response(y: Any, table: Table, estimator: str) -> pd.Series:
    """y as one column that lines up with X's rows. NaN and None mark rows without a response."""
    if y is None:
        raise ValueError(f"{estimator} requires y to be passed, but the target y is None.")
    return read_column(y, table, "y")


def split_responses(y: Any) -> tuple[pd.Index, list[Any]] | None:
    """The labels and the columns of a y that has several."""
    if isinstance(y, pd.DataFrame):
        labels, columns = y.columns.to_flat_index(), [y.iloc[:, at] for at in range(y.shape[1])]
    else:
        y = np.array(y, dtype=object) if isinstance(y, list | tuple) else np.asanyarray(y)
        columns = list(y.T) if y.ndim == 2 else []
        labels = pd.RangeIndex(len(columns))
    return (labels, columns) if len(columns) > 1 else None


def read_column(values: Any, table: Table, name: str) -> pd.Series:
    """One value for each of X's rows."""
    rows = values.index if isinstance(values, pd.Series | pd.DataFrame) else None
    if isinstance(values, np.ma.MaskedArray):
        values = values.astype(object).filled(np.nan)
    elif isinstance(values, list | tuple):
        values = np.array(values, dtype=object)
    if not isinstance(values, pd.Series):
        values = pd.Series(column_or_1d(np.asarray(values), warn=True)).infer_objects()
    if len(values) != len(table.values):
        raise ValueError(
            f"X and {name} have inconsistent numbers of samples: {len(table.values)} and {len(values)}."
        )
    if rows is not None and table.rows is not None and _in_different_orders(table.rows, rows):
        raise ValueError(
            f"X and {name} have row labels in different orders. Pass {name}.loc[X.index] to match them by "
            f"label, or {name}.to_numpy() to match them by position."
        )
    return values


def _in_different_orders(first: pd.Index, second: pd.Index) -> bool:
    """Whether the labels that two indexes share are out of order. A lag between them keeps the order."""
    labels = [index.tolist() for index in (first, second)]
    shared = set(labels[0]) & set(labels[1])
    # Rows that are merely numbered, as from an array, share labels with a sample of rows by accident.
    if len(shared) < len(first) and any(index.equals(pd.RangeIndex(len(index))) for index in (first, second)):
        return False
    orders = [list(dict.fromkeys(label for label in each if label in shared)) for each in labels]
    return orders[0] != orders[1]
