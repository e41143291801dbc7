"""What the collectors have reported, added up for `stats()`, `episodes()` and checkpoints."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Self

import numpy as np
import torch

from headrace.actors.collect.journal import ACTIVITIES, EPISODE
from headrace.actors.collect.node_agent import Digest
from headrace.actors.replay import checkpoint
from headrace.stats import Episode, Times
from headrace.storage import checks
from headrace.storage.checkpoint.archive import Archive, ArchiveWriter
from headrace.storage.checkpoint.extra import Extra, Packed, read_extra
from headrace.storage.errors import CheckpointError, EvictedError, OptionError
from headrace.storage.schema import Array
from headrace.storage.threads import in_thread

_KEPT = 200_000  # Episodes that wait for an `episodes()` iterator.
_RECENT = 5.0  # Seconds over which the bottleneck is judged.
_SHARDS, _LEARNER, _PAUSED = map(ACTIVITIES.index, ("shards", "learner", "paused"))


class _EpisodeLog:
    """The newest episodes, numbered `[first, end)`, in arrays whose entries never change.

    Infos lie apart, as objects among the numbers would make every copy many times slower.
    """

    def __init__(self) -> None:
        self.first = self.end = 0
        self._entries, self._infos = np.empty(0, EPISODE), np.empty(0, object)

    def add(self, entries: Array, infos: dict[int, dict[str, Any]]) -> None:
        if self.end + len(entries) > self.first + len(self._entries):
            kept, kept_infos = self.since(self.end - _KEPT)
            size, self.first = 2 * len(kept) + len(entries), self.end - len(kept)
            self._entries, self._infos = np.empty(size, EPISODE), np.empty(size, object)
            self._entries[: len(kept)], self._infos[: len(kept)] = kept, kept_infos
        start = self.end - self.first
        self._entries[start : start + len(entries)] = entries
        for place, info in infos.items():
            self._infos[start + place] = info
        self.end += len(entries)

    def since(self, number: int) -> tuple[Array, Array]:
        chosen = slice(max(0, number - self.first), self.end - self.first)
        return self._entries[chosen], self._infos[chosen]


class Progress:
    """Written on the background loop, and read from anywhere. It goes on from earlier counts."""

    def __init__(self, episodes: int = 0, recent_returns: Iterable[float] = ()) -> None:
        self.episodes, self.dropped_steps = episodes, 0
        self.recent_returns = deque(recent_returns, maxlen=100)
        self.began = monotonic()
        self._lock = threading.Lock()
        self._log = _EpisodeLog()
        self._times = deque([(self.began, np.zeros(len(ACTIVITIES)))])  # Recent running totals.

    def add(self, digest: Digest, *, rate_limited: bool = False) -> None:
        entries, times = np.frombuffer(digest.episodes, EPISODE), digest.times.copy()
        if rate_limited:  # Collectors learn why they waited only when the wait is over.
            times[_SHARDS], times[_LEARNER] = 0.0, times[_LEARNER] + times[_SHARDS]
        with self._lock:
            self._log.add(entries, digest.infos)
            self.episodes += len(entries)
            self.dropped_steps += digest.dropped
            self.recent_returns.extend(entries["returns"][-100:].tolist())
            self._times.append((now := monotonic(), self._times[-1][1] + times))
            while len(self._times) > 2 and now - self._times[1][0] > _RECENT:
                self._times.popleft()

    def times(self) -> tuple[Times, Any]:
        """Where the time went, and the bottleneck."""
        totals = self._times[-1][1]
        lately = (totals - self._times[0][1])[:_PAUSED]
        return Times(*totals.tolist()), ACTIVITIES[lately.argmax()] if lately.any() else None

    def since(self, cursor: int, *, skips: bool = False) -> tuple[int, Iterator[Episode]]:
        """The episodes from number `cursor` on, and the number after them."""
        with self._lock:
            if (missed := self._log.first - cursor) > 0 and not skips:
                raise EvictedError(
                    f"episodes() has missed {missed:,} episodes, as only the newest {_KEPT:,} are "
                    "kept. Iterate sooner, or pass missing='skip' to leave them out."
                )
            end, (entries, infos) = self._log.end, self._log.since(cursor)
        return end, map(_episode, entries.tolist(), infos)


def _episode(numbers: tuple[Any, ...], info: dict[str, Any] | None) -> Episode:
    total, length, version, env, first, player = numbers
    return Episode(total, length, version, env, info or {}, first, None if player < 0 else player)


@dataclass(frozen=True)
class Saved:
    """What a run goes on from.

    Attributes:
        writers: The last number given to a collector.
        attributes: What `set_attr` has set, each as `[value]`. It is `[]` for a value that a
            checkpoint can't hold.
    """

    steps: int = 0
    episodes: int = 0
    returns: Sequence[float] = ()
    version: int = 0
    writers: int = 0
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    extra: Extra = field(default_factory=dict)
    attributes: dict[str, list[Any]] = field(default_factory=dict)

    @classmethod
    def read(cls, archive: Archive) -> Self:
        if "pipeline" not in archive.manifest:
            raise CheckpointError(
                f"The checkpoint {archive.name} holds only a buffer. Load it with "
                "ReplayBuffer.restore."
            )
        with archive.parsing():
            saved = archive.manifest["pipeline"]
            counts = [saved[name] for name in ("steps", "episodes", "version", "streams")]
            if not all(type(count) is int and 0 <= count < 2**61 for count in counts):
                raise ValueError("a counter is out of range")
            steps, episodes, version, writers = counts
            return cls(
                steps,
                episodes,
                list(map(float, saved["returns"])),
                version,
                min(writers, checks.MAX_WRITERS),
                checkpoint.read_tensors(archive, saved["weights"]),
                read_extra(archive, saved["extra"]),
                read_extra(archive, saved.get("attributes", {})),
            )

    def env_attributes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The values for the envs of the run that goes on from this. The `given` ones win."""
        for name, value in self.attributes.items():
            if not value and name not in given:
                raise CheckpointError(
                    f"The saved run had set_attr({name!r}) with a value that a checkpoint can't "
                    f"hold. Pass it again, as env_attributes={{{name!r}: ...}}."
                )
        return {name: value[0] for name, value in self.attributes.items() if value} | dict(given)

    async def add_to(self, archive: ArchiveWriter, extra: Packed) -> dict[str, Any]:
        """Add the tensors to the archive. Returns the pipeline's part of the manifest."""
        archive.end_rows()
        attributes = await in_thread(Packed, self.attributes)
        return {
            "steps": self.steps,
            "episodes": self.episodes,
            "returns": self.returns,
            "version": self.version,
            "streams": self.writers,
            "weights": await checkpoint.add_tensors(archive, self.weights),
            "extra": await checkpoint.add_extra(archive, extra),
            "attributes": await checkpoint.add_extra(archive, attributes),
        }


def saveable(given: Callable[[], list[Any]]) -> list[Any]:
    """An attribute's `[value]`, or `[]` unless a checkpoint would give back just that value."""
    try:
        Packed({"value": (value := given())})
    except (OptionError, ImportError, AttributeError):  # Its class may be another program's.
        return []
    return value if _is_plain(value) else []


def _is_plain(value: Any) -> bool:
    """A subclass, such as an enum or a named tuple, would come back as its base."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    if type(value) is torch.Tensor:
        return bool(value.is_cpu)
    plain = (type(None), bool, int, float, complex, str, bytes, np.ndarray)
    return type(value) in plain or isinstance(value, np.number | np.bool_)
