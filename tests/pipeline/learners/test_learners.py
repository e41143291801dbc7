import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from tensordict import TensorDict
from torch import nn

import headrace as hr
from headrace.learners import DQN, SAC, default_for
from headrace.learners.networks import from_envs
from headrace.learners.state import load_state, state_of

STATE = spaces.Box(-1, 1, (2,))
ACTIONS = {"dqn": spaces.Discrete(3, start=5), "sac": spaces.Box(2, 6, (1,))}


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def transitions(action, reward, discount=0.0, **other):
    rows = len(action)
    return TensorDict(
        {
            "observation": torch.zeros(rows, 2),
            "action": action,
            "next": {"observation": torch.zeros(rows, 2), "reward": reward.reshape(rows, 1)},
            "discount": torch.full((rows, 1), discount),
            **other,
        },
        [rows],
    )


def make_learner(observations, actions, network=None, **settings):
    kind = DQN if isinstance(actions, spaces.Discrete) else SAC
    return kind(observations, actions, kind.Settings(**settings), network)


def test_the_action_space_picks_the_learner():
    others = [spaces.MultiDiscrete([2, 2]), spaces.Box(-np.inf, np.inf, (1,))]
    assert list(map(default_for, [*ACTIONS.values(), *others])) == ["dqn", "sac", "ppo", "ppo"]


def test_dqn_finds_the_values_that_solve_the_bellman_equation():
    learner = make_learner(STATE, ACTIONS["dqn"], hidden_size=16, learning_rate=0.01, tau=0.5)
    batch = transitions(torch.tensor([5, 6, 7]), torch.tensor([0.0, 1.0, -1.0]), discount=0.5)
    for _ in range(200):
        learner.learn(batch)
    values = learner.policy.network(torch.zeros(1, 2))[0]
    assert values.tolist() == pytest.approx([1, 2, 0], abs=0.05)
    assert learner.policy.greedy(torch.zeros(1, 2)).item() == 6


def test_dqn_weights_each_rows_error_by_its_importance():
    learner = make_learner(STATE, ACTIONS["dqn"], hidden_size=16, learning_rate=0.01)
    weight = torch.tensor([0.25, 0.75])
    batch = transitions(torch.tensor([5, 5]), torch.tensor([0.0, 1.0]), priority_weight=weight)
    for _ in range(150):
        learner.learn(batch)
    assert batch["td_error"].tolist() == pytest.approx([0.75, 0.25], abs=0.02)


def test_dqn_explores_less_as_it_learns():
    learner = make_learner(STATE, ACTIONS["dqn"], exploration_updates=2, final_epsilon=0.0)
    observations = torch.zeros(100, 2)
    assert set(learner.policy(observations).tolist()) == {5, 6, 7}
    for _ in range(2):
        learner.learn(transitions(torch.tensor([5]), torch.zeros(1)))
    assert torch.equal(learner.policy(observations), learner.policy.greedy(observations))


@pytest.mark.parametrize("gives_only_means", [False, True])
def test_sac_finds_the_best_action_and_keeps_to_the_bounds(gives_only_means):
    network = nn.Linear(2, 1) if gives_only_means else None
    learner = make_learner(STATE, ACTIONS["sac"], network, hidden_size=32, learning_rate=0.01)
    action = torch.linspace(2, 6, 64).unsqueeze(1)
    for _ in range(200):
        learner.learn(transitions(action, -(action - 5).square()))
    assert learner.policy.greedy(torch.zeros(1, 2)).item() == pytest.approx(5, abs=0.3)
    drawn = learner.policy(torch.randn(1_000, 2) * 100)
    assert ((drawn >= 2) & (drawn <= 6)).all()


def test_sacs_log_density_is_that_of_a_squashed_gaussian():
    policy = make_learner(STATE, spaces.Box(-1, 1, (2,))).policy
    observations = torch.randn(8, 2)
    action, log_density = policy.draw(observations)
    mean, log_std = policy.network(observations).chunk(2, dim=1)
    reference = torch.distributions.TransformedDistribution(
        torch.distributions.Normal(mean, log_std.exp()), torch.distributions.TanhTransform()
    )
    torch.testing.assert_close(log_density, reference.log_prob(action).sum(1), atol=0.01, rtol=0)


@pytest.mark.parametrize("kind", ACTIONS)
def test_a_restored_learner_takes_the_same_next_step(kind):
    first, second = (make_learner(STATE, ACTIONS[kind], hidden_size=8) for _ in range(2))
    batch = transitions(first.policy(torch.zeros(8, 2)).detach(), torch.randn(8), discount=0.9)
    first.learn(batch)
    assert load_state(second, copy.deepcopy(state_of(first, 1))) == 1
    for learner in (first, second):
        torch.manual_seed(1)
        learner.learn(batch)
    torch.testing.assert_close(second.state_dict(), first.state_dict(), atol=0, rtol=0)


def test_another_networks_state_is_refused():
    state = state_of(make_learner(STATE, ACTIONS["dqn"], hidden_size=8), 0)
    with pytest.raises(hr.CheckpointError, match="another learner or network"):
        load_state(make_learner(STATE, ACTIONS["dqn"], hidden_size=16), state)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-np.inf, np.inf, (2, 3), np.float64),
        spaces.Discrete(4, start=-1),
        spaces.MultiDiscrete([2, 3], start=[1, 1]),
        spaces.MultiBinary(3),
        gym.make("Blackjack-v1").observation_space,
        spaces.Dict(position=STATE, goal=spaces.Tuple([spaces.Discrete(2), STATE])),
        spaces.Box(0, 255, (40, 48), np.uint8),
        spaces.Box(0, 255, (4, 40, 48), np.uint8),
        spaces.Box(0, 255, (40, 48, 3), np.uint8),
        spaces.Box(0, 255, (2, 40, 48, 3), np.uint8),
    ],
    ids=lambda space: f"{type(space).__name__}{space.shape or ''}",
)
def test_the_default_network_tells_any_spaces_observations_apart(space):
    batches = batch_space(space, 16)
    batches.seed(0)
    network = make_learner(space, spaces.Discrete(2)).policy.network
    values = network(from_envs(batches.sample(), "cpu"))
    assert values.shape == (16, 2)
    assert values.isfinite().all()
    assert len(values.unique(dim=0)) >= 4


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (nn.Linear(2, 4), r"\[3, 3\] for 3 observations. It gave \[3, 4\]"),
        (nn.Linear(7, 3), "fails on observations"),
        (nn.ConstantPad1d((0, 1), 0.0), "no parameters"),
    ],
)
def test_a_network_that_does_not_fit_is_refused(network, message):
    with pytest.raises(hr.OptionError, match=message):
        make_learner(STATE, ACTIONS["dqn"], network)
