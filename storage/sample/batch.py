"""Sampled items, rows or sequences, before they become a TensorDict."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.storage.schema import Array, Key


@dataclass(slots=True)
class Batch:
    """Some or all of a batch.

    Attributes:
        ids: The id of each item's anchor row.
        masses: Those rows' masses, for a draw by priority.
        leaves: numpy arrays, or tensors where they go straight into a batch.
        claimed: For a queue's items, the ids of all their rows: `[items, length]`.
        token: The claim that those rows are in.
        version: Under `max_staleness`, no row's `policy_version` is older than this.
    """

    ids: Array
    masses: Array | None
    leaves: dict[Key, Any]
    claimed: Array | None = None
    token: int = -1
    version: int = -1

    @classmethod
    def empty(cls, leaves: dict[Key, Any]) -> "Batch":
        return cls(np.empty(0, np.int64), None, leaves)

    def __len__(self) -> int:
        return len(self.ids)

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (self.ids, self.masses, self.on_host().leaves, self.claimed, -1, self.version)

    @property
    def on_gpu(self) -> bool:
        return any(getattr(leaf, "is_cuda", False) for leaf in self.leaves.values())

    def select(self, places: Array | slice) -> "Batch":
        masses = None if self.masses is None else self.masses[places]
        leaves = (self if self.on_gpu else self.on_host()).leaves
        leaves = {key: _take(leaf, places) for key, leaf in leaves.items()}
        claimed = None if self.claimed is None else self.claimed[places]
        return Batch(self.ids[places], masses, leaves, claimed, -1, self.version)

    def split(self, count: int) -> list["Batch"]:
        """Batches of `count`. On a GPU they are copies, as views of one tensor aren't separate."""
        if len(self) == count:
            return [self]
        spans = [slice(first, first + count) for first in range(0, len(self), count)]
        return [self.select(span) for span in spans]

    def on_host(self) -> "Batch":
        leaves = {key: on_host(leaf) for key, leaf in self.leaves.items()}
        return Batch(self.ids, self.masses, leaves, self.claimed, -1, self.version)


def join(parts: Sequence[Batch], order: Array | None = None) -> Batch:
    """One batch that can be written to. With `order`, the parts' nth item goes to `order[n]`."""
    if len(parts) == 1 and order is None:
        only = parts[0]
        masses = None if only.masses is None else writable(only.masses)
        leaves = {key: writable(leaf) for key, leaf in only.leaves.items()}
        return Batch(writable(only.ids), masses, leaves, only.claimed, -1, only.version)
    places = np.arange(sum(map(len, parts))) if order is None else order
    targets = np.split(places, np.cumsum([len(part) for part in parts[:-1]], dtype=np.int64))
    if not all(part.on_gpu for part in parts):
        parts = [part.on_host() for part in parts]

    def merged(pieces: list[Any]) -> Any:
        if not any(isinstance(piece, np.ndarray) for piece in pieces):
            from headrace.storage.columns import device_rows

            return device_rows.merge(pieces, targets, len(places))
        pieces = list(map(on_host, pieces))
        out = np.empty((len(places), *pieces[0].shape[1:]), pieces[0].dtype)
        for target, piece in zip(targets, pieces, strict=True):
            out[target] = piece
        return out

    masses = None if parts[0].masses is None else merged([part.masses for part in parts])
    leaves = {key: merged([part.leaves[key] for part in parts]) for key in parts[0].leaves}
    claimed = None if parts[0].claimed is None else merged([part.claimed for part in parts])
    version = min(part.version for part in parts)
    return Batch(merged([part.ids for part in parts]), masses, leaves, claimed, -1, version)


def on_host(leaf: Any) -> Array:
    if isinstance(leaf, np.ndarray):
        return leaf
    from headrace.storage.tensors import to_array

    return to_array(leaf)


def writable(leaf: Any) -> Any:
    """What comes through Ray is read-only, which neither learners nor the kernels take."""
    return leaf.copy() if isinstance(leaf, np.ndarray) and not leaf.flags.writeable else leaf


def _take(leaf: Any, places: Array | slice) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf[places]
    from headrace.storage.columns import device_rows

    return device_rows.take(leaf, np.arange(len(leaf))[places])
