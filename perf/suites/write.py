"""The time to write a lazy stack of 100 separate steps."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from perf import data, writes
from perf.benchmark import Plan, Row, Target
from perf.data import Workload
from perf.writes import Write


def rows(plan: Plan, held: ExitStack) -> Iterator[Row]:
    def contenders(work: Workload) -> dict:
        write = Write(partial(data.transitions, work.name, 100), work.rows)
        return {
            "bare-copy": partial(writes.bare_copy, write),
            "bare-stack": partial(writes.bare_stack, write),
            "headrace": partial(writes.headrace, write, "lazy"),
            "torchrl-lazy": partial(writes.torchrl, write, "lazy"),
            "torchrl-stacked": partial(writes.torchrl, write, "stacked"),
        }

    yield Row(
        "write-vector",
        "Write a lazy stack of 100 vector steps",
        contenders(data.vector(plan)),
        [Target("speed", "torchrl", 2, 4), Target("cost", "bare-stack")],
    )
    yield Row(
        "write-pixel",
        "Write a lazy stack of 100 pixel steps",
        contenders(data.pixel(plan)),
        [Target("cost", "bare-copy", 2, 1.2), Target("speed", "torchrl")],
        mode="smoke",
        stretch=0.25,
        repeat=4,
    )
