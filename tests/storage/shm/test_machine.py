"""A container's or a Slurm job's limits count, in both versions of cgroups."""

import os

import pytest

from headrace.storage.errors import CapacityError
from headrace.storage.shm import machine
from headrace.storage.shm.memory import Segment


@pytest.fixture
def confine(tmp_path, monkeypatch):
    """Puts this process in the cgroup of `line`, and writes `files` under the cgroups' root."""

    def confine(line, files):
        for name, text in {"own": line, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
        monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")

    return confine


@pytest.mark.parametrize(
    ("line", "folder", "limit", "usage", "prefix"),
    [
        ("0::/job/step", "job", "max", "current", ""),
        ("4:memory:/job/step", "memory/job", "limit_in_bytes", "usage_in_bytes", "total_"),
    ],
    ids=["v2", "v1"],
)
def test_a_containers_limit_counts_and_its_page_cache_does_not(
    line, folder, limit, usage, prefix, confine
):
    stat = f"{prefix}inactive_file 60000000\n{prefix}active_file 40000000"
    files = {limit: 500_000_000, usage: 400_000_000, "stat": stat}
    confine(line, {f"{folder}/memory.{name}": text for name, text in files.items()})
    assert (machine.free_memory(), machine.total_memory()) == (200_000_000, 500_000_000)
    with pytest.raises(CapacityError, match=r"300.0 MB is needed and 65.8 MB is available"):
        Segment.create(300_000_000)


@pytest.mark.parametrize(
    ("line", "files", "cpus"),
    [
        ("0::/job", {}, 8),
        ("0::/job", {"job/cpu.max": "max 100000"}, 8),
        ("0::/job", {"job/cpu.max": "1600000 100000"}, 8),
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("3:cpu,cpuacct:/job", {"cpu/cpu.cfs_quota_us": 200, "cpu/cpu.cfs_period_us": 100}, 2),
        ("3:cpu,cpuacct:/job", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 8),
    ],
)
def test_usable_cpus_are_the_bound_ones_within_every_quota(line, files, cpus, confine, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    confine(line, files)
    assert machine.usable_cpus() == cpus
