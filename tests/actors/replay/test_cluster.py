"""Two Ray nodes, between which no data goes through shared memory."""

import asyncio
import contextlib
import os
import signal

import numpy as np
import psutil
import pytest
import torch

import headrace as hr
from headrace.actors.replay.remote import RemoteNode
from headrace.storage.sample.future import LaterRow
from tests.buffers import (
    all_rows,
    assert_distributed,
    assert_same,
    group,
    groups_in,
    numbered,
    rollout,
)
from tests.envs import assert_consecutive, assert_transitions
from tests.faults import (
    EPISODE,
    Constant,
    actor,
    assert_nothing_lost_or_repeated,
    counter,
    every_row,
    program,
    until,
)

SMALL = {"envs_per_collector": 4, "rollout_length": 8}
THERE = {"resources": {"second": 1}}

pytestmark = pytest.mark.timeout(400)


def _nodes_of(snapshot, role):
    return [actor.node for actor in snapshot.actors if actor.role == role]


async def _assert_drawn_in_proportion(buffer, weights):
    drawn = torch.cat([(await buffer.sample(2000))["x"] for _ in range(10)])
    assert_distributed(drawn.tolist(), dict(enumerate(weights.tolist())))


async def test_priorities_extend_and_checkpoints_cross_nodes(nodes, tmp_path):
    import ray

    sampler, priorities = hr.Prioritized(alpha=1, beta=1), torch.ones(40)
    async with hr.ReplayBuffer(64, shards=2, sampler=sampler, seed=0) as buffer:
        await buffer.extend({"x": torch.arange(40)})
        assert (await buffer.stats()).shard_sizes == (20, 20)
        assert buffer._service.client.remote == [1]
        await _assert_drawn_in_proportion(buffer, priorities)

        priorities[1::2] = 9  # Rows were dealt in turn, so the other node gets most of the mass.
        batch = await buffer.sample(2000)
        await buffer.update_priority(batch["index"], priorities[batch["x"]])
        await _assert_drawn_in_proportion(buffer, priorities)
        batch = await buffer.sample(256)
        assert torch.allclose(batch["priority_weight"], 1 / priorities[batch["x"]])

        await buffer.save(tmp_path / "saved")
        await buffer.clear()
        assert (await buffer.stats()).size == 0
        await buffer.restore(tmp_path / "saved")
        await _assert_drawn_in_proportion(buffer, priorities)

        @ray.remote(num_cpus=0, **THERE)
        def learn(buffer):
            async def work():
                seen = (await buffer.sample(2000))["x"].unique().tolist()
                await buffer.extend({"x": torch.arange(40, 50)})
                return seen

            return asyncio.run(work())

        assert await learn.remote(buffer) == list(range(40))
        assert (await every_row(buffer, tmp_path))["x"].sort()[0].tolist() == list(range(50))


def _ports(pid):
    return {c.laddr.port for c in psutil.Process(pid).net_connections() if c.status == "LISTEN"}


def _connections_to(port):
    return [c for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == port]


@pytest.mark.parametrize("direct", [False, True])
async def test_a_pass_without_replacement_covers_both_nodes(nodes, direct):
    options = {"sampler": hr.WithoutReplacement(), "runtime": hr.Ray(direct_sampling=direct)}
    async with hr.ReplayBuffer(64, shards=2, **options) as buffer:
        await buffer.extend({"x": torch.arange(64)})
        for _ in range(2):
            rows = torch.cat([(await buffer.sample(16))["x"] for _ in range(4)])
            assert rows.sort()[0].tolist() == list(range(64))
        # Ray has a port of its own in every actor.
        assert len(_ports(buffer._service.client.directory.places[1].actor.pid)) == 1 + direct


async def test_direct_samples_are_whole_and_the_callers_also_after_a_kill(nodes, caplog):
    pixels = torch.randint(256, (16, 128, 128), dtype=torch.uint8)
    runtime = hr.Ray(shard_options=THERE, direct_sampling=True)
    async with hr.ReplayBuffer(16, runtime=runtime) as buffer:
        await buffer.extend({"x": torch.arange(16), "pixels": pixels})
        for kill in (True, False):
            for batch in await asyncio.gather(*(buffer.sample(32) for _ in range(3))):
                assert torch.equal(batch["pixels"], pixels[batch["x"]])
                batch["pixels"].zero_()
            place = buffer._service.client.directory.places[0]
            assert _connections_to(place.port.number)
            if kill:
                psutil.Process(place.actor.pid).kill()
        assert place.restarts == 1
    assert not _connections_to(place.port.number)
    assert "Can't reach" not in caplog.text


def test_rows_are_read_rewritten_and_relabelled_across_nodes_without_await(nodes):
    class EvenRecent(hr.Sampler):
        """A user's own, which travels by value. It takes the even steps of what `Recent` would."""

        def masses(self, shard, rows):
            return recent.masses(shard, rows) & (shard.read("n", rows) % 2 == 0)

        def mass(self, shard):
            return self.masses(shard, np.array(shard.rows)).sum()

        def draw(self, shard, count, random):
            rows = np.array(shard.rows)
            return random.choice(rows[self.masses(shard, rows)], count)

    recent, written = hr.Recent(24), rollout(2, 0, 20, length=6)
    written["n"], written["state"] = torch.arange(40).view(2, 20), torch.zeros(2, 20).bfloat16()
    for part in (written, written["next"]):
        goal = part.pop("observation").float()
        part["observation"] = {"achieved_goal": goal, "desired_goal": goal * 0 - 1}
    with (
        hr.sync.ReplayBuffer(40, shards=2, sampler=EvenRecent(), seed=0, name="open") as owner,
        hr.sync.connect("open") as buffer,
    ):
        owner.extend(written)
        assert (buffer.stats().shard_sizes, buffer.asynchronous._service.client.remote) == (
            (20, 20),
            [1],
        )
        rows = torch.cat(list(buffer.rows(7)))
        index = rows["index"][rows["n"].argsort()]
        assert_same(buffer.get(index), written.reshape(40), but=["index", "policy_version"])
        newest = [n for n in range(0, 40, 2) if n % 20 >= 8]
        assert_distributed(buffer.sample(2000)["n"].tolist(), dict.fromkeys(newest, 1))

        form = {"sequence_length": 7, "boundary": "episode"}
        batch = buffer.sample(64, **form)
        mask = batch["collector", "mask"]
        assert set(batch["n"][:, 0].tolist()) == {12, 32}
        assert (mask.sum(1) == 6).all()
        assert_same(buffer.get(batch["index"], **form), batch)
        buffer.update(batch["index"], {"state": batch["state"] + 1})
        buffer.update(index[[0, 20, 20]], {"state": torch.tensor([2, 0, 2]).bfloat16()})
        assert owner.get(index)["state"].tolist() == ([2] + [0] * 11 + [1] * 6 + [0] * 2) * 2

        batch = buffer.sample(500, future=hr.Future(["n"]), keys=["n"])
        assert torch.equal(batch["future", "n"], batch["n"] + batch["future", "steps"][:, 0])
        assert torch.equal(batch["future", "n"] % 20 // 6, batch["n"] % 20 // 6)
        assert batch["future", "steps"].unique().tolist() == list(range(6))
        functions = lambda a, goal, _: (a - goal).sum(-1), lambda a, goal, _: (a == goal).all(-1)
        batch = buffer.sample(500, future=hr.Hindsight(*functions, share=1))
        assert torch.equal(batch["next", "reward"], -batch["future", "steps"].float())

        buffer.extend(written[:, :2])
        with pytest.raises(hr.EvictedError, match="4 of the rows"):
            buffer.get(index)
        assert len(buffer.get(index, missing="skip")) == 36


async def test_rows_that_another_node_wrote_as_independent_rule_out_n_steps_here(nodes):
    import ray

    @ray.remote(num_cpus=0, **THERE)
    def write(buffer, rows):
        async def extend():
            await buffer.extend(rows)

        asyncio.run(extend())

    rows = rollout(1, 0, 8).exclude("collector")
    async with hr.ReplayBuffer(64, shards=2) as buffer:
        await write.remote(buffer, rows[0])
        assert (await buffer.stats()).size == 8
        with pytest.raises(hr.OptionError, match="independent"):
            await buffer.sample(1, n_step=2, gamma=1.0)
        await buffer.clear()
        await write.remote(buffer, rows)
        assert len(await buffer.sample(1, n_step=2, gamma=1.0)) == 1


_DYING_LEARNER = """
    import os, signal, sys
    import headrace as hr
    from headrace.actors.replay.fifo import QueueReader

    QueueReader.settle = lambda *_, read: os.kill(os.getpid(), signal.SIGKILL)
    hr.sync.connect("queue", sys.argv[1]).sample(8)
"""


async def test_a_queue_across_nodes_loses_only_what_a_killed_learner_drew(nodes, tmp_path):
    here, fuse = os.getpid(), tmp_path / "fuse"

    class Fatal(LaterRow):
        """Kills a shard actor once, after it has claimed rows and before it can answer."""

        def derive(self, *arguments):
            with contextlib.suppress(FileNotFoundError):
                if os.getpid() != here:
                    fuse.unlink()
                    os.kill(os.getpid(), signal.SIGKILL)
            return super().derive(*arguments)

    class Deadly(hr.Future):
        def lookahead(self):
            return Fatal(self.keys, 1.0)

    async def write(first, end):
        for start in range(first, end, 8):
            ids = {"traj_ids": torch.arange(start, start + 8)}
            await buffer.extend(numbered(start, start + 8, collector=ids))

    async def take(count, **options):
        taken.extend((await buffer.sample(count, **options))["n"].tolist())

    taken = []
    async with hr.ReplayBuffer(32, shards=2, sampler=hr.Fifo(), name="queue") as buffer:
        writing = asyncio.create_task(write(0, 200))
        for turn in range(10**6):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout((0, 0.001, 0.004, 0.016, None)[turn % 5]):
                    await take(4)
            if len(taken) >= 176:
                break
        await writing
        assert buffer._service.client.remote == [1]
        fuse.touch()
        await take(8, future=Deadly(["n"]))
        assert not fuse.exists()

        await buffer.save(tmp_path / "saved")
        await take(4)
        del taken[-4:]
        await buffer.restore(tmp_path / "saved")
        assert sorted(taken + (await all_rows(buffer))["n"].tolist()) == list(range(200))
        with program(_DYING_LEARNER, nodes.address) as learner:
            assert await asyncio.to_thread(learner.wait) == -signal.SIGKILL, learner.stderr.read()
        await take(200 - 8 - len(taken), timeout=60)
        with pytest.raises(hr.StallError):
            await take(1, timeout=0)
    assert len(set(taken)) == len(taken) == 192


async def test_every_step_leaves_a_queue_once_though_a_shard_is_killed(nodes):
    buffer, batches = hr.ReplayBuffer(256, shards=2, sampler=hr.Fifo()), []
    async with hr.Pipeline(counter, buffer=buffer, total_steps=2048, **SMALL) as pipe:
        async for batch in pipe.batches(4, sequence_length=6, boundary="cross"):
            batches.append(batch[batch["collector", "mask"]])
            if len(batches) == 20:
                psutil.Process((await actor(pipe, "shard", 1)).pid).kill()
    assert sum(map(len, batches)) == 2048
    assert_nothing_lost_or_repeated(torch.cat(batches))


async def test_queues_weights_windows_and_the_rate_limit_cross_nodes(nodes, tmp_path):
    buffer = hr.ReplayBuffer(4096, shards=2, samples_per_insert=2)
    options = {"policy": Constant(), "inference": "central", "total_steps": 4096, **SMALL}
    runtime = hr.Ray(nodes.address, inference_options=THERE)
    async with hr.Pipeline(counter, buffer=buffer, runtime=runtime, **options) as pipe:
        here, there = runtime.nodes()
        snapshot = await pipe.stats()
        assert _nodes_of(snapshot, "collector") == _nodes_of(snapshot, "shard") == [here, there]
        assert _nodes_of(snapshot, "inference") == [there]
        for _ in range(16):
            assert_consecutive(await pipe.sample(16, sequence_length=4))
            counts = await buffer.stats()
            assert abs(counts.inserted - counts.sampled / 2) < 1024
        windows = await pipe.sample(64, n_step=3, gamma=0.5)
        spans = windows["next", "observation"][:, 2] - windows["observation"][:, 2]
        assert torch.equal(spans, windows["steps_to_next_obs"][:, 0])

        await pipe.update_policy({"action": torch.tensor(1)})
        psutil.Process((await actor(pipe, "shard", 1)).pid).kill()
        async for batch in pipe.batches(64):
            assert_transitions(batch, EPISODE)
        await pipe.join()
        rows = await every_row(buffer, tmp_path)
        assert (await buffer.stats()).shard_sizes == (2048, 2048)
    assert_nothing_lost_or_repeated(rows)
    assert torch.equal(rows["action"], rows["policy_version"])
    assert rows["observation"][rows["action"] == 1, 0].unique().numel() == 8


async def test_rollouts_come_from_another_node_and_the_users_cluster_stays(nodes):
    import ray

    runtime = hr.Ray(collector_options=THERE)
    async with hr.Pipeline([counter], total_steps=256, runtime=runtime, **SMALL) as pipe:
        rollouts = [rollout async for rollout in pipe.rollouts()]
        assert _nodes_of(await pipe.stats(), "collector") == runtime.nodes()[1:]
    assert_nothing_lost_or_repeated(torch.cat(rollouts, 1).reshape(256))
    assert sum(node["Alive"] for node in ray.nodes()) == 2
    assert await ray.remote(lambda: 1).remote() == 1


async def test_a_lost_node_costs_only_its_own_rows(nodes, caplog):
    buffer = hr.ReplayBuffer(100_000, shards=2, samples_per_insert=1)
    async with hr.Pipeline(counter, buffer=buffer, **SMALL) as pipe:
        here = hr.Ray().here()

        async def sizes():
            assert_consecutive(await pipe.sample(16, sequence_length=4))
            return (await buffer.stats()).shard_sizes

        async def filled():
            return min(await sizes()) > 1000

        async def placed_again():
            await sizes()
            return [actor.node for actor in (await pipe.stats()).actors] == [here] * 4

        await until(filled)
        before = await pipe.stats()
        await asyncio.to_thread(nodes.remove_node, *nodes.worker_nodes, allow_graceful=False)
        await until(placed_again)
        await until(filled)
        after = await pipe.stats()
    assert after.state == "running"
    assert after.buffer.shard_sizes[0] >= before.buffer.shard_sizes[0]
    assert after.buffer.inserted >= after.buffer.size + before.buffer.shard_sizes[1]
    assert "Shard 1 lost its machine" in caplog.text
    assert "Restarting collector 1" in caplog.text


async def test_batches_from_another_node_come_several_to_a_call_and_each_is_fair(
    nodes, monkeypatch
):
    draws, fetch = [], RemoteNode.fetch
    monkeypatch.setattr(RemoteNode, "fetch", lambda *call: draws.append(1) or fetch(*call))
    async with hr.ReplayBuffer(64, shards=2, seed=0) as buffer:
        await buffer.extend({"x": torch.arange(64)})
        batches = buffer.batches(50)
        drawn = torch.stack([(await anext(batches))["x"] for _ in range(200)])
        assert (await buffer.stats()).sampled == drawn.numel()
        await batches.aclose()
    assert len(draws) < 25
    assert_distributed(drawn.ravel().tolist(), dict.fromkeys(range(64), 1))
    assert all(len(batch.unique()) > 24 for batch in drawn)


async def test_a_batch_costs_one_call_to_a_node_however_many_shards_it_has(nodes, monkeypatch):
    asked, fetch = [], RemoteNode.fetch
    monkeypatch.setattr(RemoteNode, "fetch", lambda *call: asked.append(call[0]) or fetch(*call))
    async with hr.ReplayBuffer(64, shards=4, seed=0) as buffer:
        await buffer.extend({"x": torch.arange(64)})
        await buffer.sample(1)  # The first call loads the kernels.
        asked.clear()
        assert (await buffer.sample(4000))["x"].unique().tolist() == list(range(64))
    assert [len(node.shards) for node in asked] == [2]


@pytest.mark.parametrize("megabytes", [1, pytest.param(250, marks=pytest.mark.slow)])
async def test_weights_cross_nodes_both_ways(nodes, megabytes):
    import ray

    def model():
        module = torch.nn.Module()
        module.register_buffer("table", torch.zeros(megabytes << 19, dtype=torch.bfloat16))
        return module

    @ray.remote(num_cpus=0, **THERE)
    def double(buffer):
        copy, module = hr.sync.ReplayBuffer.wrap(buffer), model()
        pulled = copy.pull_policy(module, newer_than=0)
        module.table *= 2
        return pulled, copy.update_policy(module)

    async with hr.ReplayBuffer(8) as buffer:
        doubling, module = double.remote(buffer), model()
        await buffer.update_policy(module)
        module.table[[0, -1]] = 1.5
        await buffer.update_policy(module)
        assert await doubling == (1, 2)
        assert await buffer.pull_policy(module) == 2
    assert module.table[[0, 1, -1]].tolist() == [3, 0, 3]


_GENERATOR = """
    import sys, time
    import headrace as hr
    from tests.buffers import group

    queue = hr.sync.connect("groups", sys.argv[1])
    for name in (100, 101):  # One goes to each node.
        queue.extend(group(name, 0, 2, version=2).set("text", ["a", "bc"]))
    print(flush=True)
    time.sleep(600)
"""


@pytest.mark.slow
async def test_a_queue_across_nodes_keeps_episodes_whole_and_drops_a_killed_writers(nodes):
    def written(name, first, end, done, version):
        return group(name, first, end, done, version).set("text", ["x" * name] * (end - first))

    form = {"sequence_length": 3, "boundary": "episode", "timeout": 60}
    options = {"shards": 2, "sampler": hr.Fifo(), "max_staleness": 1, "name": "groups"}
    async with hr.ReplayBuffer(64, **options) as queue:
        for _ in range(3):
            await queue.update_policy({"w": torch.zeros(1)})
        with program(_GENERATOR, nodes.address) as generator:
            await asyncio.to_thread(generator.stdout.readline)
            assert ((await queue.stats()).shard_sizes, queue._service.client.remote) == (
                (2, 2),
                [1],
            )
            for first, end in ((0, 2), (2, 3)):
                for name in range(6):
                    await queue.extend(written(name, first, end, end == 3, name // 2))
            batch = await queue.sample(3, **form)
            taken = groups_in(batch)
            assert [len(texts[0]) for texts in batch["text"]] == [name for name, _ in taken]
            assert ((stats := await queue.stats()).stale, stats.dropped) == (6, 0)
            generator.kill()

        async def dropped():
            return (await queue.stats()).dropped == 4

        await until(dropped)
        await queue.finish()
        with pytest.raises(hr.FinishedError):
            await queue.extend(written(9, 0, 3, True, 2))
        taken += [found async for batch in queue.batches(3, **form) for found in groups_in(batch)]
    assert sorted(taken) == [(name, 3) for name in range(2, 6)]


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [hr.Prioritized(), hr.WithoutReplacement()], ids=repr)
async def test_the_fresh_rows_of_all_nodes_are_drawn_evenly(nodes, sampler):
    async with hr.ReplayBuffer(64, shards=2, sampler=sampler, max_staleness=0, seed=0) as buffer:
        versions = torch.tensor([1, 0, 1, 0, 1, 1, 0, -1] * 4)
        await buffer.extend(numbered(0, 32, policy_version=versions))
        for _ in range(2):
            await buffer.update_policy({"w": torch.zeros(1)})
        drawn = torch.cat([(await buffer.sample(100))["n"] for _ in range(20)])
        assert_distributed(drawn.tolist(), dict.fromkeys(versions.nonzero().ravel().tolist(), 1))
        await buffer.update_policy({"w": torch.zeros(1)})
        assert (await buffer.sample(100))["n"].unique().tolist() == [7, 15, 23, 31]
