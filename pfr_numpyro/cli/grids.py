"""Readers that turn each file format into a rectangle of cells, header included."""

import csv
import gzip
import itertools
import logging
import re
import statistics
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Shaped

from pfr_numpyro.cli.config import TableFormat
from pfr_numpyro.cli.stacked import CELLS, refuse_stacked

log = logging.getLogger(__name__)

TEXT = np.dtypes.StringDType()
SEPARATORS = "\t;, "
PLAIN_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")


class Grid(NamedTuple):
    """Cells as text, or as numbers where the format stores numbers, and each row's line in the file."""

    text: Shaped[np.ndarray, "_row column"]
    numbers: Float[np.ndarray, "_row column"]
    lines: Int[np.ndarray, " _row"]
    separator: str | None = None
    indexed: bool = False

    @property
    def filled(self) -> Bool[np.ndarray, "_row column"]:
        return (self.text != "") | ~np.isnan(self.numbers)

    def select(self, rows: Any = slice(None), columns: Any = slice(None)) -> "Grid":
        text, numbers = self.text[rows][:, columns], self.numbers[rows][:, columns]
        return self._replace(text=text, numbers=numbers, lines=self.lines[rows])

    def words(self, rows: Any, columns: Any) -> list[str]:
        """One row or column of cells, as a person would write them."""
        cells = zip(self.text[rows, columns].tolist(), self.numbers[rows, columns].tolist(), strict=True)
        return [text or ("" if np.isnan(value) else repr(value).removesuffix(".0")) for text, value in cells]


def _is_skipped(line: int, layout: TableFormat) -> bool:
    if layout.rows and not layout.rows[0] <= line <= layout.rows[1]:
        return True
    return line in layout.skip_rows if isinstance(layout.skip_rows, list) else line <= layout.skip_rows


def read_delimited(path: Path, layout: TableFormat) -> Grid:
    """CSV and TSV, gzipped or not."""
    try:
        with _open_text(path, layout) as file:
            wanted = (line for number, line in enumerate(file, 1) if not _is_skipped(number, layout))
            head = [line[:10_000] for line in itertools.islice(wanted, 200)]
            file.seek(0)
            separator = layout.separator or _likeliest_separator(head)
            records = _records(file, separator, layout)
        refuse_stacked({line: cells[:CELLS].tolist() for line, cells in records.items()}, layout, path)
        return _rectangle(records, path)._replace(separator=separator)
    except UnicodeError as error:
        raise ValueError(
            f'{path} is not text in the encoding {layout.encoding}. Set data.encoding: "cp1252" for a CSV '
            'file from Excel on Western Windows, "utf-16" for its Unicode text.'
        ) from error
    except (EOFError, zlib.error) as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from error


def _open_text(path: Path, layout: TableFormat) -> IO[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        return opener(path, "rt", encoding=layout.encoding, newline="")
    except LookupError as error:
        raise ValueError(f"data.encoding: {error}.") from error


def _likeliest_separator(lines: list[str]) -> str:
    """The separator that sets most numbers apart. Counting separators would be fooled by decimal commas."""

    def numbers_found(separator: str) -> int:
        cells = (cell.strip().strip('"') for line in lines[-20:] for cell in line.split(separator))
        return sum(PLAIN_NUMBER.fullmatch(cell) is not None for cell in cells)

    present = [separator for separator in SEPARATORS if any(separator in line for line in lines)]
    return max(present, key=numbers_found, default=",")


def _records(file: IO[str], separator: str, layout: TableFormat) -> dict[int, np.ndarray]:
    """The stripped cells of each record, by the line on which it starts."""
    lines = ("\n" if _is_skipped(number, layout) else line for number, line in enumerate(file, 1))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    records, start = {}, 1
    try:
        for cells in reader:
            if cells:
                records[start] = np.strings.strip(np.array(cells, TEXT))
            start = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"Line {start} cannot be split at {separator!r} ({error}). "
            "Look for a stray quotation mark, or set data.separator."
        ) from error
    return records


def _rectangle(records: dict[int, np.ndarray], path: Path) -> Grid:
    """Line the records up. Only lines above the table may have fewer cells than the rest."""
    used = {line: int(np.flatnonzero(cells != "").max(initial=-1)) + 1 for line, cells in records.items()}
    lines = [line for line in records if used[line]]
    if not lines:
        raise ValueError(f"{path} is empty.")
    usual = max(statistics.multimode(len(records[line]) for line in lines))
    width = max(used[line] for line in lines if len(records[line]) == usual)
    first = next(line for line in lines if len(records[line]) >= max(width - 1, min(width, 2)))
    if len(records[first]) == used[first] == width - 1:
        # R's write.table gives the row names no cell in the header.
        records[first] = np.concatenate([np.array([""], TEXT), records[first]])
    text = np.zeros((len(records), width), TEXT)
    for row, (line, cells) in enumerate(records.items()):
        if used[line] > width or (used[line] and line > first and len(cells) < width):
            raise ValueError(
                f"Line {line} of {path} has {len(cells)} cells, and most lines have {usual}. If the table "
                "ends above it, set data.rows to its first and last line. Otherwise mend it, list it in "
                f"data.skip_rows, as in skip_rows = [{line}], or set data.separator."
            )
        text[row, : len(cells)] = cells[:width]
    return Grid(text, np.broadcast_to(np.nan, text.shape), np.array(list(records)))


def read_workbook(path: Path, layout: TableFormat) -> Grid:
    """One sheet of an xlsx file, with the values that its formulas last had."""
    with _worksheets(path, formulas=False) as sheets:
        sheet = _choose_sheet(sheets, layout.sheet, path)
        rows, unsaved = [], set()
        for line, cells in enumerate(sheet.iter_rows(), 1):
            rows.append([cell.value for cell in cells])
            # A formula that gave empty text has the type of text.
            blank = (at for at, cell in enumerate(cells) if cell.value is None and cell.data_type == "n")
            unsaved |= set() if _is_skipped(line, layout) else {(line, at + 1) for at in blank}
    if unsaved:
        _refuse_formulas(path, sheet.title, unsaved)
    shape = len(rows), max(map(len, rows), default=0)
    grid = Grid(np.zeros(shape, TEXT), np.full(shape, np.nan), np.arange(1, len(rows) + 1))
    for row, cells in enumerate(rows):
        grid.numbers[row, : len(cells)] = [cell if _is_number(cell) else np.nan for cell in cells]
        grid.text[row, : len(cells)] = [
            "" if cell is None or _is_number(cell) else str(cell).strip() for cell in cells
        ]
    grid = grid.select([not _is_skipped(line, layout) for line in grid.lines]) if rows else grid
    starts = {int(line): grid.words(row, slice(CELLS)) for row, line in enumerate(grid.lines)}
    refuse_stacked(starts, layout, path)
    return grid


@contextmanager
def _worksheets(path: Path, formulas: bool) -> Iterator[list[Any]]:
    import openpyxl

    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=not formulas)
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"{path} is not a readable xlsx workbook: {error}") from error
    with closing(book):
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs record a size that leaves cells out.
        yield book.worksheets


def _refuse_formulas(path: Path, title: str, without_value: set[tuple[int, int]]) -> None:
    with _worksheets(path, formulas=True) as sheets:
        sheet = next(sheet for sheet in sheets if sheet.title == title)
        for cell in itertools.chain.from_iterable(sheet.iter_rows()):
            if cell.data_type == "f" and (cell.row, cell.column) in without_value:
                raise ValueError(
                    f"Cell {cell.coordinate} of {path} has a formula without a saved value. Open the "
                    "workbook in a spreadsheet program and save it, which computes the values."
                )


def _is_number(cell: Any) -> bool:
    return type(cell) in (int, float)


def _choose_sheet(sheets: list[Any], title: str | None, path: Path) -> Any:
    def has_numbers(sheet: Any) -> bool:
        return any(map(_is_number, itertools.chain(*itertools.islice(sheet.values, 50))))

    if title is not None:
        found = [sheet for sheet in sheets if sheet.title.strip().casefold() == title.casefold()]
    else:
        found = sheets if len(sheets) == 1 else list(filter(has_numbers, sheets))
    if len(found) != 1:
        raise ValueError(f"Set data.sheet to one of the sheets of {path}: {[s.title for s in sheets]}.")
    if title is None and len(sheets) > 1:
        log.info("Reading the sheet %r, the only one with numbers.", found[0].title)
    return found[0]


def read_parquet(path: Path, columns: list[str] | None = None) -> Grid:
    """The row labels, and all columns or the named ones."""
    with _parquet_file(path) as file:
        return frame_grid(file.read(columns, use_pandas_metadata=True).to_pandas())


def parquet_columns(path: Path) -> tuple[list[str], list[bool], list[str]]:
    """Without reading a value: the columns' names, which hold floats, and the names of the row labels."""
    from pyarrow.types import is_floating

    with _parquet_file(path) as file:
        schema = file.schema_arrow
    stored = (schema.pandas_metadata or {}).get("index_columns", [])
    # A range of rows is stored as its description.
    index = [level if isinstance(level, str) else level["name"] or "" for level in stored]
    fields = [field for field in schema if field.name not in stored]
    return [field.name for field in fields], [is_floating(field.type) for field in fields], index


@contextmanager
def _parquet_file(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        # Thrift's default limits refuse the footer of a very wide table.
        limits = dict.fromkeys(("thrift_string_size_limit", "thrift_container_size_limit"), 2**31 - 1)
        with pyarrow.parquet.ParquetFile(path, **limits) as file:
            yield file
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} is not a readable Parquet file: {error}") from error


def read_array(path: Path, part: Any = ...) -> Grid:
    """A .npy file, or the ``part`` that an index selects. Its rows and columns have no labels."""
    array = np.array(open_array(path)[part], float)
    return Grid(np.zeros(array.shape, TEXT), array, np.arange(1, len(array) + 1))


def open_array(path: Path) -> np.ndarray:
    """A map of the file, which reads only what is used."""
    try:
        array = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise ValueError(f"{path} is not a readable .npy array of numbers: {error}") from error
    if array.ndim != 2 or array.dtype.kind not in "biuf":
        raise ValueError(f"{path} must hold a 2-D array of numbers, not {array.ndim}-D of {array.dtype}.")
    return array


def frame_grid(frame: pd.DataFrame) -> Grid:
    """A data frame below its labels. An index that is more than a count of rows comes first."""
    if frame.index.nlevels > 1:
        frame = frame.set_axis(["/".join(map(str, labels)) for labels in frame.index])
    indexed = frame.index.name is not None or not frame.index.equals(pd.RangeIndex(len(frame)))
    shape = len(frame) + 1, frame.shape[1] + indexed
    grid = Grid(np.zeros(shape, TEXT), np.full(shape, np.nan), np.arange(len(frame) + 1), indexed=indexed)
    if indexed:
        name = "" if frame.index.name is None else frame.index.name
        grid.text[:, 0] = [str(label) for label in (name, *frame.index)]
    text, numbers = grid.text[:, int(indexed) :], grid.numbers[1:, int(indexed) :]
    text[0] = [str(label).strip() for label in frame.columns]
    kinds = np.array([dtype.kind for dtype in frame.dtypes])
    numeric = np.isin(kinds, list("biuf"))
    numbers[:, numeric] = frame.loc[:, numeric].to_numpy(float, na_value=np.nan)
    beyond_floats = np.isin(kinds, list("iu")) & (np.abs(numbers) >= 2**53).any(axis=0)
    for column in np.flatnonzero(~numeric | beyond_floats):
        cells = frame.iloc[:, column]
        text[1:, column] = np.where(cells.isna(), "", [str(cell).strip() for cell in cells])
    return grid
