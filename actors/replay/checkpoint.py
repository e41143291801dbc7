"""Saving a live buffer into an archive, and filling a buffer from one.

A save takes the rows that each shard holds when it begins. Writers go on meanwhile, and wait only
if they are about to evict a row that isn't saved yet.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from headrace.actors.replay import state
from headrace.actors.replay.client import Client
from headrace.actors.replay.writer import Writer
from headrace.actors.runtime.deadline import Deadline
from headrace.storage import checks
from headrace.storage.checkpoint import snapshot
from headrace.storage.checkpoint.archive import Archive, ArchiveWriter, Entry
from headrace.storage.checkpoint.extra import Packed
from headrace.storage.checkpoint.restore import Restoration, check_growth
from headrace.storage.errors import CapacityError, DiskError, OptionError, SchemaError
from headrace.storage.ids import as_array
from headrace.storage.ring.column import Chunk
from headrace.storage.ring.pins import Pins
from headrace.storage.ring.priorities import Priorities
from headrace.storage.ring.ring import Ring, Status
from headrace.storage.schema import Array, Field, check_fits
from headrace.storage.tensors import field_of, to_array, to_tensor
from headrace.storage.threads import (
    background,
    in_thread,
    settled,
    shielded,
    start_thread,
    together,
)

T = TypeVar("T")

_GRACE = 5.0  # Seconds that a save waits for other machines to release. Their pins lapse anyway.
_ROW_FLAGS = {"unlinked": state.UNLINKED, "unknown_starts": state.UNKNOWN_STARTS}


@contextlib.asynccontextmanager
async def writing(path: str) -> AsyncIterator[tuple[ArchiveWriter, dict[str, Any]]]:
    """An archive and its manifest, committed if the block ends well."""
    archive, manifest = ArchiveWriter(path), dict[str, Any]()
    try:
        yield archive, manifest
        await _on_file(lambda: archive.commit(manifest))
    finally:
        await _on_file(archive.abandon)


async def _on_file(step: Callable[[], T]) -> T:
    """A cancelled caller waits for the step, which must not outlast the file."""
    return await shielded(start_thread(step), grace=None)


@contextlib.asynccontextmanager
async def reading(path: str) -> AsyncIterator[Archive]:
    with contextlib.closing(await in_thread(Archive, path)) as archive:
        yield archive


async def add_tensors(
    archive: ArchiveWriter, tensors: Mapping[str, torch.Tensor]
) -> dict[str, Entry]:
    def add() -> dict[str, Entry]:
        return {n: archive.add(to_array(t), field_of((n,), t, 0).dtype) for n, t in tensors.items()}

    return await _on_file(add)


async def add_extra(archive: ArchiveWriter, extra: Packed) -> Any:
    return await _on_file(lambda: extra.add_to(archive))


def read_tensors(archive: Archive, entries: Mapping[str, Entry]) -> dict[str, torch.Tensor]:
    return {n: to_tensor(archive.array(e), Field((), e["dtype"])) for n, e in entries.items()}


def read_weights(archive: Archive) -> tuple[int, dict[str, torch.Tensor]]:
    """The saved buffer's newest version, or -1, and its own weights, if it had some."""
    with archive.parsing():
        saved = archive.manifest.get("buffer") or {}
        if not -1 <= (version := int(saved.get("policy_version", -1))) < 2**61:
            raise ValueError("the weights' version is out of range")
        return version, read_tensors(archive, saved.get("weights", {}))


async def save_buffer(client: Client, archive: ArchiveWriter) -> dict[str, Any]:
    """Add the rows to the archive. Returns the buffer's part of the manifest."""
    await client.sweep()
    if (layout := client.layout) is None:
        return await _counters(client, client.statuses()) | {"schema": [], "shards": []}
    pins = _SavePins(client)
    shards: list[list[Entry]] = [[] for _ in range(layout.spec.shards)]
    try:
        pinned = [await pins.pin(shard) for shard in range(len(shards))]
        held = [serials for serials, _ in pinned]
        saved = await _counters(client, [status for _, status in pinned])
        largest = max(status.nbytes for _, status in pinned)
        for chunks in snapshot.plan_rounds(layout, held, largest):
            for shard, rows in enumerate(chunks):
                chunk = await pins.export(shard, rows)
                if len(chunk.links) and isinstance(all_rows := held[shard], np.ndarray):
                    snapshot.close_gaps(chunk, as_array(rows), all_rows)
                entry = await _on_file(partial(snapshot.add_chunk, archive, layout.schema, chunk))
                shards[shard].append(entry)
    finally:
        await pins.release()
    saved |= {name: client.state.has_flag(flag) for name, flag in _ROW_FLAGS.items()}
    return saved | {"schema": snapshot.describe(layout.schema), "shards": shards}


async def _counters(client: Client, pinned: list[Status]) -> dict[str, Any]:
    """The rows are counted as of the statuses with which they were `pinned`."""
    spec, statuses, words = client.config.spec, client.statuses(), client.state.words
    return client.counts(pinned) | {
        "finished": bool(words[state.SEALED]),
        "episodes": bool(words[state.TAKES_EPISODES]),
        "alpha": spec.alpha,
        "largest_mass": max(status.largest for status in statuses),
        "next_key": spec.ids.first_with(max(int(status.head) for status in statuses)),
        "policy_version": words[state.NEWEST_VERSION],
        "balance": client.limiter.balance,
        "streams": await client.add(state.WRITERS, 0),
    }


async def plan_restore(client: Client, archive: Archive, *, evict: bool = False) -> Restoration:
    """Raise all that could keep the archive's rows out of the buffer. It changes no row."""
    plan = await in_thread(
        Restoration, archive, client.config.spec, client.config.store_keys, evict
    )
    await client.sync()
    if client.config.spec.queue and client.fed:
        raise OptionError(
            "A checkpoint can't be restored into an hr.Fifo() that a pipeline is filling: the "
            "collectors would take the room that its rows need. Close that pipeline first, or "
            "start it with restore_from=."
        )
    if plan.schema and (schema := (await client.with_schema(plan.schema)).schema) != plan.schema:
        try:
            check_fits(plan.schema, schema)
            check_fits(schema, plan.schema)
        except SchemaError as error:
            raise SchemaError(
                f"The checkpoint {archive.name} has another schema than the buffer: {error}"
            ) from None
    if plan.pooled_bytes and client.size():
        each = plan.pooled_bytes // client.config.spec.shards
        shares = {shard: each * len(node.shards) for node in client.nodes for shard in node.shards}
        await client.on_rings(check_growth, shares)
    writers = min(int(plan.saved["streams"]), checks.MAX_WRITERS)
    await client.add(state.WRITERS, max(0, writers - await client.add(state.WRITERS, 0)))
    return plan


async def restore(client: Client, plan: Restoration) -> None:
    """Replace the buffer's rows."""
    saved, writer = plan.saved, Writer(client)
    if client.state.words[state.SEALING]:
        await client.seal(False)
    if client.table:
        await client.on_every_ring(
            Ring.clear, client.config.spec.ids.serial_from(int(saved["next_key"]))
        )
        await client.add(state.CLEARS, 1)
        for name, flag in _ROW_FLAGS.items():
            if saved.get(name):
                client.state.set_flag(flag)
        writes = plan.writes()
        try:
            while (some := await in_thread(next, writes, None)) is not None:
                store = partial(writer.store, some, deadline := Deadline("restore()"))
                await client.retry(store, deadline, client.check_open)
        except (CapacityError, DiskError):
            await client.on_every_ring(Ring.clear, 0)
            await client.add(state.CLEARS, 1)
            raise
        await client.on_every_ring(_raise_largest, plan.largest_mass)
    await client.sync()
    client.limiter.restart(plan.rows, sampled=int(saved["sampled"]), balance=saved["balance"])
    counts, words = client.counts(client.statuses()), client.state.words
    values = {
        word: words[word] + int(saved.get(name, 0)) - counts[name]
        for name, word in state.ELSEWHERE.items()
    }
    values[state.HAD_PRIORITIES] = saved["alpha"] is not None and client.config.spec.alpha is None
    if saved.get("episodes"):
        words[state.TAKES_EPISODES] = 1
    await client.assign(values)
    if saved.get("finished") and not client.fed:
        await client.seal(True)


class _SavePins:
    """Keeps the rows that one save has yet to copy from eviction.

    Invariant: however the save ends, each pin that it took or renewed is released afterwards. So
    its steps run on the background loop, where nothing cancels them, and a release follows the
    last one. Shards are pinned in their order, so that two saves can't deadlock.
    """

    def __init__(self, client: Client) -> None:
        self._client, self._over = client, False
        self._pinned: dict[int, tuple[range | Array, Status]] = {}
        self._last: tuple[int, Future[Any]] | None = None  # A shard, and the step on it.

    async def pin(self, shard: int) -> tuple[range | Array, Status]:
        """Pin the shard's present rows. Returns their serials, and its status then."""

        async def pin() -> None:
            self._pinned |= await self._client.on_rings(_pin, {shard: None}, lambda: self._over)

        await self._step(shard, pin())
        return self._pinned[shard]

    async def export(self, shard: int, rows: range | Array) -> Chunk:
        """Copy pinned rows, which frees them and renews the pin on the rest."""
        copying = self._client.on_rings(snapshot.export, {shard: rows}, lambda: self._over)
        chunk = (await self._step(shard, copying))[shard]
        self._client.notifier.notify()
        return chunk

    async def _step(self, shard: int, work: Coroutine[Any, Any, T]) -> T:
        self._last = shard, (step := background().submit(work))
        return await shielded(step)

    async def release(self) -> None:
        self._over = True
        if self._last:
            releasing = background().submit(self._release(*self._last))
            await asyncio.wait([settled(releasing)], timeout=_GRACE)

    async def _release(self, last: int, step: Future[Any]) -> None:
        """The other shards don't wait for the last step, whose machine may be stopped."""

        async def unpin(shards: set[int]) -> None:
            await self._client.on_rings(_unpin, dict.fromkeys(shards))
            self._client.notifier.notify()

        async def unpin_last() -> None:
            await settled(step)
            await unpin(self._pinned.keys() & {last})

        await together(unpin(self._pinned.keys() - {last}), unpin_last())


def _pin(ring: Ring, _: None) -> tuple[range | Array, Status]:
    return Pins.of(ring).pin()


def _unpin(ring: Ring, _: None) -> None:
    Pins.of(ring).release()


def _raise_largest(ring: Ring, mass: float) -> None:
    if ring.layout.spec.alpha is not None:
        Priorities.of(ring).raise_largest(mass)
