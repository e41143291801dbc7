"""What every process on a machine can see of a buffer without asking anyone.

The machine's storage owner holds it, and copies into it what happens on other machines. Whoever
changes something that others may be waiting for notifies them.
"""

import pickle
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from headrace.actors.replay import rate_limiter
from headrace.actors.runtime.failure import Failure
from headrace.actors.runtime.runtime import Actor
from headrace.actors.transport.direct import Port
from headrace.actors.transport.queue import QueueAddress
from headrace.storage.ring.layout import Spec
from headrace.storage.ring.ring import Status
from headrace.storage.schema import Key, Schema
from headrace.storage.shm.memory import Segment
from headrace.storage.shm.notifier import Notifier

GENERATION_BITS = 40  # A ring that replaces a lost one starts this far past all other serials.
ENDED, EPOCH = range(2)
FLAGS = range(2, 5)  # Words that only grow. Any machine raises them, and the others follow.
UNLINKED, UNKNOWN_STARTS, TAKES_EPISODES = FLAGS
COUNTERS = range(5, 17)  # The words that the coordinator keeps for all machines.
FEEDERS, FINISHED, SEALING, SEALED, WRITERS, CLEARS, NEWEST_VERSION, MAX_STALENESS = COUNTERS[:8]
INSERTED_ELSEWHERE, STALE_ELSEWHERE, DROPPED_ELSEWHERE, HAD_PRIORITIES = COUNTERS[8:]
ELSEWHERE = {"inserted": INSERTED_ELSEWHERE, "stale": STALE_ELSEWHERE, "dropped": DROPPED_ELSEWHERE}
_NOTIFIER, _LIMITER, _ENDING = 192, 256, 256 + rate_limiter.NBYTES
_STATUSES = _ENDING + (1 << 17)


@dataclass(frozen=True)
class Config:
    """The options of a buffer that every process needs."""

    spec: Spec
    min_size: int = 1
    samples_per_insert: float | None = None
    store_keys: tuple[Key, ...] | None = None
    max_staleness: int | None = None

    @property
    def device(self) -> str:
        """The device that the buffer's storage owners start on."""
        return next((device for device in self.spec.devices if device != "cpu"), "cpu")


Stamped = dict[int, tuple[Status, float]]
"""Shards' statuses, each with the time on its machine's clock."""

EnvShards = tuple[int, ...] | None
"""A shard for each of a collector's envs. With None, whole episodes are given to the shards."""


class Resumption(NamedTuple):
    """A writer's steps that are stored, and how the last rollout of those was split."""

    position: int
    env_shards: EnvShards


class Reply(NamedTuple):
    """An operation's result, or why it has to wait, and news of all shards on that machine."""

    result: Any
    busy: str | None
    statuses: Stamped


class ShardCalls(ABC):
    """The shard actor, as its callers see it."""

    @abstractmethod
    async def feed(
        self, writer: int, source: QueueAddress, env_shards: EnvShards, began: Resumption
    ) -> int:
        """Store a collector's rollouts from now on. Returns the writer's steps stored so far."""

    @abstractmethod
    async def unfeed(self, writer: int) -> int:
        """Store no more of them. Returns the writer's steps that this machine has had."""

    @abstractmethod
    async def serve(self, operation: Any, args: tuple[Any, ...]) -> Reply:
        """Run an operation on all the rings of its machine."""

    @abstractmethod
    async def serve_packed(self, call: bytes) -> Any:
        """`serve` for an operation that changes nothing, with both ways packed for speed."""


@dataclass(frozen=True)
class ShardLocation:
    """Where a shard is. `first_serial` grows when its rows are lost."""

    node: str = ""
    first_serial: int = 0
    actor: Actor[ShardCalls] | None = None
    restarts: int = -1
    port: Port | None = None


@dataclass(frozen=True)
class Directory:
    epoch: int
    schema: Schema | None
    places: tuple[ShardLocation, ...]


class SharedState:
    """`words` holds, by the names above:

    ENDED: The length of the Failure that says why the buffer ended, or 0.
    EPOCH: The number of the storage owner's directory.
    UNLINKED: Above CLEARS if steps were since written with nothing to link them by.
    UNKNOWN_STARTS: The same for a write that may or may not have begun its episodes.
    TAKES_EPISODES: Whether a learner has asked the queue for whole episodes.
    FEEDERS: Pipelines that are still collecting into the buffer.
    FINISHED: Whether the pipeline that owns the buffer has finished.
    SEALING, SEALED: Whether `finish` has been called, and whether the last write has landed.
    WRITERS: The last number given to a collector.
    CLEARS: How often all rows were dropped, by `clear` or `restore`.
    NEWEST_VERSION: That of the buffer's weights, or -1 before the first.
    MAX_STALENESS: How many versions a sampled row may be behind that, or -1 for any number.
    INSERTED_ELSEWHERE, STALE_ELSEWHERE, DROPPED_ELSEWHERE: What those counts had from rings that
        are lost, or from a checkpoint.
    HAD_PRIORITIES: Whether the rows came from a checkpoint with priorities that are unused here.
    """

    def __init__(self, config: Config, segment: Segment | None = None) -> None:
        shape = (config.spec.shards, len(Status._fields) + 1)
        self.segment = segment or Segment.create(_STATUSES + 8 * shape[0] * shape[1])
        self.words = self.segment.array(0, (COUNTERS.stop,), np.int64).data
        if segment is None:
            self.words[NEWEST_VERSION] = -1
            self.words[MAX_STALENESS] = -1 if config.max_staleness is None else config.max_staleness
        self.notifier = Notifier(self.segment, _NOTIFIER)
        self.limiter = rate_limiter.RateLimiter(
            self.segment, _LIMITER, self.notifier, config.samples_per_insert, config.min_size
        )
        self._statuses = self.segment.array(_STATUSES, shape, np.float64)

    def oldest_version(self) -> int:
        """The oldest `policy_version` that isn't stale."""
        limit = self.words[MAX_STALENESS]
        return 0 if limit < 0 else max(0, self.words[NEWEST_VERSION] - limit)

    def set_flag(self, flag: int) -> None:
        """Say that some of the rows are UNLINKED or have UNKNOWN_STARTS, until all are dropped."""
        self.words[flag] = self.words[CLEARS] + 1

    def has_flag(self, flag: int) -> bool:
        return self.words[flag] > self.words[CLEARS]

    @property
    def flags(self) -> list[int]:
        return [self.words[flag] for flag in FLAGS]

    def merge_flags(self, others: list[int]) -> None:
        """Take another machine's `flags` where they are higher."""
        for flag, value in zip(FLAGS, others, strict=True):
            if value > self.words[flag]:
                self.words[flag] = value

    def end(self, failure: Failure) -> None:
        """Make every call raise this, unless the buffer has ended already."""
        if not self.words[ENDED]:
            data = pickle.dumps(failure)
            self.segment.bytes[_ENDING : _ENDING + len(data)] = np.frombuffer(data, np.uint8)
            self.words[ENDED] = len(data)
            self.notifier.notify()

    @property
    def ending(self) -> Failure | None:
        if not (length := self.words[ENDED]):
            return None
        failure: Failure = pickle.loads(self.segment.bytes[_ENDING : _ENDING + length].data)
        return failure

    def status(self, shard: int) -> Status:
        """The last that was heard of a shard on another machine."""
        return Status(*self._statuses[shard, :-1].tolist())

    def stamp(self, shard: int) -> float:
        return float(self._statuses[shard, -1])

    def mirror(self, shard: int, status: Status, stamp: float) -> None:
        """Note a remote shard's status, taken at `stamp` on its clock, unless it is old news."""
        known = int(self.status(shard).head) >> GENERATION_BITS, self._statuses[shard, -1]
        if (int(status.head) >> GENERATION_BITS, stamp) >= known:
            self._statuses[shard] = *status, stamp
