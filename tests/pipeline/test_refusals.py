"""A call that raises names the cause, and changes nothing."""

import contextlib
import re
import threading
from functools import partial

import pytest
import torch

import headrace as hr
from headrace.actors.runtime import runtime
from tests.buffers import (
    assert_same,
    buffer,
    each_sampler,
    fill_memory,
    frames,
    held,
    numbered,
    rollout,
)
from tests.envs import Counter, assert_consecutive


def _failing(batch):
    return batch if len(batch) != 999 else 1 / 0


FAILED_SAMPLES = {
    "no such sequence": {"batch_size": 256, "sequence_length": 400, "timeout": 0.02},
    "a poll for one": {"batch_size": 256, "sequence_length": 400, "timeout": 0},
    "past the limit": {"batch_size": 10**12},
    "a missing key": {"batch_size": 10**4, "keys": ["absent"]},
    "no reward": {"batch_size": 10**4, "n_step": 2, "gamma": 0.5},
    "the transform raises": {"batch_size": 999},
}


@each_sampler
@pytest.mark.parametrize("failure", FAILED_SAMPLES)
async def test_a_sample_that_fails_leaves_the_rate_limit_as_it_was(failure, sampler):
    async with buffer(10**4, sampler=sampler, samples_per_insert=1, transform=_failing) as replay:
        await replay.extend(numbered(0, 100))
        await replay.sample(32)
        for _ in range(3):
            with pytest.raises((hr.HeadraceError, ZeroDivisionError)):
                await replay.sample(**FAILED_SAMPLES[failure])
        with contextlib.suppress(hr.StallError):
            for _ in range(50):
                await replay.extend(numbered(0, 100), timeout=0)
        stats = await replay.stats()
    assert stats.sampled == 32
    assert stats.inserted == (200 if failure == "a poll for one" else 100)  # A poll lets one in.


async def test_a_sample_that_fails_takes_no_row_from_its_pass():
    async with buffer(2000, sampler=hr.WithoutReplacement(), transform=_failing) as replay:
        await replay.extend(numbered(0, 2000))
        first = await replay.sample(500)
        for options in FAILED_SAMPLES.values():
            with pytest.raises((hr.HeadraceError, ZeroDivisionError)):
                await replay.sample(**options)
        assert torch.cat([first, await replay.sample(1500)])["n"].unique().numel() == 2000


@pytest.mark.parametrize("shards", [1, 3])
async def test_a_write_that_a_compact_buffer_has_no_room_for_is_not_half_written(
    shards, monkeypatch
):
    episodes = torch.stack([frames(1000, length=1000, env=env) for env in range(shards)])
    unshared = episodes[:, 10:].clone()
    for key in ("observation", ("next", "observation")):  # Only the last shard's share refuses.
        unshared[key][-1, 1:].random_()
    async with buffer(1000 * shards, shards=shards, frame_stack=4) as replay:
        await replay.extend(episodes[:, :10])
        fill_memory(monkeypatch)
        before, rows = await replay.stats(), await held(replay)
        with pytest.raises(hr.CapacityError, match="compact"):
            await replay.extend(unshared)
        assert (await replay.stats()).inserted == before.inserted
        assert_same(await held(replay), rows)
        await replay.extend(episodes[:, 10:20])
        assert_consecutive(await replay.sample(8, sequence_length=20, timeout=0))


@pytest.mark.parametrize(
    "options",
    [{"compact": True}, {"store_keys": ["absent"]}, {"sampler": hr.Prioritized()}],
    ids=["no observation", "no such key", "a NaN priority"],
)
async def test_a_first_write_that_is_refused_fixes_no_schema(options):
    async with buffer(100, **options) as replay:
        with pytest.raises(hr.SchemaError):
            await replay.extend(numbered(0, 4, priority=torch.full([4], torch.nan)))
        assert (await replay.stats()).nbytes == 0
        await replay.extend(rollout(1, 0, 4).set("absent", torch.zeros(1, 4)))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
async def test_complex_numbers_that_would_be_cut_are_refused():
    async with buffer(10) as replay:
        with pytest.raises(hr.SchemaError, match=r"'x'.*complex32"):
            await replay.extend({"x": torch.zeros(4, dtype=torch.complex32)})
        await replay.extend({("next", "reward"): torch.full([4, 1], 1j)})
        with pytest.raises(hr.SchemaError, match="complex64 rewards"):
            await replay.sample(1, gamma=0.5)
        assert (await replay.sample(1))["next", "reward"] == 1j


@pytest.mark.parametrize(
    "call",
    [
        "sample(4, seq_len=3)",
        "sample()",
        "sample(4, 3)",
        "batches()",
        "batches(4, seq_len=3)",
        "update_priority([0])",
        "extend({}, counted=False)",
        "close(1)",
    ],
)
def test_a_wrong_call_is_named_as_its_user_wrote_it(call):
    name = call.partition("(")[0]
    with hr.sync.ReplayBuffer(10, runtime=hr.Inline()) as replay, pytest.raises(TypeError) as error:
        eval(call, {name: getattr(replay, name)})
    assert re.match(rf"(ReplayBuffer\.)?{name}\(\)", str(error.value))


async def test_a_policy_that_cannot_be_copied_is_refused_inline_too():
    policy = torch.nn.Linear(1, 1)
    policy.lock = threading.Lock()
    with pytest.raises(hr.OptionError, match=r"The policy can't be copied.*factory"):
        await hr.Pipeline(Counter, policy=policy, runtime=hr.Inline()).start()


def test_a_transform_may_use_another_buffer_without_await():
    def with_demonstrations(batch):
        return torch.cat([batch, demonstrations.sample(2)])

    options, batches = {"runtime": hr.Inline()}, []
    demonstrations = hr.sync.ReplayBuffer(10, **options).start()
    replay = hr.sync.ReplayBuffer(10, transform=with_demonstrations, **options).start()
    demonstrations.extend(numbered(7, 8))
    replay.extend(numbered(0, 1))
    thread = threading.Thread(target=lambda: batches.append(replay.sample(1)), daemon=True)
    thread.start()
    thread.join(30)
    assert [batch["n"].tolist() for batch in batches] == [[0, 7, 7]]
    demonstrations.close()
    replay.close()


@pytest.mark.parametrize("option", ["shards", "num_collectors"])
async def test_more_processes_than_memory_can_hold_are_refused(option, monkeypatch):
    monkeypatch.setattr(runtime, "free_memory", lambda: 100 << 20)
    monkeypatch.setattr(hr.Ray, "joins_cluster", False)
    make = partial(hr.ReplayBuffer, 10) if option == "shards" else partial(hr.Pipeline, Counter)
    with pytest.raises(hr.CapacityError, match=f"{option}=3 needs over .* Use fewer"):
        await make(**{option: 3}).start()


async def test_the_indices_that_many_lost_shards_use_up_restore_where_they_fit(tmp_path):
    async with buffer(64, shards=8) as replay, buffer(64) as single:
        await replay.extend(numbered(0, 8))
        replay._service.client.rings[0].clear(512 << 40)
        await replay.save(tmp_path / "saved")
        await replay.restore(tmp_path / "saved")
        assert (await replay.sample(32))["index"].min() >= 2**52
        with pytest.raises(hr.CheckpointError, match="Restore it into shards=8"):
            await single.restore(tmp_path / "saved")
