"""Who takes the collectors' rollouts, and how the learner's `rollouts()` does."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from headrace.actors.transport.queue import QueueAddress, Receiver, Slot
from headrace.storage.schema import Schema
from headrace.storage.threads import in_thread

if TYPE_CHECKING:
    from tensordict import TensorDictBase

Placed = dict[int, tuple[str, int]]
"""Each collector's node and number of envs, by its writer, in the order of the collectors."""


class Feed(ABC):
    """The consumer of a pipeline's rollouts. It knows each collector by its number as a writer."""

    @abstractmethod
    async def new_writers(self, count: int) -> range:
        """Numbers that no collector of this consumer has had."""

    def place(self, placed: Placed) -> None:  # noqa: B027
        """Note which collectors there are now."""

    @abstractmethod
    async def connect(self, writer: int, source: QueueAddress) -> int:
        """Take rollouts from `source`, in place of any before. Returns the steps taken so far."""

    @abstractmethod
    async def disconnect(self, writer: int) -> int:
        """Take no more of its rollouts. Returns the steps taken so far, as far as it knows."""

    @abstractmethod
    def forget(self, writer: int) -> None:
        """One that is disconnected will not come back."""

    @property
    @abstractmethod
    def held_up(self) -> bool:
        """Whether it is up to the learner when the next rollout is taken."""

    @property
    def homeless(self) -> bool:
        """Whether the consumer has lost its machines, and takes no rollout until it has another."""
        return False

    def check(self) -> None:  # noqa: B027
        """Raise if the consumer has failed for good."""

    async def moved(self) -> Collection[int]:
        """The writers that need to `follow`."""
        return ()

    async def follow(self, writer: int) -> None:  # noqa: B027
        """Connect the collector again if its consumer was replaced."""

    async def expect(self, schema: Schema) -> None:  # noqa: B027
        """Raise now if rows like these will be refused."""

    @abstractmethod
    async def close(self) -> None: ...


class LearnerFeed(Feed):
    """Holds rollouts for `take`, which any thread may call. `in_rounds` joins one from each."""

    def __init__(
        self, node: str, arrived: Callable[[], None], writers: int, *, in_rounds: bool
    ) -> None:
        self.positions: dict[int, int] = {}
        self.taken = self._gone_steps = 0
        self._head_starts: dict[int, int] = {}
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
            self._head_starts.setdefault(writer, min(map(self._turn, self._head_starts), default=0))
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
            self._head_starts.pop(writer, None)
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
        return self.positions[writer] + self._head_starts[writer]

    def give_back(self) -> None:
        """End the loan of the last lazy rollout."""
        with self._lock:
            lent, self._lent = self._lent, []
        for receiver, item in lent:
            self._loop.call_soon_threadsafe(receiver.release, item)

    async def take(self, *, lazy: bool) -> "TensorDictBase | None":
        """The next rollout, or None if there is none yet. A cancelled call has taken nothing."""
        from headrace.control import rollouts  # Late, for the reason in `import_tensordict`.

        while True:
            with self._lock:
                if not (chosen := self._next()):
                    return None
                taken, items = self.taken, [receiver.items[0] for receiver in chosen.values()]
                empty = any(0 in item.shape for item in items)  # No lazy stack has no members.
                form = rollouts.lent if lazy and not empty else rollouts.copied
                if rollouts.quick(items, lazy):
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
