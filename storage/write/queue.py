"""Giving episodes to a queue's shards, where none may be given more than it has room for."""

from collections.abc import Callable, Sequence

import numpy as np

from headrace.storage.ring.layout import Spec
from headrace.storage.ring.ring import Status
from headrace.storage.write.episodes import Chains, EpisodePlacer


class QueuePlacer(EpisodePlacer):
    """Rows that their shard has no room for go to others, while `may_cut()` says so.

    That cuts their episode's links. Otherwise the write waits until learners have made room.
    """

    def __init__(self, spec: Spec, may_cut: Callable[[], bool]) -> None:
        super().__init__(spec.shard_capacity(0))
        self._capacities = np.array([spec.shard_capacity(shard) for shard in range(spec.shards)])
        self._may_cut = may_cut

    def loads(self, statuses: Sequence[Status]) -> list[int]:
        return [int(status.head - status.tail) for status in statuses]

    def spill(self, chains: Chains, loads: list[int]) -> Chains:
        labels, shards, last, begun = chains
        room = self._capacities - loads
        if room.min() >= 0:
            return chains
        given = np.bincount(shards[labels], minlength=len(room))
        if room.sum() < 0 and (given > self._capacities).any():
            room = self._capacities - given  # It will wait, so only make it a write that can fit.
        elif room.sum() < 0 or not self._may_cut():
            return chains
        full = np.flatnonzero(room < 0)
        moved = np.concatenate([np.flatnonzero(shards[labels] == s)[room[s] :] for s in full])
        order = np.argsort(-room, kind="stable")
        targets = order[
            np.searchsorted(room[order].clip(0).cumsum(), np.arange(len(moved)), "right")
        ]
        new, places = np.unique(targets * len(shards) + labels[moved], return_inverse=True)
        labels[moved] = len(shards) + places
        shards, last = np.append(shards, new // len(shards)), np.append(last, np.full(len(new), -1))
        return Chains(labels, shards, last, begun)
