"""The replay buffer, as its users see it."""

import os
from collections.abc import Callable
from typing import Any, Self

from headrace.actors.replay.client import Client
from headrace.actors.replay.sampling import Guard
from headrace.actors.runtime.runtime import Runtime
from headrace.calls import Keys, ReplayCalls
from headrace.control.buffer_service import About, BufferService
from headrace.control.handle import Handle, Lifeline
from headrace.replay import checkpoint
from headrace.replay.access import Transform, stats_of
from headrace.replay.options import check_placing, configure
from headrace.stats import BufferStats
from headrace.storage import checks
from headrace.storage.errors import OptionError
from headrace.storage.sample.sampler import Sampler
from headrace.storage.sample.samplers import Uniform
from headrace.storage.threads import shielded

_UNIFORM = Uniform()


class ReplayBuffer(Handle[BufferService], ReplayCalls):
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
        device: `"cpu"` for shared memory, or a GPU, or a list with a GPU for each shard.
        pin_memory: Whether to pin the rows where they move to a GPU. None does so if it can.
        directory: Keep the rows in files there, for a buffer that is larger than memory.
        compact: Store each observation once, rather than again as the next observation.
        frame_stack: Frames along an observation's first axis, each stored once. Implies `compact`.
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
        device: Any = "cpu",
        pin_memory: bool | None = None,
        directory: str | os.PathLike[str] | None = None,
        compact: bool = False,
        frame_stack: int = 1,
        store_keys: Keys | None = None,
        transform: Transform | None = None,
        transform_factory: Callable[[], Transform] | None = None,
        name: str | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        config = configure(
            capacity, shards, sampler, min_size, samples_per_insert, device, pin_memory, directory,
            compact, frame_stack, store_keys,
        )  # fmt: skip
        checks.optional_callable("transform", transform)
        checks.optional_callable("transform_factory", transform_factory)
        if transform is not None and transform_factory is not None:
            raise OptionError("Pass transform or transform_factory, not both.")
        check_placing(name, runtime)
        seed = None if seed is None else checks.whole("seed", seed, 0)
        about = About(
            config, seed, runtime, lambda: sampler, lambda: (transform, transform_factory)
        )
        self._service = BufferService(about, name)

    @classmethod
    def _copy(cls, *arguments: Any) -> Self:
        copy = cls.__new__(cls)
        copy._service = BufferService(*arguments)
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        return ReplayBuffer._copy, self._service.share()

    def _replay(self, call: str) -> tuple[BufferService, Guard]:
        return self._service, bool

    @property
    def _link(self) -> Client:
        """For tests that inject faults: this process's client, which knows every actor."""
        return self._service.client

    async def extend(self, data: Any, *, count: bool = True, timeout: float | None = None) -> None:
        """Write a dense or lazy TensorDict of `[rows]` or `[envs, time]`, or a dict of arrays.

        The first write fixes the schema. Rows that share a `("collector", "traj_ids")` value form
        an episode, in the order written, until a `done`. Without ids, episodes run along the time
        axis of this call, and flat rows are independent.

        Args:
            data: The rows. They are copied and left untouched.
            count: False exempts the rows from `samples_per_insert`.
            timeout: Seconds to wait, as for the rate limit, before raising StallError.

        Raises:
            SchemaError: The rows don't fit. Nothing was written.
        """
        access = self._service.at_hand() or await self._service.ready()
        await access.write(data, single=False, count=count, timeout=timeout)

    async def add(self, row: Any, *, count: bool = True, timeout: float | None = None) -> None:
        """Write one row, which has no batch axis. Otherwise as `extend`."""
        access = self._service.at_hand() or await self._service.ready()
        await access.write(row, single=True, count=count, timeout=timeout)

    async def stats(self) -> BufferStats:
        """The counters, over all shards and learners."""
        client = (await self._service.ready()).client
        await client.sync()
        return stats_of(client)

    async def clear(self) -> None:
        """Drop every row. The schema stays, and no `index` is used again."""
        await shielded((await self._service.ready()).clear())

    async def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rows, links, priorities and counters to one file, while writers go on.

        The file at `path` is replaced only once the new one is whole.
        """
        file = checks.path("path", path)
        client = (await self._service.ready()).client
        async with checkpoint.writing(file) as (archive, manifest):
            manifest["buffer"] = await checkpoint.save_buffer(client, archive)

    async def restore(self, path: str | os.PathLike[str]) -> None:
        """Replace the rows with a checkpoint's, whatever its number of shards or kind of storage.

        Raises:
            CheckpointError: The file is missing, damaged or too new. The buffer is unchanged.
            SchemaError: It has another schema. The buffer is unchanged.
            CapacityError: The buffer is a `Fifo` that can't hold all its rows, and is unchanged.
            OptionError: The buffer is a `Fifo` that a pipeline is filling, and is unchanged.
        """
        file = checks.path("path", path)
        client = (await self._service.ready()).client

        async def restore() -> None:
            async with checkpoint.reading(file) as archive:
                await checkpoint.restore(client, await checkpoint.plan_restore(client, archive))

        await shielded(restore())

    def __repr__(self) -> str:
        about = self._service.about
        spec = about.config.spec
        return f"ReplayBuffer({spec.capacity}, shards={spec.shards}, sampler={about.sampler()})"
