"""A buffer's life in one process. It is all that a pipeline knows of its buffer."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic

from headrace.actors.replay.client import CLOSED, Client
from headrace.actors.replay.coordinator import Coordinator
from headrace.actors.replay.state import Config
from headrace.actors.runtime.failure import Failure
from headrace.actors.runtime.ray_runtime import Ray
from headrace.actors.runtime.runtime import Actor, Runtime
from headrace.control.lifecycle import Service, import_tensordict
from headrace.control.shards import KeeperWorker, ShardWorker
from headrace.control.supervisor import Supervisor
from headrace.replay.access import Access, Transform
from headrace.storage import allocation
from headrace.storage.errors import HeadraceError
from headrace.storage.sample.sampler import Sampler
from headrace.storage.threads import in_thread, shielded, together

_YIELD_EVERY = 0.002  # Seconds after which a call that needn't wait still lets others run.

_log = logging.getLogger("headrace")


@dataclass(frozen=True)
class About:
    """What a process needs to use a buffer. The functions give it the user's objects."""

    config: Config
    seed: int | None
    runtime: Runtime | None
    sampler: Callable[[], Sampler]
    transforms: Callable[[], tuple[Transform | None, Callable[[], Transform] | None]]


class BufferService(Service):
    """The owner's, which starts the actors; or, given their `coordinator`, a copy."""

    what = "buffer"
    access: Access

    def __init__(
        self, about: About, name: str | None = None, coordinator: Actor[Coordinator] | None = None
    ) -> None:
        super().__init__()
        self.about, self._name = about, name
        self._coordinator, self._is_copy = coordinator, coordinator is not None
        self._shard_timeout: float | None = 30.0
        self._shared = name is not None
        self._yield_at = 0.0
        self.shards: list[ShardWorker] = []

    @property
    def client(self) -> Client:
        return self.access.client

    @property
    def reachable_elsewhere(self) -> bool:
        return self._shared or self._is_copy

    def adopt(self, runtime: Runtime, step_timeout: float | None, seed: int | None) -> bool:
        """Take a pipeline's settings, unless already started. Returns whether it took them."""
        if self.started or self._is_copy:
            return False
        about = self.about
        seed = seed if about.seed is None else about.seed
        self.about = replace(about, runtime=about.runtime or runtime, seed=seed)
        self._shard_timeout = step_timeout
        return True

    def share(self) -> tuple[About, None, Actor[Coordinator]]:
        """The arguments that make a copy, in any process."""
        if self._coordinator is None or self.closed:
            raise self.not_running()
        self._shared = True
        return self._portable(), None, self._coordinator

    def _portable(self) -> About:
        about = self.about
        assert about.runtime is not None
        if self._is_copy or about.runtime.shares_process:
            return about
        transforms = about.runtime.copier(about.transforms(), "transform")
        return replace(about, sampler=self._sampler_copies(), transforms=transforms)

    def _sampler_copies(self) -> Callable[[], Sampler]:
        about = self.about
        assert about.runtime is not None
        if about.runtime.shares_process:
            return about.sampler
        return about.runtime.copier(about.sampler(), "The sampler")

    async def _open(self) -> None:
        runtime = self.about.runtime or Ray()
        about = self.about = replace(self.about, runtime=runtime)
        if not self._is_copy:
            runtime.check_room("shards", about.config.spec.shards, "Use fewer.")
            runtime.preload("headrace.actors.replay.shard:load_kernels")
        imported = await import_tensordict(runtime)
        compiled = in_thread(allocation.prepare_kernels, about.config.spec, "write", "read")
        if self._coordinator is None:
            await together(self.acquire(runtime), compiled)
            self._coordinator = await self._spawn_coordinator(runtime)
        else:
            await compiled
        client = await Client.attach(
            about.config,
            about.sampler(),
            self._coordinator,
            runtime.here(),
            about.seed,
            own=not self._is_copy,
        )
        self.undo.callback(client.detach)
        if not self._is_copy:
            await self._start_shards(runtime, client)
        self.undo.push_async_callback(client.catch_up)
        await shielded(imported)
        transform, factory = about.transforms()
        self.access = Access(client, await in_thread(factory) if factory else transform)

    async def _spawn_coordinator(self, runtime: Runtime) -> Actor[Coordinator]:
        config, here = self.about.config, runtime.here()
        factory = partial(Coordinator, config, here, runtime, self._name and self._portable())
        coordinator = await runtime.spawn(
            "keeper", factory, node=here, name=self._name, device=config.device
        )

        async def close() -> None:
            with contextlib.suppress(ConnectionError, TimeoutError):
                await asyncio.wait_for(coordinator.call(Coordinator.close, CLOSED), 10)

        self.undo.callback(coordinator.kill)
        self.undo.push_async_callback(close)
        return coordinator

    async def _start_shards(self, runtime: Runtime, client: Client) -> None:
        supervisor, sampler = Supervisor(), self._sampler_copies()
        shards = self.shards = [
            ShardWorker(runtime, client, sampler, index, self._shard_timeout)
            for index in range(client.config.spec.shards)
        ]
        for worker in (KeeperWorker(client), *shards):
            supervisor.add(worker)
        self.undo.push_async_callback(supervisor.close)
        await together(*(shard.start() for shard in shards))
        await client.refresh()
        self.undo.callback(client.state.end, CLOSED)

        async def supervise() -> None:
            try:
                await supervisor.watch()
            except HeadraceError as error:
                _log.error("%s", error)
                client.state.end(Failure.of(error))

        self.keep(supervise())

    def at_hand(self) -> Access | None:
        """The access, unless the caller should await `ready`."""
        return self.access if self.running and monotonic() < self._yield_at else None

    async def ready(self) -> Access:
        """The access. A copy attaches on first use. Now and then this gives other tasks a turn."""
        if not self.running:
            if self.closed or not (self._is_copy or self.started):
                raise self.not_running()
            await shielded(self.start())  # A start that is cancelled would close a copy.
        if monotonic() >= self._yield_at:
            await asyncio.sleep(0)
            self._yield_at = monotonic() + _YIELD_EVERY
            self.client.check_open()
        return self.access
