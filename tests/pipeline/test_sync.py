"""A pipeline works from any thread and event loop, and with none."""

import asyncio
import concurrent.futures
import time

import pytest
import torch
import uvloop

import headrace as hr
from tests.collecting import collect, small, stamping, stamps
from tests.envs import Counter, assert_transitions


def blocking(**options):
    sizes = {"envs_per_collector": 2, "rollout_length": 8}
    return hr.sync.Pipeline(Counter, policy=stamping(), runtime=hr.Inline(), **sizes, **options)


def test_an_ordinary_loop_samples_and_updates(tmp_path):
    buffer = hr.sync.ReplayBuffer(999, sampler=hr.Prioritized(alpha=1, beta=1))
    with blocking(buffer=buffer, total_steps=96) as pipe:
        for _, batch in zip(range(3), pipe.batches(8), strict=False):
            assert_transitions(batch, 3)
            pipe.update_priority(batch["index"], torch.ones(8))
        assert pipe.update_policy(stamps(1)) == 1
        pipe.pause()
        pipe.resume()
        pipe.join()
        assert len(list(pipe.episodes())) == 32
        assert pipe.buffer.stats().size == buffer.stats().size == 96
        pipe.save(tmp_path / "run", extra={"step": torch.tensor(3)})
    with pytest.raises(hr.ClosedError):
        pipe.sample(1)
    with blocking(buffer=hr.ReplayBuffer(999), restore_from=tmp_path / "run") as pipe:
        assert pipe.restored_extra["step"] == 3
        assert pipe.weights()["module.first"].tolist() == [1] * 4


async def test_it_works_inside_a_running_loop_as_in_a_notebook():
    with blocking(max_policy_lag=0, total_steps=96) as pipe:
        for version, rollout in enumerate(pipe.rollouts()):
            assert (rollout["stamp"] == version).all()
            pipe.update_policy(stamps(version + 1))
    assert version == 2


def test_batches_are_prefetched_while_the_caller_computes():
    with blocking(buffer=hr.ReplayBuffer(999), total_steps=32) as pipe:
        batches = pipe.batches(8, prefetch=3)
        next(batches)
        while pipe.stats().buffer.sampled < 16:
            time.sleep(0.005)
        assert_transitions(next(batches), 3)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_either_kind_of_loop_runs_a_pipeline(run):
    assert_transitions(run(collect()), 3)


def test_a_pipeline_outlives_the_loop_that_started_it_and_serves_many_threads():
    pipe = small(policy=stamping(), buffer=hr.ReplayBuffer(999))

    async def learn():
        versions = []
        for _ in range(10):
            assert_transitions(await pipe.sample(8), 3)
            versions.append(await pipe.update_policy(stamps(1)))
        return versions

    asyncio.run(pipe.start())
    try:
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            results = pool.map(lambda run: run(learn()), [asyncio.run, uvloop.run] * 2)
            assert sorted(v for versions in results for v in versions) == list(range(1, 41))
    finally:
        uvloop.run(pipe.close())


def test_threads_that_share_rollouts_each_get_their_own():
    with blocking(total_steps=640) as pipe, concurrent.futures.ThreadPoolExecutor(3) as pool:

        async def take():
            return [rollout async for rollout in pipe.asynchronous.rollouts()]

        shares = pool.map(lambda _: asyncio.run(take()), range(3))
        rows = torch.cat([rollout for share in shares for rollout in share]).reshape(-1)
    assert len(rows) == len(rows["observation"].unique(dim=0)) == 640
    assert_transitions(rows, 3)
