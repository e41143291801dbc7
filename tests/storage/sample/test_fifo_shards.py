"""A queue's room is that of all its shards."""

import pytest
import torch

import headrace as hr
from tests import envs
from tests.buffers import buffer, steps


@pytest.mark.parametrize("length", [80, 150, 10**6])
async def test_a_write_that_the_queue_has_room_for_never_waits(length):
    drawn, size = [], min(length, 150)
    async with buffer(401, shards=4, sampler=hr.Fifo()) as replay:
        for first in range(0, 12 * size, size):
            await replay.extend(steps(first, first + size, length=length), timeout=0)
            if (await replay.stats()).size + size > 401:
                drawn.append(await replay.sample(size, n_step=2, gamma=1.0, timeout=0))
        drawn.append(await replay.sample((await replay.stats()).size, n_step=2, gamma=1.0))
    rows = torch.cat(drawn)
    seen, ahead = rows["observation"], rows["next", "observation"] - rows["observation"]
    assert sorted((seen[:, 1] * length + seen[:, 2]).tolist()) == list(range(12 * size))
    assert torch.equal(ahead[:, 2], rows["steps_to_next_obs"].flatten())


async def test_a_batch_that_cannot_fit_is_the_learners_error_even_before_the_first_write():
    options = {"envs_per_collector": 2, "rollout_length": 32, "runtime": hr.Inline()}
    async with hr.Pipeline(envs.Counter, buffer=buffer(256, sampler=hr.Fifo()), **options) as run:
        with pytest.raises(hr.OptionError, match="has 64 rows here and a batch 256"):
            await run.sample(256)
        assert len(await run.sample(8)) == 8


async def test_one_env_fills_whole_batches_that_no_one_shard_could_hold():
    options = {"envs_per_collector": 1, "rollout_length": 64, "total_steps": 64 * 22}
    replay = buffer(400, shards=4, sampler=hr.Fifo())
    pipeline = hr.Pipeline(
        lambda: envs.Counter(1000), buffer=replay, runtime=hr.Inline(), **options
    )
    async with pipeline:
        assert [len(batch) async for batch in pipeline.batches(256, timeout=60)] == [256] * 5 + [
            128
        ]
