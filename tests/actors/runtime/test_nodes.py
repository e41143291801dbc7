"""A node that is short of memory, or lost, is named as the cause."""

import asyncio

import psutil
import pytest
import torch

import headrace as hr
from headrace.actors.runtime.failure import ActorLostError
from headrace.storage.shm import machine
from tests.faults import until

pytestmark = pytest.mark.slow


def test_a_buffer_that_would_wake_rays_memory_monitor_is_refused():
    # The monitor looks once an hour here, so the test holds whatever else uses this machine.
    settings = {"memory_monitor_refresh_ms": 3_600_000, "memory_usage_threshold": 0.001}
    runtime = hr.Ray("local", init_options={"_system_config": settings})
    with hr.sync.ReplayBuffer(10_000_000, runtime=runtime) as buffer:
        assert machine.free_memory() > 500e6
        with pytest.raises(hr.CapacityError, match="Ray's memory monitor"):
            buffer.extend({"x": torch.ones(4)})


async def test_the_memory_monitor_is_named_when_it_kills_an_actor():
    settings = {"memory_monitor_refresh_ms": 100, "memory_usage_threshold": 0.001}
    async with hr.Ray("local", init_options={"_system_config": settings}) as runtime:
        with pytest.raises(ActorLostError, match="Ray's memory monitor killed it"):
            await (await runtime.spawn("agent", asyncio.Event)).call(asyncio.Event.wait)


async def test_with_no_live_node_placing_an_actor_names_the_lost_one():
    settings = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}
    async with hr.Ray("local", init_options={"_system_config": settings}) as runtime:
        import ray

        here = runtime.here()
        next(p for p in psutil.Process().children(recursive=True) if p.name() == "raylet").kill()
        await until(lambda: not any(node["Alive"] for node in ray.nodes()))
        with pytest.raises(hr.WorkerError, match=f"node, {here[:8]}, is lost"):
            await runtime.spawn("collector", object)
