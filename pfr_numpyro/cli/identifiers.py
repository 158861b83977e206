"""Which column names the samples, and which columns and rows only look like data."""

import logging
import re

import numpy as np
import pandas as pd
from jaxtyping import Float

from pfr_numpyro.cli.config import TableFormat
from pfr_numpyro.cli.numbers import FORMATTED_NUMBER, is_text
from pfr_numpyro.cli.tables import ID_LABEL, LabelledTable
from pfr_numpyro.estimators.inputs import name_some

log = logging.getLogger(__name__)

SUMMARY_ROW = re.compile(r"(grand |sub)?totals?:?|sum|mean|average", re.IGNORECASE)
MIN_ROWS_TO_JUDGE = 5


def identify(table: LabelledTable, layout: TableFormat, taken: set[str]) -> tuple[LabelledTable, pd.Index]:
    """The table without ``drop_samples``, and its samples' ids. ``taken`` has the labels with other roles.

    The index is named after the id column. Without one, it counts the samples from 1.
    """
    position = _id_column(table, layout, taken) if layout.id is None else table.position(layout.id, "data.id")
    if position is None:
        ids = pd.Index([str(number + 1) for number in range(len(table.places))])
    else:
        ids = pd.Index(table.column(position), name=table.labels[position])
    if unknown := [sample for sample in layout.drop_samples if sample not in ids]:
        raise ValueError(f"data.drop_samples: no sample has the id {name_some(unknown)}.")
    if layout.drop_samples:
        dropped = ids.isin(layout.drop_samples)
        table, ids = table.without(dropped), ids[~dropped]
    for word, place in zip(ids[-3:], table.places[-3:], strict=True):
        if SUMMARY_ROW.fullmatch(word):
            raise ValueError(
                f"{word!r} in {place} looks like a summary of the samples. List it in data.drop_samples "
                "or, if it is a sample, rename it."
            )
    return table, ids


def output_index(ids: pd.Index, layout: TableFormat) -> pd.Index:
    """The ids, named for the output. With samples in columns, the corner cell describes the variables."""
    unnamed = not ids.name or (layout.samples == "columns" and layout.id is None)
    return ids.rename("sample") if unnamed else ids


def _id_column(table: LabelledTable, layout: TableFormat, taken: set[str]) -> int | None:
    """Row names, or else distinct words that come first or are named as ids are, or distinct id numbers."""
    if table.first_is_id and table.labels[0] not in taken:
        return 0
    for position, label in enumerate(table.labels):
        if label in taken or not (position == 0 or ID_LABEL.fullmatch(label)):
            continue
        words = table.column(position)
        if is_text(table.cells.text[:, position], layout):
            numeric_or_empty = sum(not word or bool(FORMATTED_NUMBER.fullmatch(word)) for word in words)
            fits = numeric_or_empty < len(words) / 2
        else:
            surely_named = ID_LABEL.fullmatch(label) and label.lower().endswith(("id", "sample", "date"))
            fits = bool(surely_named) and all(word.isdigit() for word in words)
        if fits and len(set(words)) == len(words):
            log.info("Taking the column %r as the samples' id.", label)
            return position
    return None


def suspect_ids(values: Float[np.ndarray, "n p"], labels: list[str], first: str) -> list[str]:
    """Columns of whole numbers that are named as ids are, that count the rows, or that lead the table."""
    whole = ((values == np.round(values)) | np.isnan(values)).all(axis=0) & ~np.isnan(values).all(axis=0)
    suspect = np.array([bool(ID_LABEL.fullmatch(label)) for label in labels])
    if len(values) >= MIN_ROWS_TO_JUDGE:
        steps = np.diff(values, axis=0)
        suspect |= (steps == 1).all(axis=0) | (steps == -1).all(axis=0)
        if labels[0] == first and len(np.unique(values[:, 0])) == len(values):
            increasing, narrow_range = (steps[:, 0] > 0).all(), np.ptp(values[:, 0]) < 2 * len(values)
            integers_are_rare = whole.mean() <= 0.5
            suspect[0] |= increasing or narrow_range or integers_are_rare
    return [label for label, found in zip(labels, suspect & whole, strict=True) if found]


def refuse_total(values: Float[np.ndarray, "n p"], place: str) -> None:
    """Refuse a last row that is the sum of those above it."""
    sums = np.nansum(values[:-1], axis=0)
    informative = ~np.isnan(values[-1]) & (np.count_nonzero(np.nan_to_num(values[:-1]), axis=0) > 1)
    matches = np.isclose(values[-1], sums, rtol=1e-3, atol=0)[informative]
    if len(values) >= MIN_ROWS_TO_JUDGE and matches.sum() >= max(2, 0.8 * len(matches)):
        raise ValueError(
            f"The last sample, in {place}, is the sum of the others. Leave it out with data.skip_rows or "
            "data.drop_samples."
        )
