"""How much memory and how many cores this process may really use.

In a container or under a batch scheduler, the limits of the control group count, and so do those
of every group above it.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _group_folders(controller: str) -> Iterator[Path]:
    """Our control group's folder and those above it, in version 1 or 2."""
    for line in _words(CGROUP_MEMBERSHIP):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / p for p in (relative, *relative.parents))


def _memory_groups() -> Iterator[tuple[int, int]]:
    """For each group with a limit: the limit, and what is in use and cannot be reclaimed."""
    for folder in _group_folders("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            limit = "".join(_words(folder / limit_file))
            if limit.isdigit():
                words = _words(folder / "memory.stat")
                stat = dict(zip(words[::2], words[1::2]))
                files = sum(int(stat.get(f"{prefix}{s}_file", 0)) for s in ("active", "inactive"))
                yield int(limit), max(int("".join(_words(folder / usage_file)) or 0) - files, 0)


@functools.cache
def total_memory_bytes() -> int:
    import psutil

    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_groups())])


def free_memory_bytes() -> int:
    import psutil

    free = (max(limit - used, 0) for limit, used in _memory_groups())
    return min([psutil.virtual_memory().available, *free])


@functools.cache
def _cpu_quota() -> float:
    quotas = [math.inf]
    for folder in _group_folders("cpu"):
        old = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        words = _words(folder / "cpu.max") or old
        if len(words) == 2 and words[0].isdigit():
            quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return min(quotas)


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(int(min(allowed or 1, _cpu_quota())), 1)


def is_in_memory(folder: str) -> bool:
    """Whether files in `folder` would take up RAM, as on a tmpfs."""
    import psutil

    path = Path(folder).resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype in ("tmpfs", "ramfs")
