"""Using a named buffer or pipeline from another program."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from headrace.actors.policy.weights import CLOSED, WeightStore
from headrace.actors.replay.client import Guard
from headrace.actors.runtime import cluster, ray_connection
from headrace.actors.runtime.deadline import Deadline
from headrace.actors.runtime.failure import ActorLostError
from headrace.actors.runtime.inline import Inline
from headrace.actors.runtime.ray_runtime import Ray
from headrace.actors.runtime.runtime import Actor, Named, Runtime
from headrace.buffer import ReplayBuffer, check_placing
from headrace.calls import ReplayCalls
from headrace.control.buffer_service import BufferService
from headrace.control.gateway import Gateway, PipelineInfo
from headrace.control.lifecycle import Handle, Service
from headrace.control.run import Request
from headrace.control.weights import WeightCalls, WeightClient
from headrace.pipeline import Driver, PipelineCalls
from headrace.stats import PipelineStats
from headrace.storage.errors import ClosedError, OptionError
from headrace.storage.threads import in_thread, shielded

T = TypeVar("T")


class _PipelineConnection(Service):
    what = "connection"

    def __init__(
        self,
        runtime: Runtime,
        gateway: Actor[Gateway],
        info: PipelineInfo,
        buffer: BufferService | None,
    ) -> None:
        super().__init__()
        self.runtime, self.fields, self.buffer = runtime, info.store.fields, buffer
        self._gateway, self._handle = gateway, info.store.handle
        local = gateway.node == runtime.here()
        self._store = WeightStore.open(info.store) if local else None
        note = buffer.note_version if buffer and info.shares_weights else None
        self.weights = WeightClient(self._check, store=self._store, ask=self.ask, on_publish=note)
        self.weights.local = local

    @property
    def reachable_elsewhere(self) -> bool:
        return True  # Its buffer may be in use without it.

    async def _open(self) -> None:
        await self.acquire(self.runtime)
        if self.buffer:
            self.undo.push_async_callback(self.buffer.close)
            await self.buffer.start()

    def _check(self) -> None:
        if not self.running:
            raise self.not_running()
        if self._store and (self._store.words[CLOSED] or not self._handle.alive()):
            raise ClosedError("The pipeline is closed.")

    async def ask(self, call: Callable[[Actor[Gateway]], Awaitable[T]]) -> T:
        if not self.running:
            raise self.not_running()
        try:
            return await Deadline("A call").wait(call(self._gateway), "the pipeline to answer.")
        except ActorLostError:
            raise ClosedError(
                "The pipeline is closed. If it still runs, its gateway was replaced: connect again."
            ) from None

    async def serve(self, request: Request) -> Any:
        return await shielded(self.ask(lambda gateway: gateway.call(Gateway.ask_driver, request)))


class AttachedPipeline(Handle[_PipelineConnection], ReplayCalls, PipelineCalls, WeightCalls):
    """Another program's pipeline. Closing it leaves that pipeline running."""

    def __init__(self, runtime: Runtime, gateway: Actor[Gateway], info: PipelineInfo) -> None:
        self.buffer = ReplayBuffer._copy(*info.buffer) if info.buffer else None
        buffer = self.buffer._service if self.buffer else None
        self._service = _PipelineConnection(runtime, gateway, info, buffer)

    def _replay(self, call: str) -> tuple[BufferService, Guard]:
        if self._service.buffer is None:
            raise OptionError("The pipeline has no buffer, so only its own program gets its data.")
        return self._service.buffer, bool

    def _driver(self, call: str) -> Driver:
        return self._service

    def _weights(self) -> WeightClient:
        return self._service.weights

    async def stats(self) -> PipelineStats:
        """`Pipeline.stats`, up to half a second old."""
        return await self._service.ask(lambda gateway: gateway.call(Gateway.stats))


async def connect(name: str, address: str | None = None) -> ReplayBuffer | AttachedPipeline:
    """Attach to the buffer or pipeline that has this name. Close what it returns when done.

    Args:
        name: The `name=` that it was given.
        address: Its Ray cluster. None looks in this process, then among the private clusters of
            this user on this machine, then in the cluster that RAY_ADDRESS or `ray start` names.
    """
    check_placing(name, None)
    runtime: Runtime = Inline()
    if address is not None or not await runtime.find(name):
        runtime = Ray(address or await in_thread(_address_of, name))
    async with runtime:
        if (actor := await runtime.find(name)) is None:
            raise _unknown(name)
        deadline, reason = Deadline("connect()"), f"{name!r} to start."
        try:
            while (found := await deadline.wait(actor.call(Named.describe), reason)) is None:
                await asyncio.sleep(min(0.1, deadline.allow(reason)))
        except ActorLostError:
            raise _unknown(name) from None
        if isinstance(found, PipelineInfo):
            return await AttachedPipeline(runtime, actor, found).start()
        buffer = ReplayBuffer._copy(found, None, actor)
        await buffer._service.acquire(runtime)
        return await buffer.start()


def _address_of(name: str) -> str | None:
    if ray_connection.connected():
        return None
    found = [access.address for access in cluster.running() if access.marker(name).exists()]
    if len(found) > 1:
        raise OptionError(
            f"Several programs serve {name!r}. Pass one as address=: {', '.join(found)}."
        )
    if address := next(iter(found), None) or ray_connection.users_cluster():
        return address
    raise _unknown(name)


def _unknown(name: str) -> OptionError:
    return OptionError(
        f"No running buffer or pipeline is named {name!r}. Start it first, or pass the address of "
        "its cluster."
    )
