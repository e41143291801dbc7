"""Sampling rows that other Ray nodes hold. All the nodes are on this machine."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial

import numpy as np
import ray

import headrace as hr
from headrace.actors.runtime.ray_host import keep_freed_memory
from headrace.actors.runtime.ray_runtime import BULKY_RESULTS
from perf import buffers, data
from perf.benchmark import Measure, Plan, Row, Target, check
from perf.stand_ins import Distant
from perf.timing import per_await, per_call, wait

THERE = {"resources": {"other": 0.01}}
BULKY = {"runtime_env": {"env_vars": BULKY_RESULTS}}  # As Headrace gives its shards.
FAR_NODES, DELAY = 4, 0.001


@ray.remote(num_cpus=0, enable_task_events=False)
class Sender:
    """Returns as many bytes as a batch has, with nothing to gather."""

    def __init__(self, nbytes: int) -> None:
        keep_freed_memory()
        self.array = np.ones(nbytes, np.uint8)

    async def send(self) -> np.ndarray:
        return self.array


def _batches(buffer: "hr.ReplayBuffer", work: data.Workload, stack: ExitStack) -> Measure:
    stream = buffer.batches(work.batch)
    stack.callback(stream.close)
    data.check_draws(lambda: wait(anext(stream)), work.data, work.batch)
    timed = per_await(stream.__anext__)

    def measure(seconds: float) -> float:
        timed(seconds / 4)  # Uses up what was drawn during the others' turns.
        return timed(seconds)

    return measure


def rows(plan: Plan, held: ExitStack) -> Iterator[Row]:
    work = data.pixel(plan)

    @cache
    def address(others: int = 1) -> str:
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "object_store_memory": 500_000_000}
        head = {"include_dashboard": False, "num_cpus": 0}  # So that shards go to the others.
        cluster = Cluster(initialize_head=True, head_node_args=node | head)
        held.callback(cluster.shutdown)
        for _ in range(others):
            cluster.add_node(resources={"other": 1}, **node)
        ray.init(address=cluster.address, log_to_driver=False, logging_level="ERROR")
        held.callback(ray.shutdown)
        return cluster.address

    @cache
    def filled(direct: bool) -> "hr.ReplayBuffer":
        runtime = hr.Ray(address=address(), shard_options=THERE, direct_sampling=direct)
        return buffers.fill_headrace(held, work.data, runtime=runtime)

    def headrace(direct: bool, stack: ExitStack) -> Measure:
        sample = partial(filled(direct).sample, work.batch)
        data.check_draws(lambda: wait(sample()), work.data, work.batch)
        return per_await(sample)

    def bare_call(stack: ExitStack) -> Measure:
        address()
        nbytes = work.data.bytes() // work.rows * work.batch
        actor = Sender.options(**BULKY, **THERE).remote(nbytes)
        stack.callback(ray.kill, actor)
        check(len(ray.get(actor.send.remote())) == nbytes, "the bytes did not arrive")
        return per_call(lambda: ray.get(actor.send.remote()))

    def torchrl(where: str, stack: ExitStack) -> Measure:
        address()
        return buffers.torchrl_sample(work, where, stack, placement=THERE | BULKY)

    yield Row(
        "remote-sample",
        "Sample 32 pixel rows from another Ray node",
        {
            "bare-ray-call": bare_call,
            "headrace-default": partial(headrace, False),
            "headrace-batches": lambda stack: _batches(filled(False), work, stack),
            "headrace-direct": partial(headrace, True),
            "torchrl-ray-default": partial(torchrl, "ray"),
            "torchrl-ray-gloo": partial(torchrl, "ray-gloo"),
        },
        [
            Target("speed", "torchrl-ray", 3, 6, subject="headrace-direct"),
            Target("speed", "torchrl-ray", 3, 6, subject="headrace-default"),
            Target("speed", "torchrl-ray", 3, 6, subject="headrace-batches"),
            Target("cost", "bare", subject="headrace-default"),
        ],
        cluster="loopback",
        mode="full",
        stretch=2,
    )

    vector = replace(data.vector(plan), rows=plan.size(100_000, 20_000))

    @cache
    def spread() -> "hr.ReplayBuffer":
        runtime = Distant(address(FAR_NODES), delay=DELAY)
        buffer = buffers.fill_headrace(held, vector.data, shards=FAR_NODES, runtime=runtime)
        nodes = {place.node for place in buffer._service.client.directory.places} - {runtime.here()}
        check(len(nodes) == FAR_NODES, f"the rows are on {len(nodes)} other nodes")
        return buffer

    yield Row(
        "remote-batches",
        f"256 vector rows from {FAR_NODES} other nodes, each call delayed by 1 ms, batches",
        {
            "headrace": lambda stack: _batches(spread(), vector, stack),
            "headrace-sample": lambda _: per_await(partial(spread().sample, vector.batch)),
        },
        [Target("value", must=1 / 500), Target("speed", "headrace-sample")],
        unit="rate",
        cluster="loopback",
        mode="full",
        stretch=6,
    )
