"""Saving a live buffer into an archive, and filling a buffer from one.

A save takes the rows that each shard holds when it begins. Writers go on meanwhile, and wait only
if they are about to evict a row that isn't saved yet.
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from operator import methodcaller
from typing import Any, TypeVar

import torch

from headrace.actors.replay import rate_limiter, state
from headrace.actors.replay.client import Link
from headrace.actors.replay.writing import Writer
from headrace.storage.checkpoint import snapshot
from headrace.storage.checkpoint.archive import Archive, ArchiveWriter, Entry
from headrace.storage.errors import CheckpointError, SchemaError
from headrace.storage.ring.layout import Layout
from headrace.storage.sample.reader import Reader
from headrace.storage.schema import Field, check_fits
from headrace.storage.tensors.arrays import field_of, to_array, to_tensor
from headrace.storage.threads import in_thread
from headrace.storage.write.bookkeeping import check_unreserved

T = TypeVar("T")


@contextlib.asynccontextmanager
async def writing(
    path: str | os.PathLike[str],
) -> AsyncIterator[tuple[ArchiveWriter, dict[str, Any]]]:
    """An archive and its manifest, committed if the block ends well."""
    archive, manifest = ArchiveWriter(path), dict[str, Any]()
    try:
        yield archive, manifest
        await _to_the_end(archive.commit, manifest)
    finally:
        archive.abandon()


async def _uncut(work: Awaitable[T]) -> T:
    """A cancelled caller waits for the step, which must not outlast the file or renew a hold."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([asyncio.gather(task, return_exceptions=True)])
        raise


async def _to_the_end(function: Callable[..., T], *args: Any) -> T:
    return await _uncut(in_thread(function, *args))


@contextlib.asynccontextmanager
async def reading(path: str | os.PathLike[str]) -> AsyncIterator[Archive]:
    with contextlib.closing(await in_thread(Archive, path)) as archive:
        yield archive


async def add_tensors(
    archive: ArchiveWriter, tensors: Mapping[str, torch.Tensor]
) -> dict[str, Entry]:
    def add() -> dict[str, Entry]:
        return {n: archive.add(to_array(t), field_of((n,), t, 0).dtype) for n, t in tensors.items()}

    return await _to_the_end(add)


def read_tensors(archive: Archive, entries: Mapping[str, Entry]) -> dict[str, torch.Tensor]:
    return {n: to_tensor(archive.array(e), Field((), e["dtype"])) for n, e in entries.items()}


async def on_rings(link: Link, method: str, *args: Any) -> list[Any]:
    """Call a method of every ring, one after another, so that two callers can't deadlock."""
    call, shards = methodcaller(method, *args), range(link.config.spec.shards)
    return [await link.on_shard(shard, call, method, *args) for shard in shards]


async def save_buffer(link: Link, archive: ArchiveWriter) -> dict[str, Any]:
    """Add the rows to the archive. Returns the buffer's part of the manifest."""
    await link.sync()
    if (reader := link.reader) is None:
        return await _counters(link) | {"schema": [], "shards": []}
    schema = reader.layout.schema
    shards: list[list[Entry]] = [[] for _ in range(link.config.spec.shards)]
    try:
        ranges = await _uncut(on_rings(link, "begin_hold"))
        saved = await _counters(link) | {"schema": snapshot.describe(schema), "shards": shards}
        bounds = snapshot.chunk_bounds(reader.layout, ranges)
        for step in range(len(bounds[0]) - 1):
            for shard, serials in enumerate(bounds):
                chunk = await _uncut(_export(link, reader, shard, *serials[step : step + 2]))
                shards[shard].append(await _to_the_end(snapshot.add_chunk, archive, schema, chunk))
    finally:
        if link.reader:
            await _uncut(on_rings(link, "hold", None))
    return saved


async def _export(link: Link, reader: Reader, shard: int, first: int, end: int) -> Any:
    def export(_: object) -> snapshot.Chunk:
        return snapshot.export(reader, shard, first, end)

    return await link.on_shard(shard, export, "export", first, end)


async def _counters(link: Link) -> dict[str, Any]:
    spec, statuses = link.config.spec, link.statuses()
    return {
        "alpha": spec.alpha,
        "largest_mass": max(status.largest for status in statuses),
        "next_key": max(int(status.head) for status in statuses) << spec.shift,
        "inserted": inserted(link),
        "sampled": link.board.ledger.total(rate_limiter.SAMPLED),
        "balance": link.board.ledger.balance,
        "streams": await link.ask(link.home, "add", state.STREAMS, 0),
    }


def inserted(link: Link) -> int:
    present = sum(int(status.inserted) for status in link.statuses())
    return present + link.board.words[state.INSERTED_ELSEWHERE]


async def restore_buffer(link: Link, archive: Archive) -> None:
    """Replace the buffer's rows. All that can refuse them comes before the first change."""
    spec = link.config.spec
    try:
        rows = await in_thread(snapshot.Snapshot, archive, spec)
    except (KeyError, TypeError, IndexError) as error:
        raise CheckpointError(f"The checkpoint {archive.name} has a malformed manifest.") from error
    saved = rows.saved
    await link.refresh()
    if rows.schema:
        Layout(spec, rows.schema)
        check_unreserved(rows.schema, spec.alpha)
        schema = (await link.with_schema(rows.schema)).layout.schema
        if schema != rows.schema:
            try:
                check_fits(rows.schema, schema)
                check_fits(schema, rows.schema)
            except SchemaError as error:
                message = (
                    f"The checkpoint {archive.name} has another schema than the buffer: {error}"
                )
                raise SchemaError(message) from None
    if link.reader:
        await on_rings(link, "clear", -(-saved["next_key"] >> spec.shift))
        writer, rounds = Writer(link), rows.rounds()
        while (writes := await in_thread(next, rounds, None)) is not None:
            await writer.store(writes)
        await on_rings(link, "raise_largest", rows.largest_mass)
    await link.sync()
    shared = link.board
    shared.ledger.add(
        rate_limiter.SAMPLED, saved["sampled"] - shared.ledger.total(rate_limiter.SAMPLED)
    )
    shared.ledger.restart(rows.rows, saved["balance"])
    await link.ask(link.home, "add", state.INSERTED_ELSEWHERE, saved["inserted"] - inserted(link))
    await link.ask(link.home, "add", state.STREAMS, saved["streams"])
