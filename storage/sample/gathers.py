"""Choosing how rows are copied out of this machine's rings, by where they are wanted."""

import logging
from collections.abc import Mapping
from typing import Any

from headrace.storage.errors import DeviceError
from headrace.storage.ring.columns import Gather, HostGather, Seat
from headrace.storage.ring.layout import Layout
from headrace.storage.ring.ring import Ring
from headrace.storage.schema import Array
from headrace.storage.shm.mutex import BusyError

_log = logging.getLogger("headrace")


class Gathers:
    def __init__(self, layout: Layout, rings: Mapping[int, Ring], table: Array) -> None:
        self._layout, self._rings, self._table = layout, rings, table
        self._made: dict[Any, Gather] = {}

    def to(self, device: Any, *, wait: bool = True) -> Gather:
        """The gather whose results land nearest to a `torch.device`, or in arrays for None."""
        if (gather := self._made.get(device)) is None:
            on_device = bool(self._layout.spec.devices)
            to_gpu = device is not None and device.type == "cuda"
            if (on_device or to_gpu) and not wait:
                raise BusyError
            if on_device or (to_gpu and self._mappable()):
                gather = self.on_device(device)
            elif device is not None and not to_gpu:
                from headrace.storage.tensordicts import torch_outputs

                gather = HostGather(self._layout, self._table, torch_outputs)
            gather = self._made[device] = gather or HostGather(self._layout, self._table)
        return gather

    def _mappable(self) -> bool:
        """CUDA can pin neither a file nor a pool that grows, and pins a range only once."""
        spec = self._layout.spec
        mapped = any(not isinstance(gather, HostGather) for gather in self._made.values())
        return not (spec.pin_memory is False or spec.directory or spec.compact or mapped)

    def on_device(self, device: Any) -> Gather | None:
        """A gather that the device runs itself, or None if it can't read the rings in place."""
        from headrace.storage.columns import cuda
        from headrace.storage.columns.device import DeviceColumns
        from headrace.storage.columns.device_gather import DeviceGather

        shards = {}
        for shard, ring in self._rings.items():
            if isinstance(ring.columns, DeviceColumns):
                shards[shard] = ring.columns
                continue
            assert ring.data is not None
            try:
                mapped = cuda.pin_and_map(ring.data, device)
            except DeviceError as error:
                if self._layout.spec.pin_memory:
                    raise
                _log.warning("%s Batches go through a staging buffer instead.", error)
                return None
            shards[shard] = DeviceColumns(self._layout, mapped, Seat(shard))
        refs = {s: {f.pool.key: f.refs for f in r.frames} for s, r in self._rings.items()}
        return DeviceGather(self._layout, shards, refs, device or cuda.resolve("cpu"))
