"""Running statistics agree with Gymnasium's wrappers, and travel with the weights."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

import headrace as hr
from tests.collecting import collect, small
from tests.envs import Counter
from tests.kinds import KINDS, Turns


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_step_by_step_they_give_the_statistics_of_observations_and_true_returns(name):
    plain = gym.make(name, max_episode_steps=25)
    wrapped = gym.wrappers.NormalizeObservation(gym.make(name, max_episode_steps=25))
    norm, scale = hr.RunningNorm(plain.observation_space.shape), hr.ReturnScale(0.9)
    plain.action_space.seed(0)
    rewards, ends = [], []
    for step in range(150):
        if not ends or ends[-1]:
            wrapped.reset(seed=step)
            norm.update(plain.reset(seed=step)[0])
        seen, reward, terminated, truncated, _ = plain.step(action := plain.action_space.sample())
        norm.update(seen)
        scale.update(reward, terminated, truncated)
        assert norm(seen).numpy() == pytest.approx(wrapped.step(action)[0], abs=2e-3)
        rewards.append(reward)
        ends.append(terminated or truncated)
    assert_moments(scale, returns_of(rewards, ends, 0.9))


def returns_of(rewards, ends, gamma):
    total, firsts = 0.0, [True, *ends[:-1]]
    return [
        total := r + gamma * total * (not first) for r, first in zip(rewards, firsts, strict=True)
    ]


def assert_moments(module, values):
    assert module.mean.item() == pytest.approx(np.mean(values), rel=1e-4)
    assert module.var.item() == pytest.approx(np.var(values), rel=1e-3)


@pytest.mark.parametrize("lag", [None, 0])
@pytest.mark.parametrize("truncate", [False, True])
async def test_returns_follow_each_env_through_the_rollouts_of_several_collectors(lag, truncate):
    envs = [lambda n=n: Counter(n, truncate) for n in (8, 11, 3)]
    scale, streams = hr.ReturnScale(0.9), {}
    async with small(envs, total_steps=240, max_policy_lag=lag) as pipe:
        async for rollout in pipe.rollouts():
            scale.update(rollout)
            for row in rollout:
                streams.setdefault(row["observation"][0, 0].item(), []).append(row["next"])
            await pipe.update_policy({})
    whole = [torch.cat(rows) for rows in streams.values()]
    pairs = [(rows["reward"][:, 0].tolist(), rows["done"][:, 0].tolist()) for rows in whole]
    assert_moments(scale, np.concatenate([returns_of(*pair, 0.9) for pair in pairs]))


async def test_each_player_of_a_turn_based_env_has_a_return_of_its_own():
    rollout, scale, expected = await collect(lambda: Turns((5, 3)), 3), hr.ReturnScale(0.9), []
    for part in rollout.split(5, 1):
        scale.update(part)
    for row in rollout:
        for own in (row[row["player"] == player]["next"] for player in (0, 1)):
            expected += returns_of(own["reward"][:, 0].tolist(), own["done"][:, 0].tolist(), 0.9)
    assert_moments(scale, expected)


async def test_a_group_of_agents_is_named_by_its_key():
    rollout, scale = await collect(KINDS["parallel"].make), hr.ReturnScale(0.0)
    with pytest.raises(hr.MissingKeyError, match="'agent', 'reward'"):
        scale.update(rollout)
    scale.update(rollout, key=("next", "agent", "reward"))
    assert_moments(scale, rollout["next", "agent", "reward"][rollout["agent", "mask"]].numpy())


@pytest.mark.parametrize("group", ["agent", "player"])
def test_each_agent_has_its_own_return_while_it_is_present(group):
    done = (torch.arange(6)[:, None] >= torch.tensor([1, 5]))[..., None]
    present = torch.arange(6)[:, None] <= torch.tensor([1, 5])
    outcome = {group: {"reward": present[..., None] * 1.0, "done": done}, "terminated": done.all(1)}
    scale = hr.ReturnScale(1.0)
    for part in TensorDict({group: {"mask": present}, "next": outcome}, [6]).split(4):
        scale.update(part, key=("next", group, "reward"))
    assert_moments(scale, [1, 2, 1, 2, 3, 4, 5, 6])


def test_a_column_of_bare_rewards_is_refused_with_both_remedies():
    ones, flags, steps, envs = torch.ones(4, 1), torch.zeros(4, 1), *map(hr.ReturnScale, (1, 1))
    with pytest.raises(hr.SchemaError, match=r"\[time\].*\[envs, 1, 1\]"):
        steps.update(ones, flags)
    steps.update(ones[:, 0], flags[:, 0])
    for _ in range(2):
        envs.update(ones[..., None], flags[..., None])
    assert_moments(steps, [1, 2, 3, 4])
    assert_moments(envs, [1, 2] * 4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_statistics_keep_their_precision_when_the_policy_is_cast(dtype):
    norm = hr.RunningNorm(1)
    norm.update([[1e6 + 0.25], [1e6 + 0.75]])
    before = {name: value.clone() for name, value in norm.state_dict().items()}
    torch.nn.Sequential(norm).to(dtype)
    assert all(torch.equal(value, before[name]) for name, value in norm.state_dict().items())
    assert norm(torch.ones(2, 1, dtype=dtype)).dtype == dtype


def test_an_update_never_waits_for_the_device():
    norm = hr.RunningNorm(3, allow_nan=True).to("meta", torch.float16)
    norm.update(torch.ones(4, 3, device="meta"))
    assert (norm.mean.device.type, norm.mean.dtype) == ("meta", torch.float64)


def test_each_objective_can_have_its_own_scale():
    scale = hr.ReturnScale(0.0, shape=2)
    scale.update(rewards := torch.tensor([[1.0, 10.0], [-1.0, -10.0]]), [False, False])
    assert scale(rewards).abs().numpy() == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -1e200])
def test_values_that_are_not_finite_are_refused_or_else_left_out(bad):
    norm, scale = hr.RunningNorm(2), hr.ReturnScale(0.5)
    with pytest.raises(hr.SchemaError, match="allow_nan=True"):
        norm.update([[1, bad]])
    with pytest.raises(hr.SchemaError, match="allow_nan=True"):
        scale.update([9.0, bad], [False] * 2)
    scale.update([2.0, 3.0], [False] * 2)
    assert_moments(scale, [2, 4])
    assert not norm.mean.any()

    norm, scale = hr.RunningNorm(2, allow_nan=True), hr.ReturnScale(0.5, allow_nan=True)
    for rows in ([[bad, bad]], [[1, 2], [bad, 4], [3, 6]]):
        norm.update(rows)
    scale.update([2.0, bad, 3.0], [False] * 3)
    assert norm.mean.tolist() == pytest.approx([2, 4], rel=1e-3)
    assert norm.var.tolist() == pytest.approx([1, 8 / 3], rel=1e-3)
    assert_moments(scale, [2, 4])


def test_a_wrong_shape_is_refused_and_changes_nothing():
    norm = hr.RunningNorm(3, clip=2)
    for call in (norm, norm.update):
        with pytest.raises(hr.SchemaError, match=r"\[\.\.\., 3\], not \[6, 1\]"):
            call(torch.ones(6, 1))
    norm.update(torch.ones(0, 3))
    assert norm(torch.tensor([0, 1, 9], dtype=torch.uint8)).tolist() == [0, 1, 2]
    with pytest.raises(hr.SchemaError, match=r"steps are \[2\] and the rewards \[3\]"):
        hr.ReturnScale(0.9).update(torch.ones(3), torch.zeros(2))


async def test_the_statistics_reach_the_actors_and_a_checkpoint(tmp_path):
    norm = hr.RunningNorm(3)
    policy = torch.nn.Sequential(norm)
    policy.register_forward_hook(lambda _, seen, normal: (seen[0][:, 0] * 0, normal))
    policy = TensorDictModule(policy, ["observation"], ["action", "normal"])
    async with small(policy=policy, max_policy_lag=0) as pipe:
        stream = pipe.rollouts()
        norm.update((await anext(stream))["observation"])
        await pipe.update_policy(policy)
        rollout = await anext(stream)
        await pipe.save(tmp_path / "run")
    assert torch.equal(rollout["normal"], norm(rollout["observation"]))
    assert torch.equal(
        (await hr.read_checkpoint(tmp_path / "run")).weights["module.0.var"], norm.var
    )


def test_booleans_are_normalised_as_zeros_and_ones():
    norm, flags = hr.RunningNorm(1), torch.tensor([[False], [True]])
    norm.update(flags)
    assert torch.equal(norm(flags), norm(flags.float()))
