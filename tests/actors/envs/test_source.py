"""Each env is a separate and faithful copy, and may do what it does under Gymnasium."""

import asyncio
import multiprocessing
import random
import subprocess
import sys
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


@pytest.mark.parametrize("name", ["env", "simulator"])
async def test_envs_that_hold_the_same_env_are_refused(name):
    shared = Counter()

    def make():
        env = Counter()
        setattr(env, name, shared)
        return env

    with pytest.raises(hr.OptionError, match="hold the same env"):
        await small(make, num_collectors=1).start()


async def test_a_wrapper_s_function_refers_to_its_own_copy_of_the_env():
    inner = Counter()
    assert_transitions(await collect(gym.wrappers.TransformReward(inner, lambda _: inner.time)), 3)


class Rebuilt(Counter, EzPickle):
    """Pickling would copy it through its constructor, as it does MuJoCo's envs."""

    def __init__(self):
        Counter.__init__(self)
        EzPickle.__init__(self)


def changed():
    env = gym.wrappers.TimeLimit(Rebuilt(), 9)
    env.unwrapped.length = 5
    return env


async def test_an_env_that_pickling_would_rebuild_keeps_what_was_set_on_it():
    assert_transitions(await collect(changed()), 5)


async def test_a_changed_mujoco_model_is_copied():
    env = gym.make("InvertedPendulum-v5")
    env.unwrapped.model.opt.gravity[2] = -1
    async with small(env, num_collectors=1) as pipe:
        assert [model.opt.gravity[2] for model in await pipe.call("model")] == [-1, -1]
        rollout = await anext(pipe.rollouts())
    assert not torch.equal(rollout["observation"][0], rollout["observation"][1])


async def test_an_atari_game_asks_for_a_factory_as_its_emulator_cannot_be_copied():
    import ale_py  # Here, as Ray's actors import this file too.

    gym.register_envs(ale_py)
    with pytest.raises(hr.OptionError, match=r"ALEInterface.*Pass a factory"):
        await small(gym.make("ALE/Pong-v5")).start()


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


class Drawn(Counter):
    def reset(self, **options):
        self.name = random.getrandbits(8) + np.random.randint(999) + int(torch.randint(2**30, ()))
        return super().reset()


@pytest.mark.slow
async def test_an_env_that_draws_from_global_generators_repeats_on_ray(ray_runtime):
    options = {"runtime": ray_runtime, "num_collectors": 1, "seed": 3}
    first, again = [(await collect(Drawn, **options))["observation"] for _ in range(2)]
    assert torch.equal(first, again)


def test_pytorch_is_seeded_also_if_only_the_env_imports_it():
    program = (
        "import sys; from headrace.actors.envs.env_set import _seed_process; _seed_process(7);"
        "assert 'torch' not in sys.modules; import torch; assert torch.initial_seed() == 7"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_factory_s_annotations_are_not_evaluated():
    def make(context: "NotImported") -> "Neither":  # noqa: F821
        pass

    assert wants_context(make)
