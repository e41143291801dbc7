"""However PyTorch wraps, shares or delays parameters, a version is one policy."""

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.nn.utils import prune

import headrace as hr
from tests.collecting import collect, small


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = self.critic = nn.Linear(3, 1)
        nn.init.zeros_(self.actor.weight)

    def forward(self, seen):
        return self.actor(seen)


def pendulum(policy, **options):
    return small("Pendulum-v1", policy=policy, max_policy_lag=0, **options)


async def acts_after(pipe, weights):
    stream = pipe.rollouts()
    await anext(stream)
    await pipe.update_policy(weights)
    return (await anext(stream))["action"].unique().tolist()


@pytest.mark.parametrize("name", ["actor.bias", "critic.bias"])
async def test_a_tied_weight_is_updated_under_all_its_names(name, tmp_path):
    async with pendulum(Tied()) as pipe:
        assert await acts_after(pipe, {name: [2.0]}) == [2]
        weights = await pipe.weights()
        assert weights["actor.bias"] == weights["critic.bias"] == 2
        await pipe.save(tmp_path / "run")
    async with pendulum(Tied(), restore_from=tmp_path / "run") as pipe:
        assert await acts_after(pipe, {}) == [2]


async def test_two_values_for_a_tied_weight_are_refused():
    async with pendulum(Tied()) as pipe:
        with pytest.raises(hr.SchemaError, match=r"two values.*'actor\.bias', 'critic\.bias'"):
            await pipe.update_policy({"actor.bias": [1.0], "critic.bias": [2.0]})
        assert await acts_after(pipe, {"actor.bias": [3.0], "critic.bias": [3.0]}) == [3]


class Nested(nn.Linear):
    """Has a child with the name that DataParallel gives its own."""

    def __init__(self):
        super().__init__(3, 1)
        self.module = nn.Linear(3, 1)


def keyed(net):
    return TensorDictModule(net, ["observation"], ["action"])


@pytest.mark.parametrize(
    ("acting", "learning"),
    [
        (lambda net: net, nn.DataParallel),
        (lambda net: net, lambda net: torch.compile(nn.DataParallel(net), backend="eager")),
        (lambda net: net, torch.optim.swa_utils.AveragedModel),
        (nn.Sequential, lambda net: nn.Sequential(nn.DataParallel(net))),
        (nn.DataParallel, lambda net: net),
        (keyed, lambda net: nn.DataParallel(keyed(net))),
    ],
    ids=["parallel", "compiled too", "averaged", "inside", "the policy", "tensordict"],
)
async def test_either_side_may_be_wrapped(acting, learning):
    net = nn.Linear(3, 1)
    async with pendulum(acting(net)) as pipe:
        net.load_state_dict({"weight": torch.zeros(1, 3), "bias": torch.ones(1)})
        assert await acts_after(pipe, learning(net)) == [1]


async def test_a_wrapper_s_names_are_not_taken_for_a_child_s():
    net = Nested()
    async with pendulum(net) as pipe:
        net.weight.data.zero_(), net.bias.data.fill_(1)
        assert await acts_after(pipe, nn.DataParallel(net)) == [1]


async def test_a_pruned_policy_is_copied_and_updated():
    net = prune.identity(nn.Linear(3, 1), "weight")
    async with pendulum(net) as pipe:
        assert await acts_after(pipe, {"weight_mask": torch.zeros(1, 3), "bias": [1.0]}) == [1]


@pytest.mark.parametrize("given", ["policy", "policy_factory"])
async def test_lazy_weights_are_the_same_in_every_actor(given):
    class Lazy(nn.Sequential):
        def __init__(self):
            super().__init__(nn.LazyLinear(1))

        def forward(self, seen):
            return super().forward(torch.ones_like(seen))

    rollout = await collect("Pendulum-v1", **{given: Lazy() if given == "policy" else Lazy})
    assert len(rollout["action"].unique()) == 1


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"small": torch.tensor(2**40)}, "int32 can't hold"),
        ({"half_": torch.tensor(1e9)}, "float16 can't hold"),
        ({"bias": torch.empty(1, device="meta")}, "no values here"),
        (nn.LazyLinear(1), "no values here"),
    ],
)
async def test_weights_that_would_change_on_their_way_are_refused(wrong, message):
    net = nn.Linear(3, 1)
    net.register_buffer("small", torch.tensor(0, dtype=torch.int32))
    net.register_buffer("half_", torch.tensor(0, dtype=torch.float16))
    async with pendulum(net) as pipe:
        with pytest.raises(hr.SchemaError, match=message):
            await pipe.update_policy(wrong)


async def test_a_python_float_reaches_a_float64_weight_unrounded():
    net = nn.Linear(3, 1)
    net.register_buffer("scale", torch.tensor(0, dtype=torch.float64))
    async with pendulum(net) as pipe:
        await pipe.update_policy({"scale": 0.1})
        assert (await pipe.weights())["scale"].item() == 0.1


async def test_weights_that_only_the_actors_have_made_are_published_and_saved(tmp_path):
    async with pendulum(nn.LazyLinear(1)) as pipe:
        rollout, weights = await anext(pipe.rollouts()), await pipe.weights()
        await pipe.save(tmp_path / "run")
    async with pendulum(nn.LazyLinear(1), restore_from=tmp_path / "run", seed=1) as pipe:
        rollout = torch.cat([rollout, await anext(pipe.rollouts())])
    expected = nn.functional.linear(rollout["observation"], **weights)
    torch.testing.assert_close(rollout["action"], expected)
