"""Keeping a named pipeline's gateway alive, and what it tells other programs up to date."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from headrace.actors.envs.steering import Request
from headrace.actors.policy.relay import Gateway
from headrace.actors.policy.weights import Address
from headrace.actors.replay.coordinator import Coordinator
from headrace.actors.runtime.deadline import answered
from headrace.actors.runtime.failure import Failure
from headrace.actors.runtime.runtime import Actor, Runtime
from headrace.control.buffer_service import About
from headrace.control.evaluations import Order
from headrace.control.supervisor import Worker
from headrace.stats import PipelineStats
from headrace.storage.errors import HeadraceError

_POST_EVERY = 0.5
_SILENT = 30.0


@dataclass(frozen=True)
class Notice:
    """What a named pipeline tells the programs that connect to it."""

    stats: PipelineStats
    store: Address
    buffer: tuple[About, None, Actor[Coordinator]] | None


class GatewayWorker(Worker):
    """It is restarted without limit: while it is away, only other programs are held up."""

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        notice: Callable[[], Notice],
        steer: Callable[[Request | Order | int], Awaitable[object]],
    ) -> None:
        self._runtime, self._name, self._notice, self._steer = runtime, name, notice, steer
        self._serving: set[asyncio.Task[None]] = set()
        self._actor: Actor[Gateway] | None = None
        self._posting = asyncio.Lock()  # Or an older notice could overtake a newer.

    async def start(self) -> None:
        here = self._runtime.here()
        self._actor = await self._runtime.spawn("relay", Gateway, node=here, name=self._name)

    async def post(self, limit: float | None = _SILENT) -> None:
        assert self._actor is not None
        async with self._posting:
            call = self._actor.call(Gateway.post, notice := self._notice(), notice.store)
            await answered(call, "the pipeline's gateway", "answer", limit)

    async def heartbeat(self) -> None:
        assert self._actor is not None
        call = self._actor.call(Gateway.next_request, _POST_EVERY)
        if asked := await answered(call, "the pipeline's gateway", "answer", _SILENT):
            self._serving.add(task := asyncio.ensure_future(self._serve(self._actor, *asked)))
            task.add_done_callback(self._serving.discard)
        await self.post()

    async def _serve(
        self, gateway: Actor[Gateway], number: int, request: Request | Order | int
    ) -> None:
        """For an attached program, steer the envs, evaluate, or scale to that number."""
        try:
            reply = await self._steer(request)
        except Exception as error:
            reply = Failure.of(error)
        with contextlib.suppress(HeadraceError):
            await self.post()
            await gateway.call(Gateway.reply, number, reply)

    def before_restart(self, failure: Failure, attempt: int) -> str:
        return f"the gateway of {self._name!r}"

    async def restart(self) -> None:
        await asyncio.sleep(2 * _POST_EVERY)  # Ray takes a moment to free the name.
        await self.start()
        await self.post()

    async def retire(self) -> None:
        if self._actor:
            self._actor.kill()
