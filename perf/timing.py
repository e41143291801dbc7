"""Turns a call, a coroutine or a counter that grows into a measure."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from perf.benchmark import Measure, check

T = TypeVar("T")

# The standard event loop, as a learner's script has it. One serves the whole run.
_runner = asyncio.Runner()


def wait(coroutine: Coroutine[Any, Any, T]) -> T:
    return _runner.run(coroutine)


def at_once(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that never waits. Entering a loop would take time from the collectors."""
    try:
        while True:
            check(coroutine.send(None) is None, "the coroutine had to wait")
    except StopIteration as end:
        return end.value


def per_call(call: Callable[..., object], prepare: Callable[[], object] | None = None) -> Measure:
    """Seconds a call. `prepare` runs before each, untimed, and its result is the argument."""

    def measure(seconds: float) -> float:
        calls, spent, deadline = 0, 0.0, time.perf_counter() + seconds
        while True:
            arguments = (prepare(),) if prepare else ()
            start = time.perf_counter()
            call(*arguments)
            end = time.perf_counter()
            calls, spent = calls + 1, spent + end - start
            if end >= deadline:
                return spent / calls

    return measure


def per_await(
    call: Callable[..., Awaitable[object]], prepare: Callable[[], Awaitable[object]] | None = None
) -> Measure:
    """`per_call` for coroutines, timed inside the event loop."""

    async def measure(seconds: float) -> float:
        calls, spent, deadline = 0, 0.0, time.perf_counter() + seconds
        while True:
            arguments = (await prepare(),) if prepare else ()
            start = time.perf_counter()
            await call(*arguments)
            end = time.perf_counter()
            calls, spent = calls + 1, spent + end - start
            if end >= deadline:
                return spent / calls

    return lambda seconds: wait(measure(seconds))


def per_step(
    running: Callable[[], AbstractContextManager[object]], count: Callable[[], int], period: int
) -> Measure:
    """Seconds a step of work that goes on in the background inside `running()`.

    `count` grows a rollout at a time. A window therefore opens when it grows, and closes after a
    whole number of periods, a period being one rollout from every collector.
    """

    def measure(seconds: float) -> float:
        interval = seconds / 200
        with running():
            time.sleep(seconds / 10)
            start, first = reach(count, count() + 1, interval)
            time.sleep(seconds / 2)
            periods = (count() - first) // period
            # About half the window has passed. Not polling for most of the rest spares the cores.
            if periods > 4:
                time.sleep(seconds / 2)
                periods = (count() - first) // period
            end, last = reach(count, first + (periods + 1) * period, interval)
        return (end - start) / (last - first)

    return measure


def reach(count: Callable[[], int], goal: int, interval: float = 0.02) -> tuple[float, int]:
    """Waits until `count()` is at least `goal`, and returns the time and the count."""
    deadline = time.perf_counter() + 120
    while (seen := count()) < goal:
        check(time.perf_counter() < deadline, f"stalled at {seen} of {goal} steps")
        time.sleep(interval)
    return time.perf_counter(), seen
