"""A pipeline's agent on one node: it holds the weights there, and reads the collectors' journals.

So weights cross the network once a node, and the driver makes one call a node for all its news.
The agent decides nothing. On the driver's own node it is a plain object, and holds no weights.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import numpy as np

from headrace.actors.collect.journal import ACTIVITIES, EPISODE, JournalEntry, JournalReader
from headrace.actors.policy.weights import PAUSED, ROUNDS, Address, WeightFields, WeightStore
from headrace.storage.schema import Array
from headrace.storage.shm.memory import SegmentHandle
from headrace.storage.threads import in_thread

_LONGEST_GAP = 2.0  # Seconds between two reads. In a longer gap, the whole program stood still.


@dataclass
class Digest:
    """All that is new since the last digest. Collectors go by their streams.

    Attributes:
        statuses: Each `CollectorStatus` as a plain list, which unpickles several times faster.
        silences: The seconds since each collector's last heartbeat, if it has missed one.
        episodes: The bytes of an array of `EPISODE`.
        infos: The episodes' infos, by their place in `episodes`. Empty ones are left out.
        times: The seconds of each of `ACTIVITIES`, over all collectors.
    """

    statuses: dict[int, list[int]] = field(default_factory=dict)
    silences: dict[int, float] = field(default_factory=dict)
    episodes: bytearray = field(default_factory=bytearray)
    infos: dict[int, dict[str, Any]] = field(default_factory=dict)
    times: Array = field(default_factory=lambda: np.zeros(len(ACTIVITIES)))
    dropped: int = 0
    warnings: dict[Hashable, str] = field(default_factory=dict)

    def add(self, entry: JournalEntry) -> None:
        if entry.infos:
            self.infos.update(enumerate(entry.infos, len(self.episodes) // EPISODE.itemsize))
        self.episodes += entry.episodes
        self.dropped += entry.dropped
        self.warnings |= entry.warnings


@dataclass
class _Watched:
    journal: JournalReader
    beats: int = 0
    silence: float = 0.0
    times: Array = field(default_factory=lambda: np.zeros(len(ACTIVITIES)))


class NodeAgent:
    def __init__(self) -> None:
        self._watched: dict[int, _Watched] = {}
        self._read_at = monotonic()

    async def open_store(self, fields: WeightFields) -> Address:
        self._store = WeightStore(fields)
        return self._store.address

    async def publish(self, version: int, weights: dict[str, Array]) -> None:
        await in_thread(self._store.publish, weights, version)

    async def switch(self, paused: int, rounds: int) -> None:
        self._store.set(PAUSED, paused)
        self._store.set(ROUNDS, rounds)

    async def watch(self, stream: int, journal: SegmentHandle) -> None:
        self._watched[stream] = _Watched(JournalReader(journal))

    async def read(self, ended: dict[int, int]) -> Digest:
        """`ended` has the stored position of each collector that is gone, and is then forgotten."""
        digest, now = Digest(), monotonic()
        gap, self._read_at = min(now - self._read_at, _LONGEST_GAP), now
        for stream, watched in list(self._watched.items()):
            journal = watched.journal
            beats, status = int(journal.beats[0]), journal.status.tolist()
            if beats == watched.beats:
                watched.silence = digest.silences[stream] = watched.silence + gap
            else:
                digest.statuses[stream], times = status, journal.times.copy()
                digest.times += times - watched.times
                watched.beats, watched.silence, watched.times = beats, 0.0, times
            for entry in journal.entries(max(status[0], ended.get(stream, 0))):
                digest.add(entry)
            if stream in ended:
                del self._watched[stream]
        return digest
