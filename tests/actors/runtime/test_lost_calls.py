"""A pipeline on two nodes notices no request or reply that Ray loses."""

import pytest
import torch

import headrace as hr
from tests.cluster import two_nodes
from tests.envs import assert_consecutive
from tests.faults import DEADLINE, Constant, assert_nothing_lost_or_repeated, counter, every_row
from tests.lossy import losing, losing_in_actors

STEPS = 1024
THERE = {"resources": {"second": 1}}

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400), pytest.mark.usefixtures("nodes")]


@pytest.fixture(scope="module")
def nodes():
    with two_nodes() as cluster:
        yield cluster


@pytest.fixture(params=["request", "reply"])
def losses(request, tmp_path):
    """Gives, for each call that has been lost so far, its caller's pid and its method."""
    log = tmp_path / "losses"
    with losing(request.param, log), losing_in_actors(request.param, log):
        yield lambda: {tuple(line.split()) for line in log.read_text().splitlines()}


async def test_lost_calls_cost_no_row_and_no_restart(losses, tmp_path, caplog):
    buffer = hr.ReplayBuffer(2 * STEPS, shards=2, sampler=hr.Prioritized(), samples_per_insert=1)
    options = {"envs_per_collector": 4, "rollout_length": 8, "total_steps": STEPS}
    options |= {"policy": Constant(), "inference": "central"}
    runtime = hr.Ray(inference_options=THERE)
    async with hr.Pipeline(counter, buffer=buffer, runtime=runtime, **options) as pipe:
        assert_consecutive(await pipe.sample(4, sequence_length=4, timeout=DEADLINE))
        assert await pipe.update_policy({"action": torch.tensor(1)}) == 1
        await pipe.pause()
        await pipe.resume()
        async for batch in pipe.batches(32, timeout=DEADLINE):
            await pipe.update_priority(batch["index"], torch.ones(32))
        await pipe.join()
        rows, stats = await every_row(buffer, tmp_path), await pipe.stats()
    assert_nothing_lost_or_repeated(rows)
    assert (len(rows), stats.steps, stats.restarts) == (STEPS, STEPS, 0)
    assert torch.equal(rows["action"], rows["policy_version"])
    assert rows["observation"][rows["action"] == 1, 0].unique().numel() == 8
    assert [line for line in caplog.messages if " has waited " not in line] == []
    assert {"pull", "release"} <= {method for _, method in losses()}
    assert len({pid for pid, _ in losses()}) >= 4


async def test_lost_calls_repeat_no_write_and_skip_no_row_of_a_pass(losses, tmp_path):
    async with hr.ReplayBuffer(128, shards=2, sampler=hr.WithoutReplacement()) as buffer:
        for rows in torch.arange(64).split(8):
            await buffer.extend({"x": rows})
        for _ in range(2):
            drawn = torch.cat([(await buffer.sample(8))["x"] for _ in range(8)])
            assert drawn.sort()[0].tolist() == list(range(64))
            assert (await buffer.stats()).shard_sizes == (32, 32)
            await buffer.save(tmp_path / "saved")
            await buffer.clear()
            await buffer.restore(tmp_path / "saved")
    assert losses()
