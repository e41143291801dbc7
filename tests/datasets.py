"""Datasets whose rows say where they came from, saved as people save them."""

import h5py
import numpy as np
import torch
from tensordict import TensorDict

from tests.buffers import assert_same, buffer

LENGTHS, TERMINATES = (5, 8, 1, 8, 3, 8), (True, False, True, False, True, False)
LIMIT = 8
IDS = ("index", ("collector", "traj_ids"))


def episodes(lengths=LENGTHS, terminates=TERMINATES):
    """D4RL's arrays. An observation is (episode, step)."""
    episode, time = np.array([(e, t) for e, n in enumerate(lengths) for t in range(n)]).T
    last, ended = time == np.array(lengths)[episode] - 1, np.array(terminates)[episode]
    return {
        "observations": np.stack([episode, time], 1).astype("f4"),
        "next_observations": np.stack([episode, time + 1], 1).astype("f4"),
        "actions": time % 2,
        "rewards": (time + 0.5).astype("f4"),
        "terminals": last & ended,
        "timeouts": last & ~ended,
    }


def as_collected(arrays):
    """The rows that a collector would have stored for those arrays."""
    given = {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}
    terminated, truncated = given["terminals"][:, None], given["timeouts"][:, None]
    following = {
        "observation": given["next_observations"],
        "reward": given["rewards"][:, None],
        "terminated": terminated,
        "truncated": truncated,
        "done": (done := terminated | truncated),
    }
    rows = {
        "observation": given["observations"],
        "action": given["actions"],
        "is_init": done.roll(1),
        "policy_version": torch.full((len(done),), -1),
        "next": following,
    }
    return TensorDict(rows, [len(done)])


def without(arrays, *names):
    return {name: array for name, array in arrays.items() if name not in names}


def save_npz(path, arrays, save=np.savez):
    with open(path, "wb") as file:
        save(file, **arrays)
    return path


def save_hdf5(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **(options if np.ndim(array) else {}))
    return path


async def stored(replay):
    """All rows, in the order in which a dataset had them."""
    rows = torch.cat([batch async for batch in replay.rows()])
    if ("collector", "traj_ids") not in rows:
        return rows
    return rows[rows["collector", "traj_ids"].abs().argsort(stable=True)]


async def loaded(path, options=None, **how):
    async with buffer(4096, **options or {}) as replay:
        count, rows = await replay.load(path, **how), await stored(replay)
        assert count == len(rows)
        return rows


def assert_rows(rows, arrays):
    assert_same(rows, as_collected(arrays), but=IDS)
    changes = rows["collector", "traj_ids"].diff() != 0
    assert torch.equal(changes, rows["next", "done"][:-1, 0])
