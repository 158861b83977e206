"""The output folder: one run at a time, resumed only unchanged, and published only when complete.

A run works in ``pfr-checkpoints``, and its results move up when they are complete, ``run.json`` last.
A folder with ``run.json`` therefore holds the whole of one finished run.
"""

import errno
import gc
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn

from filelock import FileLock, Timeout

from pfr_numpyro.cli.outputs import read_record, write_record
from pfr_numpyro.estimators.inputs import name_some
from pfr_numpyro.files import keep_access
from pfr_numpyro.run.checkpoints import has_progress

RECORD = "run.json"
RECORD_FORMAT = 1

type Identity = dict[str, Any]
type Status = Literal["new", "interrupted", "finished"]


@dataclass(frozen=True)
class OutputFolder:
    """``identity`` is a flat map of all that determines a run's results."""

    path: Path

    @property
    def work(self) -> Path:
        return self.path / "pfr-checkpoints"

    @property
    def staged(self) -> Path:
        return self.work / "results"

    @property
    def job_file(self) -> Path:
        return self.work / "job.json"

    def job(self) -> dict[str, Any]:
        return read_record(self.job_file)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. Where there is ``flock``, the lock ends with its holder, however that dies."""
        file = self.path / ".pfr.lock"
        with self._refusing_if_unusable():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock = FileLock(file, blocking=False).acquire()
            except Timeout:
                raise ValueError(
                    f"Another run is using {self.path}. Give each run its own output. If you are sure that "
                    f"none is running, on any host, a killed one has left its lock: delete {file}."
                ) from None
        with lock:
            yield

    def status(self, identity: Identity, names: list[str], overwrite: bool) -> Status:
        """What a run that writes ``names`` would do here. Raises if it would destroy anything unasked."""
        self._require_writable()
        finished = self._finished()
        resumable = False
        if self.job_file.exists():
            job = self.job()
            changes = _changes(job["identity"], identity)
            resumable = not changes
            if finished and finished["id"] == job["id"]:
                # The last attempt was killed after it had published its results.
                overwrite, resumable = overwrite and not resumable, False
            elif resumable and (self.staged / RECORD).exists():
                return "interrupted"
            elif changes and not overwrite and (has_progress(self.work) or any(self.work.rglob("done.json"))):
                raise ValueError(
                    f"{self.path} holds an unfinished run, and since it began these have changed: {changes}. "
                    "Undo that to resume, choose another output, or start again with --overwrite."
                )
        if not overwrite:
            if finished and (changes := _changes(finished["identity"], identity, software=False)):
                self._refuse(f"the results of a run that differs in {changes}")
            if finished and all((self.path / name).exists() for name in finished["files"]):
                return "finished"
            if present := [name for name in (*names, RECORD) if (self.path / name).exists()]:
                self._refuse(name_some(present))
        return "interrupted" if resumable else "new"

    def begin(self, job: dict[str, Any]) -> None:
        self.clear()
        self.staged.mkdir(parents=True)
        write_record({"id": uuid.uuid4().hex, **job}, self.job_file)

    def stage_record(self, record: dict[str, Any]) -> None:
        """Declare the staged results complete."""
        files = sorted(
            str(path.relative_to(self.staged)) for path in self.staged.rglob("*") if path.is_file()
        )
        write_record({"format": RECORD_FORMAT, **record, "files": files}, self.staged / RECORD)

    def publish(self) -> None:
        """Replace any earlier results by the staged ones. Safe to repeat after a kill at any point."""
        names, replaced = read_record(self.staged / RECORD)["files"], self.work / "replaced.json"
        for name in (*names, RECORD):
            if (self.staged / name).exists():
                keep_access(self.staged / name, self.path / name)
        if self._finished():
            (self.path / RECORD).replace(replaced)
        if replaced.exists():
            for name in set(read_record(replaced)["files"]) - set(names):
                self._remove_result(self.path / name)
        for name in (*names, RECORD):
            if (self.staged / name).exists():
                (self.path / name).parent.mkdir(exist_ok=True)
                (self.staged / name).replace(self.path / name)

    def clear(self) -> None:
        """Remove the checkpoints, starting with the job file, without which the rest is ignored."""
        self.job_file.unlink(missing_ok=True)
        remove_checkpoints(self.work)

    def remove_scratch_files(self) -> None:
        """Remove what a killed run was in the middle of writing."""
        for path in self.work.rglob(".*.partial"):
            path.unlink()

    def _require_writable(self) -> None:
        """Try the folder or, if it does not exist, the one that it would be made in."""
        with self._refusing_if_unusable():
            nearest = next(path for path in (self.path, *self.path.parents) if os.path.lexists(path))
            (probe := nearest / f".pfr-{uuid.uuid4().hex[:8]}").mkdir()
            probe.rmdir()

    @contextmanager
    def _refusing_if_unusable(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise ValueError(f"output: cannot write to the folder {self.path}: {error.strerror}.") from error

    def _finished(self) -> dict[str, Any] | None:
        with suppress(FileNotFoundError, ValueError):
            record = read_record(self.path / RECORD)
            if isinstance(record, dict) and {"id", "identity", "files"} <= record.keys():
                return record
        return None

    def _remove_result(self, path: Path) -> None:
        if path.parent.resolve().is_relative_to(self.path.resolve()):
            path.unlink(missing_ok=True)
            with suppress(OSError):  # A response's folder goes with its last file.
                path.parent.rmdir()

    def _refuse(self, contents: str) -> NoReturn:
        raise ValueError(f"{self.path} already holds {contents}. Choose another output, or pass --overwrite.")


def remove_checkpoints(folder: Path) -> None:
    """Unmap a finished fit's draws, and then delete them. Windows and NFS cannot delete a mapped file."""
    if any(folder.rglob("*.bin")):
        gc.collect()  # A fitted estimator's tree has cycles, so it outlives its last name.
    shutil.rmtree(folder, ignore_errors=True)


def _changes(before: Identity, now: Identity, software: bool = True) -> str:
    """The keys that differ, in words. Empty if none does."""
    keys = [key for key in {**before, **now} if software or not key.startswith("software.")]
    return ", ".join(
        "the data" if key == "data" else f"{key} ({before.get(key)!r}, now {now.get(key)!r})"
        for key in keys
        if before.get(key) != now.get(key)
    )
