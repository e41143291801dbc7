"""Turning recorded steps into a rollout: episode ids, returns, and dense blocks.

A *tape* is a dict of `[time, envs]` arrays that steps are recorded into. Usually it is a queue
slot itself. What can wait is worked out here once a rollout, not once a step.
"""

from typing import NamedTuple

import numpy as np

from headrace.actors.transport.queue import Slot
from headrace.storage.schema import (
    DONE,
    IS_INIT,
    POLICY_VERSION,
    REWARD,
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
_ID_BITS = 36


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
    """Finished episodes, one entry of each array for each."""

    returns: Array
    lengths: Array
    versions: Array
    envs: Array


class EpisodeTracker:
    """Follows each env's episodes from tape to tape. `stream` makes its ids unique."""

    def __init__(self, envs: int, first_env: int, stream: int) -> None:
        self._first_env = first_env
        self._last_id = (stream << _ID_BITS) - 1
        self._ids = np.zeros(envs, np.int64)
        self._returns = np.zeros(envs)
        self._lengths = np.zeros(envs)
        self._steps = np.zeros(envs, np.int64)

    def complete(self, tape: Arrays) -> Finished:
        """Fill in `done`, the ids and the hidden keys of a tape on which SKIP is marked."""
        flags, envs = tape[FLAGS], len(self._ids)
        terminated, done = tape[TERMINATED][..., 0], tape[DONE][..., 0]
        np.logical_or(terminated, tape[TRUNCATED][..., 0], out=done)
        flags |= done.view(np.uint8) | terminated.view(np.uint8) << 1
        kept = flags < SKIP
        for numbers, real in zip(tape[STEP], kept, strict=True):
            numbers[:] = self._steps
            self._steps += real

        # Number this tape's pieces of episodes: first those under way, then each new one.
        begins = np.flatnonzero(tape[IS_INIT])
        pieces = np.zeros(flags.shape, np.int64)
        pieces[0] = np.arange(envs)
        pieces.ravel()[begins] = np.arange(envs, envs + len(begins))
        for step in range(1, len(pieces)):  # Faster than accumulate along the first axis.
            np.maximum(pieces[step], pieces[step - 1], out=pieces[step])
        ids = np.concatenate([self._ids, self._last_id + 1 + np.arange(len(begins))])
        self._last_id += len(begins)
        ids.take(pieces, out=tape[TRAJ_IDS], mode="clip")

        flat = pieces.ravel()
        rewards = np.where(kept, tape[REWARD][..., 0], 0)
        returns: Array = np.bincount(flat, rewards.ravel(), len(ids))
        lengths: Array = np.bincount(flat, kept.ravel(), len(ids))
        returns[:envs] += self._returns
        lengths[:envs] += self._lengths
        self._ids, self._returns, self._lengths = (a[pieces[-1]] for a in (ids, returns, lengths))
        ends = np.flatnonzero(done & kept)
        return Finished(
            returns[flat[ends]],
            lengths[flat[ends]].astype(np.int64),
            tape[POLICY_VERSION].ravel()[ends],
            ends % envs + self._first_env,
        )


class Backlog:
    """A private tape from which dense `[envs, time]` blocks are cut.

    Where a vector env spends steps on resets, its envs reach `length` transitions at different
    times. Those that are ahead keep their surplus for the next block, up to `carry` steps back.
    """

    def __init__(self, envs: int, length: int, carry: int, skips: bool) -> None:
        self.tape: Arrays = {}
        self.cursor = 0
        self._length, self._carry = length, carry
        self._shape = (2 * length + 1 + carry if skips else length, envs)

    def fit(self, schema: Schema) -> Arrays:
        for key, field in schema.items():
            if key not in self.tape:
                self.tape[key] = np.zeros(self._shape + field.shape, field.numpy)
        return self.tape

    def missing(self) -> int:
        """The fewest steps that could complete a block."""
        kept = self.tape[FLAGS][: self.cursor] < SKIP
        return max(0, self._length - int(kept.sum(0).min()))

    def cut(self) -> Arrays:
        """Each env's first `length` transitions."""
        flags, envs = self.tape[FLAGS][: self.cursor], np.arange(self._shape[1])[:, None]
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
