"""The saved file: one versioned netCDF tree, written atomically."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xarray as xr

FORMAT_VERSION = 1
FORMAT_KEY = "pfr_numpyro_format"

type PathLike = str | os.PathLike[str]


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces ``path`` only if the block succeeds."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def write_tree(tree: xr.DataTree, attrs: dict[str, Any], path: PathLike) -> None:
    """Write ``tree`` with ``attrs`` and the format's version on its root."""
    stamped = tree.copy()
    stamped.attrs |= {**attrs, FORMAT_KEY: FORMAT_VERSION, "pfr_numpyro_version": version("pfr_numpyro")}
    with atomic_path(path) as scratch:
        stamped.to_netcdf(scratch, engine="h5netcdf")


def read_tree(path: PathLike) -> xr.DataTree:
    """Read a whole saved file into memory."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no saved model at {path}.")
    try:
        with xr.open_datatree(path, engine="h5netcdf") as opened:
            tree = opened.load()
    except OSError as error:
        raise ValueError(f"{path} is not a readable netCDF file: {error}") from error
    if FORMAT_KEY not in tree.attrs:
        raise ValueError(f"{path} was not written by an estimator's save().")
    if tree.attrs[FORMAT_KEY] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {tree.attrs[FORMAT_KEY]}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade pfr_numpyro."
        )
    return tree
