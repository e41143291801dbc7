"""`rollouts()`, `max_policy_lag`, and rollouts that repeat for a seed."""

import asyncio
import os
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import LazyStackedTensorDict
from tensordict.nn import TensorDictModule
from torchrl.modules import ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import headrace as hr
from headrace import rollouts
from headrace.storage.recycling import Recycler
from tests.collecting import both_inferences, collect, parity, small, stamping, stamps
from tests.envs import Counter, assert_consecutive, assert_transitions
from tests.faults import until


def actor():
    return ProbabilisticActor(
        TensorDictModule(torch.nn.Linear(4, 2), ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )


async def test_dense_rollouts_are_the_caller_s_to_keep_and_end_with_the_budget():
    async with small(lambda: Counter(1000), num_collectors=1, total_steps=150) as pipe:
        rollouts = [rollout async for rollout in pipe.rollouts()]
        await pipe.join()
        assert (await pipe.stats()).steps == 160
    assert {rollout.batch_size for rollout in rollouts} == {(2, 8)}
    assert rollouts[0]["observation"].is_contiguous()
    assert_transitions(torch.cat(rollouts, 1), 1000)
    assert torch.cat(rollouts, 1)["observation"][0, :, 2].tolist() == list(range(80))


@pytest.mark.parametrize("lag", [None, 9])
async def test_a_lazy_rollout_is_lent_unchanged_until_the_next(lag):
    kept = []
    async with small(lambda: Counter(1000), total_steps=192, max_policy_lag=lag) as pipe:
        async for rollout in pipe.rollouts(lazy=True):
            assert isinstance(rollout, LazyStackedTensorDict)
            assert rollout.batch_size == (2 if lag is None else 4, 8)
            kept.append(rollout.to_tensordict())
            await pipe.stats()
            assert (rollout == kept[-1]).all()
        await pipe.join()
    assert_consecutive(torch.cat(kept))
    assert len(torch.cat(kept)["observation"].reshape(-1, 3).unique(dim=0)) == 192


async def test_cancelled_waits_lose_no_rollout():
    async with small(lambda: Counter(1000), num_collectors=1, total_steps=320) as pipe:
        stream, times = pipe.rollouts(), []
        while len(times) < 160:
            waiting = asyncio.ensure_future(anext(stream))
            for _ in range(len(times) // 8 % 3):
                await asyncio.sleep(0)
            waiting.cancel()
            await asyncio.wait([waiting])
            rollout = await anext(stream) if waiting.cancelled() else waiting.result()
            times += rollout["observation"][0, :, 2].tolist()
    assert times == list(range(160))


async def test_large_rollouts_come_once_to_callers_that_compete_and_cancel(monkeypatch):
    copied, times = rollouts.copied, []
    copying, go_on = threading.Semaphore(0), threading.Event()

    def slowly(*arguments):
        copying.release()
        assert go_on.wait(60), "the copy blocked the loop"
        return copied(*arguments)

    async def take_all():
        async for rollout in pipe.rollouts():
            times.extend(rollout["observation"][0, :, 2].tolist())

    monkeypatch.setattr(rollouts, "QUICK_BYTES", 0)
    monkeypatch.setattr(rollouts, "copied", slowly)
    async with small(lambda: Counter(1000), num_collectors=1, total_steps=320) as pipe:
        takers = [asyncio.ensure_future(take_all()) for _ in range(3)]
        for _ in takers:
            assert await asyncio.to_thread(copying.acquire, timeout=60)
        takers.pop().cancel()
        go_on.set()
        await asyncio.gather(*takers)
    assert times == list(range(160))


@both_inferences
async def test_on_policy_rollouts_hold_only_the_newest_weights(inference):
    async with small(policy=stamping(), max_policy_lag=0, inference=inference) as pipe:
        version = 0
        for _ in range(4):
            rollout = await anext(pipe.rollouts())
            assert rollout.batch_size == (4, 8)
            assert (rollout["policy_version"] == version).all()
            assert (rollout["stamp"] == version).all()
            with pytest.raises(hr.StallError):
                await anext(pipe.rollouts(timeout=0.02))
            version = await pipe.update_policy(stamps(version + 1))


async def test_a_wait_for_new_weights_says_so():
    async def explained():
        with pytest.raises(hr.StallError) as caught:
            await anext(pipe.rollouts(timeout=0.02))
        return "update_policy(): max_policy_lag=0" in str(caught.value)

    async with small(max_policy_lag=0) as pipe:
        await anext(pipe.rollouts())
        await until(explained)


async def test_no_step_is_older_than_the_lag():
    async with small(policy=stamping(), max_policy_lag=1, total_steps=320) as pipe:
        version = 0
        async for rollout in pipe.rollouts():
            assert rollout["policy_version"].min() >= version - 1
            version = await pipe.update_policy({})
    assert version == 10


async def test_the_lag_holds_back_collectors_that_fill_a_buffer():
    async def reached(steps):
        return (await pipe.stats()).steps >= steps

    async with small(policy=stamping(), max_policy_lag=1, buffer=hr.ReplayBuffer(999)) as pipe:
        for steps in (64, 96, 128):
            await until(lambda steps=steps: reached(steps))
            with pytest.raises(hr.StallError):
                await pipe.join(timeout=0.05)
            assert (await pipe.stats()).buffer.size == steps
            await pipe.update_policy({})


async def test_torchrl_s_gae_and_ppo_loss_take_a_rollout_unchanged():
    torch.manual_seed(0)
    policy, critic = actor(), ValueOperator(torch.nn.Linear(4, 1))
    rollout = await collect("CartPole-v1", policy=policy, rollout_length=32)
    with torch.no_grad():
        GAE(gamma=0.9, lmbda=1.0, value_network=critic, average_gae=False)(rollout)
    terminated = rollout["next", "terminated"]
    assert terminated.any()
    assert torch.allclose(rollout["value_target"][terminated], torch.tensor(1.0))
    losses = ClipPPOLoss(policy, critic)(rollout.reshape(-1))
    assert abs(losses["kl_approx"]) < 1e-6  # The stored log-probabilities are this policy's.
    losses["loss_objective"].backward()
    assert all(parameter.grad.any() for parameter in policy.parameters())


def noisy_factory():
    layer = torch.nn.Linear(4, 2)

    class Noisy(torch.nn.Module):
        def forward(self, seen):
            logits = self.layer(seen)
            return torch.distributions.Categorical(
                logits=logits + torch.randn_like(logits)
            ).sample()

    policy = Noisy()
    policy.layer = layer
    return policy


async def test_a_seed_gives_the_same_rollouts_on_both_runtimes(ray_runtime):
    options = {"policy_factory": noisy_factory, "rounds": 3, "random_steps": 8, "seed": 5}
    first, again = [await collect("CartPole-v1", **options) for _ in range(2)]
    on_ray = await collect("CartPole-v1", runtime=ray_runtime, **options)
    other = await collect("CartPole-v1", **options | {"seed": 6})
    assert (first == again).all()
    assert (first == on_ray).all()
    assert not torch.equal(first["action"], other["action"])
    assert len(first["action"].unique(dim=0)) == 4


async def test_on_ray_factories_run_in_actors_and_know_the_driver_s_ids(ray_runtime):
    driver = os.getpid()

    class Remote(Counter):
        def __init__(self):
            assert os.getpid() != driver
            super().__init__()

    def build():
        assert os.getpid() != driver
        return parity

    gym.register("OnlyInTheDriver-v0", Remote)
    try:
        rollout = await collect(
            ["OnlyInTheDriver-v0", lambda: Remote()],
            policy_factory=build,
            inference="central",
            runtime=ray_runtime,
            rounds=2,
        )
    finally:
        del gym.registry["OnlyInTheDriver-v0"]
    assert_transitions(rollout, 3)
    assert torch.equal(rollout["action"], rollout["observation"][..., 2] % 2)


async def test_join_returns_while_the_last_lazy_rollout_is_still_held():
    async with small(Counter, num_collectors=1, total_steps=1) as pipe:
        rollout = await anext(pipe.rollouts(lazy=True))
        await pipe.join()
        assert_transitions(rollout.to_tensordict(), 3)


async def test_a_rollout_can_have_only_some_keys():
    async with small(max_policy_lag=1) as pipe:
        with pytest.raises(hr.MissingKeyError, match="actoin"):
            await anext(pipe.rollouts(keys=["actoin"]))
        with pytest.raises(hr.OptionError, match="lazy"):
            pipe.rollouts(lazy=True, keys=["action"])
        rollout = await anext(pipe.rollouts(keys=["observation", ("next", "reward")], device="cpu"))
    assert set(rollout.keys(True, True)) == {"observation", ("next", "reward")}
    assert torch.equal(rollout["next", "reward"][..., 0], rollout["observation"][..., 2] + 1.0)
    assert rollout["observation"][:, 0, 1:].eq(0).all()


class Noise(Counter):
    observation_space = gym.spaces.Box(0, 255, (32, 32), np.uint8)

    def observe(self):
        return self.np_random.integers(256, size=(32, 32), dtype=np.uint8)


@pytest.mark.parametrize("length", [2, 600], ids=["small", "over a megabyte"])
async def test_a_round_is_whole_though_one_collectors_part_is_empty(length):
    def keep_one(rollout, context):
        return rollout.reshape(-1)[: context.index * rollout.numel()]

    options = {"max_policy_lag": 0, "rollout_length": length, "seed": 0}
    async with small(lambda: Noise(10), **options) as pipe:
        whole = await anext(pipe.rollouts())
    async with small(lambda: Noise(10), postprocess=keep_one, **options) as pipe:
        kept = await anext(pipe.rollouts())
    assert torch.equal(kept["observation"], whole["observation"][2:].flatten(0, 1))
    assert torch.equal(whole["observation"][:, 1], whole["next", "observation"][:, 0])


@pytest.mark.parametrize("stack", [1, 4])
async def test_a_frame_goes_to_the_device_once(stack, monkeypatch):
    def env():
        return gym.wrappers.FrameStackObservation(Noise(10), stack) if stack > 1 else Noise(10)

    sent, send = [], rollouts.send_frames
    monkeypatch.setattr(rollouts, "send_frames", lambda *a: sent.append(send(*a)) or sent[-1])
    async with small(env, max_policy_lag=0, rollout_length=16) as pipe:
        slots = [each.items[0] for each in (await until(pipe._service.learner._next)).values()]
        plain, moved, meta = (
            rollouts.copied(slots, rollouts.RolloutForm(False, None, device), Recycler())
            for device in (None, torch.device("cpu"), torch.device("meta"))
        )
    assert (plain == moved).all()
    frames = 4 * (16 + 2 * stack)  # Each env has 16 steps, in 2 episodes that begin with a stack.
    assert sum(pairs[0][0].numel() for pairs in sent[:2]) == frames * 32 * 32
    assert all(leaf.is_meta for leaf in meta.values(True, True))
    assert meta["next", "observation"].shape == plain["observation"].shape
