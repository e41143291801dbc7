"""Sampling from the rings on this machine: draw keys, follow links, gather, check.

Invariant: an item is returned only if its first row was still at or past `tail` after the last of
its bytes was copied. A rejected or overtaken draw is made again from scratch, shard included, so
the accepted ones follow the sampler's distribution over all rings.

Calls with `patient=False` do a bounded amount of work and take no lock; they raise BusyError when
that isn't enough. The same call with `patient=True` belongs in a thread.
"""

import contextlib
import logging
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from headrace.storage.errors import DeviceError, SchemaError, key_name, missing_key
from headrace.storage.ring import kernels
from headrace.storage.ring.columns import Gather, HostGather
from headrace.storage.ring.layout import Layout
from headrace.storage.ring.ring import Ring
from headrace.storage.sample.items import Part, join
from headrace.storage.sample.samplers import Request
from headrace.storage.schema import CARRIERS, DISCOUNT, MASK, REWARD, STEPS, Array
from headrace.storage.shm.mutex import BusyError

_TRIES = 3  # Gathers that a writer may overtake before the reader takes the locks.
_SCAN_KEYS = 1 << 20  # Keys in one step of a scan, windows included.
_PROBES = 2048

_log = logging.getLogger("headrace")


def check_request(layout: Layout, request: Request) -> None:
    """Refuse a request that the stored keys can't serve."""
    schema = layout.schema
    added = [MASK] * (request.boundary == "pad") + [STEPS, DISCOUNT] * (request.gamma is not None)
    for key in added:
        if key in schema:
            raise SchemaError(f"This sample would overwrite the stored key {key_name(key)}.")
    if request.gamma is not None:
        if REWARD not in schema:
            raise missing_key(REWARD, "An n-step sample", schema)
        if schema[REWARD].dtype in CARRIERS:
            raise SchemaError(f"An n-step sample can't sum {schema[REWARD].dtype} rewards.")


class Reader:
    """Reads `rings`, by shard. `device` is a `torch.device`, or None for arrays if it can be."""

    def __init__(self, layout: Layout, rings: Mapping[int, Ring], seeds: random.Random) -> None:
        self.layout = layout
        self.rings = dict(sorted(rings.items()))
        self._seeds = seeds
        self._shift = layout.spec.shift
        self._table = np.zeros((layout.spec.shards, kernels.COLUMNS), np.int64)
        for shard, ring in rings.items():
            self._table[shard] = ring.row
        self._trees = [ring.tree for ring in rings.values() if ring.tree]
        self._gathers: dict[Any, Gather] = {}

    def draw(
        self, request: Request, count: int, device: Any = None, *, patient: bool
    ) -> Part | None:
        """Draw `count` items, or return None if no row can start one."""
        gather, parts = self.gather(device, patient), []
        for _ in range(_TRIES):
            if (chosen := self._choose(request, count, patient)) is None:
                return None
            if not len(chosen[0]):
                continue
            parts.append(part := self._read(gather, request, *chosen))
            if not (count := count - len(part)):
                return parts[0] if len(parts) == 1 else join(parts)
        if not patient:
            raise BusyError
        with self._locked():
            chosen = self._choose(request, count, patient, locked=True)
            return chosen and join([*parts, self._read(gather, request, *chosen)])

    def read(
        self, request: Request, starts: Array, device: Any = None, *, patient: bool
    ) -> Part | None:
        """The items that start at these keys, leaving out those that can't be had."""
        gather = self.gather(device, patient)
        windows, _ = self._windows(request, starts[self._valid(starts)[0]], None)
        return self._read(gather, request, windows, None) if len(windows) else None

    def eligible_mass(self, request: Request) -> float:
        """The mass of the rows that can start an item: estimated if they are many, else exact."""
        starts, masses = self._propose(_PROBES, patient=True)
        if (accepted := len(self._windows(request, starts, masses)[0])) >= _PROBES // 16:
            return sum(ring.status().mass for ring in self.rings.values()) * accepted / len(starts)
        return float(self._scan(request)[1].sum())

    def _choose(
        self, request: Request, count: int, patient: bool, locked: bool = False
    ) -> tuple[Array, Array | None] | None:
        """Windows of keys for `count` items, with their masses."""
        spare = count // 4 + 4 if request.selective else 0
        for factor in (1, 2, 8, 64) + (1024,) * patient:
            if factor > 2 and (count + spare) * factor * (request.length or 1) > _SCAN_KEYS:
                break
            starts, masses = self._propose((count + spare) * factor, patient)
            windows, masses = self._windows(request, starts, masses)
            if len(windows) == count:
                return windows, masses
            if len(windows) > count:
                return windows[:count], None if masses is None else masses[:count]
        if not patient:
            raise BusyError
        # Without the locks, a scan can't tell "none" from "all being overwritten just now".
        small = self.layout.spec.capacity * (request.length or 1) <= _SCAN_KEYS
        with self._locked() if small and not locked else contextlib.nullcontext():
            starts, masses = self._scan(request)
            if not len(starts):
                return None
            generator = np.random.default_rng(self._seeds.getrandbits(62))
            picks = generator.choice(len(starts), count, p=masses / masses.sum())
            return self._windows(request, starts[picks], masses[picks] if self._trees else None)

    def _propose(self, count: int, patient: bool) -> tuple[Array, Array | None]:
        keys, seed = np.empty(count, np.int64), self._seeds.getrandbits(62)
        if not self._trees:
            found = kernels.draw_uniform(self._table, self._shift, seed, keys)
            return keys if found else keys[:0], None
        for tree in self._trees:
            if tree.dirty:
                tree.repair(wait=patient)
        masses = np.empty(count)
        drawn = kernels.draw_prioritized(self._table, self._shift, seed, keys, masses)
        return (keys, masses) if drawn == count else (keys[:drawn], masses[:drawn])

    def _scan(self, request: Request) -> tuple[Array, Array]:
        """Every key that can start an item, with its mass. For when drawing finds too few."""
        starts, masses = [np.empty(0, np.int64)], [np.empty(0)]
        step = max(1, _SCAN_KEYS // (request.length or 1))
        for shard, ring in self.rings.items():
            head = ring.head
            for first in range(ring.tail, head, step):
                keys = np.arange(first, min(first + step, head)) << self._shift | shard
                windows, _ = self._windows(request, keys, None)
                keys = windows[:, 0] if request.length else windows
                slots = (keys >> self._shift) % ring.capacity
                weights = ring.tree.leaves[slots] if ring.tree else np.ones(len(keys))
                starts.append(keys[weights > 0])
                masses.append(weights[weights > 0])
        return np.concatenate(starts), np.concatenate(masses)

    def _windows(
        self, request: Request, starts: Array, masses: Array | None
    ) -> tuple[Array, Array | None]:
        if request.length is None:
            return starts, masses
        windows, _ = self._follow(starts, request.length, request.boundary == "cross")
        if not request.selective:
            return windows, masses
        whole = (windows[:, -1] >= 0).nonzero()[0]
        return windows.take(whole, 0), None if masses is None else masses[whole]

    def _follow(self, starts: Array, length: int, cross: bool) -> tuple[Array, Array]:
        windows, flags = np.empty((len(starts), length), np.int64), np.zeros(len(starts), np.uint8)
        kernels.follow(self._table, self._shift, starts, cross, windows, flags)
        return windows, flags

    def _valid(self, keys: Array) -> tuple[Array, int]:
        valid = np.empty(len(keys), bool)
        return valid, kernels.mark_valid(self._table, self._shift, keys, valid)

    def _read(self, gather: Gather, request: Request, keys: Array, masses: Array | None) -> Part:
        if request.gamma is None:
            leaves = gather(keys)
        else:
            ahead, flags = self._follow(keys.ravel(), request.n_step, cross=False)
            by_step = np.ascontiguousarray(ahead.T)  # numpy is slow along a short last axis.
            steps = (by_step >= 0).sum(0)
            leaves = gather(keys, by_step.max(0))
            returns = gather.returns(ahead, request.gamma)
            leaves[REWARD] = returns.reshape(tuple(leaves[REWARD].shape))
            discount = (request.gamma ** np.arange(request.n_step + 1))[steps] * (
                (flags < kernels.TERMINATES) & (steps > 0)
            )
            leaves[STEPS] = steps.reshape(*keys.shape, 1)
            leaves[DISCOUNT] = discount.astype(np.float32).reshape(*keys.shape, 1)
        if request.boundary == "pad":
            leaves[MASK] = keys >= 0
        part = Part(keys[:, 0].copy() if request.length else keys, masses, leaves)
        valid, stale = self._valid(part.keys)
        return part.select(valid.nonzero()[0]) if stale else part

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for ring in self.rings.values():  # Always in shard order, so no two deadlock.
                stack.enter_context(ring.locked())
            yield

    def gather(self, device: Any = None, patient: bool = True) -> Gather:
        """The gather whose results land nearest to `device`."""
        if (gather := self._gathers.get(device)) is None:
            spec = self.layout.spec
            to_gpu = device is not None and device.type == "cuda"
            if (spec.devices or to_gpu) and not patient:
                raise BusyError
            if spec.devices or (to_gpu and self._mappable()):
                gather = self._device_gather(device)
            elif device is not None and not to_gpu:
                from headrace.storage.tensors.tensordicts import torch_outputs

                gather = HostGather(self.layout, self._table, torch_outputs)
            gather = self._gathers[device] = gather or HostGather(self.layout, self._table)
        return gather

    def _mappable(self) -> bool:
        """CUDA can pin neither a file nor a pool that grows, and pins a range only once."""
        spec = self.layout.spec
        mapped = any(not isinstance(gather, HostGather) for gather in self._gathers.values())
        return not (spec.pin_memory is False or spec.directory or spec.compact or mapped)

    def _device_gather(self, device: Any) -> Gather | None:
        from headrace.storage.tensors import cuda
        from headrace.storage.tensors.device import DeviceColumns, DeviceGather

        shards = {}
        for shard, ring in self.rings.items():
            if isinstance(ring.columns, DeviceColumns):
                shards[shard] = ring.columns
                continue
            assert ring.data is not None
            try:
                shards[shard] = DeviceColumns(self.layout, cuda.pin_and_map(ring.data, device))
            except DeviceError as error:
                if self.layout.spec.pin_memory:
                    raise
                _log.warning("%s Batches go through a staging buffer instead.", error)
                return None
        refs = {s: {f.pool.key: f.refs for f in r.frames} for s, r in self.rings.items()}
        device = device or next(iter(shards.values())).memory.device
        return DeviceGather(self.layout, shards, refs, device)
