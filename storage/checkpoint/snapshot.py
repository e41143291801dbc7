"""A buffer's rows as chunks of an archive, and back into any number of shards.

Each shard is saved oldest first, in the same number of chunks. The nth chunks of all shards make a
*round* of about the same age, and restoring merges round by round, so the oldest rows are still
the first to be evicted.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.storage.checkpoint.archive import Archive, ArchiveWriter, Entry
from headrace.storage.errors import CheckpointError
from headrace.storage.ring import kernels
from headrace.storage.ring.layout import Layout, Spec
from headrace.storage.ring.ring import Write
from headrace.storage.ring.rows import Rows
from headrace.storage.sample.items import Part
from headrace.storage.sample.reader import Reader
from headrace.storage.schema import Array, Arrays, Field, Key, Schema
from headrace.storage.write.bookkeeping import Prepared
from headrace.storage.write.router import spread, writes

_CHUNK_BYTES = 8 << 20

_log = logging.getLogger("headrace")


@dataclass
class Chunk:
    """Consecutive rows of one shard. `frames` has each compact key's frames and references."""

    links: Array
    masses: Array | None
    columns: Arrays
    frames: dict[Key, tuple[Array, Array]]


def chunk_bounds(layout: Layout, ranges: Sequence[tuple[int, int]]) -> list[list[int]]:
    """For each shard, the serials at which its rounds begin and end."""
    row_bytes = layout.reserved_data_bytes / layout.rows
    rounds = int(max(end - first for first, end in ranges) * row_bytes // _CHUNK_BYTES) + 1
    return [[a + (b - a) * n // rounds for n in range(rounds + 1)] for a, b in ranges]


def export(reader: Reader, shard: int, first: int, end: int) -> Chunk:
    """Copy rows that the ring holds for a save, and free them for eviction."""
    ring, layout = reader.rings[shard], reader.layout
    slots = ring.slots(first, end)
    keys = np.arange(first, end) << layout.spec.shift | shard
    wanted = tuple(layout.columns)
    columns = reader.gather()(keys, None, wanted) if wanted and end > first else {}
    frames = {}
    for store in ring.frames:
        numbers, refs = np.unique(store.refs[slots], return_inverse=True)
        frames[store.pool.key] = ring.columns.read_frames(store.pool, numbers), refs.astype("i4")
    masses = ring.tree.leaves[slots] if ring.tree else None
    chunk = Chunk(ring.links[slots], masses, Part(keys, None, columns).on_host().leaves, frames)
    if ring.tail > first:
        raise CheckpointError(
            f"The save stalled for so long that shard {shard} overwrote its rows."
        )
    ring.hold(end)
    return chunk


def add_chunk(archive: ArchiveWriter, schema: Schema, chunk: Chunk) -> Entry:
    places = {key: str(place) for place, key in enumerate(schema)}
    return {
        "links": archive.add(chunk.links),
        "masses": None if chunk.masses is None else archive.add(chunk.masses),
        "columns": {places[k]: archive.add(v, schema[k].dtype) for k, v in chunk.columns.items()},
        "frames": {places[k]: list(map(archive.add, pair)) for k, pair in chunk.frames.items()},
    }


def describe(schema: Schema) -> list[Entry]:
    return [{"key": k, "shape": f.shape, "dtype": f.dtype} for k, f in schema.items()]


class Snapshot:
    """The buffer in an archive, read for a buffer of `spec`."""

    def __init__(self, archive: Archive, spec: Spec) -> None:
        if not archive.manifest.get("buffer"):
            raise CheckpointError(f"The checkpoint {archive.name} holds no buffer.")
        self.saved: dict[str, Any] = archive.manifest["buffer"]
        self.schema: Schema = {
            tuple(entry["key"]): Field(tuple(entry["shape"]), entry["dtype"])
            for entry in self.saved["schema"]
        }
        self._archive, self._spec = archive, spec
        kernels.prepare("restore")
        self._plan()

    def _plan(self) -> None:
        """Give each saved row a chain, and a shard or -1."""
        self._chains, count = list[Array](), 0
        for chunks in self.saved["shards"]:
            links = np.concatenate([self._archive.array(chunk["links"]) for chunk in chunks])
            labels = np.full(len(links), -1)
            found = kernels.label_chains(links, labels)
            self._chains.append(labels + count)
            count += found
        sizes = np.array([len(labels) for labels in self._chains], np.int64)
        room = [self._spec.shard_capacity(shard) for shard in range(self._spec.shards)]
        self.rows = min(int(sizes.sum()), self._spec.capacity)
        self._last = np.full(count + len(room), -1)
        if len(sizes) == len(room) and (sizes <= room).all():
            self._shards = [np.full(size, shard) for shard, size in enumerate(sizes)]
            return
        if not self.rows:
            self._shards = self._chains
            return
        ages = np.concatenate([(np.arange(size) + 1) / size for size in sizes if size])
        kept = np.argsort(ages, kind="stable")[-self.rows :]
        if len(kept) < len(ages):
            _log.warning(
                "The checkpoint %s has %d rows. Only the newest %d fit this buffer.",
                self._archive.name,
                len(ages),
                len(kept),
            )
        chains, shards = np.concatenate(self._chains), np.full(len(ages), -1)
        shards[kept], chains[kept] = _deal_chains(chains[kept], count, room)
        self._chains, self._shards = (np.split(a, sizes.cumsum()[:-1]) for a in (chains, shards))

    @property
    def largest_mass(self) -> float:
        largest = self.saved["largest_mass"]
        return float(self._convert(np.array(largest))) if largest else 0.0

    def _convert(self, masses: Array) -> Array:
        """Saved masses, under this buffer's alpha."""
        saved, alpha = self.saved["alpha"], self._spec.alpha
        if saved == alpha:
            return masses
        if not saved or not alpha:
            return np.ones_like(masses)
        with np.errstate(over="ignore", under="ignore"):
            converted = np.clip(masses ** (alpha / saved), kernels.LIGHTEST, kernels.HEAVIEST)
        return np.where(masses > kernels.TINY, converted, masses)

    def rounds(self) -> Iterator[dict[int, Write]]:
        """The writes that restore the rows. Finish each before taking the next."""
        done = [0] * len(self._chains)
        for entries in zip(*self.saved["shards"], strict=True):
            pieces = []
            for source, entry in enumerate(entries):
                if count := entry["links"]["shape"][0]:
                    span = slice(done[source], done[source] + count)
                    done[source] += count
                    piece = self._read(entry)
                    chains = self._chains[source]
                    piece["age"] = np.arange(span.start + 1, span.stop + 1) / len(chains)
                    piece["chain"], piece["shard"] = chains[span], self._shards[source][span]
                    pieces.append(piece)
            if pieces:
                yield self._writes(pieces)

    def _read(self, entry: Entry) -> dict[Any, Array]:
        keys, read = list(self.schema), self._archive.array
        piece: dict[Any, Array] = {keys[int(n)]: read(e) for n, e in entry["columns"].items()}
        for place, (frames, refs) in entry["frames"].items():
            key, pool = keys[int(place)], read(frames)
            field = self.schema[key]
            for name, numbers in zip((key, ("next", *key)), np.hsplit(read(refs), 2), strict=True):
                piece[name] = pool[numbers].view(field.numpy).reshape(-1, *field.shape)
        piece["flags"] = (read(entry["links"]) & 3).astype(np.uint8)
        if entry["masses"] and self._spec.alpha is not None:
            piece["masses"] = self._convert(read(entry["masses"]))
        return piece

    def _writes(self, pieces: list[dict[Any, Array]]) -> dict[int, Write]:
        merged = pieces[0]
        if len(pieces) > 1:
            order = np.argsort(np.concatenate([piece["age"] for piece in pieces]), kind="stable")
            merged = {name: np.concatenate([p[name] for p in pieces])[order] for name in merged}
        rows = Rows.of({key: merged[key] for key in self.schema}, self.schema)
        data = Prepared(rows, merged["flags"], None, merged.get("masses"), [])
        return writes(data, merged["shard"], merged["chain"], self._last)


def _deal_chains(chains: Array, count: int, room: list[int]) -> tuple[Array, Array]:
    """Give whole chains to the emptiest shard, cutting one only where it fills a shard.

    Returns each row's shard, and its chain after the cuts.
    """
    sizes = np.bincount(chains)
    order, ends = np.argsort(chains, kind="stable"), sizes.cumsum()
    shards = np.empty(len(chains), np.int64)
    long = np.flatnonzero(sizes > 1)
    singles = np.flatnonzero(sizes[chains] == 1)
    for chain in long[np.argsort(-sizes[long], kind="stable")].tolist():
        rows = order[ends[chain] - sizes[chain] : ends[chain]]
        while len(rows):
            shard = room.index(max(room))
            taken, rows = rows[: room[shard]], rows[room[shard] :]
            shards[taken] = shard
            room[shard] -= len(taken)
            if len(rows):
                chains[rows], count = count, count + 1
    dealt = spread(len(singles), [max(room) - free for free in room])
    shards[singles] = 0 if dealt is None else dealt
    return shards, chains
