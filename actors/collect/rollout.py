"""A rollout as a collector hands it on: its hidden keys, its header and its finished episodes."""

from typing import Any, NamedTuple

from headrace.actors.transport.queue import Slot
from headrace.storage.schema import (
    DONE,
    POLICY_VERSION,
    TRAJ_IDS,
    Array,
    Arrays,
    Field,
    Key,
    Schema,
)

# What a collector tells the consumer of a rollout about each row. Users never see these keys.
FLAGS: Key = ("_flags",)  # The bits ENDS, TERMINATES and SKIP.
STEP: Key = ("_step",)  # How many steps its track had before it, stored or not.
TRACK: Key = ("_track",)  # Whose step it is. Without this key, each column is one track.
HIDDEN = (FLAGS, STEP, TRACK)
DERIVED: Schema = {
    DONE: Field((1,), "bool"),
    TRAJ_IDS: Field((), "int64"),
    POLICY_VERSION: Field((), "int64"),
    FLAGS: Field((), "uint8"),
    STEP: Field((), "int64"),
}
ID_BITS = 36  # Of an episode's id. The higher ones say which collector it is from.


class Header(NamedTuple):
    """What a collector says about a rollout.

    Attributes:
        position: The collector's steps so far, these included.
        time_major: Whether the slot is `[time, envs]`, with the hidden keys. If not, `postprocess`
            reshaped it, and it continues no other rollout.
        last: Whether it uses up the steps that the collector has been granted.
        tensors: The `SharedTensors` of the keys that are on a GPU, and not in the slot's arrays.
        device: The GPU of the env's tensors, if the consumer is on its machine.
    """

    position: int
    time_major: bool
    last: bool = False
    tensors: Any = None
    device: str | None = None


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


def fill_time_major(slot: Slot, block: Arrays, schema: Schema) -> None:
    """Copy an `[envs, time]` block into a slot as `[time, envs]`."""
    for key, array in slot.fit(schema, block[FLAGS].shape[::-1]).items():
        array[...] = block[key].swapaxes(0, 1)
