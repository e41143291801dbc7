"""Compact observations, and rings in files."""

import errno
import os

import pytest
import torch

import headrace as hr
from tests.buffers import (
    assert_same,
    buffer,
    fill_memory,
    frames,
    held,
    numbered,
    numbers_in,
    steps,
)
from tests.buffers import each_ring as each_ring

FORMS = [{}, {"n_step": 3, "gamma": 0.9}, {"sequence_length": 4, "boundary": "pad"}]


async def assert_like_plain(writes, capacity, **options):
    shards = options.get("shards", 1)
    async with buffer(capacity, shards=shards) as plain, buffer(capacity, **options) as compact:
        for rows in writes:
            await plain.extend(rows)
            await compact.extend(rows)
        for form in FORMS:
            assert_same(await compact.sample(1000, **form), await plain.sample(1000, **form))
        return (await compact.stats()).nbytes, (await plain.stats()).nbytes


@pytest.mark.parametrize("options", [{"compact": True}, {"frame_stack": 4}], ids=str)
@pytest.mark.parametrize("padding", ["repeat", "zeros"])
@pytest.mark.parametrize("per_write", [1, 7, 60])
async def test_compact_samples_equal_plain_ones_to_the_bit(options, padding, per_write):
    data = torch.stack([frames(60, length=5 + 4 * e, padding=padding, env=e) for e in range(2)])
    await assert_like_plain(data.split(per_write, 1), 50, shards=2, **options)


async def test_each_frame_is_stored_about_once():
    writes = frames(3000, length=200).split(500)
    compact, plain = await assert_like_plain(writes, 2000, frame_stack=4)
    assert compact < plain / 4


async def test_rows_that_share_nothing_are_stored_whole():
    rows = frames(900, length=10)
    noise = torch.Generator().manual_seed(0)
    rows["observation"].random_(generator=noise)
    rows["next", "observation"].random_(generator=noise)
    await assert_like_plain(rows.split(100), 400, frame_stack=4)


async def test_values_that_are_equal_but_differ_in_their_bits_are_not_shared():
    rows = steps(0, 4)
    rows["observation"] = torch.tensor([[1.0], [-0.0], [torch.nan], [0.0]])
    rows["next", "observation"] = torch.tensor([[0.0], [-torch.nan], [-0.0], [2.0]])
    await assert_like_plain(rows.split(1), 8, compact=True)


async def test_a_dict_observation_is_compact_key_by_key():
    rows, vectors = frames(40, length=7), steps(0, 40, length=7)
    for key in (("observation",), ("next", "observation")):
        rows[key] = {"pixels": rows.pop(key), "state": vectors[key]}
    await assert_like_plain(rows.split(6), 25, frame_stack=4)


async def test_a_pool_that_cannot_grow_refuses_the_write_and_loses_no_row(monkeypatch):
    rows = steps(0, 900, length=1)  # They share no frame, so each needs two.
    async with buffer(600, compact=True) as replay:
        await replay.extend(rows[:300])
        fill_memory(monkeypatch)
        with pytest.raises(hr.CapacityError, match=r"share too few frames.*Not enough memory"):
            await replay.extend(rows[300:450])
        assert_same(await held(replay), rows[:300], but=["index", "policy_version"])
        monkeypatch.undo()
        await replay.extend(rows[300:])
        assert_same(await held(replay), rows[300:], but=["index", "policy_version"])


@pytest.mark.parametrize("held_before", [0, 5])
async def test_a_restore_that_has_no_room_for_its_frames_leaves_the_rows(
    held_before, tmp_path, monkeypatch
):
    rows = steps(0, 600, length=1)
    async with buffer(600) as plain, buffer(600, compact=True) as replay:
        await plain.extend(rows)
        await plain.save(tmp_path / "saved")
        await replay.extend(rows[:5])
        if not held_before:
            await replay.clear()
        fill_memory(monkeypatch)
        with pytest.raises(hr.CapacityError, match="Not enough memory"):
            await replay.restore(tmp_path / "saved")
        assert (await replay.stats()).size == held_before
        monkeypatch.undo()
        await replay.restore(tmp_path / "saved")
        assert (await replay.stats()).size == 600


async def test_a_full_pool_reuses_the_frames_of_evicted_rows():
    async with buffer(2000, frame_stack=4) as replay:
        sizes = []
        for some in frames(10_000, length=500).split(250):
            await replay.extend(some)
            sizes.append((await replay.stats()).nbytes)
    assert len(set(sizes)) == 1


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        ({"compact": True}, numbered(0, 2), "compact=True needs the key 'observation'"),
        ({"compact": True}, steps(0, 2).exclude("next"), r"\('next', 'observation'\)"),
        ({"frame_stack": 4}, steps(0, 2), r"frame_stack=4.*int64 \[3\]"),
    ],
    ids=["no observation", "no next observation", "no frames"],
)
async def test_rows_that_cannot_be_compact_are_refused_and_fix_no_schema(options, rows, message):
    async with buffer(8, **options) as replay:
        with pytest.raises(hr.SchemaError, match=message):
            await replay.extend(rows)
        await replay.extend(frames(3, length=9))
        assert (await replay.stats()).size == 3


@pytest.mark.parametrize("options", [{}, {"frame_stack": 4}], ids=str)
async def test_a_ring_in_files_samples_the_same_and_leaves_no_file(tmp_path, options):
    folder, writes = tmp_path / "new", frames(90, length=9).split(20)
    await assert_like_plain(writes, 50, shards=2, directory=folder, **options)
    assert list(folder.iterdir()) == []


async def test_only_the_files_of_killed_runs_are_removed(tmp_path):
    stale, foreign = tmp_path / f"headrace-{'0' * 16}.ring", tmp_path / "notes.ring"
    stale.write_text("rows")
    foreign.write_text("mine")
    async with buffer(4, directory=tmp_path) as first, buffer(4, directory=tmp_path) as second:
        await first.extend(numbered(0, 2))
        await second.extend(numbered(2, 4))
        assert len(list(tmp_path.glob("headrace-*"))) == 2
        assert await numbers_in(first) == [0, 1]
    assert list(tmp_path.iterdir()) == [foreign]


async def test_a_disk_that_fills_is_an_error_that_leaves_no_file(tmp_path, monkeypatch):
    real = os.posix_fallocate

    def full(descriptor, offset, nbytes):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".ring"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor, offset, nbytes)

    async with buffer(4, directory=tmp_path) as replay:
        monkeypatch.setattr(os, "posix_fallocate", full)
        with pytest.raises(hr.DiskError, match="No space left"):
            await replay.extend(numbered(0, 2))
        assert list(tmp_path.iterdir()) == []
        monkeypatch.setattr(os, "posix_fallocate", real)
        await replay.extend(numbered(0, 2))
        assert await numbers_in(replay) == [0, 1]


async def test_a_directory_that_is_a_file_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    async with buffer(4, directory=tmp_path / "file") as replay:
        with pytest.raises(hr.DiskError, match="directory="):
            await replay.extend(numbered(0, 2))


@pytest.mark.parametrize("on_disk", [False, True])
async def test_a_capacity_beyond_the_machine_is_an_error_with_both_sizes(on_disk, tmp_path):
    error, directory = (hr.DiskError, tmp_path) if on_disk else (hr.CapacityError, None)
    async with buffer(10**14, directory=directory) as replay:
        with pytest.raises(error, match=r"[\d,.]+ GB .* [\d,.]+ [MG]B"):
            await replay.extend(numbered(0, 2))
        assert (await replay.stats()).nbytes == 0
