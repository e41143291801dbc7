"""Two Ray nodes, of which the second stands still or is lost."""

import asyncio
import contextlib

import psutil
import pytest
import torch

import headrace as hr
from headrace.actors.replay import remote
from tests.buffers import rollout
from tests.cluster import add_second_node
from tests.faults import Constant, counter, every_row, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


@contextlib.contextmanager
def _stopped(pid):
    (process := psutil.Process(pid)).suspend()
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


def _remote_shard_stopped(buffer):
    assert buffer._service.client.remote == [1]
    return _stopped(buffer._service.client.directory.places[1].actor.pid)


async def _lose_the_second_node(nodes, buffer):
    """A machine takes its shard with it. By itself, an actor outlives its raylet by a moment."""
    shard = psutil.Process(buffer._service.client.directory.places[1].actor.pid)
    await asyncio.to_thread(nodes.remove_node, *nodes.worker_nodes, allow_graceful=False)
    with contextlib.suppress(psutil.NoSuchProcess):
        shard.kill()


async def _placed_again(buffer):
    async def local():
        await buffer.stats()
        return not buffer._service.client.remote

    await until(local)


def _rows(first, end):
    return {"x": torch.arange(first, end)}


async def test_timeouts_are_kept_while_a_remote_shard_is_stopped(nodes, monkeypatch):
    monkeypatch.setattr(remote, "_ANSWER", 1000.0)  # So only the timeout can end a wait.
    async with hr.ReplayBuffer(2000, shards=2, sampler=hr.Prioritized(), seed=0) as buffer:
        await buffer.extend(_rows(0, 1000))
        with _remote_shard_stopped(buffer):
            for call in (
                lambda: buffer.sample(64, timeout=0.2),
                lambda: buffer.sample(64, timeout=0),
                lambda: buffer.sample(64, sequence_length=1, timeout=0.2),
                lambda: anext(buffer.batches(64, timeout=0.2)),
                lambda: buffer.extend(_rows(1000, 1100), timeout=0.2),
            ):
                with pytest.raises(hr.StallError, match=r"shards \[1\] to answer"):
                    await call()
            stats = await buffer.stats()
            assert (stats.inserted, stats.sampled) == (1000, 0)
        await buffer.extend(_rows(1000, 1100))
        assert (await buffer.sample(50_000))["x"].unique().tolist() == list(range(1100))
        assert (await buffer.stats()).size == 1100


async def test_a_pass_loses_no_row_while_a_remote_shard_is_stopped(nodes, monkeypatch):
    async with hr.ReplayBuffer(400, shards=2, sampler=hr.WithoutReplacement(), seed=0) as buffer:
        await buffer.extend(_rows(0, 400))
        drawn = [await buffer.sample(40)]
        with _remote_shard_stopped(buffer):
            with pytest.raises(hr.StallError):
                await buffer.sample(40, timeout=0.2)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(buffer.sample(40), 0.2)
            monkeypatch.setattr(remote, "_ANSWER", 0.5)
            drawn += [await buffer.sample(40) for _ in range(4)]  # This node's rows go first.
            with pytest.raises(hr.StallError, match=r"shards \[1\] to answer"):
                await buffer.sample(40, timeout=1)
            monkeypatch.undo()
        drawn += [await buffer.sample(40) for _ in range(5)]
    assert torch.cat(drawn)["x"].sort().values.tolist() == list(range(400))


async def test_a_queue_loses_and_repeats_no_row_while_a_remote_shard_is_stopped(nodes):
    async with hr.ReplayBuffer(1000, shards=2, sampler=hr.Fifo()) as buffer:
        await buffer.extend(_rows(0, 400))
        drawn = [await buffer.sample(40)]
        await buffer.stats()  # The claim is settled by now.
        with _remote_shard_stopped(buffer):
            for timeout in (0, 0.2):
                with contextlib.suppress(hr.StallError):
                    drawn.append(await buffer.sample(40, timeout=timeout))
            with contextlib.suppress(TimeoutError):
                drawn.append(await asyncio.wait_for(buffer.sample(40), 0.2))
        drawn += [await buffer.sample(40, timeout=60) for _ in range(10 - len(drawn))]
        assert (await buffer.stats()).size == 0
    assert torch.cat(drawn)["x"].sort().values.tolist() == list(range(400))


async def test_rows_are_read_and_rewritten_by_index_around_a_stop(nodes):
    async with hr.ReplayBuffer(400, shards=2, sampler=hr.Recent(100), seed=0) as buffer:
        await buffer.extend(rollout(2, 0, 100, length=10).set("state", torch.zeros(2, 100)))
        form = {"sequence_length": 12, "boundary": "episode", "future": hr.Future(["observation"])}
        batch = await buffer.sample(500, **form)
        assert len(batch["index"][:, 0].unique()) == 10
        mask, index = batch["collector", "mask"], batch["index"]
        with _remote_shard_stopped(buffer):
            with pytest.raises(hr.StallError, match=r"shards \[1\] to answer"):
                await buffer.get(index, timeout=0.2)
            state = {"state": batch["next", "reward"][..., 0]}
            updating = asyncio.ensure_future(
                buffer.update(index, state, boundary="episode", mask=mask)
            )
            listing = buffer.rows(1000)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(listing), 0.2)
        await updating
        again = await buffer.get(index, **form)
        assert torch.equal(again["observation"], batch["observation"])
        assert torch.equal(again["state"], state["state"])
        assert torch.equal(again["future", "observation"][..., :2], batch["observation"][..., :2])
        rows = await anext(listing)
    assert len(rows["index"].unique()) == 200
    assert torch.equal(
        rows["state"], rows["next", "reward"][:, 0] * (rows["observation"][:, 1] >= 5)
    )


async def test_a_save_and_a_restore_just_after_a_nodes_loss_use_every_shard(nodes, tmp_path):
    async def meanings(buffer):
        batch = await buffer.sample(50_000)
        return dict(zip(batch["index"].tolist(), batch["x"].tolist(), strict=True))

    async with hr.ReplayBuffer(2000, shards=2, seed=0) as buffer:
        await buffer.extend(_rows(0, 1000))
        await _lose_the_second_node(nodes, buffer)
        await buffer.save(tmp_path / "survivors")
        await _placed_again(buffer)
        await buffer.extend(_rows(1000, 1400))
        await buffer.save(tmp_path / "later")
        first = await meanings(buffer)
        await buffer.restore(tmp_path / "survivors")
        assert sorted((await meanings(buffer)).values()) == list(range(0, 1000, 2))

    add_second_node(nodes)
    async with hr.ReplayBuffer(2000, shards=2, seed=0) as buffer:
        await buffer.restore(tmp_path / "later")
        assert buffer._service.client.remote == [1]
        second = await meanings(buffer)
        assert sorted(second.values()) == sorted(first.values())
        await _lose_the_second_node(nodes, buffer)
        await buffer.restore(tmp_path / "later")
        await _placed_again(buffer)
        await buffer.extend(_rows(5000, 5600))
        third = await meanings(buffer)
        assert sorted(third.values()) == sorted(first.values()) + list(range(5000, 5600))
        assert len(await every_row(buffer, tmp_path)) == 1500
    assert len(first | second | third) == len(first) + len(second) + len(third)


async def test_a_stopped_agent_holds_up_no_other_nodes_weights_and_is_replaced(nodes):
    if len(nodes.worker_nodes) < 2:
        add_second_node(nodes)
    options = {"envs_per_collector": 1, "rollout_length": 4, "num_collectors": 3}
    buffer = hr.ReplayBuffer(60, samples_per_insert=1)
    async with hr.Pipeline(counter, policy=Constant(), buffer=buffer, **options) as pipe:
        agents = pipe._service.agents.by_node
        assert len(agents) == 3

        async def acting_on(version, envs):
            batch = await pipe.sample(60)
            return len(batch["observation"][batch["policy_version"] == version, 0].unique()) >= envs

        await until(lambda: acting_on(0, 3))
        stopped = next(each for each in agents.values() if each._actor)
        with _stopped(stopped._actor.pid):
            for version in (1, 2):
                await pipe.update_policy({"action": torch.tensor(1)})
                await until(lambda version=version: acting_on(version, 2))
            assert stopped in agents.values()
            await until(lambda: acting_on(2, 3))
            assert stopped not in agents.values()
