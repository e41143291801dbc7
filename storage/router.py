"""Deciding which shard gets which rows, and which row follows which.

Invariant: a row is linked to an earlier one only on its producer's word. A collector numbers each
env's steps, and only consecutive numbers are linked, so a rollout that was dropped or refused
leaves a gap. A caller of `extend` gives episode ids, or a time axis. Across its calls, an episode
leads to the same env's next only if it says `same_envs`, or the ids show that they are the same.
No link spans the rows of a call that raised, unless they are sent again: see `refused.py`.

A *chain* is a run of rows that will be linked: part of an episode, and the same env's next episodes
while they stay with one shard. Whole episodes go to the emptiest shard. An episode changes shard
only when it is about to overwrite that shard's rows while others have room. No window crosses that
cut.
"""

import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from headrace.storage.bookkeeping import Continuity, Prepared
from headrace.storage.ids import NO_IDS
from headrace.storage.refused import RefusedWrites
from headrace.storage.ring import kernels
from headrace.storage.ring.column import Write
from headrace.storage.ring.layout import Spec
from headrace.storage.ring.ring import Status
from headrace.storage.ring.rows import Leaf
from headrace.storage.schema import ENDS, GAP, IS_INIT, SKIP, STARTS, TRAJ_IDS, Array, Schema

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
        same_envs: Whether a row of the grid, or else a name, is the same env in every write.
        steps: The length of the time axis of `[envs, time]` rows, or 0 for flat ones.
    """

    labels: Array
    flags: Array
    named: bool
    same_envs: bool
    steps: int
    firsts: list[int]
    finals: list[int]
    sizes: list[int]
    names: list[int]
    ended: list[int]

    @classmethod
    def of(cls, names: Array | None, flags: Array, steps: int, same_envs: bool) -> "Episodes":
        count, named = len(flags), names is not None
        names = np.arange(count) // steps if names is None else names
        labels, table = np.empty(count, np.int64), np.empty((count, 5), np.int64)
        found = kernels.split_episodes(names, names.argsort(kind="stable"), flags, labels, table)
        return cls(labels, flags, named, same_envs, steps, *table[:found].T.tolist())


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
        # For each env of the last write: the end of its finished episode, or its open one's name.
        self._envs: list[_End | int] = []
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
        envs = self._envs if begun and self._continues_last_write(episodes) else []
        for episode in begun:
            before, end = self._predecessor(episodes, episode, envs)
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

    def _continues_last_write(self, episodes: Episodes) -> bool:
        """Whether each row of the grid is known to be the env that it was in the last write.

        The ids show that if some episodes were left unfinished, and each goes on in its row.
        """
        steps = episodes.steps
        if not episodes.named or len(self._envs) * steps != len(episodes.labels):
            return False
        if episodes.same_envs:
            return True
        firsts = episodes.labels[::steps].tolist()
        going_on = [
            episodes.names[first] == before
            for first, before in zip(firsts, self._envs, strict=True)
            if not isinstance(before, _End)
        ]
        return bool(going_on) and all(going_on)

    def _predecessor(
        self, episodes: Episodes, episode: int, envs: Sequence[_End | int]
    ) -> tuple[int | None, _End | None]:
        """The same env's episode before this one: in this write, or else its stored end."""
        first, name, steps = episodes.firsts[episode], episodes.names[episode], episodes.steps
        if steps and first % steps:
            return episodes.labels[first - 1] if episodes.flags[first - 1] & ENDS else None, None
        if steps:
            before = envs[first // steps] if envs else None
            return None, before if isinstance(before, _End) else None
        if not episodes.same_envs:
            return None, None
        if episode and episodes.names[episode - 1] == name:
            return episode - 1, None
        return None, self._ended.get(name)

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

    def record(self, episodes: Episodes, chains: Chains, gaps: Collection[int] = ()) -> list[_End]:
        """Remember where the episodes of a write that is now stored end.

        Returns the ends of the unfinished episodes that its rows `gaps` have cut off for good.
        """
        cut_off = []
        steps, final_chains = episodes.steps, chains.labels[episodes.finals]
        ends = map(_End, chains.shards[final_chains].tolist(), chains.last[final_chains].tolist())
        self._envs = [0] * (len(episodes.labels) // steps if steps else 0)
        for name, first, final, over, end in zip(
            episodes.names, episodes.firsts, episodes.finals, episodes.ended, ends, strict=True
        ):
            if (before := self._open.pop(name, None)) and first in gaps and before != end:
                cut_off.append(before)
            self._ended.pop(name, None)
            if not over:
                self._open[name] = end
            elif episodes.same_envs and not steps:
                self._ended[name] = end
            if steps and final % steps == steps - 1:
                self._envs[final // steps] = end if over else name
        return cut_off

    def goes_on(self, name: int) -> bool:
        """Whether a later row of this name could be linked to a stored one."""
        return name in self._open or name in self._ended

    def forget_envs(self) -> None:
        """Have no env's next episode go on from the last write."""
        self._envs = []

    def unfinished(self) -> list[_End]:
        return list(self._open.values())

    def _prune(self, statuses: Sequence[Status]) -> None:
        if len(self._open) > self._prune_at:
            kept = self._open.items()
            self._open = {n: end for n, end in kept if end.serial >= statuses[end.shard].tail}
            self._prune_at = 2 * len(self._open) + _ENDED_KEPT
        if len(self._ended) > 2 * _ENDED_KEPT:
            self._ended = dict(list(self._ended.items())[-_ENDED_KEPT:])


class QueuePlacer(EpisodePlacer):
    """Rows that their shard has no room for go to others, if `may_cut` allows it.

    That cuts their episode's links. Otherwise the write waits until learners have made room.
    `may_cut` is told whether waiting would be in vain, as a shard is given more than it holds.
    """

    def __init__(self, spec: Spec, may_cut: Callable[[bool], bool]) -> None:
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
        too_many = bool((given > self._capacities).any())
        if (room.sum() < 0 and not too_many) or not self._may_cut(too_many):
            return chains
        if room.sum() < 0:
            room = self._capacities - given  # It will wait, so only make it a write that can fit.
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


class Route(NamedTuple):
    """A write for each shard, in their order, and what to call once all are stored.

    Attributes:
        record: Returns the ends of the episodes that can now never finish.
        unlinked: Nothing says which of the rows follows which.
        unknown_starts: Nothing says whether the write's first steps begin their episodes.
    """

    writes: dict[int, Write]
    record: Callable[[], list[_End]] = list
    unlinked: bool = False
    unknown_starts: bool = False


class Router:
    """One writer's router. It remembers a write only once `Route.record` or `refuse` is called.

    Args:
        placer: What gives episodes their shards.
        env_shards: A shard for each of a collector's envs. Without it, episodes are placed whole.
    """

    def __init__(self, placer: EpisodePlacer, env_shards: Sequence[int] | None = None) -> None:
        self._placer = placer
        self._env_shards = env_shards
        self._rows_of: tuple[int, dict[int, Array]] = 0, {}  # For a rollout of that many rows.
        self._expected = self._last = NO_IDS  # By track: its next step, and its latest serial.
        self._left_unfinished = False  # Whether a write with no ids has ended within an episode.
        self._track_shards = NO_IDS  # By track, in a queue.
        self._refused = RefusedWrites()
        # Ids that are filled in are negative, so that they meet no collector's and no dataset's.
        self._next_id = -(secrets.randbits(62) + 1)

    def route(self, data: Prepared, statuses: Sequence[Status]) -> Route:
        """Split rows among the shards, and fill in the blanks."""
        if data.continuity is not None:
            return self._rollout(data, data.continuity, statuses)
        if data.episode_ids is None and not data.rows.timed:
            count = len(data.rows)
            self._fill_ids(data, np.arange(count), count)
            shards = spread(count, self._placer.loads(statuses))
            return Route(split(data, shards, NO_IDS, NO_IDS), unlinked=True)
        if not self._refused:
            return self._episodes(data, statuses, {})
        if ended := self._refused.skipped(data):
            self._placer.forget_envs()
            self._left_unfinished |= data.episode_ids is None and not all(ended)
        return self._episodes(data, statuses, self._refused.gaps(data))

    def refuse(self, data: Prepared, schema: Schema) -> None:
        """Note that a caller's rows were not stored."""
        self._refused.note(data, schema, self._placer.goes_on)

    def _episodes(self, data: Prepared, statuses: Sequence[Status], gaps: dict[int, bool]) -> Route:
        """`gaps` has the rows that no earlier row leads to, and whether each begins an episode."""
        if gaps:  # On a copy, as the write may be routed again.
            data = replace(data, flags=data.flags.copy())
            data.flags[list(gaps)] |= GAP
        steps = data.rows.grid[1] if data.rows.timed else 0
        episodes = Episodes.of(data.episode_ids, data.flags, steps, data.same_envs)
        chains = self._placer.place(episodes, statuses)
        starts = [episodes.firsts[episode] for episode in chains.begun]
        if gaps:
            starts = [row for row in {*starts, *gaps} if gaps.get(row, True)]
        unknown = self._left_unfinished and not episodes.named and data.is_init is None
        if unknown:
            starts = [first for first in starts if first % steps]
        if data.is_init is not None:
            given = _true_rows(data.is_init).tolist()
            # An episode that begins with no `done` before it doesn't follow from the row before.
            if resets := set(given).difference(starts, gaps):
                return self._episodes(data, statuses, gaps | dict.fromkeys(resets, True))
            starts = given
        elif starts and IS_INIT in data.blanks:
            data.rows.leaves[IS_INIT].flat()[starts] = True
        self._fill_ids(data, episodes.labels, len(episodes.names))
        shards = chains.shards[chains.labels] if len(statuses) > 1 else None

        def record() -> list[_End]:
            if self._refused:
                self._refused.forget(data)
            if episodes.named:
                return self._placer.record(episodes, chains, gaps)
            self._left_unfinished |= not (data.flags[steps - 1 :: steps] & ENDS).all()
            return []

        marked = data
        if isinstance(self._placer, QueuePlacer):
            marked = Prepared(data.rows, data.flags.copy(), masses=data.masses)
            marked.flags[starts] |= STARTS
        return Route(split(marked, shards, chains.labels, chains.last), record, False, unknown)

    def _rollout(self, given: Prepared, stated: Continuity, statuses: Sequence[Status]) -> Route:
        data = Prepared(given.rows, given.flags.copy(), masses=given.masses)
        unseen = np.full(max(0, int(stated.tracks.max()) + 1 - len(self._last)), -1)
        expected, last = np.append(self._expected, unseen), np.append(self._last, unseen)
        kernels.mark_gaps(stated.tracks, stated.steps, data.flags, expected)
        if self._env_shards:
            route = Route(self._by_env(data, self._env_shards, stated.tracks, last))
        else:
            route = self._by_episode(data, stated.tracks, statuses)

        if isinstance(self._placer, QueuePlacer) and given.is_init:
            starts = np.zeros(len(data.flags), np.uint8)
            starts[_true_rows(given.is_init)] = STARTS
            for write in route.writes.values():
                write.flags = write.flags | starts[write.select]

        def record() -> list[_End]:
            self._expected, self._last = expected, last
            if self._env_shards and isinstance(self._placer, QueuePlacer):
                shards = np.append(self._track_shards, unseen)
                shards[stated.tracks] = np.resize(self._env_shards, len(stated.tracks))
                self._track_shards = shards
            return route.record()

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
        episodes = Episodes.of(tracks[kept], data.flags[kept], 0, same_envs=True)
        chains = self._placer.place(episodes, statuses)
        shards, labels = np.full((2, len(data.rows)), -1)
        shards[kept], labels[kept] = chains.shards[chains.labels], chains.labels
        writes = split(data, shards, labels, chains.last)
        return Route(writes, lambda: self._placer.record(episodes, chains))

    def unfinished(self) -> dict[int, Array]:
        """For each shard, the serials of the rows that a later write may go on from."""
        tracks = zip(self._track_shards.tolist(), self._last.tolist(), strict=False)
        return by_shard([*self._placer.unfinished(), *tracks])

    def _fill_ids(self, data: Prepared, labels: Array, count: int) -> None:
        if TRAJ_IDS in data.blanks:
            data.rows.leaves[TRAJ_IDS].flat()[:] = self._next_id - labels
            self._next_id -= count


def by_shard(ends: Sequence[tuple[int, int]]) -> dict[int, Array]:
    """Each shard's serials among these pairs of a shard and a serial. A -1 stands for no row."""
    table = np.array([end for end in ends if min(end) >= 0], np.int64).reshape(-1, 2)
    return {shard: table[table[:, 0] == shard, 1] for shard in np.unique(table[:, 0]).tolist()}


def _true_rows(leaf: Leaf) -> Array:
    flags = leaf.flat()
    return np.flatnonzero(flags.reshape(len(flags), -1).any(1))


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
