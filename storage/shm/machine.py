"""How much of the machine this process may use, within its container or its Slurm job."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_NO_LIMIT = OSError, ValueError, KeyError  # The group lacks the file, or it says "max".


def _cgroups(controller: str) -> Iterator[tuple[Path, bool]]:
    """The folder of every cgroup around this process, and whether it is of version 2."""
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = _CGROUPS / controller if controllers else _CGROUPS
            for group in (Path(path), *Path(path).parents):
                yield root / group.relative_to("/"), not controllers


def usable_cpus() -> int:
    """The CPUs that this process may use: those it is bound to, within every cgroup's quota."""
    cpus = len(os.sched_getaffinity(0))
    for group, v2 in _cgroups("cpu"):
        files = ["cpu.max"] if v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(*_NO_LIMIT):
            quota, period = (int(n) for name in files for n in (group / name).read_text().split())
            if quota > 0:
                cpus = min(cpus, math.ceil(quota / period))
    return cpus


def is_running(pid: int) -> bool:
    """Whether a process of this user's has not ended. One that awaits its parent has."""
    return os.path.exists(f"/proc/{pid}/exe")


def total_memory() -> int:
    """The bytes that the machine has, or the lowest limit of a cgroup."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def free_memory() -> int:
    """The bytes that the machine and every cgroup around this process can still give."""
    rooms = (limit - used for limit, used in _memory_limits())
    return min([psutil.virtual_memory().available, *rooms])


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each cgroup's limit, and what it uses beside the page cache, which Linux would give up."""
    for group, v2 in _cgroups("memory"):
        files = ("max", "current") if v2 else ("limit_in_bytes", "usage_in_bytes")
        prefix = "" if v2 else "total_"
        with contextlib.suppress(*_NO_LIMIT):
            limit, used = (int((group / f"memory.{name}").read_text()) for name in files)
            stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            cache = int(stat[f"{prefix}inactive_file"]) + int(stat[f"{prefix}active_file"])
            yield limit, used - cache
