"""Every public call runs beside a ticking task, on an input that makes it slow.

Work is counted, never timed. A large input is memory that nobody has touched, so the kernel counts
a page fault for the thread that works through it. Slow code of the user's, and a lock that another
holds, go on only when the ticker has had more turns.
"""

import asyncio
import contextlib
import ctypes
import inspect
import resource
import threading
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack

import headrace as hr
from tests.buffers import buffer
from tests.collecting import small, stamping
from tests.envs import Counter

LARGE = 64 << 20  # Bytes of a slow call's input or result.
A_TURN = 40 << 20  # Bytes that a call may work through in one turn of its caller's loop.
WIDTH = 1 << 14
ROWS = LARGE // WIDTH
_PR_SET_THP_DISABLE = 41


def _touched():
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt * resource.getpagesize()


class Scene(contextlib.AsyncExitStack):
    """What a case sets up, and the ticker that runs beside its call."""

    def __init__(self, folder):
        super().__init__()
        self.path, self.thread = folder / "file", threading.get_ident()
        self.ticking, self.turns, self.most, self.blocked = False, 0, 0, False

    async def beside_the_ticker(self, call):
        task, self.ticking = asyncio.ensure_future(call), True
        try:
            while not task.done():
                before = _touched()
                await asyncio.sleep(0.001)
                self.turns, self.most = self.turns + 1, max(self.most, _touched() - before)
        finally:
            self.ticking = False
        task.result()

    def stall(self):
        """Slow code: it takes three of the ticker's turns."""
        self.blocked |= self.ticking and threading.get_ident() == self.thread
        until = self.turns + 3
        while self.ticking and not self.blocked and self.turns < until:
            time.sleep(0.001)

    def hold(self, lock, unlock):
        """Have another thread hold a lock, until the ticker has had some turns."""
        held = threading.Event()

        def work():
            lock()
            held.set()
            give_up = time.monotonic() + 20
            while self.turns < 10 and not self.blocked:
                time.sleep(0.001)
                self.blocked |= time.monotonic() > give_up
            unlock()

        threading.Thread(target=work, daemon=True).start()
        held.wait()

    async def buffer(self, data=None, capacity=ROWS, **options):
        replay = await self.enter_async_context(buffer(capacity, **options))
        if data is not None:
            await replay.extend(data)
        return replay

    async def mix(self):
        return hr.mix({await self.buffer(episodes(8)): 0.5 for _ in range(2)})

    async def locked(self):
        replay = await self.buffer(episodes(8, 2), sampler=hr.Prioritized())
        ring = replay._service.client.rings[0]
        self.hold(ring.lock, ring.unlock)
        return replay

    def env(self):
        self.stall()
        return Slow(self.stall)

    async def pipeline(self, env=None, **options):
        pipe = small(env or self.env, **{"num_collectors": 1, "envs_per_collector": 1} | options)
        return await self.enter_async_context(pipe)

    async def heavy(self, kind):
        return await self.publishing(Heavy(), kind)

    async def publishing(self, policy, kind):
        """A buffer or a paused pipeline with those weights, or a connection to the pipeline."""
        if kind is hr.ReplayBuffer:
            replay = await self.buffer(capacity=8)
            await replay.update_policy(policy)
            return replay
        pipe = await self.pipeline(policy=policy, name="ticking", max_policy_lag=0)
        return await self.connected(pipe, kind)

    async def connected(self, pipe, kind):
        attached = kind is hr.AttachedPipeline
        return await self.enter_async_context(await hr.connect("ticking")) if attached else pipe

    async def reader(self, kind, data, **options):
        """Something of this kind to sample the data through."""
        replay = await self.buffer(data, **options)
        if kind is hr.ReplayBuffer:
            return replay
        pipe = await self.pipeline(
            buffer=replay, postprocess=nothing, total_steps=8, name="ticking"
        )
        return await self.connected(pipe, kind)


class Slow(Counter):
    def __init__(self, stall):
        super().__init__()
        self.stall = stall

    def step(self, action):
        self.stall()
        return super().step(action)

    def close(self):
        self.stall()


class Wide(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (LARGE // 16,), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(LARGE // 16, np.uint8), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


class Heavy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", untouched(LARGE // 4, dtype=np.float32))

    def forward(self, observation):
        return observation[:, 0] * 0


class Stalling(hr.Sampler):
    def __init__(self, stall):
        self.stall = stall

    def mass(self, shard):
        return len(shard.rows)

    def draw(self, shard, count, random):
        self.stall()
        return random.integers(shard.rows.start, shard.rows.stop, count)


def nothing(rollout):
    return rollout[:0]


def untouched(*shape, dtype=np.uint8):
    return torch.from_numpy(np.zeros(shape, dtype))


def episodes(rows, width=WIDTH, length=8):
    """`[1, rows]` steps, in episodes of `length`."""
    time = torch.arange(rows).reshape(1, rows, 1) % length
    ahead = {"observation": untouched(1, rows, width // 2), "reward": time.float()}
    data = {"observation": untouched(1, rows, width // 2), "is_init": time == 0}
    return TensorDict(data | {"next": ahead | {"done": time == length - 1}}, [1, rows])


CASES = {}
READERS = (hr.ReplayBuffer, hr.Pipeline, hr.AttachedPipeline)


def case(method, kinds, *variants):
    """Adds a function of (scene, kind, variant) that sets up a call, and returns it unawaited.

    The first kind gets every variant, and the others, which share its code, the first.
    """

    def add(function):
        for place, kind in enumerate(kinds if isinstance(kinds, tuple) else [kinds]):
            for variant in (variants[:1] if place else variants) or [None]:
                name = f"{kind.__name__}.{method}" + (f"({variant})" if variant else "")
                CASES[name] = lambda scene, k=kind, v=variant: function(scene, k, v)

    return add


SAMPLES = {
    "rows": ({}, {}),
    "prioritized": ({"sampler": hr.Prioritized()}, {}),
    "passes": ({"sampler": hr.WithoutReplacement(), "shards": 2}, {}),
    "compact": ({"compact": True}, {}),
    "sequences": ({}, {"sequence_length": 4}),
    "sequences in passes": ({"sampler": hr.WithoutReplacement()}, {"sequence_length": 4}),
    "padded": ({}, {"sequence_length": 16, "boundary": "pad"}),
    "n-step": ({}, {"n_step": 4, "gamma": 0.5}),
    "episodes": ({}, {"sequence_length": 8, "boundary": "episode"}),
    "future": ({}, {"future": hr.Future(["observation", "next"]), "keys": ["is_init"]}),
    "recent": ({"sampler": hr.Recent(100)}, {}),
}


@case("sample", READERS, *SAMPLES)
async def _(scene, kind, variant):
    options, form = SAMPLES[variant]
    reader = await scene.reader(kind, episodes(256), **options)
    await reader.sample(1, **form)
    return reader.sample(ROWS // form.get("sequence_length", 1), **form)


@case("sample", hr.ReplayBuffer, "many short rows")
async def _(scene, kind, variant):
    return (await scene.buffer(episodes(256, 2), sampler=hr.Prioritized())).sample(LARGE // 32)


@case("sample", hr.ReplayBuffer, "a slow sampler")
async def _(scene, kind, variant):
    return (await scene.buffer(episodes(8), sampler=Stalling(scene.stall))).sample(1)


@case("sample", hr.ReplayBuffer, "a queue")
async def _(scene, kind, variant):
    return (await scene.buffer(episodes(ROWS), 2 * ROWS, sampler=hr.Fifo())).sample(ROWS)


@case("sample", hr.ReplayBuffer, "hindsight")
async def _(scene, kind, variant):
    goals = {name: untouched(1, 8, WIDTH // 4) for name in ("achieved_goal", "desired_goal")}
    rows = {"observation": goals, "next": {"observation": goals, "reward": torch.zeros(1, 8, 1)}}
    replay = await scene.buffer(TensorDict(rows, [1, 8]))
    return replay.sample(ROWS, future=hr.Hindsight(lambda achieved, goal, info: goal[:, 0]))


@case("sample", hr.Mix)
async def _(scene, kind, variant):
    return (await scene.mix()).sample(ROWS)


@case("batches", hr.Mix)
async def _(scene, kind, variant):
    return anext((await scene.mix()).batches(ROWS, prefetch=0))


@case("update", hr.Mix)
async def _(scene, kind, variant):
    return hr.mix({await scene.locked(): 1}).update(
        [0], {("next", "reward"): torch.ones(1, 1)}, [0]
    )


@case("update_priority", hr.Mix)
async def _(scene, kind, variant):
    return hr.mix({await scene.locked(): 1}).update_priority([0], [1.0], [0])


@case("get", READERS)
async def _(scene, kind, variant):
    return (await scene.reader(kind, episodes(8))).get([0] * ROWS)


@case("rows", READERS)
async def _(scene, kind, variant):
    return anext((await scene.reader(kind, episodes(ROWS), shards=2)).rows(ROWS))


@case("update", READERS, "dense", "strided", "narrower")
async def _(scene, kind, variant):
    reader = await scene.reader(kind, {"x": untouched(8, 128, 128, dtype=np.int16)})
    values = untouched(ROWS, 128, 128, dtype=np.uint8 if variant == "narrower" else np.int16)
    return reader.update([0] * ROWS, {"x": values.mT if variant == "strided" else values})


@case("update", hr.ReplayBuffer, "locked")
async def _(scene, kind, variant):
    return (await scene.locked()).update([0], {("next", "reward"): torch.ones(1, 1)})


def _transitions():
    return episodes(ROWS, length=512).set("action", torch.zeros(1, ROWS, dtype=torch.int64))


@case("export", READERS)
async def _(scene, kind, variant):
    return (await scene.reader(kind, _transitions())).export(scene.path / "dataset-v0")


@case("load", READERS)
async def _(scene, kind, variant):
    seen, flags = np.zeros((ROWS, WIDTH), np.uint8), np.arange(ROWS) % 512 == 511
    np.savez(scene.path, observations=seen, actions=flags * 1, rewards=flags * 1.0, terminals=flags)
    return (await scene.reader(kind, None)).load(f"{scene.path}.npz", max_episode_steps=1000)


@case("batches", READERS, "prefetch=0", "prefetch=1")
async def _(scene, kind, variant):
    batches = (await scene.reader(kind, episodes(256))).batches(ROWS, prefetch=int(variant[-1]))
    scene.callback(batches.close)
    return anext(batches)


@case("update_priority", READERS, "many", "many in an array")
async def _(scene, kind, variant):
    reader = await scene.reader(kind, episodes(8), sampler=hr.Prioritized())
    arguments = untouched(LARGE // 16, dtype=np.int64), untouched(LARGE // 16, dtype=np.float64)
    return reader.update_priority(*(arguments if variant == "many" else map(np.asarray, arguments)))


@case("update_priority", hr.ReplayBuffer, "locked")
async def _(scene, kind, variant):
    return (await scene.locked()).update_priority([0], [1.0])


def _read_only(array):
    array.flags.writeable = False
    return array


WRITES = {
    "dense": lambda: episodes(ROWS),
    "lazy": lambda: lazy_stack(list(episodes(ROWS)[0].reshape(64, -1).unbind(0))),
    "strided": lambda: {"x": untouched(ROWS, 128, 128).mT},
    "read-only, as a memmap": lambda: {"x": _read_only(np.zeros((ROWS, WIDTH), np.uint8))},
    "a list of arrays": lambda: {"x": list(np.zeros((ROWS, WIDTH), np.uint8))},
    "many short rows": lambda: {"x": untouched(LARGE // 8, dtype=np.int64)},
}


@case("extend", hr.ReplayBuffer, *WRITES)
async def _(scene, kind, variant):
    return (await scene.buffer()).extend(WRITES[variant]())


@case("extend", hr.ReplayBuffer, "locked")
async def _(scene, kind, variant):
    return (await scene.locked()).extend(episodes(8, 2))


@case("add", hr.ReplayBuffer)
async def _(scene, kind, variant):
    return (await scene.buffer(capacity=1)).add({"x": untouched(LARGE)})


@case("finish", hr.ReplayBuffer)
async def _(scene, kind, variant):
    return (await scene.locked()).finish()


@case("clear", hr.ReplayBuffer)
async def _(scene, kind, variant):
    return (await scene.locked()).clear()


@case("stats", hr.ReplayBuffer)
async def _(scene, kind, variant):
    return (await scene.locked()).stats()


@case("save", hr.ReplayBuffer)
async def _(scene, kind, variant):
    return (await scene.buffer(episodes(ROWS))).save(scene.path)


@case("restore", hr.ReplayBuffer)
async def _(scene, kind, variant):
    await (await scene.buffer(episodes(ROWS))).save(scene.path)
    return (await scene.buffer(shards=2)).restore(scene.path)


@case("start", hr.ReplayBuffer)
async def _(scene, kind, variant):
    return scene.buffer(transform_factory=scene.stall)


@case("close", hr.ReplayBuffer)
async def _(scene, kind, variant):
    return (await scene.locked()).close()


@case("start", hr.Pipeline)
async def _(scene, kind, variant):
    return scene.pipeline(policy=Heavy())


# This and `save(extra=)` read what they are given in one turn, so that no other task's optimizer
# step can tear it. A partial update still has to carry the other weights over.
@case("update_policy", READERS)
async def _(scene, kind, variant):
    return (await scene.heavy(kind)).update_policy({})


# It also writes the module in one turn, so this case is its wait for a version.
@case("pull_policy", READERS)
async def _(scene, kind, variant):
    module = stamping()
    holder = await scene.publishing(module, kind)

    async def publish_later():
        await asyncio.sleep(0.1)
        await holder.update_policy(module)

    return asyncio.gather(holder.pull_policy(module, newer_than=0), publish_later())


@case("weights", READERS)
async def _(scene, kind, variant):
    return (await scene.heavy(kind)).weights()


@case("save", hr.Pipeline)
async def _(scene, kind, variant):
    return (await scene.heavy(kind)).save(scene.path)


@case("rollouts", hr.Pipeline, "copied", "lazy")
async def _(scene, kind, variant):
    return anext((await scene.pipeline(Wide, total_steps=8)).rollouts(lazy=variant == "lazy"))


async def _held_up(scene, kind=hr.Pipeline, **options):
    """A pipeline whose env is in a slow step, or is about to be."""
    pipe = await scene.pipeline(buffer=buffer(100), name="ticking", **options)
    return await scene.connected(pipe, kind)


@case("episodes", hr.Pipeline)
async def _(scene, kind, variant):
    return anext((await _held_up(scene)).episodes())


@case("join", hr.Pipeline)
async def _(scene, kind, variant):
    return (await _held_up(scene, total_steps=16)).join()


def _beside_a_slow_env(method, kinds, *arguments):
    @case(method, kinds)
    async def _(scene, kind, variant):
        return getattr(await _held_up(scene, kind), method)(*arguments)


_beside_a_slow_env("pause", hr.Pipeline)
_beside_a_slow_env("resume", hr.Pipeline)
_beside_a_slow_env("call", READERS[1:], "stall")
_beside_a_slow_env("set_attr", READERS[1:], "length", 4)
_beside_a_slow_env("scale", READERS[1:], 3)
_beside_a_slow_env("evaluate", READERS[1:], 1)
_beside_a_slow_env("stats", READERS[1:])
_beside_a_slow_env("close", READERS[1:])
_beside_a_slow_env("start", hr.AttachedPipeline)


@case("read_checkpoint", hr)
async def _(scene, kind, variant):
    await (await scene.heavy(hr.Pipeline)).save(scene.path)
    return hr.read_checkpoint(scene.path)


@case("evaluate", hr)
async def _(scene, kind, variant):
    return hr.evaluate(scene.env, Heavy(), 1)


@case("connect", hr)
async def _(scene, kind, variant):
    return scene.connected(await _held_up(scene), hr.AttachedPipeline)


@pytest.fixture
def _small_pages():
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    yield
    prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (0, 0, 0, 0)))


@pytest.mark.slow
@pytest.mark.usefixtures("_small_pages")
@pytest.mark.parametrize("name", CASES)
async def test_a_slow_call_gives_the_loop_its_turns(name, tmp_path):
    async with Scene(tmp_path) as scene:
        await scene.beside_the_ticker(await CASES[name](scene))
    assert not scene.blocked
    assert scene.most >> 20 <= A_TURN >> 20, "MiB that the call worked through in one turn"


@pytest.mark.usefixtures("_small_pages")
async def test_the_ticker_notices_a_call_that_keeps_the_loop(tmp_path):
    async def greedy():
        untouched(LARGE).max()
        scene.stall()

    await (scene := Scene(tmp_path)).beside_the_ticker(greedy())
    assert scene.blocked
    assert scene.most > A_TURN


def test_every_public_call_has_a_case():
    public = {f"headrace.{n}" for n in hr.__all__ if inspect.iscoroutinefunction(getattr(hr, n))}
    for kind in (*READERS, hr.Mix):
        methods = inspect.getmembers(kind, inspect.isfunction)
        public |= {f"{kind.__name__}.{name}" for name, _ in methods if not name.startswith("_")}
    assert public == {name.partition("(")[0] for name in CASES}
