"""Finding every row that was ever stored, each once."""

import asyncio
import collections

import numpy as np

import headrace as hr
from tests.soak.env import EPISODE, LEARNER_NAMES
from tests.soak.learner import check_rows

CAPACITY = 100_000


class Audit:
    """Reads all that the buffer holds, so often that no row is evicted unread."""

    def __init__(self, buffer, path):
        self.buffer, self.path = buffer, path
        self.found = collections.Counter()  # By env: its steps, from 0 on, that have been seen.
        self.acknowledged = {}  # By learner: the rows that its `extend` calls have returned from.

    async def keep_reading(self):
        audited = 0
        while True:
            await asyncio.sleep(0.5)
            if (inserted := (await self.buffer.stats()).inserted) > audited + CAPACITY // 5:
                audited = inserted
                await self.read()

    async def read(self):
        await self.buffer.save(self.path)
        sampler = hr.WithoutReplacement()
        async with hr.ReplayBuffer(2 * CAPACITY, sampler=sampler, runtime=hr.Inline()) as copy:
            await copy.restore(self.path)
            rows = await copy.sample((await copy.stats()).size)
        check_rows(rows)
        names, episodes, times = rows["observation"].numpy().T
        numbers = episodes * EPISODE + times
        for name in np.unique(names).tolist():
            steps = np.sort(numbers[names == name])
            assert np.diff(steps).all(), f"Env {name} has a row twice."
            steps = steps[steps >= self.found[name]]
            # Shards are saved a moment apart, so what follows a gap is left to the next reading.
            self.found[name] += int((steps == self.found[name] + np.arange(len(steps))).sum())

    def check_complete(self, stats):
        """Call it with nothing being written, after a last reading."""
        collected = sum(count for name, count in self.found.items() if name < LEARNER_NAMES)
        assert collected == stats.steps, f"{stats.steps} steps were counted, {collected} found."
        assert self.found.total() == stats.buffer.inserted, "Rows are missing between others."
        for name, count in self.acknowledged.items():
            assert self.found[name] >= count, f"A learner wrote {count}, {self.found[name]} found."
