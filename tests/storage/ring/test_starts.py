"""Prioritized sequences, after a learner has lowered the priorities of their first rows alone."""

import random

import pytest
import torch

import headrace as hr
from headrace.storage.ring.priorities import Priorities, StartIndex
from tests.buffers import assert_distributed, buffer, held, rollout
from tests.envs import assert_consecutive

EPISODE = 20


@pytest.fixture
def work(monkeypatch):
    """Counts the rows that are drawn or weighed, and the rows of each index that is built."""
    counts = {"rows": 0}

    def count(kind, name, rows):
        method = getattr(kind, name)

        def counted(self, *arguments):
            counts["rows"] += rows(self, *arguments)
            return method(self, *arguments)

        monkeypatch.setattr(kind, name, counted)

    count(hr.Prioritized, "draw_from", lambda _, rings, count, seed: count)
    count(hr.Prioritized, "masses", lambda _, shard, rows: len(rows))
    count(StartIndex, "build", lambda index, length, cross: index._ring.size)
    return counts


def _steps(batch):
    """The env and the step's number, of each row or of each sequence's first."""
    seen = batch["observation"].reshape(len(batch), -1, 3)[:, 0]
    return list(zip(seen[:, 0].tolist(), (seen[:, 1] * EPISODE + seen[:, 2]).tolist(), strict=True))


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize(("length", "boundary"), [(8, "strict"), (20, "strict"), (30, "cross")])
async def test_they_keep_their_exact_distribution_while_rows_come_and_go(
    length, boundary, shards, tmp_path
):
    form, choose = {"sequence_length": length, "boundary": boundary}, random.Random(0).choice
    priorities, written = {}, 0
    async with buffer(200, shards=shards, sampler=hr.Prioritized(1.0)) as replay:
        for turn, count in enumerate([70, 1, 13, 45, 7, 150, 0, 29]):
            rows = rollout(2, written, written + count, length=EPISODE)
            if count:
                await replay.extend(rows.set("priority", torch.full(rows.shape, 1000.0)))
                written += count
            else:
                await replay.save(tmp_path / "saved")
                await replay.restore(tmp_path / "saved")
            if turn == 6:  # No sequence spans the restore.
                restored_at = written
            await replay.save(tmp_path / "listed")
            async with buffer(200, shards=shards) as listing:
                await listing.restore(tmp_path / "listed")
                starts = _steps(await held(listing, **form))
            if turn > 6:
                assert not [n for _, n in starts if n < restored_at < n + length]

            # R2D2's updates, until no start has its first priority left.
            priorities = {start: priorities.get(start) if count else None for start in starts}
            while None in priorities.values():
                batch = await replay.sample(256, **form)
                priorities |= {start: choose([1.0, 2.0, 4.0]) for start in set(_steps(batch))}
                await replay.update_priority(batch["index"], [priorities[s] for s in _steps(batch)])

            batch = await replay.sample(40 * len(starts), beta=1.0, **form)
            if len(starts) > 1:
                assert_distributed(_steps(batch), priorities)
            weights = [min(priorities.values()) / priorities[start] for start in _steps(batch)]
            assert batch["priority_weight"][:, 0].tolist() == pytest.approx(weights)


async def _train(replay, length, batches, size=64):
    for _ in range(batches):
        batch = await replay.sample(size, sequence_length=length)
        await replay.update_priority(batch["index"], torch.full([size], 1e-6))
    return batch


@pytest.mark.parametrize("other", [None, 8, 16], ids=["alone", "and shorter", "and longer"])
@pytest.mark.parametrize("shards", [1, 2])
async def test_a_batch_draws_few_rows_in_vain(other, shards, work):
    """`other` is the length of sequences that are sampled in between, and get no updates."""
    async with buffer(20_000, shards=shards, sampler=hr.Prioritized(0.9)) as replay:
        await replay.extend(rollout(4, 0, 5000, length=EPISODE))
        await _train(replay, 12, 6, size=8192)
        for turn, first in enumerate(range(5000, 5250, 10)):
            work["rows"] *= turn >= 5
            await replay.extend(rollout(4, first, first + 10, length=EPISODE))
            assert_consecutive(await _train(replay, 12, 1))
            await replay.sample(64, sequence_length=other)
    assert work["rows"] < 4 * 2 * 64 * 21


async def test_rows_that_start_no_sequence_keep_their_priority_for_other_samples():
    async with buffer(EPISODE, sampler=hr.Prioritized(1.0)) as replay:
        await replay.extend(rollout(1, 0, EPISODE, length=EPISODE))
        await _train(replay, 16, 4)
        assert Priorities.of(replay._service.client.rings[0]).starts.length == 16
        for form, last in [({}, 19), ({"sequence_length": 8}, 12), ({"sequence_length": 14}, 6)]:
            drawn = _steps(await replay.sample(1000, **form))
            assert_distributed(drawn, {(0, number): 1 for number in range(5, last + 1)})
