"""Keys of `info` are stored with defaults, read by policies, and told with each episode."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule

import headrace as hr
from tests.collecting import both_inferences, collect, small, stamping
from tests.envs import Counter
from tests.kinds import KINDS, vector


class Succeeding(Counter):
    """Tells of success only at an episode's end."""

    def step(self, action):
        *results, over, truncated, _ = super().step(action)
        last = {"is_success": True, "level": {"size": np.int32(7), "name": "maze"}, "note": "x"}
        return *results, over, truncated, last | {"map": np.zeros((2, 2))} if over else {}


every_batching = pytest.mark.parametrize(
    "env",
    [Succeeding, *(lambda m=mode: vector(m, Succeeding) for mode in gym.vector.AutoresetMode)],
    ids=["single", "next step", "same step", "disabled"],
)


@every_batching
async def test_a_default_stands_in_and_fixes_the_type(env):
    defaults = {"is_success": 0.0, ("level", "size"): -1, "map": np.ones((2, 2)), "never": 0.5}
    rollout = await collect(env, recording=hr.Recording(info_keys=defaults))
    info, done = rollout["next", "info"], rollout["next", "done"][..., 0]
    assert info["is_success"].dtype == torch.float32
    assert torch.equal(info["is_success"], done.float())
    assert torch.equal(info["level", "size"], torch.where(done, 7, -1))
    assert torch.equal(info["map"].sum((2, 3)), 4.0 * ~done)
    assert (info["never"] == 0.5).all()


@every_batching
async def test_a_key_without_a_default_says_how_to_give_one(env):
    with pytest.raises(hr.MissingKeyError, match=r"info_keys=\{'is_success': 0.0\}"):
        await collect(env, recording=hr.Recording(info_keys=["is_success"]))


@every_batching
async def test_an_episode_has_the_numbers_of_its_last_info(env):
    async with small(env, buffer=hr.ReplayBuffer(99), total_steps=32) as pipe:
        infos = [episode.info async for episode in pipe.episodes()]
    assert infos == [{"is_success": True, "level": {"size": 7}}] * 8
    assert type(infos[0]["level"]["size"]) is int


@pytest.mark.parametrize("name", [name for name in KINDS if KINDS[name].has_info])
async def test_each_kind_of_env_tells_its_last_info(name):
    async with small(KINDS[name].make, buffer=hr.ReplayBuffer(99), total_steps=32) as pipe:
        infos = [episode.info async for episode in pipe.episodes()]
    last = {"agent_0": {"time": 3}} if name == "parallel" else {"time": 3}
    assert infos == [last] * len(infos)
    # Envs that don't wait for each other share a collector's 16 steps unevenly.
    assert len(infos) in ((8, 9, 10) if name == "async" else (8,))


@both_inferences
async def test_each_episode_gets_its_own_env_s_info(inference):
    lengths = iter(range(1, 9))
    options = {"policy": stamping(), "inference": inference, "envs_per_collector": 4}
    async with small(
        lambda: Counter(next(lengths)), buffer=hr.ReplayBuffer(999), total_steps=192, **options
    ) as pipe:
        episodes = [episode async for episode in pipe.episodes()]
    assert {episode.length for episode in episodes} == set(range(1, 9))
    assert all(episode.info == {"time": episode.length} for episode in episodes)


async def test_an_episode_knows_the_version_that_began_it():
    options = {"policy": stamping(), "max_policy_lag": 0, "total_steps": 48, "random_steps": 2}
    async with small(lambda: Counter(10), num_collectors=1, **options) as pipe:
        async for _ in pipe.rollouts():
            await pipe.update_policy({})
        episodes = [episode async for episode in pipe.episodes() if episode.env_index == 0]
    assert [(e.first_policy_version, e.policy_version) for e in episodes] == [(-1, 1), (1, 2)]
    assert episodes[1] == hr.Episode(55.0, 10, 2, 0)
    assert len({*episodes}) == 2


async def test_a_policy_may_read_a_key_that_a_reset_lacks_if_it_has_a_default():
    policy = TensorDictModule(lambda time: time % 2, [("info", "time")], ["action"])
    with pytest.raises(hr.MissingKeyError, match="give it a default"):
        await collect(policy=policy)
    rollout = await collect(policy=policy, recording=hr.Recording(info_keys={"time": 0}))
    assert torch.equal(rollout["info", "time"], rollout["observation"][..., 2])


@pytest.mark.parametrize(
    "options",
    [
        {"info_keys": "lives"},
        {"info_keys": [1]},
        {"info_keys": {"lives": None}},
        {"info_keys": {"lives": "none"}},
        {"autoreset": "sometimes"},
        {"final_fallback": True},
    ],
    ids=str,
)
def test_a_wrong_recording_is_refused(options):
    with pytest.raises(hr.OptionError, match=next(iter(options))):
        hr.Recording(**options)
