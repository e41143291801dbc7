"""Batches that take a fixed share of their rows from each of several buffers.

Invariant: rows count as sampled only once every buffer has given its share and the batch is made.
Until then, a failure gives all of them back.
"""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from headrace.actors.replay.sampling import Guard, Order
from headrace.actors.runtime.deadline import Deadline
from headrace.calls import ReplayCalls, SampleOptions
from headrace.prefetch import Iteration
from headrace.replay.access import Access
from headrace.replay.orders import as_array, priority_update
from headrace.replay.prefetch import Prefetcher
from headrace.storage import checks
from headrace.storage.columns.cuda import read_in_thread
from headrace.storage.errors import FinishedError, OptionError, SchemaError
from headrace.storage.ring.priorities import masses_of
from headrace.storage.sample.items import Items
from headrace.storage.sample.reader import QUICK_BYTES
from headrace.storage.threads import together

if TYPE_CHECKING:
    from tensordict import TensorDict

_log = logging.getLogger("headrace")


def mix(shares: Mapping[Any, float]) -> "Mix":
    """Sample several buffers as one, as in `mix({online: 0.5, demos: 0.5})`. It isn't awaited.

    Args:
        shares: Each buffer's or pipeline's share of a batch. Only their ratios matter. The mix
            neither starts nor closes them.
    """
    return Mix(shares)


@dataclass
class _Share:
    """One buffer's rows of one batch."""

    source: int
    access: Access
    guard: Guard
    order: Order
    beta: float | None
    items: Items | None = None


class Mix:
    """What `mix` gives. Each buffer keeps its own sampler, rate limit and transform."""

    def __init__(self, shares: Mapping[Any, float]) -> None:
        checks.instance("mix()'s argument", shares, Mapping, "a dict from buffers to their shares")
        self._sources: list[ReplayCalls] = [getattr(s, "asynchronous", s) for s in shares]
        for source in self._sources:
            checks.instance("Each key of mix()", source, ReplayCalls, "a buffer or a pipeline")
        buffers = [getattr(source, "buffer", source) for source in self._sources]
        if None in buffers:
            raise OptionError("mix() got a pipeline with no buffer. Give it one with buffer=.")
        if len(set(buffers)) < len(buffers):
            raise OptionError("mix() got one buffer twice. Name it, or its pipeline, only once.")
        # As decimals, so that 0.1 is a tenth and equal remainders tie.
        self._shares = tuple(Fraction(str(checks.number("A share", s))) for s in shares.values())
        self._unsampled: set[int] = set()
        if not any(self._shares):
            raise OptionError("mix() needs at least one buffer with a share above 0.")

    async def sample(self, /, batch_size: int, **options: Unpack[SampleOptions]) -> "TensorDict":
        """As a buffer's, with the keys that all give, and `source`: each row's place in the dict.

        Shares round by largest remainder. Rows come grouped by source. If any buffer has
        priorities, the rows of the others get a `priority_weight` of 1.
        """
        checks.keywords("Mix.sample()", options, SampleOptions.__annotations__)
        deadline = Deadline("A learner", checks.timeout(options.get("timeout")))
        return (await _fetch(await self._plan("sample", batch_size, options), deadline))[0]

    def batches(
        self, /, batch_size: int, *, prefetch: int | None = None, **options: Unpack[SampleOptions]
    ) -> "Iteration[TensorDict]":
        """`sample` again and again, until some buffer can give no further share.

        By default it prefetches only if some shard is on another machine.
        """
        checks.keywords("Mix.batches()", options, SampleOptions.__annotations__)
        if prefetch is not None:
            prefetch = checks.whole("prefetch", prefetch, 0, limit=checks.MAX_PREFETCH)
        timeout = checks.timeout(options.get("timeout"))
        ahead: list[Prefetcher[tuple[TensorDict, list[_Share]]]] = []

        async def step(check_open: Callable[[], None]) -> "TensorDict":
            plan = partial(self._plan, "batches", batch_size, options)

            async def fetch(deadline: Deadline) -> "tuple[TensorDict, list[_Share]]":
                return await _fetch(await plan(), deadline, check_open)

            shares = await plan()
            remote = bool(ahead) or any(share.access.client.remote for share in shares)
            depth = 2 * remote if prefetch is None else prefetch
            try:
                if not (depth and all(s.access.sampling.selection.prefetches for s in shares)):
                    return (await _fetch(shares, Deadline("A learner", timeout), check_open))[0]
                check_open()
                if not ahead:
                    ahead.append(Prefetcher(fetch, lambda fetched: _give_back(fetched[1]), depth))
                return (await ahead[0].take(timeout))[0]
            except FinishedError:
                raise StopAsyncIteration from None

        return Iteration(step, lambda: ahead[0].close() if ahead else None)

    async def update_priority(self, index: Any, priority: Any, source: Any) -> None:
        """As a buffer's, given the batch's `"source"` too. Buffers without priorities are skipped.

        Raises:
            SchemaError: A priority or a source is wrong. No buffer's priorities were changed.
        """
        ids, priorities = priority_update(index, priority)
        sources = as_array("source", source)
        sources = sources[:, 0] if sources.ndim == 2 and sources.shape[1] else sources.ravel()
        if sources.shape != ids.shape or not np.isin(sources, range(len(self._sources))).all():
            raise SchemaError(
                f"source must be the batch's 'source': for each of the {len(ids)} indices, a "
                f"number from 0 to {len(self._sources) - 1}."
            )
        accesses = [access for access, _ in await self._ready("update_priority")]
        alphas = [access.client.config.spec.alpha for access in accesses]
        if all(alpha is None for alpha in alphas):
            raise OptionError("update_priority needs a buffer with sampler=hr.Prioritized().")
        masses_of(priorities, 1.0)
        for place, access in enumerate(accesses):
            if alphas[place] is not None and (own := sources == place).any():
                await access.update_priority(ids[own], priorities[own])

    async def _ready(self, call: str) -> list[tuple[Access, Guard]]:
        ready = []
        for source in self._sources:
            buffer, guard = source._replay(call)
            ready.append((access := buffer.at_hand() or await buffer.ready(), guard))
            access.client.check()
        return ready

    async def _plan(self, call: str, batch_size: int, options: SampleOptions) -> list[_Share]:
        """Check a call's arguments against each buffer."""
        total = checks.whole("batch_size", batch_size, limit=checks.MAX_BATCH_ROWS)
        ready, form = await self._ready(call), dict[str, Any](options)
        form.pop("timeout", None)
        beta, specs = form.pop("beta", None), [access.client.config.spec for access, _ in ready]
        if beta is not None and all(spec.alpha is None for spec in specs):
            raise OptionError("beta needs a buffer with sampler=hr.Prioritized().")
        if sum(spec.queue for spec in specs) > 1:
            raise OptionError(
                "mix() takes one hr.Fifo() at most, as it would keep one queue's rows from other "
                "learners while it waits for the next queue's. Write to one queue."
            )
        if form.get("device") is None:  # Where the rows are, and of two places the GPU.
            devices = [access.batcher.device(None) for access, _ in ready]
            form["device"] = next((device for device in devices if device.type != "cpu"), None)
        shares = []
        for place, count in enumerate(apportion(self._shares, total)):
            if count:
                access, guard = ready[place]
                exponent = access.beta(None if specs[place].alpha is None else beta)
                shares.append(_Share(place, access, guard, access.order(count, **form), exponent))
            elif self._shares[place] and place not in self._unsampled:
                self._unsampled.add(place)
                _log.warning("mix(): source %d's share of %d rows rounds to none.", place, total)
        return shares


@lru_cache(64)
def apportion(shares: tuple[Fraction, ...], total: int) -> list[int]:
    """Round down, and give what is left to the largest remainders. The first wins a tie."""
    exact = [share * total / sum(shares) for share in shares]
    counts = list(map(math.floor, exact))
    by_remainder = sorted(range(len(shares)), key=lambda place: counts[place] - exact[place])
    for place in by_remainder[: total - sum(counts)]:
        counts[place] += 1
    return counts


async def _fetch(
    shares: list[_Share], deadline: Deadline, check_open: Callable[[], None] = lambda: None
) -> "tuple[TensorDict, list[_Share]]":
    from headrace.replay.joining import joined  # See `import_tensordict`.

    async def wait(share: _Share) -> None:
        def guard() -> bool:  # It raises for any pipeline that has failed.
            check_open()
            return {other.source: other.guard() for other in shares}[share.source]

        own = _SourceDeadline(deadline, share.source)
        share.items = await share.access.sampling.wait_for(share.order, own, guard)

    try:
        for queue in (False, True):  # A queue's rows are claimed last, as a claim lapses.
            group = [share for share in shares if share.access.client.config.spec.queue == queue]
            for share in group:
                share.items = share.access.sampling.at_once(share.order)
            if waiting := [share for share in group if share.items is None]:
                await together(*map(wait, waiting))
        drawn = [(share, share.items) for share in shares if share.items]
        batches = {s.source: s.access.weighted(s.order, items, s.beta) for s, items in drawn}
        if sum([s.order.count * s.order.request.item_bytes for s in shares]) > QUICK_BYTES:
            batch = await read_in_thread(partial(joined, batches))
        else:
            batch = joined(batches)
    except BaseException:
        _give_back(shares)
        raise
    for share, items in drawn:
        share.access.sampling.commit(share.order, items)
    return batch, shares


def _give_back(shares: list[_Share]) -> None:
    for share in shares:
        if share.items:
            share.access.sampling.give_back(share.order, share.items)


class _SourceDeadline(Deadline):
    """The batch's deadline, in whose messages one buffer's reasons say whose they are."""

    def __init__(self, whole: Deadline, source: int) -> None:
        self.timeout, self._whole, self._source = whole.timeout, whole, source

    def allow(self, reason: str) -> float:
        return self._whole.allow(f"{reason} That buffer is source {self._source} of the mix.")
