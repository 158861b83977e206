"""Rows in the order of time: splits that fit the past and test what followed."""

import numpy as np
import pandas as pd
from jaxtyping import Int
from sklearn.model_selection import TimeSeriesSplit, train_test_split

from pfr_numpyro.cli.config import Evaluation

type Rows = Int[np.ndarray, " _"]


def require_rising_dates(ids: pd.Index) -> None:
    """Ids that are ISO dates show the order. Any others leave it to the user."""
    if not ids.str.match(r"\d{4}-\d\d").all():
        return
    dates = pd.to_datetime(ids, format="ISO8601", errors="coerce", utc=True).dropna()
    if not dates.is_monotonic_increasing:
        raise ValueError("estimator.half_life and evaluation.ordered need dates that rise. Sort the rows.")


def ordered_splits(settings: Evaluation, labelled: Rows) -> list[tuple[Rows, Rows]]:
    """Places among the ``labelled`` rows: the last ones in equal blocks, each with those before it."""
    if settings.folds is None:
        return [train_test_split(np.arange(len(labelled)), test_size=settings.test_fraction, shuffle=False)]
    size = None if settings.window is None else int((labelled >= settings.window).sum()) // settings.folds
    if size == 0:
        raise ValueError(f"a window of {settings.window} leaves too few for {settings.folds} folds.")
    return list(TimeSeriesSplit(settings.folds, test_size=size).split(labelled))


def past_rows(rows: Rows, test: Rows, settings: Evaluation) -> Rows:
    """Those before the first under test, or the last ``window`` of them."""
    past = rows[rows < test[0]][-(settings.window or 0) :]
    if len(past) < 2:
        raise ValueError("[evaluation] leaves under two earlier samples to fit. Use fewer folds.")
    return past
