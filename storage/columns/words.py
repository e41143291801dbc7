"""Rows of any type as matrices of signed words, which PyTorch can index on every device.

It can't write uint16, uint32 or uint64 by index, and wide words copy faster than bytes.
"""

from collections.abc import Sequence

import numpy as np
import torch

from headrace.storage.columns import cuda
from headrace.storage.schema import Array, Field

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
