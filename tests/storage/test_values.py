"""No number changes on its way into a buffer, but for a Python float's rounding to float32."""

import numpy as np
import pytest
import torch

import headrace as hr
from tests.buffers import buffer

KEPT = [
    ("float64", 1700000001.25),
    ("float64", 1e300),
    ("float32", 3),
    ("float16", 0.5),
    ("int32", -7),
    ("uint8", 255),
    ("uint64", 2**63 + 1),
    ("bool", 1),
    ("complex128", 0.1 + 0.2j),
]
REFUSED = [
    ("float32", 1e300),
    ("float32", 2**24 + 1),
    ("float64", 2**53 + 1),
    ("float16", 0.1),
    ("int64", 0.5),
    ("int64", float("nan")),
    ("int64", 2**63),
    ("int64", 2**70),
    ("uint8", 256),
    ("uint64", -1),
    ("bool", 2),
    ("float32", 1j),
    ("float32", np.float64(0.1)),
]


async def test_python_numbers_take_the_stored_type_or_are_refused():
    zeros = {dtype: np.zeros((), dtype) for dtype, _ in KEPT + REFUSED}
    async with buffer(1) as replay:
        await replay.add(zeros)
        for dtype, value in KEPT:
            await replay.add(zeros | {dtype: value})
            assert (await replay.sample(1))[dtype].item() == value
            await replay.add(zeros)
            await replay.update((await replay.sample(1))["index"], {dtype: [value]})
            batch = await replay.sample(1)
            assert batch[dtype].item() == value
        for dtype, value in REFUSED:
            with pytest.raises(hr.SchemaError, match=f"'{dtype}'"):
                await replay.add(zeros | {dtype: value})
            with pytest.raises(hr.SchemaError, match=f"'{dtype}'"):
                await replay.update(batch["index"], {dtype: [value]})


async def test_a_new_key_of_python_floats_is_float32_unless_that_would_miss_by_one():
    async with buffer(4) as replay:
        for value in (1700000001.25, 1e300):
            with pytest.raises(hr.SchemaError, match=r"'x'.*np\.float64"):
                await replay.add({"x": value})
        await replay.extend({"x": [0.1, float("inf")]})
        assert torch.equal((await replay.get([0, 1]))["x"], torch.tensor([0.1, float("inf")]))


async def test_priorities_that_are_python_floats_keep_their_range():
    async with buffer(4, sampler=hr.Prioritized(1.0, 1.0)) as replay:
        await replay.extend({"n": [0, 1], "priority": [1e-60, 4e-60]})
        weights = (await replay.sample(200))["priority_weight"]
    assert sorted(set(weights.tolist())) == pytest.approx([0.25, 1])
