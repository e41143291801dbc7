"""The processor time of a pipeline with nothing to do, over all processes, Ray's included."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import ray

import headrace as hr
from perf import machine
from perf.benchmark import Measure, Plan, Row, Target, check
from perf.collectors import start_pipeline
from perf.envs import CARTPOLE
from perf.timing import wait

# Ray refills its pool of spare workers after actors start or end.
SETTLE = 2.0
# Two collectors, a shard and the storage owner of the machine's shared memory.
ACTORS = 4


def _load(seconds: float) -> float:
    before, start = machine.processor_seconds(), time.perf_counter()
    time.sleep(seconds)
    after = machine.processor_seconds()
    used = sum(total - before.get(pid, 0) for pid, total in after.items())
    # The kernel counts in ticks of 10 ms, and pyperf takes no zeros.
    return max(used, 0.001) / (time.perf_counter() - start)


@ray.remote(num_cpus=0)
class Empty:
    async def start(self) -> None:
        pass


def _ray(actors: int, stack: ExitStack) -> Measure:
    """Ray with actors that do nothing. Each worker process has timers of Ray's own."""
    handles = [Empty.remote() for _ in range(actors)]
    for handle in handles:
        stack.callback(ray.kill, handle)
    ray.get([handle.start.remote() for handle in handles])
    time.sleep(SETTLE)
    return _load


def _headrace(paused: bool, stack: ExitStack) -> Measure:
    limit = None if paused else 1.0
    buffer = hr.ReplayBuffer(100_000, samples_per_insert=limit)
    pipeline = start_pipeline(CARTPOLE, stack, buffer=buffer)
    wait(pipeline.sample(256))
    if paused:
        wait(pipeline.pause())
    time.sleep(SETTLE)
    check(machine.ray_actors() >= ACTORS, "the baseline has more actors than the pipeline")
    steps = wait(pipeline.stats()).steps

    def measure(seconds: float) -> float:
        load = _load(seconds)
        check(wait(pipeline.stats()).steps == steps, "the pipeline is not idle")
        return load

    return measure


def rows(plan: Plan, held: ExitStack) -> Iterator[Row]:
    states = {"headrace-paused": True, "headrace-rate-limited": False}
    yield Row(
        "idle-cpu",
        "Processor load of an idle pipeline",
        {"ray-alone": partial(_ray, 0), "ray-empty-actors": partial(_ray, ACTORS)}
        | {name: partial(_headrace, paused) for name, paused in states.items()},
        [Target("excess", "ray-empty-actors", 0.05, subject=name) for name in states]
        + [Target("excess", "ray-alone", subject=name) for name in states],
        unit="core",
        mode="full",
        stretch=10,
        rounds=3,
        interleave=False,
    )
