"""The replay buffer, as its users see it."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, Literal, Self

from headrace.actors.replay import rate_limiter
from headrace.actors.replay.client import Link
from headrace.actors.replay.keeper import Home, gpu_of
from headrace.actors.replay.sampling import Guard, Sampling
from headrace.actors.replay.state import Config
from headrace.actors.replay.writing import Writer
from headrace.actors.runtime.failure import Failure
from headrace.actors.runtime.ray_runtime import Ray
from headrace.actors.runtime.runtime import Actor, Runtime
from headrace.replay import checkpoint
from headrace.replay.batch import Batcher, Order, priority_update
from headrace.replay.options import configure
from headrace.replay.prefetch import Fetched, Prefetcher
from headrace.control.shards import Shards
from headrace.control.service import Service, Stream, import_tensordict
from headrace.stats import BufferStats
from headrace.storage import allocation, checks
from headrace.storage.errors import ClosedError, FinishedError, OptionError
from headrace.storage.ring.tree import masses_of
from headrace.storage.sample.items import Part
from headrace.storage.sample.samplers import Sampler, Uniform, WithoutReplacement
from headrace.storage.threads import in_thread, shielded, together

Boundary = Literal["strict", "pad", "cross"]
Transform = Callable[[Any], Any]

_YIELD_EVERY = 0.002  # Seconds after which a call that needn't wait still lets others run.
_CLOSED = Failure(ClosedError, "The buffer is closed.")
_UNIFORM = Uniform()


@dataclass(frozen=True)
class About:
    """What another process needs to use a buffer, beside its home. `transforms` is a parcel."""

    config: Config
    sampler: Sampler
    seed: int | None
    runtime: Runtime | None
    transforms: Callable[[], tuple[Transform | None, Callable[[], Transform] | None]]


class ReplayBuffer(Service):
    """A sharded replay buffer in shared memory.

    Start it with `async with` or `start()`, or give it to a `Pipeline`. Its methods work from any
    thread or event loop. Once started it can be passed to Ray tasks and actors; each copy draws
    its own random numbers, and closing a copy leaves the original open.

    Args:
        capacity: Rows in all, split evenly among the shards. Each evicts its oldest.
        shards: How many rings, each with an actor that writes collectors' rollouts.
        sampler: `Uniform()`, `Prioritized(alpha, beta)` or `WithoutReplacement()`.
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

    _what = "buffer"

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
        store_keys: Sequence[str | tuple[str, ...]] | None = None,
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
        self._set_up(About(config, sampler, seed, runtime, lambda: (transform, transform_factory)))
        self._name = name

    def _set_up(self, about: About, home: Actor | None = None) -> None:
        super().__init__()
        self._about, self._home, self._is_copy = about, home, home is not None
        self._shard_timeout: float | None = 30.0
        self._yielded = 0.0

    @classmethod
    def _copy(cls, about: About, home: Actor) -> Self:
        copy = cls.__new__(cls)
        copy._set_up(about, home)
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        if self._home is None or self._closing:
            raise self._not_running()
        return ReplayBuffer._copy, (self._portable(), self._home)

    def _portable(self) -> About:
        about = self._about
        assert about.runtime is not None
        if self._is_copy or about.runtime.shares_process:
            return about
        return replace(about, transforms=about.runtime.copier(about.transforms(), "transform"))

    def _adopt(self, runtime: Runtime, step_timeout: float | None, seed: int | None) -> bool:
        """Take a pipeline's settings, unless already started. Returns whether it took them."""
        if self._starting or self._is_copy:
            return False
        about = self._about
        seed = seed if about.seed is None else about.seed
        self._about = replace(about, runtime=about.runtime or runtime, seed=seed)
        self._shard_timeout = step_timeout
        return True

    async def _open(self) -> None:
        runtime = self._about.runtime or Ray()
        about = self._about = replace(self._about, runtime=runtime)
        imported = await import_tensordict(runtime)
        compiled = in_thread(allocation.prepare_kernels, about.config.spec, "write", "read")
        if self._home is None:
            await together(self._acquire(runtime), compiled)
            self._home = await self._spawn_home(runtime)
        else:
            await compiled
        link = self._link = await Link.attach(
            about.config, self._home, runtime.here(), about.seed, own=not self._is_copy
        )
        self._undo.callback(link.detach, _CLOSED)
        self._sampling = Sampling(
            link, without_replacement=isinstance(about.sampler, WithoutReplacement)
        )
        self._writer = Writer(link)
        if not self._is_copy:
            shards = Shards(runtime, link, self._shard_timeout)
            self._undo.push_async_callback(shards.close)
            await shards.start()
            await link.refresh()
            self._undo.callback(link.board.end, _CLOSED)
            self._keep(shards.supervise())
        self._as_rows = (await shielded(imported)).as_rows
        transform, factory = about.transforms()
        self._batcher = Batcher(
            about.config.spec, about.sampler, factory() if factory else transform
        )

    async def _spawn_home(self, runtime: Runtime) -> Actor:
        config, here = self._about.config, runtime.here()
        about = None if self._name is None else self._portable()
        home = await runtime.spawn(
            "keeper",
            functools.partial(Home, config, here, runtime, about),
            node=here,
            name=self._name,
            device=gpu_of(config),
        )
        self._undo.callback(home.kill)

        async def close() -> None:
            with contextlib.suppress(ConnectionError, TimeoutError):
                await asyncio.wait_for(home.call("close", _CLOSED), 10)

        self._undo.push_async_callback(close)
        return home

    async def _ready(self) -> Link:
        """The link. A copy attaches on first use. Now and then this gives other tasks a turn."""
        if not self._running:
            if self._closing or not (self._is_copy or self._starting):
                raise self._not_running()
            await asyncio.shield(self.start())  # A cancelled start would close the copy.
        if monotonic() - self._yielded > _YIELD_EVERY:
            await asyncio.sleep(0)
            self._yielded = monotonic()
            self._link.check_open()
        return self._link

    async def extend(self, data: Any, *, count: bool = True, timeout: float | None = None) -> None:
        """Write a dense or lazy TensorDict of `[rows]` or `[envs, time]`, or a dict of arrays.

        The first write fixes the schema. Rows that share a `("collector", "traj_ids")` value form
        an episode, in the order written, until a `done`. Without ids, episodes run along the time
        axis of this call, and flat rows are independent.

        Args:
            data: The rows. They are copied and left untouched.
            count: False exempts the rows from `samples_per_insert`.
            timeout: Seconds to wait for the rate limit, before raising StallError.

        Raises:
            SchemaError: The rows don't fit. Nothing was written.
        """
        await self._write(data, False, count, timeout)

    async def add(self, row: Any, *, count: bool = True, timeout: float | None = None) -> None:
        """Write one row, which has no batch axis. Otherwise as `extend`."""
        await self._write(row, True, count, timeout)

    async def _write(self, data: Any, single: bool, count: bool, timeout: float | None) -> None:
        (await self._ready()).check()
        timeout = _checked_timeout(timeout)
        if len(rows := self._as_rows(data, single=single)):
            prepared = await self._writer.prepare(rows)
            if count:
                await self._writer.admitted(timeout)
            await self._writer.commit(prepared, counted=count)

    async def sample(
        self,
        batch_size: int,
        *,
        sequence_length: int | None = None,
        boundary: Boundary = "strict",
        n_step: int = 1,
        gamma: float | None = None,
        beta: float | None = None,
        device: Any = None,
        timeout: float | None = None,
    ) -> Any:
        """A TensorDict of `[batch_size]` or `[batch_size, sequence_length]`. Waits until it can.

        Args:
            batch_size: Rows, or sequences.
            sequence_length: Consecutive steps of one env in each sequence.
            boundary: `"strict"` stays inside one episode. `"pad"` may end early, with zeros and
                `("collector", "mask")`. `"cross"` runs on into the env's next episode.
            n_step: Sum up to this many rewards, and take the other `"next"` keys from the last
                step. The window shortens at an episode's end and at its newest row.
            gamma: The discount for that sum. It adds `steps_to_next_obs` and `discount`.
            beta: Overrides `Prioritized.beta`.
            device: Where to deliver the batch. By default, where the rows are.
            timeout: Seconds to wait, before raising StallError.

        Raises:
            FinishedError: Collection has finished, and no such batch can come.
        """
        await self._ready()
        order = self._batcher.order(
            batch_size, sequence_length, boundary, n_step, gamma, beta, device
        )
        return (await self._fetch(order, timeout, bool))[0]

    async def _fetch(self, order: Order, timeout: float | None, guard: Guard) -> Fetched:
        timeout = _checked_timeout(timeout)
        part = self._sampling.at_once(order.request, order.count, order.device)
        part = part or await self._sampling.sample(
            order.request, order.count, order.device, timeout, guard
        )
        return self._build(order, part), part.keys

    def _build(self, order: Order, part: Part) -> Any:
        least = 0.0 if part.masses is None else self._sampling.least_mass()
        return self._batcher.build(order, part, self._link.directory.schema or {}, least)

    def batches(self, batch_size: int, *, prefetch: int = 2, **options: Any) -> Stream[Any]:
        """`sample(batch_size, **options)` again and again, until no further batch can come.

        Up to `prefetch` batches are sampled ahead on another thread, so they don't yet reflect the
        latest priorities. That pays for large batches, transforms, GPUs and remote shards.
        """
        return self._batches(batch_size, prefetch, options, bool)

    def _batches(
        self, batch_size: int, prefetch: int, options: dict[str, Any], guard: Guard
    ) -> Stream[Any]:
        checks.whole("prefetch", prefetch, 0)
        timeout = _checked_timeout(options.pop("timeout", None))
        ahead: list[Prefetcher] = []

        async def step() -> Any:
            (await self._ready()).check()
            guard()
            order = self._batcher.order(batch_size, **options)
            try:
                if not prefetch:
                    return (await self._fetch(order, timeout, guard))[0]
                if not ahead:
                    ahead.append(
                        Prefetcher(
                            lambda limit: self._fetch(order, limit, guard),
                            lambda keys: self._sampling.give_back(order.request, keys),
                            prefetch,
                        )
                    )
                return await ahead[0].take(timeout)
            except FinishedError:
                raise StopAsyncIteration from None

        return Stream(step, lambda: ahead.pop().close() if ahead else None)

    async def update_priority(self, index: Any, priority: Any) -> None:
        """Set the priorities of sampled rows. Both are `[B]` or `[B, 1]`.

        It is in effect for this caller's next `sample`. Rows that were evicted are passed over.
        Where an index is repeated, the last priority wins.

        Raises:
            SchemaError: A priority is NaN, infinite or negative. None was changed.
        """
        link = await self._ready()
        if (alpha := link.config.spec.alpha) is None:
            raise OptionError("update_priority needs a buffer with sampler=hr.Prioritized().")
        if not link.current:
            await link.refresh()
            link.check()
        keys, priorities = priority_update(index, priority)
        if len(keys):
            masses = masses_of(priorities, alpha)
            if link.reader:
                await self._sampling.update(keys, masses)

    async def stats(self) -> BufferStats:
        """The counters, over all shards and learners."""
        link = await self._ready()
        await link.sync()
        return stats_of(link)

    async def clear(self) -> None:
        """Drop every row. The schema stays, and no `index` is used again."""
        link = await self._ready()
        await shielded(self._clear(link))

    async def _clear(self, link: Link) -> None:
        await link.sync()
        if link.reader:
            await checkpoint.on_rings(link, "clear")
        link.board.ledger.restart(0)
        link.board.notifier.notify()
        await link.sync()

    async def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rows, links, priorities and counters to one file, while writers go on.

        The file at `path` is replaced only once the new one is whole.
        """
        link = await self._ready()
        async with checkpoint.writing(path) as (archive, manifest):
            manifest["buffer"] = await checkpoint.save_buffer(link, archive)

    async def restore(self, path: str | os.PathLike[str]) -> None:
        """Replace the rows with a checkpoint's, whatever its number of shards or kind of storage.

        Raises:
            CheckpointError: The file is missing, damaged or too new. The buffer is unchanged.
            SchemaError: It has another schema. The buffer is unchanged.
        """
        await shielded(self._restore(await self._ready(), path))

    async def _restore(self, link: Link, path: str | os.PathLike[str]) -> None:
        async with checkpoint.reading(path) as archive:
            await checkpoint.restore_buffer(link, archive)

    def __repr__(self) -> str:
        spec = self._about.config.spec
        return f"ReplayBuffer({spec.capacity}, shards={spec.shards}, sampler={self._about.sampler})"


def stats_of(link: Link) -> BufferStats:
    statuses = link.statuses()
    sizes = tuple(int(status.size) for status in statuses)
    return BufferStats(
        size=sum(sizes),
        capacity=link.config.spec.capacity,
        inserted=checkpoint.inserted(link),
        sampled=link.board.ledger.total(rate_limiter.SAMPLED),
        nbytes=sum(int(status.nbytes) for status in statuses),
        shard_sizes=sizes,
    )


def check_placing(name: object, runtime: object) -> None:
    checks.instance("runtime", runtime, (Runtime, type(None)), "hr.Ray() or hr.Inline()")
    if name is not None and not (isinstance(name, str) and name):
        raise OptionError(f"name must be a string that isn't empty, not {name!r}.")


def _checked_timeout(timeout: float | None) -> float | None:
    return None if timeout is None else checks.number("timeout", timeout)
