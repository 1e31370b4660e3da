"""What this process may really use: its cache folder, and the cores and memory of its container's quota."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
# The files of a limit and of its use, and the entries in memory.stat of file pages, which can be reclaimed.
MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)
CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def within_cpu_quota(cores: int) -> int:
    for group in _groups("cpu"):
        for names in CPU_FILES:
            with suppress(OSError, ValueError):  # the other version of cgroups, or "max"
                quota, period = (int(word) for name in names for word in (group / name).read_text().split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


def free_memory_bytes() -> int:
    free = psutil.virtual_memory().available
    for group in _groups("memory"):
        for limit, usage, file_pages in MEMORY_FILES:
            with suppress(OSError, ValueError):
                room = int((group / limit).read_text()) - int((group / usage).read_text())
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                free = min(free, room + sum(int(stat.get(name, 0)) for name in file_pages))
    return max(free, 0)


def cache_folder() -> Path:
    """For what can be made again. It may not exist, or not be writable."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "inferlab")  # noqa: PTH111


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroup and all above it, as any of them may hold the limit. Some may not exist."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = CGROUPS / controller if controllers else CGROUPS
            own = Path(path.lstrip("/"))
            yield from (root / group for group in (own, *own.parents))
