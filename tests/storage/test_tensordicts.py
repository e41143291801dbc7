"""The private names of tensordict that storage uses, and the write that stacks nothing."""

import pickle
import tracemalloc

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torch.utils._python_dispatch import TorchDispatchMode

from headrace.storage import tensordicts
from tests.buffers import assert_same, buffer


def test_a_batch_from_the_private_constructor_is_like_one_from_the_public():
    leaves = {("a",): torch.ones(2, 3), ("b", "c", "d"): torch.arange(2), ("b", "e"): torch.ones(2)}
    fast, public = tensordicts.nest(leaves, (2,)), TensorDict(leaves, [2])
    assert type(fast) is type(fast["b", "c"]) is TensorDict
    assert fast["b", "c", "d"] is leaves["b", "c", "d"]
    assert vars(fast).keys() >= vars(public).keys()
    for use in (
        lambda data: data.clone(),
        lambda data: data[1:],
        lambda data: torch.cat([data, data]),
        lambda data: data.to("cpu").lock_(),
        lambda data: pickle.loads(pickle.dumps(data)),
    ):
        assert_same(use(fast), use(public))
        assert (use(fast).shape, use(fast).device) == (use(public).shape, use(public).device)
    with pytest.raises(RuntimeError, match="batch dimension"):
        fast["b", "wrong"] = torch.ones(3)


def test_batches_share_no_attribute_that_could_change():
    one, other = (tensordicts.nest({("a",): torch.ones(2)}, (2,)) for _ in range(2))
    assert type(one._tensordict) is type(TensorDict()._tensordict)
    shared = [value for name, value in vars(one).items() if value is vars(other)[name]]
    assert {type(value) for value in shared} <= {torch.Size, type(None), bool}


def test_the_private_dict_holds_exactly_the_public_entries():
    data = TensorDict({"a": torch.ones(2), "b": {"c": torch.ones(2)}}, [2])
    assert list(data._tensordict) == ["a", "b"]
    assert all(value is data[name] for name, value in data._tensordict.items())
    assert tensordicts.flatten(data).keys() == {("a",), ("b", "c")}


def test_what_one_lazy_stack_was_like_is_not_assumed_of_the_next():
    values = torch.arange(24.0).view(2, 3, 4)
    negated = torch.complex(values, values).conj().imag
    for dense in (values, values.double(), values.mT, values[..., ::2], negated, values[..., :1]):
        for _ in range(2):
            lazy = lazy_stack([TensorDict({"x": env}, [len(env)]) for env in dense])
            written = tensordicts.as_rows(lazy).leaves["x",].flat()
            assert written.tolist() == dense.flatten(0, 1).tolist()


class LargestTensor(TorchDispatchMode):
    """Notes the most memory that one operation allocates, which tracemalloc can't see."""

    nbytes = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not operation.is_view:
            self.nbytes = max(self.nbytes, result.nbytes)
        return result


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("form", ["envs", "time", "nested", "strided views"])
async def test_writing_a_lazy_stack_allocates_nothing_of_a_rollouts_size(form, compact):
    pixels = torch.arange(4 * 17, dtype=torch.uint8).view(4, 17, 1).repeat(1, 1, 40_000)
    data = TensorDict(
        {"observation": pixels[:, :-1], "next": {"observation": pixels[:, 1:]}}, [4, 16]
    )
    lazy = {
        "envs": lambda: lazy_stack([env.clone() for env in data.unbind(0)], 0),
        "time": lambda: lazy_stack([step.clone() for step in data.unbind(1)], 1),
        "nested": lambda: lazy_stack([lazy_stack(list(e.unbind(0))) for e in data.unbind(0)]),
        "strided views": lambda: lazy_stack(list(data.unbind(1)), 1),
    }[form]()

    async with buffer(96, shards=2, compact=compact) as replay:
        await replay.extend(lazy)
        tracemalloc.start()
        try:
            with LargestTensor() as largest:
                await replay.extend(lazy)  # This one crosses the ring's end.
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        batch = await replay.sample(200)
    assert max(peak, largest.nbytes) < pixels.nbytes / 10
    assert torch.equal(batch["next", "observation"], batch["observation"] + 1)
