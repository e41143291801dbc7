"""The replay buffer, as its users see it."""

import os
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

from headrace.actors.policy.state_dict import fields_of
from headrace.actors.replay import checkpoint
from headrace.actors.replay.client import Guard
from headrace.actors.replay.coordinator import Coordinator
from headrace.actors.replay.state import Config
from headrace.actors.runtime.deadline import Deadline
from headrace.actors.runtime.runtime import Runtime
from headrace.calls import Keys, ReplayCalls
from headrace.control.buffer_service import BufferInfo, BufferService, Transform, stats_of
from headrace.control.lifecycle import Handle, Lifeline
from headrace.control.weights import WeightCalls, WeightClient
from headrace.stats import BufferStats
from headrace.storage import allocation, checks
from headrace.storage.columns import cuda
from headrace.storage.columns.codecs import codecs_for
from headrace.storage.errors import OptionError
from headrace.storage.ring.layout import Spec
from headrace.storage.sample.samplers import Sampler, Uniform
from headrace.storage.schema import as_keys, as_wanted
from headrace.storage.shm.memory import Segment
from headrace.storage.tensors import to_array
from headrace.storage.threads import WouldBlockError, in_thread, shielded, try_on_loop
from headrace.storage.values import expected_by

_UNIFORM = Uniform()


class ReplayBuffer(Handle[BufferService], ReplayCalls, WeightCalls):
    """A sharded replay buffer in shared memory.

    Start it with `async with` or `start()`, or give it to a `Pipeline`. Its methods work from any
    thread or event loop. Once started it can be passed to Ray tasks and actors; each copy draws
    its own random numbers, and closing a copy leaves the original open.

    Args:
        capacity: Rows in all, split evenly among the shards. Each evicts its oldest.
        shards: How many rings, each with an actor that writes collectors' rollouts.
        sampler: `Uniform`, `Prioritized`, `WithoutReplacement`, `Recent`, `Fifo` or your own.
        min_size: `sample` waits until the buffer holds this many rows.
        seed: Seeds the sampler.
        samples_per_insert: Rows sampled for each row inserted. The side that is ahead waits.
        max_staleness: No batch holds a row whose `policy_version` is more than so many behind the
            newest weights. Rows of -1 are exempt. A `Fifo` drops the stale ones.
        device: `"cpu"` for shared memory, or a GPU, or a list with a GPU for each shard.
        pin_memory: Whether to pin the rows where they move to a GPU. None does so if it can.
        directory: Keep the rows in files there, for a buffer that is larger than memory.
        compact: Store each observation once, rather than again as the next observation.
        frame_stack: Frames along an observation's first axis, each stored once. Implies `compact`.
        compress: True compresses large keys without loss. A dict gives keys `True` or `"jpeg"`.
        ragged: The keys whose first axis differs from row to row.
        store_keys: Store only these keys, and those nested in them.
        transform: Called with each sampled batch. What it returns is the sample.
        transform_factory: Makes the transform, once in each process that samples.
        name: Lets other programs `connect` to the buffer.
        runtime: `Ray()` or `Inline()`. By default its pipeline's, or else `Ray()`.
    """

    _pipelines: tuple[Lifeline, ...] = ()  # They run on for as long as their buffer is in reach.

    def __init__(
        self,
        capacity: int,
        *,
        shards: int = 1,
        sampler: Sampler = _UNIFORM,
        min_size: int = 1,
        seed: int | None = None,
        samples_per_insert: float | None = None,
        max_staleness: int | None = None,
        device: Any = "cpu",
        pin_memory: bool | None = None,
        directory: str | os.PathLike[str] | None = None,
        compact: bool = False,
        frame_stack: int = 1,
        compress: bool | Mapping[Any, bool | str] = False,
        ragged: Keys = (),
        store_keys: Keys | None = None,
        transform: Transform | None = None,
        transform_factory: Callable[[], Transform] | None = None,
        name: str | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        capacity, shards = checks.whole("capacity", capacity), checks.whole("shards", shards)
        if shards > min(capacity, checks.MAX_SHARDS):
            raise OptionError(
                f"shards={shards} must be at most capacity={capacity}, and {checks.MAX_SHARDS}."
            )
        if (min_size := checks.whole("min_size", min_size, 0)) > capacity:
            raise OptionError(
                f"min_size={min_size} is above capacity={capacity}, so it can't be met."
            )
        checks.instance("sampler", sampler, Sampler, "an hr.Sampler, such as hr.Uniform()")
        checks.instance("compact", compact, bool, "True or False")
        checks.instance("pin_memory", pin_memory, (bool, type(None)), "True, False or None")
        frame_stack = checks.whole("frame_stack", frame_stack)
        if samples_per_insert is not None:
            samples_per_insert = checks.number(
                "samples_per_insert",
                samples_per_insert,
                zero=False,
                maximum=checks.MAX_SAMPLES_PER_INSERT,
            )
        spec = Spec(
            capacity,
            shards,
            compact=compact or frame_stack > 1,
            frame_stack=frame_stack,
            directory=None if directory is None else checks.path("directory", directory),
            devices=_devices_of(device, shards, pin_memory, directory),
            pin_memory=pin_memory,
            ragged=as_wanted("ragged", ragged),
            compress=codecs_for(compress),
        )
        if spec.compress and any(name != "cpu" for name in spec.devices):
            raise OptionError(
                "compress= keeps rows on the host, whose cores unpack them, so it can't be used "
                "with a GPU as device=. Pass the GPU to sample() instead."
            )
        keys = None if store_keys is None else as_keys("store_keys", store_keys)
        if (spec := sampler.shape_rings(spec)).queue and samples_per_insert is not None:
            raise OptionError(
                "samples_per_insert can't be used with hr.Fifo(), which hands out each row once, "
                "and has the side that is ahead wait anyway."
            )
        if max_staleness is not None:
            limit = checks.MAX_POLICY_LAG
            max_staleness = checks.whole("max_staleness", max_staleness, 0, limit=limit)
        config = Config(spec, max(min_size, 1), samples_per_insert, keys, max_staleness)
        checks.optional_callable("transform", transform)
        checks.optional_callable("transform_factory", transform_factory)
        if transform is not None and transform_factory is not None:
            raise OptionError("Pass transform or transform_factory, not both.")
        check_placing(name, runtime)
        seed = None if seed is None else checks.whole("seed", seed, 0)
        info = BufferInfo(
            config, seed, runtime, lambda: sampler, lambda: (transform, transform_factory)
        )
        self._service = BufferService(info, name)

    @classmethod
    def _copy(cls, *arguments: Any) -> Self:
        copy = cls.__new__(cls)
        copy._service = BufferService(*arguments)
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, self._service.share()

    def _weights(self) -> WeightClient:
        return self._service.weights

    def _replay(self, call: str) -> tuple[BufferService, Guard]:
        return self._service, bool

    async def extend(
        self,
        data: Any,
        *,
        count: bool = True,
        timeout: float | None = None,
        same_envs: bool = False,
    ) -> None:
        """Write a dense or lazy TensorDict of `[rows]` or `[envs, time]`, or a dict of arrays.

        The first write fixes the schema. Rows that share a `("collector", "traj_ids")` value form
        an episode, in the order written, until a `done`. Without ids, episodes run along the time
        axis of this call, and flat rows are independent.

        Args:
            data: The rows. They are copied and left untouched.
            count: False exempts the rows from `samples_per_insert`.
            timeout: Seconds to wait, as for the rate limit, before raising StallError.
            same_envs: Each row of `[envs, time]` is the env that it was in this caller's last
                write. For flat rows, an id that comes again after a `done` is the same env. So
                `boundary="cross"` may run on into that env's next episode.

        Raises:
            SchemaError: The rows don't fit. Nothing was written.
        """
        await self._write(data, False, count, timeout, same_envs)

    async def add(
        self, row: Any, *, count: bool = True, timeout: float | None = None, same_envs: bool = False
    ) -> None:
        """Write one row, which has no batch axis. Otherwise as `extend`."""
        await self._write(row, True, count, timeout, same_envs)

    async def _write(
        self, data: Any, single: bool, count: bool, timeout: float | None, same_envs: bool
    ) -> None:
        client = await self._service.ready()
        from headrace.storage.tensordicts import as_rows  # See `import_tensordict`.

        client.check()
        deadline = Deadline("A writer", checks.timeout(timeout))
        kept = allocation.device_type(client.config.spec)
        if not client.current:
            await client.refresh(deadline)
        expected = expected_by(client.config.spec, client.layout)
        describe = partial(as_rows, data, single=single, kept=kept, expected=expected)
        try:
            rows = try_on_loop(describe)
        except WouldBlockError:
            rows = None
        if rows is None:
            rows = await cuda.read_in_thread(describe)
        if len(rows):
            await client.write(rows, deadline, counted=count, same_envs=same_envs)

    async def stats(self) -> BufferStats:
        """The counters, over all shards and learners."""
        client = await self._service.ready()
        await client.sweep()
        return stats_of(client)

    async def finish(self) -> None:
        """Say that no more rows will come. From then on, writes raise FinishedError.

        A `Fifo` hands out what is left, and then its iterators end. Weights, updates and priorities
        still work.

        Raises:
            OptionError: A pipeline is still collecting into the buffer.
        """
        await shielded((await self._service.ready()).finish())

    async def clear(self) -> None:
        """Drop every row. The schema stays, and no `index` is used again."""
        await shielded((await self._service.ready()).clear())

    async def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rows, links, priorities, counters and weights to one file, while writers go on.

        The file at `path` is replaced only once the new one is whole.
        """
        file = checks.path("path", path)
        client = await self._service.ready()
        async with checkpoint.writing(file) as (archive, manifest):
            manifest["buffer"] = await checkpoint.save_buffer(client, archive)
            if await client.ask(client.coordinator.call(Coordinator.has_own_weights)):
                version, weights = await self._weights().copy()
                archive.end_rows()
                entries = await checkpoint.add_tensors(archive, weights)
                manifest["buffer"] |= {"policy_version": version, "weights": entries}

    async def restore(self, path: str | os.PathLike[str], *, evict: bool = False) -> None:
        """Replace the rows with a checkpoint's, whatever its number of shards or kind of storage.

        Args:
            evict: Keep only the newest rows if not all fit. A `Fifo` never does.

        Raises:
            CheckpointError: The file is missing, damaged or too new. The buffer is unchanged.
            SchemaError: It has another schema. The buffer is unchanged.
            CapacityError: The buffer can't hold all its rows, and is unchanged.
            OptionError: The buffer is a `Fifo` that a pipeline is filling, and is unchanged.
        """
        file = checks.path("path", path)
        client = await self._service.ready()

        async def restore() -> None:
            async with checkpoint.reading(file) as archive:
                version, weights = await in_thread(checkpoint.read_weights, archive)
                plan = await checkpoint.plan_restore(client, archive, evict=evict)
                await checkpoint.restore(client, plan)
                arrays = {name: to_array(tensor) for name, tensor in weights.items()}
                given = version, fields_of(weights), arrays
                await client.ask(client.coordinator.call(Coordinator.restore_weights, *given))

        await shielded(restore())

    def __repr__(self) -> str:
        info = self._service.info
        spec = info.config.spec
        return f"ReplayBuffer({spec.capacity}, shards={spec.shards}, sampler={info.sampler()})"


def _unpickled(*arguments: Any) -> ReplayBuffer:
    copy = ReplayBuffer._copy(*arguments)
    weakref.finalize(copy, copy._service.drop_copy).atexit = False
    return copy


def check_placing(name: object, runtime: object) -> None:
    """Check the `name` and `runtime` of a buffer or a pipeline."""
    checks.instance("runtime", runtime, (Runtime, type(None)), "hr.Ray() or hr.Inline()")
    if name is not None and not (isinstance(name, str) and name):
        raise OptionError(f"name must be a string that isn't empty, not {name!r}.")


def _devices_of(
    device: Any, shards: int, pin_memory: bool | None, directory: object
) -> tuple[str, ...]:
    """A device for each shard, or none for host memory."""
    given = list(device) if isinstance(device, list | tuple) else [device] * shards
    if len(given) != shards:
        raise OptionError(f"device lists {len(given)} devices for shards={shards}.")
    names = tuple(cuda.name_of(cuda.resolve(one)) for one in given)
    if "cpu" in names and len(set(names)) > 1:
        raise OptionError("device can't mix 'cpu' with GPUs.")
    devices = () if "cpu" in names else names
    if directory is not None and (pin_memory or devices):
        raise OptionError("directory= keeps rows in files, which can't be pinned or on a GPU.")
    if pin_memory:
        cuda.require("pin_memory=True", "Leave pin_memory out, or install a CUDA build.")
        with cuda.working_on(cuda.resolve(devices[0] if devices else "cuda")):
            cuda.pin(Segment.create(1))  # Where registering is forbidden, say so now.
    return devices
