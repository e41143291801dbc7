"""Learners in Ray tasks, in Ray actors and in other programs."""

import asyncio
import contextlib
import json
import pickle
import statistics

import psutil
import pytest
import torch

import headrace as hr
from tests.envs import assert_transitions
from tests.faults import EPISODE, counter, outputs, program, said

LEARNER = """
    import sys
    import headrace as hr
    import torch

    with hr.sync.connect(sys.argv[1]) as pipe:
        batch = pipe.sample(64)
        pipe.update_priority(batch["index"], torch.ones(64))
        print([pipe.update_policy({"bias": torch.tensor([7.0])}), batch["index"].tolist()])
        while sys.stdin.read(1):
            while True:
                pipe.update_priority(pipe.sample(64)["index"], torch.ones(64))
                pipe.update_policy({"bias": torch.tensor([7.0])})
                print("busy")
"""


def _policy():
    class Zero(torch.nn.Linear):
        def forward(self, observation):
            return torch.zeros(len(observation), dtype=torch.int64)

    return Zero(1, 1)


async def test_other_programs_learn_and_publish_and_may_exit_or_be_killed(ray_runtime, caplog):
    buffer = hr.ReplayBuffer(2048, sampler=hr.Prioritized())
    options = {"total_steps": 2048, "num_collectors": 1, "name": "many learners"}
    pipeline = hr.Pipeline(counter, policy=_policy(), buffer=buffer, runtime=ray_runtime, **options)
    with contextlib.ExitStack() as stack:
        async with pipeline as pipe:
            await pipe.join()
            caplog.clear()
            first, second = (stack.enter_context(program(LEARNER, "many learners")) for _ in "12")
            versions, batches = zip(*(json.loads(said(p)) for p in (first, second)), strict=True)
            assert sorted(versions) == [1, 2]
            assert batches[0] != batches[1]
            assert (await pipe.weights())["bias"] == 7

            print(file=first.stdin, flush=True)
            said(first)
            first.kill()
            first.wait()
            assert outputs(second) == ("", "")
            assert second.returncode == 0

            batch = await pipe.sample(64)
            assert_transitions(batch, EPISODE)
            await pipe.update_priority(batch["index"], torch.ones(64))
            assert await pipe.update_policy({"bias": torch.zeros(1)}) > 3
    assert not caplog.records


async def test_a_buffer_works_in_ray_tasks_and_actors(ray_runtime):
    import ray

    class Learner:
        async def learn(self, buffer):
            await buffer.extend({"x": torch.full((8,), -1)})
            batch = await buffer.sample(64)
            await buffer.close()
            return batch["index"].tolist()

    def task(buffer):
        index = asyncio.run(buffer.sample(64))["index"].tolist()
        return index, psutil.Process().pid, psutil.Process().num_fds()

    async with hr.ReplayBuffer(1024, seed=0, runtime=ray_runtime) as buffer:
        await buffer.extend({"x": torch.arange(512)})
        learner, sample = ray.remote(num_cpus=0)(Learner).remote(), ray.remote(task)
        learned = learner.learn.remote(buffer)
        results = [await sample.remote(buffer) for _ in range(30)]
        batches = [index for index, _, _ in results] + [await learned]
        batches.append((await buffer.sample(64))["index"].tolist())
        assert len(set(map(tuple, batches))) == 32
        assert (await buffer.stats()).size == 520
    busiest = statistics.mode(pid for _, pid, _ in results)
    counts = [count for _, pid, count in results if pid == busiest]
    assert counts[-1] - counts[1] < len(counts) - 2, "each task's copy stays open in its worker"


async def test_a_name_is_taken_only_while_its_buffer_is_open(ray_runtime):
    for value in (1, 2):
        async with hr.ReplayBuffer(8, name="rows", runtime=ray_runtime) as buffer:
            with pytest.raises(hr.OptionError, match="'rows' is taken"):
                await hr.ReplayBuffer(8, name="rows", runtime=ray_runtime).start()
            attached = await hr.connect("rows")
            await attached.extend({"x": torch.tensor([value])})
            assert (await buffer.sample(1))["x"] == value
        with pytest.raises(hr.ClosedError):
            await attached.sample(1)
        await attached.close()
    with pytest.raises(hr.OptionError, match="No running buffer or pipeline is named 'rows'"):
        await hr.connect("rows")


async def test_weights_cannot_be_published_to_a_closed_pipeline(ray_runtime):
    async with hr.Pipeline(counter, name="brief", num_collectors=1, runtime=ray_runtime) as owner:
        attached = await hr.connect("brief")
        assert await attached.update_policy({}) == 1
    async with attached:
        with pytest.raises(hr.ClosedError):
            await attached.update_policy({})
    assert (await owner.stats()).state == "closed"


def test_a_buffer_cannot_be_passed_on_before_it_is_started():
    with pytest.raises(hr.ClosedError, match="isn't started"):
        pickle.dumps(hr.ReplayBuffer(8))


def test_a_learner_whose_owner_is_killed_gets_closed_error_and_goes_on():
    owner = """
        import headrace as hr

        with hr.sync.ReplayBuffer(8, name="short-lived", runtime=hr.Ray("local")):
            print("started")
            input()
    """
    learner = """
        import headrace as hr

        with hr.sync.connect("short-lived") as buffer:
            print("attached")
            try:
                buffer.sample(1)
            except hr.ClosedError:
                print("closed")
        print("going on")
    """
    with program(owner) as first:
        said(first)
        with program(learner) as second:
            said(second)
            first.kill()
            assert outputs(second) == ("closed\ngoing on\n", "")
            assert second.returncode == 0
