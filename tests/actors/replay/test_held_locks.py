"""While a stopped process holds a ring's lock, every call ends, or waits and says for what."""

import asyncio
import contextlib
import threading

import pytest
import torch

import headrace as hr
from headrace.actors.runtime import deadline
from headrace.storage.columns.fixed import HostRecord
from tests.buffers import buffer, held, rollout
from tests.faults import until


@contextlib.contextmanager
def _stopped_in(ring):
    """A lock belongs to a thread, so one that stands still with it is as a stopped process."""
    taken, go = threading.Event(), threading.Event()

    def hold():
        ring.lock()
        ring.set_dirty(True)
        taken.set()
        go.wait(60)
        ring.set_dirty(False)
        ring.unlock()

    (thread := threading.Thread(target=hold, daemon=True)).start()
    taken.wait()
    try:
        yield
        assert thread.is_alive()
    finally:
        go.set()
        thread.join()


@pytest.fixture
async def replay():
    async with buffer(200, shards=2, sampler=hr.Prioritized(1.0, 1.0)) as replay:
        await replay.extend(rollout(2, 0, 40, length=20))
        yield replay


async def test_a_write_keeps_its_timeout_and_reaches_no_shard(replay):
    with _stopped_in(replay._service.client.rings[1]):
        for timeout in (0, 0.1):
            with pytest.raises(hr.StallError, match=r"shard 1's lock.*stopped"):
                await replay.extend(rollout(2, 40, 50, length=20), timeout=timeout)
        assert (await replay.stats()).shard_sizes == (40, 40)
    await replay.extend(rollout(2, 40, 50, length=20), timeout=0)
    assert len(await held(replay, sequence_length=10)) == 2 * (11 + 11 + 1)


async def test_samples_go_on(replay):
    with _stopped_in(replay._service.client.rings[1]):
        for form in ({}, {"n_step": 3, "gamma": 0.5}, {"sequence_length": 4}):
            assert len(await replay.sample(64, timeout=0, **form)) == 64


async def test_sequences_that_few_rows_start_come_or_keep_their_timeout(replay):
    with _stopped_in(replay._service.client.rings[1]), contextlib.suppress(hr.StallError):
        assert len(await replay.sample(64, sequence_length=20, timeout=0.1)) == 64
    assert len(await replay.sample(64, sequence_length=20, timeout=0)) == 64


@pytest.mark.parametrize("call", ["update_priority", "clear", "save", "restore"])
async def test_a_call_with_no_timeout_logs_why_it_waits_and_then_ends(
    call, replay, tmp_path, monkeypatch, caplog
):
    await replay.save(tmp_path / "saved")
    arguments = {"update_priority": ((await held(replay))["index"], torch.ones(80)), "clear": ()}
    monkeypatch.setattr(deadline, "FIRST_REPORT", 0.01)
    with _stopped_in(replay._service.client.rings[1]):
        task = asyncio.ensure_future(
            getattr(replay, call)(*arguments.get(call, [tmp_path / "saved"]))
        )
        await until(lambda: "shard 1's lock" in caplog.text)
        assert not task.done()
    await task
    assert (await replay.stats()).size == (0 if call == "clear" else 80)


@pytest.mark.parametrize("call", ["extend", "save"])
async def test_a_call_that_is_cancelled_meanwhile_leaves_nothing(call, replay, tmp_path):
    argument = rollout(2, 40, 50) if call == "extend" else tmp_path / "saved"
    with _stopped_in(replay._service.client.rings[1]), pytest.raises(TimeoutError):
        await asyncio.wait_for(getattr(replay, call)(argument), 0.05)
    await replay.extend(rollout(2, 40, 240, length=20), timeout=5)
    assert (await replay.stats()).inserted == 480
    assert not list(tmp_path.iterdir())


async def test_closing_ends_the_calls_that_wait(replay):
    with _stopped_in(replay._service.client.rings[1]):
        calls = (
            replay.extend(rollout(2, 40, 50)),
            replay.update_priority([1], [1.0]),
            replay.clear(),
        )
        waiting = asyncio.gather(*calls, return_exceptions=True)
        await asyncio.sleep(0.05)
        await replay.close()
        assert [type(result) for result in await waiting] == [hr.ClosedError] * 3


async def test_an_update_that_stops_halfway_is_never_seen_and_others_finish_it(replay, monkeypatch):
    before = await replay.get([1, 3])
    apply, stopped, die = HostRecord.apply, threading.Event(), threading.Event()

    def halfway(record, slots):
        apply(record, slots[:1])
        stopped.set()
        die.wait(60)
        raise InterruptedError

    monkeypatch.setattr(HostRecord, "apply", halfway)
    data = {"action": torch.full([2], 7), "observation": before["observation"] * 0 + 7}
    updating = asyncio.ensure_future(asyncio.to_thread(asyncio.run, replay.update([1, 3], data)))
    await until(stopped.is_set)
    for read in (replay.get([1], timeout=0), replay.sample(64, timeout=0)):
        with pytest.raises(hr.StallError, match="shard 1's lock"):
            await read
    monkeypatch.undo()
    die.set()
    with pytest.raises(InterruptedError):
        await updating
    assert ((await replay.get([1, 3])).select("action", "observation") == 7).all()
