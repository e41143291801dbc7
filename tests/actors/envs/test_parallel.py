"""A row of a parallel PettingZoo env is one joint step, in TorchRL's layout."""

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
import torch
from mpe2 import simple_spread_v4, simple_tag_v4
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.envs import PettingZooWrapper

import headrace as hr
from tests.collecting import both_inferences, collect, small
from tests.kinds import Joint


async def test_an_agent_that_has_left_is_masked_and_stays_done():
    agent = (rollout := await collect(Joint))["agent"][0, :4]
    following = rollout["next", "agent"][0, :4]
    assert agent["mask"][:, 1].tolist() == [True, False, False, True]
    assert following["mask"].tolist() == [[1, 0], [1, 0], [0, 0], [1, 0]]
    assert following["observation"][:, 1, 2].tolist() == [1, 0, 0, 1]
    assert following["reward"][..., 0].tolist() == [[1, 1], [2, 0], [3, 0], [1, 1]]
    assert following["terminated"][..., 0].tolist() == [[0, 1], [0, 1], [1, 1], [0, 1]]
    assert rollout["next", "terminated"][0, :4, 0].tolist() == [0, 0, 1, 0]
    assert "state" not in rollout


async def test_an_agent_may_join_later():
    class Late(Joint):
        def reset(self, seed=None, options=None):
            seen, info = super().reset(seed, options)
            self.agents.remove("agent_1")
            return {"agent_0": seen["agent_0"]}, info

        def step(self, actions):
            seen, *rest = super().step(actions)
            if self.times["agent_0"] == 1:
                self.agents.append("agent_1")
                seen["agent_1"] = self.observe("agent_1")
            return seen, *rest

    rollout = (await collect(Late, max_restarts=0))[0, :3]
    assert rollout["agent", "mask"][:, 1].tolist() == [False, True, False]
    assert rollout["next", "agent", "done"][:, 1, 0].tolist() == [False, True, True]


@both_inferences
async def test_a_group_has_its_agent_axis_wherever_it_is_met(inference):
    def act(agents):
        assert agents.batch_size[1:] == (2,)
        return agents["observation"][..., 2] % 2

    def check(rollout):
        assert rollout["agent"].batch_size == rollout["next", "agent"].batch_size == (2, 8, 2)
        return rollout

    policy = TensorDictModule(act, ["agent"], [("agent", "action")])
    options = {"policy": policy, "inference": inference, "postprocess": check, "max_restarts": 0}
    async with small(Joint, **options) as pipe:
        for lazy in (False, True):
            check(await anext(pipe.rollouts(lazy=lazy)))


async def test_a_sampled_group_has_its_agent_axis():
    async with small(Joint, buffer=hr.ReplayBuffer(999)) as pipe:
        assert (await pipe.sample(5))["next", "agent"].batch_size == (5, 2)
        assert (await pipe.sample(5, sequence_length=3))["agent"].batch_size == (5, 3, 2)


@pytest.mark.parametrize("agents", [(), (2,)], ids=["no group", "a group"])
async def test_written_rows_keep_the_groups_that_they_have_through_a_checkpoint(agents, tmp_path):
    arm = TensorDict(action=torch.zeros(4, 2), mask=torch.ones(4, 2), batch_size=(4, *agents))
    async with hr.ReplayBuffer(9, runtime=hr.Inline()) as buffer:
        await buffer.extend(TensorDict(arm=arm, batch_size=4))
        await buffer.save(tmp_path / "rows")
    async with hr.ReplayBuffer(9, runtime=hr.Inline()) as buffer:
        await buffer.restore(tmp_path / "rows")
        assert (await buffer.sample(5))["arm"].batch_size == (5, *agents)


@pytest.mark.parametrize(
    "wrap", [lambda a: {"agent": {"action": a}}, lambda a: {"agent": a}, lambda a: a]
)
async def test_a_plain_policy_gets_the_groups_and_returns_their_actions(wrap):
    def policy(seen):
        return wrap(seen["agent"]["observation"][..., 2] % 2)

    agent = (await collect(Joint, policy=policy))["agent"]
    assert torch.equal(agent["action"], agent["observation"][..., 2] % 2)


class InInfo(Joint):
    """Allows only the action that is the step's parity."""

    def mask(self, agent):
        return np.eye(2, dtype=np.int8)[self.times[agent] % 2]

    def with_masks(self, seen, info):
        return seen, {agent: {"action_mask": self.mask(agent)} for agent in seen}

    def reset(self, seed=None, options=None):
        return self.with_masks(*super().reset(seed, options))

    def step(self, actions):
        seen, *rest, info = super().step(actions)
        seen, info = self.with_masks(seen, info)
        return seen, *rest, info


class InObservation(InInfo):
    def observation_space(self, agent):
        own = super().observation_space(agent)
        return gym.spaces.Dict(observation=own, action_mask=gym.spaces.MultiBinary(2))

    def with_masks(self, seen, info):
        return {a: {"observation": o, "action_mask": self.mask(a)} for a, o in seen.items()}, info


@pytest.mark.parametrize(
    ("env", "key"), [(InInfo, "observation"), (InObservation, ("observation", "observation"))]
)
async def test_masks_get_a_key_of_their_own_and_random_steps_obey_them(env, key):
    agent = (await collect(env))["agent"]
    present = agent[agent["mask"]]
    assert torch.equal(present["action_mask"], torch.eye(2)[present[key][:, 2] % 2].bool())
    assert torch.equal(present["action"], present[key][:, 2] % 2)


async def test_unequal_spaces_in_a_group_are_refused():
    class Unequal(Joint):
        def action_space(self, agent):
            return gym.spaces.Discrete(2 + self.possible_agents.index(agent))

    with pytest.raises(hr.SchemaError, match=r"group 'agent'.*Discrete\(2\).*Discrete\(3\)"):
        await small(Unequal).start()
    assert "listener" in await collect(lambda: Unequal({"speaker_0": 2, "listener": 2}))


async def test_agents_named_like_a_row_s_key_get_a_group_of_another_name():
    from mpe2 import collect_treasure_v1

    rollout = await collect(collect_treasure_v1.parallel_env, num_collectors=1)
    assert rollout["collector_agents"].batch_size == (2, 8, 6)
    assert list(rollout["collector"].keys()) == ["traj_ids"]


@pytest.mark.parametrize("seed", range(4))
async def test_agents_that_come_and_go_have_the_n_step_rows_of_their_own_lives(seed):
    """The model: each agent counts its steps, is paid that number, and leaves after its life."""
    random = np.random.default_rng(seed)
    lives = {f"agent_{n}": int(random.integers(1, 7)) for n in range(3)}
    is_cut, n_step = dict(zip(lives, random.random(3) < 0.5, strict=True)), 2 + seed % 3

    class Shifts(Joint):
        def step(self, actions):
            seen, rewards, over, _, info = super().step(actions)
            cut = {agent: over[agent] and is_cut[agent] for agent in over}
            return seen, rewards, {agent: over[agent] > cut[agent] for agent in over}, cut, info

    options = {"buffer": hr.ReplayBuffer(999), "total_steps": 120, "rollout_length": 5}
    async with small(lambda: Shifts(lives), seed=seed, **options) as pipe:
        await pipe.join()
        batch = await pipe.sample(200, n_step=n_step, gamma=0.5)
        assert {e.episode_return async for e in pipe.episodes()} == {
            sum(life * (life + 1) / 2 for life in lives.values())
        }
    for number, (agent, life) in enumerate(lives.items()):
        rows = batch[batch["agent", "mask"][:, number]]
        before, after = rows["agent"][:, number], rows["next", "agent"][:, number]
        time = before["observation"][:, 2]
        steps = torch.minimum(rows["steps_to_next_obs"].reshape(-1), life - time)
        left = time + steps == life
        assert torch.equal(after["observation"][:, 2], time + steps)
        paid = sum(0.5**n * (time + n + 1) * (n < steps) for n in range(n_step))
        assert torch.equal(after["reward"][:, 0], paid)
        assert torch.equal(after["truncated"][:, 0], left & bool(is_cut[agent]))
        assert torch.equal(before["discount"][:, 0], 0.5**steps * ~(left & (not is_cut[agent])))


async def test_an_env_that_keeps_something_else_as_its_state_has_none():
    rollout = await collect(lambda: pettingzoo.make("parallel", "classic/rps-v2"))
    assert "state" not in rollout
    assert torch.equal(
        rollout["next", "player", "observation"], rollout["player", "action"].flip(2)
    )


async def test_mpe_s_groups_have_torchrl_s_keys_and_shapes():
    rollout = await collect(simple_tag_v4.parallel_env)
    theirs = PettingZooWrapper(simple_tag_v4.parallel_env(), use_mask=True, return_state=True)
    for key, value in theirs.rollout(2).items(True, True):
        if key[0] == "next" or key[-1] in ("observation", "action", "mask") or key == "state":
            assert (rollout[key].shape[2:], rollout[key].dtype) == (value.shape[1:], value.dtype)


async def test_mpe_s_steps_are_those_that_a_replay_gives():
    seeds = []

    def make(context):
        seeds.append(context.seed)
        return simple_spread_v4.parallel_env(max_cycles=5)

    options = {"num_collectors": 1, "envs_per_collector": 1, "total_steps": 8}
    async with small(make, **options) as pipe:
        rows = (await anext(pipe.rollouts()))[0]
        episodes = [episode async for episode in pipe.episodes()]
    env = simple_spread_v4.parallel_env(max_cycles=5)
    env.reset(seed=seeds[0])
    for row in rows:
        assert row["state"].tolist() == env.state().tolist()
        seen, rewards, *_ = env.step(dict(zip(env.agents, row["agent", "action"].tolist())))  # noqa: B905
        assert row["next", "agent", "observation"].tolist() == [a.tolist() for a in seen.values()]
        assert row["next", "agent", "reward"][:, 0].tolist() == pytest.approx([*rewards.values()])
        assert (row["next", "truncated"], row["next", "terminated"]) == (not env.agents, False)
        if not env.agents:
            env.reset()
    total = rows["next", "agent", "reward"][:5].sum().item()
    assert [episode.episode_return for episode in episodes] == [pytest.approx(total)]
