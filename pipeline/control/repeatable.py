"""The consumer behind `repeatable=True`: the learner's own calls move collection on.

Invariant: what a learner gets depends only on its earlier calls, never on timing. Collectors work
in rounds of one rollout each. They act on a store of their own, which takes the published weights
only between two rounds. A round begins when the learner first needs the one before, so collecting
still overlaps learning. A rollout enters the buffer only when a sample can't be drawn without it,
in the order of the collectors.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable

from tensordict import TensorDictBase

from headrace.actors.policy.weights import ROUNDS, WeightStore
from headrace.actors.replay.client import Client
from headrace.actors.replay.shard import RolloutConsumer
from headrace.actors.replay.state import Resumption
from headrace.actors.runtime.deadline import Deadline
from headrace.actors.transport.queue import Receiver
from headrace.control.rollouts import LearnerConsumer, RolloutForm
from headrace.control.routing import BufferConsumer, Placed, env_shards
from headrace.storage.errors import OptionError
from headrace.storage.schema import Schema

WaitUntil = Callable[[Callable[[], object], Deadline], Awaitable[bool]]
"""Waits for a condition. Returns False if the run finishes first, and raises if it fails."""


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
