"""Running statistics agree with Gymnasium's wrappers, and travel with the weights."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule

import headrace as hr
from tests.collecting import collect, small
from tests.envs import Counter
from tests.kinds import KINDS, Turns


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_step_by_step_they_give_what_gymnasiums_wrappers_give(name):
    plain = gym.make(name, max_episode_steps=25)
    wrapped = gym.wrappers.NormalizeReward(gym.make(name, max_episode_steps=25), gamma=0.9)
    wrapped = gym.wrappers.NormalizeObservation(wrapped)
    norm, scale = hr.RunningNorm(plain.observation_space.shape), hr.ReturnScale(0.9)
    plain.action_space.seed(0)
    over = True
    for step in range(150):
        if over:
            wrapped.reset(seed=step)
            norm.update(plain.reset(seed=step)[0])
        seen, reward, terminated, truncated, _ = plain.step(action := plain.action_space.sample())
        expected, scaled, *_ = wrapped.step(action)
        norm.update(seen)
        scale.update(reward, terminated)
        assert norm(seen).numpy() == pytest.approx(expected, abs=2e-3)
        assert scale(torch.tensor(reward)).item() == pytest.approx(scaled, rel=1e-5)
        over = terminated or truncated


def returns_of(rewards, terminated, gamma):
    total = 0.0
    return [total := total * gamma * (1 - t) + r for r, t in zip(rewards, terminated, strict=True)]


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
    pairs = [(rows["reward"][:, 0].tolist(), rows["terminated"][:, 0].tolist()) for rows in whole]
    assert_moments(scale, np.concatenate([returns_of(*pair, 0.9) for pair in pairs]))


async def test_each_player_of_a_turn_based_env_has_a_return_of_its_own():
    rollout, scale, expected = await collect(lambda: Turns((5, 3)), 3), hr.ReturnScale(0.9), []
    for part in rollout.split(5, 1):
        scale.update(part)
    for row in rollout:
        for own in (row[row["player"] == player]["next"] for player in (0, 1)):
            expected += returns_of(
                own["reward"][:, 0].tolist(), own["terminated"][:, 0].tolist(), 0.9
            )
    assert_moments(scale, expected)


async def test_a_group_of_agents_is_named_by_its_key():
    rollout, scale = await collect(KINDS["parallel"].make), hr.ReturnScale(0.0)
    with pytest.raises(hr.MissingKeyError, match="'agent', 'reward'"):
        scale.update(rollout)
    scale.update(rollout, key=("next", "agent", "reward"))
    assert_moments(scale, rollout["next", "agent", "reward"].numpy())


def test_each_objective_can_have_its_own_scale():
    scale = hr.ReturnScale(0.0, shape=2)
    scale.update(rewards := torch.tensor([[1.0, 10.0], [-1.0, -10.0]]), [False, False])
    assert scale(rewards).abs().numpy() == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -1e200])
def test_values_that_are_not_finite_are_left_out_with_one_warning(bad, caplog):
    norm, scale = hr.RunningNorm(2), hr.ReturnScale(0.5)
    for rows in ([[bad, bad]], [[1, 2], [bad, 4], [3, 6]]):
        norm.update(rows)
    scale.update([2.0, bad, 3.0], [False] * 3)
    assert norm.mean.tolist() == pytest.approx([2, 4], rel=1e-3)
    assert norm.var.tolist() == pytest.approx([1, 8 / 3], rel=1e-3)
    assert_moments(scale, [2, 4])
    assert caplog.text.count("RunningNorm.update got") == 1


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
