"""Users' tables as checked float arrays, with errors that name the column."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.utils import check_array

type Recode = Callable[[pd.DataFrame], pd.DataFrame]


class Table(NamedTuple):
    """A table's values, with NaN for gaps, and its labels if it came as a data frame."""

    values: Float[np.ndarray, "n p"]
    columns: pd.Index | None
    rows: pd.Index | None

    @property
    def labels(self) -> pd.Index:
        """The columns' labels, or their positions."""
        return pd.RangeIndex(self.values.shape[1]) if self.columns is None else self.columns

    @property
    def row_labels(self) -> pd.Index:
        return pd.RangeIndex(len(self.values)) if self.rows is None else self.rows


def name_some(labels: Any, limit: int = 5) -> str:
    """A short list of labels, for an error message."""
    labels = pd.Index(labels, tupleize_cols=False).tolist()
    more = f" and {len(labels) - limit} more" if len(labels) > limit else ""
    return ", ".join(map(repr, labels[:limit])) + more


def read_table(
    X: Any, *, min_rows: int = 1, expected: pd.Index | None = None, recode: Recode | None = None
) -> Table:
    """Check X. A frame is put in the order of ``expected``, the labels seen in ``fit``.

    ``recode`` may then number the levels of some columns, which may be text or numbers.
    """
    columns = rows = None
    if hasattr(X, "columns") and not isinstance(X, pd.DataFrame):
        X = pd.DataFrame({name: np.asarray(X[name]) for name in getattr(X, "column_names", X.columns)})
    if isinstance(X, pd.DataFrame):
        if expected is not None:
            X = X.iloc[:, _positions(X.columns, expected)]
        columns, rows = X.columns, X.index
        X = recode(X) if recode else X
        _refuse_text(X)
        if any(dtype.kind == "c" for dtype in set(X.dtypes)):
            raise ValueError("Complex data not supported.")
        X = X.to_numpy(dtype=np.float64, na_value=np.nan)
    else:
        X = X.astype(np.float64).filled(np.nan) if isinstance(X, np.ma.MaskedArray) else X
        if recode and (cells := np.asarray(X)).ndim == 2:
            # NumPy makes text of every number in a list that has any.
            X = recode(pd.DataFrame(np.asarray(X, object) if cells.dtype.kind == "U" else cells)).to_numpy()
    try:
        values = check_array(
            X, dtype=np.float64, order="C", ensure_all_finite=False, ensure_min_samples=min_rows
        )
    except ValueError as error:
        if "could not convert" in str(error) and np.ndim(X) == 2:
            _refuse_text(pd.DataFrame(X))
        raise
    table = Table(values, columns, rows)
    infinite = np.isinf(values).any(axis=0)
    if infinite.any():
        raise ValueError(f"X has infinity in column {name_some(table.labels[infinite])}. Use NaN for gaps.")
    return table


def _refuse_text(frame: pd.DataFrame) -> None:
    for position, dtype in enumerate(frame.dtypes):
        if pd.api.types.is_numeric_dtype(dtype):
            continue
        column = frame.iloc[:, position].dropna().astype(object)
        bad = column[pd.to_numeric(column, errors="coerce").isna()]
        if len(bad):
            raise ValueError(
                f"Column {name_some(frame.columns[[position]])} of X holds {bad.iloc[0]!r}, "
                "which is not a number. Drop the column, encode it as numbers or, in a regression, name it "
                "in covariates."
            )


def _positions(columns: pd.Index, expected: pd.Index) -> np.ndarray | slice:
    """Where each expected label stands among ``columns``."""
    given, wanted = columns.tolist(), expected.tolist()
    if given == wanted or columns.equals(expected):
        return slice(None)
    position = {label: index for index, label in enumerate(given)}
    known = set(wanted)
    problems = [
        f"{kind}: {name_some(labels)}"
        for kind, labels in (
            ("missing", [label for label in wanted if label not in position]),
            ("not seen in fit", [label for label in given if label not in known]),
            ("repeated, so ambiguous", [*columns[columns.duplicated()], *expected[expected.duplicated()]]),
        )
        if labels
    ]
    if problems:
        raise ValueError(f"The columns of X differ from those seen in fit ({'; '.join(problems)}).")
    return np.array([position[label] for label in wanted])
