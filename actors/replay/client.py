"""One process's use of a buffer. The client does all the waiting, and splits work among machines.

A learner calls `sample`, makes a TensorDict of the batch, and then calls `commit`. If the learner
never gets it, `give_back` undoes the sample. A batch that is drawn ahead isn't counted until
`admit` lets it through the rate limit.
"""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable
from itertools import starmap
from typing import Any, TypeVar

import numpy as np

from headrace.actors.replay import state
from headrace.actors.replay.connection import BufferConnection
from headrace.actors.replay.fifo import QueueReader
from headrace.actors.replay.remote import Node, to_answer
from headrace.actors.replay.writer import Writer
from headrace.actors.runtime.deadline import Deadline
from headrace.storage.errors import (
    CapacityError,
    EvictedError,
    FinishedError,
    OptionError,
    SchemaError,
)
from headrace.storage.ids import NO_IDS
from headrace.storage.ring.priorities import masses_of
from headrace.storage.ring.ring import Ring
from headrace.storage.ring.rows import Rows
from headrace.storage.sample.batch import Batch, join
from headrace.storage.sample.epochs import Epochs
from headrace.storage.sample.request import Request
from headrace.storage.sample.samplers import WithoutReplacement
from headrace.storage.sample.windows import WholeEpisode
from headrace.storage.schema import POLICY_VERSION, Array
from headrace.storage.shm.machine import free_memory
from headrace.storage.shm.memory import size
from headrace.storage.shm.mutex import BusyError
from headrace.storage.table import PriorityUpdate, Table, Update
from headrace.storage.threads import (
    QUICK_BYTES,
    WouldBlockError,
    after_fork,
    finish_all,
    in_thread,
    run_blocking,
    shielded,
    together,
    try_on_loop,
)

Change = TypeVar("Change", Update, PriorityUpdate)

Guard = Callable[[], bool]
"""Raises if the caller's pipeline has failed. Returns whether collection has finished."""

_GRACE = 5.0  # Seconds that a cancelled caller waits for an update to stop reading its data.
_MOST_SPARE = 1 << 14  # Rows of an epoch that are looked at together, where few anchor an item.
_QUICK_PRIORITIES = 1 << 16


class Client(BufferConnection):
    """Make one with `attach`. It can be used from any thread or loop.

    Attributes:
        random: This caller's random numbers.
        refill: For a repeatable pipeline: stores its next rollout, when a sample would have to
            wait for writers. It returns whether there was one.
    """

    refill: Callable[[Deadline], Awaitable[bool]] | None = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._begin()
        after_fork(self._forked)

    def _begin(self) -> None:
        self.random = np.random.default_rng(self.seeds.getrandbits(62))
        self._writer, self._edits = Writer(self), 0
        self._queue = QueueReader(self) if self.config.spec.queue else None
        self._bounded = self.config.max_staleness is not None
        self._epochs: Epochs | None = None
        if isinstance(self.sampler, WithoutReplacement):
            ids, seed = self.config.spec.ids, self.seeds.getrandbits(62)
            self._epochs = Epochs(ids, seed, self.statuses, listed=self._bounded)

    def _forked(self) -> None:
        """Share no random numbers and no connections with the parent process."""
        self.seeds.seed(f"{self.seeds.getrandbits(62)}/{os.getpid()}")
        self.refill = None
        self.reconnect()
        self._begin()

    # Sampling.

    def try_sample(
        self, request: Request, count: int, device: Any, counted: bool = True
    ) -> Batch | None:
        """`sample`, if that takes no wait, no thread and no other machine."""
        table, words, min_size = self.table, self.state.words, self.config.min_size
        if table is None or self.remote or not self.limiter.may_sample():
            return None
        if words[state.ENDED] or words[state.EPOCH] != self.directory.epoch:
            return None
        if min_size > 1 and table.size() < min_size:
            return None
        if not request.fitted:
            request.fit(table.layout)
        if words[state.UNKNOWN_STARTS]:
            self._check_starts_known(request)
        rows, batch = count * request.rows if counted else 0, None
        self.limiter.reserve(rows)
        try:
            if self._queue:
                batch = self._queue.try_take(request, count, device)
            elif self._epochs:
                batch = self._try_next(self._epochs, request, count, device)
            else:
                batch = try_on_loop(table.sample, request, count, device)
        except WouldBlockError:
            pass
        finally:
            if batch is None:
                self.limiter.give_back(rows)
        return batch

    async def sample(
        self, request: Request, count: int, device: Any, deadline: Deadline, guard: Guard
    ) -> Batch:
        """`count` items, as soon as the buffer and the rate limit allow."""
        waived = False

        async def attempt() -> Batch | None:
            nonlocal waived
            last = guard() or self.finished
            self.check()
            self._check_starts_known(request)
            if self._queue:
                self._queue.check(request, count)
            elif batch := self.try_sample(request, count, device):
                return batch
            if not (allowed := self.limiter.may_sample()):
                reason = self.limiter.why_learners_wait()
            elif batch := await self._counted(request, count, device, deadline, last):
                return batch
            if self.table is None or self.size() < self.config.min_size:
                allowed, reason = True, self._too_few_rows()
            elif allowed and self._queue:
                reason = self._queue.lacking(request, count)
            elif allowed:
                reason = await self._all_stale() or request.window.lacking(self.size())
            if last:
                raise FinishedError(
                    f"Collection has finished, so there is no use waiting for {reason}"
                )
            if allowed:  # Only more rows can help, so writers must not wait for this learner.
                waived |= self.limiter.waive()
            if self.refill and await self.refill(deadline):
                return None
            raise BusyError(reason)

        try:
            while (batch := await self.retry(attempt, deadline)) is None:
                pass
            return batch
        finally:
            if waived and deadline.timeout != 0:  # A caller that only polls needs it to last.
                self.limiter.end_waiver()

    def _check_starts_known(self, request: Request) -> None:
        if self.state.has_flag(state.UNKNOWN_STARTS) and isinstance(request.window, WholeEpisode):
            raise OptionError(
                "boundary='episode' needs to know where episodes begin. A write of [envs, time] "
                "ended within an episode, and nothing says whether the next one goes on with it. "
                "Write the rows with ('collector', 'traj_ids') or with 'is_init'."
            )

    def _too_few_rows(self) -> str:
        held, min_size = self.size(), self.config.min_size
        return f"writers to insert rows: the buffer holds {held:,}, and min_size={min_size}."

    async def _all_stale(self) -> str | None:
        """What a learner waits for, if that is because every row is stale."""
        if not self._bounded or len(await self._fresh_ids(most=1)):
            return None
        return (
            f"writers to insert fresh rows: all {self.size():,} are stale, as max_staleness="
            f"{self.config.max_staleness} allows no policy_version before "
            f"{self.state.oldest_version()}."
        )

    async def _fresh_ids(self, most: int | None = None) -> Array:
        nodes = [node for node in self.nodes if not node.absent]
        found = await together(*(node.fetch(Table.fresh_ids, most) for node in nodes))
        return np.concatenate([NO_IDS, *(ids for ids in found if ids is not None)])

    def is_stale(self, batch: Batch) -> bool:
        """Whether a batch that was drawn earlier has since become too old to hand over."""
        return 0 <= batch.version < self.state.oldest_version()

    async def limit_staleness(self, versions: int) -> None:
        """Have a queue drop rows that are more than so many versions behind, if it doesn't yet."""
        if not 0 <= self.state.words[state.MAX_STALENESS] <= versions:
            await self.assign({state.MAX_STALENESS: versions})

    async def _counted(
        self, request: Request, count: int, device: Any, deadline: Deadline, last: bool
    ) -> Batch | None:
        """One try at a batch, whose rows count as sampled while it is drawn."""
        if not self._fit(request, count):
            return None
        if self._queue:
            drawing = self._queue.take(request, count, device, last)
        else:
            drawing = self._draw(request, count, device)
        batch = None
        self.limiter.reserve(count * request.rows)
        try:
            if self.remote and deadline.timeout is not None:
                batch = await deadline.wait(drawing, to_answer(self.remote), self._put_back)
            else:
                batch = await drawing
        finally:
            if unused := count - len(batch or ()):
                self.limiter.give_back(unused * request.rows)
        if batch is None and (absent := self._absent()):
            raise BusyError(to_answer(absent))
        return batch

    async def draw_ahead(self, request: Request, count: int, device: Any) -> Batch | None:
        """An uncounted batch from all machines, drawn with replacement. It waits for no row."""
        if self.current and self._fit(request, count):
            with contextlib.suppress(BusyError):
                return await self._draw(request, count, device)
        return None

    def admit(self, rows: int) -> bool:
        """Count rows that were drawn ahead, if the rate limit allows. Then call `commit`."""
        if admitted := self.limiter.may_sample():
            self.limiter.reserve(rows)
        return admitted

    def commit(self, request: Request, batch: Batch) -> None:
        """The learner has the batch."""
        if self._queue:
            self._queue.settle(batch, read=True)
        else:
            self.limiter.commit(len(batch.ids) * request.rows)

    def give_back(self, request: Request, batch: Batch, counted: bool = True) -> None:
        """The learner never got the batch."""
        if counted:
            self.limiter.give_back(len(batch) * request.rows)
        self._put_back(batch)
        self.notifier.notify()

    def _put_back(self, batch: Batch | None) -> None:
        if batch and self._queue:
            self._queue.settle(batch, read=False)
        elif batch and self._epochs:
            self._epochs.give_back(batch.ids)

    def _fit(self, request: Request, count: int) -> bool:
        """Check a request against the schema and the free memory. False if there is no schema."""
        if (table := self.table) is None:
            return False
        if not request.fitted:
            request.fit(table.layout)
        if (needed := count * request.item_bytes) > QUICK_BYTES and needed > (
            free := free_memory()
        ):
            raise CapacityError(
                f"This batch needs {size(needed)}, and {size(free)} of memory is available. Ask "
                "for fewer rows, or for fewer keys with keys=."
            )
        return True

    def _absent(self) -> list[int]:
        return [shard for node in self.nodes if node.absent for shard in node.shards]

    async def _draw(self, request: Request, count: int, device: Any) -> Batch | None:
        """Each machine's share follows its mass. The others take that of one with none to give."""
        if self.size() < self.config.min_size:
            return None
        if self._epochs:
            return await self._draw_in_order(self._epochs, request, count, device)
        nodes, parts = [node for node in self.nodes if not node.absent], list[Batch]()
        masses = await self._masses(request) if len(nodes) > 1 else dict.fromkeys(nodes, 1.0)
        while count and masses:
            chances = np.array(list(masses.values()))
            counts = self.random.multinomial(count, chances / chances.sum()).tolist()
            shares = {node: share for node, share in zip(masses, counts, strict=True) if share}
            draws = [
                node.fetch(Table.sample, request, share, device if node.local else None)
                for node, share in shares.items()
            ]
            for node, part in zip(shares, await together(*draws), strict=True):
                if part is None:
                    del masses[node]
                else:
                    parts.append(part)
                    count -= len(part)
        return None if count else await self._joined(request, parts)

    async def _masses(self, request: Request) -> dict[Node, float]:
        """Each present machine's mass of rows that can anchor an item, if it has any."""
        statuses, masses, unknown = self.statuses(), dict[Node, float | None](), []
        for node in self.nodes:
            known = [self.sampler.mass_of(statuses[shard]) for shard in node.shards]
            if not node.absent:
                masses[node] = sum(filter(None, known))
                if None in known or (any(known) and (request.window.selective or self._bounded)):
                    unknown.append(node)
        answers = await together(*(node.fetch(Table.mass, request) for node in unknown))
        masses.update(zip(unknown, answers, strict=True))
        return {node: mass for node, mass in masses.items() if mass}

    def _try_next(self, epochs: Epochs, request: Request, count: int, device: Any) -> Batch | None:
        """The next items of this caller's epoch, if each of its next rows anchors one."""
        ids, batch = epochs.take(count), None
        try:
            batch = self.on_loop(Table.get, request, ids, device, True)
        finally:
            if batch is None or len(batch.ids) < count:
                batch = None
                epochs.give_back(ids)
        return batch

    async def _draw_in_order(
        self, epochs: Epochs, request: Request, count: int, device: Any
    ) -> Batch | None:
        """The next items of this caller's epoch. A whole epoch with none means there is none."""
        parts, unread, batch = list[Batch](), NO_IDS, None
        fruitful, spare = epochs.number, 0
        try:
            while count and epochs.number <= fruitful + 1:
                if not len(unread := epochs.take(count + spare, self._absent())):
                    if self._bounded and await in_thread(
                        epochs.begin_with, await self._fresh_ids()
                    ):
                        continue
                    break
                if spare:  # Few rows anchor an item, so look at many, and keep the rest's turn.
                    usable = await self._ask_rows(unread, Table.can_anchor, request)
                    end = int(np.searchsorted(usable.cumsum(), count)) + 1
                    epochs.give_back(unread[end:])
                    unread = unread[:end][usable[:end]]
                found, absent = await self._read(request, unread, device, sampled=True)
                if not (found or spare or await self._masses(request)):
                    break  # No row anchors an item, so these keep their turn.
                epochs.give_back(absent)
                unread, spare, parts = NO_IDS, min(2 * spare + count, _MOST_SPARE), parts + found
                if found:
                    count, fruitful = count - sum(map(len, found)), epochs.number
                if count:
                    await asyncio.sleep(0)
            batch = None if count else await self._joined(request, parts)
        finally:
            if batch is None:
                epochs.give_back(np.concatenate([*(part.ids for part in parts), unread]))
        return batch

    async def _joined(self, request: Request, parts: list[Batch]) -> Batch:
        """One batch, shuffled if its parts are from several machines."""
        if len(parts) == 1 and not self.remote:
            return parts[0]
        count = sum(map(len, parts))
        order = self.random.permutation(count) if len(parts) > 1 and self.remote else None
        if count * request.item_bytes > QUICK_BYTES:
            return await in_thread(join, parts, order)
        return join(parts, order)

    def least_mass(self) -> float:
        """The smallest mass in the buffer, or 0 if every priority is zero."""
        trees = self.table.rings.trees.values() if self.table else ()
        leasts = [tree.least for tree in trees]
        leasts += [self.state.status(shard).least for shard in self.remote]
        return min(filter(None, leasts), default=0.0)

    @property
    def clears(self) -> int:
        """How often all rows were dropped, by `clear` or `restore`."""
        return self.state.words[state.CLEARS]

    def changes(self) -> object:
        """A value that stays equal only while no row and no priority is known to have changed."""
        here = self.table.changes() if self.table else None
        elsewhere = [self.state.status(shard) for shard in self.remote]
        return self._edits, self.clears, self.state.oldest_version(), here, elsewhere

    # Rows by id. None of this counts as sampling.

    async def get(self, request: Request, ids: Array, device: Any, deadline: Deadline) -> Batch:
        """The items at these anchors, in their order, less those that can't be had."""
        if request.fitted and self.current:
            with contextlib.suppress(WouldBlockError):
                return self.on_loop(Table.get, request, ids, device)

        async def attempt() -> Batch:
            if not self._fit(request, len(ids)):
                raise EvictedError("The buffer has never held a row, so no index names one.")
            reading = self._read(request, ids, device)
            if self.remote:
                reading = deadline.wait(reading, to_answer(self.remote))
            parts, unread = await reading
            if len(unread):
                raise BusyError(to_answer(self._absent()))
            if len(parts) > 1:
                return await in_thread(_in_order, parts, ids)
            return await self._joined(request, parts) if parts else Batch.empty(request.empty())

        return await self.retry(attempt, deadline, self.check_open)

    def _by_node(self, ids: Array) -> dict[Node, Array | slice]:
        """For each machine that holds some of these rows, their places among the ids."""
        if not self.remote:
            return dict.fromkeys(self.nodes, slice(None))
        shards = np.where(ids < 0, -1, self.config.spec.ids.shards(ids))
        places = {node: np.flatnonzero(np.isin(shards, node.shards)) for node in self.nodes}
        return {node: own for node, own in places.items() if len(own)}

    async def _read(
        self, request: Request, ids: Array, device: Any, *, sampled: bool = False
    ) -> tuple[list[Batch], Array]:
        """Each machine's items, and the ids whose machines are absent."""
        asked = [(node, ids[places]) for node, places in self._by_node(ids).items()]
        calls = [
            node.fetch(Table.get, request, own, device if node.local else None, sampled)
            for node, own in asked
        ]
        parts = await together(*calls)
        unread = [own for (_, own), part in zip(asked, parts, strict=True) if part is None]
        return [part for part in parts if part], np.concatenate(unread) if unread else NO_IDS

    async def _ask_rows(self, ids: Array, question: Any, *args: Any) -> Array:
        """Each machine's `question(table, *args, ids)`. It is true for those of an absent one."""
        answers = np.zeros(len(ids), bool)
        for node, places in self._by_node(ids).items():
            answer = await node.fetch(question, *args, ids[places])
            answers[places] = True if answer is None else answer
        return answers

    async def held(self, ids: Array) -> Array:
        """Which of these rows the buffer holds."""
        return await self._ask_rows(ids, Table.holds)

    async def held_rows(self) -> dict[int, range | Array]:
        """The serials of each shard's rows."""
        await self.sync()
        shards = range(self.config.spec.shards if self.table else 0)
        return await self.on_rings(_held_rows, dict.fromkeys(shards))

    # Changing rows. A change that has begun goes on even if its call is cancelled.

    async def write(
        self, rows: Rows, deadline: Deadline, *, counted: bool, same_envs: bool = False
    ) -> None:
        """Store rows, once the rate limit allows, if they are `counted`."""
        self._edits += 1
        await self._writer.extend(rows, deadline, counted=counted, same_envs=same_envs)

    async def update(self, update: Update) -> None:
        """Rewrite those of the rows that the buffer still holds."""
        if POLICY_VERSION in update.rows.leaves and self.state.words[state.MAX_STALENESS] >= 0:
            raise SchemaError(
                "update() can't rewrite 'policy_version' in a buffer that bounds staleness by it. "
                "Write the rows again, or keep your own version under another key."
            )
        await self._change(Table.update, update)

    async def update_priority(self, ids: Array, priorities: Array) -> None:
        """Set the priorities of those rows that the buffer still holds, or refuse them all."""
        alpha = self.config.spec.alpha
        assert alpha is not None
        if len(ids) > _QUICK_PRIORITIES:
            masses = await in_thread(masses_of, priorities, alpha)
        else:
            masses = masses_of(priorities, alpha)
        await self._change(Table.set_priorities, PriorityUpdate(ids, masses))

    async def _change(self, operation: Callable[[Table, Change], None], change: Change) -> None:
        if not self.current:
            await self.refresh()
            self.check()
        try:
            self.on_loop(operation, change)
        except WouldBlockError:
            await shielded(self._change_everywhere(operation, change), grace=_GRACE)
        self._edits += 1

    async def _change_everywhere(
        self, operation: Callable[[Table, Change], None], change: Change
    ) -> None:
        deadline = Deadline("A call to the buffer")

        async def on(node: Node, places: Any) -> None:
            own = change
            if not node.local:
                own = await run_blocking(change.select, places)
            await deadline.wait(node.run(operation, own), to_answer(list(node.shards)))

        async def attempt() -> None:
            await finish_all(*starmap(on, self._by_node(change.ids).items()))

        await self.retry(attempt, deadline, self.check_open)

    async def finish(self) -> None:
        """Refuse further rows, and once the last has landed, tell learners that no more come."""
        await self.sync()
        if self.fed:
            raise OptionError(
                "finish() can't stop the pipeline that is collecting into this buffer. Wait for it "
                "with join(), or close it, first."
            )
        await self.seal(True)

    async def seal(self, sealed: bool) -> None:
        await self.assign({state.SEALING: 1} if sealed else {state.SEALING: 0, state.SEALED: 0})
        await self.refresh()
        if self.table:
            await self.on_every_ring(Ring.seal, sealed)
        if sealed:
            await self.sync()
            await self.assign({state.SEALED: 1})

    async def sweep(self) -> None:
        """`sync`, with a queue's counts of stale and dropped rows brought up to date too."""
        await self.sync()
        if self._queue:
            await self._queue.sweep()

    async def close(self) -> None:
        """Let a queue know that this caller's unfinished episodes will stay so."""
        await self._writer.close()
        await self.catch_up()

    async def clear(self) -> None:
        """Drop every row."""
        await self.sync()
        if self.table:
            await self.on_every_ring(Ring.clear, 0)
        self.limiter.restart(0)
        await self.add(state.CLEARS, 1)


def _in_order(parts: list[Batch], ids: Array) -> Batch:
    """Several machines' items as one batch, in the order of the ids that they were asked for."""
    found = np.concatenate([part.ids for part in parts])
    by_id, wanted = np.argsort(found, kind="stable"), ids[np.isin(ids, found)]
    return join(parts).select(by_id[found[by_id].searchsorted(wanted)])


def _held_rows(ring: Ring, _: None) -> range | Array:
    with ring.locked():
        return ring.held()
