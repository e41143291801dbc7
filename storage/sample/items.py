"""Sampled items before they become a TensorDict."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.storage.schema import Array, Key


@dataclass(slots=True)
class Part:
    """Some or all of a batch.

    Attributes:
        keys: The key of each item's first row.
        masses: Those rows' masses, for a prioritized draw.
        leaves: numpy arrays, or tensors where they go straight into a batch.
    """

    keys: Array
    masses: Array | None
    leaves: dict[Key, Any]

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def on_gpu(self) -> bool:
        return any(getattr(leaf, "is_cuda", False) for leaf in self.leaves.values())

    def select(self, places: Array) -> "Part":
        masses = None if self.masses is None else self.masses[places]
        leaves = (self if self.on_gpu else self.on_host()).leaves
        return Part(self.keys[places], masses, {k: _settled(v[places]) for k, v in leaves.items()})

    def on_host(self) -> "Part":
        if all(isinstance(leaf, np.ndarray) for leaf in self.leaves.values()):
            return self
        from headrace.storage.tensors.arrays import to_array

        return Part(self.keys, self.masses, {k: to_array(v) for k, v in self.leaves.items()})


def join(parts: list[Part], order: Array | None = None) -> Part:
    """Make parts one that can be written to. With `order`, their nth item goes to `order[n]`."""
    if len(parts) == 1 and order is None and not parts[0].on_gpu:
        only = parts[0].on_host()
        masses = None if only.masses is None else _writable(only.masses)
        return Part(_writable(only.keys), masses, {k: _writable(v) for k, v in only.leaves.items()})
    places = np.arange(sum(map(len, parts))) if order is None else order
    shares = np.split(places, np.cumsum([len(part) for part in parts[:-1]], dtype=np.int64))
    if not all(part.on_gpu for part in parts):  # numpy can index every type, and torch can't.
        parts = [part.on_host() for part in parts]

    def merged(pieces: list[Any]) -> Any:
        first, shape = pieces[0], (len(places), *pieces[0].shape[1:])
        out = (
            np.empty(shape, first.dtype)
            if isinstance(first, np.ndarray)
            else first.new_empty(shape)
        )
        for share, piece in zip(shares, pieces, strict=True):
            out[share] = piece
        return _settled(out)

    masses = None if parts[0].masses is None else merged([part.masses for part in parts])
    leaves = {key: merged([part.leaves[key] for part in parts]) for key in parts[0].leaves}
    return Part(merged([part.keys for part in parts]), masses, leaves)


def _writable(array: Array) -> Array:
    """What comes through Ray is read-only."""
    return array if array.flags.writeable else array.copy()


def _settled(leaf: Any) -> Any:
    """Wait for a GPU's copy, as the batch may be used on any stream."""
    if getattr(leaf, "is_cuda", False):
        from headrace.storage.tensors import cuda

        cuda.settle(leaf)
    return leaf
