"""Kill a random actor or learner every few seconds, and check that no row is torn or lost.

    python -m tests.soak [--minutes 10] [--address HOST:PORT] [--direct-sampling]

It exits with 1 if a row is wrong, repeated or lost, if anything hangs, or if memory or descriptors
grow. docs/clusters.md describes the method.
"""

import argparse
import asyncio
import collections
import contextlib
import functools
import logging
import os
import random
import re
import secrets
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
from tensordict import TensorDict

import headrace as hr
from tests.envs import Counter, assert_consecutive, assert_transitions

EPISODE = 20
COLLECTORS, ENVS = 3, 8
CAPACITY = 100_000
LEARNER_NAMES = 1 << 35  # A learner writes as an env with a name that no seed can have.
HANG = 120.0  # Seconds without progress that count as a hang.
LULL = 20.0  # Seconds without progress, after which the next kill waits for some.
GROWTH = 1.10


class Witness(torch.nn.Module):
    """Acts 1 if all its weights come from one update, else 0."""

    def __init__(self, value=0.0):
        super().__init__()
        self.register_buffer("first", torch.full((50_000,), value))
        self.register_buffer("second", torch.full((50_000,), value))

    def forward(self, observation):
        whole = self.first[0] == self.first[-1] == self.second[0] == self.second[-1]
        return torch.full((len(observation),), int(whole))


def check_rows(rows):
    assert_transitions(rows, EPISODE)
    assert rows["action"].all(), "An action was chosen by torn weights."


async def learn(pipe):
    """Check rows, sequences and n-step windows, and publish. Returns the rows checked."""
    rows = await pipe.sample(1024)
    check_rows(rows)
    await pipe.update_priority(rows["index"], torch.rand(1024) + 0.1)
    sequences = await pipe.sample(64, sequence_length=8)
    check_rows(sequences)
    assert_consecutive(sequences)
    windows = await pipe.sample(512, n_step=3, gamma=1.0)
    first, last = windows["observation"], windows["next", "observation"]
    steps = windows["steps_to_next_obs"][:, 0]
    assert torch.equal(last, first + steps[:, None] * torch.tensor([0, 0, 1]))
    rewards = steps * (first[:, 2] + 1 + last[:, 2]) / 2
    assert torch.equal(windows["next", "reward"][:, 0], rewards)
    await pipe.update_policy(Witness(random.random()))
    return rows.numel() + sequences.numel() + windows.numel()


def episode(name, number):
    """The rows of one episode of a Counter, as `[1, time]`."""
    seen = torch.tensor([[[name, number, step] for step in range(EPISODE)]])
    following = seen + torch.tensor([0, 0, 1])
    done = following[..., 2:] == EPISODE
    after = {"observation": following, "reward": following[..., 2:].float(), "done": done}
    after |= {"terminated": done, "truncated": torch.zeros_like(done)}
    action = torch.ones(1, EPISODE, dtype=torch.int64)
    return TensorDict({"observation": seen, "action": action, "next": after}, [1, EPISODE])


async def attached_learner(pipeline, address, name):
    """Learn and write until killed. Each line says the rows checked, and those written so far."""
    async with await hr.connect(pipeline, address) as pipe:
        for number in range(sys.maxsize):
            checked = await learn(pipe)
            await pipe.buffer.extend(episode(name, number), count=False)
            # One write, so that a kill can't cut the line.
            os.write(sys.stdout.fileno(), f"{checked} {(number + 1) * EPISODE}\n".encode())
            await asyncio.sleep(0.05)


class Usage(NamedTuple):
    """Of all processes, and of those that are never killed. Memory is private or shared, in MB."""

    processes: int
    memory: float
    descriptors: int
    lasting_memory: float
    lasting_descriptors: int


def family():
    return {os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))}


def usage(mortal, founders):
    """`mortal` has the pids that may be killed, and `founders` those that ran from the start."""
    memory, descriptors = {}, {}
    for pid in family() | mortal:
        with contextlib.suppress(OSError):
            rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
            descriptors[pid] = len(os.listdir(f"/proc/{pid}/fd"))
            memory[pid] = sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup))) / 1024
    lasting = memory.keys() & founders - mortal
    return Usage(
        len(memory),
        sum(memory.values()),
        sum(descriptors.values()),
        sum(memory[pid] for pid in lasting),
        sum(descriptors[pid] for pid in lasting),
    )


class Soak:
    def __init__(self, pipe, name, address, folder):
        self.pipe, self.name, self.address, self.folder = pipe, name, address, folder
        self.kills = collections.Counter()
        self.checked = self.steps = 0
        self.found = collections.Counter()  # By env: its steps, from 0 on, that an audit has seen.
        self.acknowledged = {}  # By learner: the rows that its `extend` calls have returned from.
        self.learners = {}  # By place: the process, once it has checked a batch.
        self.progress = {}  # When each thing that must go on last did.
        self.usages = []
        self.longest_standstill = 0.0

    async def keep_learning(self):
        while True:
            self.progress["the driver's learner"] = time.monotonic()
            checked = await learn(self.pipe)
            self.checked += checked
            await asyncio.sleep(0.05)

    async def keep_attached(self, place):
        while True:
            name = LEARNER_NAMES + len(self.acknowledged)
            self.acknowledged[name] = 0
            self.progress[f"learner {place}"] = time.monotonic()
            options = ["--address", self.address] if self.address else []
            command = sys.executable, "-m", "tests.soak", "--learn", self.name, str(name), *options
            process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
            try:
                async for line in process.stdout:
                    checked, self.acknowledged[name] = map(int, line.split())
                    self.checked += checked
                    self.learners[place] = process
                    self.progress[f"learner {place}"] = time.monotonic()
                assert await process.wait() == -9, f"Learner {place} failed."
            finally:
                self.learners.pop(place, None)
                if process.returncode is None:
                    process.kill()
                    await process.wait()

    async def keep_watching(self):
        while True:
            steps, now = (await self.pipe.stats()).steps, time.monotonic()
            assert steps >= self.steps, "The step count fell."
            standstill = now - self.progress.setdefault("collection", now)
            self.longest_standstill = max(self.longest_standstill, standstill)
            if steps > self.steps:
                self.steps, self.progress["collection"] = steps, now
            await asyncio.sleep(0.5)

    async def keep_auditing(self):
        audited = 0
        while True:
            await asyncio.sleep(0.5)
            if (inserted := (await self.pipe.buffer.stats()).inserted) > audited + CAPACITY // 5:
                audited = inserted
                await self.audit()

    async def audit(self):
        """Read every row that the buffer holds. Audits overlap, so every row ever stored is."""
        await self.pipe.buffer.save(self.folder / "audit")
        sampler = hr.WithoutReplacement()
        async with hr.ReplayBuffer(2 * CAPACITY, sampler=sampler, runtime=hr.Inline()) as copy:
            await copy.restore(self.folder / "audit")
            rows = await copy.sample((await copy.stats()).size)
        check_rows(rows)
        names, episodes, times = rows["observation"].numpy().T
        numbers = episodes * EPISODE + times
        for name in np.unique(names).tolist():
            steps = np.sort(numbers[names == name])
            assert np.diff(steps).all(), f"Env {name} has a row twice."
            steps = steps[steps >= self.found[name]]
            # Shards are saved a moment apart, so what follows a gap is left to the next audit.
            self.found[name] += int((steps == self.found[name] + np.arange(len(steps))).sum())

    async def local_actors(self):
        here = hr.Ray().here()
        return [actor for actor in (await self.pipe.stats()).actors if actor.node == here]

    async def keep_killing(self, chance):
        killed = set()
        while True:
            await asyncio.sleep(chance.uniform(1, 5))
            while time.monotonic() - self.progress["collection"] > LULL:
                await asyncio.sleep(0.2)
            victims = [(actor.role, actor.pid) for actor in await self.local_actors()]
            victims += [("learner", process.pid) for process in self.learners.values()]
            if victims := [victim for victim in victims if victim[1] not in killed]:
                role, pid = chance.choice(victims)
                killed.add(pid)
                os.kill(pid, 9)
                self.kills[role] += 1

    async def keep_measuring(self, seconds):
        began, founders = time.monotonic(), family()
        print("   s  kills      steps  rows checked  processes    MB   fds  lasting: MB   fds")
        for tick in range(1, 61):
            await asyncio.sleep(began + tick * seconds / 60 - time.monotonic())
            mortal = {actor.pid for actor in await self.local_actors()}
            mortal |= {process.pid for process in self.learners.values()}
            self.usages.append(now := await asyncio.to_thread(usage, mortal, founders))
            if tick % 3 == 0:
                print(
                    f"{time.monotonic() - began:4.0f} {self.kills.total():6} {self.steps:10,} "
                    f"{self.checked:13,} {now.processes:10} {now.memory:5.0f} {now.descriptors:5} "
                    f"{now.lasting_memory:12.0f} {now.lasting_descriptors:5}",
                    flush=True,
                )

    async def keep_expecting_progress(self):
        while True:
            await asyncio.sleep(1)
            for what, last in self.progress.items():
                assert time.monotonic() - last < HANG, f"A hang: {what} stands still."

    async def settle(self):
        """With no more kills, every place must be filled again, and every row be accounted for."""
        async with asyncio.timeout(HANG):
            growing = []
            while len(growing) != COLLECTORS * ENVS:
                await self.audit()
                before = self.found.copy()
                for _ in range(30):
                    await learn(self.pipe)
                await self.audit()
                growing = [name for name in self.found - before if name < LEARNER_NAMES]
            await self.pipe.pause()
            with contextlib.suppress(hr.StallError):  # Let in what the rate limit holds back.
                while True:
                    await self.pipe.sample(1024, timeout=3)
            await self.pipe.pause()
            await self.audit()
        stats = await self.pipe.stats()
        collected = sum(count for name, count in self.found.items() if name < LEARNER_NAMES)
        assert collected == stats.steps, f"{stats.steps} steps were counted, {collected} found."
        assert self.found.total() == stats.buffer.inserted, "Rows are missing between others."
        for name, count in self.acknowledged.items():
            assert self.found[name] >= count, f"A learner wrote {count}, {self.found[name]} found."
        print(f"restarts: {stats.restarts}")
        actors_killed = self.kills.total() - self.kills["learner"]
        assert stats.restarts >= actors_killed, f"{actors_killed} kills, {stats.restarts} restarts."

    def check_flat(self):
        """Compare the last quarter with the second. The first is for filling the buffer."""
        for name in Usage._fields:
            # Totals dip while a process restarts, so their peaks are compared.
            typical = statistics.median if name.startswith("lasting") else max
            values = [getattr(usage, name) for usage in self.usages]
            early, late = typical(values[15:30]), typical(values[45:])
            print(f"{name.replace('_', ' ')}: {early:,.0f} -> {late:,.0f}")
            assert late <= early * GROWTH, f"The {name.replace('_', ' ')} grew."


async def soak(minutes, address, seed, direct_sampling):
    name = f"soak-{secrets.token_hex(4)}"
    pipeline = hr.Pipeline(
        functools.partial(Counter, EPISODE),
        policy=Witness(),
        inference="central",
        buffer=hr.ReplayBuffer(CAPACITY, shards=2, sampler=hr.Prioritized(), samples_per_insert=8),
        num_collectors=COLLECTORS,
        envs_per_collector=ENVS,
        rollout_length=32,
        max_restarts=1_000_000,
        name=name,
        runtime=hr.Ray(address or "local", direct_sampling=direct_sampling),
    )
    with tempfile.TemporaryDirectory() as folder:
        async with pipeline as pipe:
            run = Soak(pipe, name, address, Path(folder))
            async with asyncio.TaskGroup() as group:
                work = [
                    run.keep_watching(),
                    run.keep_learning(),
                    run.keep_attached(0),
                    run.keep_attached(1),
                    run.keep_auditing(),
                    run.keep_killing(random.Random(seed)),
                    run.keep_expecting_progress(),
                ]
                tasks = [group.create_task(job) for job in work]
                await run.keep_measuring(60 * minutes)
                for task in tasks:
                    task.cancel()
            await run.settle()
    print(f"kills: {run.kills.total()} {dict(run.kills)}")
    print(f"sampled rows checked: {run.checked:,}")
    print(f"stored rows found, each once: {run.found.total():,}")
    print(f"longest standstill of collection: {run.longest_standstill:.1f} s")
    run.check_flat()
    assert run.kills.total() >= int(10 * minutes), "Fewer than ten kills a minute."
    print("passed")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--address", help="a cluster to join; only this node's actors are killed")
    parser.add_argument("--direct-sampling", action="store_true", help="as in hr.Ray")
    parser.add_argument("--seed", type=int, default=0, help="for the order of kills")
    parser.add_argument("--verbose", action="store_true", help="log each restart")
    parser.add_argument("--learn", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.basicConfig(format="%(asctime)s %(message).200s", datefmt="%X")
    logging.getLogger("headrace").setLevel(logging.WARNING if options.verbose else logging.ERROR)
    if options.learn:
        asyncio.run(attached_learner(options.learn[0], options.address, int(options.learn[1])))
    else:
        asyncio.run(soak(options.minutes, options.address, options.seed, options.direct_sampling))


if __name__ == "__main__":
    main()
