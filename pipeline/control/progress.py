"""What the collectors have reported, added up for `stats()` and `episodes()`."""

import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import Any

import numpy as np

from headrace.actors.collect.rollout import Finished
from headrace.stats import Episode, Times
from headrace.storage.schema import Array

_KEPT = 200_000  # Episodes that wait for an `episodes()` iterator.
_RECENT = 5.0  # Seconds over which the bottleneck is judged.
_EPISODE = np.dtype([(name, "f8" if name == "returns" else "i8") for name in Finished._fields[:-1]])

_log = logging.getLogger("headrace")


class _Episodes:
    """The newest episodes, numbered `[first, end)`, in arrays whose entries never change.

    They are copied: a report's own arrays hold on to Ray's buffers, kilobytes for each rollout.
    Infos lie apart, as objects among the numbers would make every copy many times slower.
    """

    def __init__(self) -> None:
        self.first = self.end = 0
        self._entries, self._infos = np.empty(0, _EPISODE), np.empty(0, object)

    def add(self, chunk: Finished) -> None:
        count = len(chunk.returns)
        if self.end + count > self.first + len(self._entries):
            kept, infos = self.since(self.end - _KEPT)
            size, self.first = 2 * len(kept) + count, self.end - len(kept)
            self._entries, self._infos = np.empty(size, _EPISODE), np.empty(size, object)
            self._entries[: len(kept)], self._infos[: len(kept)] = kept, infos
        new = slice(self.end - self.first, self.end - self.first + count)
        for name, column in zip(chunk._fields[:-1], chunk, strict=False):
            self._entries[name][new] = column
        if chunk.infos is not None:
            self._infos[new] = np.fromiter(chunk.infos, object, count)
        self.end += count

    def since(self, number: int) -> tuple[Array, Array]:
        chosen = slice(max(0, number - self.first), self.end - self.first)
        return self._entries[chosen], self._infos[chosen]


class Progress:
    """Written on the background loop, and read from anywhere."""

    def __init__(self) -> None:
        self.episodes = 0
        self.recent_returns: deque[float] = deque(maxlen=100)
        self.began = monotonic()
        self.rate_limited: Callable[[], bool] = bool
        self._lock = threading.Lock()
        self._kept = _Episodes()
        self._times = Counter[str]()
        self._history: deque[tuple[float, dict[str, float]]] = deque([(self.began, {})])

    def go_on_from(self, episodes: int, recent_returns: Iterable[float]) -> None:
        """Start the clock, with the counts of earlier runs."""
        self.episodes, self.began = episodes, monotonic()
        self.recent_returns.extend(recent_returns)

    def add(self, finished: list[Finished], times: dict[str, float]) -> None:
        if times and self.rate_limited():  # Collectors learn why only when the wait is over.
            times = times | {"shards": 0.0, "learner": times["learner"] + times["shards"]}
        with self._lock:
            for chunk in finished:
                if count := len(chunk.returns):
                    self._kept.add(chunk)
                    self.episodes += count
                    self.recent_returns.extend(chunk.returns[-100:].tolist())
            self._times.update(times)
            self._history.append((now := monotonic(), dict(self._times)))
            while len(self._history) > 2 and now - self._history[1][0] > _RECENT:
                self._history.popleft()

    def summary(self) -> tuple[int, tuple[float, ...], Times, Any]:
        """The episodes, the recent returns, the times and the bottleneck."""
        with self._lock:
            before = self._history[0][1]
            lately = {k: v - before.get(k, 0) for k, v in self._times.items() if k != "paused"}
            slowest = max(lately, key=lately.__getitem__) if any(lately.values()) else None
            return self.episodes, tuple(self.recent_returns), Times(**self._times), slowest

    def since(self, cursor: int) -> tuple[int, Iterator[Episode]]:
        """The episodes from number `cursor` on, and the number after them."""
        with self._lock:
            if (missed := self._kept.first - cursor) > 0:
                _log.warning("episodes() missed %d episodes: only %d are kept.", missed, _KEPT)
            end, (entries, infos) = self._kept.end, self._kept.since(cursor)
        return end, map(_episode, entries.tolist(), infos)


def _episode(numbers: tuple[Any, ...], info: dict[str, Any] | None) -> Episode:
    total, length, version, env, first, player = numbers
    return Episode(total, length, version, env, info or {}, first, None if player < 0 else player)
