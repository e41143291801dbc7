"""The npz of the `imitation` library: episodes end to end, each with one more observation."""

from collections.abc import Iterator, Mapping

import numpy as np

from headrace.datasets import columns
from headrace.datasets.columns import FLAG, Column
from headrace.datasets.dataset import Dataset, Reading, check_length, is_observation
from headrace.datasets.files import Saved
from headrace.storage.errors import DatasetError
from headrace.storage.schema import (
    ACTION,
    OBSERVATION,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Array,
    Arrays,
    Field,
    under,
)

MARKS = {"obs", "acts", "indices", "terminal"}
_NAMES = {"obs": OBSERVATION, "acts": ACTION, "rews": REWARD}


class Imitation(Dataset):
    def __init__(self, arrays: Mapping[str, Saved], reading: Reading) -> None:
        names = columns.choose(arrays, _NAMES, reading.renamed)
        columns.require_keys(names, arrays, OBSERVATION, ACTION)
        self.columns = {k: Column.of(k, n, arrays[n], reading.stored) for k, n in names.items()}
        self.steps = next(arrays[name].shape[0] for k, name in names.items() if under(k, ACTION))
        self._arrays = arrays
        self._ends = np.append(self._whole("indices", Field((), "int64")), self.steps)
        lengths = np.diff(self._ends, prepend=0)
        if self.steps and (lengths < 1).any():
            raise DatasetError(f"'indices' must rise from above 0 to below {self.steps:,} steps.")
        for key, name in names.items():
            if is_observation(key):
                why = "one for each action, and one more for each episode"
                check_length(name, arrays[name], self.steps + len(lengths), why)
            else:
                check_length(name, arrays[name], self.steps, "one for each action")
        terminal = self._whole("terminal", FLAG)
        check_length("terminal", terminal, len(lengths), "one for each episode")
        # It is set at time limits too, so only an episode that is shorter surely terminated.
        self._terminated = terminal & (lengths < (reading.max_episode_steps or 0))

    def _whole(self, name: str, field: Field) -> Array:
        saved = self._arrays[name]
        return Column.of((name,), name, saved, {(name,): field}).convert(saved[:]).ravel()

    def chunks(self, rows: int) -> Iterator[Arrays]:
        for start in range(0, self.steps, rows):
            steps = np.arange(start, min(start + rows, self.steps))
            episodes = self._ends.searchsorted(steps, "right")
            last, terminated = steps + 1 == self._ends[episodes], self._terminated[episodes]
            chunk = {
                TERMINATED: (last & terminated)[:, None],
                TRUNCATED: (last & ~terminated)[:, None],
            }
            places = steps + episodes  # Of the observations.
            first = int(places[0])
            for key, column in self.columns.items():
                saved = self._arrays[column.name]
                if is_observation(key):
                    seen = column.convert(saved[first : places[-1] + 2], first)
                    chunk[key] = seen.take(places - first, 0)
                    chunk["next", *key] = seen.take(places - first + 1, 0)
                else:
                    chunk[key] = column.convert(saved[start : start + rows], start)
            yield chunk
