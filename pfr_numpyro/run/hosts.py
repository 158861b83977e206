"""Processes that each hold some of a table's columns, and what they tell each other outside the sweep."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils


class Hosts(NamedTuple):
    """This process's place among those that share the columns, in order. By default it has them all.

    All of them must call each method together.
    """

    place: int = 0
    size: int = 1

    @classmethod
    def every_process(cls) -> "Hosts":
        return cls(jax.process_index(), jax.process_count())

    def gather(self, values: Any) -> list[np.ndarray]:
        """Each process's array. They may differ in shape, and travel as bytes, which JAX cannot round."""
        if self.size == 1:
            return [np.asarray(values)]
        np.save(file := io.BytesIO(), values, allow_pickle=False)
        data = np.frombuffer(file.getbuffer(), np.uint8)
        # Each length compiles a program, so there are few of them.
        length = 2 ** int(multihost_utils.process_allgather(np.int32(len(data).bit_length())).max())
        parts = multihost_utils.process_allgather(np.pad(data, (0, length - len(data))))
        return [np.load(io.BytesIO(part)) for part in parts]

    def join(self, values: np.ndarray) -> np.ndarray:
        """The arrays side by side, along their last axis."""
        return values if self.size == 1 else np.concatenate(self.gather(values), axis=-1)

    def own(self, width: int) -> slice:
        """Where this process's ``width`` columns stand among all."""
        start = int(sum(self.gather(width)[: self.place]))
        return slice(start, start + width)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Bad input in any process's block is an error in all, so that none is left waiting."""
        message = ""
        try:
            yield
        except ValueError as error:
            if self.size == 1:
                raise
            message = f"Process {self.place}: {error}"
        if messages := [str(text) for text in self.gather(message) if text]:
            raise ValueError(messages[0])
