"""What process 0, which alone uses the output folder, tells the other processes of a run."""

import queue
import threading
from enum import IntEnum
from typing import Self

import jax
from jax.experimental import multihost_utils

BEAT_SECONDS = 1.0


class Word(IntEnum):
    SAMPLE, WRITING, DONE, REFUSED, FAILED = range(5)


def broadcast(word: Word = Word.DONE) -> Word:
    """Process 0's word, in every process."""
    return Word(int(multihost_utils.broadcast_one_to_all(int(word)))) if jax.process_count() > 1 else word


class Followers:
    """Process 0's side. From ``hold`` to the end of the block, it tells the others that it is still writing.

    JAX ends a run whose processes reach its shutdown, or any one collective, too far apart.
    """

    def __init__(self) -> None:
        self._ending: queue.SimpleQueue[Word] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._tell)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        if self._thread.is_alive():
            self._ending.put(Word.FAILED if failure else Word.DONE)
            self._thread.join()

    def hold(self) -> None:
        if jax.process_count() > 1:
            self._thread.start()

    def _tell(self) -> None:
        word = Word.WRITING
        while word == Word.WRITING:
            try:
                word = self._ending.get(timeout=BEAT_SECONDS)
            except queue.Empty:
                word = Word.WRITING
            broadcast(word)


def wait_for_results() -> None:
    """The others' side."""
    while (word := broadcast()) == Word.WRITING:
        pass
    if word == Word.FAILED:
        raise OSError("Process 0 did not write the results, and its log says why")
