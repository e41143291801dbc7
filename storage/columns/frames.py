"""Compact observations: each distinct frame is stored once, in a pool to which rows refer.

Sharing is found by comparing bytes, never assumed. Rows that share nothing are stored whole, and
the pool grows to hold them. If it can't grow, the write is refused.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from headrace.storage.columns.pool import Pool
from headrace.storage.errors import CapacityError, DiskError, key_name
from headrace.storage.ring import kernels
from headrace.storage.ring.column import Chunk, Column, Write
from headrace.storage.ring.layout import FrameLayout
from headrace.storage.ring.rows import Spans
from headrace.storage.schema import Array
from headrace.storage.shm.memory import Segment


class NewFrames(NamedTuple):
    """The frames of a write, as host addresses whose `nbytes` are equal only if the frames are.

    Attributes:
        current: Each row's first frame, after which come the others of its stack.
        following: The same for its next observation.
        stored: Each stored frame that they are compared with.
        owner: Keeps that memory alive.
    """

    current: Array
    following: Array
    stored: Array
    nbytes: int
    owner: Any


class FramePlan(NamedTuple):
    """`codes` are as `match` gives them. The frames at the addresses `fresh` go into `blocks`."""

    new: NewFrames
    codes: Array
    fresh: Array
    blocks: Array


def chain_ends(write: Write) -> tuple[Array, Array]:
    """Each row's chain, numbered from 0, and each chain's latest serial. Loose rows form one."""
    if not len(write.chains):
        return np.zeros_like(write.select), np.full(1, -1)
    used, chains = np.unique(write.chains, return_inverse=True)
    return chains, write.last[used]


def match(
    values: Spans, chains: Array, count: int, stack: int, before: tuple[Array, Spans] | None = None
) -> tuple[Array, Array]:
    """Find the values that repeat. Returns each one's code, and the flat indices of the new ones.

    Args:
        values: `[rows, values]`, in `count` chains.
        before: The codes and the bytes of each chain's latest stored stack.
    """
    last, last_lengths, last_codes = np.full((3, count, stack), -1)
    if before:
        last_codes[:], last.flat, last_lengths.flat = before[0], *before[1][:2]
    codes, fresh = np.empty_like(values.addresses), np.empty(values.addresses.size, np.int64)
    found = kernels.match_values(*values[:2], chains, last, last_lengths, last_codes, codes, fresh)
    return codes, fresh[:found]


class FrameColumn(Column):
    """One observation key and its twin under `"next"`, with their frames in `data`.

    Attributes:
        refs: By slot, the pool's blocks that hold the observation, and then the next one.
    """

    def __init__(
        self, layout: FrameLayout, capacity: int, meta: Segment, data: Segment | None
    ) -> None:
        self.layout, self._data = layout, data
        self.refs = meta.array(layout.refs, (capacity, 2 * layout.stack), np.int32)
        state = meta.array(layout.state, (2,), np.int64)
        last_use = meta.array(layout.state + 64, (layout.limit,), np.int64)
        self.pool = Pool(state, last_use, layout.initial, partial(_reserve, layout, data))

    @property
    def grown_bytes(self) -> int:
        return self.pool.grown * self.layout.frame.nbytes

    def check(self, write: Write, held: range, tail: int) -> FramePlan:
        """Compare the new rows with each other, and with their chains' latest stored rows."""
        stack, (chains, last) = self.layout.stack, chain_ends(write)
        known = (last >= held.start) & (last < held.stop)
        refs, stored = self.refs[last % len(self.refs), stack:], np.zeros((len(last), stack), int)
        new = self.new_frames(write, refs[known].ravel())
        stored[known] = new.stored.reshape(-1, stack)
        before = Spans(stored, np.where(known, new.nbytes, -1).repeat(stack))
        frames = Spans.of_stacks([new.current, new.following], stack, new.nbytes)
        codes, fresh = match(frames, chains, len(last), stack, (refs, before))
        blocks = self.pool.find(len(fresh), tail, codes[codes >= 0])
        return FramePlan(new, codes, frames.addresses.ravel()[fresh], blocks)

    def check_room(self, nbytes: int) -> None:
        if (more := nbytes - self.pool.reserved * self.layout.frame.nbytes) > 0:
            if self._data is None:
                raise CapacityError("Memory on a GPU can't grow.")
            self._data.check_room(more)

    def write(self, write: Write, plan: FramePlan, first: int, slots: Array) -> None:
        codes, is_new = plan.codes, plan.codes < 0
        self.write_frames(plan.new, plan.fresh, plan.blocks)
        codes[is_new] = plan.blocks[-1 - codes[is_new]]
        self.refs[slots] = codes
        self.pool.take(plan.blocks)
        self._note_use(first, codes)

    def _note_use(self, first: int, refs: Array) -> None:
        """Where rows share a block, the last assignment stays, which is the newest row's."""
        self.pool.last_use[refs.ravel()] = np.arange(len(refs)).repeat(refs.shape[1]) + first + 1

    def repair(self, first: int, slots: Array) -> None:
        self.pool.last_use[: self.pool.reserved] = 0
        self._note_use(first, self.refs[slots])

    def save(self, slots: Array, chunk: Chunk) -> None:
        blocks, refs = np.unique(self.refs[slots], return_inverse=True)
        chunk.frames[self.layout.key] = self.read_frames(blocks), refs.astype(np.int32)

    # A column on a GPU replaces the three methods that touch frames.

    def new_frames(self, write: Write, stored: Array) -> NewFrames:
        """The write's frames and those in the blocks `stored`, ready to be compared."""
        frames, nbytes, key = self.read_frames(stored), self.layout.frame.nbytes, self.layout.key
        current = write.rows.leaves[key].addresses(write.select)
        following = write.rows.leaves["next", *key].addresses(write.select)
        addresses = frames.ctypes.data + np.arange(len(frames)) * nbytes
        return NewFrames(current, following, addresses, nbytes, frames)

    def write_frames(self, new: NewFrames, sources: Array, blocks: Array) -> None:
        """Start copying some of the new frames, given by address, into the pool."""
        assert self._data is not None
        nbytes = self.layout.frame.nbytes
        kernels.scatter(sources, self._data.address + self.layout.data, nbytes, nbytes, blocks)

    def read_frames(self, blocks: Array) -> Array:
        """Copy frames to the host, as bytes."""
        assert self._data is not None
        layout = self.layout
        frames = self._data.array(layout.data, (layout.limit, layout.frame.nbytes), np.uint8)
        return frames.take(blocks, 0)


def _reserve(layout: FrameLayout, data: Segment | None, first: int, end: int) -> None:
    problem = (
        f"The rows share too few frames of {key_name(layout.key)} to fit the room that compact "
        "storage has for them, so this write is refused. No row was lost."
    )
    if end > layout.limit:
        raise CapacityError(
            f"{problem} Memory on a GPU can't grow. Leave out compact= and frame_stack=, or pass "
            "device='cpu'."
        )
    if data is not None:
        nbytes = layout.frame.nbytes
        try:
            data.reserve(layout.data + first * nbytes, (end - first) * nbytes)
        except (CapacityError, DiskError) as error:
            raise type(error)(f"{problem} {error}") from None
