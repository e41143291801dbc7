"""Keys from a later row of the same episode, chosen at random."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from headrace.storage import checks
from headrace.storage.columns.gather import Gather
from headrace.storage.errors import OptionError
from headrace.storage.ring import kernels
from headrace.storage.sample.rings import Rings
from headrace.storage.schema import Array, Field, Key, Schema, as_keys, as_wanted, narrow

FUTURE: Key = ("future",)
FUTURE_STEPS: Key = ("future", "steps")


@dataclass(frozen=True)
class Future:
    """Has `sample` add `("future", *key)` from this or a later row of the same episode.

    `("future", "steps")` says how much later. An unfinished episode offers the rows it has so far.

    Attributes:
        keys: The keys to take from that row, with those nested in them.
        discount: A row `k` steps on is chosen in proportion to `discount ** k`. None is uniform.
    """

    keys: Sequence[str | tuple[str, ...]]
    discount: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "keys", as_wanted("Future's keys", self.keys))
        if any(key[0] == "steps" for key in self.keys):
            raise OptionError("Future can't take the key 'steps': the distance has that name.")
        if self.discount is not None:
            checks.number("discount", self.discount, maximum=1)

    def lookahead(self) -> "LaterRow":
        """Not public: what reads the later rows."""
        return LaterRow(as_keys("keys", self.keys), 1.0 if self.discount is None else self.discount)


@dataclass(frozen=True)
class LaterRow:
    """The `Lookahead` of a `Future`."""

    keys: tuple[Key, ...]
    discount: float
    gives: Schema = field(default_factory=dict)
    rows = 32  # It jumps over most links.
    adds = (FUTURE,)

    def fit(self, stored: Schema, wanted: Schema) -> Self:
        fields = narrow(stored, self.keys, "future=")
        gives = {FUTURE + key: field for key, field in fields.items()}
        return replace(self, keys=tuple(fields), gives=gives | {FUTURE_STEPS: Field((1,), "int64")})

    def derive(self, rings: Rings, gather: Gather, ids: Array, seed: int) -> dict[Key, Any]:
        starts, chances = ids.ravel(), np.empty(ids.size)
        kernels.uniform(seed, chances)
        choices = rings.reach(starts, rings.layout.rows).hops + 1
        later = rings.reach(starts, self._distances(chances, choices))
        leaves = gather(later.ids.reshape(ids.shape), self.keys)
        steps = later.hops.reshape(*ids.shape, 1)
        return {FUTURE + key: leaf for key, leaf in leaves.items()} | {FUTURE_STEPS: steps}

    def _distances(self, chances: Array, choices: Array) -> Array:
        """Numbers below `choices`, by inverting the distribution at `chances`."""
        if self.discount == 1:
            distances: Array = chances * choices
        else:
            rate = math.log(self.discount) if self.discount else -math.inf
            distances = np.minimum(np.log1p(chances * np.expm1(rate * choices)) / rate, choices - 1)
        return distances
