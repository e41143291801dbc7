"""A batched env's autoreset mode is declared or stated, and its tensors are taken as they come."""

import envpool
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

import headrace as hr
from tests.collecting import collect, listing_buffer, parity, small, stored
from tests.envs import Counter, assert_transitions
from tests.kinds import Simulator, Single, vector


class Silent(gym.vector.VectorEnv):
    """Declares no mode, and resets in the step after an end."""

    num_envs = 2
    single_observation_space = gym.spaces.Box(0, 9, (1,))
    single_action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = np.zeros(2, "f4")
        return self.time[:, None], {}

    def step(self, actions):
        self.time = (self.time + 1) * (self.time < 3)
        return self.time[:, None], np.ones(2), self.time == 3, np.zeros(2, bool), {}


@pytest.mark.parametrize("buffered", [False, True])
async def test_an_undeclared_mode_is_refused_before_an_end_is_stored(buffered):
    from ale_py.vector_env import AtariVectorEnv

    AtariVectorEnv("pong", 1)  # It declares its own mode for every vector env.
    buffer = hr.ReplayBuffer(99) if buffered else None
    options = {"rollout_length": 3, "total_steps": 6, "num_collectors": 1, "buffer": buffer}
    async with small(Silent, **options) as pipe:
        with pytest.raises(hr.SchemaError, match=r"no autoreset mode.*Recording\(autoreset"):
            await (pipe.join() if buffered else anext(pipe.rollouts()))
        stats = await pipe.stats()
    assert (stats.steps, stats.restarts) == (0, 0)


async def test_an_env_that_is_stated_to_be_next_step_loses_no_step():
    options = {"rollout_length": 3, "total_steps": 36, "num_collectors": 1}
    recording = hr.Recording(autoreset="next_step")
    async with small(Silent, buffer=listing_buffer(), recording=recording, **options) as pipe:
        rows = await stored(pipe)
    pairs = torch.cat([rows["observation"], rows["next", "observation"]], 1)
    assert sorted(pairs.tolist()) == [[0, 1]] * 12 + [[1, 2]] * 12 + [[2, 3]] * 12


@pytest.mark.parametrize("final", ["final_obs", "final_observation"])
async def test_a_final_observation_shows_same_step_autoreset(final):
    assert_transitions(await collect(lambda: Simulator(final, mode=None)), 3)


async def test_a_declared_mode_that_the_first_end_contradicts_is_refused():
    with pytest.raises(hr.SchemaError, match="declares next-step autoreset"):
        await collect(lambda: Simulator(mode=AutoresetMode.NEXT_STEP))


@pytest.mark.parametrize("mode", ["same_step", "SameStep", AutoresetMode.SAME_STEP])
async def test_a_stated_mode_takes_the_place_of_the_declared_one(mode):
    recording = hr.Recording(autoreset=mode)
    rollout = await collect(lambda: Simulator(mode=AutoresetMode.NEXT_STEP), recording=recording)
    assert_transitions(rollout, 3)


async def test_a_wrapper_that_changes_the_mode_is_believed():
    class Resetting(gym.vector.VectorWrapper):
        metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

        def step(self, actions):
            final, reward, done, truncated, _ = self.env.step(actions)
            seen = self.env.reset(options={"reset_mask": done})[0] if done.any() else final
            return seen, reward, done, truncated, {"final_obs": final}

    assert_transitions(await collect(lambda: Resetting(vector(AutoresetMode.DISABLED))), 3)


@pytest.mark.parametrize(("fallback", "last"), [("previous", [0, 2]), ("reset", [1, 0])])
async def test_a_simulator_with_no_final_observations_needs_to_say_what_stands_in(fallback, last):
    def make():
        return Simulator(final=None, mode=None)

    with pytest.raises(hr.MissingKeyError, match="final_fallback"):
        await collect(make, recording=hr.Recording(autoreset="same_step"))
    recording = hr.Recording(autoreset="same_step", final_fallback=fallback)
    rollout = await collect(make, policy=lambda seen: seen.zero_()[:, 0], recording=recording)
    assert rollout["next", "observation"][0, :4, 1:].tolist() == [[0, 1], [0, 2], last, [1, 1]]


async def test_maniskill_s_nested_observations_and_step_counts_are_read():
    class Nested(Simulator):
        single_observation_space = gym.spaces.Dict(state=Simulator.single_observation_space)

        def reset(self, **options):
            return {"state": super().reset(**options)[0]}, {}

        def step(self, actions):
            seen, reward, done, truncated, own = super().step(actions)
            info = {"elapsed_steps": seen[:, 2], "log": {"height": torch.tensor(0.5)}}
            if done.any():
                info["final_observation"] = {"state": own["final_obs"]}
                info["final_info"] = {"elapsed_steps": own["final_info"]["time"], "success": done}
                info |= dict.fromkeys(("_final_info", "_final_observation", "_elapsed_steps"), done)
            return {"state": seen}, reward, done, truncated, info

    options = {"recording": hr.Recording(info_keys=["elapsed_steps"]), "total_steps": 16}
    async with small(lambda: Nested(lengths=(3, 5)), num_collectors=1, **options) as pipe:
        rollout = await anext(pipe.rollouts())
        infos = [episode.info async for episode in pipe.episodes()]
    times = [[1, 2, 3, 1, 2, 3, 1, 2], [1, 2, 3, 4, 5, 1, 2, 3]]
    assert rollout["next", "observation", "state"][..., 2].tolist() == times
    assert rollout["next", "info", "elapsed_steps"].tolist() == times
    assert infos == [{"elapsed_steps": n, "success": True} for n in (3, 5, 3)]


class Manual(Simulator, gym.Env):
    """As ManiSkill's bare env: it resets nothing itself, and is told which envs by `env_idx`."""

    def __init__(self, chosen="env_idx"):
        super().__init__(mode=None, lengths=(3, 5))
        self.chosen = chosen

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            return super().reset(seed=seed)
        self.seen[options.get(self.chosen, slice(None)), 2] = 0
        return self.seen, {}

    def step(self, actions):
        self.seen[:, 2] += 1
        time = self.seen[:, 2]
        return self.seen, time.float(), time >= self.lengths, torch.zeros(2, dtype=torch.bool), {}


async def test_with_autoreset_disabled_only_the_ended_envs_are_reset():
    options = {"recording": hr.Recording(autoreset="disabled"), "num_collectors": 1}
    rollout = await collect(lambda: gym.Wrapper(Manual()), **options)
    assert_transitions(rollout[0], 3)
    assert_transitions(rollout[1], 5)
    with pytest.raises(hr.SchemaError, match="must reset only those in the mask"):
        await collect(lambda: Manual(chosen="nothing"), **options)


async def test_a_batch_of_one_that_a_wrapper_makes_single_is_single():
    class Unbatched(Counter):
        num_envs = 1
        single_observation_space = Counter.observation_space
        single_action_space = Counter.action_space

    assert_transitions(await collect(Unbatched), 3)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("mode", AutoresetMode)
async def test_workers_that_send_observations_through_pipes_give_real_steps(mode):
    def make():
        options = {"autoreset_mode": mode, "shared_memory": False, "context": "fork"}
        return gym.vector.AsyncVectorEnv([Counter] * 2, **options)

    assert_transitions(await collect(make, rounds=2, num_collectors=1), 3)


@pytest.mark.parametrize("mode", AutoresetMode)
async def test_infos_may_come_as_a_list(mode):
    def make():
        return gym.wrappers.vector.DictInfoToList(vector(mode, Single))

    rollout = await collect(make, policy=parity, recording=hr.Recording(info_keys=["time"]))
    assert_transitions(rollout, 3)
    assert torch.equal(rollout["next", "info", "time"], rollout["next", "observation"][..., 2])


async def test_final_observations_that_a_reset_overwrote_are_refused():
    class Aliasing(Simulator):
        def step(self, actions):
            *results, info = super().step(actions)
            return *results, info | {"final_obs": self.seen}

    with pytest.raises(hr.SchemaError, match="final_obs is the same array"):
        await collect(Aliasing, num_collectors=1)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_workers_whose_resets_overwrite_final_observations_are_refused():
    class Reusing(Counter):
        array = np.zeros(3, np.int64)

        def observe(self):
            self.array[:] = super().observe()
            return self.array

    def make():
        return gym.vector.AsyncVectorEnv([Reusing] * 2, autoreset_mode="SameStep", context="fork")

    with pytest.raises(hr.SchemaError, match="overwrites its final_obs"):
        await small(make, num_collectors=1).start()


async def test_the_info_of_a_reset_is_not_stored_as_an_episode_s_last():
    class Forgetful(Simulator):
        def step(self, actions):
            *results, info = super().step(actions)
            return *results, {name: value for name, value in info.items() if name != "final_info"}

    with pytest.raises(hr.MissingKeyError, match=r"final_info.*final_fallback"):
        await collect(Forgetful, recording=hr.Recording(info_keys=["time"]))
    async with small(Forgetful, buffer=hr.ReplayBuffer(99), total_steps=32) as pipe:
        assert [episode.info async for episode in pipe.episodes()] == [{}] * 8


@pytest.mark.parametrize("mode", AutoresetMode)
async def test_reset_options_reach_every_reset_or_are_refused(mode):
    options = {"reset_options": {"low": 0.1, "high": 0.1}, "rollout_length": 60}
    rows = await collect(lambda: vector(mode, lambda: gym.make("CartPole-v1")), **options)
    starts = rows["observation"][rows["is_init"][..., 0]]
    assert len(starts) > 4
    assert (starts == 0.1).all()
    with pytest.raises(hr.OptionError, match="reset_options would reach only the first"):
        await collect(lambda: gym.make_vec("CartPole-v1", 2), **options)


async def test_steps_that_fit_no_dense_rollout_are_counted():
    def make():
        lengths = iter([1, 99])
        return vector(AutoresetMode.NEXT_STEP, lambda: Counter(next(lengths)))

    async with small(make, num_collectors=1, max_policy_lag=0, total_steps=32) as pipe:
        async for _ in pipe.rollouts():
            await pipe.update_policy({})
        await pipe.join()
        assert (await pipe.stats()).dropped_steps == 7 + 8  # One for each reset of the first env.


async def test_a_simulator_s_batch_of_one_is_a_batch():
    class One(gym.Env):
        num_envs, single_observation_space = 1, gym.spaces.Box(0, 1, (5,))
        observation_space = gym.spaces.Box(0, 1, (1, 5))
        action_space = single_action_space = gym.spaces.Box(0, 1, (2,))

        def reset(self, *, seed=None, options=None):
            return torch.zeros(1, 5), {}

        def step(self, actions):
            return torch.zeros(1, 5), torch.ones(1), *torch.zeros(2, 1, dtype=torch.bool), {}

    assert (await collect(One))["observation"].shape == (2, 8, 5)


async def test_a_vector_env_without_single_spaces_is_told_so():
    class Whole(Silent):
        single_observation_space = None

    with pytest.raises(hr.SchemaError, match="no single_observation_space"):
        await small(Whole).start()


@pytest.mark.parametrize(
    "flags", [False, np.zeros(1, bool), np.full(2, 0.5), [None, None]], ids=str
)
async def test_flags_are_neither_broadcast_nor_rounded(flags):
    class Odd(Silent):
        def step(self, actions):
            return *super().step(actions)[:3], flags, {}

    with pytest.raises(hr.SchemaError, match="truncated"):
        await collect(Odd)


async def test_ale_s_step_after_a_lost_life_is_no_reset():
    from ale_py.vector_env import AtariVectorEnv

    def make():
        return AtariVectorEnv("breakout", 1, life_loss_info=True, img_height=8, img_width=8)

    recording = hr.Recording(info_keys=["episode_frame_number"])
    [rows] = await collect(make, num_collectors=1, rollout_length=90, recording=recording)
    assert rows["next", "done"].any()
    assert (rows["next", "info", "episode_frame_number"].diff() <= 4).all()
    assert torch.equal(rows["is_init"][1:], rows["next", "done"][:-1])


async def test_an_envpool_of_several_players_says_what_to_use():
    with pytest.raises(hr.OptionError, match="PettingZoo"):
        await small(lambda: envpool.make_gymnasium("Go9x9-v1", num_envs=2)).start()


async def test_envpool_stores_no_reset_as_a_step(caplog):
    def make(context):
        return envpool.make_gymnasium("CartPole-v1", num_envs=4, seed=context.seed)

    recording = hr.Recording(info_keys=["elapsed_step"])
    async with small(make, buffer=listing_buffer(), total_steps=512, recording=recording) as pipe:
        rows = await stored(pipe)
    seen, following = rows["observation"], rows["next", "observation"]
    torch.testing.assert_close(following[:, 0], seen[:, 0] + 0.02 * seen[:, 1])
    assert torch.equal(rows["is_init"][:, 0], rows["next", "info", "elapsed_step"] == 1)
    assert len(seen.unique(dim=0)) == 512
    assert not caplog.records


@pytest.mark.parametrize("wrap", [lambda pool: pool, gym.vector.VectorWrapper])
async def test_each_collector_s_envpool_follows_the_pipeline_s_seed(wrap):
    def make():
        return wrap(envpool.make_gymnasium("CartPole-v1", num_envs=2))

    first, again, other = [(await collect(make, seed=n))["observation"][:, 0] for n in (0, 0, 1)]
    assert torch.equal(first, again)
    assert len(torch.cat([first, other]).unique(dim=0)) == 8
