"""Checking the options of a `ReplayBuffer`."""

import os
from collections.abc import Sequence
from typing import Any

from headrace.actors.replay.state import Config
from headrace.actors.runtime.runtime import Runtime
from headrace.storage import checks, limits
from headrace.storage.errors import OptionError
from headrace.storage.ring.layout import Spec
from headrace.storage.sample.sampler import Sampler
from headrace.storage.schema import as_keys
from headrace.storage.shm.memory import Segment
from headrace.storage.tensors import cuda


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
    if shards > min(capacity, limits.SHARDS):
        raise OptionError(
            f"shards={shards} must be at most capacity={capacity}, and {limits.SHARDS}."
        )
    if (min_size := checks.whole("min_size", min_size, 0)) > capacity:
        raise OptionError(f"min_size={min_size} is above capacity={capacity}, so it can't be met.")
    checks.instance("sampler", sampler, Sampler, "an hr.Sampler, such as hr.Uniform()")
    checks.instance("compact", compact, bool, "True or False")
    checks.instance("pin_memory", pin_memory, (bool, type(None)), "True, False or None")
    frame_stack = checks.whole("frame_stack", frame_stack)
    if samples_per_insert is not None:
        samples_per_insert = checks.number(
            "samples_per_insert", samples_per_insert, zero=False, maximum=limits.SAMPLES_PER_INSERT
        )
    devices = devices_of(device, shards)
    if directory is not None and (pin_memory or any(name != "cpu" for name in devices)):
        raise OptionError("directory= keeps rows in files, which can't be pinned or on a GPU.")
    if pin_memory:
        cuda.require("pin_memory=True", "Leave pin_memory out, or install a CUDA build.")
        with cuda.working_on(cuda.resolve(devices[0] if devices else "cuda")):
            cuda.pin(Segment.create(1))  # Where registering is forbidden, say so now.
    spec = Spec(
        capacity,
        shards,
        compact=compact or frame_stack > 1,
        frame_stack=frame_stack,
        directory=None if directory is None else checks.path("directory", directory),
        devices=devices,
        pin_memory=pin_memory,
    )
    keys = None if store_keys is None else as_keys("store_keys", store_keys)
    if (spec := sampler.shape_rings(spec)).queue and samples_per_insert is not None:
        raise OptionError(
            "samples_per_insert can't be used with hr.Fifo(), which hands out each row once, and "
            "has the side that is ahead wait anyway."
        )
    return Config(spec, max(min_size, 1), samples_per_insert, keys)


def check_placing(name: object, runtime: object) -> None:
    checks.instance("runtime", runtime, (Runtime, type(None)), "hr.Ray() or hr.Inline()")
    if name is not None and not (isinstance(name, str) and name):
        raise OptionError(f"name must be a string that isn't empty, not {name!r}.")


def devices_of(device: Any, shards: int) -> tuple[str, ...]:
    """A device for each shard, or none for host memory."""
    given = list(device) if isinstance(device, list | tuple) else [device] * shards
    if len(given) != shards:
        raise OptionError(f"device lists {len(given)} devices for shards={shards}.")
    names = tuple(cuda.name_of(cuda.resolve(one)) for one in given)
    if "cpu" in names and len(set(names)) > 1:
        raise OptionError("device can't mix 'cpu' with GPUs.")
    return () if "cpu" in names else names
