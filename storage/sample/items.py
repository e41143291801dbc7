"""Sampled items, rows or sequences, before they become a TensorDict."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.storage.schema import Array, Key


@dataclass(slots=True)
class Items:
    """Some or all of a batch.

    Attributes:
        ids: The id of each item's first row.
        masses: Those rows' masses, for a draw by priority.
        leaves: numpy arrays, or tensors where they go straight into a batch.
        claim: If they are a queue's, its token and the ids of all their rows.
    """

    ids: Array
    masses: Array | None
    leaves: dict[Key, Any]
    claim: tuple[int, Array] | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def __reduce__(self) -> tuple[Any, ...]:
        return Items, (self.ids, self.masses, self.on_host().leaves)

    @property
    def on_gpu(self) -> bool:
        return any(getattr(leaf, "is_cuda", False) for leaf in self.leaves.values())

    def select(self, places: Array | slice) -> "Items":
        masses = None if self.masses is None else self.masses[places]
        leaves = (self if self.on_gpu else self.on_host()).leaves
        return Items(self.ids[places], masses, {k: _take(v, places) for k, v in leaves.items()})

    def split(self, count: int) -> list["Items"]:
        """Batches of `count`. On a GPU they are copies, as views of one tensor aren't separate."""
        if len(self) == count:
            return [self]
        spans = [slice(first, first + count) for first in range(0, len(self), count)]
        return [self.select(span) for span in spans]

    def on_host(self) -> "Items":
        return Items(self.ids, self.masses, {k: on_host(v) for k, v in self.leaves.items()})


def join(shares: Sequence[Items], order: Array | None = None) -> Items:
    """Make one that can be written to. With `order`, the shares' nth item goes to `order[n]`."""
    if len(shares) == 1 and order is None:
        only = shares[0]
        masses = None if only.masses is None else _writable(only.masses)
        return Items(_writable(only.ids), masses, {k: _writable(v) for k, v in only.leaves.items()})
    places = np.arange(sum(map(len, shares))) if order is None else order
    targets = np.split(places, np.cumsum([len(share) for share in shares[:-1]], dtype=np.int64))
    if not all(share.on_gpu for share in shares):
        shares = [share.on_host() for share in shares]

    def merged(pieces: list[Any]) -> Any:
        if not any(isinstance(piece, np.ndarray) for piece in pieces):
            from headrace.storage.columns import words

            return words.merge(pieces, targets, len(places))
        pieces = list(map(on_host, pieces))
        out = np.empty((len(places), *pieces[0].shape[1:]), pieces[0].dtype)
        for target, piece in zip(targets, pieces, strict=True):
            out[target] = piece
        return out

    masses = None if shares[0].masses is None else merged([share.masses for share in shares])
    leaves = {key: merged([share.leaves[key] for share in shares]) for key in shares[0].leaves}
    return Items(merged([share.ids for share in shares]), masses, leaves)


def on_host(leaf: Any) -> Array:
    if isinstance(leaf, np.ndarray):
        return leaf
    from headrace.storage.tensors import to_array

    return to_array(leaf)


def _writable(leaf: Any) -> Any:
    """What comes through Ray is read-only."""
    return leaf.copy() if isinstance(leaf, np.ndarray) and not leaf.flags.writeable else leaf


def _take(leaf: Any, places: Array | slice) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf[places]
    from headrace.storage.columns import words

    return words.take(leaf, np.arange(len(leaf))[places])
