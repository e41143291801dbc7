"""The `[time, tracks]` arrays that steps are recorded into, and dense blocks cut from them.

Each track has a column, which it fills from the top at its own pace. A step records only what
can't wait. Next observations, flags and checks are worked out once, when the arrays are closed.
"""

from collections.abc import Callable

import numpy as np

from headrace.actors.collect.rollout import FLAGS, TRACK
from headrace.actors.envs.base import Envs, EpisodeNote
from headrace.actors.envs.checks import check_actions, check_finite
from headrace.storage.schema import (
    DONE,
    SKIP,
    TERMINATED,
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
        self._carried: Arrays = {}  # Each track's newest row.
        self._unsent = np.zeros(envs.tracks, bool)  # Which of those have not been handed on.
        recording = envs.settings.recording
        defaults = recording.info_defaults().items()
        # A default that is itself NaN asks for that.
        self._unchecked = [p for p, d in defaults if d is not None and not np.isfinite(d).all()]

    def open(self, allocate: Allocate, length: int) -> None:
        """Make room for `length` new rows of each track."""
        envs, carries = self._envs, bool(self._carried)
        self._allocate, self.lines = allocate, length + carries
        rows = self._attach(allocate(self.schema, self.lines))
        for key in (FLAGS, TERMINATED, TRUNCATED):
            rows[key][...] = 0
        for key, values in self._carried.items():
            rows[key][0] = values
        if carries:
            rows[FLAGS][0, ~self._unsent & (envs.time == 0)] = SKIP
        self.begun = int(np.count_nonzero(self._unsent))

    def _attach(self, arrays: Arrays) -> Arrays:
        rows = self._envs.rows
        rows.clear()
        rows.update(arrays)
        self._envs.flags = rows[FLAGS]
        return rows

    def close(self, room: int | None) -> dict[int, EpisodeNote]:
        """Complete the rows, and carry over all but `room` of them. Returns the notes on them."""
        envs = self._envs
        rows, time = self._widen(), envs.time
        flags, started = rows[FLAGS], (time >= 0).nonzero()[0]
        if time.min() < self.lines - 1:
            flags[np.arange(self.lines)[:, None] > time] = SKIP
        terminated, done = rows[TERMINATED][..., 0], rows[DONE][..., 0]
        np.logical_or(terminated, rows[TRUNCATED][..., 0], out=done)
        self._derive_next(rows, done, started)

        unsent = self._unsent = envs.waiting & (time >= 0)
        if room is not None and self.begun > room:
            # Only newest rows can be too many, as no row is begun once there are enough.
            kept = flags < SKIP
            newest = started[kept[time[started], started] & ~unsent[started]]
            excess = (
                int(np.count_nonzero(kept) - np.count_nonzero(kept[time, self._all] & unsent))
                - room
            )
            unsent[newest[len(newest) - max(excess, 0) :]] = True
        notes = self._carry(rows, unsent)
        flags |= done.view(np.uint8) | terminated.view(np.uint8) << 1
        if TRACK in rows:
            rows[TRACK][...] = self._all
        self._check(rows, flags < SKIP)
        return notes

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
        envs, ends = self._envs, done.nonzero()
        for key in envs.derived:
            following = rows["next", *key]
            final = following[ends]
            following[:-1] = rows[key][1:]
            following[envs.time[started], started] = envs.inputs[key][started]
            following[ends] = final

    def _carry(self, rows: Arrays, unsent: Array) -> dict[int, EpisodeNote]:
        """Keep the newest rows for the first line of the next arrays, if any has to be."""
        envs, notes = self._envs, self._envs.notes
        time, envs.notes, self._carried = envs.time, {}, {}
        if not unsent.any():
            time[:] = -1
            return notes
        self._carried = {key: array[time, self._all] for key, array in rows.items()}
        self._carried[FLAGS][time < 0] = 0
        for track in unsent.nonzero()[0].tolist():
            rows[FLAGS][time[track], track] = SKIP
            if note := notes.pop(time.item(track) * envs.tracks + track, None):
                envs.notes[track] = note
        np.minimum(time, 0, out=time)
        return notes

    def _check(self, rows: Arrays, kept: Array) -> None:
        envs = self._envs
        check_actions(envs.action, rows, kept)
        if not envs.settings.recording.allow_nan:
            keys = [key for key in envs.given() if key in rows]
            exempt = {key for key in keys for path in self._unchecked if key[-len(path) :] == path}
            check_finite(rows, kept, [key for key in keys if key not in exempt])


class Backlog:
    """Private `[time, tracks]` arrays, from which dense `[envs, time]` blocks are cut.

    Where steps go to resets or to other players, envs have `length` rows at different times. Those
    that are ahead keep their surplus for the next block.

    Attributes:
        end: How many lines are filled.
    """

    def __init__(self, envs: int, players: int, length: int) -> None:
        self.rows: Arrays = {}
        self.end = 0
        self._envs, self._players, self._length = envs, max(players, 1), length

    def allocate(self, schema: Schema, lines: int) -> Arrays:
        """The next so many lines, with these keys."""
        stop, tracks = self.end + lines, self._envs * self._players
        size = max(stop, len(self.rows.get(FLAGS, ())))
        for key, field in schema.items():
            if len(old := self.rows.get(key, ())) < size:
                self.rows[key] = np.zeros((size, tracks, *field.shape), field.numpy)
                if len(old):
                    self.rows[key][: len(old)] = old
        return {key: array[self.end : stop] for key, array in self.rows.items()}

    def missing(self) -> Array:
        """How many more rows each env needs for a block."""
        if not self.end:
            return np.full(self._envs, self._length)
        kept = (self.rows[FLAGS][: self.end] < SKIP).reshape(self.end, self._envs, -1)
        missing: Array = np.maximum(self._length - kept.sum((0, 2)), 0)
        return missing

    def cut(self, keep: int) -> tuple[Arrays, int]:
        """Each env's first `length` rows, and how many others were dropped as too old.

        Those stay that are in the last `keep` lines.
        """
        flags = self.rows[FLAGS][: self.end]
        order = flags >= SKIP
        if ORDER in self.rows:
            order = np.where(order, np.iinfo(np.int64).max, self.rows[ORDER][: self.end])
        by_env = order.reshape(self.end, self._envs, -1).swapaxes(0, 1).reshape(self._envs, -1)
        first_rows = np.argsort(by_env, axis=1, kind="stable")[:, : self._length]
        times, players = np.divmod(first_rows, self._players)
        tracks = np.arange(self._envs)[:, None] * self._players + players
        block = {key: array[times, tracks] for key, array in self.rows.items() if key != ORDER}
        flags[times, tracks] = SKIP
        left = np.flatnonzero((flags < SKIP).any(1))
        first = max(int(left[0]), self.end - keep) if len(left) else self.end
        dropped = int(np.count_nonzero(flags[:first] < SKIP))
        for array in self.rows.values():
            array[: self.end - first] = array[first : self.end]
        self.end -= first
        return block, dropped
