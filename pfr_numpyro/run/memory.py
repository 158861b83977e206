"""Refusal of jobs that cannot fit in memory."""

import os
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def available_memory() -> int:
    """Bytes that this process can still take, within any container's or scheduler's limit."""
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - used for limit in _cgroup_limits())])


def _cgroup_limits() -> list[int]:
    """The limits of this process's control groups, of either version, and of their parents."""
    if not OWN_CGROUPS.exists():
        return []
    files = []
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        # In a container the path may be the host's, and the root is then the container's own group.
        levels = Path(path.lstrip("/")), *Path(path.lstrip("/")).parents
        if not controllers:
            files += [CGROUP_ROOT / level / "memory.max" for level in levels]
        elif "memory" in controllers.split(","):
            files += [CGROUP_ROOT / "memory" / level / "memory.limit_in_bytes" for level in levels]
    limits = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
    return [int(limit) for limit in limits if limit != "max"]


def require_memory(size: float, job: str, remedy: str) -> None:
    """Raise ``MemoryError``, naming the job and the remedy, unless ``size`` bytes are free."""
    free = available_memory()
    if size > free:
        raise MemoryError(
            f"{job} needs about {size / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB is free. {remedy}"
        )
