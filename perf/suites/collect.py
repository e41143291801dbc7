"""Steps stored a second, by 2 collectors."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from perf import collectors
from perf.benchmark import Plan, Row, Target, require
from perf.envs import (
    ALE_PONG,
    CARTPOLE,
    CHEETAH,
    ENVPOOL_PONG,
    NATIVE_CARTPOLE,
    PONG,
    WAITING,
    Task,
)


def rows(plan: Plan, held: ExitStack) -> Iterator[Row]:
    def contenders(task: Task) -> dict:
        own = {
            "bare": partial(collectors.bare, task),
            "headrace": partial(collectors.headrace, task),
        }
        peers = {"torchrl-processes": partial(collectors.torchrl_processes, task)}
        # Starting TorchRL's Ray actors takes longer than the rest of a quick row.
        if plan.mode == "full" and not task.native:
            peers["torchrl-ray"] = partial(collectors.torchrl_ray, task)
        return own if plan.mode == "smoke" else own | peers

    def with_onnx(task: Task) -> dict:
        both = {
            "onnx-bare": partial(collectors.bare_onnx, task),
            "headrace-onnx": partial(collectors.headrace_onnx, task),
        }
        return contenders(task) | ({} if plan.mode == "smoke" else both)

    def onnx_targets(must: float, goal: float) -> list[Target]:
        speed = partial(Target, "speed", subject="headrace-onnx")
        return [] if plan.mode == "smoke" else [speed("bare", must, goal), speed("onnx-bare")]

    row = partial(Row, unit="rate", stretch=5, rounds=5 if plan.mode == "full" else 3)
    pong_row = partial(row, mode="full", stretch=10, rounds=3)
    yield row(
        "collect-cartpole",
        "Collect CartPole, steps",
        with_onnx(CARTPOLE),
        [
            Target("speed", "bare", 0.85, 0.95),
            Target("speed", "torchrl", 4),
            *onnx_targets(1.05, 1.25),
        ],
        mode="smoke",
    )
    yield row(
        "collect-halfcheetah",
        "Collect HalfCheetah, steps",
        contenders(CHEETAH),
        [Target("speed", "bare", 0.85, 0.95), Target("speed", "torchrl")],
        needs=partial(require, "mujoco"),
    )
    yield pong_row(
        "collect-pong",
        "Collect Pong, steps",
        with_onnx(PONG),
        [Target("speed", "bare", 0.9, 0.97), Target("speed", "torchrl"), *onnx_targets(1.15, 1.4)],
        needs=partial(require, "ale_py", "cv2"),
    )
    for name, title, task, package in (
        ("envpool", "EnvPool", ENVPOOL_PONG, "envpool"),
        ("ale", "ALE's vector env", ALE_PONG, "ale_py"),
    ):
        yield pong_row(
            f"collect-pong-{name}",
            f"Collect Pong from {title}, steps",
            {
                "bare": partial(collectors.bare, task),
                "headrace": partial(collectors.headrace, task),
            },
            [Target("speed", "bare")],
            needs=partial(require, package),
        )
    yield row(
        "collect-native",
        "Collect native vector CartPole, 1,024 envs a collector, steps",
        with_onnx(NATIVE_CARTPOLE),
        [Target("speed", "bare", 0.75, 0.9), Target("speed", "torchrl"), *onnx_targets(0.9, 1.25)],
        stretch=8,  # Its rollouts are long, and a value needs a few dozen.
    )
    yield row(
        "collect-waiting",
        "Collect from 64 envs that wait, in one collector, steps",
        {
            "bare": partial(collectors.free, WAITING),
            "headrace": partial(collectors.headrace, WAITING),
        },
        [Target("speed", "bare", 0.85, 0.97)],
        stretch=10,
    )
    yield row(
        "collect-central",
        "Collect CartPole with central inference, steps",
        {
            "bare": partial(collectors.bare, CARTPOLE),
            "headrace": partial(collectors.headrace, CARTPOLE, inference="central"),
            "torchrl-threads": partial(collectors.torchrl_central, CARTPOLE, "threading"),
            "torchrl-processes": partial(collectors.torchrl_central, CARTPOLE, "multiprocessing"),
        },
        [Target("speed", "bare", 0.65, 0.85), Target("speed", "torchrl", 20)],
    )
