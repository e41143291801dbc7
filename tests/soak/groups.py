"""The soak's part for episode queues: generators, scorers and learners, linked by two queues."""

import asyncio
import collections
import contextlib
import itertools
import logging
import multiprocessing
import random
import signal
import tempfile
import time
from pathlib import Path

import torch

import headrace as hr

HANG = 120.0  # Seconds without progress that count as a hang.
EACH = 2  # Processes of each role.
LONGEST, TAKEN = 4, 2  # Rows of a group, and groups of a batch.
CAPACITY = 256
GROUPS_A_WRITER = 1 << 32
WHOLE = {"sequence_length": LONGEST, "boundary": "episode"}
IDS, DONE, MASK = ("collector", "traj_ids"), ("next", "done"), ("collector", "mask")

_processes = multiprocessing.get_context("forkserver")


def size_of(group):
    return 2 + group % (LONGEST - 1)


def rows_of(group, version, places):
    """Some of a group's rows, each of which can be checked on its own."""
    places = torch.tensor(places)
    return {
        IDS: torch.full_like(places, group),
        DONE: places[:, None] == size_of(group) - 1,
        "policy_version": torch.full_like(places, version),
        "place": places,
        "tokens": [torch.full([1 + (group + place) % 9], group) for place in places.tolist()],
    }


def groups_in(batch):
    """Each group's number and version, once it is seen to be whole."""
    found = []
    for item in batch:
        rows, group = item[item[MASK]], int(item[IDS][0])
        written = rows_of(group, version := int(rows["policy_version"][0]), range(size_of(group)))
        for key in (IDS, DONE, "policy_version", "place"):
            assert torch.equal(rows[key], written[key]), f"Group {group} isn't whole."
        given = zip(rows["tokens"], rows["length", "tokens"], written["tokens"], strict=True)
        assert all(torch.equal(got[:length], due) for got, length, due in given), "Torn tokens."
        found.append((group, version))
    return found


def generate(written, scored, number, report):
    """Keeps two groups open, so that a kill leaves some unfinished."""
    policy, opened = torch.nn.Linear(1, 1), None
    for group in itertools.count(number * GROUPS_A_WRITER):
        version = scored.pull_policy(policy)
        written.extend(rows_of(group, version, [0]))
        if opened:
            written.extend(rows_of(*opened, range(1, size_of(opened[0]))))
            report(("generated", [opened[0]]))
        opened = group, version
        time.sleep(0.01)


def score(written, scored, number, report):
    for batch in written.batches(TAKEN, **WHOLE):
        groups = groups_in(batch)
        report(("read", [group for group, _ in groups]))
        for group, version in groups:
            scored.extend(rows_of(group, version, range(size_of(group))))
            report(("scored", [group]))


def learn(written, scored, number, report):
    for count, batch in enumerate(scored.batches(TAKEN, **WHOLE)):
        report(("learned", [group for group, _ in groups_in(batch)]))
        if count % 4 == 0:
            scored.update_policy(torch.nn.Linear(1, 1))
        time.sleep(0.02)


def attach(role, options, number, reports):
    torch.set_num_threads(1)
    logging.getLogger("headrace").setLevel(logging.ERROR)
    with (
        hr.sync.connect(f"{options.name}-written", options.address) as written,
        hr.sync.connect(f"{options.name}-scored", options.address) as scored,
    ):
        role(written, scored, number, reports.send)


def new_queue(**options):
    return hr.ReplayBuffer(CAPACITY, shards=2, sampler=hr.Fifo(), ragged=["tokens"], **options)


def check_states(stats):
    """Each row is taken, stale, dropped or held."""
    assert stats.inserted == stats.sampled + stats.stale + stats.dropped + stats.size, stats


class GroupSoak:
    def __init__(self, written, scored, options, path):
        self.written, self.scored, self.options, self.path = written, scored, options, path
        self.chance, self.numbers = random.Random(options.seed), itertools.count(1)
        self.seen = collections.defaultdict(set)  # The groups that have passed each stage.
        self.working, self.kills = {}, collections.Counter()
        self.ending = False

    async def keep_running(self, role):
        """Start a process, and hear it out. One that is killed gets a successor."""
        while not (self.ending and role is generate):
            reports, theirs = _processes.Pipe(duplex=False)
            arguments = role, self.options, next(self.numbers), theirs
            process = _processes.Process(target=attach, args=arguments)
            with theirs:
                await asyncio.to_thread(process.start)
            try:
                with reports, contextlib.suppress(EOFError, OSError):
                    while not (self.ending and role is generate):
                        stage, groups = await asyncio.to_thread(reports.recv)
                        assert self.seen[stage].isdisjoint(groups), f"{stage} twice: {groups}"
                        self.seen[stage].update(groups)
                        self.working[process] = role
                    process.kill()
                await asyncio.to_thread(process.join)
            finally:
                self.working.pop(process, None)
                process.kill()
            if process.exitcode == 0:
                return
            assert process.exitcode == -signal.SIGKILL, f"A process failed to {role.__name__}."

    async def kill(self, count):
        """After each kill, groups must get through again, and a checkpoint must add up."""
        for _ in range(count):
            async with asyncio.timeout(HANG):
                role, before = self.chance.choice([generate, score, learn]), self.learned
                while self.learned < before + 8 or role not in self.working.values():
                    await asyncio.sleep(self.chance.uniform(0.01, 0.2))
                self.chance.choice([p for p, own in self.working.items() if own is role]).kill()
                self.kills[role] += 1
                await self.chance.choice([self.written, self.scored]).save(self.path)
            async with new_queue(runtime=hr.Inline()) as copy:
                await copy.restore(self.path)
                check_states(await copy.stats())

    @property
    def learned(self):
        return len(self.seen["learned"])

    async def run(self, count):
        async with asyncio.TaskGroup() as tasks:
            generators, scorers, learners = (
                [tasks.create_task(self.keep_running(role)) for _ in range(EACH)]
                for role in (generate, score, learn)
            )
            await self.kill(count)
            self.ending = True
            async with asyncio.timeout(HANG):
                await asyncio.wait(generators)
                await self.written.finish()
                await asyncio.wait(scorers)
                await self.scored.finish()
                await asyncio.wait(learners)
        await self.conclude()

    async def conclude(self):
        written, scored, seen = await self.written.stats(), await self.scored.stats(), self.seen
        for stats in (written, scored):
            check_states(stats)
            assert not stats.size, f"{stats.size} rows can't be taken."
        unread = seen["generated"] - seen["read"]
        assert len(unread) <= TAKEN * self.kills[score], f"Lost before scoring: {unread}"
        assert seen["learned"] <= seen["read"]
        missing = sum(map(size_of, seen["scored"] - seen["learned"])) - scored.stale
        assert missing <= TAKEN * LONGEST * self.kills[learn], f"{missing} scored rows are lost."
        print("kills:", {role.__name__: count for role, count in self.kills.items()})
        print("groups:", {stage: len(groups) for stage, groups in seen.items()})
        print(f"rows dropped with their writers: {written.dropped}, stale: {scored.stale}")
        print("passed")


async def soak(options, kills):
    runtime = hr.Ray(options.address or "local")
    with tempfile.TemporaryDirectory() as folder:
        async with (
            new_queue(name=f"{options.name}-written", runtime=runtime) as written,
            new_queue(name=f"{options.name}-scored", runtime=runtime, max_staleness=8) as scored,
        ):
            await scored.update_policy(torch.nn.Linear(1, 1))
            await GroupSoak(written, scored, options, Path(folder) / "queue").run(kills)
