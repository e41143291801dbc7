import copy
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from tensordict import TensorDict
from torch import nn

import headrace as hr
from headrace.learners import DQN, SAC, TD3, default_for
from headrace.learners.networks import as_tensors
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


@pytest.mark.parametrize(
    "settings", [{"target_interval": 10}, {"tau": 0.5, "double": True, "dueling": True}], ids=str
)
def test_dqn_finds_the_values_that_solve_the_bellman_equation(settings):
    learner = make_learner(STATE, ACTIONS["dqn"], hidden_size=16, learning_rate=0.01, **settings)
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


def test_epsilon_takes_all_its_updates_to_fall():
    learner = make_learner(STATE, ACTIONS["dqn"], exploration_updates=2, final_epsilon=0.5)
    batch = transitions(torch.tensor([5]), torch.zeros(1))
    assert [float(learner.learn(batch)["epsilon"]) for _ in range(3)] == [0.75, 0.5, 0.5]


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
    learner = make_learner(
        STATE, ACTIONS["sac"], network, hidden_size=32, learning_rate=0.01, initial_alpha=0.2
    )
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
    values = network(as_tensors(batches.sample(), "cpu"))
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


@pytest.mark.parametrize(("double", "target"), [(False, 1 + 0.5 * 7), (True, 1 + 0.5 * 2)])
def test_only_double_dqn_lets_the_trained_network_choose_the_next_action(double, target):
    learner = make_learner(STATE, spaces.Discrete(2), nn.Linear(2, 2), double=double, huber=True)
    learner.policy.network.bias.data = torch.tensor([1.0, 0.0])
    learner.target.bias.data = torch.tensor([2.0, 7.0])
    figures = learner.learn(transitions(torch.tensor([0]), torch.ones(1), discount=0.5))
    assert (figures["value"].item(), figures["loss"].item()) == (target, target - 1 - 0.5)


@pytest.mark.parametrize("layer_norm", [True, False])
def test_with_layer_norm_dqns_values_stay_bounded_far_from_all_it_has_seen(layer_norm):
    space = spaces.Box(-np.inf, np.inf, (2,))
    network = make_learner(space, spaces.Discrete(2), layer_norm=layer_norm).policy.network
    assert (network(torch.full((1, 2), 1e6)).abs().max() < 10) == layer_norm


def test_dqns_target_network_is_a_copy_that_changes_only_at_its_interval():
    learner = make_learner(STATE, spaces.Discrete(2), nn.Linear(2, 2), target_interval=3)
    first, copies = learner.target.bias.clone(), []
    for _ in range(3):
        learner.learn(transitions(torch.tensor([0]), torch.ones(1)))
        copies.append(learner.target.bias.clone())
    assert torch.equal(copies[1], first)
    assert torch.equal(copies[2], learner.policy.network.bias)
    assert not torch.equal(copies[2], first)


def test_dqn_neither_takes_nor_bootstraps_from_an_illegal_action():
    space = spaces.Dict(x=STATE, action_mask=spaces.MultiBinary(3))
    learner = make_learner(space, spaces.Discrete(3), hidden_size=4, hidden_layers=1)
    last = learner.target[1][-1]
    last.weight.zero_(), last.bias.copy_(torch.tensor([9.0, 2.0, 1.0]))
    mask = torch.tensor([[0, 1, 1], [0, 0, 0]]).repeat(50, 1)
    seen = {"x": torch.zeros(100, 2), "action_mask": mask}
    assert set(learner.policy(seen)[::2].tolist()) == {1, 2}
    batch = transitions(torch.ones(100).long(), torch.zeros(100), discount=1.0)
    batch["observation"] = batch["next", "observation"] = seen
    assert learner.learn(batch)["value"][:2].tolist() == [2, 0]
    assert all(weight.isfinite().all() for weight in learner.parameters())


def test_td3_finds_the_best_action_and_delays_its_actor():
    learner = TD3(STATE, ACTIONS["sac"], TD3.Settings(hidden_size=32, learning_rate=0.005))
    action = torch.linspace(2, 6, 64).unsqueeze(1)
    figures = [learner.learn(transitions(action, -(action - 4.6).abs())) for _ in range(300)]
    assert ["actor_loss" in each for each in figures[:4]] == [False, True, False, True]
    assert learner.policy.greedy(torch.zeros(1, 2)).item() == pytest.approx(4.6, abs=0.3)
    assert learner.policy(torch.zeros(5_000, 2)).std().item() == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize("kind", [DQN, SAC, TD3])
def test_an_update_never_waits_for_its_device(kind, monkeypatch):
    """A tensor on the meta device raises if its values are read."""
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", id)
    actions = ACTIONS["dqn" if kind is DQN else "sac"]
    learner = kind(STATE, actions, kind.Settings(hidden_size=4), device="meta").to("meta")
    action = learner.policy(torch.zeros(8, 2, device="meta"))
    batch = transitions(action, torch.zeros(8), priority_weight=torch.ones(8)).to("meta")
    for _ in range(2):
        assert learner.learn(batch)["loss"].is_meta
    assert batch["td_error"].shape == (8,)


@pytest.mark.slow
def test_a_compiled_update_gives_the_same_weights():
    plain, fast = (
        make_learner(STATE, ACTIONS["dqn"], hidden_size=4, compile_update=mode)
        for mode in ("none", "torch")
    )
    fast.load_state_dict(plain.state_dict())
    batch = transitions(torch.tensor([5, 6, 7]), torch.tensor([0.0, 1.0, -1.0]), discount=0.5)
    with torch.compiler.set_stance(force_backend="aot_eager"):
        for learner in (plain, fast) * 3:
            learner.learn(batch)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())


def test_a_cuda_graph_is_refused_on_the_cpu():
    with pytest.raises(hr.OptionError, match="needs --device cuda"):
        make_learner(STATE, ACTIONS["dqn"], compile_update="cudagraph")
