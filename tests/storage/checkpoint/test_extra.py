"""A learner's nested state comes back as it was, from a pipeline or from `read_checkpoint`."""

import functools
import os
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.optim import lr_scheduler

import headrace as hr
from headrace.storage import checks
from tests.buffers import buffer, numbered
from tests.collecting import small, stamping, stamps

HERE = Path(__file__).parent
VALUES = {
    "plain": [None, True, 3, -(2**63), 7**6000, 0.1, -0.0, 1 + 2j, "", "é\n\ud800", b"\0\xff"],
    "not finite": (float("inf"), float("-inf"), float("nan")),
    "keys": {1: "int", "1": "text", "offset": 64, "dict": ["dict", []]},
    "empty": [{}, [], (), torch.zeros(0, 2), np.zeros(0)],
    "numpy": [np.float64(1), np.int8(-2), np.bool_(1), np.array(2.5), np.arange(6).reshape(2, 3).T],
    "tensors": [torch.tensor(3).to(t) for t in (torch.bool, torch.bfloat16, torch.float8_e5m2fnuz)],
    "torch": [torch.Size([2]), torch.device("cpu"), TensorDict({"a": {"b": torch.ones(2)}}, [2])],
    "generators": [np.random.default_rng(0).bit_generator.state, random.Random(0).getstate()[2]],
    5: Counter({3: 2}),
}


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict | TensorDict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == expected if type(found) is int else repr(found) == repr(expected)


@pytest.fixture
async def pipe():
    async with small(policy=stamping(), buffer=buffer(100), total_steps=32) as pipe:
        await pipe.join()
        yield pipe


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run"


async def test_every_kind_of_value_comes_back_with_its_type(pipe, path):
    await pipe.save(path, extra=VALUES)
    async with small(policy=stamping(), buffer=hr.ReplayBuffer(100), restore_from=path) as resumed:
        assert_same(resumed.restored_extra, VALUES)


async def test_format_2_still_loads():
    """The file is from a pipeline like `pipe`, with VALUES as its extra."""
    assert_same((await hr.read_checkpoint(HERE / "format-2.headrace")).extra, VALUES)
    async with buffer(100) as replay:
        await replay.restore(HERE / "format-2.headrace")
        assert (await replay.stats()).size == 32


SCHEDULES = {
    "steps": lambda adam: lr_scheduler.MultiStepLR(adam, [2, 4, 4]),
    "cycle": lambda adam: lr_scheduler.OneCycleLR(adam, 0.1, 10),
    "chain": lambda adam: lr_scheduler.ChainedScheduler([lr_scheduler.LambdaLR(adam, np.exp)]),
}


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
async def test_training_goes_on_as_if_it_had_never_stopped(schedule, pipe, path):
    def learner():
        adam = torch.optim.Adam((net := torch.nn.Linear(2, 1)).parameters())
        return net, adam, schedule(adam)

    def train(net, adam, scheduler):
        for _ in range(3):
            adam.zero_grad()
            net(torch.ones(2)).square().sum().backward()
            adam.step()
            scheduler.step()
        return net.weight

    train(*(first := learner()))
    await pipe.save(path, extra={"parts": [part.state_dict() for part in first]})
    second, saved = learner(), await hr.read_checkpoint(path)
    for part, state in zip(second, saved.extra["parts"], strict=True):
        part.load_state_dict(state)
    assert torch.equal(train(*first), train(*second))


endless = {"a": []}
endless["a"].append(endless)
REFUSED = {
    r"extra\['x'\]\[0\]\[2\] is a Linear.*state_dict": [{2: torch.nn.Linear(1, 1)}],
    r"extra\['x'\] is a set": {1},
    r"key of extra\['x'\] must be text or an int, not 0.5": {0.5: 1},
    r"extra\['x'\]\['a'\]\[0\] contains itself": endless,
    "limit of 64": functools.reduce(lambda inner, _: [inner], range(5000), 0),
    "limit of 1,000,000": [[0] * checks.MAX_EXTRA_VALUES],
    r"extra\['x'\] is a ndarray of object": np.array([None]),
    r"extra\['x'\] is a MaskedArray": np.ma.masked_array([1], [True]),
    r"extra\['x'\].* sparse": torch.ones(2).to_sparse(),
    r"extra\['x'\] has no values": torch.ones(2, device="meta"),
}


async def test_what_cannot_be_saved_is_named_and_the_last_checkpoint_stays(pipe, path):
    await pipe.save(path, extra={"x": 1})
    for message, value in REFUSED.items():
        with pytest.raises(hr.HeadraceError, match=message):
            await pipe.save(path, extra={"x": value})
    assert (await hr.read_checkpoint(path)).extra == {"x": 1}
    assert os.listdir(path.parent) == ["run"]


async def test_reading_gives_weights_and_counters_and_skips_only_the_rows(pipe, path):
    await pipe.update_policy(stamps(7))
    await pipe.save(path, extra={"x": b"needle"})
    whole = path.read_bytes()
    path.write_bytes(whole[:100] + bytes([whole[100] ^ 1]) + whole[101:])
    found = await hr.read_checkpoint(path)
    assert_same(found.weights, stamps(7))
    assert (found.policy_version, found.steps, found.size, found.inserted) == (1, 32, 32, 32)
    assert (found.episodes, found.recent_returns) == (8, (6.0,) * 8)
    for old, new in ((b"needle", b"noodle"), (b'"steps": 32', b'"steps": 33')):
        path.write_bytes(whole.replace(old, new))
        with pytest.raises(hr.CheckpointError, match="corrupt"):
            await hr.read_checkpoint(path)


async def test_a_buffers_checkpoint_and_format_1_can_be_read(path):
    async with buffer(8) as replay:
        await replay.extend(numbered(0, 10))
        await replay.save(path)
    found = hr.sync.read_checkpoint(path)
    assert (found.weights, found.extra, found.size, found.inserted) == ({}, {}, 8, 10)
    released = await hr.read_checkpoint(HERE.parents[1] / "release/format-1/dqn/checkpoint")
    assert released.steps > 0
    assert {type(value) for value in released.extra.values()} == {torch.Tensor}
