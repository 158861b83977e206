"""The group of a fit's tree that has a value for each training row, and the places of gross cells."""

import contextlib

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool, Int

from pfr_numpyro.estimators.labels import coordinate, decode_labels, encode_labels


def rows_group(
    by_row: dict[str, np.ndarray], gross_cells: Int[np.ndarray, "2 cell"], rows: pd.Index
) -> xr.Dataset:
    """``gross_cells`` holds their rows and their columns."""
    variables = {name: (("row", "response")[: values.ndim], values) for name, values in by_row.items()}
    cells = zip(("cell_row", "cell_feature"), gross_cells, strict=True)
    variables |= {name: (("cell",), positions) for name, positions in cells}
    group = xr.Dataset(variables, {"row": coordinate(rows)})
    with contextlib.suppress(TypeError):  # Labels of a type that cannot be saved come back as text.
        group.attrs = {"rows": encode_labels(rows), "row_levels": encode_labels(rows.names)}
    return group


def rows_and_cells(group: xr.Dataset, columns: pd.Index) -> tuple[pd.Index, Bool[np.ndarray, "n p"]]:
    """The row labels and the gross cells of a ``rows_group``."""
    rows = pd.Index(group["row"].values)
    if "rows" in group.attrs:
        rows, names = decode_labels(group.attrs["rows"]), decode_labels(group.attrs["row_levels"])
        rows = rows.set_names(list(names)) if len(names) == rows.nlevels else rows
    cells = np.zeros((len(rows), len(columns)), bool)
    cells[group["cell_row"].values, group["cell_feature"].values] = True
    return rows, cells
