"""A large cluster in a few processes: real supervision, over collectors and shards that do no work.

The driver makes the same Ray calls as on a real cluster. What a node's actors say to each other
stays within their process.
"""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from headrace.actors.collect.collector import CollectorInfo
from headrace.actors.collect.journal import CollectorStatus, JournalWriter
from headrace.actors.collect.rollout import Finished
from headrace.actors.policy.spec import Signature
from headrace.actors.runtime.deadline import HEARTBEAT
from headrace.actors.runtime.ray_runtime import Ray
from headrace.actors.runtime.runtime import Actor, Answer, Host, Role

ENVS, STEPS = 16, 1024  # Of a collector, and of each of its reports.
_TIMES = {"envs": 0.15, "inference": 0.1, "shards": 0.0, "learner": 0.0, "paused": 0.0}
_EPISODES = Finished(np.ones(5), *np.ones((5, 5), np.int64), None)  # Of each report.

_tenants: dict[str, Host] = {}


class BusyCollector:
    """Reports as often as a real one that stores rollouts all the time."""

    def __init__(self) -> None:
        self._journal = JournalWriter()

    async def setup(self, *_: object) -> CollectorInfo:
        return CollectorInfo(ENVS, None, Signature({}, {}), {"rollouts": ""}, self._journal.handle)

    async def grant(self, limit: int, *_: object) -> int:
        return limit

    async def wait_until_idle(self, position: int) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT)
            position += STEPS
            self._journal.add_rollout(position, [_EPISODES], 0)
            times = {name: seconds * position / STEPS for name, seconds in _TIMES.items()}
            self._journal.beat(CollectorStatus(position, 0, 1), times)

    async def stop(self) -> dict[str, str]:
        return {}

    async def _nothing(self, *_: object) -> None:
        pass

    start = close = _nothing


class EmptyShard:
    async def heartbeat(self, wait: float) -> None:
        await asyncio.sleep(wait)

    async def _nothing(self, *_: object) -> int:
        return 0

    start = feed = unfeed = close = _nothing


class Machine:
    """An actor that holds the actors of several nodes."""

    async def serve(self, key: str, *call: Any) -> Answer:
        return await _tenants.setdefault(key, Host()).answer(*call)


class _Tenant(Actor[Any]):
    def __init__(self, machine: Actor[Machine], node: str) -> None:
        self.node, self.pid = node, machine.pid
        self._machine, self._key = machine, secrets.token_hex(8)

    async def _send(
        self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], *, repeatable: bool
    ) -> Answer:
        if self._key in _tenants:
            return await _tenants[self._key].answer(method, args, kwargs)
        call = self._key, method, args, kwargs
        answer, _ = await self._machine._send("serve", call, {}, repeatable=repeatable)
        return answer

    def kill(self) -> None:
        """It ends with its machine."""


@dataclass(frozen=True, kw_only=True)
class StandIns(Ray):
    """`count` nodes on `machines`. The node agents are real, and so is the owner."""

    machines: tuple[Actor[Machine], ...]
    count: int

    def check_room(self, option: str, actors: int, remedy: str) -> None:
        pass

    async def spawn(
        self,
        role: Role,
        factory: Callable[[], Any],
        *,
        index: int = 0,
        node: str | None = None,
        **options: Any,
    ) -> Actor[Any]:
        if role == "owner":
            return await super().spawn(role, factory, node=node, **options)
        number = int(node) if node else index % self.count
        # A shard elsewhere would get an owner, which only the coordinator talks to.
        where = self.here() if role == "shard" else str(number)
        tenant = _Tenant(self.machines[number % len(self.machines)], where)
        stand_in = {"collector": BusyCollector, "shard": EmptyShard}.get(role, factory)
        await tenant.call(Host.build, stand_in)
        return tenant


def _delayed(seconds: float, factory: Callable[[], Any]) -> object:
    shard = factory()
    serve = shard.serve_packed

    async def late(call: bytes) -> Any:
        await asyncio.sleep(seconds)
        return await serve(call)

    shard.serve_packed = late
    return shard


@dataclass(frozen=True, kw_only=True)
class Distant(Ray):
    """Each read from a shard takes `delay` seconds more, as over a network."""

    delay: float

    async def spawn(self, role: Role, factory: Callable[[], Any], **options: Any) -> Actor[Any]:
        late = partial(_delayed, self.delay, factory) if role == "shard" else factory
        return await super().spawn(role, late, **options)
