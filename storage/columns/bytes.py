"""Values whose size differs from row to row: text, ragged keys and compressed ones.

They lie one after another in a *heap*, a pool of pages that grows as needed. A value may run on
from one page into the next of its chain. A row holds a *ref* to each of its values: one word, with
the value's place and length. Consecutive rows that repeat a value share it.

A reader may follow a ref that a writer is replacing. Any ref and any chain lead only to reserved
pages, so that copy is harmless. The reader checks `tail` before a codec sees the bytes.
"""

import copy
import math
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from headrace.storage.columns.codecs import CODECS
from headrace.storage.columns.frames import chain_ends, match
from headrace.storage.columns.pool import Pool
from headrace.storage.errors import CapacityError, DiskError
from headrace.storage.recycling import Recycler
from headrace.storage.ring import kernels
from headrace.storage.ring.column import Chunk, Column, PackedValues, Write
from headrace.storage.ring.kernels import LENGTH_BITS, PAGE
from headrace.storage.ring.layout import BytesLayout, Layout, Spec
from headrace.storage.ring.ring import Ring, address_table
from headrace.storage.ring.rows import Spans, VariableLeaf, object_array
from headrace.storage.schema import Array, Field, Key, aligned
from headrace.storage.shm.machine import free_memory, total_memory
from headrace.storage.shm.memory import Segment, size
from headrace.storage.threads import QUICK_BYTES, may_block

_LARGEST_HEAP = 8 << 63 - LENGTH_BITS  # A ref counts its place in words.
_ADDRESS_SPACE = 1 << 45  # For the heaps of all shards.
_GROWTH = 2 << 20  # The least that a heap grows by: one huge page.
_QUICK_VALUES = 1 << 13


def create_heap(spec: Spec) -> Segment:
    """A segment with addresses for all the memory or disk there is. None of it is reserved yet."""
    there = shutil.disk_usage(spec.directory).total if spec.directory else total_memory()
    nbytes = min(there, _LARGEST_HEAP, _ADDRESS_SPACE // spec.shards) + _GROWTH
    return Segment.create(nbytes, spec.directory, sparse=True)


class Heap:
    """One ring's pages. The segment starts with each page's last use, and then with its successor.

    Attributes:
        addresses: Those of the successors and of the pages, as the kernels take them.
    """

    def __init__(self, segment: Segment, state: Array) -> None:
        limit = (len(segment.bytes) - _GROWTH) // (PAGE + 16)
        last_use, self._successors = segment.array(0, (2, limit), np.int64)
        self.segment, start = segment, aligned(16 * limit, _GROWTH)
        reserve = partial(_reserve, segment, limit, start)
        self.pool = Pool(state[:2], last_use, 0, reserve, step=_GROWTH // PAGE)
        self.addresses = np.array([self._successors.ctypes.data, segment.address + start])
        self._cursor = state[2:].data  # Where the next value goes. At a page's start, none is open.

    def pages_of(self, refs: Array) -> tuple[Array, Array]:
        """The pages that these values lie in, one value after another, and how many each has."""
        lengths = _lengths(refs)
        counts = ((refs >> LENGTH_BITS) * 8 % PAGE + lengths + PAGE - 1) // PAGE * (lengths > 0)
        pages = np.empty(counts.sum(), np.int64)
        kernels.list_pages(self._successors, refs, counts, pages)
        return pages, counts

    def find_room(self, lengths: Array, tail: int, shared: Array) -> Array:
        """The free pages that values of these lengths need, beside the open page."""
        cursor, kept = self._cursor[0], self.pages_of(shared)[0]
        if room := -cursor % PAGE:
            kept = np.append(kept, cursor // PAGE)
        needed = int((lengths + 7 & -8).sum()) - room
        return self.pool.find(max(0, -(-needed // PAGE)), tail, kept)

    def append(self, addresses: Array, lengths: Array, pages: Array) -> Array:
        """Copy values into the room that was found. Returns their refs."""
        refs = np.empty_like(lengths)
        self._cursor[0] = kernels.write_values(
            self.addresses, self._cursor[0], pages, addresses, lengths, refs
        )
        self.pool.take(pages)
        return refs

    def read(self, refs: Array) -> Spans:
        return _copy(self.addresses[None], np.zeros_like(refs), refs)


def _reserve(segment: Segment, limit: int, start: int, first: int, end: int) -> None:
    problem = (
        f"The buffer's text, ragged and compressed values have outgrown the {size(first * PAGE)} "
        "that one shard has for them, so this write is refused. No row was lost."
    )
    if end > limit:
        raise CapacityError(f"{problem} Lower capacity, or use more shards or directory=.")
    try:
        for offset, each in ((start, PAGE), (0, 8), (8 * limit, 8)):
            segment.reserve(offset + first * each, (end - first) * each)
    except (CapacityError, DiskError) as error:
        raise type(error)(f"{problem} {error}") from None


def _lengths(refs: Array) -> Array:
    return refs & (1 << LENGTH_BITS) - 1


def _copy(
    heaps: Array,
    shards: Array,
    refs: Array,
    stride: int | None = None,
    empty: Callable[..., Array] = np.empty,
) -> Spans:
    """Copy values into a new array: side by side, or `stride` bytes apart with zeros between."""
    lengths = _lengths(refs)
    if (nbytes := int(lengths.sum()) if stride is None else stride * len(refs)) > QUICK_BYTES:
        may_block()
        if nbytes > (free := free_memory()):
            raise CapacityError(
                f"This batch needs {size(nbytes)}, and {size(free)} of memory is available. Ask "
                "for fewer rows or keys, or pass jagged=True to leave out the padding."
            )
    data = empty((nbytes,), np.uint8)
    if stride is None:
        offsets = lengths.cumsum() - lengths
    else:
        data[:], offsets = 0, np.arange(len(refs)) * stride
    addresses = offsets + data.ctypes.data
    kernels.read_values(heaps, shards, refs, addresses)
    return Spans(addresses, lengths, data)


class BytesPlan(NamedTuple):
    """`codes` has each row's refs, with `-1 - n` for the nth of `new`, which go into `pages`."""

    codes: Array
    new: Spans
    pages: Array


class BytesColumn(Column):
    """All of a ring's keys that are in its heap."""

    def __init__(self, layout: Layout, capacity: int, meta: Segment, heap: Segment) -> None:
        kernels.prepare("frames", "heap")  # Only the schema tells that they are needed.
        self.heap = Heap(heap, meta.array(layout.heap, (3,), np.int64))
        self._refs = meta.array(layout.heap_refs, (capacity, layout.heap_width), np.int64)
        self._groups = layout.in_heap
        self.codecs = {g.key: CODECS[g.codec](g.key, g.value) for g in self._groups if g.codec}

    @classmethod
    def of(cls, ring: Ring) -> Self:
        return next(column for column in ring.columns if isinstance(column, cls))

    @property
    def grown_bytes(self) -> int:
        return self.heap.pool.reserved * PAGE

    def check_room(self, nbytes: int) -> None:
        self.heap.segment.check_room(nbytes - self.grown_bytes)

    def check(self, write: Write, held: range, tail: int) -> BytesPlan:
        """Compress the new values, and find those that repeat the row before them."""
        chains, last = chain_ends(write)
        if held:  # A chain that begins here may still repeat the newest row, as a task's text does.
            last = np.where((last >= held.start) & (last < held.stop), last, held[-1])
        stored = self._refs[last % len(self._refs)] if held else None
        codes, count = np.empty((len(chains), self._refs.shape[1]), np.int64), 0
        addresses, lengths, owners = [], [], []
        for group in self._groups:
            values, before = self._values(group, write, chains, len(last)), None
            if stored is not None:
                refs = stored[:, group.columns][:, -group.stack :].copy()
                before = refs, self.heap.read(refs.ravel())
            own, fresh = match(values, chains, len(last), group.stack, before)
            codes[:, group.columns] = np.where(own < 0, own - count, own)
            addresses.append(values.addresses.ravel()[fresh])
            lengths.append(values.lengths.ravel()[fresh])
            owners.append(values.owner)
            count += len(fresh)
        new = Spans(np.concatenate(addresses), np.concatenate(lengths), owners)
        if new.lengths.sum() > QUICK_BYTES:
            may_block()
        return BytesPlan(codes, new, self.heap.find_room(new.lengths, tail, codes[codes >= 0]))

    def _values(self, group: BytesLayout, write: Write, chains: Array, count: int) -> Spans:
        """The bytes to store, as `[rows, values]`. A restore gives compressed ones as they are."""
        leaves = [write.rows.leaves[key] for key in group.keys]
        if variable := [leaf.spans for leaf in leaves if isinstance(leaf, VariableLeaf)]:
            addresses = np.hstack([spans.addresses[write.select] for spans in variable])
            lengths = np.hstack([spans.lengths[write.select] for spans in variable])
            return Spans(addresses, lengths, leaves)
        firsts = [leaf.addresses(write.select) for leaf in leaves]
        frames = Spans.of_stacks(firsts, group.stack, group.value.nbytes)
        codes, fresh = match(frames, chains, count, group.stack)  # So that each is packed once.
        packed = self.codecs[group.key].encode(frames.addresses.ravel()[fresh])
        return Spans(packed.addresses[-1 - codes], packed.lengths[-1 - codes], packed.owner)

    def write(self, write: Write, plan: BytesPlan, first: int, slots: Array) -> None:
        codes, is_new = plan.codes, plan.codes < 0
        refs = self.heap.append(plan.new.addresses, plan.new.lengths, plan.pages)
        codes[is_new] = refs[-1 - codes[is_new]]
        self._refs[slots] = codes
        pages, counts = self.heap.pages_of(codes.ravel())
        rows = np.arange(len(codes)).repeat(counts.reshape(codes.shape).sum(1))
        self.heap.pool.last_use[pages] = rows + first + 1  # The newest row's is assigned last.

    def save(self, slots: Array, chunk: Chunk) -> None:
        for group in self._groups:
            distinct, refs = np.unique(self._refs[slots, group.columns], return_inverse=True)
            copied = self.heap.read(distinct)
            chunk.packed[group.key] = PackedValues(
                copied.owner, copied.lengths, refs.astype(np.int32), group.stack, group.codec
            )


class RaggedValues(np.ndarray):
    """A gather's object array of views into one array, which spares the batch a second copy.

    An array that is made from it, as by indexing, has neither attribute.
    """

    padded: Array | None = None
    joined: Array | None = None


class BytesGather:
    """Gathers the keys in this machine's heaps, and the others through `fixed`.

    Text and ragged values come as object arrays, on the host.
    """

    def __init__(self, layout: Layout, rings: Mapping[int, Ring], fixed: Any) -> None:
        self._layout, self._fixed, self._pads = layout, fixed, True
        self._empty = Recycler().empty
        self._in_heap = {key for group in layout.in_heap for key in group.keys}
        self._heaps = np.zeros((layout.spec.shards, 2), np.int64)
        for shard, ring in rings.items():
            self._heaps[shard] = (column := BytesColumn.of(ring)).heap.addresses
            self._codecs = column.codecs
        self._table = address_table(layout, rings)  # With meta for its data, it gathers refs.
        self._table[:, kernels.DATA] = self._table[:, kernels.META]
        nbytes = 8 * layout.heap_width
        self._plan = np.array([(layout.heap_refs, nbytes, nbytes, 0, 0, nbytes, 0, 0)])

    def unpadded(self) -> Self:
        """The same for jagged tensors, which need a ragged key's values side by side."""
        twin = copy.copy(self)
        twin._pads = False
        return twin

    def __call__(self, ids: Array, keys: tuple[Key, ...] | None = None) -> dict[Key, Any]:
        layout, flat = self._layout, ids.ravel()
        keys, row_ids = tuple(layout.schema) if keys is None else keys, layout.spec.ids
        leaves = self._fixed(ids, tuple(key for key in keys if key not in self._in_heap))
        if len(leaves) == len(keys):
            return dict(leaves)
        refs = np.empty((len(flat), layout.heap_width), np.int64)
        kernels.gather(
            self._table, row_ids.shift, flat, self._plan, 0, np.array([refs.ctypes.data])
        )
        shards = row_ids.shards(np.maximum(flat, 0))
        for group in layout.in_heap:
            wanted = [place for place, key in enumerate(group.keys) if key in keys]
            by_key = refs[:, group.columns].reshape(len(flat), len(group.keys), group.stack)
            own, shape = (
                by_key.transpose(1, 0, 2)[wanted],
                ids.shape + layout.schema[group.key].shape,
            )
            if group.codec and wanted:
                values = list(self._unpacked(group, flat, shards, own).reshape(len(wanted), *shape))
            else:
                values = [self._objects(group, flat, shards, some, shape) for some in own]
            leaves.update(zip([group.keys[place] for place in wanted], values, strict=True))
        return {key: leaves[key] for key in keys}

    def _read(self, ids: Array, shards: Array, refs: Array, stride: int | None = None) -> Spans:
        """Copy the values of `refs`, `[..., rows, stack]`. Those of evicted rows become empty."""
        by_value = np.broadcast_to(shards[:, None], refs.shape).flatten()
        copied = _copy(self._heaps, by_value, refs.ravel(), stride, self._empty)
        valid = np.empty(len(ids), bool)
        if kernels.mark_valid(self._table, self._layout.spec.ids.shift, ids, valid):
            copied.lengths.reshape(refs.shape)[..., ~valid, :] = 0
        return copied

    def _unpacked(self, group: BytesLayout, ids: Array, shards: Array, refs: Array) -> Array:
        out = self._empty((refs.size, group.value.nbytes), np.uint8)
        self._codecs[group.key].decode(self._read(ids, shards, refs), out)
        return out.view(group.value.numpy)

    def _objects(
        self, group: BytesLayout, ids: Array, shards: Array, refs: Array, shape: tuple[int, ...]
    ) -> Array:
        if refs.size > _QUICK_VALUES:
            may_block()
        if (item := group.value.item) is None:
            return as_objects(self._read(ids, shards, refs), group.value).reshape(shape)
        longest = int(_lengths(refs).max(initial=0))
        copied = self._read(ids, shards, refs, longest if self._pads else None)
        values = as_objects(copied, group.value).reshape(shape).view(RaggedValues)
        steps = copied.owner.view(item.numpy)
        if self._pads:
            values.padded = steps.reshape(*shape, longest // item.nbytes, *item.shape)
        else:
            values.joined = steps.reshape(-1, *item.shape)
        return values

    def returns(self, key: Key, windows: Array, gamma: float) -> Any:
        if key in self._in_heap:
            return discounted(self(windows, (key,))[key], gamma)
        return self._fixed.returns(key, windows, gamma)


def discounted(rewards: Array, gamma: float) -> Array:
    """The discounted sum along the second axis."""
    total: Array = np.einsum("ij...,j->i...", rewards, gamma ** np.arange(rewards.shape[1]))
    return total.astype(rewards.dtype if rewards.dtype.kind == "f" else np.float32)


def as_objects(values: Spans, field: Field) -> Array:
    """Values that lie in their `owner`, as text, as bytes, or as views of a ragged key's steps."""
    data = values.owner
    starts = values.addresses - data.ctypes.data
    bounds = np.stack([starts, starts + values.lengths], 1)
    if field.item:
        steps = data.view(field.item.numpy).reshape(-1, *field.item.shape)
        return object_array([steps[a:b] for a, b in (bounds // field.item.nbytes).tolist()])
    whole = data.tobytes()
    pieces = [whole[a:b] for a, b in bounds.tolist()]
    return object_array([piece.decode() for piece in pieces] if field.dtype == "text" else pieces)


def unpack(key: Key, packed: PackedValues, field: Field, as_stored: bool) -> Array:
    """The distinct values of a checkpoint's chunk. Compressed ones are lines of bytes, or objects
    if they are wanted `as_stored`.
    """
    offsets = packed.lengths.cumsum() - packed.lengths
    values = Spans(offsets + packed.data.ctypes.data, packed.lengths, packed.data)
    if packed.codec is None or as_stored:
        return as_objects(values, Field((), "bytes") if packed.codec else field)
    frame = Field(field.shape[1:], field.dtype) if packed.stack > 1 else field
    out = np.empty((len(offsets), math.prod(frame.shape) * frame.numpy.itemsize), np.uint8)
    CODECS[packed.codec](key, frame).decode(values, out)
    return out
