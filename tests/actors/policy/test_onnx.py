"""A policy that runs through ONNX Runtime acts as it would in PyTorch, or is refused."""

import collections
import copy
import functools
import itertools
import logging
import os
import random
import signal
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy import stats
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import distributions, nn
from torchrl import modules
from torchrl.data import Bounded, Categorical

import headrace as hr
from headrace.actors.policy import onnx_export
from headrace.learners.networks import default_network
from tests.collecting import Scripted, both_inferences, collect, small, stamping, stamps
from tests.envs import Counter

ONNX = hr.Acting(compile="onnx")


class Net(nn.Module):
    """`forward(self, *inputs)` with these attributes. Tensors are buffers."""

    def __init__(self, forward, **attributes):
        super().__init__()
        self.function = forward
        for name, value in attributes.items():
            (self.register_buffer if torch.is_tensor(value) else self.__setattr__)(name, value)

    def forward(self, *inputs):
        return self.function(self, *inputs)


@pytest.fixture(autouse=True)
def _no_exporter_log(monkeypatch):
    """It takes seconds to write, and pytest's capture turns it on."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "addHandler", lambda handler: None)


@pytest.fixture(autouse=True)
def _validation(monkeypatch):
    """It is on for users, unless they import TorchRL."""
    monkeypatch.setattr(distributions.Distribution, "_validate_args", True)


@pytest.fixture
def exports(monkeypatch):
    """Has an entry for each export."""
    calls, export = [], onnx_export.export
    monkeypatch.setattr(onnx_export, "export", lambda *args: calls.append(1) or export(*args))
    return calls


def pictures():
    spaces = gym.spaces
    space = spaces.Dict(
        image=spaces.Box(0, 255, (2, 36, 36), np.uint8),
        time=spaces.Discrete(4),
        mask=spaces.MultiBinary(3),
    )

    def observe(time):
        image = np.random.default_rng(time).integers(255, size=(2, 36, 36), dtype=np.uint8)
        return {"image": image, "time": time, "mask": (np.arange(3) != time % 3).astype(np.int8)}

    return Scripted(space, observe, spaces.Discrete(3))


@pytest.mark.slow
async def test_every_weight_takes_effect_in_the_version_that_names_it(exports):
    def forward(self, seen):
        values = self.tied(self.head(self.body(seen))) * self.scale.exp() + self.shift.item()
        allowed = values.clone()
        allowed[seen["mask"] == 0] = -torch.inf
        return allowed.argmax(-1) * self.on, values

    head, body = nn.Linear(3, 3), default_network(pictures().observation_space, 8, 2, 3)
    buffers = {"scale": torch.zeros(3), "shift": torch.tensor(0.0), "on": torch.tensor(0)}
    net = Net(forward, body=body, head=head, tied=head, **buffers)
    policy = TensorDictModule(net, ["observation"], ["action", "values"])
    updates = [
        {},
        {"module.on": torch.tensor(1), "module.shift": torch.tensor(2.0)},
        {"module.body.0.encoders.0.layers.0.weight": torch.randn(32, 2, 8, 8)},
        {"module.tied.weight": torch.randn(3, 3), "module.scale": torch.ones(3)},
    ]
    async with small(pictures, policy=policy, acting=ONNX, max_policy_lag=0) as pipe:
        stream = pipe.rollouts()
        await anext(stream)
        for update in updates:
            version = await pipe.update_policy(update)
            policy.load_state_dict(update, strict=False)
            rollout = (await anext(stream)).flatten()
            action, values = net(rollout["observation"])
            assert (rollout["policy_version"] == version).all()
            torch.testing.assert_close(rollout["values"], values, rtol=1e-4, atol=1e-4)
            assert torch.equal(rollout["action"], action)
    assert len(exports) == 2  # One in each collector.


@pytest.mark.slow
@both_inferences
async def test_a_version_names_whole_weights_while_updates_race_with_steps(inference):
    size, seen = 50_000, set()
    async with small(policy=stamping(size), acting=ONNX, inference=inference) as pipe:
        async for rollout in pipe.rollouts():
            versions = rollout["policy_version"]
            assert torch.equal(rollout["stamp"], versions[..., None].float().expand(-1, -1, 4))
            seen.update(versions.unique().tolist())
            if len(seen) > 20:
                break
            for _ in range(5):
                await pipe.update_policy(stamps((await pipe.stats()).policy_version + 1, size))


@pytest.mark.slow
async def test_a_recurrent_policy_is_exact_in_central_batches_of_any_size(exports):
    lstm = modules.LSTMModule(input_size=4, hidden_size=6, in_key="observation", out_key="features")
    head = TensorDictModule(lambda x: (x[:, 0] > x[:, 1]).float(), ["features"], ["action"])
    policy, central = TensorDictSequential(lstm, head), hr.Central(overlap=True, max_batch=5)
    options = {"policy": policy, "inference": central, "envs_per_collector": 5, "seed": 0}
    eager = await collect("CartPole-v1", rounds=4, **options)
    exported = await collect("CartPole-v1", rounds=4, acting=ONNX, **options)
    assert eager["is_init"].sum() > 15
    assert set(exported.keys(True, True)) == set(eager.keys(True, True))
    for key in ("action", "features", ("next", "recurrent_state_c")):
        torch.testing.assert_close(exported[key], eager[key], rtol=1e-4, atol=1e-4)
    assert len(exports) == 1


EXTREMES = torch.tensor([0.0, -0.0, 1.0, -1.0, 30.0, -30.0, 200.0, -200.0])
DELICATE = {
    "epsilon": lambda x: (x.abs() + 1e-8).log(),
    "nearly one": lambda x: (x.clamp(-1, 1) * 0.999999).atanh(),
    "tanh": lambda x: (x + torch.linspace(-10, 10, 5000)[:, None, None]).tanh().abs().amax(0) > 1,
    "relu": torch.relu,
    "sigmoid": lambda x: x.clamp(min=-50).sigmoid().log(),
    "floor": lambda x: torch.div((x * 1e9).long() + 1, 7, rounding_mode="floor") % 10,
    "trunc": lambda x: torch.div((x * 1e9).long() + 1, 7, rounding_mode="trunc") % 10,
    "attention with nothing visible": lambda x: nn.functional.scaled_dot_product_attention(
        *[x.view(-1, 1, 8, 1)] * 3, attn_mask=(x == 2)[:, None, None]
    ),
    "where": lambda x: torch.where(x > 0, x > 1, x < -1),
}


@pytest.mark.slow
async def test_values_that_the_first_observations_lack_give_what_they_do_in_pytorch():
    def env():
        space = gym.spaces.Box(-np.inf, np.inf, EXTREMES.shape)
        return Scripted(space, lambda time: EXTREMES.numpy() if time else np.full(8, 2, "f"))

    def forward(seen):
        return seen[:, 0] > 0, *(function(seen) for function in DELICATE.values())

    policy = TensorDictModule(forward, ["observation"], ["action", *DELICATE])
    rollout = await collect(env, policy=policy, acting=ONNX)
    seen = rollout["observation"][0]
    torch.testing.assert_close(
        {name: rollout[name][0] for name in DELICATE},
        {name: function(seen) for name, function in DELICATE.items()},
        rtol=1e-3,
        atol=1e-4,
        equal_nan=True,
    )


CHANCES = torch.tensor([0.3, 0.7])


def chancy():
    logits = Net(lambda self, seen: self.logits.expand(len(seen), 2), logits=CHANCES.log())
    return modules.ProbabilisticActor(
        TensorDictModule(logits, ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=distributions.Categorical,
        return_log_prob=True,
    )


@pytest.mark.slow
async def test_draws_keep_their_distribution_follow_the_seed_and_never_repeat():
    options = {"policy": chancy(), "acting": ONNX, "rollout_length": 500, "rounds": 2}
    rollout = await collect(seed=1, **options)
    actions = rollout["action"]
    assert stats.binomtest(int(actions.sum()), actions.numel(), 0.7).pvalue > 1e-3
    torch.testing.assert_close(rollout["action_log_prob"], CHANCES.log()[actions])
    assert len(actions.reshape(8, 500).unique(dim=0)) == 8
    assert torch.equal((await collect(seed=1, **options))["action"], actions)


WEIGHTS = torch.tensor([1.0, 0.0, 2.0, 5.0])
DRAWS = {
    "rand": lambda x: torch.rand(len(x), 3),
    "uniform": lambda x: torch.empty_like(x).uniform_(-1, 3),
    "randn": lambda x: torch.randn_like(x.repeat(1, 9)),
    "normal": lambda x: distributions.Normal(x, 3.0).sample(),
    "rsample": lambda x: distributions.Normal(x, 3.0).rsample(),
    "exponential": lambda x: torch.empty_like(x).exponential_(4),
    "randint": lambda x: torch.randint(1, 4, x.shape),
    "randint like": lambda x: torch.randint_like(x.long(), 3),
    "bernoulli": lambda x: torch.full_like(x, 0.2).bernoulli(),
    "multinomial": lambda x: WEIGHTS.expand(len(x), 4).multinomial(1),
}


async def test_draws_are_the_very_numbers_that_pytorch_would_draw():
    def forward(seen):
        return best(seen), *(draw(seen.float()) for draw in DRAWS.values())

    policy = TensorDictModule(forward, ["observation"], ["action", *DRAWS])
    eager = await collect(policy=policy, seed=0, num_collectors=1)
    exported = await collect(policy=policy, seed=0, num_collectors=1, acting=ONNX)
    torch.testing.assert_close({k: exported[k] for k in DRAWS}, {k: eager[k] for k in DRAWS})


def best(seen):
    return seen[:, 2] % 2


def counts(self, seen):
    self.calls += 1
    return best(seen) * (self.calls < 1000)


def remembers(self, seen):
    last, self.last = getattr(self, "last", seen), seen
    return best(last)


def in_a_closure():
    generator = np.random.default_rng(0)
    return lambda seen: best(seen) * (generator.random() < 0.999)


GENERATOR = np.random.default_rng(0)


def mostly_best(seen, generator=GENERATOR):
    return best(seen) * (generator.random() < 0.999)


class Exploring:
    def __call__(self, seen):
        return best(seen) * all(self.is_greedy(seen))

    def is_greedy(self, seen):
        return [GENERATOR.random() < 0.999 for _ in seen]


def delays(self, seen):
    self.frames.append(seen.clone())
    return best(self.frames[0])


FROZEN = {
    "if": lambda x: best(x) if x.sum() > -1 else 1 - best(x),
    "if on a draw": lambda x: best(x) if torch.rand(()).item() < 2 else 0,
    "if on a buffer": Net(lambda s, x: best(x) if s.on else 0, on=torch.tensor(1)),
    "random": lambda x: best(x) * (random.random() < 2),
    "numpy's random": lambda x: best(x) * (np.random.rand() < 2),
    "generator": in_a_closure(),
    "partial": functools.partial(mostly_best, generator=random.Random(0)),
    "method": Exploring(),
    "clock": lambda x: best(x) * (time.time() > 0),
    "count": Net(lambda s, x: best(x) * (next(s.n) < 99), n=itertools.count()),
    "iterator": Net(lambda s, x: best(x) * next(s.n), n=iter([1] * 99)),
    "counter": Net(counts, calls=0),
    "counting buffer": Net(counts, calls=torch.tensor(0)),
    "memory": Net(remembers),
    "deque": Net(delays, frames=collections.deque(maxlen=1)),
    "own generator": lambda x: torch.randint(2, (len(x),), generator=torch.Generator()),
    "data": lambda x: best((x * 1).data.clone()),
    "poisson": lambda x: torch.poisson(x[:, 0].float()) % 2,
}


@pytest.mark.parametrize("policy", FROZEN.values(), ids=FROZEN)
async def test_what_an_export_would_freeze_is_refused(policy):
    with pytest.raises(hr.OptionError, match="compile='onnx' can't export the policy"):
        await small(policy=policy, acting=ONNX, num_collectors=1).start()


@pytest.mark.slow
async def test_an_operator_that_onnx_lacks_is_named():
    with pytest.raises(hr.OptionError, match=r"(?s)can't export.*digamma"):
        await small("Pendulum-v1", policy=lambda x: x[:, :1].digamma(), acting=ONNX).start()


@pytest.mark.parametrize("inference", ["local", pytest.param("central", marks=pytest.mark.slow)])
async def test_a_rollout_on_which_the_export_differs_is_never_stored(inference, monkeypatch):
    monkeypatch.setitem(onnx_export._REPLACEMENTS, torch.ops.aten.abs.default, torch.clone)
    policy = Net(lambda self, x: (x[:, :1] * 0 + self.shift).abs(), shift=torch.tensor(1.0))
    options = {"inference": inference, "max_policy_lag": 0, "num_collectors": 1}
    async with small("Pendulum-v1", policy=policy, acting=ONNX, **options) as pipe:
        stream = pipe.rollouts()
        await anext(stream)
        await pipe.update_policy({"shift": torch.tensor(-1.0)})
        with pytest.raises(hr.WorkerError, match=r"version 1, the export gives -1\.0 for 'action'"):
            await anext(stream)


@pytest.mark.slow
async def test_a_near_tie_that_falls_the_other_way_is_no_mismatch():
    def forward(self, seen):
        return torch.stack([self.layer(seen).sum(1), self.twin(seen).flip(1).sum(1)], 1).argmax(1)

    layer = nn.Linear(4, 300)
    policy = Net(forward, layer=layer, twin=copy.deepcopy(layer))
    rollout = await collect("CartPole-v1", policy=policy, acting=ONNX, rounds=5, num_collectors=1)
    assert rollout["action"].unique().tolist() == [0, 1]


@pytest.mark.parametrize(
    ("env", "policy", "name"),
    [
        pytest.param(Counter, chancy(), "module.0.module.logits", marks=pytest.mark.slow),
        pytest.param("Pendulum-v1", nn.Linear(3, 1), "bias", marks=pytest.mark.slow),
    ],
)
async def test_weights_with_nan_fail_the_pipeline_with_no_restart(env, policy, name):
    async with small(env, policy=policy, acting=ONNX, buffer=hr.ReplayBuffer(1000)) as pipe:
        await pipe.update_policy({name: policy.state_dict()[name] * torch.nan})
        with pytest.raises(hr.WorkerError, match=r"NaN.*version 1|version 1 has NaN"):
            await pipe.join()
        assert (await pipe.stats()).restarts == 0


@pytest.mark.slow
async def test_a_changed_number_that_the_export_has_frozen_is_refused():
    policy = Net(lambda self, seen: best(seen) * self.on, on=1, updates=0)
    async with small(policy=policy, acting=ONNX, num_collectors=1) as pipe:
        policy.updates = 1
        await pipe.update_policy(policy)
        policy.on = 0
        with pytest.raises(hr.SchemaError, match="attribute 'on' is 0"):
            await pipe.update_policy(policy)


@pytest.mark.slow
async def test_a_check_in_the_policy_still_holds():
    names = {"best": best}  # pytest would rewrite an `assert` in this file as an `if`.
    exec("def policy(x):\n assert (x[:, 2] <= 1).all(), 'Too late.'\n return best(x)", names)
    with pytest.raises(hr.WorkerError, match="Too late"):
        await collect(policy=names["policy"], acting=ONNX, max_restarts=0)


@pytest.mark.slow
@pytest.mark.parametrize("inference", ["local", hr.Central(actors=2, max_batch=2)])
async def test_a_factory_that_reads_its_context_gives_each_actor_its_own_policy(inference):
    def build(context):
        return lambda seen: torch.full((len(seen),), context.index)

    rollout = await collect(policy_factory=build, acting=ONNX, inference=inference)
    assert rollout["action"].tolist() == [[0] * 8] * 2 + [[1] * 8] * 2


@pytest.mark.slow
async def test_torchrl_s_epsilon_greedy_follows_its_epsilon():
    values, spec = nn.Linear(4, 2), Categorical(2)
    explore = modules.EGreedyModule(spec, eps_init=1.0)
    policy = TensorDictSequential(modules.QValueActor(values, spec=spec), explore)
    options = {"acting": ONNX, "max_policy_lag": 0, "rollout_length": 250, "seed": 0}
    async with small("CartPole-v1", policy=policy, **options) as pipe:
        stream, greedy = pipe.rollouts(), []
        for _ in range(2):
            rollout = await anext(stream)
            greedy.append(int((rollout["action"] == rollout["action_value"].argmax(-1)).sum()))
            await pipe.update_policy({"module.1.eps": torch.tensor(0.0)})
    assert stats.binomtest(greedy[0], 1000, 0.5).pvalue > 1e-3
    assert greedy[1] == 1000


def _stochastic(distribution, names, last):
    net = TensorDictModule(nn.Sequential(nn.Linear(3, 2), *last), ["observation"], names)
    return modules.ProbabilisticActor(
        net, in_keys=names, distribution_class=distribution, return_log_prob=True
    )


SPEC = Bounded(-2, 2, (1,))
CONTINUOUS = {
    "tanh normal": _stochastic(modules.TanhNormal, ["loc", "scale"], [NormalParamExtractor()]),
    "additive": TensorDictSequential(
        modules.Actor(nn.Linear(3, 1)), modules.AdditiveGaussianModule(SPEC, sigma_init=3.0)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("policy", CONTINUOUS.values(), ids=CONTINUOUS)
async def test_continuous_actors_draw_as_in_pytorch(policy):
    def env():
        seen = gym.spaces.Box(-1, 1, (3,))
        return Scripted(seen, lambda time: np.ones(3, "f"), gym.spaces.Box(-2, 2, (1,)))

    options = {"policy": policy, "rollout_length": 200, "seed": 0}
    eager, exported = await collect(env, **options), await collect(env, acting=ONNX, **options)
    assert stats.ks_2samp(eager["action"].flatten(), exported["action"].flatten()).pvalue > 1e-4


@pytest.mark.slow
async def test_on_ray_a_successor_draws_anew(ray_runtime):
    options = {"acting": ONNX, "max_policy_lag": 0, "rollout_length": 100, "seed": 0}
    async with small(policy=chancy(), runtime=ray_runtime, **options) as pipe:
        stream = pipe.rollouts()
        actions = [(await anext(stream))["action"]]
        os.kill((await pipe.stats()).actors[0].pid, signal.SIGKILL)
        await pipe.update_policy({})
        actions.append((await anext(stream))["action"])
        assert (await pipe.stats()).restarts == 1
    assert len(torch.cat(actions).unique(dim=0)) == 8


@pytest.mark.slow
async def test_a_collector_sends_no_telemetry(ray_runtime):
    class Reporting(gym.Wrapper):
        def surroundings(self):
            return os.environ.get("ORT_DISABLE_TELEMETRY")

    def env():
        return Reporting(gym.make("Pendulum-v1"))

    options = {"runtime": ray_runtime, "envs_per_collector": 1, "max_policy_lag": 0}
    async with small(env, policy=nn.Linear(3, 1), acting=ONNX, **options) as pipe:
        await anext(pipe.rollouts())
        assert await pipe.call("surroundings") == ["1", "1"]


@pytest.mark.slow
def test_an_export_in_the_callers_process_leaves_it_as_it_was():
    program = """
import logging, random, warnings, numpy, torch, torch._dynamo, headrace as hr

def state():
    drawn = random.getstate(), repr(numpy.random.get_state()), torch.get_rng_state().tolist()
    flags = torch.backends.mkldnn.enabled, torch.compiler.is_compiling(), torch.get_num_threads()
    logs = logging.getLogger("torch.onnx").level, list(logging.root.handlers)
    return drawn, flags, logs, torch.distributions.Distribution._validate_args

before, acting = state(), hr.Acting(compile="onnx")
policy = lambda seen: torch.distributions.Categorical(logits=seen[:, :2]).sample()
with hr.sync.Pipeline("CartPole-v1", policy=policy, acting=acting, runtime=hr.Inline()) as pipe:
    next(pipe.rollouts())
assert state() == before, [a == b for a, b in zip(state(), before)]
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match=r"pip install '.\[onnx\]'"):
        hr.Acting(compile="onnx")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"compile": "ONNX"}, "'onnx'"), ({"compile": "onnx", "device": "cuda"}, "on the CPU")],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(hr.OptionError, match=message):
        hr.Acting(**options)
