"""A batched env's tensors stay on its device, and give the rows that arrays would."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule

import headrace as hr
from headrace.actors.collect.tensor_worker import TensorWorker
from headrace.actors.envs.base import EnvSettings
from headrace.actors.envs.checks import Warnings
from headrace.actors.envs.env_set import EnvSet
from headrace.actors.envs.source import EnvSource
from headrace.actors.options import Context, PolicyRecipe
from headrace.actors.policy.torch_policy import TorchPolicy
from headrace.actors.transport.queue import Slot
from tests.cards import cards, device  # noqa: F401
from tests.collecting import listing_buffer, small, stored

BOX = gym.spaces.Box(-np.inf, np.inf, (2,))


class Drift:
    """Env `n` has episodes of `n + 2` steps. It reuses its tensors, and reads none of them."""

    single_observation_space, single_action_space = gym.spaces.Dict(place=BOX), BOX
    num_envs = 3

    def __init__(self, place="cpu", final=True, odd=0.0):
        self.device, self.final, self.odd = place, final, odd
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}

    def reset(self, *, seed=None, options=None):
        self.place = torch.zeros(3, 2, device=self.device)
        self.time = torch.zeros(3, device=self.device)
        self.limits = torch.arange(2, 5, device=self.device)
        return {"place": self.place}, {"time": self.time}

    def step(self, action):
        self.place += action
        self.time += 1
        action.zero_()
        ended, reward = self.time == self.limits, self.place.sum(1).double() + self.odd
        info = {"final_info": {"time": self.time.clone()}, "time": self.time}
        info |= {"final_obs": {"place": self.place.clone()}} if self.final else {}
        self.place.masked_fill_(ended[:, None], 0)
        self.time.masked_fill_(ended, 0)
        odd = self.limits == 3
        return {"place": self.place}, reward, ended & odd, ended & ~odd, info


def act(place, memory, previous_action, previous_reward, is_init, env_index):
    push = 1 + memory + env_index[:, None] + is_init + (previous_action + previous_reward) / 8
    return push + place.zero_(), memory + 1


READS = [("observation", "place"), "memory", "previous_action", "previous_reward", "is_init"]
POLICY = TensorDictModule(act, [*READS, "env_index"], ["action", ("next", "memory")])
STATE = {"memory": torch.tensor([2.0])}


async def run(env, place="cpu", **options):
    """The rows and the episodes of one collector. Central inference takes the host's path."""
    given = {"num_collectors": 1, "total_steps": 45, "rollout_length": 5, "policy": POLICY}
    given["acting"] = hr.Acting(device=place, initial_state=None if "policy" in options else STATE)
    async with small(env, **given | options) as pipe:
        if pipe.buffer:
            rows = await stored(pipe)
        else:
            rows = torch.cat([rollout async for rollout in pipe.rollouts()], 1)
        return rows, [episode async for episode in pipe.episodes()]


@pytest.mark.parametrize(
    "options",
    [
        {"recording": hr.Recording(info_keys=["time"])},
        {"recording": hr.Recording(final_fallback="previous")},
        {"recording": hr.Recording(final_fallback="reset")},
        {"random_steps": 20},
    ],
    ids=["infos", "previous", "reset", "random first"],
)
async def test_rows_and_episodes_are_those_of_the_hosts_path(options, monkeypatch):
    def env():
        return Drift(final=not getattr(options.get("recording"), "final_fallback", None))

    steps, submit = [], TorchPolicy.submit_tensors
    monkeypatch.setattr(TorchPolicy, "submit_tensors", lambda *a: steps.append(1) or submit(*a))
    expected, expected_episodes = await run(env, inference="central", **options)
    assert not steps
    rows, episodes = await run(env, **options)
    assert steps
    torch.testing.assert_close(rows.to_dict(), expected.to_dict())
    assert (episodes, len(episodes)) == (expected_episodes, 15)


async def test_on_the_meta_device_no_step_waits_for_a_value():
    envs = EnvSet(EnvSettings(hr.Recording(), None, True), Warnings())
    await envs.build(lambda: EnvSource(Drift, {}), Context(0, 1, 0), [0])
    adapter = await envs.reset([0], 0)
    recipe = PolicyRecipe(lambda: POLICY, False, hr.Acting(initial_state=STATE), 0, True)
    policy = TorchPolicy(recipe, Context(0, 1, 0), adapter.interface())
    envs.envs[0].device = "meta"
    envs.envs[0].reset()
    worker = TensorWorker(
        adapter, policy.signature, policy, device=torch.device("meta"), shares=True
    )
    with pytest.raises(NotImplementedError, match="copy out of meta tensor") as raised:
        await worker.collect(Slot(), 20, 60)
    assert "_close" in [entry.name for entry in raised.traceback]
    assert adapter.time.tolist() == [19] * 3


@pytest.mark.parametrize("stateful", [True, False])
@pytest.mark.parametrize("where", ["rollouts", "gpu buffer", "host buffer"])
async def test_tensors_on_a_gpu_reach_each_consumer(where, stateful, device):  # noqa: F811
    def buffer(place):
        return None if where == "rollouts" else listing_buffer(shards=2, device=place)

    options = {} if stateful else {"policy": lambda seen: seen["place"] + 1}
    expected, _ = await run(Drift, buffer=buffer("cpu"), **options)
    place = device if where == "gpu buffer" else "cpu"
    rows, _ = await run(lambda: Drift(device), device, buffer=buffer(place), **options)
    assert rows["action"].device == torch.device("cpu" if where == "host buffer" else device)
    for key, value in expected.items(True, True):
        assert torch.equal(rows[key].cpu(), value), key


@pytest.mark.parametrize(
    ("env", "policy", "message"),
    [
        (Drift(odd=torch.inf), POLICY, r"env gave inf for \('next', 'reward'\)|input"),
        (Drift(final=False), POLICY, "final_obs"),
        (Drift(), lambda seen: 1 / (1 - seen["place"].clamp(max=1)), "NaN or infinite.*version 0"),
    ],
    ids=["reward", "final", "action"],
)
async def test_values_are_checked_once_a_rollout(env, policy, message):
    with pytest.raises(hr.SchemaError, match=message):
        await run(lambda: env, **({} if policy is POLICY else {"policy": policy}))
