"""A fit's progress bar and its time limit, which last over all its runs of the chains."""

import math
import sys
import time
import warnings
from typing import Self

from tqdm import TqdmWarning

# In a notebook without widgets, tqdm falls back to a bar of text, and warns of it on import.
with warnings.catch_warnings(action="ignore", category=TqdmWarning):
    from tqdm.auto import tqdm


class Watch:
    """The clock starts when it is made. ``progress_bar=None`` shows a bar in terminals and notebooks only."""

    def __init__(self, progress_bar: bool | None = None, max_seconds: float | None = None) -> None:
        self.deadline = math.inf if max_seconds is None else time.monotonic() + max_seconds
        self._hidden = None if progress_bar is None else not progress_bar
        if self._hidden is None and type(sys.stderr).__module__.startswith("ipykernel"):
            self._hidden = False
        self._bar: tqdm | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    @property
    def expired(self) -> bool:
        return time.monotonic() >= self.deadline

    def plan(self, sweeps: int) -> tqdm:
        """The bar, lengthened by a run's sweeps."""
        if self._bar is None:
            self._bar = tqdm(total=sweeps, unit="sweep", disable=self._hidden)
        else:
            self._bar.total += sweeps
        return self._bar

    def report(self, text: str) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(text)
