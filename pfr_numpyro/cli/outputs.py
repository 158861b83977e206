"""Result tables and records, each written whole or not at all."""

import csv
import json
from pathlib import Path
from typing import Any

import pandas as pd

from pfr_numpyro.cli.grids import PLAIN_NUMBER
from pfr_numpyro.files import atomic_path

FORMULA_STARTS = tuple("=+-@＝＋－＠")


def as_text(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if not isinstance(cell, str) or PLAIN_NUMBER.fullmatch(cell):
        return cell
    return f"'{cell}" if cell.lstrip().startswith(FORMULA_STARTS) or cell.startswith(("\t", "\r")) else cell


def csv_text(table: pd.DataFrame) -> str:
    """A table with its index first. Text is quoted, so no separator inside it can start a cell."""
    table = table.reset_index(allow_duplicates=True)
    for position, dtype in enumerate(table.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            table.isetitem(position, table.iloc[:, position].astype(object).map(as_text))
    table.columns = [as_text(str(label)) for label in table.columns]
    return table.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


def write_table(table: pd.DataFrame, path: Path) -> None:
    _write(csv_text(table), path)


def write_record(record: dict[str, Any], path: Path) -> None:
    _write(json.dumps(record, indent=2, ensure_ascii=False, allow_nan=False) + "\n", path)


def read_record(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8"))


def plain_rows(table: pd.DataFrame) -> dict[str, Any]:
    """A table as JSON values by row and column, with null for NaN. The levels of a row's label are joined."""
    if table.index.nlevels > 1:
        table = table.set_axis([": ".join(map(str, label)) for label in table.index])
    return json.loads(table.to_json(orient="index", double_precision=15))


def _write(text: str, path: Path) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")
