"""What a writer remembers of the rows that it was refused, so that no link spans them.

After a write that raised, a caller may send those rows again or go on without them. Only the rows
tell which: a later write goes on from the stored steps if it begins with the very row that was
refused. Otherwise steps are missing before it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from headrace.storage.bookkeeping import FILLED, Prepared
from headrace.storage.ring.rows import Rows
from headrace.storage.schema import ENDS, Array, Key, Schema

Fingerprint = frozenset[tuple[Key, int]]  # A hash of each of one row's values.


class _Missing(NamedTuple):
    """The first refused row of some steps, and whether those ended with their episode."""

    first: Fingerprint
    ended: bool


class RefusedWrites:
    """The steps that are missing after a writer's stored ones, by episode id and by env."""

    def __init__(self) -> None:
        self._episodes: dict[int, _Missing] = {}
        self._envs: list[_Missing] = []

    def __bool__(self) -> bool:
        return bool(self._episodes or self._envs)

    def note(self, data: Prepared, schema: Schema, goes_on: Callable[[int], bool]) -> None:
        """Remember a refused write. `goes_on` tells the ids whose rows would be linked to."""
        ended = data.flags & ENDS != 0
        if data.rows.timed:
            steps = data.rows.grid[1]
            now = _missing(data.rows, _first_steps(data.rows), ended[steps - 1 :: steps], schema)
            earlier = self._envs if len(self._envs) == len(now) else now
            self._envs = list(map(_joined, earlier, now))
        if (ids := data.episode_ids) is not None:
            names, firsts = np.unique(ids, return_index=True)
            over = ended[::-1][np.unique(ids[::-1], return_index=True)[1]]
            matter = ~over | [goes_on(name) for name in names.tolist()]
            found = _missing(data.rows, firsts[matter], over[matter], schema)
            for name, missing in zip(names[matter].tolist(), found, strict=True):
                self._episodes[name] = _joined(self._episodes.get(name, missing), missing)

    def gaps(self, data: Prepared) -> dict[int, bool]:
        """The rows that follow missing steps of their id, and whether each begins an episode."""
        if data.episode_ids is None:
            return {}
        names, firsts = np.unique(data.episode_ids, return_index=True)
        missing = {
            first: before
            for name, first in zip(names.tolist(), firsts.tolist(), strict=True)
            if (before := self._episodes.get(name))
        }
        prints = _fingerprints(data.rows, np.array(list(missing), np.int64), {})
        return {
            row: before.ended
            for (row, before), own in zip(missing.items(), prints, strict=True)
            if not own <= before.first
        }

    def skipped(self, data: Prepared) -> list[bool]:
        """If `[envs, time]` rows go on without refused ones, whether each env's episode ended."""
        if not (data.rows.timed and (envs := self._envs)):
            return []
        prints = _fingerprints(data.rows, _first_steps(data.rows), {})
        again = all(own <= before.first for own, before in zip(prints, envs, strict=False))
        return [] if again else [before.ended for before in envs]

    def forget(self, data: Prepared) -> None:
        """These rows are stored, so later ones go on from them."""
        if data.rows.timed:
            self._envs = []
        if data.episode_ids is not None:
            for name in np.unique(data.episode_ids).tolist():
                self._episodes.pop(name, None)


def _joined(earlier: _Missing, later: _Missing) -> _Missing:
    """Either write may be sent again, so the next row begins an episode only if both ended one."""
    return _Missing(earlier.first, earlier.ended and later.ended)


def _first_steps(rows: Rows) -> Array:
    return np.arange(0, len(rows), rows.grid[1])


def _missing(rows: Rows, firsts: Array, ended: Array, schema: Schema) -> list[_Missing]:
    return list(map(_Missing, _fingerprints(rows, firsts, schema), ended.tolist()))


def _fingerprints(rows: Rows, select: Array, schema: Schema) -> list[Fingerprint]:
    """Numbers count as the type in `schema`, since a wrong type may be why they were refused."""
    hashes: list[list[tuple[Key, int]]] = [[] for _ in select]
    for key in rows.leaves.keys() - FILLED if len(select) else ():
        values = rows.leaves[key].take(select)
        if key in schema and {values.dtype.kind, schema[key].numpy.kind} <= set("biuf"):
            with np.errstate(all="ignore"):
                values = values.astype(schema[key].numpy)
        for own, value in zip(hashes, values, strict=True):
            own.append((key, _hash(value)))
    return list(map(frozenset, hashes))


def _hash(value: Any) -> int:
    if isinstance(value, str):
        return hash(value)
    return hash(tuple(map(_hash, value.flat)) if value.dtype == object else value.tobytes())
