"""The learner's process as the consumer: of `rollouts()`, and of every repeatable run.

Invariant, with `repeatable=True`: what a learner gets depends only on its earlier calls, never on
timing. Collectors work in rounds of one rollout each. They act on a store of their own, which takes
the published weights only between two rounds. A round begins when the learner first needs the one
before, so collecting still overlaps learning. A rollout enters the buffer only when a sample can't
be drawn without it, in the order of the collectors.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from tensordict import TensorDictBase

from headrace.actors.policy.weights import ROUNDS, WeightStore
from headrace.actors.replay.client import Client
from headrace.actors.replay.shard import RolloutConsumer
from headrace.actors.replay.state import Resumption
from headrace.actors.runtime.deadline import Deadline
from headrace.actors.transport.queue import QueueAddress, Receiver, Slot
from headrace.control.routing import BufferConsumer, Consumer, Placed, env_shards
from headrace.rollouts import RolloutForm, is_quick, rollout_of
from headrace.storage.errors import OptionError
from headrace.storage.recycling import Recycler
from headrace.storage.schema import Schema
from headrace.storage.threads import in_thread

WaitUntil = Callable[[Callable[[], object], Deadline], Awaitable[bool]]
"""Waits for a condition. Returns False if the run finishes first, and raises if it fails."""


class LearnerConsumer(Consumer):
    """Holds rollouts for `take`, which any thread may call. `in_rounds` joins one from each."""

    def __init__(
        self, node: str, arrived: Callable[[], None], writers: int, *, in_rounds: bool
    ) -> None:
        self.positions: dict[int, int] = {}
        self.taken = self._gone_steps = 0
        self._ended: set[int] = set()  # The writers whose last rollouts have been taken.
        self._offsets: dict[int, int] = {}
        self._node, self._arrived, self._in_rounds = node, arrived, in_rounds
        self._loop = asyncio.get_running_loop()
        self._receivers: dict[int, Receiver] = {}
        self._lent: list[tuple[Receiver, Slot]] = []
        self._lock, self._recycler = threading.Lock(), Recycler()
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

    def give_back(self, reply: Any = None) -> None:
        """End the loan of the last lazy rollout."""
        with self._lock:
            loans, self._lent = self._lent, []
        for receiver, item in loans:
            self._loop.call_soon_threadsafe(receiver.release, item, reply)

    async def take(self, form: RolloutForm) -> TensorDictBase | None:
        """The next rollout, or None if there is none yet. A cancelled call has taken nothing."""
        while True:
            with self._lock:
                if not (chosen := self._next()):
                    return None
                taken, items = self.taken, [receiver.items[0] for receiver in chosen.values()]
                make = partial(rollout_of, items, form, self._recycler)
                if is_quick(items, form):
                    rollout: TensorDictBase = make()
                    self._lend_all(chosen)
                    break
            rollout = await in_thread(make)
            with self._lock:  # Another caller may have taken them, or a collector been replaced.
                if taken == self.taken and all(receiver.items for receiver in chosen.values()):
                    self._lend_all(chosen)
                    break
        if not form.lazy:
            self.give_back()
        return rollout

    def _awaited(self) -> dict[int, Receiver]:
        """The collectors that have a part in the next round."""
        return {w: receiver for w, receiver in self._receivers.items() if w not in self._ended}

    def _next(self) -> dict[int, Receiver]:
        """The collectors whose first slots make the next rollout."""
        ready = [index for index, receiver in sorted(self._receivers.items()) if receiver.items]
        if not ready or (self._in_rounds and len(ready) < len(self._awaited())):
            return {}
        chosen = ready if self._in_rounds else [min(ready, key=self._turn)]
        return {index: self._receivers[index] for index in chosen}

    def _lend_all(self, chosen: dict[int, Receiver]) -> None:
        for writer, receiver in chosen.items():
            self._lend(writer, receiver)
        self.taken += 1

    def _lend(self, writer: int, receiver: Receiver) -> None:
        self._lent.append((receiver, item := receiver.items.popleft()))
        self.positions[writer] = item.note.position
        if item.note.last and self._in_rounds:
            self._ended.add(writer)

    async def close(self) -> None:
        with self._lock:
            for receiver in self._receivers.values():
                receiver.close()
                receiver.items.clear()
            self._receivers, self._lent, self._recycler = {}, [], Recycler()


class RoundConsumer(LearnerConsumer):
    """Hands whole rounds to `rollouts()`.

    Args:
        published: The store that the learner publishes to.
        acting: The store that the collectors act on.
        overlap: Whether a round is collected while the learner works on the one before.
    """

    def __init__(
        self,
        node: str,
        arrived: Callable[[], None],
        writers: int,
        published: WeightStore,
        acting: WeightStore,
        *,
        overlap: bool,
    ) -> None:
        super().__init__(node, arrived, writers, in_rounds=True)
        self._published, self._acting, self._overlap = published, acting, overlap
        self._begun, self._version = 0, -1
        self._unstored = deque[int]()  # The writers whose rollouts of the last round are left.
        self._begin_round()

    def _begin_round(self) -> None:
        """Let the collectors go on, if the learner has had all their rounds."""
        with self._lock:
            if self._begun == self.taken:
                self._version, weights = self._published.copy(self._version)
                self._acting.publish(weights, self._version)
                self._begun += 1
                self._acting.set(ROUNDS, self._begun)

    async def take(self, form: RolloutForm) -> TensorDictBase | None:
        self._begin_round()
        rollout = await super().take(form)
        if self._overlap:
            self._begin_round()
        return rollout

    def is_between_rounds(self) -> bool:
        """Whether no env steps until the learner next needs a round."""
        with self._lock:
            return self._begun == self.taken or all(
                len(receiver.items) > (writer in self._unstored)
                or any(slot.note.last for slot in receiver.items)
                for writer, receiver in self._awaited().items()
            )


class RoundBufferConsumer(RoundConsumer):
    """Stores the rounds in a buffer, from within the samples of its `client`."""

    def __init__(
        self,
        node: str,
        client: Client,
        seed: int | None,
        arrived: Callable[[], None],
        wait_until: WaitUntil,
        published: WeightStore,
        acting: WeightStore,
    ) -> None:
        elsewhere = any(place.node != node for place in client.directory.places)
        if seed is None or elsewhere or client.refill:
            raise OptionError(
                "repeatable=True needs a buffer that has a seed, has all its shards on this "
                "machine, and is filled by this pipeline alone."
            )
        super().__init__(node, arrived, 0, published, acting, overlap=True)
        self._client, self._seed, self._wait_until = client, seed, wait_until
        self._buffer = BufferConsumer(client)
        self._shard_writers: dict[int, RolloutConsumer] = {}
        self._storing = threading.Lock()
        client.refill = self._refill

    async def new_writers(self, count: int) -> range:
        return await self._buffer.new_writers(count)

    def check(self) -> None:
        self._buffer.check()

    async def expect(self, schema: Schema) -> None:
        await self._buffer.expect(schema)

    def place(self, placed: Placed) -> None:
        if not self._shard_writers:
            collectors = [(self._node, envs) for _, envs in placed.values()]
            splits = env_shards(collectors, [self._node] * self._client.config.spec.shards)
            for index, writer in enumerate(placed):
                own = tuple(splits[index]) if splits else None
                began = Resumption(0, own)
                self._shard_writers[writer] = RolloutConsumer(self._client, 0, writer, own, began)

    async def _refill(self, deadline: Deadline) -> bool:
        """Store the next rollout. Returns False if none is left, or another task is doing so."""
        if not self._storing.acquire(blocking=False):
            return False
        try:
            if not self._unstored:
                await asyncio.sleep(0)
                if not await self._wait_until(self._open_round, deadline):
                    return False
            await self._store(self._unstored[0], self._receivers[self._unstored[0]])
            return True
        finally:
            self._storing.release()

    def _open_round(self) -> bool:
        """If a whole round has come, queue it for the buffer, and begin the next."""
        with self._lock:
            self._unstored += self._next()
            self.taken += bool(self._unstored)
        self._begin_round()
        return bool(self._unstored)

    async def _store(self, writer: int, receiver: Receiver) -> None:
        client, stored = self._client, False
        before = self._inserted()
        try:
            await self._shard_writers[writer].store(receiver.items[0])
            stored = True
        finally:
            if stored or self._inserted() != before:  # A cancelled write may have run to its end.
                with self._lock:
                    self._lend(writer, receiver)
                    self._unstored.popleft()
                self.give_back(reply=True)
                # Samples that timed out, or were cancelled, have used up random numbers.
                client.seeds.seed(f"{self._seed}/{self._inserted()}")

    def _inserted(self) -> int:
        return self._client.counts(self._client.statuses())["inserted"]

    async def close(self) -> None:
        self._client.refill = None
        await super().close()
