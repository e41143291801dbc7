"""Whatever an env does, and however it is given, each stored transition happened."""

import functools
import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

import headrace as hr
from tests.collecting import (
    Scripted,
    both_inferences,
    collect,
    listing_buffer,
    parity,
    small,
    stored,
)
from tests.envs import Counter, assert_consecutive, assert_transitions


class Reusing(Counter):
    """Returns one array every time, which a reset overwrites."""

    def observe(self):
        self.array = getattr(self, "array", np.zeros(3, np.int64))
        self.array[:] = super().observe()
        return self.array


class Uneven(Counter):
    """Its episodes' length, 1 to 7, follows from its name."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = 1 + self.name % 4 * 2
        return result


def vector(mode, env=Counter, wrapped=False):
    made = gym.vector.SyncVectorEnv([env] * 4, autoreset_mode=mode)
    return gym.vector.VectorWrapper(made) if wrapped else made


def zeros(observation):
    return torch.zeros(len(observation), dtype=torch.int64)


VECTORS = {
    f"{mode.name}{'-wrapped' * wrapped}": functools.partial(vector, mode, wrapped=wrapped)
    for mode in AutoresetMode
    for wrapped in (False, True)
}
every_vector = pytest.mark.parametrize("make", VECTORS.values(), ids=VECTORS)


@both_inferences
@pytest.mark.parametrize("env", [Counter, Reusing])
async def test_the_last_step_holds_the_final_observation(env, inference):
    rollout = await collect(env, rounds=2, policy=parity, inference=inference)
    assert_transitions(rollout, 3)
    assert rollout["next", "observation"][..., 2].tolist() == [([1, 2, 3] * 6)[:16]] * 4
    assert torch.equal(rollout["action"], rollout["observation"][..., 2] % 2)


async def test_a_transition_has_the_documented_keys():
    rollout = await collect("CartPole-v1")
    found = {key: (tuple(v.shape[2:]), v.dtype) for key, v in rollout.items(True, True)}
    flag, number = ((1,), torch.bool), ((), torch.int64)
    assert rollout.batch_size == (4, 8)
    assert found == {
        "observation": ((4,), torch.float32),
        "action": number,
        "is_init": flag,
        "policy_version": number,
        ("collector", "traj_ids"): number,
        ("next", "observation"): ((4,), torch.float32),
        ("next", "reward"): ((1,), torch.float32),
        ("next", "terminated"): flag,
        ("next", "truncated"): flag,
        ("next", "done"): flag,
    }


@both_inferences
async def test_a_truncated_episode_is_not_terminated(inference):
    rollout = await collect(lambda: Counter(truncate=True), policy=parity, inference=inference)
    assert_transitions(rollout, 3)
    assert torch.equal(rollout["next", "truncated"], rollout["next", "done"])
    assert not rollout["next", "terminated"].any()


@both_inferences
async def test_terminating_at_the_time_limit_is_one_terminated_episode(inference):
    async with small(
        lambda: gym.wrappers.TimeLimit(Counter(), 3),
        policy=parity,
        inference=inference,
        buffer=hr.ReplayBuffer(100),
        rollout_length=6,
        total_steps=24,
    ) as pipe:
        await pipe.join()
        batch = await pipe.sample(64, n_step=3, gamma=0.5)
        assert (batch["discount"] == 0).all()
        assert (await pipe.stats()).episodes == 8


@both_inferences
@every_vector
async def test_a_vector_env_gives_dense_rollouts_of_real_steps(make, inference):
    rollout = await collect(
        lambda: make(env=Reusing),
        rounds=2,
        policy=parity,
        inference=inference,
        recording=hr.Recording(info_keys=["time"]),
    )
    assert rollout.batch_size == (8, 16)
    assert_transitions(rollout, 3)
    assert torch.equal(rollout["action"], rollout["observation"][..., 2] % 2)
    assert torch.equal(rollout["next", "info", "time"], rollout["next", "observation"][..., 2])


@every_vector
async def test_a_vector_env_stores_every_real_step_and_no_other(make):
    async with small(make, buffer=listing_buffer(shards=2), total_steps=256) as pipe:
        rows = await stored(pipe)
        assert len(rows) == (await pipe.stats()).steps == 256
    assert_transitions(rows, 3)
    names, episodes, times = rows["observation"].T
    for name in names.unique():
        steps = (3 * episodes + times)[names == name]
        assert sorted(steps.tolist()) == list(range(len(steps)))


@pytest.mark.parametrize(
    "options",
    [{}, {"postprocess": lambda rollout: rollout}, {"max_policy_lag": 100}],
    ids=["plain", "postprocess", "in rounds"],
)
@pytest.mark.parametrize("name", ["NEXT_STEP-wrapped", "SAME_STEP", "DISABLED"])
async def test_no_window_is_false_when_envs_reset_at_different_rates(name, options):
    make, buffer = functools.partial(VECTORS[name], env=Uneven), hr.ReplayBuffer(4096, shards=2)
    async with small(make, buffer=buffer, total_steps=1024, **options) as pipe:
        await pipe.join()
        assert_consecutive(await pipe.sample(2000, sequence_length=3))
        crossing = await pipe.sample(2000, sequence_length=4, boundary="cross")
    seen, following = crossing["observation"], crossing["next", "observation"]
    restarted = torch.stack([seen[..., 0], seen[..., 1] + 1, 0 * seen[..., 2]], -1)
    expected = torch.where(crossing["next", "done"], restarted, following)
    assert torch.equal(seen[:, 1:], expected[:, :-1])


async def test_each_rollout_of_an_uneven_vector_env_is_consecutive_steps():
    make = functools.partial(VECTORS["NEXT_STEP-wrapped"], env=Uneven)
    async with small(make, total_steps=1024) as pipe:
        rollouts = torch.cat([rollout async for rollout in pipe.rollouts()])
    assert rollouts.batch_size == (128, 8)
    done, ids = rollouts["next", "done"][:, :-1, 0], rollouts["collector", "traj_ids"]
    seen, following = rollouts["observation"][:, 1:], rollouts["next", "observation"][:, :-1]
    assert torch.equal(seen[~done], following[~done])
    assert torch.equal(rollouts["is_init"][:, 1:, 0], done)
    assert torch.equal(ids[:, 1:] != ids[:, :-1], done)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_a_vector_env_of_subprocesses_gives_real_steps(mode):
    def make():
        return gym.vector.AsyncVectorEnv([Counter] * 2, autoreset_mode=mode, context="fork")

    assert_transitions(await collect(make, rounds=2, num_collectors=1), 3)


@both_inferences
async def test_native_cartpole_stores_no_reset_as_a_step(inference):
    async with small(
        lambda: gym.make_vec("CartPole-v1", 8, vectorization_mode="vector_entry_point"),
        policy=zeros,
        inference=inference,
        buffer=listing_buffer(),
        total_steps=1024,
    ) as pipe:
        rows = await stored(pipe)
        episodes = [episode async for episode in pipe.episodes()]
    seen, following = rows["observation"], rows["next", "observation"]
    torch.testing.assert_close(following[:, 0], seen[:, 0] + 0.02 * seen[:, 1])
    assert (rows["next", "reward"] == 1).all()
    assert len(episodes) == rows["next", "done"].sum() > 50
    assert all(episode.episode_return == episode.length for episode in episodes)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
async def test_ale_stores_no_reset_as_a_step_whatever_mode_another_one_has(mode):
    from ale_py.vector_env import AtariVectorEnv

    def make():
        options = {"max_num_frames_per_episode": 200, "noop_max": 0, "num_threads": 1}
        env = AtariVectorEnv("pong", 2, autoreset_mode=mode, **options)
        other = {AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP} - {mode}
        env.metadata["autoreset_mode"] = other.pop()  # As making a second one would.
        return env

    rollout = await collect(make, num_collectors=1, rollout_length=120)
    seen, following = rollout["observation"], rollout["next", "observation"]
    assert seen.dtype == torch.uint8
    assert rollout["next", "truncated"].sum() >= 4
    assert torch.equal(following[:, :, :-1], seen[:, :, 1:])
    assert torch.equal(rollout["is_init"][:, 1:], rollout["next", "done"][:, :-1])


@both_inferences
async def test_a_fraction_in_a_space_of_integers_is_refused(inference):
    space = gym.spaces.Box(0, 9, (1,), np.int32)
    env = Scripted(space, lambda time: np.array([time / 2]))
    with pytest.raises(hr.SchemaError, match=r"0\.5 for 'observation'.*int32"):
        await collect(env, policy=zeros, inference=inference)


@both_inferences
async def test_a_first_reward_that_is_an_int_does_not_round_later_ones(inference):
    rewards = [None, 0, 0.5, np.array([0.25])]
    env = Scripted(gym.spaces.Discrete(4), int, reward=rewards.__getitem__)
    rollout = await collect(env, policy=zeros, inference=inference)
    assert rollout["next", "reward"][0, :3, 0].tolist() == [0, 0.5, 0.25]


async def test_an_observation_of_another_shape_is_not_broadcast():
    env = Scripted(gym.spaces.Box(0, 9, (3,)), lambda time: np.zeros(1 if time else 3, "f4"))
    with pytest.raises(hr.SchemaError, match=r"'observation' the shape \[1\].*\[3\]"):
        await collect(env)


@pytest.mark.parametrize(
    "options", [{}, {"policy": zeros, "inference": "central", "random_steps": 10**6}]
)
async def test_collectors_and_seeds_give_different_streams_that_repeat(options):
    async def streams(seed):
        rollout = await collect(
            "Pendulum-v1" if not options else "CartPole-v1",
            seed=seed,
            num_collectors=4,
            rollout_length=48,
            **options,
        )
        return rollout["observation"][:, 0], rollout["action"]

    first, second, again = await streams(0), await streams(1), await streams(0)
    for place in range(2):
        assert len(torch.cat([first[place], second[place]]).unique(dim=0)) == 16
        assert torch.equal(first[place], again[place])


async def test_no_seed_gives_another_stream_each_time():
    first, second = [await collect(seed=None) for _ in range(2)]
    assert not torch.equal(first["observation"], second["observation"])


def test_a_misspelt_id_gets_a_suggestion():
    with pytest.raises(hr.OptionError, match="Did you mean: `CartPole`"):
        small("CartPol-v1")


@pytest.mark.parametrize(
    "env",
    [
        Counter,
        lambda: Counter(),
        functools.partial(Counter, 3),
        Counter(),
        [Counter, Counter(), lambda: Counter()],
        gym.envs.registration.EnvSpec("Counter-v0", Counter),
        vector(AutoresetMode.NEXT_STEP),
    ],
    ids=["class", "lambda", "partial", "instance", "list", "spec", "vector instance"],
)
async def test_every_way_to_give_an_env_makes_separate_envs(env):
    rollout = await collect(env)
    assert_transitions(rollout, 3)
    assert len(rollout["observation"][:, 0, 0].unique()) == len(rollout)
    assert getattr(env, "episode", -1) == -1


@pytest.mark.parametrize("name", ["CartPole", "gymnasium.envs:CartPole-v1"])
async def test_an_id_may_lack_its_version_or_name_its_module(name):
    assert (await collect(name))["observation"].shape == (4, 8, 4)


async def test_a_list_gives_each_collector_its_own_env():
    rollout = await collect([lambda: Counter(2), lambda: Counter(5)])
    assert_transitions(rollout[:2], 2)
    assert_transitions(rollout[2:], 5)


async def test_collectors_that_share_an_inference_actor_need_the_same_spaces():
    with pytest.raises(hr.SchemaError, match=r"'observation' is float32 \[6\] in collector 1"):
        await collect(["CartPole-v1", "Acrobot-v1"], policy=zeros, inference="central")


async def test_an_env_factory_learns_its_place():
    contexts = []
    await collect(lambda context: contexts.append(context) or Counter(), num_collectors=3)
    assert sorted((c.index, c.count) for c in contexts) == [(n // 2, 3) for n in range(6)]
    assert len({context.seed for context in contexts}) == 6


@both_inferences
async def test_a_factory_that_raises_fails_the_start_once_and_leaves_no_env_open(inference):
    calls, closed = itertools.count(), []

    def make():
        if next(calls):
            raise FileNotFoundError("no such level")
        env = Counter()
        env.close = lambda: closed.append(env)
        return env

    with pytest.raises(hr.WorkerError, match=r"(?s)no such level.*in make"):
        await small(make, num_collectors=1, policy=parity, inference=inference).start()
    assert (next(calls), len(closed)) == (2, 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [(lambda: None, "returned None"), (functools.cache(lambda: Counter()), "same env twice")],
)
async def test_a_factory_must_make_a_new_env(make, message):
    with pytest.raises(hr.OptionError, match=message):
        await small(make, num_collectors=1).start()


@both_inferences
async def test_keys_of_info_are_stored(inference):
    async with small(
        policy=parity,
        inference=inference,
        recording=hr.Recording(info_keys=["time"]),
        buffer=listing_buffer(),
        total_steps=96,
    ) as pipe:
        rows = await stored(pipe)
    assert_transitions(rows, 3)
    assert torch.equal(rows["next", "info", "time"], rows["next", "observation"][:, 2])


@pytest.mark.parametrize("env", [Counter, VECTORS["SAME_STEP"]])
async def test_a_missing_key_of_info_is_named_with_those_present(env):
    with pytest.raises(hr.MissingKeyError, match=r"'lives'.*'time'"):
        await collect(env, recording=hr.Recording(info_keys=["lives"]))
