"""Uniform and prioritized sampling, and sampling without replacement."""

from dataclasses import dataclass, replace

import numpy as np

from headrace.storage import checks
from headrace.storage.ring import kernels
from headrace.storage.ring.layout import Spec
from headrace.storage.ring.ring import Status
from headrace.storage.sample.rings import Rings, ShardView
from headrace.storage.sample.sampler import Drawn, Sampler
from headrace.storage.schema import Array


class Even(Sampler):
    """Gives every row the same weight."""

    def mass(self, shard: ShardView) -> float:
        return len(shard.rows)

    def draw(self, shard: ShardView, count: int, random: np.random.Generator) -> Array:
        return random.integers(shard.rows.start, shard.rows.stop, count)

    def masses(self, shard: ShardView, rows: Array) -> Array:
        return np.ones(len(rows))

    def mass_of(self, status: Status) -> float:
        return status.size

    def draw_from(self, rings: Rings, count: int, seed: int) -> Drawn:
        ids = np.empty(count, np.int64)
        return Drawn(ids if kernels.draw_uniform(rings.table, rings.shift, seed, ids) else ids[:0])


@dataclass(frozen=True)
class Uniform(Even):
    """Every row is as likely, with replacement."""


@dataclass(frozen=True)
class WithoutReplacement(Even):
    """Each caller sees each row once a pass, in a random order.

    A pass covers the rows held when it began. Those evicted before their turn are skipped, and
    those written since join the next pass. A batch that ends a pass is filled from the next.
    """


@dataclass(frozen=True)
class Prioritized(Sampler):
    """Row `i` is drawn with probability `P(i)`, in proportion to `priority ** alpha`.

    Samples carry `priority_weight`, `(P(i) / P_min) ** -beta`, with `P` over all shards. A new row
    takes its `priority` key if it has one, else the largest priority so far. A row of priority 0
    is drawn only when all rows have it, and doesn't count toward `P_min`.

    Attributes:
        alpha: 0 is uniform, and 1 is in proportion to the priorities.
        beta: 0 gives weights of 1, and 1 undoes the bias in full. `sample(beta=)` overrides it.
    """

    alpha: float = 0.6
    beta: float = 0.4

    def __post_init__(self) -> None:
        checks.number("alpha", self.alpha)
        checks.number("beta", self.beta)

    def mass(self, shard: ShardView) -> float:
        return shard.rings.trees[shard.index].total

    def draw(self, shard: ShardView, count: int, random: np.random.Generator) -> Array:
        rows = np.arange(shard.rows.start, shard.rows.stop)
        masses = Prioritized.masses(self, shard, rows)
        return random.choice(rows, count, p=masses / masses.sum())

    def masses(self, shard: ShardView, rows: Array) -> Array:
        masses: Array = shard.rings.trees[shard.index].leaves[rows % shard.capacity]
        return masses

    def shape_rings(self, spec: Spec) -> Spec:
        return replace(spec, alpha=float(self.alpha))

    def mass_of(self, status: Status) -> float:
        return status.mass

    def draw_from(self, rings: Rings, count: int, seed: int) -> Drawn:
        drawn = Drawn(np.empty(count, np.int64), np.empty(count))
        found = kernels.draw_prioritized(rings.table, rings.shift, seed, *drawn)
        return drawn if found == count else drawn.select(slice(found))
