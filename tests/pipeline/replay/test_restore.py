"""What a path means, and that a checkpoint restores into anything or else changes nothing."""

import copy
import itertools
import json
import os
import struct
import tracemalloc

import pytest
import torch
import xxhash
from tensordict import TensorDict

import headrace as hr
from tests.buffers import assert_same, buffer, frames, held, numbered, numbers_in
from tests.collecting import small, stamping
from tests.envs import assert_consecutive


@pytest.fixture
async def four_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with buffer(16) as replay:
        await replay.extend(numbered(0, 4))
        yield replay


async def test_a_tilde_is_the_home_folder(four_rows, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    await four_rows.save("~/rows")
    await four_rows.restore("~/rows")
    async with small() as pipe:
        await pipe.save("~/run")
    async with small(restore_from="~/run"):
        assert os.listdir() == ["home"]
    assert sorted(os.listdir("home")) == ["rows", "run"]


async def test_a_save_goes_through_a_link_and_keeps_the_files_mode(four_rows, tmp_path):
    os.symlink("disk/real", "link")
    await four_rows.save("link")
    os.chmod("disk/real", 0o600)
    await four_rows.extend(numbered(4, 6))
    await four_rows.save("link")
    assert os.path.islink("link")
    assert os.stat("disk/real").st_mode & 0o777 == 0o600
    await four_rows.restore("disk/real")
    assert await numbers_in(four_rows) == list(range(6))


async def test_a_relative_path_starts_at_the_folder_of_that_moment(four_rows, tmp_path):
    (tmp_path / "deep/er").mkdir(parents=True)
    os.symlink("deep/er", "link")
    await four_rows.save("link/../beside")
    async with small() as pipe:
        await pipe.save("run")
    resumed, stored = small(restore_from="run"), buffer(16, directory="rows")
    os.chdir("deep")
    await four_rows.save("here")
    async with resumed, stored:
        await stored.restore("beside")
        assert os.listdir(tmp_path / "rows")
    assert sorted(os.listdir()) == ["beside", "er", "here"]


@pytest.mark.parametrize("name", ["a b", "é\n[x]", "$HOME", "-", "x" * 255, b"\xff"], ids=repr)
async def test_any_name_that_open_takes_is_a_name(name, four_rows):
    await four_rows.save(name)
    await four_rows.restore(name)
    assert os.listdir() == [os.fsdecode(name)]


@pytest.mark.parametrize("name", ["", ".", "new/", "x" * 256, "a\0", "loop", "pipe", 3, None])
async def test_what_is_no_file_is_refused_and_nothing_is_left(name, four_rows):
    os.symlink("loop", "loop")
    os.mkfifo("pipe")
    writer = os.open("pipe", os.O_RDWR)
    os.write(writer, bytes(64))
    for call in (four_rows.save, four_rows.restore):
        with pytest.raises(hr.HeadraceError):
            await call(name)
    os.close(writer)
    assert sorted(os.listdir()) == ["loop", "pipe"]
    assert await numbers_in(four_rows) == [0, 1, 2, 3]


OPTIONS = {
    "plain": {},
    "shards": {"shards": 3},
    "prioritized": {"sampler": hr.Prioritized()},
    "alpha 0": {"sampler": hr.Prioritized(alpha=0), "shards": 2},
    "passes": {"sampler": hr.WithoutReplacement()},
    "compact": {"compact": True},
    "stacked": {"frame_stack": 4, "shards": 2},
    "disk": {"directory": "."},
    "rate limit": {"samples_per_insert": 0.01},
}


def _stacks(env):
    return frames(12, length=5, env=env).set("priority", torch.full([12], 2.0)).unsqueeze(0)


@pytest.mark.parametrize("old", OPTIONS)
async def test_a_checkpoint_restores_into_any_options_and_takes_the_same_writes(
    old, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    async with buffer(120, **OPTIONS[old]) as replay:
        await replay.extend(_stacks(0))
        await replay.save("saved")
    written = torch.cat([_stacks(0)[0], _stacks(1)[0]])
    for new in [*OPTIONS.values(), {"store_keys": ["observation", "next", "collector"]}]:
        async with buffer(120, **new) as replay:
            await replay.restore("saved")
            await replay.extend(_stacks(1), timeout=0)
            await replay.save("again")
        async with buffer(120) as replay:
            await replay.restore("again")
            rows = await held(replay)
            assert_consecutive(await replay.sample(32, sequence_length=5))
        order = (rows["collector", "traj_ids"] * 10 + rows["next", "reward"][:, 0].long()).argsort()
        assert_same(
            rows[order].select("observation", "next"), written.select("observation", "next")
        )


@pytest.mark.parametrize(("old", "new"), [(1, 3), (2, 1), (2, 2), (5, 3)])
async def test_a_smaller_buffer_keeps_the_newest_rows_of_all_shards(old, new, tmp_path):
    async with buffer(2000, shards=old) as large, buffer(500, shards=new) as replay:
        for first in range(0, 3000, 100):
            await large.extend(numbered(first, first + 100))
        await large.save(tmp_path / "saved")
        await replay.restore(tmp_path / "saved", evict=True)
        assert await numbers_in(replay) == list(range(2500, 3000))


async def test_a_buffer_can_go_back_to_its_own_checkpoints_any_number_of_times(tmp_path):
    async with buffer(1000) as replay:
        for _ in range(2):
            async with small(buffer=replay, total_steps=32) as pipe:
                await pipe.join()
            for _ in range(32):
                await replay.save(tmp_path / "saved")
                await replay.restore(tmp_path / "saved")
        assert (await replay.stats()).size == 64


async def test_restoring_stacks_of_frames_takes_memory_for_a_few_chunks(tmp_path):
    seen = torch.randint(255, (16, 132, 84, 84), dtype=torch.uint8).unfold(1, 4, 1).movedim(-1, 2)
    rows = TensorDict(
        {"observation": seen[:, :-1], ("next", "observation"): seen[:, 1:]}, [16, 128]
    )
    async with buffer(4096, shards=16, frame_stack=4) as replay:
        for _ in range(2):
            await replay.extend(rows)
        await replay.save(tmp_path / "saved")
        tracemalloc.start()
        try:
            await replay.restore(tmp_path / "saved")
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert (await replay.stats()).size == 4096
    assert peak < 3 * (tmp_path / "saved").stat().st_size  # The whole stacks are 8 times the file.


def _sealed(body, manifest):
    data = body + json.dumps(manifest).encode()
    return data + struct.pack("<QQ8s", len(body), xxhash.xxh3_64_intdigest(data), b"HEADRACE")


def _opened(path):
    data = path.read_bytes()
    (offset,) = struct.unpack("<Q", data[-24:-16])
    return data[:offset], json.loads(data[offset:-24])


def _places(value, place=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*place, key)
            yield from _places(value[key], (*place, key))


def _variants(manifest, under):
    """The manifest with each value in turn removed or replaced."""
    wrong = [None, -1, 0, 1, 0.5, 2**61, 10**30, float("nan"), "int8", [], {}, [0, 2**62], ...]
    for place, value in itertools.product(_places(manifest[under], (under,)), wrong):
        level = changed = copy.deepcopy(manifest)
        for key in place[:-1]:
            level = level[key]
        level[place[-1]] = value
        if value is ...:
            del level[place[-1]]
        yield f"{place} = {value}", changed


@pytest.mark.slow
async def test_a_malformed_manifest_with_a_true_checksum_restores_or_changes_nothing(tmp_path):
    path, faults = tmp_path / "saved", []
    rows = frames(6, length=4).select("observation", ("next", "observation"), "action").unsqueeze(0)
    async with buffer(32, sampler=hr.Prioritized(), frame_stack=4) as replay:
        await replay.extend(rows)
        await replay.save(path)
    body, manifest = _opened(path)
    variants = _variants(manifest, "buffer")
    while (variant := next(variants, None)) is not None:  # A new buffer after each that is taken.
        async with buffer(32, sampler=hr.Prioritized(0.3), samples_per_insert=4) as replay:
            await replay.extend(rows)
            before = await replay.stats()
            for name, changed in itertools.chain([variant], variants):
                path.write_bytes(_sealed(body, changed))
                try:
                    await replay.restore(path)
                    await replay.extend(rows, count=False, timeout=0)
                    await replay.clear()
                    await replay.extend(rows, timeout=0)
                    batch = await replay.sample(8, sequence_length=6, timeout=0)
                    assert torch.equal(batch["observation"][0], rows["observation"][0])
                    assert batch["index"].min() >= 0
                    assert batch["priority_weight"].isfinite().all()
                    await replay.save(path)
                    await replay.restore(path)
                    break
                except Exception as error:
                    refused = isinstance(error, hr.CheckpointError | hr.SchemaError)
                    if not (refused and await replay.stats() == before):
                        faults.append(f"{name}: {error!r:.200}")
                        break
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("byte", [0x00, 0x7F, 0xFF])
@pytest.mark.parametrize("array", ["links", "masses", "references"])
async def test_arrays_of_any_content_are_refused_or_harmless(array, byte, tmp_path):
    path, rows = tmp_path / "saved", frames(6, length=4).unsqueeze(0)
    async with buffer(32, sampler=hr.Prioritized(), frame_stack=4) as replay:
        await replay.extend(rows)
        await replay.save(path)
        body, manifest = _opened(path)
        ((chunk,),) = manifest["buffer"]["shards"]
        entry = chunk[array] if array in chunk else next(iter(chunk["frames"].values()))[1]
        start = entry["offset"]
        path.write_bytes(_sealed(body[:start] + bytes([byte]) * 48 + body[start + 48 :], manifest))
        if array == "links" or (array, byte) == ("references", 0):
            await replay.restore(path)
        else:
            with pytest.raises(hr.CheckpointError, match="saved"):
                await replay.restore(path)
        found = await held(replay, sequence_length=3, boundary="pad")
        assert found["action"][:, 0].tolist() == rows["action"][0].tolist()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("steps", -1),
        ("version", "1"),
        ("streams", 2**62),
        ("returns", [None]),
        ("weights", []),
        ("extra", {"x": {"offset": 64, "shape": [2**40], "dtype": "int8"}}),
        ("extra", {"x": {"offset": 64, "shape": [0, 2**70], "dtype": "int8"}}),
        ("extra", {"x": {"offset": 64, "shape": [1], "dtype": "object"}}),
    ],
)
async def test_a_malformed_run_is_refused_at_the_start(name, value, tmp_path):
    path = tmp_path / "saved"
    async with small() as pipe:
        await pipe.save(path)
    body, manifest = _opened(path)
    manifest["pipeline"][name] = value
    path.write_bytes(_sealed(body, manifest))
    with pytest.raises(hr.CheckpointError, match="saved"):
        async with small(restore_from=path):
            pass


@pytest.mark.parametrize("empty", [False, True])
async def test_a_run_that_is_refused_leaves_a_started_buffer_as_it_was(empty, tmp_path):
    async with small(policy=stamping(4), buffer=buffer(100), total_steps=32) as pipe:
        await pipe.join()
        await pipe.save(tmp_path / "saved")
        rows = (await pipe.sample(3)).exclude("index")
    async with buffer(100) as replay:
        if not empty:
            await replay.extend(rows)
        before = await replay.stats()
        with pytest.raises(hr.SchemaError, match="weights"):
            await small(policy=stamping(5), buffer=replay, restore_from=tmp_path / "saved").start()
        assert await replay.stats() == before
        await replay.extend(numbered(0, 4) if empty else rows)
