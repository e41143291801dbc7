"""Each env is a separate and faithful copy, and may do what it does under Gymnasium."""

import asyncio
import multiprocessing
import subprocess
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils import EzPickle

import headrace as hr
from headrace.actors.options import wants_context
from tests.collecting import collect, parity, small
from tests.envs import Counter, assert_transitions


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (lambda env: gym.wrappers.TimeLimit(env, 9), {"num_collectors": 1}),
        (lambda env: env, {"envs_per_collector": 1}),
        (lambda env: gym.vector.SyncVectorEnv([lambda: env] * 2), {"num_collectors": 1}),
    ],
    ids=["wrappers", "two collectors", "in a vector env"],
)
async def test_one_env_is_never_stepped_as_two(wrap, options):
    env = Counter()
    with pytest.raises(hr.OptionError, match="same env"):
        await small(lambda: wrap(env), **options).start()


async def test_an_env_is_free_again_once_its_pipeline_has_closed():
    env = Counter()
    for _ in range(2):
        assert_transitions(await collect(lambda: env, num_collectors=1, envs_per_collector=1), 3)


async def test_envs_that_hold_the_same_env_are_pointed_out(caplog):
    model = Counter()

    def make():
        env = Counter()
        env.env = model
        return env

    assert_transitions(await collect(make, num_collectors=1), 3)
    assert caplog.text.count("hold the same env") == 1


async def test_a_wrapper_s_function_refers_to_its_own_copy_of_the_env():
    inner = Counter()
    assert_transitions(await collect(gym.wrappers.TransformReward(inner, lambda _: inner.time)), 3)


class Rebuilt(Counter, EzPickle):
    """Copied through its constructor, as MuJoCo's envs are. Each has a port of its own."""

    ports = iter(range(10**6))

    def __init__(self):
        Counter.__init__(self)
        EzPickle.__init__(self)
        self.port, self.lock, self.model = next(self.ports), threading.Lock(), Counter()

    def step(self, action):
        *results, _ = super().step(action)
        return *results, {"port": self.port, "bonus": self.bonus}


def changed():
    env = gym.wrappers.TimeLimit(Rebuilt(), 9)
    env.unwrapped.length, env.unwrapped.bonus = 5, np.array([1, 2])
    return env


async def test_an_env_that_is_rebuilt_keeps_what_was_set_on_it(caplog):
    rollout = await collect(changed(), recording=hr.Recording(info_keys=["port", "bonus"]))
    assert_transitions(rollout, 5)
    assert rollout["next", "info", "bonus"][:, 0].tolist() == [[1, 2]] * 4
    assert len(rollout["next", "info", "port"].unique()) == 4
    assert not caplog.records


async def test_a_change_that_a_copy_cannot_keep_is_named(caplog):
    env = changed()
    env.unwrapped.model.length = 7
    await collect(env)
    assert caplog.text.count("changed since in 'model'") == 1


async def test_real_envs_that_are_rebuilt_are_copied_without_a_word(caplog):
    import ale_py  # Here, as Ray's actors import this file too.
    from mpe2 import simple_spread_v4

    gym.register_envs(ale_py)
    atari, spread = gym.make("ALE/Pong-v5", obs_type="ram"), simple_spread_v4.parallel_env()
    atari.reset()
    spread.unwrapped.max_cycles = 2
    options = {"num_collectors": 1, "envs_per_collector": 1}
    assert (await collect(atari, **options))["observation"].any()
    assert (await collect(spread, **options))["next", "done"][0, 1::2].all()
    assert not caplog.records


async def test_an_env_that_cannot_be_copied_asks_for_a_factory():
    env = Counter()
    env.lock = threading.Lock()
    with pytest.raises(hr.OptionError, match="Pass a factory"):
        await small(env).start()


class Busy(Counter):
    """Runs loops, processes and autograd, in every method that a collector calls."""

    def __init__(self):
        super().__init__()
        self.loop = asyncio.new_event_loop()
        assert subprocess.run(["true"], check=True)
        self.work()

    def work(self):
        assert self.loop.run_until_complete(asyncio.sleep(0, "own")) == "own"
        assert asyncio.run(asyncio.sleep(0, "new")) == "new"
        torch.ones(1, requires_grad=True).sum().backward()

    def reset(self, *, seed=None, options=None):
        self.work()
        return super().reset(seed=seed)

    def step(self, action):
        self.work()
        return super().step(action)

    def close(self):
        self.work()
        self.loop.close()


class Legacy(Counter):
    def step(self, action):
        asyncio.get_event_loop().run_until_complete(asyncio.sleep(0))
        if self.episode == self.time == 0:
            child = multiprocessing.get_context("fork").Process(target=int)
            child.start()
            child.join()
        return super().step(action)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("env", [Busy, Legacy])
async def test_an_env_may_run_event_loops_processes_and_autograd(env, caplog):
    assert_transitions(await collect(env, policy=parity, max_restarts=0), 3)
    assert not caplog.records


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_envs_do_the_same_on_ray(ray_runtime):
    env = changed()
    rollout = await collect(
        [Busy, Legacy, lambda: env], runtime=ray_runtime, max_restarts=0, rollout_length=6
    )
    assert_transitions(rollout[:4], 3)
    assert_transitions(rollout[4:], 5)


def test_a_factory_s_annotations_are_not_evaluated():
    def make(context: "NotImported") -> "Neither":  # noqa: F821
        pass

    assert wants_context(make)
