"""Which shard actor takes each collector's rollouts, and which shard each env's rows.

Invariant: a rollout that is sent again is split among the shards as it was the first time, so that
each ring can drop what it has had. Only later ones follow a new split.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from headrace.actors.replay import state
from headrace.actors.replay.client import Client
from headrace.actors.replay.state import EnvShards, Resumption, ShardCalls
from headrace.actors.runtime.deadline import Deadline
from headrace.actors.runtime.failure import ActorLostError
from headrace.actors.transport.queue import QueueAddress
from headrace.control import placement
from headrace.control.feeds import Feed, Placed
from headrace.control.shards import check_owner
from headrace.storage import bookkeeping
from headrace.storage.errors import ClosedError, HeadraceError
from headrace.storage.schema import Schema, check_fits


class _Route(NamedTuple):
    """Rollouts go to the actor that `shard` had after so many `restarts`, or with None, nowhere."""

    source: QueueAddress
    shard: int
    restarts: int | None
    env_shards: EnvShards
    began: Resumption


class BufferFeed(Feed):
    def __init__(self, client: Client) -> None:
        self._client = client
        self._routes: dict[int, _Route] = {}
        self._placed: Placed = {}
        self._splits: dict[int, EnvShards] = {}
        self._planned_at: int | None = None  # The directory's epoch.
        self._live: list[int] = []  # The shards that have a machine.
        self._moved: set[int] = set()

    async def new_writers(self, count: int) -> range:
        last = await self._client.add(state.WRITERS, count)
        return range(last - count + 1, last + 1)

    def place(self, placed: Placed) -> None:
        if placed != self._placed:
            self._placed, self._planned_at = placed, None

    def _plan(self) -> None:
        """Share the envs among the shards anew, if collectors or shards have changed."""
        directory, placed = self._client.directory, self._placed
        if self._planned_at == directory.epoch:
            return
        self._planned_at, places = directory.epoch, directory.places
        live = self._live = [s for s, place in enumerate(places) if place.actor] or [0]
        even = placement.env_shards(list(placed.values()), [places[s].node for s in live])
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
        self._moved = set(filter(self._is_stale, self._routes))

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
                        self._moved.discard(writer)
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
            self._moved.add(writer)
            if (actor := client.directory.places[route.shard].actor) is None:
                return 0  # Its machine is lost, with what it knew.
            reason = f"shard {route.shard} to answer, or to restart."
            with contextlib.suppress(ActorLostError, ClosedError):
                return await deadline.wait(actor.call(ShardCalls.unfeed, writer), reason)
            await asyncio.sleep(min(0.1, deadline.allow(reason)))

    def forget(self, writer: int) -> None:
        self._routes.pop(writer, None)
        self._moved.discard(writer)

    @property
    def held_up(self) -> bool:
        return bool(self._client.why_writers_wait())

    @property
    def homeless(self) -> bool:
        return not any(place.actor for place in self._client.directory.places)

    def check(self) -> None:
        check_owner(self._client)
        self._client.check()

    async def moved(self) -> Collection[int]:
        with contextlib.suppress(HeadraceError):  # The storage owner's worker says what is wrong.
            await self._client.refresh()
        self._plan()
        return self._moved

    async def follow(self, writer: int) -> None:
        if writer in self._moved:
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
