"""Where each part of a ring lies.

A ring has two segments. *Meta* is always host memory: counters, the lock, links, the priority trees
and the references to frames. *Data* is host memory, a file or GPU memory: first one record a row
with the small fields side by side, so that a random row costs one cache and TLB miss rather than
one a field; then a column for each large field; then the pools of frames. Values whose size
differs from row to row lie in a third segment, the *heap*, and meta has each row's refs to them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from headrace.storage import checks
from headrace.storage.errors import SchemaError, key_name, missing_key
from headrace.storage.ids import RowIds
from headrace.storage.schema import LENGTH, OBSERVATION, Field, Key, Schema, aligned, named, under

_HEADER_BYTES = 256
WRITERS = 1024  # Writers whose latest write a ring remembers, to drop a repeat.
_SMALL = 256  # Bytes up to which a field joins the record.
_LARGE = 1024  # Bytes from which compress=True compresses a field.
_PAGE = 4096
_REDO_ROWS, _REDO_BYTES = 4096, 1 << 20  # What is rewritten at a time, unless one row is larger.


@dataclass(frozen=True)
class Spec:
    """The options that shape a buffer's rings. `alpha` is None without priorities.

    `compress` pairs keys with the names of their codecs. The empty key stands for all large ones.
    """

    capacity: int
    shards: int = 1
    alpha: float | None = None
    compact: bool = False
    frame_stack: int = 1
    directory: str | None = None
    devices: tuple[str, ...] = ()
    pin_memory: bool | None = None
    queue: bool = False
    ragged: tuple[Key, ...] = ()
    compress: tuple[tuple[Key, str], ...] = ()

    @cached_property
    def ids(self) -> RowIds:
        return RowIds(self.shards)

    def ragged_in(self, schema: Schema) -> Callable[[Key], bool] | None:
        """What tells the ragged keys: those that are declared, or stored so. None without any."""
        stored = {key for key, field in schema.items() if field.item}
        if not (self.ragged or stored):
            return None
        return lambda key: key in stored or any(named(key, prefix) for prefix in self.ragged)

    def shard_capacity(self, shard: int) -> int:
        return self.capacity // self.shards + (shard < self.capacity % self.shards)


@dataclass(frozen=True)
class FixedLayout:
    """Where a fixed key's values lie in the data segment."""

    offset: int
    stride: int


@dataclass(frozen=True)
class FrameLayout:
    """The frames of one observation key and of its twin under `"next"`.

    Attributes:
        frame: One frame. An observation has `stack` of them.
        limit: The frames that there are addresses for: enough if rows share none.
        initial: The frames reserved at the start.
        data: The offset of the frames in the data segment.
        refs: The offset in meta of each row's `2 * stack` frame numbers, as int32.
        state: The offset in meta of the pool's counters and its blocks' last uses.
    """

    key: Key
    frame: Field
    stack: int
    limit: int
    initial: int
    data: int
    refs: int
    state: int


@dataclass(frozen=True)
class BytesLayout:
    """A key whose values are in the heap.

    Attributes:
        keys: It, and its twin under `"next"` if that is alike. The two share values.
        value: One value. A row has `stack` of them for each key.
        columns: Which of a row's refs are theirs.
    """

    keys: tuple[Key, ...]
    value: Field
    stack: int
    codec: str | None
    columns: slice

    @property
    def key(self) -> Key:
        return self.keys[0]


@dataclass(frozen=True)
class TreeLayout:
    """The offsets in meta of a tree's state, and of its levels, leaves first."""

    state: int
    sums: list[int]
    minima: list[int]


@dataclass(frozen=True)
class RedoLayout:
    """The offsets in meta of an update's redo record, which holds up to `rows` and `nbytes`."""

    count: int
    keys: int
    slots: int
    values: int
    rows: int
    nbytes: int


class Layout:
    """The offsets that all shards of a buffer share."""

    def __init__(self, spec: Spec, schema: Schema) -> None:
        self.spec = spec
        self.schema = schema
        self.row_bytes = sum(field.nbytes for field in schema.values())  # As written or sampled.
        self.rows = spec.shard_capacity(0)
        self.meta_bytes = _HEADER_BYTES
        self.writers = self._meta(WRITERS * 4 * 8)
        self.links = self._meta(self.rows * 8)
        self.backward = self._meta(self.rows * 8)
        self.pins = self._meta(16)
        self.queue = self._meta(1024 + 3 * self.rows * 8) if spec.queue else 0
        self.trees = [] if spec.alpha is None else [self._lay_tree(), self._lay_tree()]
        stacks = _stacks(spec, schema) if spec.compact else {}
        in_heap = self._lay_heap(stacks)
        stacks = {key: stack for key, stack in stacks.items() if key not in in_heap}
        self._lay_columns(
            {k: f for k, f in schema.items() if _twin(k) not in stacks and k not in in_heap}
        )
        self.redo = self._lay_redo()
        self.reserved = [(0, self.data_bytes)]  # The spans that are backed at the start.
        self.frames = {key: self._lay_frames(key, stack) for key, stack in stacks.items()}
        self.reserved += [(f.data, f.initial * f.frame.nbytes) for f in self.frames.values()]
        self.reserved_bytes = self.meta_bytes + sum(nbytes for _, nbytes in self.reserved)

    @property
    def may_refuse(self) -> bool:
        """Whether a ring may turn down rows that fit the schema, for now or for good."""
        return bool(self.frames or self.in_heap or self.spec.queue)

    def _meta(self, nbytes: int) -> int:
        offset = self.meta_bytes
        self.meta_bytes = aligned(offset + nbytes)
        return offset

    def _lay_heap(self, stacks: dict[Key, int]) -> set[Key]:
        """Returns the keys that are in the heap."""
        _check_ragged(self.spec, schema := self.schema)
        codecs, self.heap_width = _codecs(self.spec, schema), 0
        forms = {k: (f, codecs.get(k)) for k, f in schema.items() if f.variable or k in codecs}
        self.in_heap: list[BytesLayout] = []
        for key, (field, codec) in forms.items():
            if key[0] == "next" and forms.get(key[1:]) == forms[key] and key[1:2] != ("next",):
                continue
            paired = key[0] != "next" and forms.get(("next", *key)) == forms[key]
            keys = (key, ("next", *key)) if paired else (key,)
            if key in stacks and not paired:
                raise SchemaError(f"compress= must treat {key_name(key)} and its twin alike.")
            if field.variable:
                stack, value = math.prod(field.shape), Field((), field.dtype, item=field.item)
            else:
                stack = stacks.get(key, 1)
                value = Field(field.shape[1:], field.dtype) if stack > 1 else field
            if not (stack and 0 < (value.item or value).nbytes <= checks.MAX_VALUE_BYTES):
                raise SchemaError(
                    f"{key_name(key)} is {field}, but a ragged key's items and a compressed key's "
                    f"frames must have 1 to {checks.MAX_VALUE_BYTES:,} bytes."
                )
            first, self.heap_width = self.heap_width, self.heap_width + len(keys) * stack
            self.in_heap.append(
                BytesLayout(keys, value, stack, codec, slice(first, self.heap_width))
            )
        self.heap, self.heap_refs = self._meta(24), self._meta(self.rows * self.heap_width * 8)
        return set(forms)

    def _lay_redo(self) -> RedoLayout:
        rows = min(self.rows, _REDO_ROWS)
        row_bytes = max(1, sum(self.schema[key].nbytes for key in self.columns))
        nbytes = max(row_bytes, min(rows * row_bytes, _REDO_BYTES))
        count, keys = self._meta(8), self._meta(len(self.schema))
        return RedoLayout(count, keys, self._meta(rows * 8), self._meta(nbytes), rows, nbytes)

    def _lay_tree(self) -> TreeLayout:
        levels, width = TreeLayout(self._meta(64), [], []), self.rows
        while len(levels.sums) < 2 or width:
            levels.sums.append(self._meta(max(width, 1) * 8))
            levels.minima.append(self._meta(max(width, 1) * 8) if levels.minima else levels.sums[0])
            width = -(-width // 8) if width > 1 else 0
        return levels

    def _lay_columns(self, schema: Schema) -> None:
        # A GPU gathers with one kernel a field, so records would gain nothing there.
        small = [k for k, f in schema.items() if f.nbytes <= _SMALL and not self.spec.devices]
        small.sort(key=lambda key: -schema[key].numpy.itemsize)
        widest = max((schema[key].numpy.itemsize for key in small), default=1)
        self.record_bytes = aligned(sum(schema[key].nbytes for key in small), widest)
        self.columns: dict[Key, FixedLayout] = {}
        offset = 0
        for key in small:
            self.columns[key] = FixedLayout(offset, self.record_bytes)
            offset += schema[key].nbytes
        self.data_bytes = aligned(self.rows * self.record_bytes, _PAGE)
        for key, field in schema.items():
            if key not in self.columns:
                self.columns[key] = FixedLayout(self.data_bytes, field.nbytes)
                self.data_bytes = aligned(self.data_bytes + self.rows * field.nbytes, _PAGE)

    def _lay_frames(self, key: Key, stack: int) -> FrameLayout:
        field = self.schema[key]
        frame = Field(field.shape[1:], field.dtype) if stack > 1 else field
        limit = self.rows * 2 * stack
        # Each episode needs a few frames more than it has rows. Host pools grow on demand;
        # GPU memory that other processes have mapped can't, so it starts with more.
        spare = self.rows // (8 if self.spec.devices else 128) + 128 * stack
        initial = min(limit, self.rows + spare)
        if any(device != "cpu" for device in self.spec.devices):
            limit = initial
        if limit >= 2**31:
            raise SchemaError("compact=True holds under 2**31 frames a shard. Use more shards.")
        refs, state = self._meta(self.rows * 2 * stack * 4), self._meta(64 + limit * 8)
        frames = FrameLayout(key, frame, stack, limit, initial, self.data_bytes, refs, state)
        self.data_bytes = aligned(self.data_bytes + limit * frame.nbytes, _PAGE)
        return frames


def _twin(key: Key) -> Key:
    return key[1:] if key[0] == "next" else key


def _check_ragged(spec: Spec, schema: Schema) -> None:
    for prefix in spec.ragged:
        if not (keys := [key for key in schema if named(key, prefix)]):
            raise missing_key(prefix, "ragged=", schema)
        for key in keys:
            if not schema[key].variable:
                raise SchemaError(f"ragged= names {key_name(key)}, but it is {schema[key]} here.")
    for added in [LENGTH + key for key, field in schema.items() if field.item]:
        for key in schema:
            if under(key, added) or under(added, key):
                raise SchemaError(
                    f"Samples carry {key_name(added)}, so {key_name(key)} can't be stored beside "
                    "that ragged key. Rename it."
                )


def _codecs(spec: Spec, schema: Schema) -> dict[Key, str]:
    """The codec of each compressed key. The name that fits a key most closely decides."""
    codecs: dict[Key, str] = {}
    for prefix, codec in sorted(spec.compress, key=lambda pair: len(pair[0])):
        keys = [key for key, field in schema.items() if named(key, prefix) and not field.variable]
        if not prefix:
            keys = [key for key in keys if schema[key].nbytes >= _LARGE]
        elif not keys and any(named(key, prefix) for key in schema):
            raise SchemaError(f"compress= names {key_name(prefix)}, which is text or ragged.")
        elif not keys:
            raise missing_key(prefix, "compress=", schema)
        codecs |= dict.fromkeys(keys, codec)
    return codecs


def _stacks(spec: Spec, schema: Schema) -> dict[Key, int]:
    """The observation keys to store compactly, and how many frames each has."""
    keys = [key for key in schema if under(key, OBSERVATION)]
    if not keys:
        raise missing_key(OBSERVATION, "compact=True", schema)
    stacks = {}
    for key in keys:
        twin = ("next", *key)
        if twin not in schema:
            raise missing_key(twin, "compact=True", schema)
        if schema[twin] != schema[key]:
            raise SchemaError(
                f"compact=True needs {key_name(key)} and {key_name(twin)} alike, but they are "
                f"{schema[key]} and {schema[twin]}."
            )
        stacked = schema[key].shape[:1] == (spec.frame_stack,)
        stacks[key] = spec.frame_stack if stacked else 1
    if spec.frame_stack not in stacks.values():
        shapes = ", ".join(f"{key_name(key)} is {schema[key]}" for key in keys)
        raise SchemaError(
            f"frame_stack={spec.frame_stack} needs an observation with that many frames along "
            f"its first axis, but {shapes}."
        )
    return stacks
