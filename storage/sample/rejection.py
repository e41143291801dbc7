"""Rejection sampling: drawing rows, and keeping those that can anchor an item.

Rejecting the others leaves the sampler's distribution over the rest. Where too many are rejected,
the window narrows what the sampler sees, or else all of its candidates are listed and weighed.
"""

import random

import numpy as np

from headrace.storage.ids import NO_IDS, as_array
from headrace.storage.sample.rings import Rings
from headrace.storage.sample.samplers import Drawn, Sampler, checked_mass, checked_masses, views_of
from headrace.storage.sample.windows import Window
from headrace.storage.schema import Array
from headrace.storage.threads import may_block

_QUICK_DRAWS = 1 << 16  # Rows that are tried on a loop.
_AT_A_TIME = 1 << 20
_PROBES = 2048
_POOR = 0.4  # An acceptance below which the window is asked to narrow the rings.
_RARE = 1 / 16  # An acceptance below which a mass is found by weighing every row.


class RejectionSampler:
    """Draws for windows that not every row can anchor."""

    def __init__(self, rings: Rings, sampler: Sampler, seeds: random.Random) -> None:
        self._rings, self._sampler, self._seeds = rings, sampler, seeds
        self._acceptance: dict[Window, float] = {}
        self._wasted = 0  # Draws at a poor acceptance, since it last narrowed the rings.

    def draw(self, window: Window, count: int, *, locked: bool = False) -> Drawn:
        """Up to `count` starts. It finds none only if there is none, or writers hid them all."""
        acceptance = self._acceptance.get(window, 0.8)
        rings, narrowed = window.narrow(self._rings), locked or not self._rings.trees
        found: list[Drawn] = []
        accepted = tried = 0
        while accepted < count:
            asked = min(int((count - accepted) / acceptance * 1.2) + 8, _AT_A_TIME)
            if acceptance < _POOR and not narrowed and self._should_narrow(window, asked):
                may_block()
                rings, narrowed = self._narrow(window), True
                acceptance, found, accepted, tried = 0.8, [], 0, 0
                continue
            if tried + asked > _QUICK_DRAWS:
                may_block()
            if asked > 4 * count + 64 and (listed := self._listed(window, count, tried + asked)):
                return listed
            if not accepted and tried >= _AT_A_TIME:
                break
            drawn = self._draw(rings, asked)
            if not len(drawn.ids):
                break
            starts = window.can_start(rings, drawn.ids).nonzero()[0]
            found.append(drawn.select(starts[: count - accepted]))
            accepted, tried = accepted + len(starts), tried + asked
            acceptance = self._acceptance[window] = max(accepted, 0.5) / tried
        return _joined(found)

    def _should_narrow(self, window: Window, draws: int) -> bool:
        """Whether that beats making `draws` poor draws, which this counts as wasted.

        Another window's index is replaced only once the waste has cost as much as building does.
        So windows that take turns don't rebuild it for each batch.
        """
        self._wasted += draws
        return window.narrows and self._wasted > window.displaced(self._rings)

    def _narrow(self, window: Window) -> Rings:
        rings, self._wasted = window.narrow(self._rings, build=True), 0
        return rings

    def may_have_missed(self, window: Window) -> bool:
        """Whether finding no start is worth another look with the writers kept out.

        A write that replaces all rows hides them meanwhile. Listing many would hold writers up.
        """
        sizes = [ring.size for ring in self._rings.by_shard.values()]
        return any(sizes) and (not window.selective or sum(sizes) <= _QUICK_DRAWS)

    def mass(self, window: Window) -> float:
        """The mass of the rows that can start an item: estimated if they are many, else exact."""
        if not window.selective:
            return self._total(self._rings)
        share = self._share(window, rings := window.narrow(self._rings))
        work = _PROBES if share >= _RARE else sum(ring.size for ring in rings.by_shard.values()) + 1
        if share < _POOR and rings.trees and self._should_narrow(window, work):
            share = self._share(window, rings := self._narrow(window))
        if share < _RARE and (weighed := self._weigh(window)) is not None:
            return float(weighed[1].sum())
        return self._total(rings) * max(share, 0.5 / _PROBES)

    def _share(self, window: Window, rings: Rings) -> float:
        starts = self._draw(rings, _PROBES).ids
        return float(window.can_start(rings, starts).mean()) if len(starts) else 0.0

    def _total(self, rings: Rings) -> float:
        return sum(checked_mass(self._sampler, shard) for shard in views_of(rings))

    def _draw(self, rings: Rings, count: int) -> Drawn:
        return self._sampler.draw_from(rings, count, self._seeds.getrandbits(62))

    def _listed(self, window: Window, count: int, draws: int) -> Drawn | None:
        """Draw from a list of all starts, if it can be made, and for less than `draws` cost."""
        rings = self._rings
        if sum(len(window.candidates(rings, ring)) for ring in rings.by_shard.values()) > draws:
            return None
        if (weighed := self._weigh(window)) is None:
            return None
        starts, masses = weighed
        self._acceptance[window] = max(masses.sum() / (self._total(rings) or 1), 1 / _AT_A_TIME)
        if not len(starts):
            return Drawn(NO_IDS)
        generator = np.random.default_rng(self._seeds.getrandbits(62))
        picks = generator.choice(len(starts), count, p=masses / masses.sum())
        return Drawn(starts[picks], masses[picks] if rings.trees else None)

    def _weigh(self, window: Window) -> tuple[Array, Array] | None:
        """Every start with its mass, or None if the sampler can't weigh single rows."""
        starts, masses = [NO_IDS], [np.empty(0)]
        for shard in views_of(self._rings):
            ring = self._rings.by_shard[shard.index]
            candidates = window.candidates(self._rings, ring)
            for first in range(0, len(candidates), _AT_A_TIME):
                rows = as_array(candidates[first : first + _AT_A_TIME])
                rows = rows[(rows >= shard.rows.start) & (rows < shard.rows.stop)]
                rows = rows[window.can_start(self._rings, ring.ids(rows))]
                if (weights := checked_masses(self._sampler, shard, rows)) is None:
                    return None
                starts.append(ring.ids(rows[weights > 0]))
                masses.append(weights[weights > 0])
        return np.concatenate(starts), np.concatenate(masses)


def _joined(found: list[Drawn]) -> Drawn:
    if len(found) == 1:
        return found[0]
    masses = [drawn.masses for drawn in found if drawn.masses is not None]
    ids = np.concatenate([NO_IDS, *(drawn.ids for drawn in found)])
    return Drawn(ids, np.concatenate(masses) if masses else None)
