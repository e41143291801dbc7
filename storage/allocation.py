"""Making a ring in the process that keeps it, and opening it in others on that machine."""

from dataclasses import dataclass
from typing import Any

from headrace.storage.ring import kernels
from headrace.storage.ring.columns import Columns, HostColumns
from headrace.storage.ring.layout import Layout, Spec
from headrace.storage.ring.ring import Ring
from headrace.storage.shm.memory import Handle, Segment, check_room
from headrace.storage.threads import start_thread


@dataclass(frozen=True)
class RingHandle:
    """`data` is a segment's handle, or a `cuda.Share`."""

    meta: Handle
    data: Any


def prepare_kernels(spec: Spec, *groups: str) -> None:
    """Compile the given groups of kernels, and those that the options call for."""
    needed = {"tree": spec.alpha is not None, "frames": spec.compact, "queue": spec.queue}
    kernels.prepare(*groups, *(group for group, used in needed.items() if used))


def on_gpu(spec: Spec, shard: int) -> bool:
    return bool(spec.devices) and spec.devices[shard] != "cpu"


def check_room_for(layout: Layout, shards: list[int]) -> None:
    """Refuse shards that don't fit this machine together, before any of them is reserved."""
    data = sum(layout.reserved_data_bytes for s in shards if not on_gpu(layout.spec, s))
    meta = layout.meta_bytes * len(shards)
    if layout.spec.directory is not None:
        check_room(data, layout.spec.directory)
        data = 0
    check_room(meta + data)


def create_ring(layout: Layout, shard: int, first_serial: int = 0) -> Ring:
    """Reserve a ring's memory. This is slow, so keep it off the event loop."""
    meta = Segment.create(layout.meta_bytes)
    if on_gpu(layout.spec, shard):
        from headrace.storage.tensors import cuda

        memory = cuda.allocate(layout.data_bytes, layout.spec.devices[shard])
        return Ring(layout, shard, meta, None, _columns(layout, memory), first_serial)
    data = Segment.create(layout.data_bytes, layout.spec.directory, sparse=True)
    try:
        for offset, nbytes in _reserved(layout):
            data.reserve(offset, nbytes)
    except BaseException:
        data.remove_file()
        raise
    return Ring(layout, shard, meta, data, _columns(layout, data), first_serial)


def share_ring(ring: Ring, for_pid: int) -> RingHandle:
    if ring.data is not None:
        return RingHandle(ring.meta.handle, ring.data.handle)
    from headrace.storage.tensors import cuda, device

    assert isinstance(ring.columns, device.DeviceColumns)
    return RingHandle(ring.meta.handle, cuda.Share.of(ring.columns.memory, for_pid))


def open_ring(layout: Layout, shard: int, handle: RingHandle) -> Ring:
    meta = Segment.open(handle.meta)
    if not isinstance(handle.data, Handle):
        return Ring(layout, shard, meta, None, _columns(layout, handle.data.open()))
    data = Segment.open(handle.data)
    for offset, nbytes in _reserved(layout):
        start_thread(data.warm, offset, nbytes)
    return Ring(layout, shard, meta, data, _columns(layout, data))


def _reserved(layout: Layout) -> list[tuple[int, int]]:
    pools = [(pool.data, pool.initial * pool.frame.nbytes) for pool in layout.pools]
    return [(0, layout.column_bytes), *pools]


def _columns(layout: Layout, memory: Any) -> Columns:
    if not layout.spec.devices:
        return HostColumns(layout, memory)
    import torch  # Only now: host shards never pay for importing it.

    from headrace.storage.tensors.device import DeviceColumns

    is_segment = isinstance(memory, Segment)
    return DeviceColumns(layout, torch.from_numpy(memory.bytes) if is_segment else memory)
