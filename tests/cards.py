"""A machine with two GPUs, played by the CPU, on which every path runs with real values.

A tensor is on a card if its storage is marked so. As CUDA would, this refuses to mix devices, and
to read a card's memory as an array. It is stricter in two ways: it refuses a read on one stream of
what another has written and nobody has waited for, and any indexing of unsigned words.
"""

import contextlib
import ctypes
import itertools
import threading
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from headrace.storage import threads
from headrace.storage.columns import cuda

_INDEXING = {"__getitem__", "__setitem__", "index_select", "index_copy_"}
_CROSSING = {
    *("copy_", "__getitem__", "__setitem__"),
    *("__deepcopy__", "_has_compatible_shallow_copy_type"),
}
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_clock = itertools.count(1)


class Stream:
    def __init__(self, device, priority=0):
        self.device, self.priority, self.waited_until = torch.device(device), priority, 0

    def synchronize(self):
        self.waited_until = next(_clock)

    def record_event(self):
        return self


class _Current(threading.local):
    def __init__(self):
        self.card, self.streams, self.capture_mode = 0, {}, 0


def _storage(tensor):
    return tensor.untyped_storage() if tensor.layout == torch.strided else None


def _card(tensor):
    return getattr(_storage(tensor), "card", None)


def _record_stream(tensor, stream):
    _storage(tensor).used_on = stream


class Cards:
    """Stands in for `torch.cuda`, its runtime and its driver.

    Attributes:
        uuids: The cards that the process sees, in its order.
        contexts: The cards on which CUDA would have made a context.
        bytes: What was copied "to the host" and "to a card".
        operations: The names of the calls that computed or copied on a card.
        capturing: Whether another thread captures a graph, in CUDA's default mode.
    """

    def __init__(self):
        self.uuids, self.contexts, self.bytes, self.operations = ["a", "b"], set(), Counter(), []
        self.registered, self.refusal, self.capturing = {}, 0, False
        self._now, self._defaults = _Current(), [Stream("cuda:0"), Stream("cuda:1")]

    def _index(self, device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        return self._now.card if index is None else index

    def set_device(self, device):
        self._now.card = self._index(device)
        self.contexts.add(self._now.card)

    @contextlib.contextmanager
    def device(self, device):
        before = self._now.card
        self.set_device(device)
        try:
            yield
        finally:
            self._now.card = before

    def current_stream(self, device=None):
        return self._now.streams.get(index := self._index(device), self._defaults[index])

    def set_stream(self, stream):
        if stream.device.index != self._now.card:
            self.set_device(stream.device)
        self._now.streams[stream.device.index] = stream

    @contextlib.contextmanager
    def stream(self, stream):
        before = self.current_stream(stream.device), self.current_stream()
        self.set_stream(stream)
        try:
            yield
        finally:
            for each in before:
                self.set_stream(each)

    def cudaHostRegister(self, address, nbytes, flags):
        assert address not in self.registered
        self.contexts.add(self._now.card)
        if not self.refusal:
            self.registered[address] = nbytes
        return self.refusal

    def cudaHostUnregister(self, address):
        self.contexts.add(self._now.card)
        self.registered.pop(address, None)

    def cuThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self._now.capture_mode = self._now.capture_mode, mode[0]

    def cuDeviceGet(self, handle, index):
        pass

    def cuDeviceGetAttribute(self, answer, attribute, handle):
        answer[0] = 1

    def call(self, function, args, kwargs):
        """Run one of PyTorch's functions, with the cards' rules."""
        name = function.__name__
        if name == "__get__":
            return self._attribute(function, args[0])
        if name == "__set__":
            return function(*args)
        if name in ("to", "cuda", "cpu"):
            return self._move(name, args[0], args[1:], kwargs)
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        cards = {_card(tensor) for tensor in tensors if tensor.ndim} or set(map(_card, tensors))
        card = next((card for card in map(_card, tensors) if card is not None), None)
        kwargs.pop("pin_memory", None)
        if (wanted := kwargs.get("device")) is not None and torch.device(wanted).type != "meta":
            card = self._index(wanted) if torch.device(wanted).type == "cuda" else None
            kwargs["device"] = "cpu"
        if card is None:
            return function(*args, **kwargs)
        if name == "as_tensor" and (exposed := getattr(args[0], "__cuda_array_interface__", None)):
            assert exposed["data"][0] in self.registered
            memory = (ctypes.c_char * exposed["shape"][0]).from_address(exposed["data"][0])
            memory.owner = args[0]
            return self._written(torch.frombuffer(memory, dtype=torch.uint8), card, landed=True)
        if name in ("numpy", "__array__"):
            if not kwargs.get("force"):
                raise TypeError("can't convert a cuda tensor to numpy")
            return self._move("cpu", args[0], (), {}).numpy(force=True)
        if len(cards) > 1 and name not in _CROSSING:
            raise RuntimeError(f"{name} expected all tensors on one device, but found {cards}")
        if name in _INDEXING and args[0].dtype in _UNSIGNED and len(tensors) > 1:
            raise NotImplementedError(f"{name} is not implemented for {args[0].dtype}")
        if name == "copy_":
            self._count(args[1], card := _card(args[0]))
        result = function(*args, **kwargs)
        changes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        changed = args[0] if changes else kwargs.get("out")
        old = [_storage(tensor) for tensor in tensors]
        made = [t for t in tree_leaves(result) if torch.is_tensor(t) and _storage(t) not in old]
        if made or changed is not None or name in ("tolist", "item", "equal", "__bool__"):
            self._launch(name, [t for t in tensors if t is not changed] * (name[:4] != "new_"))
        for tensor in made if changed is None else [changed]:
            self._written(tensor, card)
        return result

    def _attribute(self, getter, tensor):
        name, card = getattr(getter.__self__, "__name__", ""), _card(tensor)
        if card is None or name not in ("device", "is_cuda", "is_cpu"):
            return getter(tensor)
        return {"device": torch.device("cuda", card), "is_cuda": True, "is_cpu": False}[name]

    def _move(self, name, tensor, args, kwargs):
        copy = kwargs.pop("copy", False)
        if name != "to":
            args, kwargs = (name,), {}
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        card = _card(tensor)
        if device is not None:
            card = self._index(device) if device.type == "cuda" else None
        moved = tensor.to(dtype or tensor.dtype, copy=copy or card != _card(tensor))
        if moved is tensor or (card is None and _card(tensor) is None):
            return moved
        self._launch("to", [tensor])
        self._count(tensor, card)
        blocking = _card(tensor) is None and not kwargs.get("non_blocking")
        # Between cards, the source's stream does the copy.
        return self._written(moved, card, landed=blocking, by=_card(tensor))

    def _count(self, source, card):
        if (_card(source) is None) != (card is None):
            self.bytes["to the host" if card is None else "to a card"] += source.nbytes

    def _launch(self, name, inputs):
        assert not self.capturing or self._now.capture_mode, f"{name} broke a graph capture"
        self.operations.append(name)
        for tensor in inputs:
            if (card := _card(tensor)) is not None:
                stream, time = _storage(tensor).written
                ordered = stream is self.current_stream(card) or time < stream.waited_until
                assert ordered, f"{name} read what another stream may still be writing"

    def _written(self, tensor, card, *, landed=False, by=None):
        if card is not None:
            self.contexts.add(card)
            stream = self.current_stream(card if by is None else by)
            _storage(tensor).card = card
            _storage(tensor).written = stream, -1 if landed else next(_clock)
        return tensor


class _OnCards(TorchFunctionMode):
    def __init__(self, cards):
        super().__init__()
        self._cards = cards

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return self._cards.call(function, args, dict(kwargs or {}))


def stand_in_for_cuda(monkeypatch):
    """Replace `torch.cuda`, but leave tensors as they are."""
    cards = Cards()
    own = ("set_device", "device", "current_stream", "set_stream", "stream")
    for name, value in {
        **{name: getattr(cards, name) for name in own},
        "Stream": Stream,
        "is_initialized": lambda: True,
        "device_count": lambda: len(cards.uuids),
        "current_device": partial(cards._index, None),
        "get_device_properties": lambda n: SimpleNamespace(uuid=cards.uuids[n], name="Stand-in"),
        "get_allocator_backend": lambda: "native",
        "synchronize": lambda device=None: cards.current_stream(device).synchronize(),
        "cudart": lambda: cards,
        "CudaError": lambda code: f"error {code}",
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.Tensor, "record_stream", _record_stream, raising=False)
    monkeypatch.setattr(cuda, "available", lambda: True)
    monkeypatch.setattr(cuda, "_driver", lambda: cards)
    monkeypatch.setattr(cuda, "_side_stream", cuda.cache(cuda._side_stream.__wrapped__))
    # A segment may be collected after the test.
    unpin = cuda._unpin
    monkeypatch.setattr(cuda, "_unpin", lambda *args: cuda._driver() is cards and unpin(*args))
    return cards


@pytest.fixture
def cards(monkeypatch):
    """Two cards, for this thread and all that start during the test."""
    cards, run = stand_in_for_cuda(monkeypatch), threading.Thread.run

    def run_on_cards(thread):
        with _OnCards(cards):
            run(thread)

    class Generator(torch.Generator):
        def __new__(cls, device="cpu"):
            return super().__new__(cls)

    monkeypatch.setattr(threading.Thread, "run", run_on_cards)
    monkeypatch.setattr(threads, "_lasting", lasting := {})
    monkeypatch.setattr(torch, "Generator", Generator)
    with _OnCards(cards):
        yield cards
    for thread in lasting.values():
        thread.stop()


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.cuda)])
def device(request):
    """The second of the stand-in cards, or the first real one."""
    if request.param == "real":
        return "cuda:0"
    request.getfixturevalue("cards")
    return "cuda:1"
