"""Files that are written whole or not at all."""

import io
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

type PathLike = str | os.PathLike[str]


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces ``path`` only if the block succeeds."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        if target.exists():
            scratch.touch(0o600)  # What it replaces may be private.
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        keep_access(scratch, target)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def keep_access(source: Path, target: Path) -> None:
    """Give ``source`` the mode and the group of any file at ``target``, which it is about to replace."""
    if target.is_file():
        old = target.stat()
        mode = stat.S_IMODE(old.st_mode)
        if old.st_gid != source.stat().st_gid:
            try:
                os.chown(source, -1, old.st_gid)
            except OSError:
                mode &= ~stat.S_IRWXG  # Those rights were another group's.
        # Some file systems give every file one mode, and refuse to change it.
        if mode != stat.S_IMODE(source.stat().st_mode):
            source.chmod(mode)


class LateFailingFile(io.FileIO):
    """A new file for HDF5 to write, which reports a failed write only when its ``with`` block ends.

    HDF5 cannot close a file after a write has failed, and then crashes the process. A full disk would
    otherwise take the fitted model with it.
    """

    def __init__(self, path: PathLike) -> None:
        super().__init__(path, "w+")
        self._failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and self._failure is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._failure = error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            super().truncate(size)
        except OSError as error:
            self._failure = self._failure or error
        return self.tell() if size is None else size

    def __exit__(self, *exception: Any) -> None:
        self.close()
        if self._failure is not None:
            raise self._failure
