"""Giving whole episodes to shards, so that the shards fill evenly.

A *chain* is a run of rows that will be linked: part of an episode, and the same env's next episodes
while they stay with one shard. An episode changes shard only when it is about to overwrite that
shard's rows while others have room. Windows never cross shards.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from headrace.storage.ring import kernels
from headrace.storage.ring.ring import Status
from headrace.storage.schema import Array

_ENDED_KEPT = 4096  # Finished episodes that are remembered, in case their name comes again.


class _End(NamedTuple):
    """A chain's latest stored row."""

    shard: int
    serial: int


@dataclass
class Episodes:
    """A write's rows grouped by episode, in order of name and then of time.

    Attributes:
        labels: Each row's episode, as a place in the lists.
        flags: Each row's bits.
        named: Whether the names mean the same in other writes.
        steps: The length of the time axis of `[envs, time]` rows, or 0 for flat ones.
    """

    labels: Array
    flags: Array
    named: bool
    steps: int
    firsts: list[int]
    finals: list[int]
    sizes: list[int]
    names: list[int]
    ended: list[int]

    @classmethod
    def of(cls, names: Array | None, flags: Array, steps: int) -> "Episodes":
        count, named = len(flags), names is not None
        names = np.arange(count) // steps if names is None else names
        labels, table = np.empty(count, np.int64), np.empty((count, 5), np.int64)
        found = kernels.split_episodes(names, names.argsort(kind="stable"), flags, labels, table)
        return cls(labels, flags, named, steps, *table[:found].T.tolist())


class Chains(NamedTuple):
    """Each row's chain; each chain's shard and latest stored row; the episodes that begin here."""

    labels: Array
    shards: Array
    last: Array
    begun: list[int]


class EpisodePlacer:
    """One writer's memory of where its episodes are. `capacity` is one shard's."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._open: dict[int, _End] = {}
        self._ended: dict[int, _End] = {}
        self._envs: list[_End | None] = []  # By place on the env axis: an episode that just ended.
        self._excused: dict[int, int] = {}
        self._prune_at = _ENDED_KEPT

    def loads(self, statuses: Sequence[Status]) -> list[int]:
        """The rows that each shard has had, less any lead that evicting or clearing has undone."""
        if len(statuses) == 1:
            return [0]
        sizes = [int(status.size) for status in statuses]
        loads = [int(s.inserted) + self._excused.get(n, 0) for n, s in enumerate(statuses)]
        if 0 in sizes:  # After a clear, or a lost machine.
            loads = sizes
        floor = max(loads) - max(sizes)
        loads = [max(load, floor) for load in loads]
        self._excused = {n: loads[n] - int(s.inserted) for n, s in enumerate(statuses)}
        return loads

    def place(self, episodes: Episodes, statuses: Sequence[Status]) -> Chains:
        """Chain a write's episodes to those before them. Call `record` once it is stored."""
        self._prune(statuses)
        loads, names = self.loads(statuses), episodes.names
        chain_of, begun = [-1] * len(names), []
        ends: list[_End] = []
        for episode in sorted(range(len(names)), key=episodes.firsts.__getitem__):
            repeated = episode > 0 and names[episode - 1] == names[episode]
            if episodes.named and not repeated and (end := self._open.get(names[episode])):
                chain_of[episode] = len(ends)
                ends.append(end)
                loads[end.shard] += episodes.sizes[episode]
            else:
                begun.append(episode)
        # An env stays with its shard unless that is further ahead than this write could even out.
        rows = len(episodes.labels)
        slack = rows // len(loads) if 0 < episodes.steps <= rows // len(loads) else 0
        for episode in begun:
            before, end = self._predecessor(episodes, episode)
            chain = -1 if before is None else chain_of[before]
            end = ends[chain] if chain >= 0 else end
            if end is None or loads[end.shard] - min(loads) > slack:
                chain, end = -1, _End(loads.index(min(loads)), -1)
            if chain < 0:
                chain = len(ends)
                ends.append(end)
            chain_of[episode] = chain
            loads[end.shard] += episodes.sizes[episode]
        shards, last = map(np.array, zip(*ends, strict=True))
        return self.spill(Chains(np.array(chain_of)[episodes.labels], shards, last, begun), loads)

    def _predecessor(self, episodes: Episodes, episode: int) -> tuple[int | None, _End | None]:
        """The same env's episode before this one: in this write, or else its stored end."""
        first, name, steps = episodes.firsts[episode], episodes.names[episode], episodes.steps
        if not steps:
            if episode and episodes.names[episode - 1] == name:
                return episode - 1, None
            return None, self._ended.get(name)
        if first % steps:
            return episodes.labels[first - 1] if episodes.flags[first - 1] else None, None
        same_envs = episodes.named and len(self._envs) * steps == len(episodes.labels)
        return None, self._envs[first // steps] if same_envs else None

    def spill(self, chains: Chains, loads: list[int]) -> Chains:
        """Move on the newest rows of each shard that would lead by more than it holds."""
        if max(loads) - min(loads) <= self._capacity:
            return chains
        labels, shards, last, begun = chains
        for ahead in np.argsort(loads)[::-1].tolist():
            if (excess := loads[ahead] - min(loads) - self._capacity) <= 0:
                break
            moved = np.flatnonzero(shards[labels] == ahead)[-excess:]
            pieces, count = np.arange(len(moved)) // self._capacity, len(shards)
            new, places = np.unique(pieces * count + labels[moved], return_inverse=True)
            targets = np.argsort(loads, kind="stable")[new // count % len(loads)]
            labels[moved] = count + places
            shards, last = np.append(shards, targets), np.append(last, np.full(len(new), -1))
            loads = (loads + np.bincount(targets[places], minlength=len(loads))).tolist()
            loads[ahead] -= len(moved)
        return Chains(labels, shards, last, begun)

    def record(self, episodes: Episodes, chains: Chains) -> None:
        """Remember where the episodes of a write that is now stored end."""
        steps, final_chains = episodes.steps, chains.labels[episodes.finals]
        ends = map(_End, chains.shards[final_chains].tolist(), chains.last[final_chains].tolist())
        self._envs = [None] * (len(episodes.labels) // steps if steps else 0)
        for name, final, over, end in zip(
            episodes.names, episodes.finals, episodes.ended, ends, strict=True
        ):
            self._open.pop(name, None)
            self._ended.pop(name, None)
            if not over:
                self._open[name] = end
            elif not steps:
                self._ended[name] = end
            elif final % steps == steps - 1:
                self._envs[final // steps] = end

    def _prune(self, statuses: Sequence[Status]) -> None:
        if len(self._open) > self._prune_at:
            kept = self._open.items()
            self._open = {n: end for n, end in kept if end.serial >= statuses[end.shard].tail}
            self._prune_at = 2 * len(self._open) + _ENDED_KEPT
        if len(self._ended) > 2 * _ENDED_KEPT:
            self._ended = dict(list(self._ended.items())[-_ENDED_KEPT:])
