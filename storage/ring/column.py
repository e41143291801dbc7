"""What a ring asks of the memory that holds its keys' values. `columns/` has the kinds."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from headrace.storage.ids import NO_IDS
from headrace.storage.ring.rows import Leaf, Rows
from headrace.storage.schema import Array, Arrays, Key, Schema


class WriteId(NamedTuple):
    """Names a write. A writer's positions grow, from above 0."""

    writer: int
    position: int


@dataclass(slots=True)
class Write:
    """The rows that one write gives one shard.

    Attributes:
        select: Which of `rows`, in order.
        flags: Each selected row's ENDS, TERMINATES, GAP, STARTS and INDEPENDENT bits.
        chains: Each selected row's chain, as an index into `last`. Empty for independent rows.
        last: The serial of each chain's latest stored row, or -1. The write updates it.
        masses: The selected rows' masses, or one for all. None is the largest so far.
        writer: For a queue, who may go on with unfinished episodes: as `Queue.expect` takes it.
    """

    rows: Rows
    select: Array
    flags: Array
    chains: Array
    last: Array
    masses: Array | float | None = None
    id: WriteId | None = None
    writer: int = 0

    def newest(self, count: int) -> "Write":
        """The same without its older rows, for a ring that can't hold them all."""
        masses = self.masses[-count:] if isinstance(self.masses, np.ndarray) else self.masses
        select, flags, chains = self.select[-count:], self.flags[-count:], self.chains[-count:]
        return replace(self, select=select, flags=flags, chains=chains, masses=masses)


class PackedValues(NamedTuple):
    """A chunk's values of one key in a heap, and of its twin under `"next"` if they share values.

    Attributes:
        data: The bytes of the distinct values, one after another.
        refs: For each row, the numbers of its `stack` values, and then those of the twin's.
        codec: What they are compressed with, if anything.
    """

    data: Array
    lengths: Array
    refs: Array
    stack: int
    codec: str | None


@dataclass
class Chunk:
    """Consecutive rows of one shard, as a checkpoint holds them.

    Attributes:
        columns: The keys that are stored whole.
        frames: For each compact observation, its distinct frames and each row's references.
        packed: The text, ragged and compressed keys.
        marks: For a queue, each row's STARTS and INDEPENDENT bits.
    """

    links: Array = field(default_factory=NO_IDS.copy)
    masses: Array | None = None
    columns: Arrays = field(default_factory=dict)
    frames: dict[Key, tuple[Array, Array]] = field(default_factory=dict)
    packed: dict[Key, PackedValues] = field(default_factory=dict)
    marks: Array | None = None


class Column(ABC):
    """Stores some of one ring's keys. Whatever changes it runs under the ring's lock.

    A write calls `check` on every column, evicts, and then calls `write` on every column. Readers
    bypass columns: a `Gather` copies from all of a machine's rings at once. A restore needs no
    hook either, as it turns saved chunks into ordinary writes.
    """

    @property
    def grown_bytes(self) -> int:
        """The memory that it has reserved since the ring was made."""
        return 0

    def check(self, write: Write, held: range, tail: int) -> Any:
        """Make room for a write or refuse it, changing no row. Returns the plan for `write`.

        Args:
            held: The serials of the rows that the ring holds now.
            tail: The oldest serial that it will hold afterwards.
        """
        return None

    def check_room(self, nbytes: int) -> None:  # noqa: B027
        """If it is a column that grows, raise unless it could grow to `nbytes`."""

    @abstractmethod
    def write(self, write: Write, plan: Any, first: int, slots: Array) -> None:
        """Start copying the rows into `slots`. They get the serials from `first` on."""

    def repair(self, first: int, slots: Array) -> None:  # noqa: B027
        """Forget all but the rows in `slots`, whose serials begin at `first`."""

    def save(self, slots: Array, chunk: Chunk) -> None:  # noqa: B027
        """Add these rows to a checkpoint's chunk, if they are saved in a form of their own."""


class RedoRecord(Protocol):
    """The values of an update, in memory that outlives the process. Its calls wait for copies."""

    def fill(self, leaves: Mapping[Key, Leaf], select: Array) -> None:
        """Copy the selected rows in."""

    def apply(self, slots: Array) -> None:
        """Give them to the rows in these slots. Where one is repeated, the last wins."""


class FixedColumn(Column):
    """The keys that each row has its own bytes for. Only these can be updated."""

    @abstractmethod
    def redo_record(self, fields: Schema, rows: int, values: Array) -> RedoRecord:
        """The redo record for `rows` of these fields. `values` is its room on the host."""

    def finish(self) -> None:
        """Return once every copy into the ring that was started has landed."""
