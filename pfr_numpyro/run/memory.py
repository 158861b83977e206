"""Refusal of jobs that cannot fit in memory."""

from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def available_memory() -> int:
    """Bytes that this process can still take, within any container's or scheduler's limit."""
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - used for limit in _cgroup_limits())])


def _cgroup_limits() -> list[int]:
    """The limits of this process's control group (version 2) and of its parents."""
    if not OWN_CGROUPS.exists():
        return []
    groups = [Path(line[4:]) for line in OWN_CGROUPS.read_text().splitlines() if line.startswith("0::/")]
    files = [CGROUP_ROOT / level / "memory.max" for group in groups for level in (group, *group.parents)]
    limits = [file.read_text().strip() for file in files if file.exists()]
    return [int(limit) for limit in limits if limit != "max"]


def require_memory(size: float, job: str, remedy: str) -> None:
    """Raise ``MemoryError``, naming the job and the remedy, unless ``size`` bytes are free."""
    free = available_memory()
    if size > free:
        raise MemoryError(
            f"{job} needs about {size / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB is free. {remedy}"
        )
