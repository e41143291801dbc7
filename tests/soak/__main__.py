"""Kill actors, learners and nodes, and scale, and check that no row is false, lost or repeated.

    python -m tests.soak [--kills 1000] [--address HOST:PORT] [--direct-sampling] [--only queue]

It exits with 1 if a row is wrong, repeated or lost, if anything hangs, or if memory or descriptors
grow. docs/internals/soak.md describes the method.
"""

import argparse
import asyncio
import contextlib
import itertools
import logging
import multiprocessing
import secrets
import signal
import tempfile
import time
from pathlib import Path

import psutil
import torch

import headrace as hr
from tests.soak import groups, learner, nodes, usage
from tests.soak.audit import Audit, QueueAudit
from tests.soak.env import LEARNER_NAMES, PIDS, STAMPS, Signed
from tests.soak.signals import STEP_TIMEOUT, Signals, Victim

COLLECTORS, ENVS, LEARNERS = 4, 8, 2
SCALES = (6, 2, 5, 3, COLLECTORS)
KILLS_A_SCALE, KILLS_A_NODE = 5, 100
GROUPS_SHARE = 0.1  # Of the kills, which the episode queues get on top.
HANG = 120.0  # Seconds without progress that count as a hang.
SETTLED = 500  # Kills. In a shorter run the heap is still coming to its size, so it may grow.
AUDITS = {"replay": (Audit, 0.8), "queue": (QueueAudit, 0.2)}  # With their shares of the kills.

# Learners are forked from a server that has done their imports, and has never connected to Ray.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    ["ray", "headrace.sync", "tests.soak.learner", "tests.soak.groups"]
)


class Soak:
    def __init__(self, pipe, options, audit, kills):
        self.pipe, self.options, self.audit, self.kills = pipe, options, audit, kills
        self.signals = Signals(self.working, lambda: self.steps, options.seed)
        self.checked = self.steps = self.scales = self.retired = 0
        self.actors = {}  # This node's, each with the step count at which it was first seen.
        self.signatures = set()  # The pids of this node's collectors whose rows have been sampled.
        self.learners = {}  # By place: the attached learner, once it has checked a batch.
        self.progress = {}  # When each thing that must go on last did.
        self.usages = []
        self.longest_standstill = 0.0

    def working(self):
        """Collectors whose rows have been sampled, and others that steps were stored beside."""
        return [*self.learners.values()] + [
            actor
            for actor, steps in self.actors.items()
            if self.steps > steps
            and (actor.role != "collector" or actor.process.pid in self.signatures)
        ]

    def drawn(self, observations):
        self.audit.drawn(observations)
        self.checked += len(observations)
        self.signatures |= set((observations[:, 0] % PIDS).tolist())
        self.signatures &= {actor.process.pid for actor in self.actors}

    async def learn(self):
        self.drawn((await self.audit.turn(self.pipe))["observation"].numpy())

    async def keep_learning(self):
        while True:
            self.progress["the driver's learner"] = time.monotonic()
            await self.learn()
            await asyncio.sleep(learner.REST)

    async def keep_attached(self, place):
        """Start a learner, and hear it out, until the kills are over and it is killed too."""
        acknowledged = self.audit.acknowledged
        while self.signals.kills.total() < self.kills:
            name = LEARNER_NAMES + len(acknowledged)
            acknowledged[name] = 0
            self.progress[f"learner {place}"] = time.monotonic()
            reports, theirs = _processes.Pipe(duplex=False)
            arguments = self.options.name, self.options.address, self.audit.turn, name, theirs
            process = _processes.Process(target=learner.attach, args=arguments)
            with theirs:
                await asyncio.to_thread(process.start)
            try:
                step = None
                with contextlib.suppress(EOFError, OSError, psutil.NoSuchProcess):
                    victim = Victim("learner", psutil.Process(process.pid))
                    while True:
                        step, report = await asyncio.to_thread(reports.recv)
                        if step == "drawn":
                            self.drawn(report)
                        elif step == "written":
                            acknowledged[name], self.learners[place] = report, victim
                            self.progress[f"learner {place}"] = time.monotonic()
                            if self.signals.kills.total() >= self.kills:
                                process.kill()
                if step == "drawing":
                    self.audit.killed_while_drawing()
                await asyncio.to_thread(process.join)
                assert process.exitcode == -signal.SIGKILL, f"Learner {place} failed."
            finally:
                self.learners.pop(place, None)
                process.kill()
                await asyncio.to_thread(process.join)

    async def keep_watching(self):
        here = hr.Ray().here()
        while True:
            stats, now = await self.pipe.stats(), time.monotonic()
            assert stats.steps >= self.steps, "The step count fell."
            standstill = now - self.progress.setdefault("collection", now)
            self.longest_standstill = max(self.longest_standstill, standstill)
            if stats.steps > self.steps:
                self.steps, self.progress["collection"] = stats.steps, now
            before, self.actors = self.actors, {}
            for actor in stats.actors:
                if actor.node == here:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        victim = Victim(actor.role, psutil.Process(actor.pid))
                        self.actors[victim] = before.get(victim, stats.steps)
            await asyncio.sleep(0.2)

    async def scale(self):
        """Go through `SCALES` while the kills last, and end with the first number."""
        before = COLLECTORS
        for count in itertools.cycle(SCALES):
            while (done := self.signals.kills.total()) < min(
                self.kills, KILLS_A_SCALE * self.scales
            ):
                await asyncio.sleep(0.1)
            if over := done >= self.kills:
                count = COLLECTORS
            async with asyncio.timeout(HANG):
                await self.pipe.scale(count)
            actors = (await self.pipe.stats()).actors
            assert sum(actor.role == "collector" for actor in actors) == count
            self.scales, self.retired = self.scales + 1, self.retired + max(0, before - count)
            before = count
            if over:
                return

    async def keep_expecting_progress(self):
        kills = None
        while True:
            if kills != (kills := self.signals.kills.total()):  # Kills wait for working actors.
                self.progress["restarting"] = time.monotonic()
            for what, last in self.progress.items():
                assert time.monotonic() - last < HANG, f"A hang: {what} stands still."
            await asyncio.sleep(1)

    async def keep_measuring(self):
        began, founders = time.monotonic(), usage.family()
        print("   s  kills      steps  rows checked  processes    MB   fds  lasting: MB   fds")
        while True:
            mortal = {victim.process.pid for victim in (*self.actors, *self.learners.values())}
            self.usages.append(now := await asyncio.to_thread(usage.usage, mortal, founders))
            if len(self.usages) % 6 == 1:
                print(
                    f"{time.monotonic() - began:4.0f} {self.signals.kills.total():6} "
                    f"{self.steps:10,} {self.checked:13,} {now.processes:10} {now.memory:5.0f} "
                    f"{now.descriptors:5} {now.lasting_memory:12.0f} {now.lasting_descriptors:5}",
                    flush=True,
                )
            await asyncio.sleep(5)

    async def disturb(self):
        async with asyncio.TaskGroup() as group:
            work = [
                self.keep_watching(),
                self.keep_learning(),
                self.audit.keep_reading(),
                self.signals.keep_stopping(),
                self.keep_expecting_progress(),
                self.keep_measuring(),
            ]
            tasks = [group.create_task(job) for job in work]
            attached = [group.create_task(self.keep_attached(place)) for place in range(LEARNERS)]
            await asyncio.gather(self.signals.kill(self.kills), self.scale())
            await asyncio.wait(attached)
            for task in tasks:
                task.cancel()

    async def settle(self):
        """With no more kills, every place must be filled again, and every row be accounted for."""
        async with asyncio.timeout(HANG):
            growing = []
            while len(growing) != COLLECTORS * ENVS:
                await self.audit.read()
                before = self.audit.found.copy()
                for _ in range(30):
                    await self.learn()
                await self.audit.read()
                growing = [name for name in self.audit.found - before if name < LEARNER_NAMES]
            await self.pipe.pause()
            await self.audit.empty(self.pipe)
            await self.pipe.pause()
            await self.audit.read()
        stats, kills = await self.pipe.stats(), self.signals.kills
        self.audit.check_complete(stats)
        print(f"restarts: {stats.restarts}, scalings: {self.scales}")
        actors_killed = kills.total() - kills["learner"] - self.retired  # Those are not restarted.
        assert stats.restarts >= actors_killed, f"{actors_killed} kills, {stats.restarts} restarts."

    def conclude(self):
        for what in ("kills", "stops", "long_stops"):
            counts = getattr(self.signals, what)
            print(f"{what.replace('_', ' ')}: {counts.total()} {dict(counts)}")
        print(f"sampled rows checked: {self.checked:,}")
        print(f"stored rows found, each once: {self.audit.found.total():,}")
        print(f"longest standstill of collection: {self.longest_standstill:.1f} s")
        grown = usage.grown(self.usages)
        if self.kills < SETTLED:
            print(f"growth is not judged below {SETTLED} kills")
        else:
            assert not grown, f"These grew: {grown}"
        print("passed")


async def soak(options, kind, kills):
    pipeline = hr.Pipeline(
        Signed,
        policy=learner.Witness(),
        inference="central",
        buffer=kind.new_buffer(),
        recording=hr.Recording(info_keys=list(STAMPS)),
        num_collectors=COLLECTORS,
        envs_per_collector=ENVS,
        rollout_length=32,
        max_restarts=1_000_000,
        step_timeout=STEP_TIMEOUT,
        name=options.name,
        runtime=hr.Ray(options.address or "local", direct_sampling=options.direct_sampling),
    )
    with tempfile.TemporaryDirectory() as folder:
        async with pipeline as pipe:
            run = Soak(pipe, options, kind(pipe.buffer, Path(folder) / "audit"), kills)
            await run.disturb()
            await run.settle()
    run.conclude()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--address", help="a cluster to join; only this node's actors are killed")
    parser.add_argument("--direct-sampling", action="store_true", help="as in hr.Ray")
    parser.add_argument(
        "--only", choices=[*AUDITS, "groups", "nodes"], help="give one part all the kills"
    )
    parser.add_argument("--seed", type=int, default=0, help="for the order of kills")
    parser.add_argument("--verbose", action="store_true", help="log each restart")
    parser.set_defaults(name=f"soak-{secrets.token_hex(4)}")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.basicConfig(format="%(asctime)s %(message).200s", datefmt="%X")
    logging.getLogger("headrace").setLevel(logging.WARNING if options.verbose else logging.ERROR)
    for name, (kind, share) in AUDITS.items():
        if options.only in (None, name):
            kills = options.kills if options.only else round(share * options.kills)
            print(f"{name}: {kills} kills")
            asyncio.run(soak(options, kind, kills))
    if options.only in (None, "groups"):
        kills = options.kills if options.only else round(GROUPS_SHARE * options.kills)
        print(f"groups: {kills} kills")
        asyncio.run(groups.soak(options, kills))
    if options.only == "nodes" or not (options.only or options.address):
        losses = options.kills if options.only else -(-options.kills // KILLS_A_NODE)
        print(f"nodes: {losses} kills")
        asyncio.run(nodes.soak(options, losses))


if __name__ == "__main__":
    main()
