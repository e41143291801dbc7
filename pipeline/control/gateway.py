"""Keeping a named pipeline's gateway alive, and what it tells other programs up to date."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from headrace.actors.policy.relay import Gateway
from headrace.actors.policy.weight_store import Address
from headrace.actors.replay.coordinator import Coordinator
from headrace.actors.runtime.deadline import answered
from headrace.actors.runtime.failure import Failure
from headrace.actors.runtime.runtime import Actor, Runtime
from headrace.control.buffer_service import About
from headrace.control.supervisor import Worker
from headrace.stats import PipelineStats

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

    def __init__(self, runtime: Runtime, name: str, notice: Callable[[], Notice]) -> None:
        self._runtime, self._name, self._notice = runtime, name, notice
        self._actor: Actor[Gateway] | None = None

    async def start(self) -> None:
        here = self._runtime.here()
        self._actor = await self._runtime.spawn("relay", Gateway, node=here, name=self._name)

    async def post(self) -> None:
        assert self._actor is not None
        call = self._actor.call(Gateway.post, notice := self._notice(), notice.store)
        await answered(call, "the pipeline's gateway", "answer", _SILENT)

    async def heartbeat(self) -> None:
        await asyncio.sleep(_POST_EVERY)
        await self.post()

    def before_restart(self, failure: Failure, attempt: int) -> str:
        return f"the gateway of {self._name!r}"

    async def restart(self) -> None:
        await asyncio.sleep(2 * _POST_EVERY)  # Ray takes a moment to free the name.
        await self.start()
        await self.post()

    async def retire(self) -> None:
        if self._actor:
            self._actor.kill()
