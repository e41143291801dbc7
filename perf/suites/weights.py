"""New weights' round trip: publish them, and get back a step that 2 collectors took with them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

import headrace as hr
from perf import machine
from perf.benchmark import Measure, Plan, Row, Target, check, require
from perf.collectors import start_pipeline, torchrl_env, torchrl_policy
from perf.envs import CARTPOLE, MLP
from perf.timing import per_await, per_call, wait

# As many parameters as the DQN net, 6.6 MB, on an env whose step costs next to nothing.
TASK = replace(CARTPOLE, make_net=partial(MLP, 4, 2, True, width=1280), envs=1)


def _switcher(net: nn.Module) -> Callable[[], int]:
    """Each call makes the net choose the other action whatever it sees, and returns that action."""
    bias = list(net.parameters())[-1].data
    bias.copy_(torch.tensor([1e3, -1e3]))
    return lambda: int(bias.neg_().argmax())


def _check(steps: TensorDictBase, action: int) -> None:
    check(steps["action"].flatten().tolist() == [action] * 2, "a step was taken with old weights")


def _bare(stack: ExitStack) -> Measure:
    source, target, observation = TASK.policy(), TASK.policy(), torch.zeros(1, 4)
    pairs = [
        (a.data, b.data) for a, b in zip(target.parameters(), source.parameters(), strict=True)
    ]

    def round_trip(action: int) -> None:
        for old, new in pairs:
            old.copy_(new)
        with torch.inference_mode():
            check(target(observation).item() == action, "the copy has old weights")

    return per_call(round_trip, _switcher(source))


def _headrace(stack: ExitStack, **options: Any) -> Measure:
    net = TASK.policy()
    switch = _switcher(net)
    pipeline = start_pipeline(
        TASK, stack, buffer=None, rollout_length=1, max_policy_lag=0, **options
    )
    rollouts = pipeline.rollouts()
    stack.callback(lambda: wait(rollouts.aclose()))

    async def skip_first() -> None:
        await anext(rollouts)

    async def round_trip() -> None:
        action = switch()
        await pipeline.update_policy(net)
        _check(await anext(rollouts), action)

    wait(skip_first())
    return per_await(round_trip)


def _torchrl(on_ray: bool, stack: ExitStack) -> Measure:
    require("torchrl")
    from torchrl.collectors import MultiSyncCollector
    from torchrl.collectors.distributed import RayCollector

    policy, envs = torchrl_policy(TASK), [partial(torchrl_env, TASK, single=True)] * 2
    switch = _switcher(policy)
    if on_ray:
        machine.require_no_network()
        options = {"sync": True, "total_frames": 10**12, "remote_configs": {"num_cpus": 0}}
        collector = RayCollector(envs, policy, frames_per_batch=2, **options)
    else:
        collector = MultiSyncCollector(envs, policy, frames_per_batch=2, num_threads=1)
    stack.callback(collector.shutdown)
    rollouts = iter(collector)

    def round_trip() -> None:
        action = switch()
        collector.update_policy_weights_()
        _check(next(rollouts), action)

    return per_call(round_trip)


def rows(plan: Plan, held: ExitStack) -> Iterator[Row]:
    slow_to_start = {
        "headrace-onnx": partial(_headrace, acting=hr.Acting(compile="onnx")),
        "torchrl-ray": partial(_torchrl, True),
    }
    yield Row(
        "weights-round-trip",
        "Publish 6.6 MB of weights and get a step taken with them",
        {"bare": _bare, "headrace": _headrace, "torchrl-processes": partial(_torchrl, False)}
        | (slow_to_start if plan.mode == "full" else {}),
        [
            Target("speed", "torchrl-processes"),
            Target("speed", "torchrl-ray"),
            Target("cost", "headrace", subject="headrace-onnx"),
        ],
    )
