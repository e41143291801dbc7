"""Rows as datasets hold them give the same samples as clean ones, or a word about the cause."""

import h5py
import numpy as np
import pytest
from tensordict import TensorDict

import headrace as hr
from tests.buffers import buffer, held
from tests.collecting import small

TIME = np.arange(6)
ARRAYS = {"observations": np.stack([TIME] * 2, 1).astype("f4"), "actions": TIME % 2}


def _episodes(reward=lambda ones: ones[:, None], flag=bool, **more):
    """One episode of 3 steps that terminates, and one that is truncated."""
    ahead = {"terminated": (TIME == 2).astype(flag), "truncated": (TIME == 5).astype(flag)}
    ahead |= {"observation": ARRAYS["observations"] + 1, "reward": reward(np.ones(6, "f4"))}
    return {"observation": ARRAYS["observations"], "action": TIME % 2, "next": ahead, **more}


async def _through(data, **form):
    async with buffer(10) as replay:
        await replay.extend(data)
        return await held(replay, **form)


def _timed(data):
    return TensorDict(data, [6]).unsqueeze(0)


@pytest.mark.parametrize("kind", ["npz", "memmap", "hdf5", "big-endian", "fortran", "reversed"])
async def test_arrays_are_taken_as_files_give_them(kind, tmp_path):
    np.savez_compressed(tmp_path / "all.npz", **ARRAYS)
    for name, array in ARRAYS.items():
        np.save(tmp_path / name, array)
    with h5py.File(tmp_path / "all.h5", "w") as file, np.load(tmp_path / "all.npz") as npz:
        file.update(ARRAYS)
        data = {
            "npz": npz,
            "hdf5": file,
            "memmap": {name: np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in ARRAYS},
            "big-endian": {k: v.astype(v.dtype.newbyteorder(">")) for k, v in ARRAYS.items()},
            "fortran": {name: np.asfortranarray(array) for name, array in ARRAYS.items()},
            "reversed": {name: array[::-1].copy()[::-1] for name, array in ARRAYS.items()},
        }
        rows = await _through(data[kind])
    assert {name: rows[name].tolist() for name in ARRAYS} == {
        k: v.tolist() for k, v in ARRAYS.items()
    }


async def test_one_observation_more_than_actions_is_refused_with_both_lengths():
    with pytest.raises(hr.SchemaError, match=r"7.*6|6.*7"):
        await _through({"observations": np.zeros((7, 2)), "actions": TIME})


@pytest.mark.parametrize("flag", [bool, "f4", "f8", "u1", "i8"])
@pytest.mark.parametrize("reward", ["f4", "f8", "f2", "i8", "u1", bool])
async def test_flags_and_rewards_of_any_type_give_the_same_returns(reward, flag):
    data = _timed(_episodes(lambda ones: ones.astype(reward)[:, None], flag))
    rows = await _through(data, n_step=3, gamma=0.5)
    assert rows["next", "reward"][:, 0].tolist() == [1.75, 1.5, 1] * 2
    assert rows["discount"][:, 0].tolist() == [0, 0, 0, 0.125, 0.25, 0.5]
    assert rows["is_init"][:, 0].tolist() == [True, False, False] * 2


@pytest.mark.parametrize("key", ["discount", "steps_to_next_obs"])
async def test_a_stored_key_is_not_overwritten_by_one_that_a_sample_adds(key):
    data = _timed(_episodes(**{key: np.full((6, 1), 0.25, "f4")}))
    with pytest.raises(hr.SchemaError, match=rf"{key}.*keys="):
        await _through(data, gamma=0.5)
    assert (await _through(data, gamma=0.5, keys=["next"]))["discount"].max() == 0.5


@pytest.mark.parametrize(
    "options", [{"n_step": 3, "gamma": 0.5}, {"future": hr.Future(["action"])}]
)
async def test_looking_ahead_of_flat_rows_without_ids_is_refused_until_they_are_gone(options):
    async with buffer(10) as replay:
        await replay.extend(_episodes())
        with pytest.raises(hr.OptionError, match=r"independent.*unsqueeze\(0\)"):
            await replay.sample(4, **options)
        await replay.clear()
        await replay.extend(_timed(_episodes()).view(-1, 1))
        batch = await replay.sample(4, **options)
        assert not (batch.get("steps_to_next_obs", 1) - 1 + batch.get(("future", "steps"), 0)).any()
        assert (await replay.stats()).sampled == 4


async def test_collectors_whose_rows_differ_from_the_datasets_are_refused_with_the_key():
    async with buffer(100) as replay:
        await replay.extend(_episodes())
        with pytest.raises(hr.SchemaError, match="observation"):
            await small(buffer=replay).start()
        assert (await replay.stats()).size == 6
