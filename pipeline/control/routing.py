"""Who consumes the rollouts: for a buffer, which shard actor, and which shard each env's rows.

Invariant: a rollout that is sent again is split among the shards as it was the first time, so that
each ring can drop what it has had. Only later ones follow a new split.
"""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from headrace.actors.replay import state
from headrace.actors.replay.client import Client
from headrace.actors.replay.state import EnvShards, Resumption, ShardCalls
from headrace.actors.runtime.deadline import Deadline
from headrace.actors.runtime.failure import ActorLostError
from headrace.actors.transport.queue import QueueAddress
from headrace.control.buffer_service import check_owner
from headrace.storage import bookkeeping
from headrace.storage.errors import ClosedError, HeadraceError
from headrace.storage.schema import Schema, check_fits

Placed = dict[int, tuple[str, int]]
"""Each collector's node and number of envs, by its writer, in the order of the collectors."""


class Consumer(ABC):
    """Takes a pipeline's rollouts. It knows each collector by its number as a writer.

    Attributes:
        moved: The writers that need to `follow`.
    """

    moved: Collection[int] = ()

    @abstractmethod
    async def new_writers(self, count: int) -> range:
        """Numbers that no collector of this consumer has had."""

    def place(self, placed: Placed) -> None:  # noqa: B027
        """Note which collectors there are now."""

    @abstractmethod
    async def connect(self, writer: int, source: QueueAddress) -> int:
        """Take rollouts from `source`, in place of any before. Returns the steps taken so far."""

    @abstractmethod
    async def disconnect(self, writer: int) -> int:
        """Take no more of its rollouts. Returns the steps taken so far, as far as it knows."""

    @abstractmethod
    def forget(self, writer: int) -> None:
        """One that is disconnected will not come back."""

    @property
    @abstractmethod
    def held_up(self) -> bool:
        """Whether it is up to the learner when the next rollout is taken."""

    @property
    def is_pending(self) -> bool:
        """Whether the consumer has lost its machines, and takes no rollout until it has another."""
        return False

    def check(self) -> None:  # noqa: B027
        """Raise if the consumer has failed for good."""

    async def refresh(self) -> bool:
        """Bring `moved` up to date. Returns whether it has any writer."""
        return False

    async def follow(self, writer: int) -> None:  # noqa: B027
        """Connect the collector again if it has `moved`."""

    async def expect(self, schema: Schema) -> None:  # noqa: B027
        """Raise now if rows like these will be refused."""

    @abstractmethod
    async def close(self) -> None: ...


class _Route(NamedTuple):
    """Rollouts go to the actor that `shard` had after so many `restarts`, or with None, nowhere."""

    source: QueueAddress
    shard: int
    restarts: int | None
    env_shards: EnvShards
    began: Resumption


class BufferConsumer(Consumer):
    """Has the buffer's shard actors take the rollouts."""

    moved: set[int]

    def __init__(self, client: Client) -> None:
        self._client = client
        self._routes: dict[int, _Route] = {}
        self._placed: Placed = {}
        self._splits: dict[int, EnvShards] = {}
        self._planned_at: int | None = None  # The directory's epoch.
        self._live: list[int] = []  # The shards that have a machine.
        self.moved = set()

    async def new_writers(self, count: int) -> range:
        last = await self._client.add(state.WRITERS, count)
        return range(last - count + 1, last + 1)

    def place(self, placed: Placed) -> None:
        if placed != self._placed:
            self._placed, self._planned_at = placed, None
            self._plan()

    def _plan(self) -> None:
        """Share the envs among the shards anew, if collectors or shards have changed."""
        directory, placed = self._client.directory, self._placed
        if self._planned_at == directory.epoch:
            return
        self._planned_at, places = directory.epoch, directory.places
        live = self._live = [s for s, place in enumerate(places) if place.actor] or [0]
        even = env_shards(list(placed.values()), [places[s].node for s in live])
        splits = [tuple(live[s] for s in own) for own in even] if even else [None] * len(placed)
        # Moving an env cuts its episode, so a collector keeps its split if one like it is needed.
        needed, kept = Counter(zip(placed.values(), splits, strict=True)), {}
        for writer, where in placed.items():
            if writer in self._splits and needed[where, self._splits[writer]]:
                kept[writer] = self._splits[writer]
                needed[where, kept[writer]] -= 1
        free: dict[tuple[str, int], list[EnvShards]] = {}
        for where, split in needed.elements():
            free.setdefault(where, []).append(split)
        self._splits = {w: kept[w] if w in kept else free[at].pop(0) for w, at in placed.items()}
        self.moved = set(filter(self._is_stale, self._routes))

    def _is_stale(self, writer: int) -> bool:
        route = self._routes[writer]
        place, split = self._client.directory.places[route.shard], route.env_shards
        replaced = place.restarts != route.restarts or place.actor is None
        return replaced or self._splits.get(writer, split) != split

    async def connect(self, writer: int, source: QueueAddress) -> int:
        client, deadline = self._client, Deadline("A collector")
        while True:
            stored = await self.disconnect(writer)
            self._plan()
            route = self._routes[writer] = self._route(writer, source, stored)
            place = client.directory.places[route.shard]
            reason = f"shard {route.shard} to answer, or to restart."
            with contextlib.suppress(ActorLostError, ClosedError):
                if place.actor:
                    arguments = writer, source, route.env_shards, route.began
                    call = place.actor.call(ShardCalls.feed, *arguments)
                    began = route.began._replace(position=await deadline.wait(call, reason))
                    self._routes[writer] = route._replace(restarts=place.restarts, began=began)
                    if not self._is_stale(writer):
                        self.moved.discard(writer)
                    return began.position
            await asyncio.sleep(min(0.1, deadline.allow(reason)))

    def _route(self, writer: int, source: QueueAddress, stored: int) -> _Route:
        places, before = self._client.directory.places, self._routes.get(writer)
        own = self._splits.get(writer, before and before.env_shards)
        began = Resumption(0, own)
        if before:
            latest = Resumption(max(stored, before.began.position), before.env_shards)
            began = before.began if stored == before.began.position > 0 else latest
        choices = own or (self._live[(writer - 1) % len(self._live)],)
        shard = max(choices, key=lambda s: (places[s].node == source.actor.node, choices.count(s)))
        return _Route(source, shard, None, own, began)

    async def disconnect(self, writer: int) -> int:
        client, deadline = self._client, Deadline("A collector")
        while True:
            await client.refresh()
            client.check()
            if (route := self._routes.get(writer)) is None:
                return 0
            self._routes[writer] = route._replace(restarts=None)
            self.moved.add(writer)
            if (actor := client.directory.places[route.shard].actor) is None:
                return 0  # Its machine is lost, with what it knew.
            reason = f"shard {route.shard} to answer, or to restart."
            with contextlib.suppress(ActorLostError, ClosedError):
                return await deadline.wait(actor.call(ShardCalls.unfeed, writer), reason)
            await asyncio.sleep(min(0.1, deadline.allow(reason)))

    def forget(self, writer: int) -> None:
        self._routes.pop(writer, None)
        self.moved.discard(writer)

    @property
    def held_up(self) -> bool:
        return bool(self._client.why_writers_wait())

    @property
    def is_pending(self) -> bool:
        return not any(place.actor for place in self._client.directory.places)

    def check(self) -> None:
        check_owner(self._client)
        self._client.check()

    async def refresh(self) -> bool:
        with contextlib.suppress(HeadraceError):  # `check` says what is wrong.
            await self._client.refresh()
        self._plan()
        return bool(self.moved)

    async def follow(self, writer: int) -> None:
        if writer in self.moved:
            await self.connect(writer, self._routes[writer].source)

    async def expect(self, schema: Schema) -> None:
        config = self._client.config
        schema = bookkeeping.storable(schema, config.spec.alpha, config.store_keys)
        check_fits(schema, (await self._client.with_schema(schema)).schema)

    async def close(self) -> None:
        places = self._client.directory.places
        actors = {writer: places[route.shard].actor for writer, route in self._routes.items()}
        calls = [actor.call(ShardCalls.unfeed, w) for w, actor in actors.items() if actor]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 2)


def env_shards(
    collectors: Sequence[tuple[str, int]], shards: Sequence[str]
) -> list[list[int]] | None:
    """A shard for each env of each collector, given as (node, envs). `shards` has their nodes.

    Envs go to their own node's shards, evenly and in runs. Those on a node with none go to the
    emptiest shards, and a shard that is left without any takes some from the fullest. None means
    that there are fewer envs than shards, so whole episodes have to be placed instead.
    """
    nodes = [node for node, count in collectors for _ in range(count)]
    if len(nodes) < len(shards):
        return None
    owned: list[list[int]] = [[] for _ in shards]
    for node in dict.fromkeys(shards):
        envs = [env for env, where in enumerate(nodes) if where == node]
        local = [shard for shard, where in enumerate(shards) if where == node]
        for place, env in enumerate(envs):
            owned[local[place * len(local) // len(envs)]].append(env)
    for env, node in enumerate(nodes):
        if node not in shards:
            min(owned, key=len).append(env)
    starved = [envs for envs in owned if not envs]
    while starved and len(max(owned, key=len)) > len(poorest := min(starved, key=len)) + 1:
        poorest.append(max(owned, key=len).pop())
    shard_of = iter(sorted((env, shard) for shard, envs in enumerate(owned) for env in envs))
    return [[next(shard_of)[1] for _ in range(count)] for _, count in collectors]
