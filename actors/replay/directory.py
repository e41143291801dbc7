"""Where a buffer's shards are, and what others may ask of one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

from headrace.actors.runtime.runtime import Actor
from headrace.actors.transport.direct import Port
from headrace.actors.transport.queue import QueueAddress
from headrace.storage.ring.ring import Status
from headrace.storage.schema import Schema

Stamped = dict[int, tuple[Status, float]]
"""Shards' statuses, each with the time on its machine's clock."""

EnvShards = tuple[int, ...] | None
"""A shard for each of a collector's envs. With None, whole episodes are given to the shards."""


class Resumption(NamedTuple):
    """A writer's steps that are stored, and how the last rollout of those was split."""

    position: int
    env_shards: EnvShards


class Reply(NamedTuple):
    """An operation's result, or why it has to wait, and news of all shards on that machine."""

    result: Any
    busy: str | None
    statuses: Stamped


class ShardCalls(ABC):
    """The shard actor, as its callers see it."""

    @abstractmethod
    async def feed(
        self, writer: int, source: QueueAddress, env_shards: EnvShards, began: Resumption
    ) -> int:
        """Store a collector's rollouts from now on. Returns the writer's steps stored so far."""

    @abstractmethod
    async def unfeed(self, writer: int) -> int:
        """Store no more of them. Returns the writer's steps that this machine has had."""

    @abstractmethod
    async def serve(self, operation: Any, args: tuple[Any, ...]) -> Reply:
        """Run an operation on all the rings of its machine."""

    @abstractmethod
    async def serve_packed(self, call: bytes) -> Any:
        """`serve` for an operation that changes nothing, with both ways packed for speed."""


@dataclass(frozen=True)
class Place:
    """Where a shard is. `first_serial` grows when its rows are lost."""

    node: str = ""
    first_serial: int = 0
    actor: Actor[ShardCalls] | None = None
    restarts: int = -1
    port: Port | None = None


@dataclass(frozen=True)
class Directory:
    epoch: int
    schema: Schema | None
    places: tuple[Place, ...]
