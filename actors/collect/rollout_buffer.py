"""The `[time, tracks]` arrays that steps are recorded into, and dense blocks cut from them.

Each track has a column, which it fills from the top at its own pace. A step records only what
can't wait. Next observations, flags and checks are all worked out once, when the arrays are closed.
"""

from collections.abc import Callable, Set

import numpy as np

from headrace.actors.collect.rollout import FLAGS, TRACK
from headrace.actors.envs.base import LOST, Envs, EpisodeNote, Tracks
from headrace.actors.envs.checks import check_actions, check_finite
from headrace.storage.schema import (
    DONE,
    GAP,
    IS_INIT,
    SKIP,
    TERMINATED,
    TERMINATES,
    TRUNCATED,
    Array,
    Arrays,
    Field,
    Key,
    Schema,
)

ORDER: Key = ("_order",)  # The order of the moves in a turn-based env. It stays in the collector.

Allocate = Callable[[Schema, int], Arrays]
"""Gives `[time, tracks]` arrays for a schema, with so many lines of time."""


class RolloutBuffer:
    """Opens and closes `envs.rows`. A row that can't be handed on yet begins the next arrays.

    Attributes:
        schema: The fields of a row. Those whose first value shows their shape join it then.
        lines: How many rows each track has room for.
        begun: How many rows have been begun, in the open arrays or carried into them.
    """

    def __init__(self, envs: Envs, schema: Schema) -> None:
        self.schema, self.lines, self.begun = schema, 0, 0
        self._envs, self._all = envs, np.arange(envs.tracks)
        self._lost = 0
        self._carried: Arrays = {}  # Each track's newest row.
        self._unsent = envs.waiting.copy()  # Which of those have not been handed on.
        self._first_is_init = np.ones(envs.tracks, bool)  # Of each track's row in the first line.
        envs.time[envs.waiting] = 0  # An env that has yet to answer its reset has a row for that.
        recording = envs.settings.recording
        defaults = recording.info_defaults().items()
        # A default that is itself NaN asks for that.
        self._unchecked = [p for p, d in defaults if d is not None and not np.isfinite(d).all()]

    def open(self, allocate: Allocate, length: int) -> None:
        """Make room for `length` new rows of each track."""
        self._allocate, self.begun = allocate, int(np.count_nonzero(self._unsent))
        self.lines = length + 1 if self.begun else length
        rows = self._attach(allocate(self.schema, self.lines))
        for key in (FLAGS, TERMINATED, TRUNCATED):
            rows[key][...] = 0
        for key, values in self._carried.items():
            rows[key][0, self._envs.time == 0] = values[self._envs.time == 0]
        self._repeated = (self._envs.time == 0) & ~self._unsent

    @property
    def carries(self) -> bool:
        """Whether the next arrays will begin with rows of the last."""
        return bool(self._carried)

    def _attach(self, arrays: Arrays) -> Arrays:
        rows = self._envs.rows
        rows.clear()
        rows.update(arrays)
        self._envs.marks = rows[FLAGS]  # They become the flags when the arrays are closed.
        self._envs.attach()
        return rows

    def restarts(self, at: tuple[Array | int, Tracks]) -> Array:
        """For each of these rows, whether its track's next row begins an episode."""
        rows = self._envs.rows
        ends = (rows[TERMINATED][at] | rows[TRUNCATED][at])[..., 0]
        return np.asarray(ends | self._envs.marks[at].astype(bool))

    def close(self, room: int | None, on_device: Set[Key] | None = None) -> dict[int, EpisodeNote]:
        """Complete the rows, and carry over all but `room` of them. Returns the notes on them.

        With `on_device`, the next observations were recorded there, and those keys were checked.
        """
        envs = self._envs
        rows, time = self._widen(), envs.time
        marks, started = envs.marks, (time >= 0).nonzero()[0]
        terminated, done = rows[TERMINATED][..., 0], rows[DONE][..., 0]
        np.logical_or(terminated, rows[TRUNCATED][..., 0], out=done)
        is_init, skipped = rows[IS_INIT][..., 0], marks != 0
        is_init[0] = self._first_is_init
        np.logical_or(done[:-1], skipped[:-1], out=is_init[1:])
        if on_device is None:
            self._derive_next(rows, done, started)

        lost = marks == LOST
        lost[0, self._repeated] = False
        skipped[0] |= self._repeated
        if time.min() < self.lines - 1:
            skipped |= np.arange(self.lines)[:, None] > time
        unsent = self._unsent = envs.waiting & (time >= 0)
        skipped[time[unsent], unsent] = True
        if room is not None and self.begun > room:
            # Only newest rows can be too many, as no row is begun once there are enough.
            newest = started[~skipped[time[started], started]]
            excess = max(skipped.size - int(np.count_nonzero(skipped)) - room, 0)
            unsent[newest[len(newest) - excess :]] = True
            skipped[time[unsent], unsent] = True
        notes = self._carry(rows, unsent, started)

        flags = np.add(done, terminated.view(np.uint8) * TERMINATES, out=marks)
        np.putmask(flags, skipped, SKIP)
        np.putmask(flags, lost, SKIP | GAP)
        self._lost += int(np.count_nonzero(lost))
        if TRACK in rows:
            rows[TRACK][...] = self._all
        self._check(rows, ~skipped, on_device or set())
        return notes

    def take_lost(self) -> int:
        """How many steps have had no outcome since the last call."""
        lost, self._lost = self._lost, 0
        return lost

    def _widen(self) -> Arrays:
        """Make room for the keys that the adapter has added."""
        rows = self._envs.rows
        if len(rows) > len(self.schema):
            recorded = {key: array.copy() for key, array in rows.items()}
            added = {k: Field(a.shape[2:], a.dtype.name) for k, a in rows.items()}
            self.schema = added | self.schema
            for key, array in self._attach(self._allocate(self.schema, self.lines)).items():
                array[...] = recorded[key]
        return rows

    def _derive_next(self, rows: Arrays, done: Array, started: Array) -> None:
        """Give each row its track's next observation, unless it has an episode's last."""
        envs = self._envs
        ends = np.flatnonzero(done) if envs.writes_final else self._all[:0]
        for key in envs.derived:
            following = rows["next", *key]
            flat = following.reshape(done.size, *following.shape[2:])
            final = flat.take(ends, 0)
            following[:-1] = rows[key][1:]
            following[envs.time[started], started] = envs.inputs[key][started]
            flat[ends] = final

    def _carry(self, rows: Arrays, unsent: Array, started: Array) -> dict[int, EpisodeNote]:
        """Keep the newest rows for the first line of the next arrays, if any has to be."""
        envs, notes = self._envs, self._envs.notes
        time, envs.notes, self._carried = envs.time, {}, {}
        newest = time[started], started
        if not unsent.any():
            self._first_is_init[started] = self.restarts(newest)
            time[:] = -1
            return notes
        self._first_is_init[started] = rows[IS_INIT][newest][:, 0]
        self._carried = {key: array[time, self._all] for key, array in rows.items()}
        for track in unsent.nonzero()[0].tolist():
            if note := notes.pop(time.item(track) * envs.tracks + track, None):
                envs.notes[track] = note
        np.minimum(time, 0, out=time)
        return notes

    def _check(self, rows: Arrays, kept: Array, checked: Set[Key]) -> None:
        envs = self._envs
        check_actions(envs.action, rows, kept)
        if not envs.settings.recording.allow_nan:
            keys = [key for key in envs.given() if key in rows and key not in checked]
            exempt = {key for key in keys for path in self._unchecked if key[-len(path) :] == path}
            check_finite(rows, kept, [key for key in keys if key not in exempt])


class Backlog:
    """Private `[time, tracks]` arrays, from which dense `[envs, time]` blocks are cut.

    Where steps go to resets or to other players, envs have `length` rows at different times. Those
    that are ahead keep their surplus for the next block.

    Attributes:
        end: How many lines are filled.
        stale: How many of each env's next rows are to be dropped.
    """

    def __init__(self, envs: int, players: int, length: int) -> None:
        self.rows: Arrays = {}
        self.end, self.stale = 0, np.zeros(envs, np.int64)
        self._envs, self._players, self._length = envs, max(players, 1), length

    def allocate(self, schema: Schema, lines: int) -> Arrays:
        """The next so many lines, with these keys."""
        stop, tracks = self.end + lines, self._envs * self._players
        size = max(stop, len(self.rows.get(FLAGS, ())))
        for key, field in schema.items():
            if len(old := self.rows.get(key, ())) < size:
                self.rows[key] = field.zeros((size, tracks))
                if len(old):
                    self.rows[key][: len(old)] = old
        return {key: array[self.end : stop] for key, array in self.rows.items()}

    def missing(self) -> Array:
        """How many more rows each env needs for a block."""
        if not self.end:
            return self._length + self.stale
        kept = (self.rows[FLAGS][: self.end] < SKIP).reshape(self.end, self._envs, -1)
        missing: Array = np.maximum(self._length + self.stale - kept.sum((0, 2)), 0)
        return missing

    def cut(self, keep: int | None) -> tuple[Arrays, int]:
        """Each env's first `length` rows, and how many were dropped as all but `keep` are."""
        flags = self.rows[FLAGS][: self.end]
        order = flags >= SKIP
        if ORDER in self.rows:
            order = np.where(order, np.iinfo(np.int64).max, self.rows[ORDER][: self.end])
        by_env = order.reshape(self.end, self._envs, -1).swapaxes(0, 1).reshape(self._envs, -1)
        envs = np.arange(self._envs)[:, None]
        ranks = self.stale[:, None] + np.arange(self._length)
        times, players = np.divmod(by_env.argsort(1, kind="stable")[envs, ranks], self._players)
        tracks = envs * self._players + players
        block = {key: array[times, tracks] for key, array in self.rows.items() if key != ORDER}
        flags[times, tracks] = SKIP
        if self.stale.any():
            flags[np.arange(self.end)[:, None] < times[:, 0]] = SKIP

        # Each track's other rows move up, in their order, and the newest of them stay.
        left = flags < SKIP
        counts = left.sum(0)
        self.end = int(counts.max()) if keep is None else min(int(counts.max()), keep)
        if self.end:
            newest = left.argsort(0, kind="stable")[-self.end :], np.arange(len(counts))
            for array in self.rows.values():
                array[: self.end] = array[newest]
        return block, int(np.maximum(counts - self.end, 0).sum() + self.stale.sum())
