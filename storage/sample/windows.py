"""Windows turn the ids that a sampler chose into the rows of each item."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from headrace.storage.ring.ring import Ring
from headrace.storage.sample.rings import Rings
from headrace.storage.schema import Array, Schema


@dataclass(frozen=True)
class Window:
    """An item of one row. Subclasses form sequences.

    Attributes:
        length: The rows of a sequence, or None for an item with no time axis.
        cross: Whether a sequence runs on into its env's next episode.
    """

    length: int | None = None
    cross: bool = False

    selective: ClassVar[bool] = False  # Whether some rows can't start an item.
    padded: ClassVar[bool] = False  # Whether an item may end early, and so carries a mask.
    narrows: ClassVar[bool] = False  # Whether `narrow` can help a sampler of priorities.

    def check(self, schema: Schema) -> None:
        """Refuse rows that can't be read this way."""

    def rows(self, rings: Rings, starts: Array) -> Array:
        """The ids to gather: `[items]` or `[items, length]`, with -1 past a sequence's end."""
        return starts

    def can_start(self, rings: Rings, starts: Array) -> Array:
        """For a selective window: which of these rows start an item."""
        return np.ones(len(starts), bool)

    def candidates(self, rings: Rings, ring: Ring, wait: bool) -> range | Array:
        """For a selective window: the serials among which all of a ring's starts are."""
        return range(ring.tail, ring.head)

    def narrow(self, rings: Rings, *, build: bool = False) -> Rings:
        """The rings as a sampler should see them, to draw few rows in vain."""
        return rings

    def displaced(self, rings: Rings) -> int:
        """The rows that are indexed for another window, which building for this one would undo."""
        return 0

    def lacking(self, size: int) -> str:
        """What a learner waits for while none of `size` rows starts an item."""
        return "writers to insert rows that the sampler would draw."


@dataclass(frozen=True)
class Padded(Window):
    """Up to `length` steps of one episode, from any row."""

    length: int = 1
    padded = True

    def rows(self, rings: Rings, starts: Array) -> Array:
        return rings.follow(starts, self.length)[0]


@dataclass(frozen=True)
class Consecutive(Window):
    """Exactly `length` steps of one episode or, with `cross`, of one env."""

    length: int = 1
    selective = narrows = True

    def rows(self, rings: Rings, starts: Array) -> Array:
        return rings.follow(starts, self.length, cross=self.cross)[0]

    def can_start(self, rings: Rings, starts: Array) -> Array:
        hops = self.length - 1
        whole: Array = rings.reach(starts, hops, cross=self.cross).hops == hops
        return whole

    def narrow(self, rings: Rings, *, build: bool = False) -> Rings:
        for ring in rings.by_shard.values() if build else ():
            if ring.starts and not ring.starts.is_for(self.length, self.cross):
                with ring.locked():
                    ring.starts.build(self.length, self.cross, ring.tail, ring.head)
        return rings.narrowed(self.length, self.cross) if rings.trees else rings

    def displaced(self, rings: Rings) -> int:
        return sum(
            ring.size
            for ring in rings.by_shard.values()
            if ring.starts
            and ring.starts.length
            and not ring.starts.is_for(self.length, self.cross)
        )

    def lacking(self, size: int) -> str:
        where, boundary = (
            ("of one env", "cross") if self.cross else ("within one episode", "strict")
        )
        return (
            f"writers to insert {self.length} consecutive steps {where}, which "
            f"boundary={boundary!r} needs; of the {size:,} rows, none that the sampler would draw "
            "starts so many. If episodes are shorter, lower sequence_length or pass "
            "boundary='pad' or 'cross'. Rows from extend() are consecutive only as [envs, time] "
            "or with ('collector', 'traj_ids')."
        )
