"""Deciding which shard gets which rows, and which row follows which.

A *chain* is a run of rows that will be linked: part of an episode, and the same env's next episodes
while they stay with one shard. An episode never changes shard, so windows never cross shards.
"""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from headrace.storage.ring import kernels
from headrace.storage.ring.columns import NO_KEYS
from headrace.storage.ring.ring import Status, Write
from headrace.storage.schema import IS_INIT, SKIP, TRAJ_IDS, Array
from headrace.storage.write.bookkeeping import Prepared

_ENDED_KEPT = 4096  # Finished episodes that are remembered, in case their id comes again.


class _End(NamedTuple):
    """A chain's latest stored row."""

    shard: int
    serial: int


class _Episodes(NamedTuple):
    """A write's rows grouped by episode: `labels` by row, the rest by episode."""

    labels: Array
    firsts: list[int]
    finals: list[int]
    sizes: list[int]
    names: list[int]
    ended: list[int]


class Dealer:
    """One writer's memory of its unfinished episodes. Call `deal`, write, then call `record`."""

    def __init__(self) -> None:
        self._open: dict[int, _End] = {}
        self._ended: dict[int, _End] = {}
        self._lanes: list[_End | None] = []
        self._excused: dict[int, int] = {}
        self._prune_at = _ENDED_KEPT
        # Ids that are filled in are negative, so that they meet no collector's and no dataset's.
        self._next_id = -(secrets.randbits(62) + 1)
        self._pending: tuple[Prepared, _Episodes, list[int], list[int], Array] | None = None

    def deal(self, data: Prepared, statuses: Sequence[Status]) -> dict[int, Write]:
        """Split rows among shards so that these fill evenly, and fill in the blanks."""
        loads = self._loads(statuses)
        self._pending = None
        count = len(data.rows)
        if data.ids is None and not data.rows.timed:
            self._fill_ids(data, np.arange(count), count)
            return writes(data, spread(count, loads), NO_KEYS, NO_KEYS)
        self._prune(statuses)
        episodes = _group(data)
        chain_of, shards, last = self._chain(data, episodes, loads)
        self._fill_ids(data, episodes.labels, len(chain_of))
        chains = np.array(chain_of)[episodes.labels]
        if data.ids is not None:
            self._pending = data, episodes, chain_of, shards, last
        return writes(data, np.array(shards)[chains] if len(loads) > 1 else None, chains, last)

    def _loads(self, statuses: Sequence[Status]) -> list[int]:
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

    def _chain(
        self, data: Prepared, episodes: _Episodes, loads: list[int]
    ) -> tuple[list[int], list[int], Array]:
        """Each episode's chain; each chain's shard and latest stored row."""
        envs, steps = data.rows.grid
        # An env stays with its shard unless that is further ahead than this write could even out.
        slack = len(data.rows) // len(loads) if data.rows.timed and envs >= len(loads) else 0
        ids: Sequence[int | None] = episodes.names
        if data.ids is None:
            ids = [None] * len(ids)
        chain_of, ends = [-1] * len(ids), list[_End]()
        order = sorted(range(len(ids)), key=episodes.firsts.__getitem__)
        for episode in order:
            if (name := ids[episode]) in self._open and (not episode or ids[episode - 1] != name):
                chain_of[episode] = len(ends)
                ends.append(self._open[name])
                loads[ends[-1].shard] += episodes.sizes[episode]
        new = [episode for episode in order if chain_of[episode] < 0]
        for episode in new:
            first, name, chain, end = episodes.firsts[episode], ids[episode], -1, None
            if not data.rows.timed:
                if episode and ids[episode - 1] == name:
                    chain = chain_of[episode - 1]
                elif name is not None:
                    end = self._ended.get(name)
            elif first % steps:
                chain = chain_of[episodes.labels[first - 1]] if data.flags[first - 1] else -1
            elif name is not None and len(self._lanes) == envs:
                end = self._lanes[first // steps]
            end = ends[chain] if chain >= 0 else end
            if end is None or loads[end.shard] - min(loads) > slack:
                chain, end = -1, _End(loads.index(min(loads)), -1)
            if chain < 0:
                chain = len(ends)
                ends.append(end)
            chain_of[episode] = chain
            loads[end.shard] += episodes.sizes[episode]
        if new and IS_INIT in data.blanks:
            data.rows.leaves[IS_INIT].flat()[[episodes.firsts[e] for e in new]] = True
        return chain_of, [end.shard for end in ends], np.array([end.serial for end in ends])

    def _fill_ids(self, data: Prepared, labels: Array, count: int) -> None:
        if TRAJ_IDS in data.blanks:
            data.rows.leaves[TRAJ_IDS].flat()[:] = self._next_id - labels
            self._next_id -= count

    def record(self) -> None:
        """Remember where the episodes of the last deal now end."""
        if self._pending is None:
            return
        data, episodes, chain_of, shards, last = self._pending
        self._pending = None
        envs, steps = data.rows.grid
        lanes: list[_End | None] = [None] * envs
        serials = last.tolist()
        summary = zip(episodes.names, episodes.finals, chain_of, episodes.ended, strict=True)
        for name, final, chain, over in summary:
            end = _End(shards[chain], serials[chain])
            self._open.pop(name, None)
            self._ended.pop(name, None)
            if not over:
                self._open[name] = end
            elif not data.rows.timed:
                self._ended[name] = end
            elif final % steps == steps - 1:
                lanes[final // steps] = end
        self._lanes = lanes if data.rows.timed else []

    def forget(self) -> None:
        """Let no later row link to an earlier one."""
        self._open, self._ended, self._lanes = {}, {}, []

    def _prune(self, statuses: Sequence[Status]) -> None:
        if len(self._open) > self._prune_at:
            kept = self._open.items()
            self._open = {n: end for n, end in kept if end.serial >= statuses[end.shard].tail}
            self._prune_at = 2 * len(self._open) + _ENDED_KEPT
        if len(self._ended) > 2 * _ENDED_KEPT:
            self._ended = dict(list(self._ended.items())[-_ENDED_KEPT:])


def _group(data: Prepared) -> _Episodes:
    """Episodes come in order of id, then of time."""
    count = len(data.rows)
    names = np.arange(count) // data.rows.grid[1] if data.ids is None else data.ids
    labels, table = np.empty(count, np.int64), np.empty((count, 5), np.int64)
    found = kernels.split_episodes(names, names.argsort(kind="stable"), data.flags, labels, table)
    return _Episodes(labels, *table[:found].T.tolist())


def spread(count: int, loads: Sequence[int]) -> Array | None:
    """A shard for each of `count` rows, as if each in turn went to the emptiest. None for one."""
    if len(loads) == 1:
        return None
    order = np.argsort(loads, kind="stable")
    turns, level = [], min(loads)
    for width in range(1, len(loads) + 1):
        rounds = -(-count // width)
        if width < len(loads):
            rounds = min(rounds, loads[order[width]] - level)
        turns.append(np.tile(order[:width], rounds)[:count])
        count, level = count - len(turns[-1]), level + rounds
    return np.concatenate(turns)


def writes(data: Prepared, shards: Array | None, chains: Array, last: Array) -> dict[int, Write]:
    """One write for each shard named in `shards`, by row; None names shard 0 for all."""
    if shards is None:
        whole = Write(data.rows, np.arange(len(data.rows)), data.flags, chains, last, data.masses)
        return {0: whole}
    return {
        shard: selection(data, (shards == shard).nonzero()[0], chains, last)
        for shard in np.unique(shards).tolist()
        if shard >= 0
    }


def selection(data: Prepared, select: Array, chains: Array, last: Array) -> Write:
    """The write of some rows. `chains` is by row."""
    masses = None if data.masses is None else data.masses[select]
    chains = chains[select] if len(chains) else chains
    return Write(data.rows, select, data.flags[select], chains, last, masses)


class Lanes:
    """Deals a collector's `[time, envs]` rollouts, whose envs each keep one shard."""

    def __init__(self, shards: Sequence[int]) -> None:
        self._shards = np.array(shards)
        self._last = np.full(len(shards), -1)
        self._chains = NO_KEYS
        self._selects: dict[int, Array] = {}

    def deal(self, data: Prepared, statuses: Sequence[Status]) -> dict[int, Write]:
        if len(self._chains) != len(data.rows):
            self._chains = np.arange(len(data.rows)) % len(self._shards)
            owners = self._shards[self._chains]
            self._selects = {s: np.flatnonzero(owners == s) for s in set(self._shards.tolist())}
        selects = self._selects
        if data.flags.max() >= SKIP:
            selects = {s: rows[data.flags[rows] < SKIP] for s, rows in selects.items()}
        return {
            shard: selection(data, select, self._chains, self._last)
            for shard, select in selects.items()
            if len(select)
        }

    def record(self) -> None:
        """The writes have already moved each lane's latest row."""

    def forget(self, lanes: Array) -> None:
        """Steps of these envs were dropped, so their next rows link to no earlier one."""
        self._last[lanes] = -1
