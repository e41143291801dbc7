"""One process's use of a started buffer: from a call's arguments to its result."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.actors.replay import priorities, state
from headrace.actors.replay.client import Client
from headrace.actors.replay.sampling import Guard, Order, Sampling
from headrace.actors.replay.writer import Writer
from headrace.actors.runtime.deadline import Deadline
from headrace.replay.batch import Batcher
from headrace.replay.orders import order_of, priority_update
from headrace.stats import BufferStats
from headrace.storage import allocation, checks
from headrace.storage.columns.cuda import read_in_thread
from headrace.storage.errors import OptionError
from headrace.storage.ring import kernels
from headrace.storage.ring.ring import Ring
from headrace.storage.sample.future import Future
from headrace.storage.sample.items import Items
from headrace.storage.sample.samplers import Prioritized
from headrace.storage.schema import PRIORITY_WEIGHT, Arrays, as_wanted
from headrace.storage.shm.mutex import BusyError
from headrace.storage.threads import after_fork

if TYPE_CHECKING:
    from tensordict import TensorDict

Transform = Callable[[Any], Any]

_QUICK_BYTES = 4 << 20  # Of an index that is checked on the caller's loop.


class Access:
    def __init__(self, client: Client, transform: Transform | None) -> None:
        from headrace.storage.tensordicts import as_rows  # See `import_tensordict`.

        self.client, self.batcher = client, Batcher(client.config.spec)
        self.sampling, self.writer = Sampling(client), Writer(client)
        self._as_rows = partial(as_rows, kept=allocation.device_type(client.config.spec))
        self._transform = transform
        self._orders = lru_cache(64, typed=True)(partial(order_of, client.config.spec))
        self._beta = client.sampler.beta if isinstance(client.sampler, Prioritized) else None
        after_fork(self._forked)

    @property
    def transforms(self) -> bool:
        return self._transform is not None

    def _forked(self) -> None:
        self.client.forked()
        self.sampling, self.writer = Sampling(self.client), Writer(self.client)

    async def write(self, data: Any, *, single: bool, count: bool, timeout: float | None) -> None:
        self.client.check()
        deadline = Deadline("A writer", checks.timeout(timeout))
        try:
            rows = self._as_rows(data, single=single, wait=False)
        except BusyError:
            rows = None
        if rows is None:
            rows = await read_in_thread(partial(self._as_rows, data, single=single))
        if len(rows):
            prepared = await self.writer.prepare(rows, deadline)
            await self.writer.write(prepared, deadline, counted=count)

    def order(
        self,
        count: int,
        device: Any = None,
        keys: Any = None,
        sequence_length: int | None = None,
        boundary: str = "strict",
        n_step: int = 1,
        gamma: float | None = None,
        future: Future | None = None,
    ) -> Order:
        """Check the options of a call that reads `count` items."""
        device, keys = (
            self.batcher.device(device),
            None if keys is None else as_wanted("keys", keys),
        )
        options = count, device, keys, sequence_length, boundary, n_step, gamma, future
        try:
            return self._orders(*options)
        except TypeError:  # Something unhashable, which the checks will name.
            return self._orders.__wrapped__(*options)

    def beta(self, given: float | None) -> float | None:
        """The exponent of the importance weights, or None for a buffer without priorities."""
        if self._beta is not None:
            return self._beta if given is None else checks.number("beta", given)
        if given is not None:
            raise OptionError("beta needs a buffer with sampler=hr.Prioritized().")
        return None

    async def sample(
        self, order: Order, beta: float | None, deadline: Deadline | float | None, guard: Guard
    ) -> "tuple[TensorDict, Items]":
        """A batch, and the items to give back if its learner never gets it."""
        sampling = self.sampling
        if (items := sampling.at_once(order)) is None:
            waiting = (
                deadline if isinstance(deadline, Deadline) else Deadline("A learner", deadline)
            )
            items = await sampling.wait_for(order, waiting, guard)
        return self.deliver(order, items, beta), items

    def deliver(self, order: Order, items: Items, beta: float | None) -> "TensorDict":
        """The batch of items that were sampled. If it can't be made, they are given back."""
        try:
            batch = self.weighted(order, items, beta)
        except BaseException:
            self.sampling.give_back(order, items)
            raise
        self.sampling.commit(order, items)
        return batch

    def weighted(self, order: Order, items: Items, beta: float | None) -> "TensorDict":
        """`batch`, with the importance weights of items that were drawn by priority."""
        by_item = {}
        if items.masses is not None and beta is not None:
            weights = by_item[PRIORITY_WEIGHT] = np.empty(len(items.ids), np.float32)
            kernels.weigh(items.masses, priorities.least_mass(self.client), beta, weights)
        return self.batch(order, items, by_item)

    def build(self, order: Order, items: Items, by_item: Arrays) -> "TensorDict":
        return self.batcher.build(order.request, items, order.device, by_item)

    def batch(self, order: Order, items: Items, by_item: Arrays) -> "TensorDict":
        """`build`, with relabelling before it and the user's transform after."""
        if order.hindsight:
            order.hindsight.relabel(items, self.sampling.selection.random)
        batch = self.build(order, items, by_item)
        if self._transform is not None and (batch := self._transform(batch)) is None:
            raise OptionError("transform returned None. It must return the batch.")
        return batch

    async def update_priority(self, index: Any, priority: Any) -> None:
        client = self.client
        if (alpha := client.config.spec.alpha) is None:
            raise OptionError("update_priority needs a buffer with sampler=hr.Prioritized().")
        if not client.current:
            await client.refresh()
            client.check()
        if getattr(index, "nbytes", 0) > _QUICK_BYTES:
            ids, given = await read_in_thread(partial(priority_update, index, priority))
        else:
            ids, given = priority_update(index, priority)
        await priorities.update(client, ids, given, alpha)

    async def clear(self) -> None:
        await self.client.sync()
        if self.client.reader:
            await self.client.on_every_ring(Ring.clear, 0)
        self.client.limiter.restart(0)
        await self.client.add(state.CLEARS, 1)
        await self.client.sync()


def stats_of(client: Client) -> BufferStats:
    statuses = client.statuses()
    sizes = tuple(int(status.size) for status in statuses)
    return BufferStats(
        size=sum(sizes),
        capacity=client.config.spec.capacity,
        inserted=client.inserted(),
        sampled=client.limiter.sampled,
        nbytes=sum(int(status.nbytes) for status in statuses),
        shard_sizes=sizes,
    )
