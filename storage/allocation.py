"""Making a ring in the process that owns it, and opening it in others on that machine.

This is where a buffer's options choose its columns and extensions. Whatever needs PyTorch is
imported only for rings on a device, so shards on the host start without it.
"""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.storage.columns.bytes import BytesColumn, create_heap
from headrace.storage.columns.fixed import HostColumn
from headrace.storage.columns.frames import FrameColumn
from headrace.storage.ring import kernels
from headrace.storage.ring.column import Column, FixedColumn
from headrace.storage.ring.layout import Layout, Spec
from headrace.storage.ring.pins import Pins
from headrace.storage.ring.priorities import Priorities
from headrace.storage.ring.queue import Queue
from headrace.storage.ring.ring import Extension, Ring
from headrace.storage.shm.memory import Segment, SegmentHandle, check_room
from headrace.storage.threads import start_thread


@dataclass(frozen=True)
class RingHandle:
    """`data` is a segment's handle, or an `cuda.IpcHandle`. A ring on a device has a part of it."""

    meta: SegmentHandle
    data: Any
    heap: SegmentHandle | None
    partition: tuple[int, int, int] | None = None


def prepare_kernels(spec: Spec, *groups: str) -> None:
    """Compile the given groups of kernels, and those that the options call for."""
    needed = {"tree": spec.alpha is not None, "frames": spec.compact, "queue": spec.queue}
    kernels.prepare(*groups, *(group for group, used in needed.items() if used))


def on_gpu(spec: Spec, shard: int) -> bool:
    return bool(spec.devices) and spec.devices[shard] != "cpu"


def device_type(spec: Spec) -> str | None:
    """The type of device whose tensors go into these rings without a visit to the host."""
    return spec.devices[0].partition(":")[0] if spec.devices else None


def check_room_for(layout: Layout, shards: list[int]) -> None:
    """Refuse shards that don't fit this machine together, before any of them is reserved."""
    data = sum(
        layout.reserved_bytes - layout.meta_bytes for s in shards if not on_gpu(layout.spec, s)
    )
    meta = layout.meta_bytes * len(shards)
    if layout.spec.directory is not None:
        check_room(data, layout.spec.directory)
        data = 0
    check_room(meta + data)


def create_rings(layout: Layout, first_serials: Mapping[int, int]) -> dict[int, Ring]:
    """Reserve the memory of these shards' rings. This is slow, so keep it off the event loop."""
    rings, devices = {}, layout.spec.devices
    for device in dict.fromkeys(devices[shard] if devices else None for shard in first_serials):
        shards = [shard for shard in first_serials if not devices or devices[shard] == device]
        memory, name = device and _allocate(layout, len(shards), device), secrets.randbits(62)
        for number, shard in enumerate(shards):
            meta, part = Segment.create(layout.meta_bytes), (name, number, len(shards))
            data = memory if device else _host_data(layout)
            heap = create_heap(layout.spec) if layout.in_heap else None
            rings[shard] = _ring(
                layout, shard, meta, data, heap, part if device else None, first_serials[shard]
            )
    return rings


def _host_data(layout: Layout) -> Segment:
    data = Segment.create(layout.data_bytes, layout.spec.directory, sparse=True)
    try:
        for offset, nbytes in layout.reserved:
            data.reserve(offset, nbytes)
    except BaseException:
        data.remove_file()
        raise
    return data


def _allocate(layout: Layout, shards: int, device: str) -> Any:
    """On the device `"cpu"`, shared memory stands in for a GPU's."""
    from headrace.storage.columns import cuda
    from headrace.storage.columns.device import allocation_bytes

    nbytes = allocation_bytes(layout, shards)
    return Segment.create(nbytes, sparse=True) if device == "cpu" else cuda.allocate(nbytes, device)


def _ring(
    layout: Layout,
    shard: int,
    meta: Segment,
    memory: Any,
    heap: Segment | None,
    partition: tuple[int, int, int] | None,
    first_serial: int | None = None,
) -> Ring:
    """Put a ring together. `memory` is a segment, or a tensor on a GPU."""
    spec, data = layout.spec, memory if isinstance(memory, Segment) else None
    capacity, frames = spec.shard_capacity(shard), layout.frames.values()
    fixed: FixedColumn
    columns: list[Column]
    if partition is None:
        fixed = HostColumn(layout, memory)
        columns = [FrameColumn(each, capacity, meta, data) for each in frames]
    else:
        import torch

        from headrace.storage.columns.device import DeviceColumn, DeviceFrameColumn, Partition

        tensor = torch.from_numpy(data.bytes) if data else memory
        fixed = DeviceColumn(layout, tensor, Partition(*partition))
        columns = [DeviceFrameColumn(each, capacity, meta, data, fixed) for each in frames]
    if heap:
        columns.append(BytesColumn(layout, capacity, meta, heap))
    extensions: list[type[Extension]] = [Pins]
    if spec.queue:
        extensions.append(Queue)
    if spec.alpha is not None:
        extensions.append(Priorities)
    return Ring(layout, shard, meta, data, fixed, columns, extensions, first_serial)


def _heap_of(ring: Ring) -> Segment | None:
    return BytesColumn.of(ring).heap.segment if ring.layout.in_heap else None


def remove_files(ring: Ring) -> None:
    """For its owner, when the buffer closes."""
    for segment in filter(None, (ring.data, _heap_of(ring))):
        segment.remove_file()


def share_ring(ring: Ring, for_pid: int) -> RingHandle:
    heap = segment.handle if (segment := _heap_of(ring)) else None
    if ring.data and not ring.layout.spec.devices:
        return RingHandle(ring.meta.handle, ring.data.handle, heap)
    from headrace.storage.columns import cuda, device

    fixed = ring.fixed
    assert isinstance(fixed, device.DeviceColumn)
    data = ring.data.handle if ring.data else cuda.IpcHandle.of(fixed.memory, for_pid)
    return RingHandle(ring.meta.handle, data, heap, fixed.partition)


def open_ring(layout: Layout, shard: int, handle: RingHandle) -> Ring:
    meta = Segment.open(handle.meta)
    data = (
        Segment.open(handle.data) if isinstance(handle.data, SegmentHandle) else handle.data.open()
    )
    if handle.partition is None:
        for offset, nbytes in layout.reserved:
            start_thread(data.warm, offset, nbytes)
    heap = Segment.open(handle.heap) if handle.heap else None
    return _ring(layout, shard, meta, data, heap, handle.partition)
