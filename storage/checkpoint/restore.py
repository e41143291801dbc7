"""A saved buffer as writes into another, of any capacity, number of shards and kind of storage.

Invariant: a restore that raises leaves the rows as they were. Making a `Restoration` finds all that
is wrong with the checkpoint. Then only a lack of memory for pools can refuse one of its writes. So
a buffer that has rows first calls `check_growth`, and an empty one is emptied again.
"""

import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from headrace.storage import bookkeeping
from headrace.storage.checkpoint import snapshot
from headrace.storage.checkpoint.archive import Archive
from headrace.storage.columns.bytes import unpack
from headrace.storage.columns.codecs import CODECS
from headrace.storage.errors import CapacityError, CheckpointError, DiskError
from headrace.storage.ids import RowIds
from headrace.storage.ring import kernels
from headrace.storage.ring.column import Chunk, Write
from headrace.storage.ring.layout import Layout, Spec
from headrace.storage.ring.ring import Ring
from headrace.storage.ring.rows import Rows
from headrace.storage.router import split, spread
from headrace.storage.schema import (
    INDEPENDENT,
    IS_INIT,
    PRIORITY,
    STARTS,
    Array,
    Arrays,
    Field,
    Key,
    Schema,
)
from headrace.storage.shm.memory import size as spell_size

_WRITE_BYTES = 8 << 20
_COUNTERS = dict.fromkeys(("inserted", "sampled", "streams", "balance", "next_key"), 2**62) | {
    "largest_mass": math.inf
}
_SERIALS = 2**52  # They travel as float64.


def saved_buffer(archive: Archive) -> dict[str, Any]:
    if not archive.manifest.get("buffer"):
        raise CheckpointError(f"The checkpoint {archive.name} holds no buffer.")
    saved: dict[str, Any] = archive.manifest["buffer"]
    return saved


class Restoration:
    """The buffer in an archive, read for a buffer with these options. Making one blocks.

    If the buffer is too small it refuses, unless `evict` lets it leave out the oldest rows.

    Attributes:
        saved: The buffer's part of the manifest.
        schema: What the new buffer stores of the saved keys. Empty if nothing was ever written.
        rows: How many rows it gets.
        pooled_bytes: The most memory that their frames, and their values in the heap, can take.
    """

    def __init__(
        self, archive: Archive, spec: Spec, store_keys: Collection[Key] | None, evict: bool
    ) -> None:
        self.saved = saved_buffer(archive)
        self._archive, self._spec, self._evict = archive, spec, evict
        kernels.prepare("restore")
        with archive.parsing():
            self._saved_schema = snapshot.described(self.saved["schema"])
            self._check()
            self.schema = self._saved_schema and bookkeeping.storable(
                self._saved_schema, spec.alpha, store_keys
            )
            layout = Layout(spec, self.schema) if self.schema else None
            self._in_heap = {
                key: group for group in (layout.in_heap if layout else ()) for key in group.keys
            }
            self._rows_a_write = max(1, _WRITE_BYTES // max(layout.row_bytes, 64)) if layout else 1
            self.pooled_bytes = self._pooled_bytes(layout) if layout else 0
            self._plan()

    def _check(self) -> None:
        for name, limit in _COUNTERS.items():
            if not (0 if name == "largest_mass" else -limit) <= self.saved[name] < limit:
                raise ValueError(f"{name} is out of range")
        if not all(0 <= self.saved.get(name, 0) < 2**62 for name in ("stale", "dropped")):
            raise ValueError("a count of dropped rows is out of range")
        for name in ("finished", "episodes", "unlinked", "unknown_starts"):
            if not isinstance(self.saved.get(name, False), bool):
                raise ValueError(f"{name} is neither true nor false")
        next_id, shards = int(self.saved["next_key"]), len(self.saved["shards"])
        if self._spec.ids.serial_from(next_id) >= _SERIALS:
            if RowIds(max(shards, 1)).serial_from(next_id) >= _SERIALS:
                raise ValueError("next_key is out of range")
            raise CheckpointError(
                f"The checkpoint {self._archive.name} has used more row indices than "
                f"shards={self._spec.shards} can number. Restore it into shards={shards}."
            )
        if not 0 <= (self.saved["alpha"] or 0) < math.inf:
            raise ValueError("alpha is out of range")
        for entries in zip(*self.saved["shards"], strict=True):
            for entry in entries:
                snapshot.check_chunk(self._archive, self._saved_schema, entry)
                if self._spec.alpha is not None and PRIORITY in self._saved_schema:
                    self._stored_priorities(entry)
                for *_, codec in entry.get("packed", {}).values():
                    if codec:
                        CODECS[codec].library()
                        kernels.prepare("heap")

    def _pooled_bytes(self, layout: Layout) -> int:
        """Frames that were saved shared will be shared again. Any others may all be distinct."""
        total, keys = 0, list(self._saved_schema)
        for entry in itertools.chain(*self.saved["shards"]):
            for key, frames in layout.frames.items():
                saved = entry["frames"].get(str(keys.index(key)))
                if saved and saved[0]["shape"][1] == frames.frame.nbytes:
                    total += math.prod(saved[0]["shape"])
                else:
                    total += entry["links"]["shape"][0] * 2 * self.schema[key].nbytes
            for group in layout.in_heap:
                saved = entry.get("packed", {}).get(str(keys.index(group.key)))
                if saved and saved[3:] == [group.stack, group.codec]:
                    total += saved[0]["shape"][0]
                else:
                    total += (
                        entry["links"]["shape"][0] * len(group.keys) * self.schema[group.key].nbytes
                    )
        return total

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
        if self.rows < sizes.sum() and (self._spec.queue or not self._evict):
            other = "" if self._spec.queue else ", or keep the newest with restore(evict=True)"
            raise CapacityError(
                f"The checkpoint {self._archive.name} has {sizes.sum():,} rows, which don't fit "
                f"capacity={self._spec.capacity}. Raise that{other}."
            )
        self._last, self._uncut = np.full(count + len(room), -1), count
        if not self.rows or (len(sizes) == len(room) and (sizes <= room).all()):
            self._shards = [np.broadcast_to(shard, size) for shard, size in enumerate(sizes)]
            return
        ages = np.concatenate([(np.arange(size) + 1) / size for size in sizes if size])
        kept = np.argsort(ages, kind="stable")[-self.rows :]
        chains, shards = np.concatenate(self._chains), np.full(len(ages), -1)
        shards[kept], chains[kept] = _place_chains(chains[kept], count, room)
        if self._spec.queue and self.saved.get("episodes") and chains.max() >= count:
            raise CapacityError(
                f"The episodes in the checkpoint {self._archive.name} don't fit whole into these "
                f"shards. Raise capacity, or restore it into shards={len(sizes)}."
            )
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

    def _stored_priorities(self, entry: dict[str, Any]) -> Array | None:
        """The masses of a `priority` key, which a buffer without priorities stored as data."""
        if not (column := entry["columns"].get(str(list(self._saved_schema).index(PRIORITY)))):
            return None
        rows = Rows.of({PRIORITY: self._archive.array(column)}, self._saved_schema)
        return bookkeeping.masses_in(rows, self._spec.alpha or 0.0)

    def writes(self) -> Iterator[dict[int, Write]]:
        """The writes that restore the rows. Finish each before taking the next."""
        done = [0] * len(self._chains)
        for entries in zip(*self.saved["shards"], strict=True):
            chunks, plans = list[Chunk](), []
            for source, entry in enumerate(entries):
                if count := entry["links"]["shape"][0]:
                    rows, chains = np.arange(count) + done[source], self._chains[source]
                    done[source] += count
                    plan = (rows + 1) / len(chains), chains[rows], self._shards[source][rows]
                    plans.append((*plan, np.full(count, len(chunks)), np.arange(count)))
                    chunks.append(self._read(entry))
            if chunks:
                yield from self._round(chunks, *map(np.concatenate, zip(*plans, strict=True)))

    def _read(self, entry: dict[str, Any]) -> Chunk:
        chunk = snapshot.read_chunk(self._archive, self._saved_schema, entry)
        if self._spec.alpha is not None and PRIORITY in self._saved_schema:
            chunk.masses = self._stored_priorities(entry)
        else:
            chunk.masses = self._convert(
                np.ones(len(chunk.links)) if chunk.masses is None else chunk.masses
            )
        return chunk

    def _round(
        self,
        chunks: list[Chunk],
        ages: Array,
        chains: Array,
        shards: Array,
        sources: Array,
        places: Array,
    ) -> Iterator[dict[int, Write]]:
        """Merge one round's chunks by age. The arrays are by row."""
        fields = {key: self._form(key, chunks[0]) for key in self.schema}
        values = [self._values(chunk, fields) for chunk in chunks]
        order = np.argsort(ages, kind="stable")
        order = order[shards[order] >= 0]
        for first in range(0, len(order), self._rows_a_write):
            some = order[first : first + self._rows_a_write]
            arrays = {k: np.empty((len(some), *f.shape), f.numpy) for k, f in fields.items()}
            flags, masses = np.empty(len(some), np.uint8), np.empty(len(some))
            for source in np.unique(sources[some]).tolist():
                chunk, targets = chunks[source], np.flatnonzero(sources[some] == source)
                rows = places[some[targets]]
                flags[targets] = chunk.links[rows] & 3
                if chunk.marks is not None:
                    flags[targets] |= chunk.marks[rows] & (STARTS | INDEPENDENT)
                masses[targets] = 1.0 if chunk.masses is None else chunk.masses[rows]
                _expand(values[source], rows, arrays, targets)
            if chunks[0].marks is None:  # A queue asks this only of an episode's first row.
                starts = chains[some] < self._uncut
                if IS_INIT in arrays:
                    starts = np.asarray(arrays[IS_INIT].reshape(len(some), -1).any(1))
                flags[starts] |= STARTS
            data = bookkeeping.Prepared(Rows.of(arrays, fields), flags, masses=masses)
            yield split(data, shards[some], chains[some], self._last)

    def _form(self, key: Key, chunk: Chunk) -> Field:
        """A key that stays compressed the same way is written as it is, so JPEG loses no more."""
        group = self._in_heap.get(key)
        if group and group.codec and (saved := chunk.packed.get(group.key)):
            wanted = group.codec, group.stack, len(group.keys) * group.stack
            if (saved.codec, saved.stack, saved.refs.shape[1]) == wanted:
                return Field((group.stack,), "bytes")
        return self.schema[key]

    def _values(self, chunk: Chunk, fields: Schema) -> dict[Key, tuple[Array, Array | None]]:
        """Each key's rows, or its distinct values and which of those make each row."""
        values: dict[Key, tuple[Array, Array | None]] = {
            k: (v, None) for k, v in chunk.columns.items()
        }
        shared = [(key, *pair, 2) for key, pair in chunk.frames.items()]
        for key, packed in chunk.packed.items():
            as_stored = key in fields and fields[key].dtype == "bytes"
            distinct = unpack(key, packed, self._saved_schema[key], as_stored)
            shared.append((key, distinct, packed.refs, packed.refs.shape[1] // packed.stack))
        for key, distinct, refs, count in shared:
            for twin, own in zip((key, ("next", *key)), np.hsplit(refs, count), strict=False):
                values[twin] = distinct, own
        return values


def check_growth(ring: Ring, nbytes: int) -> None:
    """Refuse a restore for which the pools on this ring's machine might not grow to `nbytes`."""
    try:
        for column in ring.columns:
            column.check_room(nbytes)
    except (CapacityError, DiskError) as error:
        raise type(error)(
            f"The checkpoint's rows may need up to {spell_size(nbytes)} here, so they could fail "
            f"to fit after the present rows are dropped. To try anyway, call clear() first. {error}"
        ) from None


def _expand(
    values: dict[Key, tuple[Array, Array | None]], rows: Array, arrays: Arrays, targets: Array
) -> None:
    """Copy some of a chunk's rows into `arrays`, with shared values made whole."""
    for key, array in arrays.items():
        distinct, refs = values[key]
        whole = distinct[rows if refs is None else refs[rows]]
        if refs is not None and array.dtype != object:
            whole = whole.reshape(len(rows), -1).view(array.dtype)
        array[targets] = whole.reshape(len(rows), *array.shape[1:])


def _place_chains(chains: Array, count: int, room: list[int]) -> tuple[Array, Array]:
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
    placed = spread(len(singles), [max(room) - free for free in room])
    shards[singles] = 0 if placed is None else placed
    return shards, chains
