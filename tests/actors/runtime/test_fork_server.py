"""A private cluster's workers are forks, and behave as new processes would."""

import gc
import os
import resource
import socket
import subprocess
import sys

import psutil
import pytest

import headrace as hr
from headrace.actors.runtime import fork_server, ray_connection


class Probe:
    async def imported(self, name):
        return name in sys.modules

    async def state(self):
        import numpy as np
        import torch

        return {
            "draws": (np.random.random(), torch.rand(1).item()),
            "threads": torch.get_num_threads(),
            "collects garbage": gc.isenabled(),
            "sees a child's status": subprocess.call(["false"]) == 1,
            "leads its group": os.getpgrp() == os.getpid(),
            "parent": psutil.Process().parent().name(),
        }


@pytest.fixture
async def spawn(ray_runtime):
    actors = []

    async def spawn(**options):
        actors.append(await hr.Ray(collector_options=options).spawn("collector", Probe))
        return actors[-1]

    yield spawn
    for actor in actors:
        actor.kill()


async def test_forks_have_what_was_preloaded_and_share_no_random_numbers(ray_runtime, spawn):
    ray_runtime.preload("no_such_module", "torch", "numpy.random", "colorsys")
    actors = [await spawn(), await spawn()]
    assert await actors[1].call(Probe.imported, "colorsys")
    one, other = [await actor.call(Probe.state) for actor in actors]
    assert not {*one.pop("draws")} & {*other.pop("draws")}
    assert one.pop("parent") != "raylet"
    assert one.pop("threads") == int(os.environ.get("OMP_NUM_THREADS", 1))
    assert all(one.values()), one


async def test_the_server_outlives_a_sender_that_was_interrupted(spawn):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(ray_connection.private_cluster().folder / fork_server._SOCKET))
    for _ in range(2):
        assert (await (await spawn()).call(Probe.state))["parent"] != "raylet"


async def test_an_actor_with_several_cpus_is_a_new_process_with_as_many_threads(ray_runtime, spawn):
    if ray_connection.import_ray().cluster_resources()["CPU"] < 2:
        pytest.skip("needs two CPUs")
    ray_runtime.preload("torch")
    state = await (await spawn(num_cpus=2)).call(Probe.state)
    assert state["parent"] == "raylet"
    assert state["threads"] == int(os.environ.get("OMP_NUM_THREADS", 2))


@pytest.mark.slow
def test_workers_start_without_the_server_once_it_is_killed():
    with hr.Ray("local"):
        ray = ray_connection.import_ray()
        parent = ray.remote(max_calls=1)(lambda: os.getppid())
        server = psutil.Process(ray.get(parent.remote()))
        assert server.name() != "raylet"
        server.kill()
        psutil.wait_procs([server], timeout=60)
        parents = (psutil.Process(ray.get(parent.remote())).name() for _ in range(20))
        assert "raylet" in parents  # The first may be a fork that Ray had kept in reserve.


@pytest.mark.slow
def test_a_fork_may_open_as_many_files_as_ray_allows_its_workers():
    program = """
import resource as r, headrace as hr
r.setrlimit(r.RLIMIT_NOFILE, (512, r.getrlimit(r.RLIMIT_NOFILE)[1]))
with hr.Ray("local"):
    import ray
    print(ray.get(ray.remote(lambda: r.getrlimit(r.RLIMIT_NOFILE)[0]).remote()))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    assert result.stdout.split() == [str(min(hard, 65536))], result.stderr
