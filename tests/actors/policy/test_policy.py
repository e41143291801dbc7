"""What a policy is given, what is stored of it, and which weights it acts with."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch.nn.utils import prune
from torchrl.modules import LSTMModule, ProbabilisticActor, set_recurrent_mode

import headrace as hr
from tests.collecting import both_inferences, collect, parity, small, stamping, stamps
from tests.envs import Counter, assert_transitions


class Parity(torch.nn.Module):
    def forward(self, observation):
        assert not self.training
        assert not torch.is_grad_enabled()
        return parity(observation)


@both_inferences
@pytest.mark.parametrize(
    "options",
    [
        {"policy": Parity()},
        {"policy": lambda seen: parity(seen).numpy()},
        {"policy": lambda seen: parity(seen).tolist()},
        {"policy": TensorDictModule(Parity(), ["observation"], ["action"])},
        {"policy_factory": Parity},
        {"policy_factory": lambda context: parity},
    ],
    ids=["module", "arrays", "lists", "tensordict", "class", "factory"],
)
async def test_every_way_to_give_a_policy_chooses_the_actions(options, inference):
    rollout = await collect(inference=inference, max_restarts=0, **options)
    assert torch.equal(rollout["action"], rollout["observation"][..., 2] % 2)
    assert (rollout["policy_version"] == 0).all()
    assert getattr(options.get("policy"), "training", True)


class Climbing(torch.nn.Module):
    """From an episode's second step on, it acts by a gradient of its own."""

    def forward(self, seen):
        if not seen[:, 2].any():
            return parity(seen)
        with torch.enable_grad():
            slope = torch.ones(len(seen), requires_grad=True)
            return torch.autograd.grad((slope * parity(seen)).sum(), slope)[0]


@pytest.mark.parametrize(
    "policy",
    [Climbing(), TensorDictSequential(TensorDictModule(Climbing(), ["observation"], ["action"]))],
)
async def test_a_policy_may_turn_gradients_on(policy):
    rollout = await collect(policy=policy, max_restarts=0)
    assert torch.equal(rollout["action"], rollout["observation"][..., 2] % 2)


async def test_a_buffer_that_the_policy_replaces_takes_updates():
    class Rebinding(torch.nn.Linear):
        def forward(self, seen):
            self.offset = self.offset * 1
            return super().forward(seen) * 0 + self.offset

    policy = Rebinding(3, 1)
    policy.register_buffer("offset", torch.zeros(1))
    async with small("Pendulum-v1", policy=policy, max_policy_lag=0, max_restarts=0) as pipe:
        stream = pipe.rollouts()
        await anext(stream)
        await pipe.update_policy({"offset": torch.ones(1)})
        assert ((await anext(stream))["action"] == 1).all()


@both_inferences
async def test_a_policy_that_changes_its_input_spoils_no_row(inference):
    assert_transitions(await collect(policy=lambda x: x.zero_()[:, 0], inference=inference), 3)


@both_inferences
@pytest.mark.parametrize(
    ("env", "policy", "message"),
    [
        (Counter, lambda x: x[:, :2], r"'action' the shape \[\d, 2\]"),
        (Counter, lambda x: 0, r"'action' the shape \[\]"),
        (Counter, lambda x: None, "'action'"),
        (Counter, lambda x: x[:, 2] + 0.5, "0.5 for 'action'"),
        ("Pendulum-v1", lambda x: x[:, :1] * torch.nan, "NaN"),
        (Counter, TensorDictModule(parity, ["pixels"], ["action"]), "'pixels'.*'observation'"),
        (Counter, TensorDictModule(parity, ["observation"], ["move"]), "'action'.*'move'"),
        (
            Counter,
            TensorDictModule(lambda x: (x, x), ["observation"], ["action", ("next", "reward")]),
            r"writes \('next', 'reward'\)",
        ),
    ],
    ids=["shape", "scalar", "none", "fraction", "nan", "reads", "no action", "reward"],
)
async def test_a_wrong_policy_is_refused_at_start(env, policy, message, inference):
    with pytest.raises(hr.SchemaError, match=message):
        await small(env, policy=policy, inference=inference).start()


@both_inferences
async def test_weights_that_give_nan_fail_the_pipeline_with_no_restart(inference):
    policy, buffer = torch.nn.Linear(3, 1), hr.ReplayBuffer(1000)
    async with small("Pendulum-v1", policy=policy, inference=inference, buffer=buffer) as pipe:
        await pipe.update_policy({"bias": torch.tensor([torch.nan])})
        with pytest.raises(hr.WorkerError, match=r"NaN.*version 1"):
            await pipe.join()
        stats = await pipe.stats()
        assert (stats.state, stats.restarts) == ("failed", 0)


def recurrent():
    torch.manual_seed(0)
    lstm = LSTMModule(input_size=4, hidden_size=6, in_key="observation", out_key="features")
    head = TensorDictModule(lambda x: (x[:, 0] > x[:, 1]).long(), ["features"], ["action"])
    return TensorDictSequential(lstm, head)


async def test_the_learner_s_recurrent_mode_does_not_reach_the_actors():
    expected = await collect("CartPole-v1", policy=recurrent())
    with set_recurrent_mode(True):
        assert (await collect("CartPole-v1", policy=recurrent()) == expected).all()


@both_inferences
async def test_stored_lstm_outputs_equal_a_replay(inference):
    policy = recurrent()
    rollout = await collect("CartPole-v1", rounds=6, policy=policy, inference=inference)
    assert rollout["is_init"].sum() > 8
    assert not rollout["recurrent_state_h"][rollout["is_init"][..., 0]].any()
    for steps in rollout:
        for step in steps:
            if step["is_init"]:
                state = torch.zeros(1, 6), torch.zeros(1, 6)
            torch.testing.assert_close(step["recurrent_state_c"], state[1])
            features, state = policy[0].lstm(step["observation"][None], state)
            torch.testing.assert_close(step["features"], features[0])
            torch.testing.assert_close(step["next", "recurrent_state_h"], state[0])


def counting():
    return TensorDictModule(
        lambda seen, count: (parity(seen), count + 1),
        ["observation", "count"],
        ["action", ("next", "count")],
    )


def skipping_vector():
    return gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([Counter] * 2))


@both_inferences
@pytest.mark.parametrize("env", [Counter, skipping_vector])
async def test_state_starts_each_episode_at_its_initial_value(env, inference):
    acting = hr.Acting(initial_state={"count": torch.tensor([10.0])})
    rollout = await collect(env, rounds=2, policy=counting(), acting=acting, inference=inference)
    assert torch.equal(rollout["count"][..., 0], 10.0 + rollout["observation"][..., 2])
    assert torch.equal(rollout["next", "count"], rollout["count"] + 1)


@pytest.mark.parametrize("given", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("carried", [torch.bfloat16, torch.float32])
async def test_an_initial_state_keeps_its_value_in_the_policys_type(given, carried):
    policy = TensorDictModule(
        lambda seen, count: (parity(seen), (count + 1).to(carried)),
        ["observation", "count"],
        ["action", ("next", "count")],
    )
    acting = hr.Acting(initial_state={"count": torch.tensor([10], dtype=given)})
    rollout = await collect(policy=policy, acting=acting)
    assert rollout["count"].dtype == carried
    assert torch.equal(rollout["count"][..., 0].float(), 10.0 + rollout["observation"][..., 2])


@pytest.mark.parametrize(
    ("policy", "state", "message"),
    [
        (counting(), None, "initial_state={'count'"),
        (counting(), {"other": torch.zeros(1)}, r"\('next', 'other'\)"),
        (parity, {"count": torch.zeros(1)}, "TensorDictModule"),
    ],
)
async def test_a_state_that_cannot_be_set_up_is_explained(policy, state, message):
    with pytest.raises(ValueError, match=message):
        await small(policy=policy, acting=hr.Acting(initial_state=state)).start()


@both_inferences
async def test_a_policy_can_read_its_env_and_the_previous_step(inference):
    reads = ["observation", "env_index", "previous_action", "previous_reward", "is_init"]
    policy = TensorDictModule(
        lambda seen, *rest: (1 - parity(seen), torch.stack([x.reshape(-1) for x in rest], 1)),
        reads,
        ["action", "read"],
    )
    rollout = await collect(rounds=2, policy=policy, inference=inference, envs_per_collector=3)
    time = rollout["observation"][..., 2]
    expected = [torch.arange(6)[:, None].expand(6, 16), time % 2, time.float(), time == 0]
    assert torch.equal(rollout["read"], torch.stack(expected, -1))
    for key, values in zip(reads[1:], expected, strict=True):
        assert torch.equal(rollout[key].reshape(6, 16), values)


@both_inferences
@pytest.mark.parametrize(("exploration", "actions"), [("random", [0, 1]), ("deterministic", [1])])
async def test_exploration_reaches_probabilistic_actors(exploration, actions, inference):
    logits = TensorDictModule(
        lambda seen: torch.tensor([0.0, 0.1]).expand(len(seen), 2), ["observation"], ["logits"]
    )
    policy = ProbabilisticActor(
        logits, in_keys=["logits"], distribution_class=torch.distributions.Categorical
    )
    acting = hr.Acting(exploration=exploration)
    rollout = await collect(policy=policy, acting=acting, inference=inference)
    assert rollout["action"].unique().tolist() == actions


@both_inferences
async def test_the_first_steps_are_random_and_marked(inference):
    rollout = await collect(rounds=2, policy=stamping(), random_steps=40, inference=inference)
    assert rollout["policy_version"].tolist() == [[-1] * 10 + [1] * 6] * 4
    assert rollout["action"][:, :10].any()
    assert not rollout["action"][:, 10:].any()


@both_inferences
async def test_a_version_names_whole_weights_while_updates_race_with_steps(inference):
    size, seen = 50_000, set()
    async with small(policy=stamping(size), inference=inference) as pipe:
        async for rollout in pipe.rollouts():
            versions = rollout["policy_version"]
            assert torch.equal(rollout["stamp"], versions[..., None].float().expand(-1, -1, 4))
            assert (versions.diff() >= 0).all()
            seen.update(versions.unique().tolist())
            if len(seen) > 20:
                break
            for _ in range(5):
                version = (await pipe.stats()).policy_version + 1
                assert await pipe.update_policy(stamps(version, size)) == version


@both_inferences
@pytest.mark.parametrize("given", ["policy", "policy_factory"])
async def test_a_partial_update_changes_only_its_keys(given, inference):
    options = {given: stamping() if given == "policy" else stamping}
    async with small(max_policy_lag=0, inference=inference, **options) as pipe:
        stream = pipe.rollouts()
        await anext(stream)
        for name, value, expected in (("first", 1, [1, 1, 0, 0]), ("second", 2, [1, 1, 2, 2])):
            await pipe.update_policy({f"module.{name}": np.full(4, value)})
            assert ((await anext(stream))["stamp"] == torch.tensor(expected)).all()
        assert (await pipe.weights())["module.first"].tolist() == [1] * 4


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"third": torch.ones(4)}, hr.MissingKeyError, r"'third'.*'module\.first'"),
        ({"module.second": torch.ones(1)}, hr.SchemaError, r"\[1\].*\[4\]"),
        ({"module.second": "ones"}, hr.SchemaError, "must be a tensor"),
        ({"module.second": torch.ones(4) * 1j}, hr.SchemaError, "complex64"),
    ],
)
async def test_a_refused_update_changes_nothing(wrong, error, message):
    async with small(policy=stamping()) as pipe:
        with pytest.raises(error, match=message):
            await pipe.update_policy(stamps(7) | wrong)
        with pytest.raises(hr.OptionError, match="a module or a state dict"):
            await pipe.update_policy([torch.ones(4)])
        assert (await pipe.stats()).policy_version == 0
        assert not (await pipe.weights())["module.first"].any()


@pytest.mark.parametrize(
    "form",
    [
        lambda module: module,
        torch.nn.Module.state_dict,
        TensorDict.from_module,
        lambda module: torch.compile(module, backend="eager"),
        lambda module: module.double(),
    ],
    ids=["module", "state dict", "tensordict", "compiled", "float64"],
)
async def test_weights_reach_actors_only_through_an_update(form):
    policy = stamping()
    async with small(policy=policy, max_policy_lag=0) as pipe:
        stream = pipe.rollouts()
        policy.load_state_dict(stamps(3))
        await anext(stream)
        await pipe.update_policy({})
        assert not (await anext(stream))["stamp"].any()
        await pipe.update_policy(form(policy))
        assert ((await anext(stream))["stamp"] == 3).all()


@both_inferences
async def test_a_factory_builds_one_first_policy_in_every_actor(inference):
    central = inference if inference == "local" else hr.Central(actors=2)

    def build():
        policy = stamping()
        torch.nn.init.normal_(policy.module.first)
        return policy

    stamp = (await collect(policy_factory=build, inference=central))["stamp"]
    assert stamp.any()
    assert (stamp == stamp[0, 0]).all()


async def test_an_update_of_a_policy_with_no_weights_says_how_to_give_it_some():
    async with small(policy=parity) as pipe:
        with pytest.raises(hr.MissingKeyError, match="Pass the module itself"):
            await pipe.update_policy(stamping())


async def test_a_lazy_module_takes_updates():
    async with small("Pendulum-v1", policy=torch.nn.LazyLinear(1), max_policy_lag=0) as pipe:
        stream = pipe.rollouts()
        await anext(stream)
        await pipe.update_policy({"weight": torch.zeros(1, 3), "bias": torch.ones(1)})
        assert ((await anext(stream))["action"] == 1).all()


async def test_a_bfloat16_policy_acts_and_takes_updates():
    class Half(torch.nn.Linear):
        def forward(self, seen):
            return super().forward(seen.bfloat16())

    policy = Half(3, 1, dtype=torch.bfloat16)
    async with small("Pendulum-v1", policy=policy, max_policy_lag=0) as pipe:
        stream = pipe.rollouts()
        await anext(stream)
        await pipe.update_policy({"weight": torch.zeros(1, 3), "bias": torch.tensor([0.5])})
        assert ((await anext(stream))["action"] == 0.5).all()


@both_inferences
async def test_a_compiled_policy_follows_updates(inference):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    async with small(
        "Pendulum-v1",
        policy=torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.ReLU()),
        acting=hr.Acting(compile={"backend": backend}),
        inference=inference,
        max_policy_lag=0,
        max_restarts=0,
    ) as pipe:
        stream = pipe.rollouts()
        await anext(stream)
        await pipe.update_policy({"0.weight": torch.zeros(1, 3), "0.bias": torch.ones(1)})
        assert ((await anext(stream))["action"] == 1).all()
    assert graphs


class Tuned(torch.nn.Module):
    mode = "up"

    def __init__(self):
        super().__init__()
        self.calls, self.updates, self.losses = 0, 0, []
        self.push, self.bounds, self.scale = 1, (-2, 2), torch.ones(1)
        self.settings, self.nested = SimpleNamespace(shift=0), {"shifts": [0]}
        self.register_buffer("noise", torch.zeros(1), persistent=False)
        self.pruned = prune.identity(torch.nn.Linear(1, 1), "weight")

    def forward(self, seen):
        self.calls += 1
        push = (
            self.push * self.scale + self.noise + self.settings.shift + 0 * self.pruned(seen[:, :1])
        )
        push += self.nested["shifts"][0]
        return (push if self.mode == "up" else -push).clamp(*self.bounds)


@pytest.mark.parametrize("given", ["policy", "policy_factory"])
async def test_plain_numbers_and_text_travel_with_their_version(given, tmp_path):
    options = {given: Tuned() if given == "policy" else Tuned, "max_policy_lag": 0}
    learner, puller = Tuned(), Tuned()
    async with small("Pendulum-v1", **options) as pipe:
        stream = pipe.rollouts()
        await anext(stream)
        for learner.push, learner.mode, action in [(0.5, "down", -0.5), (1, "up", 1), (0, "up", 0)]:
            learner.updates += 1
            learner.losses.append(learner(torch.zeros(1, 3)).item())
            await pipe.update_policy(torch.compile(learner, backend="eager"))
            assert ((await anext(stream))["action"] == action).all()
            await pipe.pull_policy(puller)
            assert puller(torch.zeros(1, 3)) == action
        still = await hr.evaluate("Pendulum-v1", learner, 1, seed=0, max_steps=5)
        assert (await pipe.evaluate(1, seed=0, max_steps=5)).returns == still.returns
        await pipe.save(tmp_path / "saved")
        learner.load_state_dict(await pipe.weights())
    learner.load_state_dict((await hr.read_checkpoint(tmp_path / "saved")).weights)
    async with small("Pendulum-v1", restore_from=tmp_path / "saved", **options) as pipe:
        assert not (await anext(pipe.rollouts()))["action"].any()


async def test_any_other_change_that_acting_reads_is_refused_by_name():
    changes = {"bounds": (0, 2), "scale": torch.zeros(1), "noise": torch.ones(1)}
    changes |= {"settings": SimpleNamespace(shift=1), "nested": {"shifts": [1]}}
    async with small("Pendulum-v1", policy=Tuned()) as pipe:
        for name, value in changes.items():
            setattr(learner := Tuned(), name, value)
            with pytest.raises(hr.SchemaError, match=f"attribute '{name}'.*persistent buffer"):
                await pipe.update_policy(learner)
        assert await pipe.update_policy(learner.state_dict()) == 1
