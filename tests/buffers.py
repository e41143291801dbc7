"""Rows that say where they came from, and a way to run a buffer test on each kind of ring."""

import threading
from collections import Counter, deque

import pytest
import torch
from scipy import stats
from tensordict import TensorDict

import headrace as hr
from headrace import buffer as buffer_options
from headrace.storage.columns import cuda
from headrace.storage.ring.layout import Spec

SAMPLERS = [hr.Uniform(), hr.Prioritized(), hr.WithoutReplacement()]
each_sampler = pytest.mark.parametrize("sampler", SAMPLERS, ids=lambda s: type(s).__name__)


class LateStream:
    """Stands in for a CUDA stream at its slowest: nothing happens until somebody waits."""

    def __init__(self, device):
        self.queued, self._lock = deque(), threading.Lock()

    def run(self, work):
        self.queued.append(work)

    def wait(self):
        with self._lock:
            while self.queued:
                self.queued.popleft()()


def use_device_ring(monkeypatch):
    """Give new buffers the ring that GPUs use, on CPU tensors, unless they are in files."""

    def spec(capacity, shards, **options):
        devices = () if options["directory"] else ("cpu",) * shards
        return Spec(capacity, shards, **options | {"devices": devices})

    monkeypatch.setattr(buffer_options, "Spec", spec)
    monkeypatch.setattr(cuda, "Stream", LateStream)


@pytest.fixture(autouse=True, params=["host", "device"])
def each_ring(request, monkeypatch):
    """Import this into a test file to run all of it on both rings."""
    if request.param == "device":
        use_device_ring(monkeypatch)


def buffer(capacity, **options):
    return hr.ReplayBuffer(capacity, **{"seed": 0, "runtime": hr.Inline(), **options})


def numbered(first, end, **more):
    """Independent rows whose fields all hold the row's number."""
    numbers = torch.arange(first, end)
    wide = numbers[:, None].repeat(1, 80).float()  # Too large to join the small fields' record.
    return TensorDict({"n": numbers, "deep": {"wide": wide}, **more}, [end - first])


def assert_whole(batch):
    assert (batch["deep", "wide"] == batch["n"][..., None]).all()


def steps(first, end, *, env=0, length=1000, truncate=False):
    """Steps `first` to `end` of a `tests.envs.Counter`, as a collector lays them out."""
    count = torch.arange(first, end)
    episode, time = count // length, count % length
    seen = torch.stack([torch.full_like(count, env), episode, time], 1)
    done = (time == length - 1)[:, None]
    following = {
        "observation": seen + torch.tensor([0, 0, 1]),
        "reward": time[:, None] + 1.0,
        "done": done,
        "terminated": done & (not truncate),
        "truncated": done & truncate,
    }
    rows = {
        "observation": seen,
        "action": count % 2,
        "is_init": (time == 0)[:, None],
        "collector": {"traj_ids": env * 10**6 + episode},
        "next": following,
    }
    return TensorDict(rows, [end - first])


def group(name, first, end, done=False, version=-1):
    """Members `first` to `end` of a group of completions. With `done`, they are its last."""
    member = torch.arange(first, end)
    rows = {
        "member": member,
        "policy_version": torch.zeros_like(member) + version,
        "collector": {"traj_ids": torch.full_like(member, name)},
        "next": {"done": ((member == end - 1) & done)[:, None]},
    }
    return TensorDict(rows, [end - first])


def groups_in(batch):
    """The name and size of each of a batch's groups, which must be whole."""
    found = []
    for item in batch:
        rows = item[item["collector", "mask"]]
        assert rows["member"].tolist() == list(range(len(rows)))
        assert rows["next", "done"][-1]
        found.append((*rows["collector", "traj_ids"].unique().tolist(), len(rows)))
    return found


def rollout(envs, first, end, **options):
    return torch.stack([steps(first, end, env=env, **options) for env in range(envs)])


def frames(count, *, length, stack=4, padding="repeat", env=0):
    """Steps whose observations are stacks of random frames, padded in either way after a reset."""
    rows = steps(0, count, env=env, length=length)
    generator, seen, following = torch.Generator().manual_seed(env), [], []

    def frame():
        return torch.randint(256, (1, 20, 20), dtype=torch.uint8, generator=generator)

    for step in range(count):
        if step % length == 0:
            first = frame()
            now = torch.cat([first * (padding == "repeat")] * (stack - 1) + [first])
        seen.append(now)
        following.append(now := torch.cat([now[1:], frame()]))
    rows["observation"], rows["next", "observation"] = torch.stack(seen), torch.stack(following)
    return rows


async def held(replay, **options):
    """One item for each row that can start one, by index. It draws until a miss is unthinkable."""
    size = (await replay.stats()).size
    batch = await replay.sample(40 * size, timeout=60, **options)
    index = batch["index"].reshape(len(batch), -1)[:, 0].tolist()
    places = {key: place for place, key in enumerate(index)}
    return batch[[places[key] for key in sorted(places)]]


async def all_rows(replay, **options):
    return torch.cat([batch async for batch in replay.rows(**options)])


async def numbers_in(replay):
    rows = await held(replay)
    assert_whole(rows)
    return sorted(rows["n"].tolist())


def assert_same(first, second, *, but=()):
    first, second = (dict(batch.exclude(*but).items(True, True)) for batch in (first, second))
    assert first.keys() == second.keys()
    for key, value in first.items():
        assert (value.dtype, value.shape) == (second[key].dtype, second[key].shape), key
        assert bits(value) == bits(second[key]), key


def bits(tensor):
    return tensor.detach().cpu().flatten().clone().view(torch.uint8).numpy().tobytes()


def assert_distributed(drawn, weights):
    """A chi-square test of the values drawn against their relative `weights`."""
    counts, total = Counter(drawn), sum(weights.values())
    assert counts.keys() <= weights.keys()
    expected = [len(drawn) * weight / total for weight in weights.values()]
    assert min(expected) >= 5
    assert stats.chisquare([counts[value] for value in weights], expected).pvalue > 1e-4


def fill_memory(monkeypatch):
    """From now on, this process can reserve no more shared memory."""

    def refuse(*_):
        raise hr.CapacityError("Not enough memory.")

    monkeypatch.setattr("headrace.storage.shm.memory.check_room", refuse)
