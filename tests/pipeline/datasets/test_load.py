"""Loading flat files: D4RL's layout and the imitation library's."""

import asyncio
import io
import pickle
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace.datasets import d4rl, files, load, steps
from headrace.datasets.dataset import LoadOptions
from tests.buffers import assert_same, buffer, frames, use_device_ring
from tests.datasets import (
    IDS,
    LENGTHS,
    LIMIT,
    as_collected,
    assert_rows,
    episodes,
    loaded,
    save_hdf5,
    save_npz,
    stored,
    without,
)
from tests.envs import Counter, assert_consecutive

CLEAN = episodes()
SAVERS = {
    "npz": save_npz,
    "compressed": partial(save_npz, save=np.savez_compressed),
    "hdf5": save_hdf5,
    "gzip": partial(save_hdf5, compression="gzip", chunks=True),
}
each_saver = pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)


@pytest.fixture
def small_chunks(monkeypatch):
    """Every file is read twice, a few rows at a time."""
    monkeypatch.setattr(steps, "_CHUNK_ROWS", 4)
    monkeypatch.setattr(load, "_KEPT_BYTES", 0)


def changed(convert, *names):
    return CLEAN | {name: convert(CLEAN[name]) for name in names or CLEAN}


def spoiled(name, row, value):
    array = CLEAN[name].astype(np.float64)
    array[row] = value
    return CLEAN | {name: array}


HABITS = {
    "clean": CLEAN,
    "float flags": changed(np.float32, "terminals", "timeouts"),
    "integer flags": changed(np.uint8, "terminals", "timeouts"),
    "columns": changed(lambda a: a[:, None], "rewards", "terminals", "timeouts"),
    "float64": changed(np.float64, "observations", "next_observations", "rewards"),
    "mixed floats": changed(np.float64, "next_observations"),
    "int32 actions": changed(np.int32, "actions"),
    "big-endian": changed(lambda a: a.astype(a.dtype.newbyteorder(">"))),
    "transposed": changed(np.asfortranarray),
    "no timeouts": without(CLEAN, "timeouts"),
    "cut off": spoiled("timeouts", -1, 0),
    "extra groups": CLEAN | {"infos/qpos": np.ones(3), "metadata/name": np.bytes_("x")},
}


@each_saver
@pytest.mark.usefixtures("small_chunks")
async def test_a_file_as_people_save_it_gives_the_rows_of_a_clean_one(save, tmp_path):
    for name, arrays in HABITS.items():
        assert_rows(await loaded(save(tmp_path / name, arrays)), CLEAN)


FAULTS = {
    r"'actions' has 32 rows, but needs 33": changed(lambda a: a[:-1], "actions"),
    r"'observations' has nan in row 30": spoiled("observations", 30, np.nan),
    r"'rewards' has nan in row 32": spoiled("rewards", 32, np.nan),
    r"'rewards' has -inf in row 3.*allow_nan=True": spoiled("rewards", 3, -np.inf),
    r"'rewards' has 1e\+300 in row 9.*float32": spoiled("rewards", 9, 1e300),
    r"'terminals' has 0.5 in row 31.*0 or 1": spoiled("terminals", 31, 0.5),
    r"'timeouts' is bool \[2\]": changed(lambda a: np.stack([a, a], 1), "timeouts"),
    r"no 'actions'.*'rewards'.*keys=": without(CLEAN, "actions"),
    r"a row of 'rewards' is text": changed(lambda a: a.astype("S"), "rewards"),
    r"'rewards' holds float64 in the shape \[\]": CLEAN | {"rewards": np.float64(1)},
    r"next observation is float32 \[1\]": changed(lambda a: a[:, :1], "next_observations"),
    r"max_episode_steps": without(CLEAN, "timeouts", "next_observations"),
    r"no step": changed(lambda a: a[:0]),
}


@pytest.mark.parametrize("save", [save_npz, save_hdf5])
@pytest.mark.usefixtures("small_chunks")
async def test_a_bad_file_is_named_with_its_fault_and_fixes_no_schema(save, tmp_path):
    async with buffer(100) as replay:
        for fault, arrays in FAULTS.items():
            with pytest.raises(hr.DatasetError, match=f"bad.*{fault}"):
                await replay.load(save(tmp_path / "bad", arrays))
        await replay.extend({"other": torch.arange(3)})
        assert (await replay.stats()).inserted == 3


@each_saver
@pytest.mark.usefixtures("small_chunks")
async def test_a_truncated_file_leaves_the_buffer_as_it_was(save, tmp_path):
    path = save(tmp_path / "data", CLEAN)
    async with buffer(40) as replay:
        await replay.load(path)
        before, whole = await stored(replay), path.read_bytes()
        for length in (20, len(whole) // 2, len(whole) - 30):
            path.write_bytes(whole[:length])
            with pytest.raises(hr.DatasetError, match="cut off or damaged"):
                await replay.load(path)
        assert_same(await stored(replay), before)


async def test_a_flipped_bit_in_an_npz_is_noticed(tmp_path):
    whole = bytearray((path := save_npz(tmp_path / "data", CLEAN)).read_bytes())
    whole[whole.index(CLEAN["rewards"].tobytes()) + 100] ^= 1
    path.write_bytes(whole)
    with pytest.raises(hr.DatasetError, match="CRC"):
        await loaded(path)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("It was unpickled.",)


async def test_nothing_is_unpickled(tmp_path):
    objects = np.array([Trap()] * sum(LENGTHS))
    assert_rows(await loaded(save_npz(tmp_path / "extra", CLEAN | {"infos": objects})), CLEAN)
    with pytest.raises(hr.DatasetError, match="'actions' holds pickled objects"):
        await loaded(save_npz(tmp_path / "needed", CLEAN | {"actions": objects}))
    (tmp_path / "data.pkl").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(hr.DatasetError, match="a pickle"):
        await loaded(tmp_path / "data.pkl")


async def test_what_is_no_dataset_is_named(tmp_path, monkeypatch):
    (tmp_path / "empty").touch()
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    async with buffer(8) as replay:
        for name, cause in {"empty": "is empty", "table.csv": "neither", ".": "a folder"}.items():
            with pytest.raises(hr.DatasetError, match=cause):
                await replay.load(tmp_path / name)
        with pytest.raises(FileNotFoundError, match="absent"):
            await replay.load(tmp_path / "absent")
        path = save_hdf5(tmp_path / "data", CLEAN)
        for bad in ({"keys": ["a"]}, {"keys": {"a": 1}}, {"max_episode_steps": 0}):
            with pytest.raises(hr.OptionError, match=next(iter(bad))):
                await replay.load(path, **bad)
        monkeypatch.setitem(sys.modules, "h5py", None)
        with pytest.raises(ImportError, match=r"h5py.*pip install '\.\[datasets\]' in Headrace's"):
            await replay.load(path)


async def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save_npz(tmp_path / "data.npz", CLEAN)
    assert_rows(await loaded("~/data.npz"), CLEAN)


def less_timed_out_steps(arrays):
    """What is left of a dataset that has no next observations."""
    lost = arrays["timeouts"]
    ended = arrays["terminals"][:, None]
    left = arrays | {
        "timeouts": np.roll(lost, -1) & ~arrays["terminals"],
        "next_observations": np.where(ended, arrays["observations"], arrays["next_observations"]),
    }
    return {name: array[~lost] for name, array in left.items()}


@settings(max_examples=150)
@given(
    st.lists(st.integers(1, 5), min_size=1, max_size=6),
    st.integers(1, 7),
    st.sets(st.sampled_from(["timeouts", "next_observations"])),
    st.booleans(),
)
def test_episodes_end_alike_wherever_the_chunks_do(lengths, rows, absent, cut_off):
    terminates = [length < 5 for length in lengths[:-1]] + [lengths[-1] < 5 and not cut_off]
    arrays = episodes(lengths, terminates)
    expected = less_timed_out_steps(arrays) if "next_observations" in absent else arrays
    saved = without(arrays | {"timeouts": np.append(arrays["timeouts"][:-1], False)}, *absent)
    options = LoadOptions({}, 5, {})
    chunks = list(steps.read_steps(d4rl.describe(saved, options), options, rows))
    assert sum(len(chunk["action",]) for chunk in chunks) == len(expected["actions"])
    for key, wanted in as_collected(expected).items(True, True) if chunks else ():
        read = np.concatenate([chunk[(key,) if isinstance(key, str) else key] for chunk in chunks])
        assert np.array_equal(read, wanted), key


async def test_without_next_observations_a_timed_out_episode_loses_its_last_row(tmp_path):
    path = save_npz(tmp_path / "a", without(CLEAN, "next_observations"))
    assert_rows(rows := await loaded(path), less_timed_out_steps(CLEAN))
    assert len(rows) == sum(LENGTHS) - 3
    path = save_npz(tmp_path / "b", without(CLEAN, "next_observations", "timeouts"))
    assert_same(await loaded(path, max_episode_steps=LIMIT), rows)


ENDS = CLEAN["terminals"] | CLEAN["timeouts"]
UNMARKED = without(CLEAN, "terminals", "timeouts")
MARKS = {
    ("next", "done"): ENDS,
    "is_init": np.roll(ENDS, 1),
    ("collector", "traj_ids"): 7 - np.int32(CLEAN["observations"][:, 0]),
}


@pytest.mark.parametrize("key", MARKS, ids=str)
@pytest.mark.usefixtures("small_chunks")
async def test_any_array_may_mark_the_ends_and_the_limit_tells_their_kind(key, tmp_path):
    path, keys = tmp_path / "data", {"marks": key}
    for arrays, expected in (
        (UNMARKED, CLEAN),
        (without(UNMARKED, "next_observations"), less_timed_out_steps(CLEAN)),
    ):
        save_npz(path, arrays | {"marks": MARKS[key]})
        assert_rows(await loaded(path, keys=keys, max_episode_steps=LIMIT), expected)
        with pytest.raises(hr.DatasetError, match="max_episode_steps="):
            await loaded(path, keys=keys)
        save_npz(path, arrays | {"marks": MARKS[key], "terminals": CLEAN["terminals"]})
        assert_rows(await loaded(path, keys=keys), expected)


NO_NEXT = without(CLEAN, "next_observations")
NEVER_SET = NO_NEXT | {"timeouts": np.zeros(33, bool)}
RESETS = CLEAN | {"next_observations": np.roll(CLEAN["observations"], -1, 0)}
ONE_RESET = CLEAN | {"next_observations": CLEAN["next_observations"].copy()}
ONE_RESET["next_observations"][12] = CLEAN["observations"][13]
IN_TURNS = np.argsort(CLEAN["observations"][:, 1], kind="stable")
DOUBTS = {
    "next_obs": (NO_NEXT | {"s2": CLEAN["next_observations"]}, {}, "'s2' could be"),
    "rewards": (without(CLEAN, "rewards") | {"r": CLEAN["rewards"]}, {}, "'r' could be"),
    "d3rlpy": (without(NO_NEXT, "timeouts") | {"ends": ENDS * 1.0}, {}, "'ends' could be"),
    "no terminals": (without(CLEAN, "terminals") | {"d": ENDS}, {}, "'d' could be"),
    "ids": (NEVER_SET | {"ids": MARKS["collector", "traj_ids"]}, {}, "'ids' could be"),
    "limit missed": (NEVER_SET, {"max_episode_steps": 8}, "row 13 is longer.*'timeouts': None"),
    "limit too low": (CLEAN, {"max_episode_steps": 7}, "row 12 is longer than max_episode_steps"),
    "resets": (RESETS, {}, "resets in place of final.*'next_observations': None"),
    "resets after terminals": (
        CLEAN
        | {
            "next_observations": np.where(
                CLEAN["terminals"][:, None], RESETS["next_observations"], CLEAN["next_observations"]
            )
        },
        {},
        "resets in place of final",
    ),
    "one reset": (ONE_RESET, {}, "row 12 ends an episode with.*next_observations=True"),
    "resets at the limit": (
        without(ONE_RESET, "timeouts"),
        {"max_episode_steps": LIMIT},
        "row 12 ends an episode with",
    ),
    "no flags": (UNMARKED, {"max_episode_steps": LIMIT}, "after row 4, but it has no 'terminals'"),
    "float ids": (NEVER_SET | {"ids": CLEAN["observations"][:, 0]}, {}, "'ids' could be"),
    "latin-1": (
        CLEAN | {"said": np.full(33, "é".encode("latin-1"))},
        {"keys": {"said": "task"}},
        "'said' holds bytes that aren't UTF-8",
    ),
    "reversed": (changed(lambda a: a[::-1]), {}, "row 1 ends no episode.*'timeouts': None"),
    "envs in turns": (changed(lambda a: a[IN_TURNS]), {}, "row 0 ends no episode"),
    "ids in turns": (
        NO_NEXT | {"ids": np.arange(33) % 3},
        {"keys": {"ids": ("collector", "traj_ids")}},
        "returns to episode 0 in row 3",
    ),
}


@pytest.mark.parametrize("name", DOUBTS)
@pytest.mark.usefixtures("small_chunks")
async def test_a_file_that_leaves_a_doubt_is_refused_with_the_remedy(name, tmp_path):
    arrays, options, message = DOUBTS[name]
    with pytest.raises(hr.DatasetError, match=message):
        await loaded(save_npz(tmp_path / "data", arrays), **options)


async def test_an_array_that_is_left_out_raises_no_doubt(tmp_path):
    path, expected = tmp_path / "data", less_timed_out_steps(CLEAN)
    save_npz(path, NO_NEXT | {"goals": CLEAN["observations"]})
    assert_rows(await loaded(path, keys={"goals": None}), expected)
    assert_rows(await loaded(save_npz(path, RESETS), keys={"next_observations": None}), expected)
    save_npz(path, NEVER_SET)
    assert_rows(await loaded(path, keys={"timeouts": None}, max_episode_steps=LIMIT), expected)


async def test_an_episode_may_end_where_the_next_begins_if_the_caller_says_so(tmp_path):
    path = save_npz(tmp_path / "data", ONE_RESET)
    assert_rows(await loaded(path, next_observations=True), ONE_RESET)
    with pytest.raises(hr.DatasetError, match="resets in place"):  # A buffer's need says nothing.
        await loaded(path, {"compact": True})


async def test_episodes_that_all_reach_the_limit_need_no_flags(tmp_path):
    arrays = episodes([LIMIT, LIMIT, 3], [False] * 3)
    path = save_npz(tmp_path / "data", without(arrays, "terminals", "timeouts"))
    assert_rows(await loaded(path, max_episode_steps=LIMIT), arrays)


async def test_a_file_may_begin_in_mid_episode(tmp_path):
    arrays = {name: array[2:] for name, array in (CLEAN | {"first": MARKS["is_init"]}).items()}
    rows = await loaded(save_npz(tmp_path / "data", arrays), keys={"first": "is_init"})
    assert_same(rows, as_collected(CLEAN)[2:], but=IDS)


async def test_values_that_are_not_finite_are_stored_when_allowed(tmp_path):
    rows = await loaded(save_npz(tmp_path / "a", spoiled("rewards", 3, np.inf)), allow_nan=True)
    assert rows["next", "reward"][3] == np.inf
    with pytest.raises(hr.DatasetError, match="float32 can hold"):
        await loaded(save_npz(tmp_path / "b", spoiled("rewards", 3, 1e300)), allow_nan=True)


@pytest.mark.usefixtures("small_chunks")
async def test_text_is_loaded_as_text(tmp_path):
    said = np.array([f"tâche {int(episode)}" for episode in CLEAN["observations"][:, 0]])
    for path in (
        save_npz(tmp_path / "unicode", CLEAN | {"said": said}),
        save_hdf5(tmp_path / "bytes", CLEAN | {"said": np.char.encode(said, "utf-8")}),
        save_hdf5(tmp_path / "strings", CLEAN | {"said": said.astype(h5py.string_dtype())}),
    ):
        assert list((await loaded(path, keys={"said": "task"}))["task"]) == said.tolist()


async def test_a_file_may_have_no_rewards(tmp_path):
    rows = await loaded(save_npz(tmp_path / "data", without(CLEAN, "rewards")))
    assert_same(rows, as_collected(CLEAN).exclude(("next", "reward")), but=IDS)


async def test_a_sound_file_is_never_called_damaged(tmp_path):
    with h5py.File(path := tmp_path / "matlab", "w", userblock_size=512) as file:
        file.update(CLEAN)
    assert_rows(await loaded(path), CLEAN)
    with h5py.File(path, "a") as file:
        del file["rewards"]
        options = {"chunks": (33,), "compression": 32015, "allow_unknown_filter": True}
        packed = file.create_dataset("rewards", (33,), "f4", **options)
        packed.id.write_direct_chunk((0,), b"packed with zstd")
    with pytest.raises(hr.DatasetError, match=r"'rewards' is compressed.*hdf5plugin"):
        await loaded(path)


async def test_keys_maps_other_names_and_adds_arrays(tmp_path):
    names = {"s": "observation", "s2": "next_observations", "r": ("next", "reward")}
    arrays = without(CLEAN, "observations", "next_observations", "rewards", "terminals") | {
        "s": CLEAN["observations"],
        "s2": CLEAN["next_observations"],
        "r": CLEAN["rewards"],
        "dones": CLEAN["terminals"] | CLEAN["timeouts"],
        "infos/cost": CLEAN["rewards"] * 2.0,
    }
    path = save_hdf5(tmp_path / "data", arrays)
    rows = await loaded(path, keys=names | {"dones": ("next", "done"), "infos": ("next", "info")})
    assert torch.equal(rows["next", "info", "cost"], rows["next", "reward"][:, 0] * 2)
    assert_rows(rows.exclude(("next", "info")), CLEAN)
    with pytest.raises(hr.DatasetError, match="keys names 'state'"):
        await loaded(path, keys={"state": "observation"})


async def test_a_group_of_observations_becomes_nested_keys(tmp_path):
    arrays = without(CLEAN, "observations", "next_observations")
    for name in ("observations", "next_observations"):
        arrays |= {f"{name}/episode": CLEAN[name][:, 0], f"{name}/time": CLEAN[name][:, 1:]}
    rows = await loaded(save_hdf5(tmp_path / "data", arrays))
    assert torch.equal(rows["next", "observation", "time"], rows["observation", "time"] + 1)
    assert rows["observation", "episode"].tolist() == CLEAN["observations"][:, 0].tolist()


def as_imitation(arrays):
    ends = np.flatnonzero(arrays["terminals"] | arrays["timeouts"])
    return {
        "obs": np.insert(arrays["observations"], ends + 1, arrays["next_observations"][ends], 0),
        "acts": arrays["actions"],
        "rews": np.float64(arrays["rewards"]),
        "indices": np.cumsum(np.diff(ends, prepend=-1).tolist()[:-1]),
        "terminal": np.ones(len(ends), bool),
        "infos": np.array([Trap()]),
    }


@pytest.mark.usefixtures("small_chunks")
async def test_imitations_ends_are_truncated_unless_shorter_than_the_limit(tmp_path):
    path = save_npz(tmp_path / "data", saved := as_imitation(CLEAN), np.savez_compressed)
    assert_rows(await loaded(path, max_episode_steps=LIMIT), CLEAN)
    with pytest.raises(hr.DatasetError, match=r"'terminal' shows.*max_episode_steps="):
        await loaded(path)
    single = episodes([6], [False])
    assert_rows(await loaded(save_npz(path, as_imitation(single)), max_episode_steps=6), single)
    for fault, bad in {"obs": saved["obs"][1:], "indices": saved["indices"][::-1]}.items():
        with pytest.raises(hr.DatasetError, match=f"'{fault}'"):
            await loaded(save_npz(path, saved | {fault: bad}), max_episode_steps=LIMIT)


async def test_a_folder_that_imitation_has_written_loads():
    path = Path(__file__).with_name("written") / "imitation"
    assert_rows(await loaded(path, max_episode_steps=LIMIT), CLEAN)
    with pytest.raises(hr.DatasetError, match="max_episode_steps="):
        await loaded(path)


OPTIONS = {
    "shards": {"shards": 3},
    "compact": {"compact": True, "shards": 2},
    "prioritized": {"sampler": hr.Prioritized()},
    "passes": {"sampler": hr.WithoutReplacement()},
    "queue": {"sampler": hr.Fifo(), "shards": 2},
    "rate limit": {"samples_per_insert": 100},
    "directory": {"directory": "rows"},
    "device": {},
}


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.usefixtures("small_chunks")
async def test_every_kind_of_buffer_loads_and_exports_the_same(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name == "device":
        use_device_ring(monkeypatch)
    async with buffer(200, **OPTIONS[name]) as replay:
        await replay.load(save_npz("data", CLEAN))
        assert_rows(await stored(replay), CLEAN)
        assert await replay.export("out") == sum(LENGTHS)
        sequences = await replay.sample(2, sequence_length=8, boundary="pad", timeout=5)
        real = sequences["collector", "mask"][:, 1:]
        following = sequences["next", "observation"][:, :-1]
        assert torch.equal(sequences["observation"][:, 1:][real], following[real])
    back = await loaded("out")
    assert_rows(back[back["observation"][:, 0].argsort(stable=True)], CLEAN)


async def test_stacked_frames_are_stored_once(tmp_path):
    rows = frames(60, length=20)
    arrays = episodes([20] * 3, [True] * 3) | {
        "observations": rows["observation"].numpy(),
        "next_observations": rows["next", "observation"].numpy(),
    }
    async with buffer(2000, frame_stack=4) as replay:
        await replay.load(save_hdf5(tmp_path / "data", arrays))
        assert_rows(await stored(replay), arrays)
        assert (await replay.stats()).nbytes < 2000 * 4 * 400
        await replay.export(tmp_path / "out")
    assert_rows(await loaded(tmp_path / "out"), arrays)


async def test_windows_follow_the_episodes_though_their_keys_are_not_stored(tmp_path):
    kept = ["observation", "action", ("next", "observation"), ("next", "reward")]
    async with buffer(100, store_keys=kept) as replay:
        await replay.load(save_npz(tmp_path / "data", CLEAN))
        assert_consecutive(await replay.sample(64, sequence_length=5))
        await replay.export(tmp_path / "out")
    assert_rows(await loaded(tmp_path / "out"), CLEAN)


async def test_two_loads_share_no_episode_id(tmp_path):
    async with buffer(100) as replay:
        for _ in range(2):
            await replay.load(save_npz(tmp_path / "data", CLEAN))
        assert len((await stored(replay))["collector", "traj_ids"].unique()) == 2 * len(LENGTHS)


async def test_a_load_evicts_no_row_unless_it_is_told_to(tmp_path):
    path = save_npz(tmp_path / "data", CLEAN)
    async with buffer(11) as replay:
        with pytest.raises(hr.OptionError, match=r"33 rows.*capacity by 22.*evict=True"):
            await replay.load(path)
        assert await replay.load(path, evict=True) == 33
        assert_same(await stored(replay), as_collected(CLEAN)[-11:], but=IDS)
    for options in ({}, {"sampler": hr.Fifo()}):
        async with buffer(65, **options) as replay:
            await replay.load(path)
            with pytest.raises(hr.OptionError, match=r"room for 33 rows.*room for 32"):
                await replay.load(path)
            assert (await replay.stats()).inserted == 33
    async with buffer(34, shards=2) as replay:
        with pytest.raises(hr.OptionError, match=r"longest episode.*at least 7"):
            await replay.load(path)


def cartpole(tmp_path):
    arrays = changed(lambda a: np.tile(np.float64(a) / 3, 2), "observations", "next_observations")
    return save_npz(tmp_path / "data", arrays)


SMALL = {"total_steps": 64, "num_collectors": 1, "envs_per_collector": 2, "rollout_length": 32}


def test_a_pipeline_collects_into_a_loaded_buffer(tmp_path):
    with hr.sync.ReplayBuffer(200, runtime=hr.Inline()) as replay:
        replay.load(cartpole(tmp_path))
        with hr.sync.Pipeline("CartPole-v1", buffer=replay, **SMALL) as pipe:
            pipe.join(30)
        assert replay.stats().size == 33 + 64


def test_a_pipelines_buffer_takes_a_dataset_in_its_own_types(tmp_path):
    options = SMALL | {"recording": hr.Recording(float64=True), "runtime": hr.Inline()}
    arrays = changed(lambda a: np.int64(np.pad(a, [(0, 0), (1, 0)])), "observations")
    arrays |= {"next_observations": arrays["observations"] + [0, 0, 1.0]}
    arrays |= {"actions": np.float32(CLEAN["actions"][:, None])}
    with hr.sync.Pipeline(Counter, buffer=hr.ReplayBuffer(200), **options) as pipe:
        pipe.join(30)
        assert pipe.load(save_npz(tmp_path / "good", arrays)) == 33
        with pytest.raises(hr.DatasetError, match=r"'actions' has 0\.5 in row 0"):
            pipe.load(save_npz(tmp_path / "bad", arrays | {"actions": np.full(33, 0.5)}))
        with pytest.raises(hr.DatasetError, match=r"float64 \[4\].*int64 \[3\]"):
            pipe.load(cartpole(tmp_path))
        with pytest.raises(hr.SchemaError, match=r"dataset has 'x'.*hr\.mix"):
            pipe.load(save_npz(tmp_path / "more", arrays | {"x": np.ones(33)}), keys={"x": "x"})
        assert pipe.buffer.stats().inserted == 64 + 33


async def test_memory_does_not_grow_with_the_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "_CHUNK_BYTES", 1 << 18)
    monkeypatch.setattr(load, "_KEPT_BYTES", 1 << 20)
    pixels = np.zeros((2000, 100, 100), np.uint8)
    arrays = episodes([2000], [True]) | {"observations": pixels, "next_observations": pixels}
    path = save_npz(tmp_path / "data", arrays, np.savez_compressed)
    async with buffer(6000) as replay:
        await replay.load(path)
        await replay.export(tmp_path / "first")  # Imports take memory too.
        tracemalloc.start()
        try:
            await replay.export(tmp_path / "out")
            await replay.load(path)
            await replay.load(tmp_path / "out")
            assert tracemalloc.get_traced_memory()[1] < pixels.nbytes / 4
        finally:
            tracemalloc.stop()


@pytest.mark.usefixtures("small_chunks")
async def test_a_load_cancelled_while_it_checks_writes_nothing(tmp_path, monkeypatch):
    loop, read = asyncio.get_running_loop(), files._NpyArray.__getitem__

    def cancelling(self, rows):
        if rows.start == 8:
            loop.call_soon_threadsafe(task.cancel)
        return read(self, rows)

    async with buffer(100) as replay:
        path = save_npz(tmp_path / "data", CLEAN)
        with monkeypatch.context() as patch:
            patch.setattr(files._NpyArray, "__getitem__", cancelling)
            with pytest.raises(asyncio.CancelledError):
                await (task := asyncio.create_task(replay.load(path)))
        assert (await replay.stats()).inserted == 0
        assert await replay.load(path) == 33


async def test_a_line_describes_the_dataset_and_only_a_terminal_shows_progress(
    tmp_path, monkeypatch, capsys
):
    await loaded(path := save_npz(tmp_path / "[bold]data", CLEAN))
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith("Loading 33 rows in 6 episodes from '[bold]data': D4RL's layout; ")
    assert "'rewards' as ('next', 'reward')" in err
    assert "episodes end at 'terminals' and 'timeouts'" in err
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    await loaded(path)
    assert "Loading '[bold]data'" in terminal.getvalue()
