"""How other programs reach a named pipeline: the actor that carries its name, and its worker."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from headrace.actors.policy.weights import Address, WeightServer, WeightStore
from headrace.actors.replay.coordinator import Coordinator
from headrace.actors.runtime.deadline import answered
from headrace.actors.runtime.failure import Failure
from headrace.actors.runtime.runtime import Actor, Named, Runtime
from headrace.control.buffer_service import BufferInfo
from headrace.control.supervisor import Worker, WorkerState
from headrace.stats import PipelineStats
from headrace.storage.errors import HeadraceError

_POST_EVERY = 0.5
_SILENT = 30.0
_WHO = "the pipeline's gateway"


@dataclass(frozen=True)
class PipelineInfo:
    """What a named pipeline tells the programs that connect to it."""

    store: Address
    shares_weights: bool  # Whether the buffer's weights are this store.
    buffer: tuple[BufferInfo, None, Actor[Coordinator]] | None


class Gateway(Named, WeightServer):
    """Carries a pipeline's name on its driver's machine, for programs that connect to it."""

    def __init__(self) -> None:
        self._requests = asyncio.Queue[tuple[int, Any]]()
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()

    async def post(self, stats: PipelineStats, info: PipelineInfo | None) -> None:
        """Only the first post has the `info`, as a buffer's transform may be large."""
        self._stats = stats
        if info:
            self._store, self.description = WeightStore.open(info.store), info

    async def stats(self) -> PipelineStats:
        return self._stats

    async def ask_driver(self, request: Any) -> Any:
        """The driver is no actor, so it fetches the request and brings the reply."""
        number = next(self._numbers)
        self._replies[number] = waiting = asyncio.get_running_loop().create_future()
        self._requests.put_nowait((number, request))
        if isinstance(reply := await waiting, Failure):
            raise reply.error()
        return reply

    async def next_request(self, wait: float) -> tuple[int, Any] | None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait):
                return await self._requests.get()
        return None

    async def reply(self, number: int, reply: Any) -> None:
        self._replies.pop(number).set_result(reply)


class GatewayWorker(Worker):
    """It is restarted without limit: while it is away, only other programs are held up.

    `serve` carries out what an attached program asks of the driver. Set `info` before the first
    `post`.
    """

    info: PipelineInfo

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        stats: Callable[[], PipelineStats],
        serve: Callable[[Any], Awaitable[object]],
    ) -> None:
        self._runtime, self._name, self._stats, self._serve = runtime, name, stats, serve
        self._replies: set[asyncio.Task[None]] = set()
        self._actor: Actor[Gateway] | None = None
        self._informed: Actor[Gateway] | None = None
        self._posting = asyncio.Lock()  # Or an older post could overtake a newer.

    async def start(self) -> None:
        if self._actor:
            await asyncio.sleep(2 * _POST_EVERY)  # Ray takes a moment to free the name.
        here = self._runtime.here()
        self._actor = await self._runtime.spawn("gateway", Gateway, node=here, name=self._name)
        self.enter(WorkerState.RUNNING)

    async def post(self, limit: float | None = _SILENT) -> None:
        async with self._posting:
            actor = self._actor
            assert actor is not None
            info = None if actor is self._informed else self.info
            await answered(actor.call(Gateway.post, self._stats(), info), _WHO, "answer", limit)
            self._informed = actor

    async def watch(self) -> None:
        assert self._actor is not None
        while True:
            await self.post()
            call = self._actor.call(Gateway.next_request, _POST_EVERY)
            if asked := await answered(call, _WHO, "answer", _SILENT):
                self._replies.add(task := asyncio.ensure_future(self._reply(self._actor, *asked)))
                task.add_done_callback(self._replies.discard)

    async def _reply(self, gateway: Actor[Gateway], number: int, request: object) -> None:
        try:
            reply = await self._serve(request)
        except Exception as error:
            reply = Failure.of(error)
        with contextlib.suppress(HeadraceError):
            await self.post()
            await gateway.call(Gateway.reply, number, reply)

    def before_restart(self, error: Exception, attempt: int) -> str:
        return f"the gateway of {self._name!r}"

    async def stop(self) -> None:
        if self._actor:
            self._actor.kill()
