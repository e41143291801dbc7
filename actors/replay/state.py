"""What every process on a machine can see of a buffer without asking anyone.

The machine's keeper owns the board, and copies onto it what happens on other machines. Whoever
changes something that others may be waiting for rings the notifier.
"""

import pickle
from dataclasses import dataclass

import numpy as np

from headrace.actors.replay import rate_limiter
from headrace.actors.runtime.failure import Failure
from headrace.storage.ring.layout import Spec
from headrace.storage.ring.ring import Status
from headrace.storage.schema import Key
from headrace.storage.shm.memory import Segment
from headrace.storage.shm.notifier import Notifier

GENERATION_BITS = 40  # A ring that replaces a lost one starts its serials this much later.
ENDED, EPOCH, FEEDERS, FINISHED, INSERTED_ELSEWHERE, STREAMS = range(6)
_NOTIFIER, _LEDGER, _TEXT = 64, 128, 128 + rate_limiter.NBYTES
_TEXT_BYTES = 1 << 17
_STATUSES = _TEXT + _TEXT_BYTES


@dataclass(frozen=True)
class Config:
    """The options of a buffer that every process needs."""

    spec: Spec
    min_size: int = 1
    samples_per_insert: float | None = None
    store_keys: tuple[Key, ...] | None = None


class Board:
    """`words` holds, by the names above:

    ENDED: The length of the text that says why the buffer ended, or 0.
    EPOCH: The number of the keeper's directory.
    FEEDERS: Pipelines that are still collecting into the buffer.
    FINISHED: Whether the pipeline that owns the buffer has finished.
    INSERTED_ELSEWHERE: Rows counted as inserted that no present ring saw: lost or restored.
    STREAMS: The last number given to a collector.
    """

    def __init__(self, config: Config, segment: Segment | None = None) -> None:
        shape = (config.spec.shards, len(Status._fields) + 1)
        self.segment = segment or Segment.create(_STATUSES + 8 * shape[0] * shape[1])
        self.words = self.segment.array(0, (8,), np.int64).data
        self.notifier = Notifier(self.segment, _NOTIFIER)
        self.ledger = rate_limiter.Ledger(
            self.segment, _LEDGER, config.samples_per_insert, config.min_size
        )
        self._statuses = self.segment.array(_STATUSES, shape, np.float64)

    def end(self, failure: Failure) -> None:
        """Make every call raise this, unless the buffer has ended already."""
        if not self.words[ENDED]:
            text = pickle.dumps(failure)
            self.segment.bytes[_TEXT : _TEXT + len(text)] = np.frombuffer(text, np.uint8)
            self.words[ENDED] = len(text)
            self.notifier.notify()

    @property
    def ending(self) -> Failure | None:
        if not (length := self.words[ENDED]):
            return None
        return pickle.loads(self.segment.bytes[_TEXT : _TEXT + length].tobytes())

    def status(self, shard: int) -> Status:
        """The last that was heard of a shard on another machine."""
        return Status(*self._statuses[shard, :-1].tolist())

    def mirror(self, shard: int, status: Status, stamp: float) -> None:
        """Note a remote shard's status, taken at `stamp` on its clock, unless it is old news."""
        known = int(self.status(shard).head) >> GENERATION_BITS, self._statuses[shard, -1]
        if (int(status.head) >> GENERATION_BITS, stamp) >= known:
            self._statuses[shard] = *status, stamp

    def stamp(self, shard: int) -> float:
        return float(self._statuses[shard, -1])
