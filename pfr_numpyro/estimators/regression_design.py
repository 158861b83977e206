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

    def refuse_covariate_gaps(self, values: Float[np.ndarray, "n feature"], labels: pd.Index) -> None:
        gapped = np.isnan(values[:, self.is_covariate]).any(axis=0)
        if gapped.any():
            raise ValueError(
                f"The covariate {name_some(labels[self.is_covariate][gapped])} has NaN. Covariates stay out "
                "of the factor model, so nothing can fill their gaps: fill them, or drop those rows."
            )


class Response(NamedTuple):
    """y as numbers, the centre and divisor that put it on the model's scale, and attributes to save."""

    values: Float[np.ndarray, " n"]
    center: float
    scale: float
    attrs: dict[str, str]


def plan_design(table: Table, covariates: Any, standardize: bool, labelled: Bool[np.ndarray, " n"]) -> Design:
    """Covariates are always scaled one by one, since their units are unrelated to the predictors'.

    Only the ``labelled`` rows, those with a response, say anything of a covariate's effect.
    """
    named = np.zeros(table.values.shape[1], bool)
    named[listed_columns(covariates, table.labels)] = True
    known = (~np.isnan(table.values)).sum(axis=0) >= min(FEWEST_VALUES, len(labelled))
    center, scale, varies = np.zeros(len(named)), np.ones(len(named)), np.zeros(len(named), bool)
    for role, rows, separately in ((named, labelled, True), (known & ~named, slice(None), standardize)):
        center[role], scale[role], varies[role] = fit_scaling(
            table.values.compress(role, axis=1)[rows], separately
        )
    design = Design(center, scale, varies & ~named, varies & named)
    design._replace(is_covariate=named).refuse_covariate_gaps(table.values, table.labels)
    return design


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
    rows = y.index if isinstance(y, pd.Series | pd.DataFrame) else None
    if isinstance(y, np.ma.MaskedArray):
        y = y.astype(object).filled(np.nan)
    elif isinstance(y, list | tuple):
        y = np.array(y, dtype=object)
    if not isinstance(y, pd.Series):
        y = pd.Series(column_or_1d(np.asarray(y), warn=True)).infer_objects()
    if len(y) != len(table.values):
        raise ValueError(f"X and y have inconsistent numbers of samples: {len(table.values)} and {len(y)}.")
    if rows is not None and table.rows is not None and _in_different_orders(table.rows, rows):
        raise ValueError(
            "X and y have row labels in different orders. Pass y.loc[X.index] to match them by "
            "label, or y.to_numpy() to match them by position."
        )
    return y


def _in_different_orders(first: pd.Index, second: pd.Index) -> bool:
    """Whether the labels that two indexes share are out of order. A lag between them keeps the order."""
    labels = [index.tolist() for index in (first, second)]
    shared = set(labels[0]) & set(labels[1])
    # Rows that are merely numbered, as from an array, share labels with a sample of rows by accident.
    if len(shared) < len(first) and any(index.equals(pd.RangeIndex(len(index))) for index in (first, second)):
        return False
    orders = [list(dict.fromkeys(label for label in each if label in shared)) for each in labels]
    return orders[0] != orders[1]
