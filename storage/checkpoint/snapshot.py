"""A buffer's rows as chunks of an archive.

Each shard is saved oldest first, in the same number of chunks. The nth chunks of all shards make a
*round* of about the same age, and restoring merges round by round, so the oldest rows are still
the first to be evicted.
"""

import math
from collections.abc import Sequence

import numpy as np

from headrace.storage.checkpoint.archive import Archive, ArchiveWriter, Entry
from headrace.storage.columns.codecs import CODECS
from headrace.storage.columns.gather import Gathers
from headrace.storage.errors import CheckpointError
from headrace.storage.ids import as_array
from headrace.storage.ring import kernels
from headrace.storage.ring.column import Chunk, PackedValues
from headrace.storage.ring.layout import Layout
from headrace.storage.ring.pins import Pins
from headrace.storage.ring.priorities import Priorities
from headrace.storage.ring.queue import Queue
from headrace.storage.ring.ring import Ring
from headrace.storage.sample.batch import on_host
from headrace.storage.schema import DTYPES, Array, Arrays, Field, Schema, check_keys, with_agents

_CHUNK_BYTES = 8 << 20
_ROUND_CHUNKS = 8  # With more shards than this, chunks get smaller, so that a round doesn't grow.


def plan_rounds(
    layout: Layout, held: Sequence[range | Array], nbytes: float
) -> list[list[range | Array]]:
    """For each round, the serials of each shard's chunk. `nbytes` is the largest ring's memory."""
    shard_bytes = max(map(len, held)) * (layout.reserved_bytes - layout.meta_bytes) / layout.rows
    shard_bytes += max(0, nbytes - layout.reserved_bytes)
    rounds = int(shard_bytes * max(1, len(held) / _ROUND_CHUNKS) // _CHUNK_BYTES) + 1
    return [
        [rows[len(rows) * n // rounds : len(rows) * (n + 1) // rounds] for rows in held]
        for n in range(rounds)
    ]


def export(ring: Ring, rows: range | Array) -> Chunk:
    """Copy rows that are pinned for a save, and unpin them."""
    if not len(rows) or ring.origin > rows[-1] + 1:
        return Chunk()  # In the second case, they were lost with their machine.
    serials = as_array(rows)
    slots = serials % ring.capacity
    chunk = Chunk(ring.links[slots] & (1 << kernels.RUN_SHIFT) - 1)
    chunk.columns = _fixed_keys(ring, ring.ids(serials))
    if ring.layout.spec.alpha is not None:
        chunk.masses = Priorities.of(ring).masses(slots)
    if ring.layout.spec.queue:
        chunk.marks = Queue.of(ring).saved_marks(slots)
    for column in ring.columns:
        column.save(slots, chunk)
    if ring.tail > rows[0]:
        raise CheckpointError(
            f"The save stalled for so long that shard {ring.shard} overwrote its rows."
        )
    Pins.of(ring).release(int(rows[-1]) + 1)
    return chunk


def _fixed_keys(ring: Ring, ids: Array) -> Arrays:
    """If an update overtakes the copy, it is made again under the lock."""
    gather, keys = Gathers(ring.layout, {ring.shard: ring}).to(None), tuple(ring.layout.columns)
    before = kernels.versions(ring.addresses[None])
    leaves = gather(ids, keys)
    if before < 0 or kernels.versions(ring.addresses[None]) != before:
        with ring.locked():
            leaves = gather(ids, keys)
    return {key: on_host(leaf) for key, leaf in leaves.items()}


def close_gaps(chunk: Chunk, rows: Array, saved: Array) -> None:
    """Make the links of a queue's chunk count only the `saved` serials, which are the unread."""
    targets = rows + (chunk.links >> 2)
    places = saved.searchsorted(targets).clip(max=len(saved) - 1)
    distances = np.where(saved[places] == targets, places - saved.searchsorted(rows), 0)
    chunk.links = distances << 2 | chunk.links & 3


def add_chunk(archive: ArchiveWriter, schema: Schema, chunk: Chunk) -> Entry:
    places = {key: str(place) for place, key in enumerate(schema)}
    return {
        "links": archive.add(chunk.links),
        "masses": None if chunk.masses is None else archive.add(chunk.masses),
        "marks": None if chunk.marks is None else archive.add(chunk.marks),
        "columns": {places[k]: archive.add(v, schema[k].dtype) for k, v in chunk.columns.items()},
        "frames": {places[k]: list(map(archive.add, pair)) for k, pair in chunk.frames.items()},
        "packed": {
            places[key]: [*map(archive.add, values[:3]), values.stack, values.codec]
            for key, values in chunk.packed.items()
        },
    }


def read_chunk(archive: Archive, schema: Schema, entry: Entry) -> Chunk:
    keys, read = list(schema), archive.array
    return Chunk(
        read(entry["links"]),
        read(entry["masses"]) if entry["masses"] else None,
        {keys[int(place)]: read(column) for place, column in entry["columns"].items()},
        {keys[int(place)]: (read(a), read(b)) for place, (a, b) in entry["frames"].items()},
        {
            keys[int(place)]: PackedValues(read(data), read(lengths), read(refs), stack, codec)
            for place, (data, lengths, refs, stack, codec) in entry.get("packed", {}).items()
        },
        read(entry["marks"]) if entry.get("marks") else None,
    )


def check_chunk(archive: Archive, schema: Schema, entry: Entry) -> None:
    """Raise ValueError unless the chunk's arrays are what the schema says. Kernels trust them."""
    keys, (rows,) = list(schema), entry["links"]["shape"]

    def expect(array: Entry, shape: tuple[int, ...], dtype: str, what: object) -> None:
        archive.check(array)
        if (tuple(array["shape"]), array["dtype"]) != (shape, dtype):
            raise ValueError(f"the array of {what} is not {Field(shape, dtype)}")

    expect(entry["links"], (rows,), "int64", "links")
    if not rows:
        return
    if entry["masses"]:
        expect(entry["masses"], (rows,), "float64", "masses")
        masses = archive.array(entry["masses"])
        if not ((masses >= kernels.TINY) & (masses <= kernels.HEAVIEST)).all():
            raise ValueError("a priority is out of range")
    if entry.get("marks"):
        expect(entry["marks"], (rows,), "uint8", "marks")
    found = []
    for place, column in entry["columns"].items():
        found.append(key := keys[int(place)])
        expect(column, (rows, *schema[key].shape), schema[key].dtype, key)
    for place, (frames, refs) in entry["frames"].items():
        found += [key := keys[int(place)], twin := ("next", *key)]
        count, stack = frames["shape"][0], refs["shape"][1] // 2
        expect(refs, (rows, 2 * stack), "int32", f"{key}'s references")
        expect(frames, (count, schema[key].nbytes // max(stack, 1)), "uint8", f"{key}'s frames")
        numbers = archive.array(refs)
        whole = stack * frames["shape"][1] == schema[key].nbytes and schema[twin] == schema[key]
        if not (whole and 0 <= numbers.min() <= numbers.max() < count):
            raise ValueError(f"the frames of {key} don't make its rows")
    for place, (data, lengths, refs, stack, codec) in entry.get("packed", {}).items():
        field = schema[key := keys[int(place)]]
        own = [key, ("next", *key)] if refs["shape"][1] > stack else [key]
        found += own
        expect(refs, (rows, len(own) * stack), "int32", f"{key}'s references")
        expect(lengths, tuple(lengths["shape"][:1]), "int64", f"{key}'s lengths")
        sizes, numbers = archive.array(lengths), archive.array(refs)
        expect(data, (sum(sizes.tolist()),), "uint8", f"{key}'s bytes")
        if field.variable:
            whole = stack == math.prod(field.shape) and codec is None
        else:
            whole = codec in CODECS and (stack == 1 or field.shape[:1] == (stack,))
        whole &= sizes.min() >= 0 and not (field.item and (sizes % field.item.nbytes).any())
        if not (
            whole and schema[own[-1]] == field and 0 <= numbers.min() <= numbers.max() < len(sizes)
        ):
            raise ValueError(f"the values of {key} don't make its rows")
    if sorted(found) != sorted(keys):
        raise ValueError("a chunk doesn't have the schema's keys")


def describe(schema: Schema) -> list[Entry]:
    return [
        {"key": k, "shape": f.shape, "dtype": f.dtype, "agents": f.agents}
        | ({"item": {"shape": f.item.shape, "dtype": f.item.dtype}} if f.item else {})
        for k, f in schema.items()
    ]


def described(entries: Sequence[Entry]) -> Schema:
    """Undo `describe`. Raises ValueError for what it can't have written."""
    schema = {tuple(entry["key"]): _field(entry) for entry in entries}
    for key in schema:
        if not (key and all(isinstance(name, str) for name in key)):
            raise ValueError(f"{key} can't be a key")
    check_keys(schema)
    if all("agents" in entry for entry in entries):
        return schema
    # Older files don't say. Their groups of agents had an action, and a mask or a reward.
    acting = {key[0] for key in schema if key[1:2] == ("action",)}
    return with_agents(
        schema, {n for n in acting if {(n, "mask"), ("next", n, "reward")} & {*schema}}
    )


def _field(entry: Entry) -> Field:
    item = _field(entry["item"]) if entry["dtype"] == "ragged" else None
    field = Field(
        tuple(entry["shape"]), entry["dtype"], item=item, agents=bool(entry.get("agents"))
    )
    sized = all(type(size) is int and size >= 0 for size in field.shape)
    if not (sized and (field.dtype == "text" or (item or field).dtype in DTYPES)):
        raise ValueError(f"a key can't be {field}")
    return field
