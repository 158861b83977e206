"""Where the runner puts draws: in memory, unless a surrounding block has chosen another store."""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Shaped, UInt32

from pfr_numpyro.core.sampler import Sampler
from pfr_numpyro.run.memory import require_memory
from pfr_numpyro.run.mesh import Layout
from pfr_numpyro.run.schedule import Schedule

type Key = tuple[str, str]
type Draws = Shaped[np.ndarray, "chain draw ..."]


class Job(NamedTuple):
    """One call of the runner. ``kept`` has the shape of each ("draws" or "snapshots", name)."""

    sampler: Sampler
    data: Any
    states: Sequence[Any]
    keys: UInt32[np.ndarray, "chain 2"]
    schedule: Schedule
    groups: list[range]
    layout: Layout | None
    kept: dict[Key, jax.ShapeDtypeStruct]
    dtype: str
    device: Any


class Footprint(NamedTuple):
    """The bytes that a fit's draws take in its saved file, in its checkpoints and in memory."""

    saved: float
    checkpoints: float
    memory: float


def size_in_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class Store:
    """Keeps a job's draws in memory. Groups of chains use a store at once, each from its own thread."""

    def __init__(self, job: Job) -> None:
        remedy = "Lower num_samples or num_chains, and raise thinning."
        require_memory(size_in_bytes(job.kept), "Keeping these draws", remedy)
        self._arrays = {key: np.empty(like.shape, like.dtype) for key, like in job.kept.items()}

    def resume(self, group: range, state: Any) -> tuple[int, Any]:
        """How many chunks the group has behind it, and its state after them."""
        return 0, state

    def write(self, key: Key, group: range, start: int, values: Draws) -> None:
        """Keep consecutive draws."""
        self._arrays[key][group.start : group.stop, start : start + values.shape[1]] = values

    def after_chunk(self, group: range, done: int, state: Any, *, last: bool, stop: bool) -> bool:
        """Note a group's progress, and say whether it must stop here."""
        return stop

    def arrays(self) -> dict[Key, Draws]:
        return self._arrays

    def close(self) -> None:
        """Release any files. The arrays stay valid."""


# What makes the store of each run that this thread starts. A ``checkpoints`` block replaces it.
store_factory: ContextVar[Callable[[Job], Store]] = ContextVar("store_factory", default=Store)
