"""The time to save 2 GB. A save syncs its file, so the plain write does too."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from perf import data
from perf.benchmark import Measure, Plan, Row, Target, check
from perf.buffers import fill_headrace
from perf.data import Workload, check_draws, columns_of
from perf.timing import per_await, per_call, wait

# 36,000 pixel rows are 2.03 GB.
REPEATS = 9


def _scratch_file(plan: Plan, stack: ExitStack) -> Path:
    """On the output folder's disk: the system's temporary folder may be memory."""
    return Path(stack.enter_context(tempfile.TemporaryDirectory(dir=plan.output)), "checkpoint")


def _remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    os.sync()


def _plain(plan: Plan, work: Workload, stack: ExitStack) -> Measure:
    path = _scratch_file(plan, stack)
    arrays = [column.copy() for column in columns_of(work.data).values() for _ in range(REPEATS)]

    def write(_: object) -> None:
        with path.open("wb") as file:
            file.writelines(arrays)
            file.flush()
            os.fsync(file.fileno())

    write(None)
    check(path.stat().st_size == work.data.bytes() * REPEATS, "the file is short")
    return per_call(write, partial(_remove, path))


def _headrace(plan: Plan, work: Workload, stack: ExitStack) -> Measure:
    path = _scratch_file(plan, stack)
    buffer = fill_headrace(stack, work.data, REPEATS)
    wait(buffer.save(path))
    wait(buffer.clear())
    wait(buffer.restore(path))
    check(wait(buffer.stats()).size == work.rows * REPEATS, "rows were lost")
    check_draws(lambda: wait(buffer.sample(work.batch)), work.data, work.batch)

    async def remove() -> None:
        _remove(path)

    return per_await(lambda _: buffer.save(path), remove)


def rows(plan: Plan, held: ExitStack) -> Iterator[Row]:
    work = Workload("pixel", plan.size(4_000, 200), data.pixel(plan).batch)
    yield Row(
        "checkpoint-save",
        "Save a 2 GB buffer",
        {"plain-write": partial(_plain, plan, work), "headrace": partial(_headrace, plan, work)},
        [Target("cost", "plain-write", 2)],
        mode="full",
        stretch=0,
        rounds=3,
    )
