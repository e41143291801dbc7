"""Windows: the rows that form an item, given its *anchor*, which is the row that a sampler drew."""

import weakref
from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

import numpy as np

from headrace.storage import checks
from headrace.storage.errors import OptionError, missing_key
from headrace.storage.ids import NO_IDS
from headrace.storage.ring.layout import Spec
from headrace.storage.ring.ring import Ring
from headrace.storage.sample.rings import Rings
from headrace.storage.schema import ENDS, IS_INIT, Array, Schema
from headrace.storage.threads import may_block

Boundary = Literal["strict", "pad", "cross", "episode"]
BOUNDARIES = get_args(Boundary)

_AT_A_TIME = 1 << 16  # Rows that are searched for first steps in one go.

# For each ring, the serials of its episodes' first rows, and the serial up to which they are known.
_first_rows: weakref.WeakKeyDictionary[Ring, tuple[Array, int]] = weakref.WeakKeyDictionary()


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

    def rows(self, rings: Rings, anchors: Array) -> Array:
        """The ids of each item's rows: `[items]` or `[items, steps]`, with -1 past the end."""
        return anchors

    def can_start(self, rings: Rings, anchors: Array) -> Array:
        """For a selective window: which of these rows start an item."""
        return np.ones(len(anchors), bool)

    def candidates(self, rings: Rings, ring: Ring) -> range | Array:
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

    def rows(self, rings: Rings, anchors: Array) -> Array:
        return rings.follow(anchors, self.length)[0]


@dataclass(frozen=True)
class Consecutive(Window):
    """Exactly `length` steps of one episode or, with `cross`, of one env."""

    length: int = 1
    selective = narrows = True

    def rows(self, rings: Rings, anchors: Array) -> Array:
        return rings.follow(anchors, self.length, cross=self.cross)[0]

    def can_start(self, rings: Rings, anchors: Array) -> Array:
        hops = self.length - 1
        whole: Array = rings.reach(anchors, hops, cross=self.cross).hops == hops
        return whole

    def narrow(self, rings: Rings, *, build: bool = False) -> Rings:
        for shard, priorities in rings.priorities.items() if build else ():
            if not priorities.starts.is_for(self.length, self.cross):
                with rings.by_shard[shard].locked():
                    priorities.starts.build(self.length, self.cross)
        return rings.narrowed(self.length, self.cross) if rings.trees else rings

    def displaced(self, rings: Rings) -> int:
        return sum(
            rings.by_shard[shard].size
            for shard, priorities in rings.priorities.items()
            if priorities.starts.length and not priorities.starts.is_for(self.length, self.cross)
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
            "or with ('collector', 'traj_ids'), and cross between calls with same_envs=True."
        )


@dataclass(frozen=True)
class WholeEpisode(Padded):
    """A finished episode from its first step, padded or cut to `length`."""

    selective = True

    def check(self, schema: Schema) -> None:
        if IS_INIT not in schema:
            raise missing_key(IS_INIT, "boundary='episode', to tell where episodes begin,", schema)

    def can_start(self, rings: Rings, anchors: Array) -> Array:
        whole = begins_episode(rings, anchors)
        whole[whole] = rings.reach(anchors[whole], rings.layout.rows).flags & ENDS
        return whole

    def candidates(self, rings: Rings, ring: Ring) -> Array:
        known, seen = _first_rows.get(ring, (NO_IDS, 0))
        found, head = [known], ring.head
        unseen = range(max(seen, ring.tail), head, _AT_A_TIME)
        if len(unseen) > 1:
            may_block()
        for first in unseen:
            serials = np.arange(first, min(first + _AT_A_TIME, head))
            found.append(serials[begins_episode(rings, ring.ids(serials))])
        known = np.concatenate(found) if unseen else known
        known = known[known.searchsorted(ring.tail) :]
        _first_rows[ring] = known, head
        return known

    def lacking(self, size: int) -> str:
        return (
            "writers to finish an episode, which boundary='episode' needs; the "
            f"{size:,} rows hold none from its first step to its last. If first steps are "
            "evicted before their episodes end, raise capacity. Rows from extend() form episodes "
            "only as [envs, time] or with ('collector', 'traj_ids')."
        )


def begins_episode(rings: Rings, ids: Array) -> Array:
    """Which of these rows have `is_init`."""
    if not len(ids):
        return np.empty(0, bool)
    return np.asarray(rings.column(IS_INIT, ids).reshape(len(ids), -1).any(1))


def window_of(spec: Spec, length: int | None, boundary: str) -> Window:
    """The window for these options of `sample`."""
    checks.one_of("boundary", boundary, BOUNDARIES)
    if length is None:
        if boundary != "strict":
            raise OptionError(f"boundary={boundary!r} applies to sequences: pass sequence_length.")
        return Window()
    length = checks.whole("sequence_length", length, limit=checks.MAX_BATCH_ROWS)
    if boundary == "pad":
        return Padded(length)
    if boundary == "episode":
        return WholeEpisode(length)
    if length > spec.shard_capacity(0):
        raise OptionError(
            f"sequence_length={length} can never be met with boundary={boundary!r}: a shard holds "
            f"{spec.shard_capacity(0)} rows."
        )
    return Consecutive(length, cross=boundary == "cross")
