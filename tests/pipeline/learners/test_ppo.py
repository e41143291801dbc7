import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats
from tensordict import TensorDict
from tensordict.nn import InteractionType, set_interaction_type

import headrace as hr
from headrace.learners import BUILT_IN, PPO, PPOSettings, default_for
from headrace.learners.distributions import distribution_for

STATE = spaces.Box(-1, 1, (2,))


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def rollout(observation, action, reward, terminated=None, done=None):
    shape = reward.shape
    done = torch.ones(shape, dtype=torch.bool) if done is None else done
    flags = {"terminated": done if terminated is None else terminated, "done": done}
    following = {name: value.unsqueeze(2) for name, value in {"reward": reward, **flags}.items()}
    fields = {"observation": observation, "action": action}
    fields |= {"is_init": done.roll(1, 1).unsqueeze(2)}
    fields |= {"collector": {"traj_ids": done.flatten().cumsum(0).view(shape) - done.long()}}
    return TensorDict({**fields, "next": {"observation": observation, **following}}, shape)


@pytest.mark.parametrize(
    ("space", "best"),
    [
        (spaces.Discrete(3, start=5), 6),
        (spaces.MultiDiscrete([[2, 3]], start=[[1, -1]]), [[2, -1]]),
        (spaces.Box(2, 6, (2,)), [3.0, 6.0]),
        (spaces.Box(-np.inf, np.inf, (1,)), [-1.0]),
        (spaces.MultiBinary(2), [1, 0]),
        (spaces.Box(-1, 1, (2,), np.int32), [-1, 1]),
    ],
    ids=["Discrete", "MultiDiscrete", "bounded", "unbounded", "bits", "whole"],
)
def test_ppo_finds_the_best_action(space, best):
    learner = PPO(
        STATE, space, PPOSettings(learning_rate=0.02, initial_std=0.6, epochs=4, hidden_size=8)
    )
    best, observation = torch.tensor(best), torch.zeros(256, 2)
    for _ in range(20):
        action = learner.policy(observation).detach()
        assert all(space.contains(each.astype(space.dtype)) for each in action[:4].numpy())
        reward = -(action - best).abs().reshape(1, 256, -1).sum(2).float()
        learner.learn(rollout(observation[None], action[None], reward))
    torch.testing.assert_close(learner.policy.greedy(observation)[0], best, atol=0.3, rtol=0)


def test_a_time_limit_bootstraps_and_no_advantage_crosses_an_episodes_end(monkeypatch):
    learner = PPO(
        STATE, spaces.Discrete(2), PPOSettings(gamma=0.5, gae_lambda=1, scale_rewards=False)
    )
    monkeypatch.setattr(learner.critic, "forward", lambda rows: torch.full((len(rows), 1), 8.0))
    terminated, done = torch.tensor([[[0, 1, 0, 0, 0]], [[0, 1, 0, 1, 0]]]).bool()
    steps = rollout(torch.zeros(1, 5, 2), torch.zeros(1, 5), torch.ones(1, 5), terminated, done)
    assert learner._with_advantages(steps)["value_target"].tolist() == [1.5, 1, 3.5, 5, 5]


def test_choices_are_drawn_as_often_as_their_log_prob_says():
    distribution = distribution_for(spaces.MultiDiscrete([2, 3]), std=1)
    logits = torch.tensor([0.0, 1.0, -1.0, 0.0, 2.0]).expand(20_000, 5)
    actions, counts = distribution(logits, greedy=False).unique(dim=0, return_counts=True)
    expected = 20_000 * distribution.log_prob(logits[:6], actions).exp()
    assert stats.chisquare(counts, expected, sum_check=False).pvalue > 1e-3


def test_an_action_on_a_bound_has_its_whole_tails_probability():
    distribution = distribution_for(spaces.Box(2, 6, (1,)), std=1, tails=True)
    mean = torch.full((20_000, 1), 0.5)
    drawn = distribution(mean, greedy=False)
    shares = [(drawn == bound).float().mean().item() for bound in (2, 6)]
    tails = distribution.log_prob(mean[:2], torch.tensor([[2.0], [6.0]])).exp().tolist()
    assert tails == pytest.approx([stats.norm.cdf(-1.5), stats.norm.cdf(-0.5)], abs=1e-5)
    assert shares == pytest.approx(tails, abs=0.01)


def test_actions_that_ppo_cannot_draw_are_refused():
    with pytest.raises(hr.OptionError, match="PPO needs"):
        PPO(STATE, spaces.Tuple([spaces.Discrete(2)]), PPOSettings())


@pytest.mark.parametrize("space", [spaces.Discrete(9), spaces.Box(-1, 1, (1,))], ids=str)
def test_the_built_in_policies_explore_except_in_an_evaluation(space):
    observations = torch.randn(50, 2)
    for kind in (BUILT_IN[default_for(space)], PPO):
        policy = kind(STATE, space, kind.Settings()).policy
        assert not torch.equal(policy(observations), policy.greedy(observations))
        with set_interaction_type(InteractionType.DETERMINISTIC):
            assert torch.equal(policy(observations), policy.greedy(observations))


def test_the_draws_behind_clipped_actions_follow_the_gaussian():
    distribution = distribution_for(spaces.Box(2, 6, (1,)), std=1)
    mean = torch.full((5_000, 1), 0.5)
    draws = distribution.draws(mean, distribution(mean, greedy=False)).detach()
    assert stats.kstest(draws[:, 0], stats.norm(0.5).cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("space", "spread"),
    [
        (spaces.Box(-0.8, 1.1, (1,), np.float64), 1.8),
        (spaces.Box(20_000, 50_000, (1,)), 29_000),
        (spaces.Box(20_000, np.inf, (1,)), 2),
        (spaces.Box(-np.finfo("f4").max, np.finfo("f4").max, (1,)), 4),
    ],
    ids=str,
)
def test_ppo_acts_inside_the_space_and_over_all_of_it(space, spread):
    actions = PPO(STATE, space, PPOSettings()).policy(torch.zeros(1_000, 2)).detach().numpy()
    assert all(space.contains(each) for each in actions.astype(space.dtype))
    assert spread < np.ptp(actions) < 5 * spread


@pytest.mark.parametrize(
    ("space", "mask", "allowed"),
    [
        (spaces.Discrete(3), [0, 1, 1], {(1,), (2,)}),
        (spaces.MultiDiscrete([2, 2]), [0, 1, 1, 1], {(1, 0), (1, 1)}),
        (spaces.MultiBinary(2), [0, 1], {(0, 0), (0, 1)}),
    ],
    ids=str,
)
def test_ppo_obeys_a_mask_and_stays_finite(space, mask, allowed):
    observations = spaces.Dict(x=STATE, action_mask=spaces.MultiBinary(len(mask)))
    learner = PPO(observations, space, PPOSettings(epochs=1, entropy_weight=0.1))
    seen = TensorDict({"x": torch.zeros(64, 2), "action_mask": torch.tensor([mask] * 64)}, [64])
    actions = learner.policy(seen)
    assert set(map(tuple, actions.reshape(64, -1).tolist())) == allowed
    learner.learn(rollout(seen[None], actions[None], torch.randn(1, 64)))
    assert all(weight.isfinite().all() for weight in learner.parameters())


@pytest.mark.slow
def test_a_compiled_update_follows_the_falling_learning_rate():
    learner = PPO(STATE, spaces.Discrete(2), PPOSettings(epochs=1, compile_update="torch"))
    steps = rollout(torch.randn(1, 8, 2), torch.zeros(1, 8), torch.randn(1, 8))
    changed = []
    with torch.compiler.set_stance(force_backend="aot_eager"):
        for learner.progress in (0.5, 1.0):
            before = learner.critic[1][0].weight.clone()
            learner.learn(steps)
            changed.append(not torch.equal(before, learner.critic[1][0].weight))
    assert changed == [True, False]


def test_rewards_are_scaled_by_the_deviation_of_returns_that_span_rollouts():
    learner = PPO(STATE, spaces.Discrete(2), PPOSettings(gamma=0.5))
    steps = rollout(
        torch.zeros(1, 2, 2), torch.zeros(1, 2), torch.ones(1, 2), done=torch.zeros(1, 2) > 0
    )
    learner._scaled_rewards(steps)
    expected = 1 / np.std([1, 1.5, 1.75, 1.875])
    assert learner._scaled_rewards(steps)[0].tolist() == pytest.approx([expected] * 2, rel=1e-2)


@pytest.mark.parametrize("space", [spaces.Discrete(2), spaces.Box(-1, 1, (1,))], ids=str)
def test_an_update_never_waits_for_its_device(space, monkeypatch):
    """A tensor on the meta device raises if its values are read."""
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", id)
    settings = PPOSettings(epochs=1, clip_value=True, entropy_weight=0.1)
    learner = PPO(STATE, space, settings, device="meta")
    steps = rollout(torch.zeros(2, 3, 2), torch.zeros(2, 3, *space.shape), torch.ones(2, 3))
    assert learner.learn(steps.to("meta"))["loss"].is_meta
