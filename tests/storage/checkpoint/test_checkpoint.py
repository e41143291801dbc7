"""Saving and restoring."""

import asyncio
import errno
import os
import resource
import threading
from pathlib import Path

import pytest
import torch

import headrace as hr
from headrace.storage.checkpoint import snapshot
from headrace.storage.checkpoint.archive import ArchiveWriter
from tests.buffers import (
    assert_same,
    buffer,
    frames,
    held,
    numbered,
    numbers_in,
    rollout,
    steps,
    use_device_ring,
)
from tests.envs import Counter, assert_consecutive, assert_transitions
from tests.faults import until

FORMAT_1 = Path(__file__).parent / "format-1.headrace"
PRIORITIZED = hr.Prioritized(1.0, 1.0)
KINDS = ["plain", "compact", "frames", "files", "device", "device frames"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved"


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(snapshot, "_CHUNK_BYTES", 8192)


def of_kind(kind, capacity, folder, monkeypatch, **options):
    monkeypatch.undo()
    monkeypatch.setattr(snapshot, "_CHUNK_BYTES", 32768)
    if "device" in kind:
        use_device_ring(monkeypatch)
    return buffer(
        capacity,
        compact=kind == "compact",
        frame_stack=4 if "frames" in kind else 1,
        directory=folder if kind == "files" else None,
        **options,
    )


async def by_label(replay, **options):
    items = await held(replay, **options)
    return items[items["label"].reshape(len(items), -1)[:, 0].argsort()]


async def save_numbers(path, first, end, **options):
    async with buffer(end - first, **options) as replay:
        await replay.extend(numbered(first, end))
        await replay.save(path)


@pytest.mark.parametrize("shards", [1, 2, 3])
@pytest.mark.parametrize("kind", KINDS)
async def test_rows_links_and_priorities_restore_into_any_storage_and_shards(
    kind, shards, path, monkeypatch
):
    data = torch.stack([frames(24, length=5, env=env) for env in range(4)])
    data["label"] = torch.arange(96).view(4, 24)
    data["priority"] = 1 + data["label"] / 200
    forms = {}, {"sequence_length": 6, "boundary": "cross"}, {"n_step": 3, "gamma": 0.5}
    options = {"folder": path.parent, "monkeypatch": monkeypatch, "sampler": PRIORITIZED}
    async with of_kind(kind, 64, shards=2, **options) as source:
        for rows in data.split(8, 1):
            await source.extend(rows)
        before = [await by_label(source, **form) for form in forms]
        counters = await source.stats()
        await source.save(path)
    async with of_kind(KINDS[KINDS.index(kind) - shards + 1], 96, shards=shards, **options) as copy:
        await copy.restore(path)
        stats = await copy.stats()
        assert (stats.size, stats.inserted, stats.sampled) == (64, 96, counters.sampled)
        for form, expected in zip(forms, before, strict=True):
            after = await by_label(copy, **form)
            assert_same(after, expected, but=["index"])
            assert after["index"].min() > expected["index"].max()


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("shards", [1, 2, 5])
async def test_a_smaller_buffer_gets_the_newest_rows_and_evicts_the_oldest(shards, path):
    await save_numbers(path, 0, 90, shards=3)
    async with buffer(60, shards=shards) as replay:
        await replay.extend(numbered(0, 10))
        with pytest.raises(hr.CapacityError, match=r"90 rows.*capacity=60.*evict=True"):
            await replay.restore(path)
        assert await numbers_in(replay) == list(range(10))
        await replay.restore(path, evict=True)
        assert await numbers_in(replay) == list(range(30, 90))
        await replay.extend(numbered(90, 120))
        assert await numbers_in(replay) == list(range(60, 120))


async def test_an_episode_longer_than_a_shard_is_cut_and_loses_no_row(path):
    async with buffer(30) as source, buffer(30, shards=3) as copy:
        await source.extend(steps(0, 30))
        await source.save(path)
        await copy.restore(path)
        assert (await copy.stats()).shard_sizes == (10, 10, 10)
        windows = await held(copy, sequence_length=2)
    assert len(windows) == 27
    assert_consecutive(windows)


async def test_priorities_follow_another_alpha_and_new_rows_take_the_largest_so_far(path):
    async with buffer(4, sampler=PRIORITIZED) as source:
        await source.extend(numbered(0, 2, priority=torch.tensor([1.0, 16.0])))
        await source.update_priority((await held(source))["index"][-1:], [4.0])
        await source.save(path)
    async with buffer(4, sampler=hr.Prioritized(0.5, 1.0)) as copy, buffer(4) as uniform:
        await copy.restore(path)
        await copy.extend(numbered(2, 3))
        assert (await held(copy))["priority_weight"].tolist() == [1, 0.5, 0.25]
        await uniform.restore(path)
        assert await numbers_in(uniform) == [0, 1]


async def test_the_rate_limit_goes_on_where_it_was(path):
    async with buffer(8, samples_per_insert=200) as source:
        await source.extend(numbered(0, 4))
        await source.sample(10)
        await source.save(path)
    async with buffer(8, samples_per_insert=200) as copy:
        await copy.restore(path)
        with pytest.raises(hr.StallError, match="590 rows"):
            await copy.extend(numbered(4, 5), timeout=0)


async def test_a_buffer_that_was_never_written_restores_as_empty(path):
    async with buffer(4) as source, buffer(4, shards=2) as copy:
        await source.save(path)
        await copy.restore(path)
        await copy.extend(numbered(0, 2))
        await copy.restore(path)
        assert (await copy.stats()).size == 0


async def test_no_window_spans_a_restore(path):
    async with buffer(64) as replay:
        await replay.extend(rollout(2, 0, 4))
        await replay.save(path)
        await replay.restore(path)
        await replay.extend(rollout(2, 4, 8))
        windows = await held(replay, sequence_length=4, boundary="cross")
    assert windows["observation"][:, 0, 2].tolist() == [0, 0, 4, 4]


async def test_a_pipeline_saved_mid_episode_goes_on_with_no_window_across_the_restart(path):
    def pipeline(total_steps, **options):
        return hr.Pipeline(
            lambda: Counter(10),
            buffer=buffer(64, shards=2),
            num_collectors=1,
            envs_per_collector=2,
            rollout_length=4,
            total_steps=total_steps,
            **options,
        )

    async with pipeline(8) as pipe:
        await pipe.join()
        await pipe.save(path, extra={"step": torch.tensor(3.0).bfloat16()})
    async with pipeline(16, restore_from=path) as pipe:
        await pipe.join()
        assert pipe.restored_extra == {"step": torch.tensor(3.0).bfloat16()}
        assert (await pipe.stats()).steps == 16
        windows = await held(pipe.buffer, sequence_length=4, boundary="cross")
    assert len(windows) == len(windows["collector", "traj_ids"].unique()) == 4
    assert_transitions(windows, 10)
    assert_consecutive(windows)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("compact", [False, True])
async def test_saves_taken_together_while_the_ring_is_overwritten_are_whole(compact, tmp_path):
    options, stop = {"shards": 2, "compact": compact, "sampler": PRIORITIZED}, threading.Event()

    async def write(first=200):
        while not stop.is_set():
            await replay.extend(rollout(2, first, first := first + 50, length=7), same_envs=True)

    async def overwritten():
        return (await replay.stats()).inserted > 800

    paths = [tmp_path / str(number) for number in range(4)]
    async with buffer(400, **options) as replay, buffer(400, **options) as copy:
        await replay.extend(rollout(2, 0, 200, length=7))
        writer = asyncio.ensure_future(asyncio.to_thread(asyncio.run, write()))
        try:
            await until(overwritten)
            await asyncio.gather(*map(replay.save, paths))
        finally:
            stop.set()
            await writer
        for path in paths:
            await copy.restore(path)
            windows = await held(copy, sequence_length=2, boundary="cross")
            assert len(windows) == 398
            assert_transitions(windows, 7)


@pytest.mark.usefixtures("small_chunks")
async def test_a_cancelled_save_leaves_no_file_and_holds_up_no_writer(path, monkeypatch):
    reached, go_on, ended = threading.Event(), threading.Event(), threading.Event()
    export = snapshot.export

    def slow_export(*arguments):
        reached.set()
        go_on.wait(60)
        try:
            return export(*arguments)
        finally:
            ended.set()

    monkeypatch.setattr(snapshot, "export", slow_export)
    monkeypatch.setattr("headrace.storage.ring.pins._LEASE_NS", 3600 * 10**9)
    async with buffer(100) as replay:
        await replay.extend(numbered(0, 100))
        saving = asyncio.ensure_future(replay.save(path))
        await asyncio.to_thread(reached.wait, 60)
        saving.cancel()
        await asyncio.wait([saving], timeout=0.05)
        go_on.set()
        await asyncio.gather(saving, asyncio.to_thread(ended.wait, 60), return_exceptions=True)
        assert saving.cancelled()
        await asyncio.wait_for(replay.extend(numbered(100, 200)), 60)
    assert list(path.parent.iterdir()) == []


def flip(place):
    return lambda data: data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


DAMAGE = {
    "empty": (lambda data: b"", "cut short"),
    "half": (lambda data: data[: len(data) // 2], "cut short"),
    "last byte missing": (lambda data: data[:-1], "cut short"),
    "a row": (flip(700), "corrupt"),
    "the manifest": (flip(-40), "corrupt"),
    "the manifest's offset": (flip(-24), "corrupt"),
    "newer": (lambda data: data[:8] + b"\x04" + data[9:], "version 4, newer"),
    "another file": (lambda data: b"PK\x03\x04" + data, "not a Headrace checkpoint"),
}


@pytest.mark.parametrize("case", DAMAGE)
async def test_a_damaged_checkpoint_names_the_cause_and_changes_nothing(case, path):
    damage, cause = DAMAGE[case]
    await save_numbers(path, 0, 8)
    path.write_bytes(damage(path.read_bytes()))
    async with buffer(8) as replay:
        await replay.extend(numbered(20, 22))
        with pytest.raises(hr.CheckpointError, match=cause):
            await replay.restore(path)
        assert await numbers_in(replay) == [20, 21]


async def test_another_schema_or_a_wrong_path_changes_nothing(path):
    await save_numbers(path, 0, 8)
    async with buffer(8) as replay:
        await replay.extend(numbered(20, 22, more=torch.ones(2)))
        with pytest.raises(hr.SchemaError, match=r"another schema.*'more'"):
            await replay.restore(path)
        with pytest.raises(FileNotFoundError, match="no checkpoint"):
            await replay.restore(path.with_name("absent"))
        for call in (replay.restore, replay.save):
            with pytest.raises(hr.CheckpointError, match=path.parent.name):
                await call(path.parent)
        ArchiveWriter(path).commit({"buffer": {"rows": 3}})
        with pytest.raises(hr.CheckpointError, match="malformed"):
            await replay.restore(path)
        assert await numbers_in(replay) == [20, 21]


@pytest.mark.parametrize("failing", ["write", "sync"])
async def test_a_save_to_a_full_disk_leaves_the_one_before(failing, path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    await save_numbers(path, 0, 4)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    async with buffer(20_000) as replay:
        await replay.extend(numbered(4, 20_004))
        if failing == "sync":
            monkeypatch.setattr(os, "fsync", full)
        else:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, limits[1]))
        try:
            with pytest.raises(hr.DiskError, match="Could not write the checkpoint"):
                await replay.save(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        await replay.restore(path)
        assert await numbers_in(replay) == [0, 1, 2, 3]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("compact", [False, True])
async def test_format_1_still_loads(compact):
    """The file holds `rollout(2, 0, 8, length=3)` with priorities 1 and 2, compact, in 2 shards."""
    async with buffer(16, sampler=PRIORITIZED, compact=compact) as replay:
        await replay.restore(FORMAT_1)
        rows, episodes = await held(replay), await held(replay, sequence_length=3)
    expected = rollout(2, 0, 8, length=3).transpose(0, 1).reshape(-1)
    assert_same(rows, expected, but=["index", "priority_weight", "policy_version"])
    assert rows["priority_weight"].tolist() == [1.0, 0.5] * 8
    assert len(episodes) == 4
    assert_consecutive(episodes)


async def test_load_and_restore_each_name_the_other_for_its_files(tmp_path):
    (tmp_path / "dataset").write_bytes(b"\x89HDF\r\n\x1a\n")
    async with hr.ReplayBuffer(4, runtime=hr.Inline()) as replay:
        await replay.extend({"x": [1]})
        await replay.save(tmp_path / "saved")
        with pytest.raises(hr.DatasetError, match=r"checkpoint\. Use restore\(\)"):
            await replay.load(tmp_path / "saved")
        with pytest.raises(hr.CheckpointError, match=r"use load\(\)"):
            await replay.restore(tmp_path / "dataset")
