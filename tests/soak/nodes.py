"""The soak's last part: nodes come and vanish, and the pipeline scales, while a learner works."""

import asyncio
import collections
import itertools
import random

import numpy as np

import headrace as hr
from tests.cluster import add_second_node, kill_node, two_nodes
from tests.soak import learner
from tests.soak.audit import CAPACITY
from tests.soak.env import EPISODE, STAMPS, Signed

HANG = 240.0  # Seconds for one change.
SHARD_BITS = 1  # Of an index, for two shards.


class NodeAudit:
    """Every step that has been seen of each env, and the envs that may have lost some."""

    def __init__(self):
        self.steps = collections.defaultdict(set)
        self.shards = {}  # By env: the shard of its newest row.
        self.excused = collections.Counter()  # By env: the vanished nodes that it wrote to.

    async def read(self, pipe):
        held = set()
        async for rows in pipe.rows():
            learner.check_rows(rows)
            names, episodes, times = rows["observation"].numpy().T
            shards = rows["index"].numpy() & (1 << SHARD_BITS) - 1
            table = np.stack([names, episodes * EPISODE + times, shards], 1).tolist()
            for name, step, shard in table:
                assert (name, step) not in held, f"Env {name} has a row twice."
                held.add((name, step))
                self.steps[name].add(step)
                self.shards[name] = max(self.shards.get(name, (-1, -1)), (step, shard))

    def excuse(self, shards):
        self.excused.update(name for name, (_, shard) in self.shards.items() if shard in shards)

    def check(self):
        """An env's steps run from 0, with one gap at most for each node that had its newest."""
        for name, steps in self.steps.items():
            gaps = int((np.diff([-1, *sorted(steps)]) > 1).sum())
            assert gaps <= self.excused[name], f"Env {name} has lost rows that no lost node held."


class NodeSoak:
    def __init__(self, pipe, cluster, seed):
        self.pipe, self.cluster, self.chance = pipe, cluster, random.Random(seed)
        self.audit, self.vanished = NodeAudit(), set()

    async def keep_learning(self):
        while True:
            await learner.learn(self.pipe)
            await asyncio.sleep(learner.REST)

    async def settle(self):
        """Wait until all actors are on live nodes, and every env has had rows stored since."""
        while {actor.node for actor in (await self.pipe.stats()).actors} & self.vanished:
            await asyncio.sleep(0.2)
        names = await self.pipe.call("name")
        for _ in range(2):  # The first round's rows may have gone where they did before.
            before = {name: len(self.audit.steps[name]) for name in names}
            while any(len(self.audit.steps[name]) == before[name] for name in names):
                await asyncio.sleep(1)
                await self.audit.read(self.pipe)

    async def scale(self):
        await self.pipe.scale(self.chance.randint(2, 5))

    async def add_node(self):
        add_second_node(self.cluster)  # Ray allows it only on the main thread.

    async def lose_node(self):
        actors = (await self.pipe.stats()).actors
        victim = self.chance.choice([actor for actor in actors if actor.role == "shard"])
        self.audit.excuse({a.index for a in actors if (a.role, a.node) == ("shard", victim.node)})
        self.vanished.add(victim.node)
        kill_node(victim.pid)

    async def run(self, losses):
        changes = [self.add_node, self.scale, self.lose_node, self.scale]
        async with asyncio.TaskGroup() as group:
            learning = group.create_task(self.keep_learning())
            for change in itertools.chain(*[changes] * losses):
                async with asyncio.timeout(HANG):
                    await change()
                    await self.settle()
                found = sum(map(len, self.audit.steps.values()))
                print(f"{change.__name__}: {found:,} rows found", flush=True)
            learning.cancel()
        await self.pipe.pause()
        await self.audit.read(self.pipe)
        self.audit.check()
        print("passed")


async def soak(options, losses):
    with two_nodes() as cluster:
        pipeline = hr.Pipeline(
            Signed,
            policy=learner.Witness(),
            inference="central",
            buffer=hr.ReplayBuffer(
                CAPACITY, shards=2, sampler=hr.Prioritized(), samples_per_insert=2
            ),
            recording=hr.Recording(info_keys=list(STAMPS)),
            envs_per_collector=8,
            rollout_length=32,
            max_restarts=1_000_000,
            runtime=hr.Ray(
                shard_options={"resources": {"second": 1}},
                inference_options={"resources": {"first": 1}},
                direct_sampling=options.direct_sampling,
            ),
        )
        async with pipeline as pipe:
            await NodeSoak(pipe, cluster, options.seed).run(losses)
