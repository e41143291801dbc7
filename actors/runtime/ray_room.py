"""Waiting for Ray to place an actor. Ray itself waits in silence when there is no room."""

import asyncio
import functools
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable

from headrace.actors.runtime import ray_private
from headrace.actors.runtime.deadline import Deadline
from headrace.actors.runtime.runtime import Demand, OnPending
from headrace.storage.errors import OptionError
from headrace.storage.threads import in_thread

# Seconds in Ray's queue that make a shortfall. A hung actor keeps its room for 5 once killed.
_PLACING = 10.0
_STARTING = 30.0  # Seconds that a pending actor gives those that did fit, before it says so.
_LOOKS = 1.0  # Seconds between looks at the cluster.

_Shape = tuple[tuple[str, float], ...]

_unplaced = Counter[_Shape]()
_pending = defaultdict[_Shape, list[str]](list)  # Who. The first speaks for all in the log.

_log = logging.getLogger("headrace")


@functools.lru_cache(16)
def _room(shape: _Shape, look: int) -> ray_private.Room:
    """All actors of one shape share each look, or a thousand would each ask Ray every second."""
    return ray_private.room_for(dict(shape))


async def placed(
    locate: Awaitable[None], who: str, demand: Demand, waits: bool | None, on_pending: OnPending
) -> None:
    """Await `locate`. With no room, it `waits` for a node, or with None, if one may be added."""
    located, shape = asyncio.ensure_future(locate), tuple(sorted(demand.items()))
    deadline, began, pending = Deadline("The supervisor", slow=True), time.monotonic(), False
    asked = ", ".join(f"{amount:g} {name}" for name, amount in shape)
    _unplaced[shape] += 1
    unqueued = began  # When Ray's queue was last seen to be empty.
    try:
        while not (await asyncio.wait([located], timeout=_LOOKS))[0]:
            if pending:
                first, *others = _pending[shape]
                if first == who:
                    more = f", and for {len(others)} more like it" if others else ""
                    deadline.allow(f"a node with {asked} free for {who}{more}.")
                continue
            deadline.allow(f"Ray to start {who}{f' with {asked}' if demand else ''}.")
            if not demand:
                continue
            room = await in_thread(_room, shape, int(time.monotonic() / _LOOKS))
            now = time.monotonic()
            if not room.queued or located.done():
                unqueued = now
            elif not (room.autoscales if waits is None else waits):
                if now - unqueued > _PLACING:
                    _check_free(who, demand, room.free)
            # Ray doesn't say which are queued. Once as many are as have no process, this one is.
            elif room.queued >= _unplaced[shape] or now - began > _STARTING:
                pending = True
                _pending[shape].append(who)
                on_pending(demand)
                _log.warning("%s is pending: no node has %s free yet.", who.capitalize(), asked)
        located.result()
    finally:
        located.cancel()
        _unplaced[shape] -= 1
        if pending:
            _pending[shape].remove(who)
            on_pending(None)


def _check_free(who: str, demand: Demand, nodes: list[Demand]) -> None:
    """One node must have all that the actor asks for."""
    where = " on the node that comes closest" if len(nodes) > 1 else ""
    for name, amount in demand.items():
        if (most := max((free.get(name, 0) for free in nodes), default=0)) < amount:
            raise OptionError(
                f"Ray has no room for {who}: it asks for {amount:g} {name}, and {most:g} is "
                f"free{where}. Ask for less in hr.Ray's options, use fewer actors, or add nodes. "
                "To wait for nodes, pass hr.Ray(wait_for_nodes=True)."
            )
        nodes = [free for free in nodes if free.get(name, 0) >= amount]
