"""The machine that a run is on: what it is, what it can offer, and what the run takes of it."""

import os
import platform
import shutil
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

from perf.benchmark import Unavailable

PACKAGES = (
    "headrace",
    "torch",
    "tensordict",
    "ray",
    "numpy",
    "gymnasium",
    "torchrl",
    "cpprb",
    "flashbax",
    "jax",
)


def cores() -> int:
    return len(os.sched_getaffinity(0))


def describe() -> dict[str, str]:
    models = [
        line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line
    ]
    model = models[0].partition(":")[2].strip() if models else platform.machine()
    parts = [f"{cores()} cores of {model}", f"{psutil.virtual_memory().total / 2**30:.0f} GiB"]
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        parts.append(torch.cuda.get_device_name())
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return {"Machine": ", ".join([*parts, platform.system()]), "Versions": ", ".join(versions)}


def require_memory(nbytes: float) -> None:
    if psutil.virtual_memory().available < nbytes:
        raise Unavailable(f"needs {nbytes / 1e9:.1f} GB of free memory")


def require_dev_shm(nbytes: float) -> None:
    if shutil.disk_usage("/dev/shm").free < nbytes:
        raise Unavailable(f"needs {nbytes / 1e6:,.0f} MB free in /dev/shm")


def require_no_network() -> None:
    """For peers that open torch.distributed's store, which takes any connection on any address."""
    if any(name != "lo" and link.isup for name, link in psutil.net_if_stats().items()):
        raise Unavailable("opens a port to everyone, so it runs only with no network but loopback")


def _processes() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def ray_actors() -> int:
    """Ray names each worker process after its actor."""
    titles = []
    for process in _processes():
        with suppress(psutil.NoSuchProcess):
            titles += process.cmdline()[:1]
    return sum(title.startswith("ray::") and "Actor" in title for title in titles)


def processor_seconds() -> dict[int, float]:
    """By pid, for this process and all below it, Ray's among them."""
    seconds = {}
    for process in _processes():
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            seconds[process.pid] = times.user + times.system
    return seconds


def resident_bytes(field: str = "Pss") -> int:
    """A field of smaps_rollup, over this process and all below it. Shared pages count once."""
    total = 0
    for process in _processes():
        with suppress(FileNotFoundError, ProcessLookupError):
            for line in Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines():
                if line.startswith(f"{field}:"):
                    total += int(line.split()[1]) * 1024
    return total
