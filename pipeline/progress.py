"""What the collectors have reported, added up for `stats()` and `episodes()`."""

import itertools
import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from headrace.actors.rollout import Finished
from headrace.stats import Episode, Times

_KEPT = 200_000  # Episodes that wait for an `episodes()` iterator.
_RECENT = 5.0  # Seconds over which the bottleneck is judged.

_log = logging.getLogger("headrace")


class Progress:
    """Written on the background loop, and read from anywhere."""

    def __init__(self) -> None:
        self.episodes = 0
        self.recent_returns: deque[float] = deque(maxlen=100)
        self.began = monotonic()
        self.rate_limited: Callable[[], bool] = bool
        self._lock = threading.Lock()
        self._chunks: deque[tuple[int, Finished]] = deque()
        self._seen = 0
        self._times = Counter[str]()
        self._history: deque[tuple[float, dict[str, float]]] = deque([(self.began, {})])

    def add(self, finished: list[Finished], times: dict[str, float]) -> None:
        if times and self.rate_limited():  # Collectors learn why only when the wait is over.
            times = times | {"shards": 0.0, "learner": times["learner"] + times["shards"]}
        with self._lock:
            for chunk in finished:
                if count := len(chunk.returns):
                    self._chunks.append((self._seen, chunk))
                    self._seen += count
                    self.episodes += count
                    self.recent_returns.extend(chunk.returns[-100:].tolist())
            while len(self._chunks) > 1 and self._seen - self._chunks[1][0] >= _KEPT:
                self._chunks.popleft()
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
            chunks = list(itertools.takewhile(lambda c: c[0] >= cursor, reversed(self._chunks)))
            if chunks and (missed := chunks[-1][0] - cursor):
                _log.warning("episodes() missed %d episodes: only %d are kept.", missed, _KEPT)
            end = self._seen
        columns = ([array.tolist() for array in chunk] for _, chunk in reversed(chunks))
        return end, (Episode(*row) for four in columns for row in zip(*four, strict=True))
