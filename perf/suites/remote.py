"""Sampling pixel rows that another Ray node holds. Both nodes are on this machine."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, partial

import numpy as np
import ray

import headrace as hr
from headrace.actors.runtime.ray_host import keep_freed_memory
from headrace.actors.runtime.ray_runtime import BULKY_RESULTS
from perf import buffers, data
from perf.benchmark import Measure, Plan, Row, Target, check
from perf.timing import per_call

THERE = {"resources": {"other": 0.01}}


@ray.remote(num_cpus=0, enable_task_events=False)
class Sender:
    """Returns as many bytes as a batch has, with nothing to gather."""

    def __init__(self, nbytes: int) -> None:
        keep_freed_memory()
        self.array = np.ones(nbytes, np.uint8)

    async def send(self) -> np.ndarray:
        return self.array


def rows(plan: Plan, held: ExitStack) -> Iterator[Row]:
    work = data.pixel(plan)

    @cache
    def address() -> str:
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "object_store_memory": 500_000_000}
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        held.callback(cluster.shutdown)
        cluster.add_node(resources={"other": 1}, **node)
        ray.init(address=cluster.address, log_to_driver=False, logging_level="ERROR")
        held.callback(ray.shutdown)
        return cluster.address

    def headrace(direct: bool, stack: ExitStack) -> Measure:
        runtime = hr.Ray(address=address(), shard_options=THERE, direct_sampling=direct)
        return buffers.headrace_sample(work, stack, runtime=runtime)

    def bare_call(stack: ExitStack) -> Measure:
        address()
        nbytes = work.data.bytes() // work.rows * work.batch
        actor = Sender.options(runtime_env={"env_vars": BULKY_RESULTS}, **THERE).remote(nbytes)
        stack.callback(ray.kill, actor)
        check(len(ray.get(actor.send.remote())) == nbytes, "the bytes did not arrive")
        return per_call(lambda: ray.get(actor.send.remote()))

    def torchrl(where: str, stack: ExitStack) -> Measure:
        address()
        return buffers.torchrl_sample(work, where, stack, placement=THERE)

    yield Row(
        "remote-sample",
        "Sample 32 pixel rows from another Ray node",
        {
            "bare-ray-call": bare_call,
            "headrace-default": partial(headrace, False),
            "headrace-direct": partial(headrace, True),
            "torchrl-ray-default": partial(torchrl, "ray"),
            "torchrl-ray-gloo": partial(torchrl, "ray-gloo"),
        },
        [
            Target("speed", "torchrl-ray", 3, 6, subject="headrace-direct"),
            Target("speed", "torchrl-ray-default", 3, 6, subject="headrace-default"),
            Target("speed", "torchrl-ray", subject="headrace-default"),
            Target("cost", "bare", subject="headrace-default"),
        ],
        cluster="loopback",
        mode="full",
        stretch=2,
    )
