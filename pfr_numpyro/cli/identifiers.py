"""Which column names the samples, and which columns only look like data."""

import logging

import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped

from pfr_numpyro.cli.config import TableFormat
from pfr_numpyro.cli.numbers import FORMATTED_NUMBER, is_text
from pfr_numpyro.cli.tables import ID_LABEL, LabelledTable
from pfr_numpyro.estimators.inputs import name_some

log = logging.getLogger(__name__)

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
    for key in ("drop_samples", "keep_samples"):
        if unknown := [sample for sample in getattr(layout, key) if sample not in ids]:
            raise ValueError(f"data.{key}: no sample has the id {name_some(unknown)}.")
    if layout.drop_samples:
        dropped = ids.isin(layout.drop_samples)
        table, ids = table.without(dropped), ids[~dropped]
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


def suspect_ids(
    values: Float[np.ndarray, "n p"], text: Shaped[np.ndarray, "_ p"], labels: list[str], first: str
) -> list[str]:
    """Columns of whole numbers that are named or padded as ids are, count the rows, or lead the table.

    ``text`` has some rows as they were written.
    """
    whole = ((values == np.round(values)) | np.isnan(values)).all(axis=0) & ~np.isnan(values).all(axis=0)
    suspect = np.array([bool(ID_LABEL.fullmatch(label)) for label in labels])
    padded = (np.strings.startswith(text, "0") & np.strings.isdigit(text) & (text != "0")).any(axis=0)
    suspect |= padded & (2 * padded.sum() <= len(labels) + 1)  # Fixed-width exports pad every number.
    if len(values) >= MIN_ROWS_TO_JUDGE:
        steps = np.diff(values, axis=0)
        suspect |= (steps == 1).all(axis=0) | (steps == -1).all(axis=0)
        levels, counts = np.unique(values[:, 0], return_counts=True)
        integers_are_rare = whole.mean() <= 0.5
        if labels[0] == first and len(levels) == len(values):
            increasing, narrow_range = (steps[:, 0] > 0).all(), np.ptp(values[:, 0]) < 2 * len(values)
            suspect[0] |= increasing or narrow_range or integers_are_rare
        elif labels[0] == first and len(levels) >= MIN_ROWS_TO_JUDGE and integers_are_rare:
            # Replicates come together, or equally often. So do the few settings of an experiment.
            replicated = np.count_nonzero(steps[:, 0]) < len(levels) or np.ptp(counts) == 0
            suspect[0] |= replicated and (np.ptp(levels) < len(levels) or 5 * len(levels) >= len(values))
    return [label for label, found in zip(labels, suspect & whole, strict=True) if found]
