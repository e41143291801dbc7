"""Making a ring in the process that keeps it, and opening it in others on that machine."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.storage.ring import kernels
from headrace.storage.ring.columns import HostColumns, Seat
from headrace.storage.ring.layout import Layout, Spec
from headrace.storage.ring.ring import Ring
from headrace.storage.shm.memory import Handle, Segment, check_room
from headrace.storage.threads import start_thread


@dataclass(frozen=True)
class RingHandle:
    """`data` is a segment's handle, or an `ipc.Share`. A device ring has a `seat` in it."""

    meta: Handle
    data: Any
    seat: Seat | None = None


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
    data = sum(layout.reserved_data_bytes for s in shards if not on_gpu(layout.spec, s))
    meta = layout.meta_bytes * len(shards)
    if layout.spec.directory is not None:
        check_room(data, layout.spec.directory)
        data = 0
    check_room(meta + data)


def create_rings(layout: Layout, first_serials: Mapping[int, int]) -> dict[int, Ring]:
    """Reserve the memory of these shards' rings. This is slow, so keep it off the event loop."""
    if not (devices := layout.spec.devices):
        return {shard: _host_ring(layout, shard, first) for shard, first in first_serials.items()}
    rings = {}
    for device in dict.fromkeys(devices[shard] for shard in first_serials):
        shards = [shard for shard in first_serials if devices[shard] == device]
        memory, name = _allocate(layout, len(shards), device), secrets.randbits(62)
        for number, shard in enumerate(shards):
            meta, seat = Segment.create(layout.meta_bytes), Seat(name, number, len(shards))
            rings[shard] = _device_ring(layout, shard, meta, memory, seat, first_serials[shard])
    return rings


def _host_ring(layout: Layout, shard: int, first_serial: int) -> Ring:
    meta = Segment.create(layout.meta_bytes)
    data = Segment.create(layout.data_bytes, layout.spec.directory, sparse=True)
    try:
        for offset, nbytes in _reserved(layout):
            data.reserve(offset, nbytes)
    except BaseException:
        data.remove_file()
        raise
    return Ring(layout, shard, meta, data, HostColumns(layout, data), first_serial)


def _allocate(layout: Layout, shards: int, device: str) -> Any:
    """On the device `"cpu"`, which tests use, shared memory stands in for a GPU's."""
    from headrace.storage.columns import ipc  # Only now: host shards never import PyTorch.
    from headrace.storage.columns.device import allocation_bytes

    nbytes = allocation_bytes(layout, shards)
    return Segment.create(nbytes, sparse=True) if device == "cpu" else ipc.allocate(nbytes, device)


def _device_ring(
    layout: Layout, shard: int, meta: Segment, memory: Any, seat: Seat, first: int | None = None
) -> Ring:
    import torch

    from headrace.storage.columns.device import DeviceColumns

    data = memory if isinstance(memory, Segment) else None
    columns = DeviceColumns(layout, torch.from_numpy(data.bytes) if data else memory, seat)
    return Ring(layout, shard, meta, data, columns, first)


def share_ring(ring: Ring, for_pid: int) -> RingHandle:
    if ring.data and not ring.layout.spec.devices:
        return RingHandle(ring.meta.handle, ring.data.handle)
    from headrace.storage.columns import device, ipc

    columns = ring.columns
    assert isinstance(columns, device.DeviceColumns)
    data = ring.data.handle if ring.data else ipc.Share.of(columns.memory, for_pid)
    return RingHandle(ring.meta.handle, data, columns.seat)


def open_ring(layout: Layout, shard: int, handle: RingHandle) -> Ring:
    meta = Segment.open(handle.meta)
    data = Segment.open(handle.data) if isinstance(handle.data, Handle) else handle.data.open()
    if handle.seat:
        return _device_ring(layout, shard, meta, data, handle.seat)
    for offset, nbytes in _reserved(layout):
        start_thread(data.warm, offset, nbytes)
    return Ring(layout, shard, meta, data, HostColumns(layout, data))


def _reserved(layout: Layout) -> list[tuple[int, int]]:
    pools = [(pool.data, pool.initial * pool.frame.nbytes) for pool in layout.pools]
    return [(0, layout.column_bytes), *pools]
