"""Files that hold one table below another."""

import re
from pathlib import Path

import numpy as np

from pfr_numpyro.cli.config import TableFormat

# The first cells of a line are enough to tell a header from data.
CELLS = 30
STARTS_AS_NUMBER = re.compile(r"[-+−]?[.,]?\d")


def refuse_stacked(records: dict[int, list[str]], layout: TableFormat, path: Path) -> None:
    """A table starts where the header comes again or, after a break, a new header or the same ids do."""
    rows = {line: cells for line, cells in records.items() if sum(map(bool, cells)) > 1}
    lines = list(rows)
    if len(lines) < 4:
        return
    has_numbers = {line: any(map(STARTS_AS_NUMBER.match, cells[1:])) for line, cells in rows.items()}
    spacing = np.diff(lines).min()
    tables: list[list[int]] = [[]]
    ids: list[str] = []
    for at, line in enumerate(lines):
        if len(ids) > 1 and any(has_numbers[later] for later in lines[at + 1 : at + 4]):
            names = [cell for cell in rows[line][1:] if cell and cell not in layout.missing]
            is_header = not has_numbers[line] and len(set(names)) == len(names) > 1
            again = [rows[later][0] for later in lines[at : at + 3]] == ids[:3] and len(set(ids)) == len(ids)
            is_repeat = layout.header is not False and rows[line] == rows[lines[0]]
            if is_repeat or (line - lines[at - 1] > spacing and (is_header or again)):
                tables, ids = [*tables, []], []
        if has_numbers[line] and (tables[-1] or layout.header is False):
            ids.append(rows[line][0])
        tables[-1].append(line)
    if len(tables) > 1:
        ranges = []
        for table in tables:
            # Notes above a table have fewer cells than it has.
            start = next(line for line in table if len(rows[line]) >= len(rows[table[-1]]) - 1)
            ranges.append(f"[{start}, {table[-1]}]")
        raise ValueError(
            f"{path} holds {len(tables)} tables, one below the other. Set data.rows to the first and last "
            f"line of one: {' or '.join(ranges[:10])}. If they are parts of one table, delete the lines "
            "between their samples."
        )
