"""Keys of a queue slot that stay on a GPU, for a consumer on the same machine.

Invariant: as with the slot's arrays, they belong to the producer until `commit`, and then to the
consumer until `release`. Each side waits for its stream before it hands them over.
"""

import math
import os
from dataclasses import dataclass

import torch

from headrace.storage.columns import cuda
from headrace.storage.columns.device_rows import DeviceLeaf
from headrace.storage.schema import Arrays, Key, Schema, aligned
from headrace.storage.tensors import to_tensor

Tensors = dict[Key, torch.Tensor]


def _views(memory: torch.Tensor, schema: Schema, shape: tuple[int, ...]) -> Tensors:
    views, offset = {}, 0
    for key, field in schema.items():
        nbytes = field.nbytes * math.prod(shape)
        flat = memory.narrow(0, offset, nbytes).view(getattr(torch, field.dtype))
        views[key], offset = flat.view(shape + field.shape), offset + aligned(nbytes)
    return views


@dataclass(frozen=True)
class SharedTensors:
    """What a consumer needs to open them."""

    handle: cuda.IpcHandle
    schema: Schema
    shape: tuple[int, ...]

    def open(self) -> Tensors:
        return _views(self.handle.open(), self.schema, self.shape)

    def leaves(self) -> dict[Key, DeviceLeaf]:
        """As rows for a ring on a GPU, which copies each key in one operation."""
        grid = self.shape[0], self.shape[1]
        return {key: DeviceLeaf(self.schema[key], grid, [t]) for key, t in self.open().items()}


class SlotTensors:
    """The keys in `schema` of a slot's `arrays`, on `device`. On the CPU they are those arrays.

    Attributes:
        lines: For each place on the first axis, that part of each of `tensors`.
    """

    def __init__(
        self, arrays: Arrays, schema: Schema, shape: tuple[int, ...], device: torch.device
    ) -> None:
        self.arrays, self._schema, self._shape = arrays, schema, shape
        self._memory: torch.Tensor | None = None
        self.tensors = self._on_host = {key: to_tensor(arrays[key], f) for key, f in schema.items()}
        if device.type != "cpu":
            nbytes = sum(aligned(field.nbytes * math.prod(shape)) for field in schema.values())
            self._memory = torch.empty(nbytes, dtype=torch.uint8, device=device)
            self.tensors = _views(self._memory, schema, shape)
        by_key = (tensor.unbind() for tensor in self.tensors.values())
        self.lines = [dict(zip(schema, line, strict=True)) for line in zip(*by_key, strict=True)]

    def fetch(self, *keys: Key) -> None:
        """Copy these keys, or else all, into the slot's arrays. It waits for the device."""
        if self._memory is not None:
            for key in keys or self._schema:
                self._on_host[key].copy_(self.tensors[key])

    def shared(self, *, shares_process: bool) -> SharedTensors | None:
        """None on the CPU. Raises DeviceError if CUDA can't share the memory."""
        if self._memory is None:
            return None
        cuda.settle(self._memory.device)
        handle = cuda.IpcHandle.of(self._memory, os.getpid() if shares_process else 0)
        return SharedTensors(handle, self._schema, self._shape)
