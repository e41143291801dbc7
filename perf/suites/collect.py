"""Steps stored a second, by 2 collectors."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from perf import collectors
from perf.benchmark import Plan, Row, Target, require
from perf.envs import CARTPOLE, CHEETAH, NATIVE_CARTPOLE, PONG, Task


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

    row = partial(Row, unit="rate", stretch=6, rounds=11 if plan.mode == "full" else 3)
    yield row(
        "collect-cartpole",
        "Collect CartPole, steps",
        contenders(CARTPOLE),
        [Target("speed", "bare", 0.75, 0.9), Target("speed", "torchrl", 4)],
        mode="smoke",
    )
    yield row(
        "collect-halfcheetah",
        "Collect HalfCheetah, steps",
        contenders(CHEETAH),
        [Target("speed", "bare", 0.85, 0.95), Target("speed", "torchrl")],
        needs=partial(require, "mujoco"),
    )
    yield row(
        "collect-pong",
        "Collect Pong, steps",
        contenders(PONG),
        [Target("speed", "bare", 0.9, 0.97), Target("speed", "torchrl")],
        needs=partial(require, "ale_py", "cv2"),
        mode="full",
        stretch=15,
        rounds=5,
    )
    yield row(
        "collect-native",
        "Collect native vector CartPole, 1,024 envs a collector, steps",
        contenders(NATIVE_CARTPOLE),
        [Target("speed", "bare", 0.5, 0.8), Target("speed", "torchrl")],
        stretch=15,  # Its rollouts are long, and a value needs a few dozen.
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
        [Target("speed", "bare", 0.4, 0.7), Target("speed", "torchrl", 20)],
    )
