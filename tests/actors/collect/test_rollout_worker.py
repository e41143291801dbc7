"""However rollouts are cut, the worker hands on each step once, with its episode's id."""

import asyncio

import numpy as np
from gymnasium.vector import AutoresetMode
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace.actors.collect.rollout import FLAGS, STEP, TRACK
from headrace.actors.collect.rollout_worker import RolloutWorker
from headrace.actors.envs.base import EnvSettings
from headrace.actors.envs.checks import Warnings
from headrace.actors.envs.env_set import EnvSet
from headrace.actors.envs.source import EnvSource
from headrace.actors.policy.spec import Signature
from headrace.actors.transport.queue import Slot
from headrace.storage.schema import DONE, IS_INIT, OBSERVATION, REWARD, SKIP, TRAJ_IDS
from tests.envs import Counter
from tests.kinds import Awaited, Turns, vector

SHAPES = {
    "lengths": st.lists(st.integers(1, 5), min_size=2, max_size=2),
    "kind": st.sampled_from(["single", "turns", "async", *AutoresetMode]),
    "length": st.integers(1, 6),
    "overlap": st.booleans(),
}


async def rollouts(kind, lengths, overlap, take):
    """What `take(worker, slot, number)` gives twelve times, with copies of the slot's arrays."""
    each = iter(lengths)
    makers = {"single": lambda: Counter(next(each)), "turns": lambda: Turns(lengths)}
    makers["async"] = lambda: Awaited(next(each))
    make = makers.get(kind, lambda: vector(kind, makers["single"]))
    opened = EnvSet(EnvSettings(hr.Recording(), None, True), Warnings())
    await opened.build(lambda: EnvSource(make, {}), hr.Context(0, 1, 0), [10, 20])
    envs = await opened.reset([10, 20], 0)
    signature = Signature(envs.observation.schema, envs.action.unrounded)
    worker, slot, taken = (
        RolloutWorker(envs, signature, None, lanes=envs.lanes(overlap)),
        Slot(),
        [],
    )
    for number in range(12):
        rollout = await take(worker, slot, number)
        taken.append((rollout, {key: array.copy() for key, array in slot.arrays.items()}))
    await opened.close()
    return taken


def by_track(taken):
    """Each track's rows, in the order in which they were handed on."""
    for _, rows in taken:
        rows.setdefault(TRACK, np.indices(rows[FLAGS].shape)[1])
    kept = {k: np.concatenate([r[k][r[FLAGS] < SKIP] for _, r in taken]) for k in taken[0][1]}
    return [{k: a[kept[TRACK] == track] for k, a in kept.items()} for track in {*kept[TRACK]}]


def assert_true(rows):
    seen, following = rows[OBSERVATION], rows["next", *OBSERVATION]
    length = following[rows[DONE][:, 0], 2].min(initial=99)
    assert (following - seen == [0, 0, 1]).all()
    assert (rows[REWARD][:, 0] == following[:, 2]).all()
    assert (rows[DONE][:, 0] == (following[:, 2] == length)).all()
    assert (rows[IS_INIT][:, 0] == (seen[:, 2] == 0)).all()
    assert ((np.diff(rows[TRAJ_IDS]) != 0) == (np.diff(seen[:, 1]) != 0)).all()
    assert length == 99 or (rows[STEP] == length * seen[:, 1] + seen[:, 2]).all()


@settings(max_examples=60)
@given(rooms=st.lists(st.integers(1, 14), min_size=12, max_size=12), **SHAPES)
def test_a_buffer_gets_every_step_once_whatever_room_it_has(rooms, lengths, kind, length, overlap):
    def take(worker, slot, number):
        return worker.collect(slot, length, rooms[number])

    taken = asyncio.run(rollouts(kind, lengths, overlap, take))
    for (rollout, rows), room in zip(taken, rooms, strict=True):
        assert 0 < rollout.steps == (rows[FLAGS] < SKIP).sum() <= room
        lengths = np.concatenate([finished.lengths for finished in rollout.episodes])
        returns = np.concatenate([finished.returns for finished in rollout.episodes])
        assert sorted(lengths) == sorted(rows[REWARD][rows[DONE] & (rows[FLAGS] < SKIP)[..., None]])
        assert (returns == lengths * (lengths + 1) / 2).all()
    for rows in by_track(taken):
        assert_true(rows)
        assert rows[STEP].tolist() == list(range(len(rows[STEP])))


@settings(max_examples=60)
@given(carry=st.booleans(), **SHAPES)
def test_a_dense_rollout_is_consecutive_and_counts_what_it_drops(
    carry, lengths, kind, length, overlap
):
    def take(worker, slot, _):
        return worker.collect_dense(slot, length, carry)

    taken = asyncio.run(rollouts(kind, lengths, overlap, take))
    for one in taken:
        assert one[1][FLAGS].shape == (length, 2)
        assert all((np.diff(rows[STEP]) == 1).all() for rows in by_track([one]))
    gaps = 0
    for rows in by_track(taken):
        assert_true(rows)
        gaps += rows[STEP][-1] + 1 - len(rows[STEP])
    assert gaps == sum(rollout.dropped for rollout, _ in taken[:-1])
    assert not gaps or kind == AutoresetMode.NEXT_STEP
