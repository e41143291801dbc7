"""Sampling from a whole buffer: waiting until it can be done, and splitting it among machines.

The rings on this machine are read here, as one source. Each other shard is a source of its own,
and all are asked at once. A source's share of a batch follows its mass as last heard.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

import numpy as np

from headrace.actors.replay import state
from headrace.actors.replay.client import Link
from headrace.actors.runtime.deadline import Deadline
from headrace.actors.runtime.failure import ActorLostError
from headrace.storage.errors import ClosedError, FinishedError
from headrace.storage.ring.ring import Ring
from headrace.storage.sample.items import Part, join
from headrace.storage.sample.passes import Passes
from headrace.storage.sample.reader import Reader, check_request
from headrace.storage.sample.samplers import Request
from headrace.storage.schema import Array
from headrace.storage.shm.mutex import BusyError
from headrace.storage.threads import in_thread, shielded

_INLINE_BYTES = 32 << 20  # Up to here a gather takes a few milliseconds, and runs on the loop.
_ANSWER = 5.0  # Seconds that a remote shard gets before the others take its share.
_SHUNNED = 0.5  # Seconds that a shard which didn't answer is left out.
_HERE = -1

Guard = Callable[[], bool]
"""Raises if the caller's pipeline has failed. Returns whether collection has finished."""


class Sampling:
    """One caller's view of the buffer."""

    def __init__(self, link: Link, *, without_replacement: bool) -> None:
        self._link = link
        self._random = np.random.default_rng(link.seeds.getrandbits(62))
        self._shunned: dict[int, float] = {}
        self._checked: set[Request] = set()
        self._passes = None
        if without_replacement:
            self._passes = Passes(link.config.spec.shift, link.seeds.getrandbits(62), link.statuses)

    def at_once(self, request: Request, count: int, device: Any) -> Part | None:
        """A batch, if that takes no wait, no lock and no other machine."""
        link, ledger = self._link, self._link.board.ledger
        reader, rows = link.reader, count * (request.length or 1)
        if (
            reader is None
            or link.remote
            or not link.current
            or not self._small(reader, request, rows)
        ):
            return None
        if not ledger.may_sample() or (
            link.config.min_size > 1 and link.size() < link.config.min_size
        ):
            return None
        try:
            if self._passes is None:
                part = reader.draw(request, count, device, patient=False)
            else:
                part = self._next_at_once(self._passes, reader, request, count, device)
        except BusyError:
            return None
        if part is not None:
            self._count(rows)
        return part

    def _small(self, reader: Reader, request: Request, rows: int) -> bool:
        if request not in self._checked:
            check_request(reader.layout, request)
            if len(self._checked) > 64:
                self._checked.clear()
            self._checked.add(request)
        return rows * reader.layout.row_bytes <= _INLINE_BYTES

    def _count(self, rows: int) -> None:
        shared = self._link.board
        shared.ledger.sampled(rows)
        if shared.ledger.ratio is not None and (rows < 0 or shared.ledger.may_write()):
            shared.notifier.notify()

    def give_back(self, request: Request, keys: Array) -> None:
        """Undo a batch that its caller never got."""
        self._count(-len(keys) * (request.length or 1))
        if self._passes:
            self._passes.give_back(keys)

    async def sample(
        self, request: Request, count: int, device: Any, timeout: float | None, guard: Guard
    ) -> Part:
        link, deadline = self._link, Deadline("A learner", timeout)
        while True:
            mark = link.board.notifier.mark()
            words = link.board.words
            finished = guard() or (words[state.FINISHED] and not words[state.FEEDERS])
            await link.refresh()
            link.check()
            if part := self.at_once(request, count, device):
                return part
            reader, rest = link.reader, 0.0
            if reader is None or (size := link.size()) < link.config.min_size:
                reason = self._too_few(size if reader else 0)
                self._let_writers_on()
            elif not link.board.ledger.may_sample():
                reason = (
                    f"writers to insert: samples_per_insert={link.config.samples_per_insert:g}, "
                    f"and learners are {-link.board.ledger.balance:,.0f} rows ahead."
                )
            else:
                began = time.monotonic()
                if part := await self._counted_draw(reader, request, count, device):
                    return part
                rest = 4 * (time.monotonic() - began)  # Finding nothing takes a scan.
                reason = self._no_item(request)
                self._let_writers_on()
                finished = finished and not self._absent()
            if finished:
                raise FinishedError(
                    f"Collection has finished, so there is no use waiting for {reason}"
                )
            allowed = deadline.allow(reason)
            await asyncio.sleep(min(rest, allowed))
            await link.board.notifier.wait(mark, max(0.0, allowed - rest))

    def _let_writers_on(self) -> None:
        if not self._link.board.ledger.may_write():
            self._link.board.ledger.set_balance(0)
            self._link.board.notifier.notify()

    def _too_few(self, size: int) -> str:
        return (
            f"writers to insert rows: the buffer holds {size:,}, and "
            f"min_size={self._link.config.min_size}."
        )

    def _absent(self) -> list[int]:
        return [shard for shard, until in self._shunned.items() if until > time.monotonic()]

    def _no_item(self, request: Request) -> str:
        if absent := self._absent():
            return f"shards {absent} to answer."
        if not request.selective:
            return self._too_few(self._link.size())
        where = "within one episode" if request.boundary == "strict" else "of one env"
        return (
            f"writers to insert {request.length} consecutive steps {where}, which "
            f"boundary={request.boundary!r} needs; the {self._link.size():,} rows hold none. If "
            "episodes are shorter, lower sequence_length or pass boundary='pad' or 'cross'. Rows "
            "from extend() are consecutive only as [envs, time] or with ('collector', 'traj_ids')."
        )

    async def _counted_draw(
        self, reader: Reader, request: Request, count: int, device: Any
    ) -> Part | None:
        rows, part = count * (request.length or 1), None
        check_request(reader.layout, request)
        self._link.board.ledger.sampled(rows)  # First, so that concurrent callers see it.
        try:
            if self._passes:
                part = await self._next(self._passes, reader, request, count, device)
            elif self._link.remote:
                part = await self._split(reader, request, count, device)
            else:
                part = await in_thread(lambda: reader.draw(request, count, device, patient=True))
            return part
        finally:
            if part is None:
                self._link.board.ledger.sampled(-rows)
            else:
                self._count(0)

    async def _split(
        self, reader: Reader, request: Request, count: int, device: Any
    ) -> Part | None:
        masses, parts, wanted = await self._masses(reader, request), list[Part](), count
        while wanted and (masses := {source: m for source, m in masses.items() if m > 0}):
            shares = [wanted]
            if len(masses) > 1:
                chances = np.array(list(masses.values()))
                shares = self._random.multinomial(wanted, chances / chances.sum()).tolist()
            asked = {source: n for source, n in zip(masses, shares, strict=True) if n}
            calls = {s: self._from(s, reader, "draw", request, n, device) for s, n in asked.items()}
            for source, part in (await _all(calls)).items():
                if part is None:
                    masses[source] = 0
                else:
                    parts.append(part)
                    wanted -= len(part)
        order = self._random.permutation(count) if len(parts) > 1 else None
        return None if wanted else join(parts, order)

    async def _masses(self, reader: Reader, request: Request) -> dict[int, float]:
        statuses, absent = self._link.statuses(), self._absent()
        masses = {s: statuses[s].mass for s in self._link.remote if s not in absent}
        masses[_HERE] = sum(statuses[shard].mass for shard in reader.rings)
        if request.selective:
            calls = {
                source: in_thread(reader.eligible_mass, request)
                if source == _HERE
                else self._remote(source, "eligible_mass", request)
                for source, mass in masses.items()
                if mass
            }
            return {source: mass or 0.0 for source, mass in (await _all(calls)).items()}
        return masses

    async def _from(
        self, source: int, reader: Reader, method: str, request: Request, what: Any, device: Any
    ) -> Any:
        if source != _HERE:
            return await self._remote(source, method, request, what)
        return await read_here(reader, method, request, what, device)

    async def _remote(self, shard: int, method: str, *args: Any) -> Any:
        try:
            async with asyncio.timeout(_ANSWER):
                return await self._link.call_shard(shard, method, *args)
        except (ActorLostError, ClosedError, TimeoutError):
            self._shunned[shard] = time.monotonic() + _SHUNNED
            return None

    def _next_at_once(
        self, passes: Passes, reader: Reader, request: Request, count: int, device: Any
    ) -> Part | None:
        parts, taken, wanted = list[Part](), list[Array](), count
        try:
            while wanted and len(taken) < 8:
                taken.append(passes.take(wanted))
                if part := reader.read(request, taken[-1], device, patient=False):
                    parts.append(part)
                    wanted -= len(part)
        finally:
            if wanted and taken:
                passes.give_back(np.concatenate(taken))
        return None if wanted else parts[0] if len(parts) == 1 else join(parts)

    async def _next(
        self, passes: Passes, reader: Reader, request: Request, count: int, device: Any
    ) -> Part | None:
        """Walk on through the pass. A whole pass with no item means that there is none."""
        parts, keys, wanted = list[Part](), np.empty(0, np.int64), count
        try:
            fruitful = passes.number
            if request.selective and not any((await self._masses(reader, request)).values()):
                return None
            while wanted and passes.number <= fruitful + 1 and len(keys := passes.take(wanted)):
                shards = keys & ((1 << reader.layout.spec.shift) - 1)
                sources = np.where(np.isin(shards, list(reader.rings)), _HERE, shards)
                calls = {
                    source: self._from(
                        source, reader, "read", request, keys[sources == source], device
                    )
                    for source in np.unique(sources).tolist()
                }
                found = [part for part in (await _all(calls)).values() if part]
                keys = keys[:0]
                if found:
                    parts += found
                    wanted -= sum(map(len, found))
                    fruitful = passes.number
        finally:
            if wanted:
                passes.give_back(np.concatenate([*(part.keys for part in parts), keys]))
        # One source keeps the pass's order, as `at_once` does, so a seed gives one result.
        order = self._random.permutation(count) if self._link.remote else None
        return None if wanted else join(parts, order)

    def least_mass(self) -> float:
        """The smallest mass in the buffer, or 0 if every priority is zero."""
        link = self._link
        leasts = [ring.tree.least for ring in link.rings.values() if ring.tree]
        leasts += [link.board.status(shard).least for shard in link.remote]
        return min(filter(None, leasts), default=0.0)

    async def update(self, keys: Array, masses: Array) -> None:
        """Set masses on every shard. Once begun, it goes on even if the call is cancelled."""
        link, slow = self._link, list(self._link.remote)
        for shard, ring in link.rings.items():
            try:
                assert ring.tree is not None
                ring.tree.update(keys, masses, wait=False)
            except BusyError:
                slow.append(shard)
        if slow:
            await shielded(self._update(slow, keys.copy(), masses))

    async def _update(self, shards: list[int], keys: Array, masses: Array) -> None:
        owners, calls = keys & ((1 << self._link.config.spec.shift) - 1), {}
        for shard in shards:
            if (own := owners == shard).any():
                update = keys[own], masses[own]
                calls[shard] = self._link.on_shard(shard, updating(*update), "update", *update)
        await _all(calls)


def updating(keys: Array, masses: Array) -> Callable[[Ring], None]:
    def update(ring: Ring) -> None:
        assert ring.tree is not None
        ring.tree.update(keys.copy(), masses.copy(), wait=True)

    return update


async def read_here(reader: Reader, method: str, request: Request, what: Any, device: Any) -> Any:
    """Call a reader's `draw` or `read` on this loop if that is quick, else in a thread."""
    items = what if isinstance(what, int) else len(what)
    function = getattr(reader, method)
    if items * (request.length or 1) * reader.layout.row_bytes <= _INLINE_BYTES:
        try:
            return function(request, what, device, patient=False)
        except BusyError:
            pass
    return await in_thread(lambda: function(request, what, device, patient=True))


async def _all(calls: dict[int, Coroutine[Any, Any, Any]]) -> dict[int, Any]:
    if len(calls) == 1:  # A task would cost two more turns of the loop.
        return {source: await call for source, call in calls.items()}
    return dict(zip(calls, await asyncio.gather(*calls.values()), strict=True))
