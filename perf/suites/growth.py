"""What ten times the rows add to the time of a sample, for each sampler."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import headrace as hr
from perf import buffers, data, machine
from perf.benchmark import Plan, Row, Target


def rows(plan: Plan, held: ExitStack) -> Iterator[Row]:
    work = data.vector(plan)
    samplers = {
        "uniform": hr.Uniform(),
        "prioritized": hr.Prioritized(0.6, 0.4),
        "without-replacement": hr.WithoutReplacement(),
    }
    for name, sampler in samplers.items():
        sample = partial(buffers.headrace_sample, work, sampler=sampler)
        yield Row(
            f"growth-{name}",
            f"Sample 256 of 1,000,000 and of 10,000,000 vector rows, {name}",
            {"headrace-small": sample, "headrace-large": partial(sample, repeats=10)},
            [Target("cost", "headrace-small", 2, subject="headrace-large")],
            mode="quick" if name == "uniform" else "full",
            needs=partial(machine.require_memory, work.rows * 3000),
        )
