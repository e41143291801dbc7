"""Whom to kill or stop, and when."""

import asyncio
import collections
import contextlib
import random
from typing import NamedTuple

import psutil

STEP_TIMEOUT = 8.0
# Of the kills. A restart of the inference actor takes longest, and holds up every collector.
SHARES = {"collector": 0.58, "shard": 0.18, "learner": 0.18, "inference": 0.06}
STEPS_A_KILL = 512
KILLS_A_STOP = 6
STOPS_A_LONG_ONE = 7


class Victim(NamedTuple):
    role: str
    process: psutil.Process  # It sends no signal to a later process with the same pid.


class Signals:
    """Picks among `working()`, so that a signal cuts into work and not into an import."""

    def __init__(self, working, steps, seed):
        self.working, self.steps, self.chance = working, steps, random.Random(seed)
        self.kills, self.stops, self.long_stops = (collections.Counter() for _ in range(3))
        self.spared = set()  # Those that have been killed, or are stopped.

    async def pick(self, wanted):
        while True:
            await asyncio.sleep(self.chance.uniform(0.05, 0.3))
            if victims := [v for v in self.working() if v not in self.spared and wanted(v.role)]:
                return self.chance.choice(victims)

    async def kill(self, count):
        """No kill waits for the last one's restart, but no role gets far ahead of its share."""
        while (done := self.kills.total()) < count:
            victim = await self.pick(lambda role: self.kills[role] < SHARES[role] * (done + 10))
            self.spared.add(victim)
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.process.kill()
                self.kills[victim.role] += 1
            # Most kills then meet flowing rows. The others come hard on the last.
            steps = self.steps() + STEPS_A_KILL * (self.chance.random() < 0.75)
            while self.steps() < steps:
                await asyncio.sleep(0.05)

    async def keep_stopping(self):
        """Stop each role in turn: for a moment, and now and then for longer than step_timeout."""
        roles = list(SHARES)
        while True:
            while (done := self.stops.total()) * KILLS_A_STOP > self.kills.total():
                await asyncio.sleep(0.1)
            role, long = roles[done % len(roles)], done % STOPS_A_LONG_ONE == 0
            victim = await self.pick(role.__eq__)
            self.spared.add(victim)  # A kill would cut the stop short.
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.process.suspend()
                self.stops[role] += 1
                self.long_stops[role] += long
                try:
                    await asyncio.sleep(STEP_TIMEOUT + 3 if long else self.chance.random())
                finally:
                    victim.process.resume()
            self.spared.discard(victim)
