"""A policy that runs through ONNX Runtime acts as it would in PyTorch, or is refused."""

import functools
import itertools
import logging
import os
import random
import signal
import subprocess
import sys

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
from headrace.actors.policy.onnx import export
from headrace.actors.policy.onnx.trace import Trace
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
            setattr(self, name, nn.Buffer(value) if torch.is_tensor(value) else value)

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
    """The batch sizes that have been exported."""
    sizes, graph = [], export._graph
    monkeypatch.setattr(export, "_graph", lambda *args: sizes.append(args[1]) or graph(*args))
    return sizes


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


async def test_every_weight_takes_effect_in_the_version_that_names_it(exports):
    def forward(self, seen):
        values = self.tied(self.head(self.body(seen))) * self.scale.data.exp() + self.shift.item()
        allowed = values.data.clone()
        allowed[seen["mask"] == 0] = -torch.inf
        return allowed.argmax(-1) * self.on, values

    head, body = nn.Linear(3, 3), default_network(pictures().observation_space, 8, 3)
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
    assert exports == [2]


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
    assert exports == [2, 3]


EXTREMES = torch.tensor([0.0, -0.0, 1.0, -1.0, 30.0, -30.0, 200.0, torch.nan])
DELICATE = {
    "epsilon": lambda x: (x.abs() + 1e-8).log(),
    "nearly one": lambda x: (x.clamp(-1, 1) * 0.999999).atanh(),
    "tanh": lambda x: (x + torch.linspace(-10, 10, 5000)[:, None, None]).tanh().abs().amax(0) > 1,
    "tanh of NaN": torch.tanh,
    "relu": torch.relu,
    "sigmoid": lambda x: x.clamp(min=-50).sigmoid().log(),
    "logaddexp": lambda x: torch.logaddexp(x, x.flip(-1).abs().log()),
    "atan2": lambda x: torch.atan2(x[..., None], x[:, None]),
    "where": lambda x: torch.where(x > 0, x > 1, x < -1),
}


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


async def test_draws_keep_their_distribution_follow_the_seed_and_never_repeat():
    options = {"policy": chancy(), "acting": ONNX, "rollout_length": 500, "rounds": 2}
    rollout = await collect(seed=1, **options)
    actions = rollout["action"]
    assert stats.binomtest(int(actions.sum()), actions.numel(), 0.7).pvalue > 1e-3
    torch.testing.assert_close(rollout["action_log_prob"], CHANCES.log()[actions])
    assert len(actions.reshape(8, 500).unique(dim=0)) == 8
    assert torch.equal((await collect(seed=1, **options))["action"], actions)


def drawn(draw):
    """What `draw` gives in a trace, where it has only standard noise."""
    trace = Trace({})
    trace.run(lambda _: {"drawn": draw()}, {})
    assert trace.laws
    assert not any(torch.Tag.nondeterministic_seeded in s.operator.tags for s in trace.steps)
    return trace.values[trace.outputs["drawn"].place].flatten().numpy()


N = 20_000
WEIGHTS = torch.tensor([1.0, 0.0, 2.0, 5.0])
LAWS = {
    "rand": (lambda: torch.rand(N), stats.uniform()),
    "uniform": (lambda: torch.empty(N).uniform_(-1, 3), stats.uniform(-1, 4)),
    "randn": (lambda: torch.randn_like(torch.empty(N)), stats.norm()),
    "normal": (lambda: distributions.Normal(1.0, 3.0).sample((N,)), stats.norm(1, 3)),
    "rsample": (lambda: distributions.Normal(1.0, 3.0).rsample((N,)), stats.norm(1, 3)),
    "exponential": (lambda: torch.empty(N).exponential_(4), stats.expon(0, 0.25)),
    "log normal": (lambda: torch.empty(N).log_normal_(0, 0.5), stats.lognorm(0.5)),
    "gamma": (lambda: distributions.Gamma(0.4, 2.0).sample((N,)), stats.gamma(0.4, 0, 0.5)),
    "beta": (lambda: distributions.Beta(0.7, 3.0).sample((N,)), stats.beta(0.7, 3)),
}
CHOICES = {
    "randint": (lambda: torch.randint(1, 4, (N,)), [0, 1, 1, 1]),
    "randint like": (lambda: torch.randint_like(torch.zeros(N).long(), 3), [1, 1, 1]),
    "random": (lambda: torch.zeros(N).random_(2), [1, 1]),
    "bernoulli": (lambda: torch.full((N,), 0.2).bernoulli(), [4, 1]),
    "dropout": (lambda: nn.functional.dropout(torch.ones(N), 0.75), [3, 0, 0, 0, 1]),
    "multinomial": (lambda: WEIGHTS.expand(N, 4).multinomial(1), WEIGHTS),
    "replacement": (lambda: WEIGHTS.multinomial(N, replacement=True), WEIGHTS),
    "second of two": (lambda: WEIGHTS[:3].expand(N, 3).multinomial(2)[:, 1], [2, 0, 1]),
    "gumbel": (lambda: nn.functional.gumbel_softmax(WEIGHTS.log().expand(N, 4)).argmax(1), WEIGHTS),
}


@pytest.mark.parametrize(("draw", "law"), LAWS.values(), ids=LAWS)
def test_continuous_draws_keep_their_law(draw, law):
    assert stats.kstest(drawn(draw), law.cdf).pvalue > 1e-3


@pytest.mark.parametrize(("draw", "weights"), CHOICES.values(), ids=CHOICES)
def test_discrete_draws_keep_their_law(draw, weights):
    counts, weights = np.bincount(drawn(draw).astype(int)), np.array(list(map(float, weights)))
    assert ((counts > 0) == (weights > 0)).all()
    expected = N * weights[weights > 0] / weights.sum()
    assert stats.chisquare(counts[counts > 0], expected).pvalue > 1e-3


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


def with_a_view():
    net = Net(lambda self, seen: best(seen) * self.views[0], table=torch.ones(2))
    net.views = [net.table[1]]
    return net


READS = "reads the value of a tensor, at .*test_onnx.py"
FROZEN = {
    "if": (lambda x: best(x) if x.sum() > -1 else 1 - best(x), f"{READS}.*x.sum"),
    "if in a sequence": (
        TensorDictSequential(
            TensorDictModule(
                lambda x: best(x) if x.any() else best(-x), ["observation"], ["action"]
            )
        ),
        "reads the value of a tensor, at .*<lambda>",
    ),
    "if on a draw": (lambda x: best(x) if torch.rand(()).item() < 2 else 0, READS),
    "if on a buffer": (Net(lambda s, x: best(x) if s.on else 0, on=torch.tensor(1)), READS),
    "float": (lambda x: best(x) * (float(x.sum()) > -1), READS),
    "set": (lambda x: best(x) * (x[0, 2].long().item() in {0, 1}), READS),
    "numpy": (lambda x: best(x.numpy()), READS),
    "asarray": (lambda x: best(np.asarray(x)), READS),
    "list": (lambda x: best(x).tolist(), READS),
    "tensor of items": (lambda x: torch.tensor([row[2] % 2 for row in x]), READS),
    "mask": (lambda x: best(x[x[:, 0] > -1]), "shape of a tensor depends on its values"),
    "random": (lambda x: best(x) * (random.random() < 2), "state of `random`"),
    "numpy's random": (lambda x: best(x) * (np.random.rand() < 2), "state of `numpy.random`"),
    "generator": (in_a_closure(), "state of `generator`"),
    "default": (mostly_best, "state of `generator`"),
    "partial": (functools.partial(mostly_best, generator=random.Random(0)), "state of `generator`"),
    "method": (Exploring(), "state of `GENERATOR`"),
    "count": (Net(lambda s, x: best(x) * (next(s.n) < 99), n=itertools.count()), "`policy.n`"),
    "counter": (Net(counts, calls=0), "state of `policy.calls`"),
    "counting buffer": (Net(counts, calls=torch.tensor(0)), "keeps a tensor.*calls"),
    "memory": (Net(remembers), "keeps a tensor"),
    "view": (with_a_view(), "view of a weight"),
    "outside": (lambda x: best(x) * (torch.tensor(os.urandom(6).__hash__()) != 0), "constants"),
    "poisson": (lambda x: torch.poisson(x[:, 0].float()) % 2, "draws with poisson"),
}


@pytest.mark.parametrize(("policy", "why"), FROZEN.values(), ids=FROZEN)
async def test_what_an_export_would_freeze_is_refused_with_the_reason(policy, why):
    with pytest.raises(hr.OptionError, match=f"can't export the policy, as .*{why}"):
        await small(policy=policy, acting=ONNX).start()


@pytest.mark.slow
async def test_an_operator_that_onnx_lacks_is_named():
    with pytest.raises(hr.OptionError, match=r"ONNX can't express.*digamma"):
        await small("Pendulum-v1", policy=lambda x: x[:, :1].digamma(), acting=ONNX).start()


@pytest.mark.slow
async def test_an_export_that_gives_other_values_is_refused():
    """The stand-in for lgamma holds only for positive numbers."""
    with pytest.raises(hr.OptionError, match="its export gives nan for 'action' where"):
        await small("Pendulum-v1", policy=lambda x: (x[:, :1] - 2).lgamma(), acting=ONNX).start()


@pytest.mark.parametrize(
    ("env", "policy", "name"),
    [
        (Counter, chancy(), "module.0.module.logits"),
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
async def test_a_check_in_the_policy_still_holds():
    def policy(seen):
        if (seen[:, 2] > 1).any():
            raise ValueError("Too late.")
        return best(seen)

    with pytest.raises(hr.WorkerError, match=r"failed its check at .*if \(seen"):
        await collect(policy=policy, acting=ONNX, max_restarts=0)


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


SPEC, HALVES = Bounded(-2, 2, (1,)), Net(lambda self, x: x.exp().chunk(2, -1))
CONTINUOUS = {
    "tanh normal": _stochastic(modules.TanhNormal, ["loc", "scale"], [NormalParamExtractor()]),
    "beta": _stochastic(distributions.Beta, ["concentration1", "concentration0"], [HALVES]),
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
async def test_on_ray_one_actor_exports_and_a_successor_draws_anew(ray_runtime):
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
async def test_a_collector_imports_no_pytorch_and_sends_no_telemetry(ray_runtime):
    class Reporting(gym.Wrapper):
        def surroundings(self):
            return "torch" in sys.modules, os.environ.get("ORT_DISABLE_TELEMETRY")

    def env():
        return Reporting(gym.make("Pendulum-v1"))

    options = {"runtime": ray_runtime, "envs_per_collector": 1, "max_policy_lag": 0}
    async with small(env, policy=nn.Linear(3, 1), acting=ONNX, **options) as pipe:
        await anext(pipe.rollouts())
        assert await pipe.call("surroundings") == [(True, "1"), (False, "1")]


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


async def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match=r"pip install 'headrace\[onnx\]'"):
        await small(policy=best, acting=ONNX).start()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"compile": "ONNX"}, "'onnx'"), ({"compile": "onnx", "device": "cuda"}, "on the CPU")],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(hr.OptionError, match=message):
        hr.Acting(**options)
