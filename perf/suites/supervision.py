"""The driver's processor time while it supervises a large cluster of stand-in collectors."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import headrace as hr
from perf import stand_ins
from perf.benchmark import Measure, Plan, Row, Target, check
from perf.timing import wait

NODES = 16
PROCESSES = 2


def _driver(plan: Plan, count: int, stack: ExitStack) -> Measure:
    collectors = plan.size(count, count // 50)
    spawn = partial(hr.Ray("local").spawn, "agent", stand_ins.Machine)
    machines = tuple(wait(spawn()) for _ in range(PROCESSES))
    for machine in machines:
        stack.callback(machine.kill)
    pipeline = hr.sync.Pipeline(
        "CartPole-v1",
        buffer=hr.ReplayBuffer(1000, shards=NODES),
        num_collectors=collectors,
        runtime=stand_ins.StandIns("local", machines=machines, count=NODES),
    )
    pipe = stack.enter_context(pipeline)
    while pipe.stats().steps < 8 * collectors * stand_ins.STEPS:
        time.sleep(0.5)

    def measure(seconds: float) -> float:
        steps, start, used = pipe.stats().steps, time.perf_counter(), time.process_time()
        time.sleep(seconds)
        load = (time.process_time() - used) / (took := time.perf_counter() - start)
        stats = pipe.stats()
        reports = (stats.steps - steps) / stand_ins.STEPS / collectors / took
        enough = plan.mode == "smoke" or reports > 2
        check(enough, f"each collector reported only {reports:.1f} times a second")
        check(not stats.restarts, "an actor was restarted")
        return load

    return measure


def rows(plan: Plan, held: ExitStack) -> Iterator[Row]:
    yield Row(
        "supervision-cpu",
        f"The driver's load, by number of stand-in collectors on {NODES} nodes",
        {f"headrace-{count:04}": partial(_driver, plan, count) for count in (100, 1000)},
        [
            Target("value", must=0.1, subject="headrace-1000"),
            Target("cost", "headrace-0100", subject="headrace-1000"),
        ],
        unit="core",
        mode="full",
        stretch=50,
        rounds=2,
        interleave=False,
    )
