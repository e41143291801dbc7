"""What it takes to choose rows. A sampler knows nothing of windows, gathering or machines."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from headrace.storage.errors import OptionError
from headrace.storage.ring.layout import Spec
from headrace.storage.ring.ring import NO_IDS, Status
from headrace.storage.sample.rings import Rings, ShardView
from headrace.storage.schema import Array


class Drawn(NamedTuple):
    """Row ids, with their masses if the batch is to carry importance weights."""

    ids: Array
    masses: Array | None = None

    def select(self, places: Array | slice) -> "Drawn":
        return Drawn(self.ids[places], None if self.masses is None else self.masses[places])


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
                if getattr(cls, name).__module__.startswith("headrace."):
                    setattr(cls, name, vars(Sampler)[name])

    def shape_rings(self, spec: Spec) -> Spec:
        """Ask for what the rings must keep for this sampler."""
        return spec

    def mass_of(self, status: Status) -> float | None:
        """A remote shard's mass, if that can be known without asking it."""
        return None

    def draw_from(self, rings: Rings, count: int, seed: int) -> Drawn:
        """Up to `count` ids from all of this machine's shards, in a random order."""
        shards, random = rings.views(), np.random.default_rng(seed)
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
    if mass is None or np.ndim(mass) or not 0 <= mass < np.inf:
        raise OptionError(
            f"{type(sampler).__name__}.mass must give one finite number of at least 0, not {mass}."
        )
    return float(mass)


def _checked_draw(
    sampler: Sampler, shard: ShardView, count: int, random: np.random.Generator
) -> Array:
    rows, held = np.asarray(sampler.draw(shard, count, random)), shard.rows
    if rows.shape != (count,) or rows.dtype.kind not in "iu":
        given = f"{rows.dtype} {list(rows.shape)}"
    elif rows.min() < held.start or rows.max() >= held.stop:
        given = f"numbers from {rows.min()} to {rows.max()}"
    else:
        return shard.ids(rows.astype(np.int64, copy=False))
    raise OptionError(
        f"{type(sampler).__name__}.draw must give {count} integers from shard.rows, which is "
        f"{held}, but it gave {given}."
    )
