"""Rows as tensors on a device: a caller's on their way into a ring, and gathered ones.

They are handled as matrices of signed words, which PyTorch can index on every device. It can't
write uint16, uint32 or uint64 by index, and wide words copy faster than bytes.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from headrace.storage.columns import cuda
from headrace.storage.ring.rows import Leaf
from headrace.storage.schema import Array, Field
from headrace.storage.tensors import to_array

WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


def word_for(*nbytes: int) -> torch.dtype:
    """The widest word that divides all these sizes and offsets."""
    return next(word for width, word in WORDS.items() if not any(n % width for n in nbytes))


def of_array(rows: Array, word: torch.dtype) -> torch.Tensor:
    flat = np.require(rows, requirements=["C", "W", "A"]).reshape(-1).view(np.uint8)
    return torch.from_numpy(flat).view(word).view(len(rows), -1)


def typed(words: torch.Tensor, shape: tuple[int, ...], field: Field) -> torch.Tensor:
    """A view of contiguous words as `shape` rows of a field."""
    dtype = getattr(torch, field.dtype)
    if not field.nbytes:
        return words.new_empty(shape + field.shape, dtype=dtype)
    return words.view(dtype).view(shape + field.shape)


def sent(array: Array, device: torch.device) -> torch.Tensor:
    """Start copying positions, or other small arrays, to a device."""
    array = np.require(array, requirements=["C", "W"])
    return torch.from_numpy(array).to(device, non_blocking=True)


def _signed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(WORDS.get(tensor.element_size(), tensor.dtype))


def take(rows: torch.Tensor, places: Array) -> torch.Tensor:
    """A copy of `rows[places]`, which has landed."""

    def select() -> torch.Tensor:
        return _signed(rows).index_select(0, sent(places, rows.device)).view(rows.dtype)

    return cuda.finished(cuda.Stream(rows.device), select)


def merge(pieces: Sequence[torch.Tensor], targets: Sequence[Array], count: int) -> torch.Tensor:
    """`count` rows, which have landed: each piece's at its targets, and zeros elsewhere."""
    first = pieces[0]

    def place() -> torch.Tensor:
        merged = _signed(first).new_zeros(count, *first.shape[1:])
        for piece, places in zip(pieces, targets, strict=True):
            merged.index_copy_(0, sent(places, first.device), _signed(piece))
        return merged.view(first.dtype)

    return cuda.finished(cuda.Stream(first.device), place)


class DeviceLeaf(Leaf):
    """A leaf whose rows are `torch.stack(pieces, axis)`. The pieces must have been computed.

    It comes to the host only if its `place` there is asked for: for episode flags, ids and
    priorities, and for rows that go to another machine.
    """

    def __init__(
        self, field: Field, grid: tuple[int, int], pieces: Sequence[torch.Tensor], axis: int = 0
    ) -> None:
        self.field, self.grid, self.device = field, grid, pieces[0].device
        self._pieces, self._axis = pieces, axis

    def __getattr__(self, name: str) -> Any:
        if name not in ("place", "owner"):
            raise AttributeError(name)
        fetched = Leaf.dense(to_array(self._dense), self.field)
        self.place, self.owner = fetched.place, fetched.owner
        return getattr(self, name)

    def stack_into(self, out: torch.Tensor) -> None:
        """Start copying all rows into contiguous words on the same device, in one operation."""
        shape = list(self._pieces[0].shape)
        shape.insert(self._axis, len(self._pieces))
        with torch.no_grad():
            target = typed(out, self.grid, self.field).view(shape)
            torch.stack(list(self._pieces), self._axis, out=target)

    @cached_property
    def matrix(self) -> torch.Tensor:
        """The rows as words, which have landed. It is a view of a piece that lies that way."""
        word, count = word_for(self.field.nbytes), self.grid[0] * self.grid[1]
        piece, width = self._pieces[0].detach(), self.field.nbytes // word.itemsize
        plain = piece.is_contiguous() and not (piece.is_conj() or piece.is_neg())
        aligned = not piece.storage_offset() * piece.element_size() % word.itemsize
        if len(self._pieces) == 1 and plain and aligned:
            return piece.as_strided((piece.numel(),), (1,)).view(word).view(count, width)

        def stack() -> torch.Tensor:
            self.stack_into(out := torch.empty(count, width, dtype=word, device=self.device))
            return out

        return cuda.finished(cuda.Stream(self.device), stack)

    @property
    def _dense(self) -> torch.Tensor:
        return typed(self.matrix, self.grid, self.field)

    def some(self, select: Array, grid: tuple[int, int]) -> Leaf:
        rows = typed(take(self.matrix, select), grid, self.field)
        return DeviceLeaf(self.field, grid, [rows])

    def converted(self, field: Field) -> Leaf:
        dense, dtype = self._dense, getattr(torch, field.dtype)
        rows = cuda.finished(cuda.Stream(self.device), lambda: dense.to(dtype))
        return DeviceLeaf(field, self.grid, [rows])


def stays(pieces: Sequence[torch.Tensor], kept: str | None) -> bool:
    """Whether these can be a `DeviceLeaf` for a ring on that type of device."""
    first = pieces[0]
    if first.device.type != kept or first.is_nested or not first.numel():
        return False
    form = first.shape, first.dtype, first.device, torch.strided
    return all(
        isinstance(piece, torch.Tensor)
        and not piece.is_nested
        and (piece.shape, piece.dtype, piece.device, piece.layout) == form
        for piece in pieces
    )


def settle(leaves: dict[Any, Leaf]) -> None:
    """Wait for the caller's streams, so that no lock is held while they compute these leaves."""
    for device in {leaf.device for leaf in leaves.values() if isinstance(leaf, DeviceLeaf)}:
        cuda.settle(device)
