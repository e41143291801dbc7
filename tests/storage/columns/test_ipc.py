"""Cards and their memory between processes that number the cards differently."""

import inspect
import socket
from dataclasses import replace

import pytest
import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor

import headrace as hr
from headrace.storage.columns import cuda
from tests.buffers import buffer, numbered
from tests.cards import cards as cards

SECOND = torch.device("cuda:1")


def test_a_name_means_the_same_card_in_any_process_of_the_machine(cards):
    name = cuda.name_of(SECOND)
    for cards.uuids, index in ((["a", "b"], 1), (["b", "a"], 0), (["b"], 0)):
        assert cuda.resolve(name).index == index
    cards.uuids = ["c", "a"]
    with pytest.raises(hr.DeviceError, match=r"can't see .*cuda:1 .*CUDA_VISIBLE_DEVICES"):
        cuda.resolve(name)


def test_on_another_machine_a_name_means_the_card_with_its_number(cards, monkeypatch):
    name, cards.uuids = cuda.name_of(SECOND), ["c", "d"]
    monkeypatch.setattr(socket, "gethostname", lambda: "another machine")
    assert cuda.resolve(name) == SECOND


async def test_rows_go_to_the_card_that_the_buffers_maker_meant(cards):
    replay = buffer(4, device="cuda:0")
    cards.uuids = ["b", "a"]
    async with replay:
        await replay.extend(numbered(0, 4))
        assert (await replay.sample(2))["n"].device == SECOND
    assert cards.contexts == {1}


@pytest.fixture
def share(cards, monkeypatch):
    """Another process's handle to the second card's memory, with the arguments of PyTorch's."""

    def rebuild(*args, **kwargs):
        if cards.refusal:
            raise RuntimeError("CUDA error: invalid argument\nSearch for it.")
        given = rebuild.__signature__.bind(*args, **kwargs).arguments
        return torch.zeros(1, device=f"cuda:{given['storage_device']}")

    rebuild.__signature__ = inspect.signature(rebuild_cuda_tensor)
    arguments = [
        1 if name == "storage_device" else None for name in rebuild.__signature__.parameters
    ]
    monkeypatch.setattr(cuda, "reduce_tensor", lambda memory: (rebuild, arguments))
    return replace(cuda.IpcHandle.of(cuda.allocate(8, "cuda:1"), for_pid=0), pid=0)


def test_a_handle_opens_on_its_card_whatever_that_is_called_here(share, cards):
    assert share.open().device == SECOND
    cards.uuids = ["b"]
    assert share.open().device == torch.device("cuda:0")


def test_a_handle_that_cannot_be_opened_names_the_cause_and_the_remedy(share, cards, monkeypatch):
    cards.refusal = 1
    with pytest.raises(hr.DeviceError, match=r"invalid argument\. Keep the rows on the host"):
        share.open()
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    with pytest.raises(hr.DeviceError, match=r"cudaMallocAsync.*PYTORCH_ALLOC_CONF"):
        share.open()
