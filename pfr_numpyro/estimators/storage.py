"""The saved file: one versioned netCDF tree, written atomically."""

from pathlib import Path
from typing import Any

import xarray as xr

from pfr_numpyro.files import LateFailingFile, PathLike, atomic_path
from pfr_numpyro.version import __version__

FORMAT_VERSION = 3
FORMAT_KEY = "pfr_numpyro_format"


def write_tree(tree: xr.DataTree, attrs: dict[str, Any], path: PathLike) -> None:
    """Write ``tree`` with ``attrs`` and the format's version on its root."""
    stamped = tree.copy()
    stamped.attrs |= {**attrs, FORMAT_KEY: FORMAT_VERSION, "pfr_numpyro_version": __version__}
    with atomic_path(path) as scratch, LateFailingFile(scratch) as file:
        stamped.to_netcdf(file, engine="h5netcdf")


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
