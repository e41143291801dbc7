"""Every placement on two cards, by PyTorch's own rules for devices. Fake tensors hold no data."""

import itertools

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from headrace.storage.columns import cuda
from headrace.storage.columns.device import DeviceColumn, DeviceGather, Partition, allocation_bytes
from headrace.storage.columns.device_rows import DeviceLeaf
from headrace.storage.ring.column import Write
from headrace.storage.ring.layout import Layout, Spec
from headrace.storage.ring.rows import Leaf, Rows
from headrace.storage.sample.batch import Batch, join
from headrace.storage.schema import REWARD, Field
from tests.cards import stand_in_for_cuda

CARDS = ["cuda:0", "cuda:1"]
IMAGE = Field((2, 3), "uint16")
SCHEMA = {("observation",): IMAGE, ("next", "observation"): IMAGE, REWARD: Field((1,), "float32")}

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason="with a GPU, fake tensors need the cards that they name"
)


@pytest.fixture(autouse=True)
def fake_tensors(monkeypatch):
    stand_in_for_cuda(monkeypatch)
    # The method asks a CPU build for CUDA's device guard. The operator behind it doesn't.
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *a, **k: torch.ops.aten.copy_(*a, **k))
    with FakeTensorMode(allow_non_fake_inputs=True):
        yield


def shards_on(devices, **options):
    layout, shards = Layout(Spec(16, len(devices), devices=devices, **options), SCHEMA), {}
    for device in set(devices):
        own = [shard for shard, name in enumerate(devices) if name == device]
        memory = cuda.allocate(allocation_bytes(layout, len(own)), device)
        for number, shard in enumerate(own):
            shards[shard] = DeviceColumn(layout, memory, Partition(id(memory), number, len(own)))
    return layout, shards


def leaf_on(device, field, members):
    if device == "cpu":
        return Leaf.dense(np.zeros((2, 2, *field.shape), field.numpy), field)
    shape, dtype = (2, 2 // members, *field.shape), getattr(torch, field.dtype)
    return DeviceLeaf(field, (2, 2), [torch.zeros(shape, dtype=dtype, device=device)] * members, 1)


def test_fake_tensors_refuse_to_mix_cards():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(1, device=CARDS[0]) + torch.ones(1, device=CARDS[1])


@pytest.mark.parametrize("source", ["cpu", *CARDS])
@pytest.mark.parametrize("card", CARDS)
def test_rows_from_any_device_are_written_and_rewritten_on_any_card(card, source):
    columns = shards_on((card, card))[1][1]
    for members, select in itertools.product((1, 2), ([0, 1, 2, 3], [3, 1])):
        leaves = {key: leaf_on(source, field, members) for key, field in SCHEMA.items()}
        write = Write(Rows(leaves, (2, 2)), np.array(select), None, None, None)
        columns.write(write, None, 0, np.arange(len(select)))
        (record := columns.redo_record(SCHEMA, 4, None)).fill(leaves, np.array(select))
        record.apply(np.array(select))
    assert {str(column.device) for column in columns.columns.values()} == {card}


@pytest.mark.parametrize("wanted", ["cpu", *CARDS])
@pytest.mark.parametrize("devices", list(itertools.product(CARDS, repeat=2)), ids=str)
def test_rows_on_any_cards_are_gathered_onto_any_device(devices, wanted):
    for compact in (False, True):
        layout, shards = shards_on(devices, compact=compact)
        refs = dict.fromkeys(shards, dict.fromkeys(SCHEMA, np.zeros((8, 2), np.int32)))
        gather, windows = (
            DeviceGather(layout, shards, refs, torch.device(wanted)),
            [[0, 2], [1, -1]],
        )
        leaves = [*gather(np.arange(4)).values(), *gather(np.array(windows)).values()]
        leaves.append(gather.returns(REWARD, np.array(windows), 0.5))
        assert {str(leaf.device) for leaf in leaves} == {wanted}


@pytest.mark.parametrize("card", CARDS)
def test_a_batch_is_put_together_on_its_card_from_tensors_and_arrays(card):
    layout, shards = shards_on((card, card), pin_memory=False)
    leaves = DeviceGather(layout, shards, {}, torch.device(card))(ids := np.arange(4))
    items = Batch(ids, None, leaves)
    items = join([items.select(ids[:1]), items.select(ids[1:])])
    sent = cuda.Staging(torch.device(card), pinned=False).send({("steps",): np.ones(4)}, {})
    assert {str(leaf.device) for leaf in (items.leaves | sent).values()} == {card}
