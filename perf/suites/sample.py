"""The time of one batch: uniform, prioritized, and of sequences."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from perf import buffers, data, prioritized, sequences
from perf.benchmark import Plan, Row, Target
from perf.data import Workload


def rows(plan: Plan, held: ExitStack) -> Iterator[Row]:
    def uniform(work: Workload) -> dict:
        places = {"smoke": ("local",), "quick": ("local", "shared", "ray")}
        return {
            "bare": partial(buffers.bare_gather, work),
            "headrace": partial(buffers.headrace_sample, work),
            "cpprb": partial(buffers.cpprb_sample, work),
            "flashbax": partial(buffers.flashbax_sample, work),
        } | {
            f"torchrl-{where}": partial(buffers.torchrl_sample, work, where)
            for where in places.get(plan.mode, ("local", "shared", "ray", "ray-gloo"))
        }

    vector, pixel = data.vector(plan), data.pixel(plan)
    yield Row(
        "sample-vector",
        "Sample 256 vector rows",
        uniform(vector),
        [
            Target("cost", "bare", 1.1, 0.7),
            Target("speed", "torchrl-ray", 25),
            Target("speed", "torchrl"),
            Target("speed", "cpprb"),
            Target("speed", "flashbax"),
        ],
        mode="smoke",
        stretch=0.25,
        repeat=4,
    )
    yield Row(
        "sample-pixel",
        "Sample 32 pixel rows",
        uniform(pixel),
        [
            Target("cost", "bare", 1.4, 1.1),
            Target("speed", "torchrl-ray"),
            Target("speed", "torchrl"),
            Target("cost", "cpprb", 1, 0.8),
            Target("speed", "flashbax"),
        ],
        stretch=0.25,
        repeat=4,
    )
    yield Row(
        "sample-prioritized",
        "Sample 256 vector rows by priority, and update them",
        {
            "bare": partial(prioritized.bare, vector),
            "headrace": partial(prioritized.headrace, vector),
            "cpprb": partial(prioritized.cpprb, vector),
            "torchrl-local": partial(prioritized.torchrl, vector),
        },
        [Target("speed", "cpprb", 1.5, 3), Target("speed", "torchrl"), Target("cost", "bare")],
    )
    yield Row(
        "sample-sequences",
        "Sample 16 sequences of 16 vector rows, while they are written",
        {
            "bare": partial(sequences.bare, vector),
            "headrace": partial(sequences.headrace, vector),
            "torchrl-uncached": partial(sequences.torchrl, vector, False),
            "torchrl-cached": partial(sequences.torchrl, vector, True),
        },
        [
            Target("cost", "bare", 3, 1.5),
            Target("speed", "torchrl-uncached"),
            Target("speed", "torchrl-cached"),
        ],
    )
