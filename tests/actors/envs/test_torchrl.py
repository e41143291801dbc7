"""TorchRL's envs are taken as they are, with their transforms, keys and encodings."""

import pytest
import torch
from mpe2 import simple_spread_v4
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl import envs
from torchrl.data import NonTensor
from torchrl.modules import LSTMModule, QValueActor

import headrace as hr
from tests.collecting import both_inferences, collect, small
from tests.envs import assert_transitions
from tests.kinds import Torch


def cartpole():
    transforms = envs.StepCounter(5), envs.RewardSum(), envs.InitTracker()
    return envs.TransformedEnv(envs.GymEnv("CartPole-v1"), envs.Compose(*transforms))


def assert_cartpole(rows):
    seen, following = rows["observation"], rows["next", "observation"]
    torch.testing.assert_close(following[..., 0], seen[..., 0] + 0.02 * seen[..., 1])
    assert torch.equal(following[..., 1] > seen[..., 1], rows["action"][..., 1] == 1)


@pytest.mark.parametrize("given", ["factory", "instance", "serial"])
async def test_transforms_and_one_hot_actions_are_kept(given):
    env = {"factory": cartpole, "instance": cartpole()}.get(
        given, lambda: envs.SerialEnv(2, cartpole)
    )
    policy = QValueActor(torch.nn.Linear(4, 2), action_space="one_hot")
    async with small(env, policy=policy, random_steps=16, total_steps=32) as pipe:
        rows = torch.cat([rollout async for rollout in pipe.rollouts()])
        episodes = [episode async for episode in pipe.episodes()]
    assert_cartpole(rows)
    assert set(cartpole().rollout(1).keys(True, True)) < set(rows.keys(True, True))
    assert (rows["action"].sum(-1) == 1).all()
    assert rows["step_count"][..., 0].tolist() == [[0, 1, 2, 3, 4, 0, 1, 2]] * 4
    assert torch.equal(rows["is_init"], rows["step_count"] == 0)
    assert torch.equal(rows["next", "truncated"], rows["step_count"] == 4)
    assert not rows["next", "terminated"].any()
    assert len(rows["observation"][:, 0].unique(dim=0)) == 4
    assert [e.info for e in episodes] == [{"episode_reward": 5, "step_count": 5}] * 4


@both_inferences
async def test_a_primer_s_state_is_carried_by_the_policy(inference):
    lstm = LSTMModule(input_size=4, hidden_size=3, in_key="observation", out_key="features")
    policy = TensorDictSequential(
        lstm, QValueActor(torch.nn.Linear(3, 2), in_keys=["features"], action_space="one_hot")
    )

    def make():
        return cartpole().append_transform(lstm.make_tensordict_primer())

    rows = await collect(make, policy=policy, inference=inference, max_restarts=0)
    state, following = rows["recurrent_state_h"], rows["next", "recurrent_state_h"]
    assert following.all()
    assert not state[:, [0, 5]].any()
    assert torch.equal(state[:, 1:5], following[:, :4])


async def test_an_env_with_other_keys_and_a_state_gives_a_plain_policy_all_of_them():
    rows = await collect(envs.PendulumEnv, policy=lambda seen: -seen["thdot"][:, None].clamp(-2, 2))
    assert torch.equal(rows["action"][..., 0], -rows["thdot"].clamp(-2, 2))
    assert torch.equal(rows["th"][:, 1:], rows["next", "th"][:, :-1])
    assert (rows["next", "params", "g"] == 10).all()


async def test_a_batch_of_several_axes_is_flattened():
    rollout = await collect(lambda: Torch((2, 3)), policy=lambda seen: seen[:, 2] % 2)
    assert rollout.batch_size == (12, 8)
    assert_transitions(rollout, 3)


async def test_a_multi_agent_env_keeps_its_groups():
    def make():
        return envs.PettingZooWrapper(simple_spread_v4.parallel_env(max_cycles=4))

    async with small(make, total_steps=16, num_collectors=1) as pipe:
        rollout = await anext(pipe.rollouts())
        total = sum([episode.episode_return async for episode in pipe.episodes()])
    assert rollout["agent"].batch_size == (2, 8, 3)
    assert rollout["next", "truncated"][..., 0].tolist() == [[0, 0, 0, 1] * 2] * 2
    assert total == pytest.approx(rollout["next", "agent", "reward"].sum().item())


async def test_random_steps_obey_a_mask_and_leave_the_caller_s_generator_alone():
    def make():
        mask = envs.UnaryTransform(
            ["observation"], ["action_mask"], fn=lambda seen: torch.arange(2) == seen[2] % 2
        )
        return Torch().append_transform(mask)

    class Seeding(Torch):
        def _set_seed(self, seed):
            torch.manual_seed(seed)

    before = torch.get_rng_state()
    await collect(Seeding, num_collectors=1)
    assert torch.equal(torch.get_rng_state(), before)
    rows = await collect(make)
    assert torch.equal(rows["action"], rows["observation"][..., 2] % 2)


async def test_first_resets_that_draw_from_pytorch_s_generator_differ_and_repeat():
    class Drawing(Torch):
        def _reset(self, data, options=None):
            if self.seen[1] < 0:
                self.seen[0] = torch.randint(2**30, ())
            return super()._reset(data)

    first, again = [(await collect(Drawing, seed=0))["observation"][:, 0, 0] for _ in range(2)]
    assert len(first.unique()) == 4
    assert torch.equal(first, again)


async def test_a_spec_that_is_no_numbers_is_refused():
    def make():
        env = Torch()
        env.observation_spec = env.observation_spec.clone().set("mission", NonTensor())
        return env

    with pytest.raises(hr.SchemaError, match="'mission' is a NonTensor"):
        await small(make).start()


async def test_a_policy_s_other_outputs_reach_the_env():
    class Bribed(Torch):
        def _step(self, data):
            return super()._step(data).set("reward", data["bribe"])

    policy = TensorDictModule(
        lambda seen: (seen[:, 2] * 0, seen[:, 2:] / 2), ["observation"], ["action", "bribe"]
    )
    rows = await collect(Bribed, policy=policy)
    assert torch.equal(rows["next", "reward"], rows["observation"][..., 2:] / 2)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_envs_in_worker_processes_are_stepped_and_called():
    def make():
        return envs.ParallelEnv(2, Torch, mp_start_method="fork")

    async with small(make, num_collectors=1, max_restarts=0, reset_options={"a": 1}) as pipe:
        rollout = await anext(pipe.rollouts())
        assert await pipe.call("scaled", 2, plus=1) == [1, 1]
        assert await pipe.call("options") == [{"a": 1}] * 2
        with pytest.raises(hr.OptionError, match=r"use call\(\)"):
            await pipe.set_attr("level", 1)
        assert (await pipe.evaluate(3)).returns == (6, 6, 6)
    assert_transitions(rollout, 3)


async def test_attributes_reach_the_envs_of_a_serial_env_before_its_first_reset(caplog):
    async with small(lambda: envs.SerialEnv(2, Torch), env_attributes={"level": 4}) as pipe:
        assert await pipe.call("level") == [4] * 4
    assert not caplog.records
