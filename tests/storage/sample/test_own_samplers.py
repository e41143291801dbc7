"""`hr.Recent`, and samplers that users write."""

import asyncio

import numpy as np
import pytest
import torch

import headrace as hr
from tests.buffers import assert_distributed, buffer, each_ring, numbered, rollout  # noqa: F401


class ByNumber(hr.Sampler):
    """Each row in proportion to its stored `n`."""

    def masses(self, shard, rows):
        return shard.read("n", rows).astype(float)

    def mass(self, shard):
        return self.masses(shard, shard.rows).sum()

    def draw(self, shard, count, random):
        weights = self.masses(shard, shard.rows)
        return random.choice(shard.rows, count, p=weights / weights.sum())


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("written", [6, 90])
async def test_recent_is_uniform_over_the_newest_rows(shards, written):
    async with buffer(60, shards=shards, sampler=hr.Recent(12)) as replay:
        await replay.extend(numbered(0, min(written, 45)))
        await replay.extend(numbered(45, max(written, 45)))
        drawn = (await replay.sample(3000))["n"].tolist()
        assert_distributed(drawn, dict.fromkeys(range(written)[-12:], 1))


async def test_recent_sequences_start_among_the_newest_rows():
    async with buffer(200, shards=2, sampler=hr.Recent(12)) as replay:
        await replay.extend(rollout(2, 0, 50))
        seen = (await replay.sample(2000, sequence_length=4))["observation"]
        starts = {(env, 0, time): 1 for env in range(2) for time in (44, 45, 46)}
        assert_distributed(list(map(tuple, seen[:, 0].tolist())), starts)
        with pytest.raises(hr.StallError, match="7"):
            await replay.sample(1, sequence_length=7, timeout=0)


async def test_a_users_sampler_decides_the_odds_across_shards_and_windows():
    async with buffer(40, shards=2, sampler=ByNumber()) as replay:
        await replay.extend(rollout(2, 0, 10).set("n", torch.arange(20).view(2, 10)))
        assert_distributed((await replay.sample(5000))["n"].tolist(), {n: n for n in range(1, 20)})
        starts = (await replay.sample(5000, sequence_length=8))["n"][:, 0]
        assert_distributed(starts.tolist(), {n: n for n in (1, 2, 10, 11, 12)})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"mass": lambda *_: float("nan")}, "Mine.mass must give one finite number"),
        ({"mass": lambda *_: np.ones(2)}, "Mine.mass must give one finite number"),
        ({"draw": lambda *_: [0]}, r"Mine.draw must give 4 integers.*int64 \[1\]"),
        ({"draw": lambda *_: [0.5] * 4}, "float64"),
        ({"draw": lambda *_: [0, 1, 2, 99]}, "from 0 to 99"),
        ({"draw": lambda _, shard, *__: shard.read("m", shard.rows)}, "'m'"),
        ({"mass": lambda *_: "8"}, "Mine.mass must give one finite number"),
        ({"mass": lambda _, shard: shard.read("n", [7, 8])}, "shard.rows.*from 7 to 8"),
        ({"mass": lambda _, shard: shard.read("n", np.ones(8, bool))}, r"bool \[8\]"),
    ],
)
async def test_a_samplers_mistake_is_named(mistake, message):
    async with buffer(8, sampler=type("Mine", (ByNumber,), mistake)()) as replay:
        await replay.extend(numbered(0, 8))
        with pytest.raises(hr.HeadraceError, match=message):
            await replay.sample(4)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [(np.nan, "nan"), (np.inf, "inf"), (-1, "-1"), ([1.0], r"float64 \[\d+, 1\]"), ("1", "U1")],
)
async def test_wrong_masses_are_named(wrong, message):
    class Mine(hr.Sampler):
        mass, draw = hr.Uniform.mass, hr.Uniform.draw

        def masses(self, shard, rows):
            return np.array([wrong] * len(rows))

    async with buffer(3000, sampler=Mine()) as replay:
        await replay.extend(rollout(1, 0, 3000, length=100))
        with pytest.raises(hr.OptionError, match=f"Mine.masses must give.*{message}"):
            await replay.sample(8, sequence_length=100, boundary="episode")


async def test_a_sampler_never_reads_a_newer_row_for_one_that_is_evicted_meanwhile():
    writes, seen = [numbered(8, 12)], []

    class Overtaken(hr.Uniform):
        def mass(self, shard):
            if writes:
                asyncio.run(replay.extend(writes.pop()))  # The first sample runs in a thread.
            seen.append((list(shard.rows), shard.read("n").tolist()))
            return 1

    async with buffer(8, sampler=Overtaken()) as replay:
        await replay.extend(numbered(0, 8))
        await replay.sample(4)
    assert seen == [([*range(4, 12)], [*range(4, 12)])]
