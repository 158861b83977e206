"""Cells as numbers, with an error that names the first cell that is not one."""

import logging
import re
from typing import NoReturn

import numpy as np
from jaxtyping import Bool, Float, Shaped

from pfr_numpyro.cli.config import TableFormat
from pfr_numpyro.cli.grids import PLAIN_NUMBER
from pfr_numpyro.cli.tables import LabelledTable
from pfr_numpyro.estimators.inputs import name_some

log = logging.getLogger(__name__)

THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
# Digits with signs, marks or a unit, but not a date with points.
FORMATTED_NUMBER = re.compile(r"(?!\d+\.\d\d?\.\d+$)[-+−(<>~$€£]*\s*\d[\d\s'’.,]*\D{0,5}")
SPELLINGS = {"TRUE": "1", "True": "1", "true": "1", "FALSE": "0", "False": "0", "false": "0"}


def read_numbers(table: LabelledTable, columns: list[int], layout: TableFormat) -> Float[np.ndarray, "n p"]:
    """The given columns, with NaN for gaps."""
    chosen = np.array(columns, int)
    values = np.ascontiguousarray(table.cells.numbers[:, chosen])
    decimal = decimal_mark(table, columns, layout)
    # Sample by sample, so that a large table's text is never copied whole.
    for row, cells in enumerate(table.cells.text):
        cells = cells[chosen]
        written = _is_written(cells, layout)
        parsed = _parse(cells[written], decimal)
        if parsed is None:
            _refuse_text(table, columns, row, decimal, layout)
        values[row, written] = parsed
    codes = [float(code) for code in layout.missing if PLAIN_NUMBER.fullmatch(code) and "," not in code]
    values[np.isin(values, codes)] = np.nan
    for row, column in np.argwhere(np.isinf(values))[:1].tolist():
        raise ValueError(
            f"{table.labels[columns[column]]!r} is infinite in {table.places[row]}. "
            "Mend the cell, or leave it empty to have it treated as missing."
        )
    return values


def is_text(cells: Shaped[np.ndarray, " cell"], layout: TableFormat) -> bool:
    """Whether some cell is not a number under either decimal mark."""
    return all(_parse(cells[_is_written(cells, layout)], mark) is None for mark in ".,")


def _is_written(cells: Shaped[np.ndarray, " cell"], layout: TableFormat) -> Bool[np.ndarray, " cell"]:
    written = cells != ""
    if written.any():
        for code in layout.missing:
            written &= cells != code
    return written


def _parse(cells: Shaped[np.ndarray, " cell"], decimal: str) -> Float[np.ndarray, " cell"] | None:
    """The cells' values, or None unless all are numbers. TRUE and FALSE count as 1 and 0."""
    # Python would read the label 1_2 as twelve, and 1.234 is no decimal where the mark is a comma.
    if any(_contains(cells, mark).any() for mark in ("_" if decimal == "." else "_.")):
        return None
    if decimal == ",":
        cells = np.strings.replace(cells, ",", ".")
    try:
        return cells.astype(float)
    except ValueError:
        try:
            return np.array([float(SPELLINGS.get(cell) or cell.replace("−", "-")) for cell in cells.tolist()])
        except ValueError:
            return None


def _contains(cells: Shaped[np.ndarray, " cell"], mark: str) -> Bool[np.ndarray, " cell"]:
    return np.strings.find(cells, mark) >= 0


def decimal_mark(table: LabelledTable, columns: list[int], layout: TableFormat) -> str:
    """The mark that is set, or else that of the first number that is no count of thousands, such as 0,5."""
    if layout.decimal:
        return layout.decimal
    chosen = np.array(columns, int)
    ambiguous: dict[str, str] = {}
    for row in table.cells.text:
        cells = row[chosen]
        for cell in cells[_contains(cells, ".") | _contains(cells, ",")].tolist():
            mark = "," if "," in cell else "."
            if THOUSANDS.fullmatch(cell):
                ambiguous.setdefault(mark, cell)
            elif PLAIN_NUMBER.fullmatch(cell):
                if mark == ",":
                    log.info("Reading commas as decimal marks, as in %r.", cell)
                return mark
    if "," in ambiguous or ("." in ambiguous and table.cells.separator in (";", None)):
        raise ValueError(
            f"The mark in {ambiguous.get(',') or ambiguous['.']!r} may set off decimals or thousands. For "
            "decimals, set data.decimal to it. For thousands, save the table without such marks."
        )
    return "."


def _refuse_text(
    table: LabelledTable, columns: list[int], row: int, decimal: str, layout: TableFormat
) -> NoReturn:
    cells = table.cells.text[row, columns]
    written = np.flatnonzero(_is_written(cells, layout))
    bad = [index for index in written if _parse(cells[index : index + 1], decimal) is None]
    labels, cell = [table.labels[columns[index]] for index in bad], cells[bad[0]]
    others = np.delete(table.cells.text[:, columns[bad[0]]], row)
    if re.fullmatch(r"[-+−]?\d[\d\s'’.,]*\d", cell):
        remedy = f"The decimal mark is {decimal!r} (data.decimal), and thousands must have no mark."
    elif FORMATTED_NUMBER.fullmatch(cell):
        remedy = (
            "Write numbers plainly, without brackets or units. If it is a label, see data.id and data.drop."
        )
    elif len(bad) > max(1, len(columns) / 2) and layout.samples == "columns":
        remedy = "If this column describes the features, name it in data.feature_names or data.drop_samples."
    elif len(bad) > max(1, len(columns) / 2) and not is_text(others[-1:], layout):
        remedy = (
            "If another table starts here, set data.rows to the first and last line of one table. If it is a "
            "row of units, list its number in data.skip_rows, as in skip_rows = [2]."
        )
    elif is_text(others, layout):
        remedy = (
            f"Name the text columns ({name_some(labels)}) in data.id, data.drop or data.covariates or, "
            "if the word marks a gap, add it to data.missing."
        )
    else:
        remedy = "Mend the cell or, if it marks a gap, add it to data.missing."
    raise ValueError(
        f"{labels[0]!r} has {cell[:40]!r} in {table.places[row]}, which is not a number. {remedy}"
    )
