"""The device, the other hosts and the compilation cache of a run. These are settings of the whole process."""

import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import platformdirs
from jax.experimental import multihost_utils

from pfr_numpyro.cli.config import Compute, Distributed

log = logging.getLogger(__name__)

CACHE_NAME, CACHE_BYTES = "pfr_numpyro", 2**30
UNREADABLE_ENTRY = re.compile(r"Error reading persistent compilation cache entry for '(\w+)': (?!Timeout)")


def start_jax(compute: Compute, distributed: Distributed | None = None) -> Any:
    """Set JAX up, and return the first device of the wanted kind, shown to work."""
    if compute.device != "auto":
        # Left to itself JAX falls back to the CPU, and takes a GPU's memory even for a CPU run.
        jax.config.update("jax_platforms", {"cpu": "cpu", "gpu": "cuda,cpu"}[compute.device])
    _use_cache(compute.cache)
    if distributed is not None:
        _join(distributed)
    try:
        device = jax.local_devices(backend=None if compute.device == "auto" else compute.device)[0]
        jnp.ones((), device=device).block_until_ready()
    except RuntimeError as error:
        raise ValueError(
            f'compute.device is "{compute.device}", and no such device works here. For a GPU, check '
            "nvidia-smi, and install the package's extra cuda or, for an older GPU or driver, cuda12. "
            f'Otherwise set the device to "cpu". JAX says: {error}'
        ) from error
    if distributed is not None:
        # The first collective gives up after 30 s, so it comes while the processes are still in step.
        multihost_utils.sync_global_devices("start")
    log.info(
        "Device: %s (%d in all, in %d processes).",
        device.device_kind,
        jax.device_count(),
        jax.process_count(),
    )
    return device


def _join(distributed: Distributed) -> None:
    given = (distributed.coordinator_address, distributed.num_processes, distributed.process_id)
    detection = "deactivate" if None not in given else None
    try:
        jax.distributed.initialize(**distributed.model_dump(), cluster_detection_method=detection)
    except ValueError as error:
        raise ValueError(
            f"[distributed]: {error} Outside a SLURM or Open MPI job, set coordinator_address, num_processes "
            "and process_id."
        ) from error


def _use_cache(cache: bool | Path) -> None:
    if cache is False:
        jax.config.update("jax_enable_compilation_cache", False)
        return
    if cache is True and jax.config.jax_compilation_cache_dir:
        return  # That cache is the user's own, with its own settings.
    # JAX keeps to the cap by deleting any program's entries, so the folder must be ours alone.
    cache = Path(platformdirs.user_cache_dir(CACHE_NAME)) if cache is True else cache / CACHE_NAME
    try:
        # Whoever can write to the cache can run code in this process.
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        log.warning("Running without a compilation cache: %s. Set compute.cache to another folder.", error)
        return
    jax.config.update("jax_compilation_cache_dir", os.fspath(cache))
    jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@contextmanager
def logged_warnings() -> Iterator[list[str]]:
    """Log the block's warnings plainly, and yield their texts for the record."""
    texts: list[str] = []

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if unreadable := UNREADABLE_ENTRY.match(str(message)):
            # A kill can cut an entry short, and JAX replaces none that exists.
            for entry in Path(jax.config.jax_compilation_cache_dir).glob(f"{unreadable[1]}-*-cache"):
                entry.unlink(missing_ok=True)
        elif str(message) not in texts:
            texts.append(str(message))
            log.warning("Warning: %s", message)

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = show
        yield texts
