"""D4RL's layout: arrays with a row for each step, in which flags mark where episodes end."""

from collections.abc import Iterator, Mapping

import numpy as np

from headrace.datasets import columns
from headrace.datasets.columns import NEXT_OBSERVATION, Column
from headrace.datasets.dataset import Dataset, Reading, check_length, is_observation, jumps
from headrace.datasets.files import Saved
from headrace.storage.errors import DatasetError, key_name
from headrace.storage.schema import (
    ACTION,
    DONE,
    OBSERVATION,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Array,
    Arrays,
    under,
)


class D4RL(Dataset):
    def __init__(self, arrays: Mapping[str, Saved], reading: Reading) -> None:
        names = columns.choose(arrays, columns.USUAL_NAMES, reading.renamed)
        columns.require_keys(names, arrays, OBSERVATION, ACTION, REWARD)
        if DONE not in names:
            columns.require_keys(names, arrays, TERMINATED)
        self.columns = {k: Column.of(k, n, arrays[n], reading.stored) for k, n in names.items()}
        self.steps = arrays[names[REWARD]].shape[0]
        for name in names.values():
            check_length(name, arrays[name], self.steps, f"as many as {names[REWARD]!r}")
        self._arrays, self._limit = arrays, reading.max_episode_steps
        self._seen = [key for key in names if is_observation(key)]
        self._has_next = any(under(key, NEXT_OBSERVATION) for key in names)
        self._has_timeouts = TRUNCATED in names or {DONE, TERMINATED} <= names.keys()
        if self._has_next:
            self._check_next()
        elif not (self._has_timeouts or self._limit):
            raise DatasetError(
                "it has neither 'timeouts' nor 'next_observations', so nothing shows where a time "
                "limit ended an episode. Pass max_episode_steps=: the env's limit, or if it had "
                "none, any number above the longest episode."
            )

    def _check_next(self) -> None:
        fields = {key: column.field for key, column in self.columns.items()}
        following = {key[1:]: f for key, f in fields.items() if under(key, NEXT_OBSERVATION)}
        for key in {*self._seen, *following}:
            if fields.get(key) != following.get(key):
                raise DatasetError(
                    f"{key_name(key)} is {fields.get(key, 'absent')}, but its next observation is "
                    f"{following.get(key, 'absent')}. Save both alike."
                )

    def chunks(self, rows: int) -> Iterator[Arrays]:
        age = 0  # The steps of its episode before a chunk's first.
        for start in range(0, self.steps, rows):
            # One more row is read, for how the last one goes on.
            ahead, count = slice(start, start + rows + 1), min(rows, self.steps - start)
            chunk = {
                key: column.convert(self._arrays[column.name][ahead], start)
                for key, column in self.columns.items()
            }
            terminated, truncated = self._ends(chunk, start, age)
            ends = np.flatnonzero((terminated | truncated)[:count])
            age = count - 1 - int(ends[-1]) if len(ends) else age + count
            chunk[TERMINATED], chunk[TRUNCATED] = terminated[:, None], truncated[:, None]
            if self._has_next:
                yield {key: array[:count] for key, array in chunk.items()}
            else:
                yield self._with_next(chunk, terminated, truncated, count)

    def _ends(self, chunk: Arrays, start: int, age: int) -> tuple[Array, Array]:
        """Which rows are terminated, and which truncated."""
        unset = np.zeros((len(chunk[REWARD]), 1), bool)
        done, truncated = chunk.pop(DONE, unset)[:, 0], chunk.get(TRUNCATED, unset)[:, 0].copy()
        terminated = chunk[TERMINATED][:, 0] if TERMINATED in chunk else done & ~truncated
        truncated |= done & ~terminated
        for key in self._seen if self._has_next else ():
            broken = jumps(chunk["next", *key][:-1], chunk[key][1:])
            broken = broken[~(terminated | truncated)[broken]]
            if not self._has_timeouts:
                truncated[broken] = True
            elif len(broken):
                self.advice = self.advice or (
                    f"In the dataset, row {start + broken[0]:,} ends no episode, but its next "
                    "observation isn't the following row's observation. Sequences and n-step "
                    "returns will join the two. If the rows are shuffled or steps are missing, "
                    "set 'timeouts' there."
                )
        if self._limit and not self._has_timeouts:
            places = np.arange(len(terminated))
            after_end = np.where(terminated | truncated, places + 1, -age)
            firsts = np.maximum.accumulate(np.append(-age, after_end[:-1]))
            truncated |= ((places - firsts + 1) % self._limit == 0) & ~terminated
        if start + len(truncated) == self.steps:  # The file may stop in mid-episode.
            truncated[-1] |= not terminated[-1]
        return terminated, truncated

    def _with_next(self, chunk: Arrays, terminated: Array, truncated: Array, count: int) -> Arrays:
        """Take next observations from the following rows.

        That of a truncated step is unknown, and a learner would bootstrap from it, so the episode
        ends one step sooner. That of a terminated step isn't used, so its own stands in.
        """
        lost = truncated & ~terminated
        truncated[:-1] |= lost[1:] & ~terminated[:-1]
        kept = np.flatnonzero(~lost[:count])
        following = {("next", *k): chunk[k].take(kept + ~terminated[kept], 0) for k in self._seen}
        return {key: array.take(kept, 0) for key, array in chunk.items()} | following
