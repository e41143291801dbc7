"""The learner as the consumer: collectors' queue slots become what `rollouts()` hands out."""

import asyncio
import itertools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from tensordict import LazyStackedTensorDict, TensorDictBase

from headrace.actors.collect.rollout import HIDDEN
from headrace.actors.transport.queue import QueueAddress, Receiver, Slot
from headrace.control.routing import Consumer
from headrace.storage import tensordicts
from headrace.storage.errors import SchemaError
from headrace.storage.schema import Arrays, Schema
from headrace.storage.threads import QUICK_BYTES, in_thread


class LearnerConsumer(Consumer):
    """Holds rollouts for `take`, which any thread may call. `in_rounds` joins one from each."""

    def __init__(
        self, node: str, arrived: Callable[[], None], writers: int, *, in_rounds: bool
    ) -> None:
        self.positions: dict[int, int] = {}
        self.taken = self._gone_steps = 0
        self._offsets: dict[int, int] = {}
        self._node, self._arrived, self._in_rounds = node, arrived, in_rounds
        self._loop = asyncio.get_running_loop()
        self._receivers: dict[int, Receiver] = {}
        self._lent: list[tuple[Receiver, Slot]] = []
        self._lock = threading.Lock()
        self.writers = writers

    async def new_writers(self, count: int) -> range:
        self.writers += count
        return range(self.writers - count + 1, self.writers + 1)

    async def connect(self, writer: int, source: QueueAddress) -> int:
        receiver = source.connect(self._node)
        receiver.arrived = self._arrived
        position = await self.disconnect(writer)
        with self._lock:
            self._receivers[writer], self.positions[writer] = receiver, position
            self._offsets.setdefault(writer, min(map(self._turn, self._offsets), default=0))
        return position

    async def disconnect(self, writer: int) -> int:
        with self._lock:
            if receiver := self._receivers.get(writer):
                receiver.close()
                receiver.items.clear()
            return self.positions.get(writer, 0)

    def forget(self, writer: int) -> None:
        with self._lock:
            self._receivers.pop(writer, None)
            self._offsets.pop(writer, None)
            self._gone_steps += self.positions.pop(writer, 0)

    @property
    def held_up(self) -> bool:
        return True

    @property
    def steps(self) -> int:
        with self._lock:
            return self._gone_steps + sum(self.positions.values())

    def _turn(self, writer: int) -> int:
        """The lowest goes next. A later collector begins level with the others."""
        return self.positions[writer] + self._offsets[writer]

    def give_back(self) -> None:
        """End the loan of the last lazy rollout."""
        with self._lock:
            loans, self._lent = self._lent, []
        for receiver, item in loans:
            self._loop.call_soon_threadsafe(receiver.release, item)

    async def take(self, *, lazy: bool) -> TensorDictBase | None:
        """The next rollout, or None if there is none yet. A cancelled call has taken nothing."""
        while True:
            with self._lock:
                if not (chosen := self._next()):
                    return None
                taken, items = self.taken, [receiver.items[0] for receiver in chosen.values()]
                empty = any(0 in item.shape for item in items)  # No lazy stack has no members.
                form = lent if lazy and not empty else copied
                if _is_quick(items, lazy):
                    rollout: TensorDictBase = form(items)
                    self._lend(chosen)
                    break
            rollout = await in_thread(form, items)
            with self._lock:  # Another caller may have taken them, or a collector been replaced.
                if taken == self.taken and all(receiver.items for receiver in chosen.values()):
                    self._lend(chosen)
                    break
        if not lazy:
            self.give_back()
        return rollout

    def _next(self) -> dict[int, Receiver]:
        """The collectors whose first slots make the next rollout."""
        ready = [index for index, receiver in sorted(self._receivers.items()) if receiver.items]
        if not ready or (self._in_rounds and len(ready) < len(self._receivers)):
            return {}
        chosen = ready if self._in_rounds else [min(ready, key=self._turn)]
        return {index: self._receivers[index] for index in chosen}

    def _lend(self, chosen: dict[int, Receiver]) -> None:
        for index, receiver in chosen.items():
            self._lent.append((receiver, item := receiver.items.popleft()))
            self.positions[index] = item.note.position
        self.taken += 1

    async def close(self) -> None:
        with self._lock:
            for receiver in self._receivers.values():
                receiver.close()
                receiver.items.clear()
            self._receivers, self._lent = {}, []


def _by_env(item: Slot) -> tuple[Arrays, Schema, tuple[int, ...]]:
    """Views of a slot with envs first, as users see it."""
    schema = {key: field for key, field in item.schema.items() if key not in HIDDEN}
    if not item.note.time_major:
        return item.arrays, schema, item.shape
    return {key: item.arrays[key].swapaxes(0, 1) for key in schema}, schema, item.shape[::-1]


def _nested(arrays: Arrays, schema: Schema, shape: tuple[int, ...]) -> Any:
    return tensordicts.from_arrays(arrays, schema, shape)


def _is_quick(items: list[Slot], lazy: bool) -> bool:
    """Whether their rollout may be made on an event loop. Lending a slot again copies nothing."""
    new = [item for item in items if not lazy or item.cache is None]
    return sum([array.nbytes for item in new for array in item.arrays.values()]) <= QUICK_BYTES


def copied(items: list[Slot]) -> Any:
    blocks, schemas, shapes = zip(*map(_by_env, items), strict=True)
    for schema, shape in zip(schemas[1:], shapes[1:], strict=True):
        if schema != schemas[0] or shape[1:] != shapes[0][1:]:
            raise SchemaError(
                "The collectors' rollouts differ in keys or shapes, so can't be joined."
            )
    shape = (sum(shape[0] for shape in shapes), *shapes[0][1:])
    arrays = {key: np.empty(shape + field.shape, field.numpy) for key, field in schemas[0].items()}
    for key, array in arrays.items():
        np.concatenate([block[key] for block in blocks], out=array)
    return _nested(arrays, schemas[0], shape)


def lent(items: list[Slot]) -> Any:
    """A lazy stack over the slots' own memory: of steps, or of envs for several collectors."""
    stack_dim = int(len(items) == 1 and len(items[0].shape) == 2)
    for item in items:
        if item.cache is None:  # Once a slot: building one takes longer than copying would.
            arrays, schema, shape = _by_env(item)
            arrays = {key: np.require(arrays[key], requirements="W") for key in schema}
            members = _nested(arrays, schema, shape).unbind(stack_dim)
            item.cache = LazyStackedTensorDict(*members, stack_dim=stack_dim).lock_()
    if len(items) == 1:
        return items[0].cache
    return LazyStackedTensorDict(*itertools.chain(*(item.cache.tensordicts for item in items)))
