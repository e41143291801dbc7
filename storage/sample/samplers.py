"""Samplers choose rows. They know nothing of windows, of gathering, or of other machines."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from headrace.storage import checks
from headrace.storage.errors import OptionError, missing_key
from headrace.storage.ids import NO_IDS, as_array
from headrace.storage.ring import kernels
from headrace.storage.ring.layout import Spec
from headrace.storage.ring.ring import Status
from headrace.storage.sample.rings import Rings
from headrace.storage.schema import Array, as_key


class Drawn(NamedTuple):
    """Row ids, with their masses if the batch is to carry importance weights."""

    ids: Array
    masses: Array | None = None

    def select(self, places: Array | slice) -> "Drawn":
        return Drawn(self.ids[places], None if self.masses is None else self.masses[places])


@dataclass(frozen=True)
class ShardView:
    """One shard at one moment, as a `Sampler` sees it.

    Attributes:
        index: The shard's number.
        shards: How many shards the buffer has.
        capacity: The rows that this one can hold.
        rows: The numbers of the rows that it holds, oldest first. No number is used twice.
    """

    index: int
    shards: int
    capacity: int
    rows: range
    rings: Rings

    def read(self, key: str | tuple[str, ...], rows: range | Array | None = None) -> Array:
        """A copy of one key's values in the rows with these numbers, by default in all."""
        name, rings = as_key("read()", key), self.rings
        if name not in (schema := rings.layout.schema):
            raise missing_key(name, "The sampler", schema)
        if not len(ids := self.ids(self.rows if rows is None else rows)):
            return np.empty((0, *schema[name].shape), schema[name].numpy)
        version = kernels.versions(rings.addresses)
        values = rings.column(name, ids)
        if version < 0 or kernels.versions(rings.addresses) != version or rings.valid(ids)[1]:
            raise OvertakenError
        return values

    def ids(self, rows: range | Array) -> Array:
        """What a batch's `index` holds for the rows with these numbers."""
        numbers = np.asarray(as_array(rows))
        if given := _not_among(self.rows, numbers):
            raise OptionError(
                f"A sampler must name rows by integers from shard.rows, which is {self.rows}, but "
                f"it gave {given}. A row's number is not its place in the shard."
            )
        return self.rings.layout.spec.ids.of(numbers.astype(np.int64, copy=False), self.index)


class OvertakenError(BaseException):
    """Rows changed while a sampler read them, so the table calls it again with writers kept out."""


def _not_among(held: range, rows: Array) -> str | None:
    """What is wrong with these as numbers of held rows, if anything is."""
    if rows.ndim != 1 or (len(rows) and rows.dtype.kind not in "iu"):
        return f"{rows.dtype} {list(rows.shape)}"
    if len(rows) and (rows.min() < held.start or rows.max() >= held.stop):
        return f"numbers from {rows.min()} to {rows.max()}"
    return None


def views_of(rings: Rings) -> list[ShardView]:
    """Each shard as it is now."""
    views = []
    for shard, ring in rings.by_shard.items():
        head = ring.head
        rows = range(min(ring.tail, head), head)
        views.append(ShardView(shard, rings.layout.spec.shards, ring.capacity, rows, rings))
    return views


class Sampler(ABC):
    """Chooses rows, with replacement. Subclass it, and write `mass` and `draw`.

    A batch is split among the shards in proportion to their `mass`, and `draw` picks each shard's
    share. Rows that are evicted meanwhile, or that can't start the sequence asked for, are drawn
    again, so a sampler works with every window.

    It runs wherever a shard is read: in each learner's process, and for shards on other machines
    in an actor there, on a pickled copy. It may be called from several threads at once.
    """

    @abstractmethod
    def mass(self, shard: ShardView) -> float:
        """The shard's weight: the sum of its rows' weights. With 0, it gets no share."""

    @abstractmethod
    def draw(self, shard: ShardView, count: int, random: np.random.Generator) -> ArrayLike:
        """`count` numbers from `shard.rows`, each drawn on its own, with `random`."""

    def masses(self, shard: ShardView, rows: Array) -> ArrayLike | None:
        """The weights of some rows. With it, sequences are found even if few rows start one."""
        return None

    # The rest is not public. The built-in samplers replace it with faster ways to the same result.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if vars(cls).keys() & {"mass", "draw"}:  # The faster ways of a built-in no longer hold.
            for name in {"masses", "draw_from", "mass_of"} - vars(cls).keys():
                if getattr(cls, name).__module__ == __name__:
                    setattr(cls, name, vars(Sampler)[name])

    def shape_rings(self, spec: Spec) -> Spec:
        """Ask for what the rings must keep for this sampler."""
        return spec

    def mass_of(self, status: Status) -> float | None:
        """A remote shard's mass, if that can be known without asking it."""
        return None

    def draw_from(self, rings: Rings, count: int, seed: int) -> Drawn:
        """Up to `count` ids from all of this machine's shards, in a random order."""
        shards, random = views_of(rings), np.random.default_rng(seed)
        masses = np.array([checked_mass(self, shard) for shard in shards])
        if not masses.any():
            return Drawn(NO_IDS)
        shares = random.multinomial(count, masses / masses.sum()).tolist()
        ids = np.concatenate(
            [_checked_draw(self, s, n, random) for s, n in zip(shards, shares, strict=True) if n]
        )
        random.shuffle(ids)
        return Drawn(ids)


def checked_mass(sampler: Sampler, shard: ShardView) -> float:
    mass = sampler.mass(shard) if shard.rows else 0.0
    if np.ndim(mass) or np.asarray(mass).dtype.kind not in "biuf" or not 0 <= mass < np.inf:
        raise OptionError(
            f"{type(sampler).__name__}.mass must give one finite number of at least 0, not {mass}."
        )
    return float(mass)


def checked_masses(sampler: Sampler, shard: ShardView, rows: Array) -> Array | None:
    if (given := sampler.masses(shard, rows)) is None:
        return None
    masses = np.asarray(given)
    if masses.shape != rows.shape or masses.dtype.kind not in "biuf":
        wrong = f"{masses.dtype} {list(masses.shape)}"
    elif not (usable := np.isfinite(masses) & (masses >= 0)).all():
        wrong = masses[usable.argmin()]
    else:
        return masses.astype(float)
    raise OptionError(
        f"{type(sampler).__name__}.masses must give one finite number of at least 0 for each of "
        f"its {len(rows)} rows, but it gave {wrong}."
    )


def _checked_draw(
    sampler: Sampler, shard: ShardView, count: int, random: np.random.Generator
) -> Array:
    rows = np.asarray(sampler.draw(shard, count, random))
    wrong_count = rows.shape != (count,) and f"{rows.dtype} {list(rows.shape)}"
    if given := wrong_count or _not_among(shard.rows, rows):
        raise OptionError(
            f"{type(sampler).__name__}.draw must give {count} integers from shard.rows, which is "
            f"{shard.rows}, but it gave {given}."
        )
    return shard.rings.layout.spec.ids.of(rows.astype(np.int64, copy=False), shard.index)


@dataclass(frozen=True)
class Uniform(Sampler):
    """Every row is as likely, with replacement."""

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
        found = kernels.draw_uniform(rings.addresses, rings.shift, seed, ids)
        return Drawn(ids if found else NO_IDS)


@dataclass(frozen=True)
class WithoutReplacement(Uniform):
    """Each caller sees each row once an epoch, in a random order.

    An epoch covers the rows held when it began. Those evicted before their turn are skipped, and
    those written since join the next. A batch that ends an epoch is filled from the next.
    """


@dataclass(frozen=True)
class Fifo(Uniform):
    """A queue: each row goes to one learner, oldest first in each shard.

    Writers wait rather than evict an unread row. Sequences don't overlap, need `boundary="pad"`
    or `"cross"`, and carry a mask. `boundary="episode"` gives whole episodes, in the order in which
    they finish. Once collection has finished, the last batch may be short.
    """

    def shape_rings(self, spec: Spec) -> Spec:
        return replace(spec, queue=True)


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
        shard.rings.by_shard[shard.index].recover()
        return shard.rings.trees[shard.index].total

    def draw(self, shard: ShardView, count: int, random: np.random.Generator) -> Array:
        rows = as_array(shard.rows)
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
        for ring in rings.by_shard.values():
            ring.recover()
        drawn = Drawn(np.empty(count, np.int64), np.empty(count))
        found = kernels.draw_prioritized(rings.addresses, rings.shift, seed, *drawn)
        return drawn if found == count else drawn.select(slice(found))


@dataclass(frozen=True)
class Recent(Sampler):
    """Each of the newest rows is as likely, with replacement.

    Attributes:
        rows: How many count as the newest. Each shard has an even share of them.
    """

    rows: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", checks.whole("rows", self.rows))

    def newest(self, shard: ShardView) -> range:
        """The numbers of the shard's rows that can be drawn."""
        share = self.rows // shard.shards + (shard.index < self.rows % shard.shards)
        return shard.rows[-max(share, 1) :]

    def mass(self, shard: ShardView) -> float:
        return len(self.newest(shard))

    def draw(self, shard: ShardView, count: int, random: np.random.Generator) -> Array:
        newest = self.newest(shard)
        return random.integers(newest.start, newest.stop, count)

    def masses(self, shard: ShardView, rows: Array) -> Array:
        return rows >= self.newest(shard).start
