"""Using a named buffer or pipeline from another program."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Any

import torch

from headrace.actors.policy.relay import Relay
from headrace.actors.policy.weight_store import CLOSED, Address, WeightStore
from headrace.actors.runtime import cluster, ray_connection
from headrace.actors.runtime.deadline import Deadline
from headrace.actors.runtime.failure import ActorLostError
from headrace.actors.runtime.inline import Inline
from headrace.actors.runtime.ray_runtime import Ray
from headrace.actors.runtime.runtime import Actor, Runtime
from headrace.buffer import About, ReplayBuffer, check_placing
from headrace.control.run import Run
from headrace.control.weights import as_tensors, checked, publish
from headrace.control.service import Service, Stream
from headrace.stats import PipelineStats
from headrace.storage.errors import ClosedError, OptionError
from headrace.storage.threads import in_thread

_POST_EVERY = 0.5


@dataclass(frozen=True)
class Notice:
    """What a named pipeline tells the programs that connect to it."""

    stats: PipelineStats
    store: Address
    buffer: tuple[About, Actor] | None


async def name_tag(
    runtime: Runtime, name: str | None, undo: contextlib.AsyncExitStack
) -> Actor | None:
    """Start the relay that carries a pipeline's name."""
    if name is None:
        return None
    relay = await runtime.spawn("relay", Relay, node=runtime.here(), name=name)
    undo.callback(relay.kill)
    return relay


async def advertise(
    relay: Actor, run: Run, buffer: ReplayBuffer | None, *, once: bool = False
) -> None:
    """Keep the relay's notice up to date."""
    shared = (buffer._portable(), buffer._home) if buffer and buffer._home else None
    with contextlib.suppress(ActorLostError):
        while True:
            await relay.call("post", Notice(run.snapshot(), run.store.address, shared))
            if once:
                return
            await asyncio.sleep(_POST_EVERY)


class AttachedPipeline(Service):
    """Another program's pipeline. Closing it leaves that pipeline running."""

    _what = "connection"

    def __init__(self, runtime: Runtime, relay: Actor, notice: Notice) -> None:
        super().__init__()
        self._runtime, self._relay, self._address = runtime, relay, notice.store
        self.buffer = ReplayBuffer._copy(*notice.buffer) if notice.buffer else None

    async def _open(self) -> None:
        await self._acquire(self._runtime)
        local = self._relay.node == self._runtime.here()
        self._store = WeightStore.open(self._address) if local else None
        if self.buffer:
            self._undo.push_async_callback(self.buffer.close)
            await self.buffer.start()

    def _buffered(self) -> ReplayBuffer:
        if self.buffer is None:
            raise OptionError("The pipeline has no buffer, so only its own program gets its data.")
        return self.buffer

    async def _ask(self, method: str, *args: Any) -> Any:
        if not self._running:
            raise self._not_running()
        try:
            return await self._relay.call(method, *args)
        except ActorLostError:
            raise ClosedError("The pipeline is closed.") from None

    async def sample(self, batch_size: int, **options: Any) -> Any:
        """`ReplayBuffer.sample`."""
        return await self._buffered().sample(batch_size, **options)

    def batches(self, batch_size: int, **options: Any) -> Stream[Any]:
        """`ReplayBuffer.batches`."""
        return self._buffered().batches(batch_size, **options)

    async def update_priority(self, index: Any, priority: Any) -> None:
        """`ReplayBuffer.update_priority`."""
        await self._buffered().update_priority(index, priority)

    async def update_policy(self, weights: Any) -> int:
        """`Pipeline.update_policy`. All publishers share one series of versions."""
        if self._running and self._store and self._address.handle.alive():
            if self._store.words[CLOSED]:
                raise ClosedError("The pipeline is closed.")
            return await publish(self._store, weights)
        version: int = await self._ask("publish", checked(weights, self._address.fields))
        return version

    async def weights(self) -> dict[str, torch.Tensor]:
        """`Pipeline.weights`."""
        return as_tensors(await self._ask("weights"), self._address.fields)

    async def stats(self) -> PipelineStats:
        """`Pipeline.stats`, up to half a second old."""
        notice: Notice = (await self._ask("describe"))[1]
        return notice.stats


async def connect(name: str, address: str | None = None) -> Any:
    """Attach to the buffer or pipeline that has this name. Close what it returns when done.

    Args:
        name: The `name=` that it was given.
        address: Its Ray cluster. None looks in this process, then among the private clusters of
            this user on this machine, then in the cluster that RAY_ADDRESS or `ray start` names.

    Returns:
        A started `ReplayBuffer`, or an `AttachedPipeline`.
    """
    check_placing(name, None)
    runtime: Runtime = Inline()
    if address is not None or not await runtime.find(name):
        runtime = Ray(address or await in_thread(_address_of, name))
    async with runtime:
        if (actor := await runtime.find(name)) is None:
            raise _unknown(name)
        deadline = Deadline("connect()")
        try:
            while (found := await actor.call("describe"))[1] is None:
                await asyncio.sleep(min(0.1, deadline.allow(f"the pipeline {name!r} to start.")))
        except ActorLostError:
            raise _unknown(name) from None
        kind, about = found
        if kind == "pipeline":
            return await AttachedPipeline(runtime, actor, about).start()
        buffer = ReplayBuffer._copy(about, actor)
        await buffer._acquire(runtime)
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
