"""N-step returns: rewards summed over the next steps, and the other `"next"` keys from the last."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from headrace.storage.columns.gather import Gather
from headrace.storage.errors import SchemaError, missing_key
from headrace.storage.sample.batch import on_host
from headrace.storage.sample.rings import Rings
from headrace.storage.schema import (
    CARRIERS,
    DISCOUNT,
    REWARD,
    STEPS,
    TERMINATES,
    Array,
    Field,
    Key,
    Schema,
)

_AT_A_TIME = 1 << 20  # Rewards that are gathered at once.


@dataclass(frozen=True)
class NStep:
    """The `Lookahead` that sums rewards over up to `rows` steps of one episode."""

    rows: int
    gamma: float
    rewards: tuple[Key, ...] = ()
    lasts: tuple[Key, ...] = ()
    gives: Schema = field(default_factory=dict)
    adds = (STEPS, DISCOUNT)

    def fit(self, stored: Schema, wanted: Schema) -> "NStep":
        if not any(map(_is_reward, stored)):
            raise missing_key(REWARD, "An n-step sample", stored)
        ahead = {key: field for key, field in wanted.items() if key[0] == "next"}
        rewards = tuple(filter(_is_reward, ahead))
        for key in rewards:
            if ahead[key].dtype in CARRIERS or ahead[key].numpy.kind == "c":
                raise SchemaError(f"An n-step sample can't sum {ahead[key].dtype} rewards.")
        lasts = tuple(key for key in ahead if key not in rewards)
        # Beside rewards with no last axis, a column of discounts would broadcast to a matrix.
        shape = () if REWARD in stored and not stored[REWARD].shape else (1,)
        added = {STEPS: Field(shape, "int64"), DISCOUNT: Field(shape, "float32")}
        return replace(self, rewards=rewards, lasts=lasts, gives=ahead | added)

    def derive(self, rings: Rings, gather: Gather, ids: Array, seed: int) -> dict[Key, Any]:
        starts = ids.ravel()
        hops, lasts, flags = rings.reach(starts, self.rows - 1)
        steps = hops + (starts >= 0)
        leaves = gather(lasts.reshape(ids.shape), self.lasts)
        width = int(steps.max())
        for key in self.rewards:
            total = self._returns(rings, gather, key, starts, steps, width)
            leaves[key] = total.reshape(ids.shape + self.gives[key].shape)
        discounts = (self.gamma ** np.arange(width + 1)).astype(np.float32)
        discounts[0] = 0  # For padding, and for episodes that terminated.
        shape = ids.shape + self.gives[STEPS].shape
        leaves[STEPS] = steps.reshape(shape)
        leaves[DISCOUNT] = discounts[steps * (flags < TERMINATES)].reshape(shape)
        return leaves

    def _returns(
        self, rings: Rings, gather: Gather, key: Key, starts: Array, steps: Array, width: int
    ) -> Any:
        def some(lines: slice) -> Any:
            windows, _ = rings.follow(starts[lines], width)
            # A write may have linked more rows since the steps were counted.
            windows[np.arange(width) >= steps[lines, None]] = -1
            return gather.returns(key, windows, self.gamma)

        count = max(1, _AT_A_TIME // width)
        if len(starts) <= count:
            return some(slice(None))
        firsts = range(0, len(starts), count)
        return np.concatenate([on_host(some(slice(first, first + count))) for first in firsts])


def _is_reward(key: Key) -> bool:
    """The env's reward, or that of a group of agents."""
    return key == REWARD or (
        len(key) == 3 and key[::2] == REWARD and key[1] not in ("observation", "info", "state")
    )
