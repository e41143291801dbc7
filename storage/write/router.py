"""Deciding which shard gets which rows, and which row follows which.

Invariant: a row is linked to an earlier one only on its producer's word. A collector numbers each
env's steps, and only consecutive numbers are linked, so a rollout that was dropped or refused
leaves a gap. A caller of `extend` gives episode ids, or a time axis.
"""

import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from headrace.storage.ring import kernels
from headrace.storage.ring.ring import NO_IDS, Status, Write
from headrace.storage.schema import IS_INIT, SKIP, TRAJ_IDS, Array
from headrace.storage.write.bookkeeping import Continuity, Prepared
from headrace.storage.write.episodes import EpisodePlacer, Episodes


class Route(NamedTuple):
    """A write for each shard, in their order, and what to call once all are stored."""

    writes: dict[int, Write]
    record: Callable[[], object] = lambda: None


class Router:
    """One writer's router. Routing changes nothing that it remembers; `Route.record` does.

    Args:
        placer: What gives episodes their shards.
        env_shards: A shard for each of a collector's envs. Without it, episodes are placed whole.
    """

    def __init__(self, placer: EpisodePlacer, env_shards: Sequence[int] | None = None) -> None:
        self._placer = placer
        self._env_shards = env_shards
        self._rows_of: tuple[int, dict[int, Array]] = 0, {}  # For a rollout of that many rows.
        self._expected = self._last = NO_IDS  # By track: its next step, and its latest serial.
        # Ids that are filled in are negative, so that they meet no collector's and no dataset's.
        self._next_id = -(secrets.randbits(62) + 1)

    def route(self, data: Prepared, statuses: Sequence[Status]) -> Route:
        """Split rows among the shards, and fill in the blanks."""
        if data.continuity is not None:
            return self._rollout(data, data.continuity, statuses)
        if data.episode_ids is None and not data.rows.timed:
            count = len(data.rows)
            self._fill_ids(data, np.arange(count), count)
            return Route(split(data, spread(count, self._placer.loads(statuses)), NO_IDS, NO_IDS))
        episodes = Episodes.of(data.episode_ids, data.flags, data.rows.grid[1] * data.rows.timed)
        chains = self._placer.place(episodes, statuses)
        self._fill_ids(data, episodes.labels, len(episodes.names))
        if chains.begun and IS_INIT in data.blanks:
            data.rows.leaves[IS_INIT].flat()[[episodes.firsts[e] for e in chains.begun]] = True
        shards = chains.shards[chains.labels] if len(statuses) > 1 else None
        writes = split(data, shards, chains.labels, chains.last)
        if not episodes.named:
            return Route(writes)
        return Route(writes, lambda: self._placer.record(episodes, chains))

    def _rollout(self, given: Prepared, stated: Continuity, statuses: Sequence[Status]) -> Route:
        data = Prepared(given.rows, given.flags.copy(), masses=given.masses)
        unseen = np.full(max(0, int(stated.tracks.max()) + 1 - len(self._last)), -1)
        expected, last = np.append(self._expected, unseen), np.append(self._last, unseen)
        kernels.mark_gaps(stated.tracks, stated.steps, data.flags, expected)
        if self._env_shards:
            route = Route(self._by_env(data, self._env_shards, stated.tracks, last))
        else:
            route = self._by_episode(data, stated.tracks, statuses)

        def record() -> None:
            self._expected, self._last = expected, last
            route.record()

        return Route(route.writes, record)

    def _by_env(
        self, data: Prepared, env_shards: Sequence[int], tracks: Array, last: Array
    ) -> dict[int, Write]:
        if self._rows_of[0] != len(data.rows):
            owners = np.resize(env_shards, len(data.rows))
            rows = {shard: np.flatnonzero(owners == shard) for shard in sorted(set(env_shards))}
            self._rows_of = len(data.rows), rows
        selects = self._rows_of[1]
        if data.flags.max() >= SKIP:
            selects = {shard: rows[data.flags[rows] < SKIP] for shard, rows in selects.items()}
        return {s: _some(data, rows, tracks, last) for s, rows in selects.items() if len(rows)}

    def _by_episode(self, data: Prepared, tracks: Array, statuses: Sequence[Status]) -> Route:
        if not len(kept := np.flatnonzero(data.flags < SKIP)):
            return Route({})
        episodes = Episodes.of(tracks[kept], data.flags[kept], 0)
        chains = self._placer.place(episodes, statuses)
        shards, labels = np.full((2, len(data.rows)), -1)
        shards[kept], labels[kept] = chains.shards[chains.labels], chains.labels
        writes = split(data, shards, labels, chains.last)
        return Route(writes, lambda: self._placer.record(episodes, chains))

    def _fill_ids(self, data: Prepared, labels: Array, count: int) -> None:
        if TRAJ_IDS in data.blanks:
            data.rows.leaves[TRAJ_IDS].flat()[:] = self._next_id - labels
            self._next_id -= count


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


def split(data: Prepared, shards: Array | None, chains: Array, last: Array) -> dict[int, Write]:
    """One write for each shard named in `shards`, by row; None names shard 0 for all."""
    if shards is None:
        whole = Write(data.rows, np.arange(len(data.rows)), data.flags, chains, last, data.masses)
        return {0: whole}
    return {
        shard: _some(data, (shards == shard).nonzero()[0], chains, last)
        for shard in np.unique(shards).tolist()
        if shard >= 0
    }


def _some(data: Prepared, select: Array, chains: Array, last: Array) -> Write:
    """The write of some rows. `chains` is by row."""
    masses = None if data.masses is None else data.masses[select]
    chains = chains[select] if len(chains) else chains
    return Write(data.rows, select, data.flags[select], chains, last, masses)
