"""Finding every row that was ever stored, each once."""

import asyncio
import collections
import contextlib

import numpy as np

import headrace as hr
from tests.soak.env import EPISODE, LEARNER_NAMES
from tests.soak.learner import TAKEN, check_rows, learn, take

CAPACITY = 100_000


class Audit:
    """Reads all that the buffer holds, so often that no row is evicted unread."""

    turn = staticmethod(learn)

    @staticmethod
    def new_buffer():
        return hr.ReplayBuffer(CAPACITY, shards=2, sampler=hr.Prioritized(), samples_per_insert=8)

    def __init__(self, buffer, path):
        self.buffer, self.path = buffer, path
        self.found = collections.Counter()  # By env: its steps, from 0 on, that have been seen.
        self.acknowledged = {}  # By learner: the rows that its `extend` calls have returned from.

    def drawn(self, observations):
        """Only a queue's audit goes by what learners draw."""

    def killed_while_drawing(self):
        """Only from a queue does a learner take rows with it."""

    async def empty(self, pipe):
        """Let in what the rate limit holds back."""
        with contextlib.suppress(hr.StallError):
            while True:
                await pipe.sample(1024, timeout=3)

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


class QueueAudit(Audit):
    """Counts the rows that learners take from a queue, and at last those that are left in it."""

    turn = staticmethod(take)

    @staticmethod
    def new_buffer():
        return hr.ReplayBuffer(8 * TAKEN, shards=2, sampler=hr.Fifo())

    def __init__(self, buffer, path):
        super().__init__(buffer, path)
        self.taken, self.excused = set(), 0

    def drawn(self, observations):
        for name, episode, time in observations.tolist():
            row = name, episode * EPISODE + time
            assert row not in self.taken, f"Twice: {row}"
            self.taken.add(row)
            self.found[name] += 1

    def killed_while_drawing(self):
        self.excused += TAKEN

    async def keep_reading(self):
        """A queue evicts no unread row."""

    async def read(self):
        """Learners have reported all that they took."""

    async def empty(self, pipe):
        """Take the rest, and let in what writers hold back."""
        with contextlib.suppress(hr.StallError):
            while True:
                rows = await pipe.sample(
                    min(TAKEN, (await self.buffer.stats()).size) or 1, timeout=3
                )
                check_rows(rows)
                self.drawn(rows["observation"].numpy())

    def check_complete(self, stats):
        lost = stats.buffer.inserted - len(self.taken)
        print(f"rows lost with killed learners: {lost:,}, of at most {self.excused:,}")
        assert not stats.buffer.size, f"{stats.buffer.size} rows can't be taken."
        assert 0 <= lost <= self.excused, "Rows are lost that no killed learner was drawing."
