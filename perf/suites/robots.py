"""Batches of camera frames and action chunks from a LeRobot dataset, beside `LeRobotDataset`.

LeRobot needs an older PyTorch, so it runs under `.venv-lerobot/bin/python`, or `$LEROBOT_PYTHON`.
"""

import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

from perf import lerobot_peer
from perf.benchmark import Measure, Plan, Row, Target, Unavailable, check, require
from perf.buffers import start_headrace
from perf.timing import per_await, wait

BATCH = 8  # LeRobot's default.
OFFSETS = {tuple(name.split(".")): steps for name, steps in lerobot_peer.OFFSETS.items()}
_PYTHON = Path(__file__).parents[2] / ".venv-lerobot/bin/python"


def _peer(*words: object, **options: object) -> "subprocess.Popen[str]":
    command = [os.environ.get("LEROBOT_PYTHON", _PYTHON), lerobot_peer.__file__, *map(str, words)]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    return subprocess.Popen(command, env=offline, text=True, **options)


def _needs() -> None:
    require("av", "pyarrow", "simplejpeg")
    if not Path(os.environ.get("LEROBOT_PYTHON", _PYTHON)).exists():
        raise Unavailable("LeRobot writes the dataset: make .venv-lerobot/installed")


def _headrace(dataset: Callable[[], Path], frames: int, stack: ExitStack) -> Measure:
    buffer = start_headrace(stack, frames, compress={("observation", "images"): "jpeg"})
    check(wait(buffer.load(dataset())) == frames, "frames were lost")
    sample = partial(buffer.sample, BATCH, offsets=OFFSETS)
    for _ in range(4):
        batch = wait(sample())
        states, actions = batch["observation", "state"].numpy(), batch["action"].numpy()
        for images in batch["observation", "images"].values():
            check(lerobot_peer.is_right(images.numpy(), states, actions), "a window is wrong")
    return per_await(sample)


def _lerobot(dataset: Callable[[], Path], backend: str, workers: int, stack: ExitStack) -> Measure:
    errors = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
    process = stack.enter_context(_peer("sample", dataset(), backend, workers, BATCH, **pipes))
    if not process.stdout.readline():
        errors.seek(0)
        printed = errors.read()
        if "libtorchcodec" in printed:
            raise Unavailable("torchcodec can't load FFmpeg's shared libraries")
        check(False, printed.strip().splitlines()[-1])

    def measure(seconds: float) -> float:
        print(seconds, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    return measure


def rows(plan: Plan, held: ExitStack) -> Iterator[Row]:
    frames, cores = plan.size(300, 20), len(os.sched_getaffinity(0))

    @cache
    def dataset() -> Path:
        folder = Path(held.enter_context(tempfile.TemporaryDirectory(dir=plan.output)), "arm")
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        printed = (process := _peer("write", folder, frames, **quiet)).communicate()[1]
        check(process.returncode == 0, f"LeRobot couldn't write the dataset: {printed[-300:]}")
        return folder

    yield Row(
        "robots-lerobot",
        f"{BATCH} items of 2 frames from 2 cameras of 480 x 640 and 16 actions",
        {
            "headrace": partial(_headrace, dataset, frames),
            "lerobot-torchcodec": partial(_lerobot, dataset, "torchcodec", 0),
            "lerobot-torchcodec-workers": partial(_lerobot, dataset, "torchcodec", cores),
            "lerobot-pyav-workers": partial(_lerobot, dataset, "pyav", cores),
        },
        [Target("speed", "lerobot", 5, 20)],
        mode="full",
        stretch=10,
        rounds=5,
        needs=_needs,
    )
