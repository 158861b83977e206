"""The saved file: one versioned netCDF tree, written atomically and checked when it is read."""

import hashlib
import os
from pathlib import Path
from typing import Any

import xarray as xr

from pfr_numpyro.files import LateFailingFile, PathLike, atomic_path
from pfr_numpyro.version import __version__

FORMAT_VERSION = 3
FORMAT_KEY = "pfr_numpyro_format"
# HDF5's checksums cover neither text nor the file's own structure, and pass a run of zeros. So the file
# also ends with a seal, which HDF5 ignores: this mark, and the SHA-256 of all that precedes it.
SEAL_MARK = b"pfr_numpyro sha256"
SEAL_SIZE = len(SEAL_MARK) + hashlib.sha256().digest_size
SEAL_KEY = "pfr_numpyro_seal"
BLOCK_BYTES = 2**22


def write_tree(tree: xr.DataTree, attrs: dict[str, Any], path: PathLike) -> None:
    """Write ``tree`` with ``attrs`` and the format's version on its root."""
    stamped = tree.copy()
    stamped.attrs |= {**attrs, FORMAT_KEY: FORMAT_VERSION, "pfr_numpyro_version": __version__}
    stamped.attrs[SEAL_KEY] = "sha256"
    checksums = {
        node.path: {
            name: {"fletcher32": True}
            for name, array in node.data_vars.items()
            if array.dtype.kind in "biuf" and array.ndim and array.size
        }
        for node in stamped.subtree
    }
    with atomic_path(path) as scratch:
        with LateFailingFile(scratch) as file:
            stamped.to_netcdf(file, engine="h5netcdf", encoding=checksums)
        seal = _seal(scratch, scratch.stat().st_size)
        with scratch.open("ab") as sealed:
            sealed.write(seal)


def read_tree(path: PathLike) -> xr.DataTree:
    """Read a whole saved file into memory, as the current format lays it out."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no saved model at {path}.")
    sealed = _check_seal(Path(path))
    try:
        with xr.open_datatree(path, engine="h5netcdf") as opened:
            tree = opened.load()
    except (OSError, KeyError, RuntimeError, ValueError) as error:  # h5py raises each for a broken file.
        raise ValueError(f"{path} is damaged, or is not a readable netCDF file: {error}") from error
    if FORMAT_KEY not in tree.attrs:
        raise not_saved(path)
    if tree.attrs[FORMAT_KEY] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {tree.attrs[FORMAT_KEY]}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade pfr_numpyro."
        )
    if tree.attrs.pop(SEAL_KEY, None) and not sealed:
        raise _damaged(path)
    return _migrate(tree)


def not_saved(path: PathLike) -> ValueError:
    return ValueError(
        f"{path} was not written by an estimator's save(). Draws that ArviZ or xarray wrote open with "
        "arviz.from_netcdf, but are no model."
    )


def _damaged(path: PathLike) -> ValueError:
    return ValueError(
        f"{path} is damaged, or another program has changed it since it was saved. Restore it from a copy."
    )


def _seal(path: Path, size: int) -> bytes:
    """That of a file's first ``size`` bytes."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, BLOCK_BYTES):
            digest.update(file.read(min(BLOCK_BYTES, size - start)))
    return SEAL_MARK + digest.digest()


def _check_seal(path: Path) -> bool:
    """Whether the file has a seal. Raises if it is broken, before HDF5 can stumble over the damage."""
    with path.open("rb") as file:
        size = file.seek(max(0, file.seek(0, os.SEEK_END) - SEAL_SIZE))
        ending = file.read()
    if (sealed := ending.startswith(SEAL_MARK)) and ending != _seal(path, size):
        raise _damaged(path)
    return sealed


def _migrate(tree: xr.DataTree) -> xr.DataTree:
    """Before format 3 the responses' dimension was ``sample``, which is ArviZ's name for stacked draws."""
    for name in ("log_likelihood", "observed_data"):
        if name in tree.children and "sample" in tree[name].dims:
            tree[name] = tree[name].to_dataset().rename(sample="observation")
    return tree
