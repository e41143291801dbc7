"""What every format gives: its steps in order, a chunk at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from headrace.datasets.columns import Column
from headrace.datasets.files import Saved
from headrace.storage.errors import DatasetError
from headrace.storage.schema import OBSERVATION, Array, Arrays, Key, Schema, under

_CHUNK_BYTES, _CHUNK_ROWS = 8 << 20, 1 << 16


@dataclass(frozen=True)
class Reading:
    """How to read a dataset.

    Attributes:
        renamed: The keys of arrays that have other names than the usual ones.
        stored: The buffer's schema, which is empty before its first write.
    """

    renamed: Mapping[str, Key]
    max_episode_steps: int | None
    stored: Schema


class Dataset(ABC):
    """An open dataset. Every call blocks, and raises DatasetError with the end of a sentence.

    Attributes:
        steps: How many it has.
        columns: What it reads for each key.
        advice: A warning, if what was read may not be what its user expects.
    """

    steps: int
    columns: dict[Key, Column]
    advice: str | None = None

    @abstractmethod
    def chunks(self, rows: int) -> Iterator[Arrays]:
        """All steps, about `rows` at a time. Each episode's last is terminated or truncated."""


def chunk_rows(row_bytes: int) -> int:
    """Few enough for bounded memory, and enough that a chunk's fixed costs don't count."""
    return max(1, min(_CHUNK_ROWS, _CHUNK_BYTES // max(row_bytes, 1)))


def is_observation(key: Key) -> bool:
    return under(key, OBSERVATION)


def check_length(name: str, saved: Saved, length: int, why: str) -> None:
    if saved.shape[0] != length:
        raise DatasetError(f"{name!r} has {saved.shape[0]:,} rows, but needs {length:,}: {why}.")


def jumps(following: Array, seen: Array) -> Array:
    """The rows where a next observation isn't the observation of the step after it."""
    if not seen.size:
        return np.empty(0, np.int64)
    # As the widest integers that fit a row: it is quicker, and NaN equals itself.
    word = f"u{math.gcd(seen[0].nbytes, 8)}"
    one, other = (np.ascontiguousarray(a).reshape(len(a), -1).view(word) for a in (following, seen))
    if one.shape[1] > 64:
        return np.flatnonzero((one != other).any(1))
    return np.flatnonzero(one != other) // one.shape[1]
