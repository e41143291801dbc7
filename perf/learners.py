"""One DQN learner on CartPole, fed in several ways. Each update is owed 32 new steps."""

import copy
import itertools
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

import headrace as hr
from perf.benchmark import Measure, check
from perf.collectors import start_pipeline
from perf.envs import CARTPOLE, ROLLOUT
from perf.timing import per_await, per_call, wait

TASK = replace(CARTPOLE, envs=32, collectors=1)
BATCH, SAMPLES_PER_INSERT, GAMMA = 256, 8, 0.99
PUBLISH_EVERY, TARGET_EVERY = 16, 256
KEYS = (
    "observation",
    "action",
    ("next", "reward"),
    ("next", "observation"),
    ("next", "terminated"),
)


class Learner:
    def __init__(self) -> None:
        self.policy, self.updates = TASK.policy(), 0
        self._target = copy.deepcopy(self.policy.layers)
        self._optimizer = torch.optim.Adam(self.policy.parameters(), 1e-3, fused=True)

    def update(self, *batch: torch.Tensor) -> None:
        """`batch` has a tensor for each of `KEYS`."""
        observation, action, reward, following, terminated = batch
        with torch.no_grad():
            target = reward + GAMMA * ~terminated * self._target(following).amax(-1, keepdim=True)
        chosen = self.policy.layers(observation).gather(-1, action[:, None])
        self._optimizer.zero_grad()
        torch.nn.functional.smooth_l1_loss(chosen, target).backward()
        self._optimizer.step()
        self.updates += 1
        if self.updates % TARGET_EVERY == 0:
            self._target.load_state_dict(self.policy.layers.state_dict())

    def learn(self, batch: TensorDictBase) -> bool:
        """Returns whether it is time to publish."""
        self.update(*(batch[key] for key in KEYS))
        return self.updates % PUBLISH_EVERY == 0


def _plain_batches(learner: Learner) -> Iterator[list[torch.Tensor]]:
    """Steps each env once, stores the steps in numpy arrays, and draws a batch."""
    same_step = gym.vector.AutoresetMode.SAME_STEP
    envs = gym.vector.SyncVectorEnv([TASK.make_env] * TASK.envs, autoreset_mode=same_step)
    forms = ((4,), np.float32), ((), np.int64), ((1,), np.float32), ((4,), np.float32), ((1,), bool)
    columns = [np.ones((TASK.capacity, *shape), dtype) for shape, dtype in forms]
    observation, draw = envs.reset(seed=0)[0], np.random.default_rng(0).integers
    for written in itertools.count(0, TASK.envs):
        with torch.inference_mode():
            action = learner.policy(torch.from_numpy(observation)).numpy()
        following, reward, terminated, truncated, info = envs.step(action)
        final = following.copy()
        for env in np.flatnonzero(terminated | truncated):
            final[env] = info["final_obs"][env]
        steps = observation, action, reward[:, None], final, terminated[:, None]
        for column, values in zip(columns, steps, strict=True):
            column[written % TASK.capacity :][: TASK.envs] = values
        observation, index = following, draw(min(written + TASK.envs, TASK.capacity), size=BATCH)
        yield [torch.from_numpy(column.take(index, 0)) for column in columns]


def fixed_batch(stack: ExitStack) -> Measure:
    """The learner's own speed, with the machine to itself."""
    learner = Learner()
    batch = TensorDict(dict(zip(KEYS, next(_plain_batches(learner)), strict=True)), [BATCH])
    return per_call(partial(learner.learn, batch))


def plain_loop(stack: ExitStack) -> Measure:
    """One process that collects and learns in turns."""
    learner = Learner()
    batches = _plain_batches(learner)
    return per_call(lambda: learner.update(*next(batches)))


def _pipeline(learner: Learner, stack: ExitStack, **options: bool) -> "hr.Pipeline":
    """Between its turns, the rate limit holds it still."""
    first = TASK.envs * ROLLOUT
    buffer = hr.ReplayBuffer(TASK.capacity, min_size=first, samples_per_insert=SAMPLES_PER_INSERT)
    pipeline = start_pipeline(TASK, stack, buffer=buffer, policy=learner.policy, **options)
    wait(pipeline.sample(1))
    return pipeline


def _steadily(measure: Measure, learner: Learner, pipeline: "hr.Pipeline") -> Measure:
    """First uses up the rollouts that were collected while the learner stood still."""

    def steady(seconds: float) -> float:
        backlog = learner.updates + 4 * ROLLOUT
        while learner.updates < backlog:
            measure(0)
        value, stats = measure(seconds), wait(pipeline.stats())
        owed = learner.updates * BATCH / SAMPLES_PER_INSERT
        check(abs(stats.buffer.inserted - owed) <= 3 * TASK.period, "the rate limit wasn't kept")
        check(stats.policy_version == learner.updates // PUBLISH_EVERY, "weights weren't published")
        return value

    return steady


def headrace(call: str, stack: ExitStack, **options: bool) -> Measure:
    """`call` is "batches", with its defaults, or "sample"."""
    learner = Learner()
    pipeline = _pipeline(learner, stack, **options)
    draw: Callable[[], Awaitable[TensorDictBase]] = partial(pipeline.sample, BATCH)
    if call == "batches":
        batches = pipeline.batches(BATCH)
        stack.callback(batches.close)
        draw = batches.__anext__

    async def step() -> None:
        if learner.learn(await draw()):
            await pipeline.update_policy(learner.policy)

    return _steadily(per_await(step), learner, pipeline)


def headrace_sync(stack: ExitStack) -> Measure:
    learner = Learner()
    pipeline = hr.sync.Pipeline.wrap(_pipeline(learner, stack))
    batches = pipeline.batches(BATCH)
    stack.callback(batches.close)

    def step() -> None:
        if learner.learn(next(batches)):
            pipeline.update_policy(learner.policy)

    return _steadily(per_call(step), learner, pipeline.asynchronous)
