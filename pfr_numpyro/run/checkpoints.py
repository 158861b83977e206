"""Checkpoints, and draws that stream to disk.

Each run has a folder with a flat file for every kept array, and the last saved state of each group of
chains. Draws reach the disk before the state that follows them does, and a state replaces the last
atomically. A sweep's key depends on its index alone, so whatever was drawn past the last state is drawn
again, the same.
"""

import errno
import itertools
import json
import logging
import math
import os
import shutil
import tempfile
import threading
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from pfr_numpyro.files import atomic_path
from pfr_numpyro.run.mesh import fetch
from pfr_numpyro.run.stores import Draws, Job, Key, Store, size_in_bytes, store_factory

log = logging.getLogger(__name__)

SLAB_BYTES = 2**26


@contextmanager
def checkpoints(folder: Path, seconds: float) -> Iterator[None]:
    """Within the block, each run in turn saves to its own subfolder, and resumes from what is there.

    Entering the block again and repeating the same fit therefore finishes it. States are saved about
    ``seconds`` apart, and when a run ends or is cancelled. The caller must see that the data are unchanged.
    """
    numbers = itertools.count()
    token = store_factory.set(lambda job: DiskStore(job, folder / f"run-{next(numbers)}", seconds))
    try:
        yield
    finally:
        store_factory.reset(token)


def has_progress(folder: Path) -> bool:
    """Whether any run under ``folder`` has saved a state."""
    return any(folder.rglob("state-*.npz"))


class ArrayFile:
    """An array of (chain, draw, ...) in a flat file.

    It is written by system calls and not through a map, where a full disk would kill the process.
    """

    def __init__(self, file: IO[bytes], like: jax.ShapeDtypeStruct) -> None:
        self.file, self.like = file, like
        self.draw_bytes = math.prod(like.shape[2:]) * like.dtype.itemsize
        self._lock = threading.Lock()

    def write(self, chain: int, start: int, values: np.ndarray) -> None:
        with self._lock:
            self.file.seek((chain * self.like.shape[1] + start) * self.draw_bytes)
            self.file.write(np.ascontiguousarray(values, self.like.dtype).data)
            self.file.flush()

    def array(self) -> Draws:
        if not self.like.size:
            return np.empty(self.like.shape, self.like.dtype)
        return np.asarray(np.memmap(self.file, self.like.dtype, "r", shape=self.like.shape))


class DiskStore(Store):
    """Across hosts only process 0 keeps checkpoints, and on resuming it hands them to the others."""

    def __init__(self, job: Job, folder: Path, seconds: float) -> None:
        self.job, self.folder, self.seconds = job, folder, seconds
        self.is_primary = jax.process_index() == 0
        self.spans_hosts = job.layout is not None and jax.process_count() > 1
        self._saved_at: dict[range, float] = {}
        self._files: dict[Key, ArrayFile] = {}
        if self.is_primary:
            self._prepare_folder()
        for key, like in job.kept.items():
            file = self._array_path(key).open("r+b") if self.is_primary else _nameless_file(like)
            self._files[key] = ArrayFile(file, like)

    def resume(self, group: range, state: Any) -> tuple[int, Any]:
        done = 0
        if self.is_primary and self._state_path(group).exists():
            done, state = self._read_state(group, state)
        if self.spans_hosts:
            done, state = self._hand_over(group, done, state)
        self._saved_at[group] = time.monotonic()
        return done, state

    def write(self, key: Key, group: range, start: int, values: Draws) -> None:
        for chain, draws in zip(group, values, strict=True):
            self._files[key].write(chain, start, draws)

    def after_chunk(self, group: range, done: int, state: Any, *, last: bool, stop: bool) -> bool:
        due = time.monotonic() - self._saved_at[group] >= self.seconds
        if self.spans_hosts:
            # Fetching a state takes every process, so none may go by its own clock or signal.
            due, stop = multihost_utils.process_allgather(np.array([due, stop])).any(axis=0)
        if due or stop or last:
            leaves = jax.tree.leaves(fetch(state))
            if self.is_primary:
                self._save(group, done, leaves)
            self._saved_at[group] = time.monotonic()
        if (due or stop) and not last:
            log.info("Checkpoint: %s.", self._progress(group, done))
        return bool(stop)

    def arrays(self) -> dict[Key, Draws]:
        return {key: stored.array() for key, stored in self._files.items()}

    def close(self) -> None:
        for stored in self._files.values():
            stored.file.close()

    def _prepare_folder(self) -> None:
        job, manifest = self.job, self.folder / "manifest.json"
        description = {
            "sampler": type(job.sampler).__name__,
            "schedule": repr(job.schedule),
            "keys": job.keys.tolist(),
            "groups": [len(group) for group in job.groups],
            "arrays": {
                self._array_path(key).name: [*like.shape, str(like.dtype)] for key, like in job.kept.items()
            },
            "inputs": [list(np.shape(leaf)) for leaf in jax.tree.leaves((job.data, job.states[0]))],
        }
        if has_progress(self.folder):
            if json.loads(manifest.read_text()) != description:
                raise ValueError(f"The checkpoint in {self.folder} belongs to a run with other settings.")
            for key, like in job.kept.items():
                path = self._array_path(key)
                if not path.exists() or path.stat().st_size != size_in_bytes(like):
                    raise self._damaged(path)
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        require_disk(size_in_bytes((job.kept, jax.tree.map(np.asarray, job.states))), self.folder)
        for key, like in job.kept.items():
            with self._array_path(key).open("wb") as file:
                file.truncate(size_in_bytes(like))
        with manifest.open("w") as text:
            json.dump(description, text)
            text.flush()
            os.fsync(text.fileno())

    def _save(self, group: range, done: int, leaves: list[np.ndarray]) -> None:
        for stored in self._files.values():
            os.fsync(stored.file.fileno())
        with atomic_path(self._state_path(group)) as scratch, scratch.open("wb") as file:
            np.savez(file, np.array(done), *leaves)

    def _read_state(self, group: range, like: Any) -> tuple[int, Any]:
        try:
            with self._state_path(group).open("rb") as file, np.load(file) as saved:
                done, *leaves = (saved[f"arr_{number}"] for number in range(len(saved)))
        except (zipfile.BadZipFile, EOFError, ValueError) as error:
            raise self._damaged(self._state_path(group)) from error
        log.info("Resuming: %s.", self._progress(group, int(done)))
        return int(done), jax.tree.unflatten(jax.tree.structure(like), leaves)

    def _hand_over(self, group: range, done: int, state: Any) -> tuple[int, Any]:
        """Give every process the state and draws that process 0 has read."""
        done = int(multihost_utils.broadcast_one_to_all(np.int32(done)))
        if not done:
            return 0, state
        for stored, chain in itertools.product(self._files.values(), group):
            draws = stored.array()[chain]
            slab = max(1, SLAB_BYTES // max(1, stored.draw_bytes))
            for start in range(0, len(draws) if draws.size else 0, slab):
                values = multihost_utils.broadcast_one_to_all(draws[start : start + slab])
                if not self.is_primary:
                    stored.write(chain, start, values)
        shared = multihost_utils.broadcast_one_to_all(state)
        return done, jax.tree.map(lambda leaf, like: np.asarray(leaf, like.dtype), shared, state)

    def _array_path(self, key: Key) -> Path:
        return self.folder / f"{'.'.join(key)}.bin"

    def _state_path(self, group: range) -> Path:
        return self.folder / f"state-{group.start}.npz"

    def _progress(self, group: range, done: int) -> str:
        sweeps = [chunk.num_sweeps for chunk in self.job.schedule.chunks()]
        who = f"chain {group.stop}" if len(group) == 1 else "every chain"
        return f"{who} has made {sum(sweeps[:done])} of {sum(sweeps)} sweeps"

    def _damaged(self, path: Path) -> ValueError:
        return ValueError(f"The checkpoint file {path} is missing or damaged, so the run must start again.")


def require_disk(size: int, folder: Path) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        needs = f"{size / 2**30:.2f} GiB is needed in {folder}, and {free / 2**30:.2f} GiB is free"
        raise OSError(errno.ENOSPC, needs)


def _nameless_file(like: jax.ShapeDtypeStruct) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.truncate(size_in_bytes(like))
    return file
