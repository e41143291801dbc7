"""Turning recorded steps into a rollout: episode ids, returns, and dense blocks.

A *tape* is a dict of `[time, envs]` arrays that steps are recorded into. Usually it is a queue
slot itself. What can wait is worked out here once a rollout, not once a step.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from headrace.actors.transport.queue import Slot
from headrace.storage.schema import (
    DONE,
    IS_INIT,
    POLICY_VERSION,
    SKIP,
    TERMINATED,
    TRAJ_IDS,
    TRUNCATED,
    Array,
    Arrays,
    Field,
    Key,
    Schema,
)

# What a collector tells the consumer of a rollout about each row. Users never see these keys.
FLAGS: Key = ("_flags",)  # The bits ENDS, TERMINATES and SKIP.
STEP: Key = ("_step",)  # How many steps its track had before it, stored or not.
TRACK: Key = ("_track",)  # Whose step it is. Without this key, each env's column is one track.
HIDDEN = (FLAGS, STEP, TRACK)
DERIVED: Schema = {
    DONE: Field((1,), "bool"),
    TRAJ_IDS: Field((), "int64"),
    POLICY_VERSION: Field((), "int64"),
    FLAGS: Field((), "uint8"),
    STEP: Field((), "int64"),
}
ID_BITS = 36  # Of an episode's id. The higher ones say which collector it is from.
_MANY_ENVS = 128  # From here on, a loop over time is faster than accumulating along that axis.


class Header(NamedTuple):
    """What a collector says about a rollout.

    Attributes:
        position: The collector's steps so far, these included.
        time_major: Whether the slot is `[time, envs]`, with the hidden keys. If not, `postprocess`
            reshaped it, and it continues no other rollout.
    """

    position: int
    time_major: bool


class Finished(NamedTuple):
    """Finished episodes, one entry of each field for each.

    `players` is -1 where there are none. `infos` is None if all are empty, which spares much work.
    """

    returns: Array
    lengths: Array
    versions: Array
    envs: Array
    first_versions: Array
    players: Array
    infos: list[dict[str, Any]] | None


class EpisodeTracker:
    """Follows each track's episodes from tape to tape. `stream` makes its ids unique.

    An env is one track, or one for each of its `players`. A return is the sum of `rewards`.
    """

    def __init__(
        self, envs: int, first_env: int, stream: int, rewards: Sequence[Key], players: int = 0
    ) -> None:
        self._envs, self._first_env, self._rewards = envs, first_env, rewards
        self._players = players
        self._last_id = (stream << ID_BITS) - 1
        tracks = envs * max(players, 1)
        self._ids, self._versions, self._steps = np.zeros((3, tracks), np.int64)
        self._returns, self._lengths = np.zeros((2, tracks))

    def complete(self, tape: Arrays, infos: list[dict[str, Any]]) -> Finished:
        """Fill in `done`, the ids and the hidden keys of a tape on which SKIP is marked.

        `infos` are those of the rows that end an episode, in their order.
        """
        flags, tracks = tape[FLAGS], len(self._ids)
        terminated, done = tape[TERMINATED][..., 0], tape[DONE][..., 0]
        np.logical_or(terminated, tape[TRUNCATED][..., 0], out=done)
        flags |= done.view(np.uint8) | terminated.view(np.uint8) << 1
        kept = flags < SKIP

        # Number this tape's pieces of episodes: first those under way, then each new one.
        begins = np.flatnonzero(tape[IS_INIT])
        pieces = np.zeros(flags.shape, np.int64)
        pieces.ravel()[begins] = np.arange(tracks, tracks + len(begins))
        latest = self._follow(pieces, kept, tape)
        ids = np.concatenate([self._ids, self._last_id + 1 + np.arange(len(begins))])
        self._last_id += len(begins)
        ids.take(pieces, out=tape[TRAJ_IDS], mode="clip")

        flat, versions = pieces.ravel(), tape[POLICY_VERSION].ravel()
        first_versions = np.concatenate([self._versions, versions[begins]])
        returns: Array = np.zeros(len(ids))
        for key in self._rewards:
            if key in tape:  # The first row may have yet to show its shape.
                each = tape[key].reshape(*flags.shape, -1)
                rewards = each[..., 0] if each.shape[2] == 1 else each.sum(2, np.float64)
                returns += np.bincount(flat, np.where(kept, rewards, 0).ravel(), len(ids))
        lengths: Array = np.bincount(flat, kept.ravel(), len(ids))
        returns[:tracks] += self._returns
        lengths[:tracks] += self._lengths
        self._ids, self._versions = ids[latest], first_versions[latest]
        self._returns, self._lengths = returns[latest], lengths[latest]
        ends = np.flatnonzero(done & kept)
        ended = flat[ends]
        return Finished(
            returns[ended],
            lengths[ended].astype(np.int64),
            versions[ends],
            ends % self._envs + self._first_env,
            first_versions[ended],
            tape[TRACK].ravel()[ends] % self._players if self._players else np.full(len(ends), -1),
            infos[: len(ends)] if any(infos) else None,
        )

    def _follow(self, pieces: Array, kept: Array, tape: Arrays) -> Array:
        """Give each row its track's piece and STEP. Returns each track's last piece."""
        latest, steps = np.arange(len(self._ids)), self._steps
        if not self._players and self._envs < _MANY_ENVS:
            np.maximum(pieces[0], latest, out=pieces[0])
            np.maximum.accumulate(pieces, out=pieces)
            tape[STEP][...] = steps + kept.cumsum(0) - kept
            steps += kept.sum(0)
            last: Array = pieces[-1]
            return last
        if not self._players:
            for row, numbers, real in zip(pieces, tape[STEP], kept, strict=True):
                latest = np.maximum(row, latest, out=row)
                numbers[:] = steps
                steps += real
            return latest
        for row, numbers, real, tracks in zip(pieces, tape[STEP], kept, tape[TRACK], strict=True):
            latest[tracks] = np.maximum(row, latest[tracks], out=row)
            numbers[:] = steps[tracks]
            steps[tracks] += real
        return latest


class Backlog:
    """A private tape from which dense `[envs, time]` blocks are cut.

    Where a vector env spends steps on resets, its envs reach `length` transitions at different
    times. Those that are ahead keep their surplus for the next block, up to `carry` steps back.
    """

    def __init__(self, envs: int, length: int, carry: int) -> None:
        self.tape: Arrays = {}
        self.cursor = 0
        self._envs, self._length, self._carry = envs, length, carry

    def fit(self, schema: Schema, steps: int) -> Arrays:
        """The tape, with these keys and room for at least this many steps."""
        steps = max(steps, len(self.tape.get(FLAGS, ())))
        for key, field in schema.items():
            if len(old := self.tape.get(key, ())) < steps:
                self.tape[key] = np.zeros((steps, self._envs, *field.shape), field.numpy)
                if len(old):
                    self.tape[key][: len(old)] = old
        return self.tape

    def missing(self) -> int:
        """The fewest steps that could complete a block."""
        if not self.cursor:
            return self._length
        kept = self.tape[FLAGS][: self.cursor] < SKIP
        return max(0, self._length - int(kept.sum(0).min()))

    def cut(self) -> Arrays:
        """Each env's first `length` transitions."""
        flags, envs = self.tape[FLAGS][: self.cursor], np.arange(self._envs)[:, None]
        steps = np.argsort(flags.T >= SKIP, axis=1, kind="stable")[:, : self._length]
        block = {key: array[steps, envs] for key, array in self.tape.items()}
        flags[steps, envs] = SKIP
        left = np.flatnonzero((flags < SKIP).any(1))
        first = max(int(left[0]), self.cursor - self._carry) if len(left) else self.cursor
        for array in self.tape.values():
            array[: self.cursor - first] = array[first : self.cursor]
        self.cursor -= first
        return block


def fill_time_major(slot: Slot, block: Arrays, schema: Schema) -> None:
    """Copy an `[envs, time]` block into a slot as `[time, envs]`."""
    for key, array in slot.fit(schema, block[FLAGS].shape[::-1]).items():
        array[...] = block[key].swapaxes(0, 1)
