"""Copying rows out of this machine's rings, by the route that suits where they are wanted."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import starmap
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import numpy as np

from headrace.storage.columns.bytes import BytesGather, discounted
from headrace.storage.errors import DeviceError
from headrace.storage.ring import kernels
from headrace.storage.ring.layout import Layout
from headrace.storage.ring.ring import Ring, address_table
from headrace.storage.schema import Array, Field, Key
from headrace.storage.threads import may_block

_log = logging.getLogger("headrace")


class Outputs(NamedTuple):
    """How to make what a gather fills: `make(*form)` for each form, and where that lies."""

    make: Callable[..., Any]
    forms: Sequence[tuple[Any, ...]]
    address: Callable[[Any], int]


class Gather(Protocol):
    """Copies rows out of this machine's rings. The copies have landed when a call returns."""

    def __call__(self, ids: Array, keys: tuple[Key, ...] | None = None) -> dict[Key, Any]:
        """Gather some or all keys of the rows `ids`, of any shape. An id of -1 gives zeros."""

    def returns(self, key: Key, windows: Array, gamma: float) -> Any:
        """The discounted sum of a reward over each line of ids."""


class Gathers:
    """Makes a gather for each device that rows are wanted on."""

    def __init__(self, layout: Layout, rings: Mapping[int, Ring]) -> None:
        self._layout, self._rings = layout, rings
        self._made: dict[Any, Gather] = {}
        self._mapped = False

    def to(self, device: Any) -> Gather:
        """The gather whose results land nearest to a `torch.device`, or in arrays for None."""
        if device not in self._made:
            gather = self._for_fixed_sizes(device)
            if self._layout.in_heap:
                gather = BytesGather(self._layout, self._rings, gather)
            self._made[device] = gather
        return self._made[device]

    def _for_fixed_sizes(self, device: Any) -> Gather:
        layout, to_gpu = self._layout, device is not None and device.type == "cuda"
        if layout.spec.devices or to_gpu:
            may_block()
        if layout.spec.devices or (to_gpu and self._mappable()):
            from headrace.storage.columns.device import DeviceGather  # It imports PyTorch.

            try:
                gather, self._mapped = DeviceGather.over(layout, self._rings, device), True
                return gather
            except DeviceError as error:
                if layout.spec.pin_memory or layout.spec.devices:
                    raise
                _log.warning("%s Batches go through a staging buffer instead.", error)
        table = address_table(layout, self._rings)
        if device is None or to_gpu:
            return HostGather(layout, table, numpy_outputs)
        return HostGather(layout, table, torch_outputs)

    def _mappable(self) -> bool:
        """CUDA can pin neither a file nor a pool that grows, and pins a range only once."""
        spec = self._layout.spec
        return not (spec.pin_memory is False or spec.directory or spec.compact or self._mapped)


def numpy_outputs(fields: Sequence[Field], shape: tuple[int, ...]) -> Outputs:
    forms = [(shape + field.shape, field.numpy) for field in fields]
    return Outputs(np.empty, forms, attrgetter("ctypes.data"))


def torch_outputs(fields: Sequence[Field], shape: tuple[int, ...]) -> Outputs:
    """For results that go straight into a batch. Only a learner's process imports PyTorch."""
    import torch
    from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

    forms = []
    for field in fields:
        size = shape + field.shape
        strides = tuple(math.prod(size[axis + 1 :]) for axis in range(len(size)))
        forms.append((size, strides, getattr(torch, field.dtype)))
    # This private function makes a tensor in under half the time of `torch.empty`.
    return Outputs(_empty_strided_cpu, forms, torch.Tensor.data_ptr)


class HostGather:
    """Copies rows from all of this machine's host rings in one kernel call, into `outputs`."""

    def __init__(
        self,
        layout: Layout,
        table: Array,
        outputs: Callable[[Sequence[Field], tuple[int, ...]], Outputs],
    ) -> None:
        self._shift = layout.spec.ids.shift
        self._record_bytes = layout.record_bytes
        self._table = table

        @lru_cache(64)
        def planned(
            shape: tuple[int, ...], keys: tuple[Key, ...] | None
        ) -> tuple[tuple[Key, ...], Array, Outputs]:
            keys = tuple(layout.schema) if keys is None else keys
            return keys, _plan(layout, keys), outputs([layout.schema[key] for key in keys], shape)

        self._planned = planned

    def __call__(self, ids: Array, keys: tuple[Key, ...] | None = None) -> dict[Key, Any]:
        keys, plan, (make, forms, address) = self._planned(ids.shape, keys)
        leaves = list(starmap(make, forms))
        outputs = np.fromiter(map(address, leaves), np.int64, len(leaves))
        kernels.gather(self._table, self._shift, ids.ravel(), plan, self._record_bytes, outputs)
        return dict(zip(keys, leaves))  # noqa: B905 (`strict` takes a microsecond)

    def returns(self, key: Key, windows: Array, gamma: float) -> Array:
        rewards = self(windows, (key,))[key]
        return discounted(rewards if isinstance(rewards, np.ndarray) else rewards.numpy(), gamma)


def _plan(layout: Layout, keys: tuple[Key, ...]) -> Array:
    """The plan for `kernels.gather`: a run of bytes for each fixed key, and for each frame."""
    runs = []
    for output, key in enumerate(keys):
        size, is_next = layout.schema[key].nbytes, key[0] == "next"
        if column := layout.columns.get(key):
            runs.append((column.offset, column.stride, size, output, 0, size, 0, 0))
            continue
        frames = layout.frames[key[is_next:]]
        nbytes = frames.frame.nbytes
        for frame in range(frames.stack):
            refs = frames.refs + (is_next * frames.stack + frame) * 4, frames.stack * 8
            runs.append((frames.data, nbytes, nbytes, output, frame * nbytes, size, *refs))
    return np.array(runs, np.int64).reshape(-1, 8)
