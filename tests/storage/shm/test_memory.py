"""Shared memory, and how much of it there is."""

import os
import stat

import pytest

from headrace.storage.errors import CapacityError
from headrace.storage.shm import memory
from headrace.storage.shm.memory import Segment


def test_a_segment_is_the_users_own_and_ends_with_its_owner():
    segment = Segment.create(100)
    handle, other = segment.handle, Segment.open(segment.handle)
    segment.bytes[3] = 7
    assert stat.S_IMODE(os.stat(handle.path).st_mode) == 0o600
    del segment
    assert other.bytes[3] == 7
    with pytest.raises(ConnectionError):
        Segment.open(handle)


@pytest.mark.parametrize(
    ("line", "folder", "limit", "usage", "prefix"),
    [
        ("0::/job/step", "job", "max", "current", ""),
        ("4:memory:/job/step", "memory/job", "limit_in_bytes", "usage_in_bytes", "total_"),
    ],
    ids=["v2", "v1"],
)
def test_a_containers_limit_counts_and_its_page_cache_does_not(
    line, folder, limit, usage, prefix, tmp_path, monkeypatch
):
    (group := tmp_path / folder).mkdir(parents=True)
    (group / f"memory.{limit}").write_text("500000000\n")
    (group / f"memory.{usage}").write_text("400000000\n")
    (group / "memory.stat").write_text(
        f"{prefix}inactive_file 60000000\n{prefix}active_file 40000000\n"
    )
    (tmp_path / "own").write_text(f"{line}\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    assert memory.free_memory() == 200_000_000
    with pytest.raises(CapacityError, match=r"300.0 MB is needed and 65.8 MB is available"):
        Segment.create(300_000_000)
