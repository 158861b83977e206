"""Rows of numbers that are no samples, told by their values: summaries of the others, and axes."""

import re
import warnings

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from pfr_numpyro.cli.config import TableFormat
from pfr_numpyro.estimators.inputs import name_some

type Values = Float[np.ndarray, "_row column"]

MOST_COLUMNS, MOST_SUMMARIES, MOST_AXES = 200, 40, 8
# A long table is judged on fewer columns.
MOST_CELLS, LEAST_COLUMNS = 200_000, 12
LEAST_SAMPLES, LEAST_AXIS_LENGTH = 4, 5
# Weighted means and subtotals cannot be told by their values.
SUMMARY_LABEL = re.compile(r"(grand |sub)?totals?:?|sum|mean|average", re.IGNORECASE)


def refuse_stray_rows(
    values: Values, ids: pd.Index, places: list[str], layout: TableFormat, *, axes: bool
) -> None:
    """Look at both ends of the table. New samples need no check for ``axes``, which show as outliers."""
    judged = np.flatnonzero(~ids.isin(layout.keep_samples))
    values = _some_columns(values)
    labelled = [row for row in judged[-3:] if SUMMARY_LABEL.fullmatch(ids[row])]
    summary, axis = "a summary of the samples", "wavelengths, masses, times or other labels of the features"
    found = []
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Columns may be empty or flat.
        for order in (judged, judged[::-1]):
            found.append((order[len(order) - _count_summaries(values[order]) :], summary))
            found.append((order[: _count_axes(values[order]) if axes else 0], axis))
    found += [(judged[judged >= row], summary) for row in labelled]
    for rows, kind in found:
        if len(rows):
            names = ids[np.sort(rows)].tolist()
            listed = ", ".join(f"{ids[row]!r} in {places[row]}" for row in np.sort(rows))
            raise ValueError(
                f"{listed} look{'s' * (len(rows) == 1)} like {kind}, and would be read as data. "
                f"Add {names} to data.drop_samples or, for real samples, to data.keep_samples."
            )


def refuse_summary_features(table: pd.DataFrame, kept: set[str]) -> None:
    """With samples in columns, totals under the table would be features."""
    judged = table.loc[:, ~table.columns.isin(kept)]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        count = _count_summaries(_some_columns(judged.to_numpy().T)) if judged.size else 0
    # A marker that hardly varies equals the greatest or the median genotype of most samples.
    if count and 2 * judged.iloc[:, -count:].nunique().max() <= len(judged):
        count = 0
    last = judged.columns[-max(count, 3) :].tolist()
    if names := [
        name for at, name in enumerate(last) if at >= len(last) - count or SUMMARY_LABEL.fullmatch(name)
    ]:
        raise ValueError(
            f"{name_some(names)}, under the table, look{'s' * (len(names) == 1)} like a summary of the "
            f"features, and would be read as data. Add {names} to data.drop or, if real, to data.keep."
        )


def _some_columns(values: Values) -> Float[np.ndarray, "_row _"]:
    wanted = np.clip(MOST_CELLS // max(len(values), 1), LEAST_COLUMNS, MOST_COLUMNS)
    return values[:, :: -(-values.shape[1] // wanted) or 1]


def _count_summaries(values: Values) -> int:
    """The size of the last block of rows, if at least half of them are statistics of all rows above it."""
    units = _last_digit(values[-MOST_SUMMARIES - LEAST_SAMPLES :])
    best = most = 0
    for size in range(1, min(MOST_SUMMARIES, len(values) - LEAST_SAMPLES) + 1):
        found = _are_statistics(
            values[-size:], units[-size:], values[:-size], units[:-size].min(axis=0)
        ).sum()
        if found > most and 2 * found >= size:
            best, most = size, found
    return best


def _last_digit(values: Values) -> Values:
    """The unit of each number's last decimal place."""
    units = np.zeros(values.shape)
    for decimals in range(10, -1, -1):
        units[~(np.abs(values.round(decimals) - values) > 1e-14 * np.abs(values))] = 10.0**-decimals
    return units


def _are_statistics(
    rows: Values, units: Values, body: Values, body_unit: Float[np.ndarray, " column"]
) -> Bool[np.ndarray, " _"]:
    """Which rows equal a statistic of ``body`` up to rounding, where chance cannot explain that."""
    n, mean, sd = (~np.isnan(body)).sum(axis=0), np.nanmean(body, axis=0), np.nanstd(body, axis=0, ddof=1)
    places, ordered = np.linspace(0, 1, 5)[:, None] * (n - 1).clip(0), np.sort(body, axis=0)
    below, above = (np.take_along_axis(ordered, edge(places).astype(int), 0) for edge in (np.floor, np.ceil))
    quartiles = below + (above - below) * (places % 1)
    plain_sd = sd * np.sqrt(1 - 1 / n)
    in_units = [mean, *quartiles, quartiles[-1] - quartiles[0], sd, plain_sd, sd / np.sqrt(n)]
    others = np.array([n, sd**2, plain_sd**2, sd / mean, 100 * sd / mean])
    statistics = np.array([n * mean, *in_units, *others])
    # The statistics may be those of the values before rounding.
    error = 0.002 * sd + 0.5 * body_unit / np.sqrt(n)
    total_error = 0.001 * np.abs(n * mean) + body_unit * np.sqrt(n)
    slack = np.array([total_error, *[error] * len(in_units), *0.002 * np.abs(others)])
    judged = ~np.isnan(rows) & (sd > 0)
    close = np.abs(rows - statistics[:, None]) <= 0.5 * units + slack[:, None]
    found = np.zeros(len(rows), bool)
    for which, row in np.argwhere((close & judged).sum(axis=-1) >= np.maximum(2, 0.9 * judged.sum(axis=-1))):
        columns = close[which, row] & judged[row]
        tolerance = 0.5 * units[row] + slack[which]
        as_close = (np.abs(body - statistics[which]) <= tolerance)[:, columns]
        width = np.maximum(sd, np.abs(statistics[which] - mean))
        chance = np.maximum(as_close.mean(axis=0), (tolerance / width)[columns])
        # A blank is the least of every column, and a copy of a sample is no statistic.
        telling = (chance < 0.25) & (rows[row, columns] != 0)
        found[row] |= chance[telling].prod() < 1e-4 and not as_close.all(axis=1).any()
    return found


def _count_axes(values: Values) -> int:
    """How many first rows are sorted as the samples are not, or lie far from them and have another shape."""
    edge = min(MOST_AXES, len(values) // 2, len(values) - LEAST_SAMPLES)
    if edge < 1 or values.shape[1] < LEAST_AXIS_LENGTH:
        return 0
    first, body = values[:edge], values[edge:]
    remote = _mostly_beyond(first, body, 20)
    # Intensities span orders of magnitude, and a zero among them is a gap.
    logs = (np.log(np.where(part > 0, part, np.nan)) for part in (first, body))
    apart = remote | (not (body < 0).any() and _mostly_beyond(next(logs), next(logs), 3, least=np.log(5)))
    steps = np.abs(np.diff(first))
    is_grid = steps.max(axis=1) < 2 * steps.min(axis=1)
    ordered = _is_monotone(first) & (remote | ((_is_monotone(body).mean() < 0.25) & (apart | is_grid)))
    ranks = pd.DataFrame(np.vstack([np.nanmedian(body, axis=0), first]).T).corr("spearman")
    # A sample in other units, or a blank, keeps the samples' shape.
    unlike = apart & ~(ranks.to_numpy()[0, 1:] > 0.7) & ~(first < 0).any(axis=1) & (steps > 0).any(axis=1)
    return int(np.cumprod(ordered | unlike).sum())


def _is_monotone(values: Values) -> Bool[np.ndarray, " _"]:
    steps = np.diff(values)
    return ((steps >= 0).all(axis=1) | (steps <= 0).all(axis=1)) & ((steps != 0).mean(axis=1) > 0.75)


def _mostly_beyond(
    rows: Values, body: Values, deviations: float, least: float = 0.0
) -> Bool[np.ndarray, " _"]:
    """Which rows are so many deviations from the body's centre, and at ``least`` so far, in most columns."""
    center = pd.DataFrame(body).median().to_numpy()
    spread = 1.25 * np.nanmean(np.abs(body - center), axis=0)
    judged = ~np.isnan(rows) & (spread > 0)
    beyond = (judged & (np.abs(rows - center) > np.maximum(deviations * spread, least))).sum(axis=1)
    return beyond >= np.maximum(0.75 * judged.sum(axis=1), max(LEAST_AXIS_LENGTH, rows.shape[1] / 2))
