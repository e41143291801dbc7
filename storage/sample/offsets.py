"""`offsets=`: some keys get a time axis of chosen steps around the anchor, within its episode."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from headrace.storage import checks
from headrace.storage.errors import OptionError, key_name
from headrace.storage.ring import kernels
from headrace.storage.sample.rings import Rings
from headrace.storage.sample.windows import Window, begins_episode
from headrace.storage.schema import IS_INIT, Array, Key, as_key, under

IS_PAD: Key = ("is_pad",)

KeyOffsets = tuple[tuple[Key, tuple[int, ...]], ...]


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
        raise OptionError(
            f"{name} must list whole numbers of steps, such as [-1, 0] or range(16), not "
            f"{given!r:.80}."
        )
    if max(len(first), -min(first), max(first)) > most:
        raise OptionError(f"{name} is past Headrace's limit of {most:,} steps.")
    return tuple(map(int, first))


@dataclass(frozen=True)
class Offsets(Window):
    """A row anchors an item unless a step that it needs is evicted or still to come."""

    offsets: KeyOffsets = ()
    selective = True

    @cached_property
    def steps(self) -> Array:
        """Every offset that some key has, and 0, in rising order."""
        return np.array(sorted({0}.union(*(steps for _, steps in self.offsets))))

    @property
    def span(self) -> int:
        """The rows from the first step to the last."""
        return int(self.steps[-1] - self.steps[0]) + 1

    @cached_property
    def _ends(self) -> Array:
        return self.steps[[0, -1]]

    def rows(self, rings: Rings, anchors: Array) -> Array:
        return rings.around(anchors, self.steps).ids

    def can_start(self, rings: Rings, anchors: Array) -> Array:
        _, _, oldest, stops = rings.around(anchors, self._ends)
        whole: Array = stops & kernels.MISSING == 0
        # A row that follows none is an episode's first, unless it says that steps are missing.
        if IS_INIT in rings.layout.schema:
            unlinked = stops == kernels.UNLINKED
            whole[unlinked] = begins_episode(rings, oldest[unlinked])
        return whole

    def lacking(self, size: int) -> str:
        return (
            f"writers to insert the steps from {self.steps[0]} to {self.steps[-1]} around a row, "
            f"which offsets= needs; of the {size:,} rows, none that the sampler would draw has "
            "them. Steps are padded only before an episode's first and after its ('next', 'done'). "
            "Rows from extend() are consecutive only as [envs, time] or with "
            "('collector', 'traj_ids')."
        )
