"""The form of a batch's items: a window, the keys to gather, and what to derive from later rows."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol, Self

import numpy as np

from headrace.storage import checks
from headrace.storage.columns.bytes import BytesGather
from headrace.storage.columns.gather import Gather
from headrace.storage.errors import OptionError, SchemaError, key_name
from headrace.storage.ring.layout import Layout, Spec
from headrace.storage.sample.future import Future
from headrace.storage.sample.hindsight import Hindsight
from headrace.storage.sample.n_step import NStep
from headrace.storage.sample.offsets import IS_PAD, KeyOffsets, Offsets
from headrace.storage.sample.rings import Rings
from headrace.storage.sample.windows import Window, window_of
from headrace.storage.schema import (
    INDEX,
    LENGTH,
    MASK,
    PRIORITY_WEIGHT,
    Array,
    Field,
    Key,
    Schema,
    group_of,
    narrow,
    under,
)

_ID_BYTES = 32  # For each row, in the ids and the index beside its keys.


class Lookahead(Protocol):
    """Derives keys for each row of an item from the later rows of its episode."""

    @property
    def rows(self) -> int:
        """The most rows that it reads for each."""

    @property
    def gives(self) -> Schema:
        """The keys that it derives. One that is also stored takes the stored one's place."""

    @property
    def adds(self) -> tuple[Key, ...]:
        """The keys, or groups of keys, that must be its own."""

    def fit(self, stored: Schema, wanted: Schema) -> Self:
        """A copy for these stored keys, of which the caller wants some. Refuses what can't be."""

    def derive(self, rings: Rings, gather: Gather, ids: Array, seed: int) -> dict[Key, Any]: ...


class Request:
    """Reads items, once `fit` has given it the buffer's schema. It is sent to other machines.

    Attributes:
        rows: How many rows an item counts as.
        keys: The keys to gather from the window's own rows, or None for all.
        fields: The stored type of each key that an item has.
        item_bytes: The memory that one item takes.
        item_work: The same, with what is only read on the way.
        variable: Those of them that are text or ragged.
        jagged: Whether ragged keys are wanted as jagged tensors.
        plain: Whether an item is just the `keys` of its anchor.
    """

    def __init__(
        self,
        window: Window,
        keys: Sequence[Key] | None = None,
        lookaheads: Sequence[Lookahead] = (),
        jagged: bool = False,
    ) -> None:
        self.window, self._wanted, self.lookaheads = window, keys, tuple(lookaheads)
        self.rows = window.length or 1
        self.fitted = self.plain = False
        self.keys: tuple[Key, ...] | None = None
        self.fields: Schema = {}
        self.variable: list[Key] = []
        self.jagged = jagged
        self.item_bytes = self.item_work = 0
        # For each name in `offsets`: its keys, and its steps as places among the window's.
        self._timed: dict[Key, tuple[tuple[Key, ...], Array]] = {}
        self._masked = False

    @classmethod
    def of(
        cls,
        spec: Spec,
        keys: Sequence[Key] | None = None,
        sequence_length: int | None = None,
        boundary: str = "strict",
        n_step: int = 1,
        gamma: float | None = None,
        future: Future | Hindsight | None = None,
        offsets: KeyOffsets = (),
        jagged: bool = False,
    ) -> Self:
        """The request for these options of `sample`. Refuses those that make no sense."""
        window = window_of(spec, sequence_length, boundary)
        lookaheads: list[Lookahead] = []
        n_step = checks.whole("n_step", n_step, limit=checks.MAX_N_STEP)
        if gamma is not None:
            lookaheads.append(NStep(n_step, checks.number("gamma", gamma, maximum=1)))
        elif n_step > 1:
            raise OptionError(f"n_step={n_step} needs gamma, to discount the rewards.")
        if future is not None:
            checks.instance(
                "future", future, (Future, Hindsight), "an hr.Future or an hr.Hindsight"
            )
            lookaheads.append(future.lookahead())
        if isinstance(future, Hindsight) and (n_step > 1 or window.length or offsets):
            raise OptionError(
                "hr.Hindsight relabels single steps, so it can't be used with n_step above 1, "
                "sequences or offsets, whose other steps would keep their old goals and rewards."
            )
        if offsets:
            _check_offsets(spec, offsets, window, n_step)
            window = Offsets(offsets=offsets)
        checks.instance("jagged", jagged, bool, "True or False")
        return cls(window, keys, lookaheads, jagged)

    def fit(self, layout: Layout) -> None:
        """Work out what to gather. Refuses a request that the stored keys can't serve."""
        stored, window, added = layout.schema, self.window, self._added(layout.spec)
        if not layout.spec.queue:  # A queue notes where episodes begin, whatever it stores.
            window.check(stored)
        added += [LENGTH + key for key, field in stored.items() if field.item]
        named = self._wanted and [
            key for key in self._wanted if key in stored or not any(under(key, a) for a in added)
        ]
        wanted, timed = narrow(stored, named, "keys="), self._fit_offsets(stored)
        if timed:
            _check_unstored(IS_PAD, wanted | timed)
            wanted = {key: field for key, field in wanted.items() if key not in timed}
        lookaheads = tuple(lookahead.fit(stored, wanted) for lookahead in self.lookaheads)
        self._masked = MASK in added
        if self._masked:
            _check_unstored(MASK, wanted)
        derived: Schema = {}
        for lookahead in lookaheads:
            derived |= lookahead.gives
            for key in lookahead.adds:
                _check_unstored(key, wanted)
        own = tuple(key for key in wanted if key not in derived)
        self.keys = None if len(own) == len(stored) else own
        # A group of agents with a time axis in some of its keys has no axis in common.
        self.lookaheads, uneven = lookaheads, set(map(group_of, timed))
        self.fields = {
            key: replace(field, agents=False) if group_of(key) in uneven else field
            for key, field in (wanted | timed | derived).items()
        }
        self._fit_variable()
        row_bytes = _ID_BYTES + sum(field.nbytes for field in self.fields.values())
        rows_ahead = sum(min(lookahead.rows, layout.rows) for lookahead in lookaheads)
        rows_ahead += window.span if isinstance(window, Offsets) else 0
        self.item_bytes = self.rows * row_bytes
        self.item_work = self.item_bytes + self.rows * rows_ahead * _ID_BYTES
        self.plain = type(window) is Window and not (lookaheads or self.jagged)
        self.fitted = True  # Last, as other threads go by it.

    def _fit_variable(self) -> None:
        self.variable = [key for key, field in self.fields.items() if field.variable]
        ragged = [field for field in self.fields.values() if field.item]
        self.jagged &= bool(ragged)
        if self.jagged and (self.window.length or any(field.shape for field in ragged)):
            raise OptionError(
                "jagged=True can't be used with a time axis, as a jagged tensor has only one axis "
                "before its ragged one. Leave it out, and use ('length', *key)."
            )

    def _fit_offsets(self, stored: Schema) -> Schema:
        """Work out which keys have offsets. Returns their fields, with the time axis."""
        fields: Schema = {}
        if isinstance(window := self.window, Offsets):
            for name, steps in window.offsets:
                own = narrow(stored, [name], "offsets=")
                self._timed[name] = tuple(own), window.steps.searchsorted(steps)
                fields |= {k: replace(f, shape=(len(steps), *f.shape)) for k, f in own.items()}
        return fields

    def _added(self, spec: Spec) -> list[Key]:
        """The keys that a batch has beside the stored ones, whatever `keys` names."""
        added = [INDEX]
        if spec.alpha is not None:
            added.append(PRIORITY_WEIGHT)
        if self.window.padded or (self.window.length and spec.queue):
            added.append(MASK)
        if isinstance(self.window, Offsets):
            added.append(IS_PAD)
        return added

    def read(
        self, rings: Rings, gather: Gather, anchors: Array, seeds: random.Random
    ) -> tuple[dict[Key, Any], Array]:
        """The items of these anchors, and each one's oldest row.

        An item is whole if that row is still held after this returns.
        """
        if isinstance(self.window, Offsets):
            around = rings.around(anchors, self.window.steps)
            leaves = self._gather(rings, gather, anchors, seeds, masked=False)
            for name, (keys, steps) in self._timed.items():
                leaves |= gather(around.ids.take(steps, 1), keys)
                leaves[IS_PAD + name] = around.is_pad.take(steps, 1)
            return leaves, around.oldest
        ids = self.window.rows(rings, anchors)
        return self._gather(rings, gather, ids, seeds, masked=self.window.padded), anchors

    def read_rows(
        self, rings: Rings, gather: Gather, ids: Array, seeds: random.Random
    ) -> dict[Key, Any]:
        """The items of rows that a queue has claimed. Any of its sequences may end early."""
        return self._gather(rings, gather, ids.copy(), seeds, masked=bool(self.window.length))

    def _gather(
        self, rings: Rings, gather: Gather, ids: Array, seeds: random.Random, *, masked: bool
    ) -> dict[Key, Any]:
        if self.jagged and isinstance(gather, BytesGather):
            gather = gather.unpadded()
        leaves = gather(ids, self.keys)
        for lookahead in self.lookaheads:
            leaves |= lookahead.derive(rings, gather, ids, seeds.getrandbits(62))
        if masked:
            leaves[MASK] = ids >= 0
        if self.window.length:
            leaves[INDEX] = ids
        return leaves

    def empty(self) -> dict[Key, Any]:
        """The leaves of no items."""
        shape = (0, self.window.length) if self.window.length else (0,)
        fields = self.fields | {INDEX: Field((), "int64")}
        if self._masked:
            fields[MASK] = Field((), "bool")
        for name, (_, steps) in self._timed.items():
            fields[IS_PAD + name] = Field(steps.shape, "bool")
        return {key: np.empty(shape + field.shape, field.numpy) for key, field in fields.items()}


def _check_offsets(spec: Spec, offsets: KeyOffsets, window: Window, n_step: int) -> None:
    if spec.queue:
        raise OptionError(
            "offsets can't be used with hr.Fifo(), which hands out each row once and then drops "
            "it. Take sequences from a queue, or use another sampler."
        )
    if window.length:
        raise OptionError(
            "Pass offsets or sequence_length, not both, as each gives keys a time axis."
        )
    if n_step > 1 and (ahead := [key for key, _ in offsets if key[0] == "next"]):
        raise OptionError(
            f"n_step={n_step} and offsets would both choose the steps of {key_name(ahead[0])}. "
            "Leave the 'next' keys out of offsets, or take the steps that you need with it alone."
        )


def _check_unstored(key: Key, wanted: Schema) -> None:
    if any(other[: len(key)] == key or key[: len(other)] == other for other in wanted):
        raise SchemaError(
            f"This sample would overwrite the stored key {key_name(key)}. Leave that one out with "
            "keys=, or store it under another name."
        )
