"""Writing separate steps into a ring that is already full, in each library."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from tensordict import TensorDictBase, lazy_stack

from perf.benchmark import Measure, check
from perf.buffers import start_headrace, start_torchrl
from perf.data import REWARD, check_draws, columns_of
from perf.timing import per_await, per_call, wait


@dataclass(frozen=True)
class Write:
    """One write's rows, the ring's capacity, and the key that holds a row's number."""

    make_rows: Callable[[], TensorDictBase]
    capacity: int
    number: object = REWARD

    @cached_property
    def dense(self) -> TensorDictBase:
        return self.make_rows()

    @cached_property
    def steps(self) -> list[TensorDictBase]:
        return [step.clone() for step in self.dense.unbind(0)]

    def argument(self, form: str) -> TensorDictBase:
        """A lazy stack is new each time, so that nobody can remember it from the last write."""
        return lazy_stack(self.steps) if form == "lazy" else self.dense

    def blanks(self) -> list[TensorDictBase]:
        """Zeros that fill the ring, so that no timed write is the first to touch its memory."""
        block = self.dense[0].apply(torch.zeros_like).expand(self.capacity // 4).contiguous()
        return [block] * 4

    def check(self, sample: Callable[[int], TensorDictBase]) -> None:
        check_draws(lambda: sample(32), self.dense, 32, number=self.number)


def _ring(write: Write) -> tuple[dict[object, np.ndarray], range]:
    ring = {
        key: np.ones((write.capacity, *column.shape[1:]), column.dtype)
        for key, column in columns_of(write.dense).items()
    }
    return ring, range(0, write.capacity, len(write.dense))


def _check_ring(write: Write, ring: dict[object, np.ndarray]) -> None:
    for key, column in columns_of(write.dense).items():
        check(np.array_equal(ring[key][: len(column)], column), f"{key} was not written")


def bare_stack(write: Write, stack: ExitStack) -> Measure:
    """One `torch.stack(out=)` a leaf, from lists of leaves made beforehand."""
    ring, starts = _ring(write)
    pairs = [(torch.from_numpy(ring[key]), [step[key] for step in write.steps]) for key in ring]
    upcoming = itertools.cycle(starts)

    def run() -> None:
        start = next(upcoming)
        for column, leaves in pairs:
            torch.stack(leaves, out=column[start : start + starts.step])

    run()
    _check_ring(write, ring)
    return per_call(run)


def bare_copy(write: Write, stack: ExitStack) -> Measure:
    """One plain copy a leaf, from rows that lie side by side."""
    ring, starts = _ring(write)
    pairs = [(ring[key], column) for key, column in columns_of(write.dense).items()]
    upcoming = itertools.cycle(starts)

    def run() -> None:
        start = next(upcoming)
        for column, rows in pairs:
            column[start : start + starts.step] = rows

    run()
    _check_ring(write, ring)
    return per_call(run)


def headrace(write: Write, form: str, stack: ExitStack) -> Measure:
    buffer = start_headrace(stack, write.capacity)
    wait(buffer.extend(write.argument(form)))
    write.check(lambda size: wait(buffer.sample(size)))
    for block in write.blanks():
        wait(buffer.extend(block))

    async def argument() -> TensorDictBase:
        return write.argument(form)

    return per_await(buffer.extend, argument)


def torchrl(write: Write, form: str, stack: ExitStack) -> Measure:
    """The form "stacked" makes the steps dense first, which is faster than its lazy write."""
    buffer = start_torchrl(stack, "local", write.capacity)

    def extend(rows: TensorDictBase) -> None:
        buffer.extend(torch.stack(write.steps) if form == "stacked" else rows)

    extend(write.argument(form))
    write.check(buffer.sample)
    for block in write.blanks():
        buffer.extend(block)
    return per_call(extend, lambda: write.argument(form))
