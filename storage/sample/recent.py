"""Sampling from the newest rows. It uses only what a user's own sampler can."""

from dataclasses import dataclass

import numpy as np

from headrace.storage import checks
from headrace.storage.sample.rings import ShardView
from headrace.storage.sample.sampler import Sampler
from headrace.storage.schema import Array


@dataclass(frozen=True)
class Recent(Sampler):
    """Each of the newest rows is as likely, with replacement.

    Attributes:
        rows: How many count as the newest. Each shard has an even share of them.
    """

    rows: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", checks.whole("rows", self.rows))

    def _newest(self, shard: ShardView) -> range:
        share = self.rows // shard.shards + (shard.index < self.rows % shard.shards)
        return shard.rows[-max(share, 1) :]

    def mass(self, shard: ShardView) -> float:
        return len(self._newest(shard))

    def draw(self, shard: ShardView, count: int, random: np.random.Generator) -> Array:
        newest = self._newest(shard)
        return random.integers(newest.start, newest.stop, count)

    def masses(self, shard: ShardView, rows: Array) -> Array:
        return rows >= self._newest(shard).start
