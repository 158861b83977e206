"""A file's cells as a labelled table with samples in rows. Whatever is left out is logged."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from pfr_numpyro.cli import grids
from pfr_numpyro.cli.config import TableFormat, clean_label
from pfr_numpyro.cli.config_file import nearest
from pfr_numpyro.cli.grids import PLAIN_NUMBER, Grid
from pfr_numpyro.estimators.inputs import name_some

log = logging.getLogger(__name__)

ID_LABEL = re.compile(
    r"(?i:(.*[\W_])?(ids?|idx|index|barcode)|(sample|subject|patient|specimen|row|run|obs)s?"
    r"[\W_]?(id|no\.?|nr\.?|num|number|name|names|code)?|name|date|unnamed: 0)|.*[a-z]I[dD]"
)
UNREAD_FORMATS = (".xls", ".xlsb", ".ods", ".npz", ".rds", ".rdata", ".mat", ".h5", ".h5ad", ".zip", ".json")


class LabelledTable(NamedTuple):
    """Cells with a sample in each row. ``places`` says where each sample is in the file."""

    labels: list[str]
    cells: Grid
    places: list[str]
    first_is_id: bool

    def column(self, position: int) -> list[str]:
        return [clean_label(word) for word in self.cells.words(slice(None), position)]

    def position(self, label: str, key: str) -> int:
        """Where the column stands that the config's ``key`` names."""
        if label in (table := self.respelled([label])).labels:
            table.refuse_repeats([label])
            return table.labels.index(label)
        if label in self.column(0):
            hint = "The first column holds it: set data.samples, or data.skip_rows if the header is lower."
        elif match := nearest(label, self.labels):
            hint = f"Did you mean {match!r}?"
        else:
            hint = f"The header has {name_some(self.labels)}. If that is not the header, set data.skip_rows."
        raise ValueError(f"{key}: the table has no column {label!r}. {hint}")

    def respelled(self, names: list[str]) -> "LabelledTable":
        """The table with each name in place of the one label that differs from it in letter case alone."""
        absent = set(names) - set(self.labels)
        if not absent:
            return self
        spelling, exact = {name.casefold(): name for name in absent}, set(names)
        in_header, in_names = (Counter(map(str.casefold, each)) for each in (self.labels, exact))
        changed = {
            label: spelling[folded]
            for label in self.labels
            if (folded := label.casefold()) in spelling and in_header[folded] == in_names[folded] == 1
        }
        if changed:
            log.info("Taking %s for %s.", name_some(list(changed)), name_some(list(changed.values())))
        return self._replace(labels=[changed.get(label, label) for label in self.labels])

    def refuse_repeats(self, used: list[str]) -> None:
        counts = Counter(self.labels)
        if repeated := [label for label in dict.fromkeys(used) if counts[label] > 1]:
            raise ValueError(
                f"More than one column is named {name_some(repeated)}. Rename them, or list the name in "
                "data.drop. If the header has two rows, set data.skip_rows."
            )

    def without(self, rows: Bool[np.ndarray, " n"]) -> "LabelledTable":
        return self._replace(cells=self.cells.select(~rows), places=list(compress(self.places, ~rows)))


@contextmanager
def naming_unreadable(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror or error}.") from error


def read_file(
    path: Path, layout: TableFormat, named: list[str], drops_unnamed: bool, only: dict[int, str] | None = None
) -> LabelledTable:
    """Read any supported file. ``named`` has labels that its header should hold.

    ``only`` has the places and names of the variables to read from a Parquet or .npy file.
    """
    suffix = path.suffix.lower()
    if suffix in UNREAD_FORMATS:
        raise ValueError(f"{path}: {suffix} files are not read. Save it as CSV, TSV, xlsx, Parquet or .npy.")
    with naming_unreadable(path):
        if suffix in (".npy", ".parquet", ".pq"):
            if layout.skip_rows or layout.rows:
                raise ValueError(
                    f"data.skip_rows and data.rows do not apply to {suffix} files. Use data.drop_samples."
                )
            names = None if only is None else [*only.values()]
            if suffix != ".npy":
                return label_grid(grids.read_parquet(path, names), layout, header=True)
            part = ... if only is None else (slice(None), [*only]) if layout.samples == "rows" else [*only]
            table = label_grid(grids.read_array(path, part), layout, header=False)
            return table._replace(labels=names or table.labels)
        read = grids.read_workbook if suffix in (".xlsx", ".xlsm") else grids.read_delimited
        grid = _trim(read(path, layout), path)
    if layout.header is False:
        return label_grid(grid, layout, header=False)
    grid = _from_header(grid, path, drops_unnamed)
    if layout.header is None:
        _require_clear_header(grid, [*named, layout.feature_names or ""], path)
    return label_grid(_without_captions(grid) if layout.samples == "rows" else grid, layout, header=True)


def label_grid(grid: Grid, layout: TableFormat, header: bool) -> LabelledTable:
    """Take the labels off a grid, and transpose it if its samples are in columns."""
    if len(grid.lines) <= header or not grid.text.size:
        raise ValueError("The table has no data below its header.")
    places = [f"row {line}" for line in grid.lines]
    if layout.samples == "columns":
        places = [f"column {number + 1}" for number in range(grid.text.shape[1])]
        if header and layout.feature_names is not None:
            order = _names_first(grid, layout.feature_names)
            grid, places = grid.select(columns=order), [places[at] for at in order]
        grid = Grid(grid.text.T, grid.numbers.T, np.arange(len(places)), grid.separator)
    if not header:
        return LabelledTable([str(number) for number in range(grid.text.shape[1])], grid, places, False)
    labels = [clean_label(word) for word in grid.words(0, slice(None))]
    table = LabelledTable(labels, grid.select(slice(1, None)), places[1:], True)
    # The first of several unnamed columns may be a position or a batch, which must not group the rows.
    row_names = not labels[0] and (labels.count("") == 1 or len(set(table.column(0))) == len(table.places))
    return table._replace(first_is_id=layout.samples == "columns" or grid.indexed or row_names)


def _names_first(grid: Grid, label: str) -> list[int]:
    """The order of columns that starts with ``label``, and leaves out any row names."""
    labels = [clean_label(word) for word in grid.words(0, slice(None))]
    first = LabelledTable(labels, grid, [], False).position(label, "data.feature_names")
    if has_row_names := bool(first) and (grid.indexed or not labels[0]):
        log.info("Naming the features by %r, in place of the first column.", label)
    return [first, *(at for at in range(has_row_names, len(labels)) if at != first)]


def _without_captions(grid: Grid) -> Grid:
    """Leave out rows of one word just below the header or at the end: the index's name, or footnotes."""
    lone = ~grid.filled[:, 1:].any(axis=1) & (grid.text.shape[1] > 2)
    lone[lone] = [not PLAIN_NUMBER.fullmatch(word) for word in grid.words(lone, 0)]
    lone[0] = True
    captions = np.logical_and.accumulate(lone) | np.logical_and.accumulate(lone[::-1])[::-1]
    captions[0] = False
    if not captions.any():
        return grid
    log.info("Skipping rows with a name and no values: %s.", name_some(grid.words(captions, 0)))
    return grid.select(~captions)


def _trim(grid: Grid, path: Path) -> Grid:
    """Leave out rows and columns with nothing in them."""
    filled = grid.filled
    rows, columns = filled.any(axis=1), filled.any(axis=0)
    if not rows.any():
        raise ValueError(f"{path} is empty.")
    if not rows.all():
        log.info("Skipping empty rows: %s.", name_some(grid.lines[~rows]))
    if not columns.all():
        log.info("Skipping columns without a name or a value: %s.", name_some(np.flatnonzero(~columns) + 1))
    return grid if rows.all() and columns.all() else grid.select(rows, columns)


def _from_header(grid: Grid, path: Path, drops_unnamed: bool) -> Grid:
    """Skip titles, which fill one cell of their row, and check that the next row names every column."""
    filled = grid.filled
    start = 0
    while filled.shape[1] > 2 and start < len(filled) - 1 and filled[start].sum() == 1:
        title = grid.words(start, filled[start])[0]
        log.info("Skipping row %d, a title above the header: %.60r.", grid.lines[start], title)
        start += 1
    unnamed = np.flatnonzero(~filled[start, 1:] & filled[start:, 1:].any(axis=0)) + 2
    if len(unnamed) and not drops_unnamed:
        full = np.flatnonzero(filled[:, 1:].all(axis=1))
        is_text_row = len(full) and not any(map(PLAIN_NUMBER.fullmatch, grid.words(full[0], slice(None))))
        example = f", as in skip_rows = {grid.lines[full[0]] - 1}" if is_text_row else ""
        raise ValueError(
            f"Row {grid.lines[start]} of {path}, taken as the header, has no name for column "
            f"{name_some(unnamed)}. If the header is lower, set data.skip_rows{example}. Otherwise name the "
            'columns, or leave them out with data.drop = [""].'
        )
    used = filled[start:].any(axis=0)
    return grid.select(slice(start, None), slice(None) if used.all() else used)


def _require_clear_header(grid: Grid, named: list[str], path: Path) -> None:
    """A first row of numbers may be wavelengths, or the first sample of a file without a header."""
    first, *rest = labels = grid.words(0, slice(None))
    if not all(PLAIN_NUMBER.fullmatch(label) for label in rest if label not in ("NA", "nan", "NaN")):
        return
    are_positions = labels == [str(number) for number in range(len(labels))]
    known = {"", *map(str.casefold, named)}
    if are_positions or 2 * len(known.intersection(map(str.casefold, labels)) - {""}) > len(labels):
        return
    if PLAIN_NUMBER.fullmatch(first) or not (
        first.casefold() in known or ID_LABEL.fullmatch(first) or not rest
    ):
        raise ValueError(
            f"Row {grid.lines[0]} of {path} holds numbers ({name_some(labels)}), "
            "which may be labels or data. Set data.header to true or false."
        )
