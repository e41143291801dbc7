"""Checking the options of a `ReplayBuffer`."""

import os
from collections.abc import Sequence
from typing import Any, get_args

from headrace.actors.replay.state import Config
from headrace.storage import checks
from headrace.storage.errors import OptionError
from headrace.storage.ring.layout import Spec
from headrace.storage.sample.samplers import Prioritized, Sampler
from headrace.storage.schema import as_key
from headrace.storage.shm.memory import Segment
from headrace.storage.tensors import cuda

_MOST_SHARDS = 1024  # A key has ten bits for the shard.


def configure(
    capacity: int,
    shards: int,
    sampler: Sampler,
    min_size: int,
    samples_per_insert: float | None,
    device: Any,
    pin_memory: bool | None,
    directory: str | os.PathLike[str] | None,
    compact: bool,
    frame_stack: int,
    store_keys: Sequence[Any] | None,
) -> Config:
    capacity, shards = checks.whole("capacity", capacity), checks.whole("shards", shards)
    if shards > min(capacity, _MOST_SHARDS):
        raise OptionError(
            f"shards={shards} must be at most capacity={capacity}, and {_MOST_SHARDS}."
        )
    if (min_size := checks.whole("min_size", min_size, 0)) > capacity:
        raise OptionError(f"min_size={min_size} is above capacity={capacity}, so it can't be met.")
    samplers = "hr.Uniform(), hr.Prioritized() or hr.WithoutReplacement()"
    checks.instance("sampler", sampler, get_args(Sampler), samplers)
    checks.instance("compact", compact, bool, "True or False")
    checks.instance("pin_memory", pin_memory, (bool, type(None)), "True, False or None")
    checks.instance("directory", directory, (str, os.PathLike, type(None)), "a path")
    checks.instance("store_keys", store_keys, (list, tuple, set, type(None)), "a list of keys")
    frame_stack = checks.whole("frame_stack", frame_stack)
    if samples_per_insert is not None:
        samples_per_insert = checks.number("samples_per_insert", samples_per_insert, zero=False)
    devices = devices_of(device, shards)
    if directory is not None and (pin_memory or any(name != "cpu" for name in devices)):
        raise OptionError("directory= keeps rows in files, which can't be pinned or on a GPU.")
    if pin_memory:
        cuda.require("pin_memory=True", "Leave pin_memory out, or install a CUDA build.")
        cuda.pin(Segment.create(1))  # Where registering is forbidden, say so now.
    spec = Spec(
        capacity,
        shards,
        sampler.alpha if isinstance(sampler, Prioritized) else None,
        compact or frame_stack > 1,
        frame_stack,
        None if directory is None else os.path.abspath(os.path.expanduser(directory)),
        devices,
        pin_memory,
    )
    keys = None if store_keys is None else tuple(as_key("store_keys", key) for key in store_keys)
    return Config(spec, max(min_size, 1), samples_per_insert, keys)


def devices_of(device: Any, shards: int) -> tuple[str, ...]:
    """A device for each shard, or none for host memory."""
    given = list(device) if isinstance(device, list | tuple) else [device] * shards
    if len(given) != shards:
        raise OptionError(f"device lists {len(given)} devices for shards={shards}.")
    names = tuple(str(cuda.resolve(one)) for one in given)
    if "cpu" in names and len(set(names)) > 1:
        raise OptionError("device can't mix 'cpu' with GPUs.")
    return () if "cpu" in names else names
