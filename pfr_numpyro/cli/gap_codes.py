"""Numbers that stand for gaps, such as -99.99: far from the rest of their columns, and repeated exactly."""

from collections import defaultdict

import numpy as np
from jaxtyping import Float

from pfr_numpyro.estimators.inputs import name_some

NINES = [(10**digits - 1) / 10**decimals for digits in range(1, 13) for decimals in range(digits)]
MANY_LEVELS = 10
BLOCK = 2000
LEAST_LOGARITHM = -50


def refuse_gap_codes(values: Float[np.ndarray, "n p"], labels: list[str], kept: set[str]) -> None:
    columns_of = defaultdict(list)
    for start in range(0, values.shape[1], BLOCK):
        for sign in (1, -1):
            ends = _far_ends(values[:, start : start + BLOCK], sign)
            for at in np.flatnonzero(~np.isnan(ends)):
                if labels[start + at] not in kept:
                    columns_of[float(ends[at])].append(start + at)
    extremes = (np.nanmin(values), np.nanmax(values)) if columns_of else (np.nan,)
    for code, columns in columns_of.items():
        if code == extremes[0] and _is_log_of_zero(code, values):
            continue
        counts = (values[:, columns] == code).sum(axis=0)
        # Among thousands of long-tailed columns, some share their greatest value by chance.
        repeats = counts.max() > 1 or (len(columns) > 1 and (abs(code) in NINES or code in extremes))
        # A count or a limit is ordinary in other columns, as are the whole numbers beside it.
        if repeats and 2 * counts.sum() >= np.isin(values, [code - 1, code, code + 1]).sum():
            written, names = repr(code).removesuffix(".0"), name_some([labels[at] for at in columns])
            raise ValueError(
                f"{written} stands {counts.sum()} times in {names}, far from the other values. If it marks a "
                f'gap, add it to data.missing, as in missing = [{written}, "NA"]. If it is a measurement, '
                "list its columns in data.keep."
            )


def _is_log_of_zero(least: float, values: Float[np.ndarray, "n p"]) -> bool:
    """A pseudocount's logarithm has digits that nobody would type, or fills much of most columns."""
    if not LEAST_LOGARITHM < least < 0 or -least in NINES:
        return False
    found = values == least
    return least != round(least, 2) or (found.mean() > 0.1 and found.any(axis=0).mean() > 0.5)


def _far_ends(values: Float[np.ndarray, "n p"], sign: int) -> Float[np.ndarray, " p"]:
    """Each column's least value, or its greatest if ``sign`` is -1, where that is far off. Otherwise NaN."""
    ordered = np.sort(sign * values, axis=0)
    end, rest = sign * ordered[0], np.where(ordered > ordered[0], ordered, np.nan)
    nearest, farthest = np.fmin.reduce(rest), np.fmax.reduce(rest)
    levels, size = (np.diff(ordered, axis=0) > 0).sum(axis=0), (~np.isnan(rest)).sum(axis=0)
    gap, many = nearest - ordered[0], (levels >= MANY_LEVELS) & (end != 9)
    # Nines, and a negative whole number where all else is positive, need not be as far off as other values.
    negative = (sign == 1) & (end < 0) & (end == end.round()) & (nearest >= 0) & (gap > 1)
    typed = np.isin(np.abs(end), NINES) | negative
    # Zero, and any value between it and the rest, is an absence or a limit of detection.
    absent = (end == 0) | ((sign == 1) & (end > 0))
    ranges = np.select(
        [typed & many, typed, absent | ~many, 2 * levels > size], [1 / 3, 2, np.nan, 3], default=10
    )
    return np.where((levels > 1) & (gap > ranges * (farthest - nearest)), end, np.nan)
