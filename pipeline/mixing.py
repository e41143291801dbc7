"""Batches that take a fixed share of their rows from each of several buffers.

Invariant: rows count as sampled only once every buffer has given its share and the batch is made.
Until then, a failure gives all of them back.
"""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import torch

from headrace import arguments
from headrace.actors.replay.client import Guard
from headrace.actors.runtime.deadline import Deadline
from headrace.calls import ReplayCalls, SampleOptions, checked_update
from headrace.collate import Collator, destination
from headrace.control.buffer_service import BufferService
from headrace.prefetch import Clears, Iteration, PrefetchThread, Sampled, Shares
from headrace.storage import checks
from headrace.storage.columns.cuda import read_in_thread
from headrace.storage.errors import FinishedError, OptionError, SchemaError, key_name
from headrace.storage.ring.priorities import masses_of
from headrace.storage.sample.batch import Batch
from headrace.storage.schema import INDEX, LENGTH, MASK, PRIORITY_WEIGHT, Array, Key
from headrace.storage.threads import QUICK_BYTES, together

if TYPE_CHECKING:
    from tensordict import TensorDict

SOURCE: Key = ("source",)
_ONES = (PRIORITY_WEIGHT, MASK)  # Where only some batches have these, the others' rows count fully.

# The part of a row that rounding has left each buffer owed. It is kept by a mix's buffers, first
# and all, so that it lasts while a learner makes a new mix for each batch to change the shares.
_owed: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], list[float]]]
_owed = weakref.WeakKeyDictionary()


def mix(shares: Mapping[Any, float]) -> "Mix":
    """Sample several buffers as one, as in `mix({online: 0.5, demos: 0.5})`. It isn't awaited.

    Args:
        shares: Each buffer's or pipeline's share of a batch. Only their ratios matter. The mix
            neither starts nor closes them.
    """
    return Mix(shares)


@dataclass
class _Share:
    """One buffer's rows of one batch.

    Attributes:
        count: How many, which may be none.
        rounded_off: By how much that falls short of its exact share.
    """

    source: int
    collator: Collator
    guard: Guard
    count: int
    rounded_off: float
    beta: float | None
    batch: Batch | None = None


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
        if not any(self._shares):
            raise OptionError("mix() needs at least one buffer with a share above 0.")
        known = _owed.setdefault(buffers[0], {})
        self._owed = known.setdefault(tuple(map(id, buffers)), [0.0] * len(buffers))

    async def sample(self, /, batch_size: int, **options: Unpack[SampleOptions]) -> "TensorDict":
        """As a buffer's, with the keys that all give, and `source`: each row's place in the dict.

        What a share loses by rounding counts toward later batches. Rows come grouped by source.
        If any buffer has priorities, the rows of the others get a `priority_weight` of 1.
        """
        checks.keywords("Mix.sample()", options, SampleOptions.__annotations__)
        deadline = Deadline("A learner", checks.timeout(options.get("timeout")))
        return (await self._sample("sample", batch_size, options, deadline)).data

    def batches(
        self, /, batch_size: int, *, prefetch: int | None = None, **options: Unpack[SampleOptions]
    ) -> "Iteration[TensorDict]":
        """`sample` again and again, until some buffer can give no further share."""
        checks.keywords("Mix.batches()", options, SampleOptions.__annotations__)
        if prefetch is not None:
            prefetch = checks.whole("prefetch", prefetch, 0, limit=checks.MAX_PREFETCH)
        timeout = checks.timeout(options.get("timeout"))
        thread: PrefetchThread | None = None

        async def step(check_open: Callable[[], None]) -> "TensorDict":
            nonlocal thread

            async def sample(deadline: Deadline) -> Sampled:
                return await self._sample("batches", batch_size, options, deadline, check_open)

            try:
                if prefetch:
                    clients = [buffer.client for buffer, _ in await self._ready("batches")]
                    check_open()
                    if not any(client.config.spec.queue for client in clients):
                        thread = thread or PrefetchThread(sample, clients, prefetch)
                        return await thread.next(timeout)
                return (await sample(Deadline("A learner", timeout))).data
            except FinishedError:
                raise StopAsyncIteration from None

        def close() -> None:
            if thread:
                thread.close()

        return Iteration(step, close)

    async def update_priority(self, index: Any, priority: Any, source: Any) -> None:
        """As a buffer's, given the batch's `"source"` too. Buffers without priorities are skipped.

        Raises:
            SchemaError: A priority or a source is wrong. No buffer's priorities were changed.
        """
        ids, priorities = arguments.priority_update(index, priority)
        sources = self._sources_of(source, ids.shape)
        clients = [buffer.client for buffer, _ in await self._ready("update_priority")]
        if all(client.config.spec.alpha is None for client in clients):
            raise OptionError("update_priority needs a buffer with sampler=hr.Prioritized().")
        masses_of(priorities, 1.0)
        for number, client in enumerate(clients):
            if client.config.spec.alpha is not None and (own := sources == number).any():
                await client.update_priority(ids[own], priorities[own])

    async def update(self, /, index: Any, data: Any, source: Any, *, mask: Any = None) -> None:
        """As a buffer's, given the batch's `"source"` too.

        Raises:
            SchemaError: A source is wrong, or the data doesn't fit a buffer that has some of these
                rows. No buffer was changed.
        """
        ids = arguments.as_ids(index)
        sources, updates = self._sources_of(source, ids.shape), []
        for number, (buffer, _) in enumerate(await self._ready("update")):
            if (own := sources == number).any():
                try:
                    update = await checked_update(buffer.client, np.where(own, ids, -1), data, mask)
                except SchemaError as error:
                    error.add_note(f"That buffer is source {number} of the mix.")
                    raise
                updates.append((buffer.client, update))
        for client, update in updates:
            await client.update(update)

    def _sources_of(self, source: Any, shape: tuple[int, ...]) -> Array:
        """The source of each of `shape` ids. That of a sequence may be given once, or each step."""
        sources = arguments.as_array("source", source)
        if len(shape) == 2 and sources.shape == shape[:1]:
            sources = np.broadcast_to(sources[:, None], shape)
        elif len(shape) == 1:
            sources = sources[:, 0] if sources.ndim == 2 and sources.shape[1] else sources.ravel()
        if sources.shape != shape or not np.isin(sources, range(len(self._sources))).all():
            raise SchemaError(
                f"source must be the batch's 'source': for each of the {list(shape)} indices, a "
                f"number from 0 to {len(self._sources) - 1}."
            )
        return sources

    async def _ready(self, call: str) -> list[tuple[BufferService, Guard]]:
        """Each source's buffer and guard. It raises if any has closed or failed."""
        ready = [source._replay(call) for source in self._sources]
        for buffer, _ in ready:
            (await buffer.ready()).check()
        return ready

    async def _sample(
        self,
        call: str,
        batch_size: int,
        options: SampleOptions,
        deadline: Deadline,
        check_open: Callable[[], None] = lambda: None,
    ) -> Sampled:
        while True:
            shares = await self._plan(call, batch_size, options)
            if sampled := await _draw(shares, deadline, check_open):
                break
            deadline.allow("all buffers of the mix to have fresh rows at the same time.")
        for share in shares:
            self._owed[share.source] += share.rounded_off
        return sampled

    async def _plan(self, call: str, batch_size: int, options: SampleOptions) -> list[_Share]:
        """Check a call's arguments against each buffer."""
        total = checks.whole("batch_size", batch_size, limit=checks.MAX_BATCH_ROWS)
        ready, form = await self._ready(call), dict[str, Any](options)
        form.pop("timeout", None)
        beta, specs = form.pop("beta", None), [buffer.client.config.spec for buffer, _ in ready]
        if beta is not None and all(spec.alpha is None for spec in specs):
            raise OptionError("beta needs a buffer with sampler=hr.Prioritized().")
        if sum(spec.queue for spec in specs) > 1:
            raise OptionError(
                "mix() takes one hr.Fifo() at most, as it would keep one queue's rows from other "
                "learners while it waits for the next queue's. Write to one queue."
            )
        if form.get("device") is None:  # Where the rows are, and of two places the GPU.
            devices = [destination(spec, None) for spec in specs if spec.devices]
            form["device"] = next((device for device in devices if device.type != "cpu"), None)
        shares = []
        exact = _exact(self._shares, total)
        for number, count in enumerate(apportion(exact, self._owed)):
            if self._shares[number]:
                buffer, guard = ready[number]
                collator = self._sources[number]._collator(buffer, **form)
                collator.count(count or 1)
                exponent = collator.beta(None if specs[number].alpha is None else beta)
                rounded_off = sum(exact[number]) - count
                shares.append(_Share(number, collator, guard, count, rounded_off, exponent))
        return shares


@lru_cache(64)
def _exact(shares: tuple[Fraction, ...], total: int) -> list[tuple[int, float]]:
    """Each share of `total` rows, as whole rows and the part of a row that remains."""
    parts = [divmod(share * total / sum(shares), 1) for share in shares]
    return [(int(whole), float(remainder)) for whole, remainder in parts]


def apportion(exact: list[tuple[int, float]], owed: list[float]) -> list[int]:
    """Round down, and give the rows left to those that are owed most. The first wins a tie."""
    counts = [whole for whole, _ in exact]
    uneven = [number for number, (_, remainder) in enumerate(exact) if remainder]
    uneven.sort(key=lambda number: -owed[number] - exact[number][1])
    for number in uneven[: round(sum(remainder for _, remainder in exact))]:
        counts[number] += 1
    return counts


async def _draw(
    shares: list[_Share], deadline: Deadline, check_open: Callable[[], None]
) -> Sampled | None:
    """None if one buffer's rows were cleared, or went stale, while another was waited for."""
    clears = Clears(share.collator.client for share in shares)

    async def wait(share: _Share) -> None:
        def guard() -> bool:  # It raises for any pipeline that has failed.
            check_open()
            return {other.source: other.guard() for other in shares}[share.source]

        collator, own = share.collator, _SourceDeadline(deadline, share.source)
        request, device = collator.request, collator.device
        share.batch = await collator.client.sample(request, share.count, device, own, guard)
        clears.note(collator.client)

    def drawn() -> Shares:
        return [(share.collator, share.batch) for share in shares if share.batch]

    data = None
    try:
        for queue in (False, True):  # A queue's rows are claimed last, as a claim lapses.
            group = [s for s in shares if s.count and s.collator.client.config.spec.queue == queue]
            for share in group:
                request, device = share.collator.request, share.collator.device
                share.batch = share.collator.client.try_sample(request, share.count, device)
            if waiting := [share for share in group if share.batch is None]:
                await together(*map(wait, waiting))
        if clears.outdated(drawn()):
            return None
        data = await _collated(shares)
    finally:
        if data is None:
            clears.give_back(drawn())
    for collator, batch in drawn():
        collator.client.commit(collator.request, batch)
    return Sampled(data, drawn())


async def _collated(shares: list[_Share]) -> "TensorDict":
    parts = {}
    for share in shares:
        collator = share.collator
        if share.batch:
            parts[share.source] = collator.transformed(collator.collate(share.batch, share.beta))
        elif (empty := collator.empty(share.beta)) is not None:
            parts[share.source] = empty  # So that the keys don't change when its turn comes.
    large = sum(s.count * s.collator.request.item_bytes for s in shares) > QUICK_BYTES
    return await read_in_thread(partial(_joined, parts)) if large else _joined(parts)


class _SourceDeadline(Deadline):
    """The batch's deadline, in whose messages one buffer's reasons say whose they are."""

    def __init__(self, whole: Deadline, source: int) -> None:
        self.timeout, self._whole, self._source = whole.timeout, whole, source

    def allow(self, reason: str) -> float:
        return self._whole.allow(f"{reason} That buffer is source {self._source} of the mix.")


def _joined(batches: Mapping[int, Any]) -> "TensorDict":
    """The keys that all have, and `source`, which is each batch's number."""
    from tensordict import TensorDictBase  # See `import_tensordict`.

    from headrace.storage.tensordicts import flatten, groups_in, nest, set_agent_axes

    first = next(iter(batches.values()))
    for source, batch in batches.items():
        if not isinstance(batch, TensorDictBase) or not batch.ndim:
            raise OptionError(
                f"In a mix, a transform must give a TensorDict of rows, but that of source "
                f"{source} gave {batch!r:.80}. Convert the mixed batch instead."
            )
    columns = {source: flatten(batch) for source, batch in batches.items()}
    for key in _ONES:
        if given := [column[key] for column in columns.values() if key in column]:
            for source, column in columns.items():
                if key not in column:
                    column[key] = given[0].new_ones((len(batches[source]), *given[0].shape[1:]))
    sample, *others = columns.values()
    keys = [key for key in sample if all(key in other for other in others)]
    _check_keys(keys, columns)
    leaves = {key: _concatenated(key, columns) for key in keys}
    device = leaves[keys[0]].device
    leaves[SOURCE] = torch.cat([torch.full(b.shape, n, device=device) for n, b in batches.items()])
    data = nest(leaves, (len(leaves[SOURCE]), *first.shape[1:]), first.device)
    return set_agent_axes(data, groups_in(first))


def _check_keys(keys: list[Key], columns: Mapping[int, Mapping[Key, torch.Tensor]]) -> None:
    if any(key[:1] == SOURCE for key in keys):
        raise SchemaError(
            "A mix adds the key 'source', which its buffers store. Leave theirs out with keys=."
        )
    added = {INDEX, *_ONES}
    if added.issuperset(keys) and not all(map(added.issuperset, columns.values())):
        each = [f"source {n} has {', '.join(map(key_name, own))}" for n, own in columns.items()]
        raise SchemaError(f"The buffers of this mix store no key in common: {'; '.join(each)}.")


def _concatenated(key: Key, columns: Mapping[int, Mapping[Key, torch.Tensor]]) -> torch.Tensor:
    from headrace.storage.tensordicts import concatenate, is_jagged, padded_alike

    pieces = [column[key] for column in columns.values()]
    if all(LENGTH + key in column for column in columns.values()):
        axis = next(iter(columns.values()))[LENGTH + key].ndim
        pieces = padded_alike(pieces, axis)
    forms = [(piece.dtype, piece.shape[1 + is_jagged(piece) :]) for piece in pieces]
    if forms.count(forms[0]) < len(forms):  # torch would promote types without a word.
        each = [f"{t} {list(s)} in source {n}" for n, (t, s) in zip(columns, forms, strict=True)]
        raise SchemaError(
            f"{key_name(key)} differs between the buffers of this mix: {', '.join(each)}. Store "
            "it alike, convert it in a buffer's transform, or leave it out with keys=."
        )
    joined: torch.Tensor = concatenate(pieces)
    return joined
