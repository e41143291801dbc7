"""`offsets=`: some keys get a time axis of chosen steps around the anchor, within its episode."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from headrace.storage import checks
from headrace.storage.errors import OptionError, key_name
from headrace.storage.ring import kernels
from headrace.storage.sample.rings import Rings
from headrace.storage.sample.windows import Window, begins_episode
from headrace.storage.schema import ENDS, IS_INIT, Array, Key, as_key, under

IS_PAD: Key = ("is_pad",)

KeyOffsets = tuple[tuple[Key, tuple[int, ...]], ...]

_AT_A_TIME = 1 << 20  # Steps that are walked in one go.


def as_offsets(offsets: object) -> KeyOffsets:
    """Check a user's `offsets`."""
    if not isinstance(offsets, Mapping):
        raise OptionError(f"offsets must be a dict such as {{'action': [0, 1]}}, not {offsets!r}.")
    checked = [(as_key("offsets", key), _as_steps(key, steps)) for key, steps in offsets.items()]
    for number, (key, _) in enumerate(checked):
        for other, _ in checked[:number]:
            if under(key, other) or under(other, key):
                raise OptionError(
                    f"offsets names both {key_name(other)} and {key_name(key)}, which share keys. "
                    "Name each key of the group on its own."
                )
    return tuple(checked)


def _as_steps(key: object, given: Any) -> tuple[int, ...]:
    steps = given.tolist() if hasattr(given, "tolist") else given
    name, most = f"offsets[{key_name(key)}]", checks.MAX_OFFSET
    listed = isinstance(steps, Sequence) and not isinstance(steps, str | bytes)
    first = steps[: most + 1] if listed else ()
    kinds = set(map(type, first))
    if not kinds or bool in kinds or not all(issubclass(kind, Integral) for kind in kinds):
        raise OptionError(f"{name} must list whole numbers, such as [-1, 0], not {given!r:.80}.")
    if max(len(first), -min(first), max(first)) > most:
        raise OptionError(f"{name} is past Headrace's limit of {most:,} steps.")
    return tuple(map(int, first))


class StepsAround(NamedTuple):
    """The rows around each anchor, with a column for each of a window's `steps`.

    Attributes:
        ids: A step outside the episode has the id of its first or last row.
        is_pad: Which steps are outside.
        oldest: The oldest row on the way to them, or -1 if one was evicted meanwhile.
    """

    ids: Array
    is_pad: Array
    oldest: Array


@dataclass(frozen=True)
class Offsets(Window):
    """A row anchors an item unless a step that it needs is evicted or still to come."""

    offsets: KeyOffsets = ()
    selective = True

    @cached_property
    def steps(self) -> Array:
        """Every offset that some key has, and 0, in rising order."""
        return np.array(sorted({0}.union(*(steps for _, steps in self.offsets))))

    @cached_property
    def _reach(self) -> tuple[int, int]:
        """How many steps back, and how many ahead."""
        return -int(self.steps[0]), int(self.steps[-1])

    @property
    def span(self) -> int:
        """The rows from the first step to the last."""
        return sum(self._reach) + 1

    def rows(self, rings: Rings, anchors: Array) -> Array:
        return self.around(rings, anchors).ids

    def around(self, rings: Rings, anchors: Array) -> StepsAround:
        parts = [self._around(rings, anchors[some]) for some in self._in_parts(anchors)]
        if len(parts) == 1:
            return parts[0]
        return StepsAround(*map(np.concatenate, zip(*parts, strict=True)))

    def _in_parts(self, anchors: Array) -> Iterator[slice]:
        count = _AT_A_TIME // self.span
        return (slice(first, first + count) for first in range(0, len(anchors) or 1, count))

    def _around(self, rings: Rings, anchors: Array) -> StepsAround:
        back, ahead = self._reach
        before, stops = rings.follow_back(anchors, 1 + back)
        line = np.concatenate([before[:, :0:-1], rings.follow(anchors, 1 + ahead)[0]], 1)
        columns = self.steps + back
        is_pad = line.take(columns, 1) < 0
        # Ids rise with time. So going outward from the anchor, a running maximum repeats the last
        # row over the -1s, and a running minimum repeats the first if they count as unsigned.
        later, earlier = line[:, back:], line.view(np.uint64)[:, back::-1]
        np.maximum.accumulate(later, 1, out=later)
        np.minimum.accumulate(earlier, 1, out=earlier)
        oldest = np.where(stops == kernels.EVICTED, -1, line[:, 0])
        return StepsAround(line.take(columns, 1), is_pad, oldest)

    def can_start(self, rings: Rings, anchors: Array) -> Array:
        back, ahead = self._reach
        hops, _, flags = rings.reach(anchors, ahead)
        whole: Array = (hops == ahead) | (flags & ENDS != 0)
        for some in self._in_parts(anchors) if back else ():
            before, stops = rings.follow_back(anchors[some], 1 + back)
            known, unlinked = stops != kernels.EVICTED, stops == kernels.UNLINKED
            # A row that follows none is an episode's first, unless it says that steps are missing.
            if IS_INIT in rings.layout.schema and len(short := before[unlinked]):
                firsts = short[np.arange(len(short)), (short >= 0).sum(1) - 1]
                known[unlinked] = begins_episode(rings, firsts)
            whole[some] &= known
        return whole

    def lacking(self, size: int) -> str:
        return (
            f"writers to insert the steps from {self.steps[0]} to {self.steps[-1]} around a row, "
            f"which offsets= needs; of the {size:,} rows, none that the sampler would draw has "
            "them. Steps are padded only before an episode's first and after its ('next', 'done'). "
            "Rows from extend() are consecutive only as [envs, time] or with "
            "('collector', 'traj_ids')."
        )
