"""Actors that don't fit make an autoscaler add nodes. With none, the shortfall is an error."""

import asyncio

import psutil
import pytest

import headrace as hr
from headrace.actors.runtime import ray_private
from tests.cluster import add_second_node, autoscaling, kill_node, two_nodes
from tests.faults import DEADLINE, actor, assert_nothing_lost_or_repeated, counter, every_row, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SEAT = {"resources": {"seat": 1}}
ON_HEAD = {"resources": {"node:__internal_head__": 0.001}}
SMALL = {"envs_per_collector": 2, "rollout_length": 8}
IDLE = 5.0


def live_nodes():
    import ray

    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}


async def with_collectors(pipe, running, pending):
    """The running collectors, once there are so many, and so many that are pending."""

    async def counted():
        stats = await pipe.stats()
        collectors = [each for each in stats.actors if each.role == "collector"]
        return (len(collectors), len(stats.pending)) == (running, pending) and collectors

    return await until(counted)


async def learn_to_the_end(pipe):
    while (await pipe.stats()).state != "finished":
        await asyncio.gather(pipe.sample(256, timeout=1), return_exceptions=True)


async def test_a_pipeline_follows_its_autoscaler_up_and_down(caplog, tmp_path):
    buffer = hr.ReplayBuffer(4096, samples_per_insert=1)
    runtime = hr.Ray(collector_options=SEAT, shard_options=ON_HEAD)
    options = {"num_collectors": 3, "total_steps": 2048, "runtime": runtime, **SMALL}
    with autoscaling(version=1, workers=1, idle_seconds=IDLE):
        async with hr.Pipeline(counter, buffer=buffer, **options) as pipe:
            collectors = await with_collectors(pipe, 2, 1)
            assert (await pipe.stats()).pending == (hr.PendingActor("collector", 2, {"seat": 1}),)
            assert [each.index for each in collectors] == [0, 1]
            assert len({each.node for each in collectors}) == 2
            assert "Collector 2 is pending: no node has 1 seat free" in caplog.text
            await pipe.sample(256)

            await pipe.scale(1)
            assert not (await pipe.stats()).pending
            for _ in range(2):  # The retired collector's last rollouts are then stored.
                await pipe.sample(256)
            await until(lambda: len(live_nodes()) == 1)

            await pipe.scale(2)
            await with_collectors(pipe, 2, 0)
            await learn_to_the_end(pipe)
            rows, stats = await every_row(buffer, tmp_path), await pipe.stats()
    assert_nothing_lost_or_repeated(rows)
    assert (len(rows), stats.steps, stats.restarts) == (2048, 2048, 0)


async def test_a_node_with_rows_is_never_idle_and_one_that_vanishes_is_replaced():
    with autoscaling(version=2, workers=1, idle_seconds=IDLE):
        import ray

        assert ray_private.room_for({}).autoscales

        @ray.remote(num_cpus=0, resources={"shelf": 1})
        class Holder:
            def node(self):
                return ray.get_runtime_context().get_node_id()

        # The shard reserves nothing, so only its being there can keep its node.
        node = await (holder := Holder.remote()).node.remote()
        async with hr.ReplayBuffer(100) as buffer:
            ray.kill(holder)
            await buffer.extend({"x": list(range(50))})
            assert buffer._service.client.directory.places[0].node == node
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(until(lambda: node not in live_nodes()), 3 * IDLE)
            assert (await buffer.sample(1000))["x"].unique().tolist() == list(range(50))

        runtime = hr.Ray(shard_options={"resources": {"shelf": 1}}, collector_options=SEAT)
        buffer = hr.ReplayBuffer(4096, samples_per_insert=1)
        options = {"num_collectors": 2, "total_steps": 1024, "runtime": runtime, **SMALL}
        async with hr.Pipeline(counter, buffer=buffer, **options) as pipe:
            await with_collectors(pipe, 2, 0)
            await pipe.sample(64)
            shard = next(each for each in (await pipe.stats()).actors if each.role == "shard")
            kill_node(shard.pid)
            await asyncio.wait_for(learn_to_the_end(pipe), 240)
            stats = await pipe.stats()
    assert stats.steps == 1024
    assert 0 < stats.buffer.size < 1024
    assert shard.node not in {each.node for each in stats.actors}


async def test_with_no_autoscaler_a_shortfall_is_refused_unless_nodes_are_awaited():
    there = {"resources": {"second": 100}}
    with two_nodes() as nodes:
        options = {"num_collectors": 1, **SMALL}
        async with hr.Pipeline(counter, runtime=hr.Ray(collector_options=there), **options) as pipe:
            with pytest.raises(hr.OptionError, match=r"no room for collector 1.*wait_for_nodes"):
                await pipe.scale(2)
            with pytest.raises(hr.OptionError, match="no room for evaluator"):
                await pipe.evaluate()
            assert not ray_private.room_for({}).autoscales
            await with_collectors(pipe, 1, 0)
            await anext(pipe.rollouts())

        runtime = hr.Ray(collector_options=there, wait_for_nodes=True)
        async with hr.Pipeline(counter, runtime=runtime, **options) as pipe:
            await pipe.scale(2)
            await with_collectors(pipe, 1, 1)
            add_second_node(nodes)
            await with_collectors(pipe, 2, 0)
            assert len(set(await pipe.call("name"))) == 4


async def test_a_killed_shard_returns_to_its_rows_though_a_pending_collector_took_its_room():
    reserving = {"collector_options": {"num_cpus": 1}, "shard_options": {"num_cpus": 1}}
    runtime = hr.Ray("local", init_options={"num_cpus": 2}, wait_for_nodes=True, **reserving)
    buffer = hr.ReplayBuffer(4096, samples_per_insert=1)
    async with hr.Pipeline(counter, buffer=buffer, runtime=runtime, **SMALL) as pipe:
        await with_collectors(pipe, 1, 1)
        first = await pipe.sample(16)
        psutil.Process((await actor(pipe, "shard")).pid).kill()
        await with_collectors(pipe, 2, 0)
        for _ in range(4):
            await pipe.sample(64)
        assert (await pipe.get(first["index"]))["observation"].equal(first["observation"])


async def test_scaling_down_makes_room_for_a_shard_that_has_lost_its_node():
    half = {"resources": {"second": 50}}
    runtime = hr.Ray(collector_options=half, shard_options=half, wait_for_nodes=True)
    buffer = hr.ReplayBuffer(4096, samples_per_insert=1)
    options = {"num_collectors": 3, "total_steps": 1024, "runtime": runtime, **SMALL}
    with two_nodes() as nodes:
        async with hr.Pipeline(counter, buffer=buffer, **options) as pipe:
            add_second_node(nodes)
            await with_collectors(pipe, 3, 0)
            await pipe.sample(64)
            kill_node((await actor(pipe, "shard")).pid)
            await with_collectors(pipe, 2, 2)
            await asyncio.wait_for(pipe.scale(1), DEADLINE)
            await with_collectors(pipe, 1, 0)
            await learn_to_the_end(pipe)
            assert (await pipe.stats()).steps == 1024


async def test_room_that_is_free_only_in_parts_on_several_nodes_is_a_shortfall():
    with two_nodes():
        runtime = hr.Ray(collector_options={"num_cpus": 2})
        pipe = hr.Pipeline(counter, num_collectors=1, runtime=runtime)
        with pytest.raises(hr.OptionError, match="asks for 2 CPU, and 1 is free on the node"):
            await asyncio.wait_for(pipe.start(), DEADLINE)


async def test_a_hung_collectors_successor_waits_for_the_room_that_it_held():
    runtime = hr.Ray("local", init_options={"num_cpus": 1}, collector_options={"num_cpus": 1})
    options = {"num_collectors": 1, "step_timeout": 3, "runtime": runtime, **SMALL}
    async with hr.Pipeline(counter, **options) as pipe:
        first = (await anext(rollouts := pipe.rollouts()))["observation"][0, 0, 0]
        psutil.Process((await actor(pipe, "collector")).pid).suspend()
        while (await anext(rollouts))["observation"][0, 0, 0] == first:
            pass
        assert (await pipe.stats()).restarts >= 1
