"""The processes, memory and descriptors that the soak holds, and whether they grow."""

import contextlib
import ctypes
import os
import re
import statistics
from pathlib import Path
from typing import NamedTuple

import psutil

GROWTH = 1.10


class Usage(NamedTuple):
    """Of all processes, and of those that are never killed. Memory is private or shared, in MB."""

    processes: int
    memory: float
    descriptors: int
    lasting_memory: float
    lasting_descriptors: int


def family():
    return {os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))}


def usage(mortal, founders):
    """`mortal` has the pids that may be killed, and `founders` those that ran from the start."""
    ctypes.CDLL(None).malloc_trim(0)  # Heap that this process has freed is not counted.
    memory, descriptors = {}, {}
    for pid in family() | mortal:
        with contextlib.suppress(OSError):
            rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
            descriptors[pid] = len(os.listdir(f"/proc/{pid}/fd"))
            memory[pid] = sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup))) / 1024
    lasting = memory.keys() & founders - mortal
    return Usage(
        len(memory),
        sum(memory.values()),
        sum(descriptors.values()),
        sum(memory[pid] for pid in lasting),
        sum(descriptors[pid] for pid in lasting),
    )


def grown(usages):
    """Compare the last quarter with the second. The first is for filling the buffer."""
    quarter, names = max(1, len(usages) // 4), []
    for name in Usage._fields:
        # Totals dip while a process restarts, so their peaks are compared.
        typical = statistics.median if name.startswith("lasting") else max
        values = [getattr(usage, name) for usage in usages]
        early, late = typical(values[quarter : 2 * quarter] or values), typical(values[-quarter:])
        print(f"{name.replace('_', ' ')}: {early:,.0f} -> {late:,.0f}")
        if late > early * GROWTH:
            names.append(name)
    return names
