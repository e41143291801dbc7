"""With `repeatable=True`, one seed gives the same batches, however the timing falls."""

import asyncio
import random
import time

import gymnasium as gym
import pytest
import torch

import headrace as hr
from tests.collecting import small
from tests.envs import Counter


def uneven():
    """CartPole, which now and then takes a moment longer. It travels by value."""

    class Uneven(gym.Wrapper):
        def step(self, action):
            if random.SystemRandom().random() < 0.03:
                time.sleep(0.005)
            return super().step(action)

    return lambda: Uneven(gym.make("CartPole-v1"))


def noisy():
    class Noisy(torch.nn.Linear):
        def forward(self, seen):
            return torch.distributions.Categorical(logits=super().forward(seen)).sample()

    with torch.random.fork_rng():
        torch.manual_seed(0)
        return Noisy(4, 2)


def limited(**options):
    return hr.ReplayBuffer(200, min_size=40, samples_per_insert=2, **options)


async def train(buffer, *, env=None, impatient=False, form=None, save_to=None, **options):
    """All batches of a learner whose weights, priorities and envs depend on each."""
    policy, batches = noisy(), []
    options = {"total_steps": 384, "random_steps": 32, "repeatable": True} | options
    async with small(env or uneven(), policy=policy, buffer=buffer, **options) as pipe:
        while True:
            try:
                batch = await pipe.sample(8, timeout=0 if impatient else None, **(form or {}))
            except hr.FinishedError:
                break
            except hr.StallError:
                await asyncio.sleep(0.001)
                continue
            batches.append(batch.set("steps", torch.full(batch.shape, (await pipe.stats()).steps)))
            policy.bias.data += batch["observation"].mean() * torch.tensor([1, -1])
            await pipe.update_policy(policy)
            if "priority_weight" in batch:
                await pipe.update_priority(batch["index"], batch["observation"][:, 0].abs())
            if len(batches) == 5:
                await pipe.set_attr("gravity", 20.0)
                if save_to:
                    await pipe.save(save_to)
        stats = await pipe.stats()
        assert stats.buffer.inserted == stats.steps >= 384
    return torch.cat(batches)


def assert_same(one, other):
    assert one.shape == other.shape
    assert (one == other).all()


@pytest.mark.parametrize(
    ("options", "form"),
    [
        ({"sampler": hr.Prioritized(), "shards": 2}, {"n_step": 3, "gamma": 0.9}),
        ({"shards": 5}, {"sequence_length": 12}),
        ({"sampler": hr.WithoutReplacement()}, {}),
    ],
    ids=["priorities", "sequences", "epochs"],
)
async def test_batches_repeat_though_envs_dawdle_and_samples_time_out(options, form):
    first = await train(limited(**options), form=form)
    assert_same(first, await train(limited(**options), form=form, impatient=True))
    assert len(first["policy_version"].unique()) > 3


async def test_another_seed_gives_other_batches():
    first, other = [await train(limited(), seed=seed) for seed in (0, 1)]
    assert not torch.equal(first["observation"][:8], other["observation"][:8])


async def test_batches_are_the_same_on_ray(ray_runtime):
    assert_same(await train(limited()), await train(limited(), runtime=ray_runtime))


async def test_a_vector_env_that_spends_steps_on_resets_repeats_and_loses_none():
    single = uneven()
    runs = [
        await train(limited(), env=lambda: gym.vector.SyncVectorEnv([single] * 2)) for _ in range(2)
    ]
    assert_same(*runs)


async def test_a_checkpoint_always_goes_on_alike_and_saving_changes_nothing(tmp_path):
    saving = [await train(limited(), save_to=tmp_path / name) for name in "ab"]
    assert_same(saving[0], await train(limited()))
    assert_same(*[await train(limited(), restore_from=tmp_path / name) for name in "ab"])


@pytest.mark.parametrize(("lag", "versions"), [(0, [0, 2, 4, 6]), (None, [0, 0, 2, 4])])
async def test_each_round_of_rollouts_has_one_version_however_often_weights_come(lag, versions):
    options = {"repeatable": True, "max_policy_lag": lag, "total_steps": 128}
    async with small(uneven(), policy=noisy(), **options) as pipe:
        seen = []
        async for rollout in pipe.rollouts():
            seen += rollout["policy_version"].unique().tolist()
            for _ in range(2):
                await pipe.update_policy({})
                await asyncio.sleep(0.002)
    assert seen == versions


async def test_a_round_is_collected_while_the_learner_works_on_the_one_before():
    async with small(buffer=hr.ReplayBuffer(99, samples_per_insert=9), repeatable=True) as pipe:
        await anext(pipe.batches(1))
        assert (await pipe.stats()).steps == 16
        assert await pipe.call("episode") == [16 // 3] * 4
        with pytest.raises(hr.StallError, match="only its calls move collection on"):
            await pipe.join(timeout=0)
        with pytest.raises(hr.OptionError, match="prefetch"):
            await anext(pipe.batches(1, prefetch=2))
        with pytest.raises(hr.OptionError, match="repeatable"):
            await pipe.scale(3)


async def test_envs_answer_while_paused_as_a_pause_lets_the_round_end():
    class Slow(Counter):
        def step(self, action):
            time.sleep(0.03)
            return super().step(action)

    async with small(Slow, repeatable=True) as pipe, asyncio.timeout(20):
        await pipe.pause()
        assert await pipe.call("episode") == [8 // 3] * 4


async def test_a_collector_that_fails_ends_the_run():
    class Failing(Counter):
        def step(self, action):
            raise RuntimeError("the motor overheated")

    async with small(Failing, buffer=limited(), repeatable=True) as pipe:
        with pytest.raises(hr.WorkerError, match=r"allows no restart.*overheated"):
            await pipe.sample(1)


@pytest.mark.parametrize(
    "options",
    [
        {"seed": None},
        {"inference": "central", "policy": noisy()},
        {"samples_per_insert": None},
        {"max_policy_lag": 1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_cannot_repeat_is_refused(options):
    given = dict(options)
    buffer = hr.ReplayBuffer(99, samples_per_insert=given.pop("samples_per_insert", 1))
    with pytest.raises(hr.OptionError, match=next(iter(options))):
        small(buffer=buffer, repeatable=True, **given)
