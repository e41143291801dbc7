"""What one call asks for: a window, the keys to gather, and what to work out from later rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from headrace.storage.errors import SchemaError, key_name
from headrace.storage.ring.columns import Gather
from headrace.storage.ring.layout import Layout
from headrace.storage.sample.items import Items
from headrace.storage.sample.rings import Rings
from headrace.storage.sample.windows import Window
from headrace.storage.schema import INDEX, MASK, PRIORITY_WEIGHT, Array, Field, Key, Schema, narrow


class Lookahead(ABC):
    """Derives keys for each row of an item from the later rows of its episode.

    Attributes:
        gives: Those keys. One that is also stored takes the stored one's place.
        rows: The most rows that it reads for each.
        advice: A warning, if the result may not be what its caller expects.
    """

    gives: Schema
    rows: int
    advice: str | None = None

    @abstractmethod
    def fit(self, stored: Schema, wanted: Schema) -> "Lookahead":
        """A copy for these stored keys, of which the caller wants some. Refuses what can't be."""

    @abstractmethod
    def derive(self, rings: Rings, gather: Gather, ids: Array, seed: int) -> dict[Key, Any]: ...


@dataclass(frozen=True, eq=False)
class Request:
    """The form of each item.

    Attributes:
        keys: The keys to gather from the window's own rows, or None for all.
        fields: The stored type of each key that an item has.
        item_bytes: The memory that one item takes.
        item_work: The same, with what is only read on the way.
    """

    window: Window = field(default_factory=Window)
    keys: tuple[Key, ...] | None = None
    lookaheads: tuple[Lookahead, ...] = ()
    fields: Schema = field(default_factory=dict)
    item_bytes: int = 0
    item_work: int = 0

    @classmethod
    def of(
        cls,
        layout: Layout,
        window: Window,
        keys: Sequence[Key] | None = None,
        lookaheads: Sequence[Lookahead] = (),
    ) -> "Request":
        """Refuses a request that the stored keys can't serve."""
        stored = layout.schema
        window.check(stored)
        keys = keys and [key for key in keys if key in stored or key not in added(layout, window)]
        wanted = narrow(stored, keys, "keys=")
        if MASK in added(layout, window):
            check_unstored(MASK, wanted)
        fitted = tuple(lookahead.fit(stored, wanted) for lookahead in lookaheads)
        given = {key: field for lookahead in fitted for key, field in lookahead.gives.items()}
        own = tuple(key for key in wanted if key not in given)
        length, fields = window.length or 1, wanted | given
        nbytes = length * (_ID_BYTES + sum(field.nbytes for field in fields.values()))
        ahead = sum(min(lookahead.rows, layout.rows) for lookahead in fitted)
        work = nbytes + length * ahead * _ID_BYTES
        return cls(window, None if len(own) == len(stored) else own, fitted, fields, nbytes, work)


_ID_BYTES = 32  # For each row, in the ids and the index beside its keys.


def added(layout: Layout, window: Window) -> list[Key]:
    """The keys that a batch has beside the stored ones."""
    masked = window.padded or (window.length and layout.spec.queue)
    return [INDEX] + [PRIORITY_WEIGHT] * (layout.spec.alpha is not None) + [MASK] * bool(masked)


def no_items(request: Request) -> Items:
    shape = (0, request.window.length) if request.window.length else (0,)
    fields = request.fields | ({MASK: Field((), "bool")} if request.window.padded else {})
    leaves = {key: np.empty(shape + field.shape, field.numpy) for key, field in fields.items()}
    return Items(np.empty(0, np.int64), None, leaves)


def check_unstored(key: Key, wanted: Schema) -> None:
    if any(other[: len(key)] == key or key[: len(other)] == other for other in wanted):
        raise SchemaError(
            f"This sample would overwrite the stored key {key_name(key)}. Leave that one out with "
            "keys=, or store it under another name."
        )
