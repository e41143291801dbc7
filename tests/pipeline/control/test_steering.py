"""A running pipeline's envs can be called and changed, from its own program or another."""

import asyncio
import itertools
import os
import signal
import threading

import gymnasium as gym
import pytest
import torch
from tensordict.nn import TensorDictModule

import headrace as hr
from tests.collecting import both_inferences, collect, parity, small
from tests.envs import Counter, assert_transitions
from tests.kinds import KINDS, Single

every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


class Level(Single):
    """Pays its level, which may not be negative."""

    def __init__(self, level=0):
        super().__init__()
        self.level = level

    def __setattr__(self, name, value):
        if name == "level" and value < 0:
            raise ValueError("No such level.")
        super().__setattr__(name, value)

    def step(self, action):
        seen, _, *rest = super().step(action)
        return seen, self.level, *rest

    def reset(self, **options):
        self.began_at = self.level
        return super().reset(**options)

    def make_lock(self):
        return threading.Lock()


@every_kind
async def test_every_kind_of_env_is_reached(kind, caplog):
    async with small(kind.make) as pipe:
        await pipe.set_attr("level", 3)
        assert await pipe.call("scaled", 2, plus=1) == [7] * 4
        await pipe.set_attr("level", [1, 2])
        assert await pipe.call("level") == [[1, 2]] * 4
    assert not caplog.records


@pytest.mark.parametrize("name", [name for name in KINDS if name != "simulator"])
async def test_reset_options_reach_every_reset(name):
    async with small(KINDS[name].make, reset_options={"hard": True}) as pipe:
        await anext(pipe.rollouts())
        assert await pipe.call("options") == [{"hard": True}] * 4


async def test_env_kwargs_go_to_an_id_or_a_factory():
    rollout = await collect("CartPole-v1", env_kwargs={"max_episode_steps": 2})
    assert rollout["next", "truncated"][:, 1::2].all()
    assert_transitions(await collect(lambda context, n: Counter(n), env_kwargs={"n": 5}), 5)


@pytest.mark.parametrize(
    "options",
    [{"env_kwargs": [1]}, {"reset_options": 1}, {"env": Counter(), "env_kwargs": {"length": 1}}],
)
def test_wrong_options_are_refused(options):
    with pytest.raises(hr.OptionError, match=list(options)[-1]):
        small(**options)


@both_inferences
async def test_results_come_by_env_index_and_are_the_caller_s_own(inference):
    policy = TensorDictModule(
        lambda seen, _: parity(seen), ["observation", "env_index"], ["action"]
    )
    options = {"policy": policy, "inference": inference, "max_policy_lag": 0}
    async with small(lambda: gym.wrappers.TimeLimit(Single(), 9), **options) as pipe:
        rollout = await anext(pipe.rollouts())
        assert await pipe.call("name") == rollout["observation"][:, 0, 0].tolist()
        await pipe.set_attr("level", given := [1])
        given.append(2)
        (await pipe.call("level"))[0].append(3)
        assert await pipe.call("level") == [[1]] * 4


async def test_a_wrapper_s_attribute_comes_before_the_env_s():
    async with small(lambda: gym.wrappers.TimeLimit(Counter(99), 9), max_policy_lag=0) as pipe:
        stream = pipe.rollouts()
        await anext(stream)
        await pipe.set_attr("_max_episode_steps", 2)
        await pipe.update_policy({})
        assert (await anext(stream))["next", "truncated"][:, ::2].all()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_the_workers_of_a_vector_env_are_reached_and_survive_a_misspelt_name():
    def make():
        return gym.vector.AsyncVectorEnv([Single] * 2, context="fork")

    async with small(make, num_collectors=1) as pipe:
        await pipe.set_attr("level", [1, 2])
        with pytest.raises(hr.WorkerError, match="no attribute 'levle'"):
            await pipe.call("levle")
        assert await pipe.call("level") == [[1, 2]] * 2


async def test_an_error_goes_to_the_caller_and_collecting_goes_on():
    async with small(Level) as pipe:
        with pytest.raises(hr.WorkerError, match=r"(?s)TypeError.*scaled"):
            await pipe.call("scaled")
        with pytest.raises(hr.WorkerError, match=r"AttributeError.*'levle'"):
            await pipe.call("levle")
        with pytest.raises(hr.WorkerError, match="No such level"):
            await pipe.set_attr("level", -1)
        with pytest.raises(hr.OptionError, match=r"make_lock.*can't be"):
            await pipe.call("make_lock")
        for name in ("reset", "step", "close", 1):
            with pytest.raises(hr.OptionError, match=str(name)):
                await pipe.call(name)
        for _ in range(8):
            assert not (await anext(pipe.rollouts()))["next", "reward"].any()
        assert (await pipe.stats()).restarts == 0
    with pytest.raises(hr.ClosedError):
        await pipe.call("level")


async def test_a_new_attribute_is_set_with_one_warning(caplog):
    async with small(Level) as pipe:
        await pipe.set_attr("levle", 1)
        assert await pipe.call("levle") == [1] * 4
    assert caplog.text.count("If it is misspelt") == 1


async def test_envs_answer_while_paused_and_after_the_end():
    async with small(Level, buffer=hr.ReplayBuffer(99), total_steps=3200) as pipe:
        await pipe.pause()
        await asyncio.gather(*(pipe.set_attr("level", level) for level in range(5)))
        await pipe.resume()
        await pipe.join()
        assert await pipe.call("level") == [4] * 4


async def test_a_restarted_collector_has_the_last_good_value_before_its_first_reset():
    crash, made = threading.Event(), itertools.count()

    class Fragile(Level):
        def __init__(self):
            super().__init__()
            self.first = next(made) == 0

        def step(self, action):
            assert not (self.first and crash.is_set())
            return super().step(action)

        def reset(self, **options):
            self.first_level = getattr(self, "first_level", self.level)
            return super().reset(**options)

    async with small(Fragile, buffer=hr.ReplayBuffer(99), num_collectors=1) as pipe:
        await pipe.set_attr("level", 2)
        with pytest.raises(hr.WorkerError):
            await pipe.set_attr("level", -1)
        crash.set()
        while not (await pipe.stats()).restarts:
            await asyncio.sleep(0.01)
        assert await pipe.call("first_level") == [2, 2]


def test_an_attached_program_steers_too():
    options = {"name": "steered", "runtime": hr.Inline(), "envs_per_collector": 1}
    with hr.sync.Pipeline(Level, **options) as pipe, hr.sync.connect("steered") as attached:
        attached.set_attr("level", 4)
        assert attached.call("scaled", by=2) == pipe.call("scaled", by=2) == [8, 8]
        with pytest.raises(hr.WorkerError, match="No such level"):
            attached.set_attr("level", -1)


async def test_steering_and_warnings_cross_processes_and_outlast_a_kill(ray_runtime, caplog):
    class Light(gym.Wrapper):  # It travels by value, so that the actors import no test.
        def __init__(self, level):
            super().__init__(gym.make("CartPole-v1"))
            self.level, self.lock = level, threading.Lock()

        def reset(self, *, seed=None, options=None):
            self.options = options
            return super().reset(seed=seed)

    options = {"env_kwargs": {"level": 1}, "reset_options": {"hard": True}, "name": "on ray"}
    async with small(Light, runtime=ray_runtime, **options) as pipe:
        assert await pipe.call("level") == [1] * 4
        async with await hr.connect("on ray") as attached:
            await attached.set_attr("level", 2)
            await attached.set_attr("levle", 2)
            os.kill((await pipe.stats()).actors[0].pid, signal.SIGKILL)
            assert await attached.call("level") == [2] * 4
            assert await attached.call("options") == [{"hard": True}] * 4
        with pytest.raises(hr.OptionError, match=r"'lock'.*can't be"):
            await pipe.call("lock")
    assert caplog.text.count("If it is misspelt") == 1


@both_inferences
async def test_a_policy_may_act_in_train_mode(inference):
    class Mode(torch.nn.Module):
        def forward(self, seen):
            assert not torch.is_grad_enabled()
            return torch.full((len(seen),), int(self.training))

    options = {"policy": Mode().eval(), "inference": inference}
    assert (await collect(acting=hr.Acting(training=True), **options))["action"].all()
    assert not (await collect(**options))["action"].any()


async def test_a_restored_pipeline_has_the_attributes_or_says_which_to_pass(tmp_path):
    async with small(Level, env_attributes={"level": 1}) as pipe:
        assert await pipe.call("began_at") == [1] * 4
        await pipe.set_attr("level", 2)
        await pipe.save(tmp_path / "plain")
        await pipe.set_attr("level", signal.SIGINT)  # A checkpoint would make it a plain int.
        await pipe.save(tmp_path / "odd")
    async with small(Level, restore_from=tmp_path / "plain") as pipe:
        assert await pipe.call("began_at") == [2] * 4
    with pytest.raises(hr.CheckpointError, match=r"env_attributes=.'level'"):
        await small(Level, restore_from=tmp_path / "odd").start()
    async with small(Level, restore_from=tmp_path / "odd", env_attributes={"level": 3}) as pipe:
        assert await pipe.call("began_at") == [3] * 4
