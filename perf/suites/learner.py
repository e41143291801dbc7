"""How busy a learner is kept."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from perf import buffers, data, learners
from perf.benchmark import Plan, Row, Target


def rows(plan: Plan, held: ExitStack) -> Iterator[Row]:
    yield Row(
        "learner-dqn",
        "Updates of a DQN learner, with 32 new CartPole steps for each",
        {
            "fixed-batch": learners.fixed_batch,
            "plain-loop": learners.plain_loop,
            "headrace": partial(learners.headrace, "batches"),
            "headrace-sync": learners.headrace_sync,
            "headrace-sample": partial(learners.headrace, "sample"),
            "headrace-repeatable": partial(learners.headrace, "batches", repeatable=True),
        },
        [
            Target("speed", "fixed-batch", 0.85, 0.97),
            Target("speed", "plain-loop", 1.4, 1.7),
            Target("speed", "headrace-sample", 1),
            Target("speed", "fixed-batch", subject="headrace-sync"),
            Target("speed", "headrace-sample", 0.85, subject="headrace-repeatable"),
        ],
        unit="rate",
        stretch=4,
        repeat=2,
    )
    for work in data.vector(plan), data.pixel(plan):
        yield Row(
            f"learner-{work.name}-idle",
            f"Batches of {work.batch} {work.name} rows, for a learner that computes nothing",
            {
                "headrace": partial(buffers.headrace_batches, work),
                "headrace-sample": partial(buffers.headrace_sample, work),
            },
            [Target("speed", "headrace-sample")],
            mode="full",
        )
