"""What a collector tells its node's agent, through shared memory that outlives the collector.

Invariant: a rollout's episodes are in the journal before the rollout is sent, and are counted only
once it is stored. So the episodes that are counted are those of the stored steps, whenever the
collector dies.

The first page holds the collector's newest `CollectorStatus`. Pickled entries follow it, and the
reader frees those that it has read. The writer never waits.
"""

import io
import mmap
import os
import pickle
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from headrace.actors.collect.rollout import Finished
from headrace.storage.shm.memory import Segment, SegmentHandle

EPISODE = np.dtype([(name, "f8" if name == "returns" else "i8") for name in Finished._fields[:-1]])
ACTIVITIES = ("envs", "inference", "shards", "learner", "paused")

_FREE_EVERY = 16 * mmap.PAGESIZE


class CollectorStatus(NamedTuple):
    """Where a collector is.

    Attributes:
        position: Its steps that are stored, those of its predecessors included.
        oldest_version: The oldest weights in its latest stored rollout, or -1 for random steps.
        in_flight: Its rollouts that are sent, but not yet stored.
        waits_for_weights: 1 while `max_policy_lag` holds it back.
    """

    position: int = 0
    oldest_version: int = -1
    in_flight: int = 0
    waits_for_weights: int = 0


class JournalEntry(NamedTuple):
    """What came with the rollout that ends at `position`. Warnings are at position 0.

    Attributes:
        episodes: The bytes of an array of `EPISODE`.
        infos: One for each episode, or None if all are empty.
        dropped: Steps that were taken, but fit no rollout.
    """

    position: int
    episodes: bytes
    infos: list[dict[str, Any]] | None
    dropped: int
    warnings: dict[Hashable, str]


def _first_page(segment: Segment) -> tuple[Any, Any, Any]:
    """The count of heartbeats, the status, and the seconds of each activity."""
    return (
        segment.array(0, (1,), np.int64),
        segment.array(64, (len(CollectorStatus._fields),), np.int64),
        segment.array(128, (len(ACTIVITIES),), np.float64),
    )


class JournalWriter:
    def __init__(self) -> None:
        self._segment = Segment.create(mmap.PAGESIZE)
        self.handle = self._segment.handle
        self._beats, self._status, self._times = _first_page(self._segment)
        self._end = mmap.PAGESIZE

    def beat(self, status: CollectorStatus, times: dict[str, float]) -> None:
        self._times[:] = [times[name] for name in ACTIVITIES]
        self._status[:] = status
        self._beats[0] += 1

    def warn(self, warnings: dict[Hashable, str]) -> None:
        if warnings:
            self._write(0, b"", None, 0, warnings)

    def add_rollout(self, position: int, chunks: list[Finished], dropped: int) -> None:
        chunks = [chunk for chunk in chunks if len(chunk.returns)]
        if not (chunks or dropped):
            return
        episodes, infos = b"".join(map(_as_bytes, chunks)), None
        if any(chunk.infos for chunk in chunks):
            infos = [info for chunk in chunks for info in chunk.infos or [{}] * len(chunk.returns)]
        self._write(position, episodes, infos, dropped, {})

    def _write(self, *entry: object) -> None:
        data = pickle.dumps(entry)
        while data:
            written = os.pwrite(self._segment.descriptor, data, self._end)
            data, self._end = data[written:], self._end + written


def _as_bytes(chunk: Finished) -> bytes:
    records = np.empty(len(chunk.returns), EPISODE)
    for name, column in zip(chunk._fields[:-1], chunk, strict=False):
        records[name] = column
    return records.tobytes()


class JournalReader:
    """Raises ConnectionError if the collector is gone before the journal is opened."""

    def __init__(self, handle: SegmentHandle) -> None:
        self._segment = Segment.open(handle)
        self.beats, self.status, self.times = _first_page(self._segment)
        self._read = self._freed = mmap.PAGESIZE
        self._unstored: list[JournalEntry] = []

    def entries(self, stored: int) -> list[JournalEntry]:
        """The entries up to that position which no earlier call has returned."""
        descriptor = self._segment.descriptor
        if (size := os.fstat(descriptor).st_size) > self._read:
            self._parse(os.pread(descriptor, size - self._read, self._read))
        if length := (self._read - self._freed) // _FREE_EVERY * _FREE_EVERY:
            with mmap.mmap(descriptor, length, offset=self._freed) as pages:
                pages.madvise(mmap.MADV_REMOVE)
            self._freed += length
        entries = [entry for entry in self._unstored if entry.position <= stored]
        self._unstored = [entry for entry in self._unstored if entry.position > stored]
        return entries

    def _parse(self, data: bytes) -> None:
        stream, start = io.BytesIO(data), self._read
        while stream.tell() < len(data):
            try:
                self._unstored.append(JournalEntry(*pickle.load(stream)))
            except (EOFError, pickle.UnpicklingError):
                return  # The last entry is still being written, or its writer was killed.
            self._read = start + stream.tell()
