"""The driver's side of the node agents: it sends each the weights, and takes its digests.

Each agent is served on its own, so a slow one holds up no other's weights. A round begins on the
other machines only when its weights are on all of them.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Collection
from typing import Any, Protocol, TypeVar

from headrace.actors.collect.journal import CollectorStatus
from headrace.actors.collect.node_agent import Digest, NodeAgent
from headrace.actors.policy.weights import PAUSED, ROUNDS, VERSION, Address, WeightStore
from headrace.actors.runtime.deadline import HEARTBEAT, answered
from headrace.actors.runtime.failure import ActorLostError, Failure
from headrace.actors.runtime.runtime import Actor, Runtime
from headrace.control.supervisor import race
from headrace.storage.errors import HeadraceError
from headrace.storage.shm.memory import SegmentHandle
from headrace.storage.threads import in_thread, stop

T = TypeVar("T")

_SILENT = 30.0  # Seconds that an agent may take to answer, at most, beside the weights' transfer.
_SLOWEST_NETWORK = 10e6  # Bytes a second.
_SLOWEST_READING = 1.0  # Seconds between two digests of a node, however many nodes there are.

_log = logging.getLogger("headrace")


class StatusListener(Protocol):
    """Whoever wants one collector's news."""

    def note_status(self, status: CollectorStatus) -> None: ...

    def note_silence(self, seconds: float) -> None: ...


class Agents:
    """Starts a node's agent with the first actor that needs it.

    Args:
        store: The driver's own weights, which the agents mirror.
        timeout: The pipeline's `step_timeout`.
        on_digest: Gets each digest, before the listeners get their parts of it.
    """

    def __init__(
        self,
        runtime: Runtime,
        store: WeightStore,
        timeout: float | None,
        on_digest: Callable[[Digest], None],
    ) -> None:
        self.runtime, self.store, self.on_digest = runtime, store, on_digest
        nbytes = sum(field.nbytes for field in store.fields.values())
        self.limit = timeout and min(timeout, _SILENT) + nbytes / _SLOWEST_NETWORK
        self.by_node: dict[str, AgentLink] = {}
        self._here = runtime.here()

    async def on(self, node: str) -> "AgentLink":
        if node not in self.by_node:
            self.by_node[node] = AgentLink(self, node, local=node == self._here)
        link = self.by_node[node]
        await race(link.opened.wait(), link.until_lost())
        return link

    async def read(self) -> None:
        """Take every node's news now, but wait for it only a moment."""
        if reads := [link.read({}) for link in self.by_node.values() if link.listeners]:
            await asyncio.wait(reads, timeout=_SLOWEST_READING)

    async def keep_only(self, nodes: Collection[str]) -> None:
        """End the other agents, so that an autoscaler can take their nodes back."""
        if unused := self.by_node.keys() - nodes:
            await stop(*(self.by_node[node].task for node in unused))


class AgentLink:
    """One node's agent. If it fails, the actors there restart, and get a new one.

    Attributes:
        address: The weights on its node, once it is `opened`.
        listeners: Its collectors, by their streams.
    """

    address: Address

    def __init__(self, agents: Agents, node: str, *, local: bool) -> None:
        self._agents, self._node, self._store = agents, node, agents.store
        self.listeners: dict[int, StatusListener] = {}
        self.opened = asyncio.Event()
        self._local = NodeAgent() if local else None
        self._actor: Actor[NodeAgent] | None = None
        self._version = -1
        self._rounds: int | None = None  # The newest round whose weights it has.
        self._switches: tuple[int, int] | None = None
        self._reads: set[asyncio.Task[None]] = set()
        self._reading = asyncio.Lock()
        self._cause = "It was stopped."
        self.task = asyncio.ensure_future(self._run())
        self.task.add_done_callback(self._end)

    def __str__(self) -> str:
        return f"the agent on node {self._node[:8]}"

    async def until_lost(self) -> None:
        await asyncio.wait([self.task])
        raise ActorLostError(f"The agent that holds its node's weights failed: {self._cause}")

    async def _run(self) -> None:
        try:
            if self._local:
                self.address = self._store.address
                self.opened.set()
                await self._keep_reading()
            else:
                self._actor = await self._agents.runtime.spawn("agent", NodeAgent, node=self._node)
                self.address = await self._call(NodeAgent.open_store, self._store.fields)
                await race(self._keep_mirroring(), self._keep_reading())
        except HeadraceError as error:
            self._cause = Failure.of(error).message
            _log.warning("Restarting %s: %s", self, self._cause)

    def _end(self, _: object) -> None:
        del self._agents.by_node[self._node]
        self._store.notifier.notify()  # The other agents' rounds may have been waiting for it.
        if self._actor:
            self._actor.kill()

    async def _call(self, method: Callable[..., Awaitable[T]], *args: Any) -> T:
        if self._local:
            return await method(self._local, *args)
        assert self._actor is not None
        call = self._actor.call(method, *args)
        return await answered(call, str(self), "answer", self._agents.limit)

    async def _keep_mirroring(self) -> None:
        store = self._store
        while True:
            mark, words = store.notifier.mark(), store.words.tolist()
            if words[VERSION] != self._version:
                self._version, weights = await in_thread(store.copy, self._version)
                await self._call(NodeAgent.publish, self._version, weights)
            if words[ROUNDS] != self._rounds:
                self._rounds = words[ROUNDS]
                store.notifier.notify()
            rounds = [link._rounds for link in self._agents.by_node.values()]
            switches = words[PAUSED], min(each for each in rounds if each is not None)
            if switches != self._switches:
                await self._call(NodeAgent.switch, *switches)
                self._switches = switches
            self.opened.set()
            await store.notifier.wait(mark, 1.0)

    async def _keep_reading(self) -> None:
        while True:
            nodes = 1 if self._local else len(self._agents.by_node)
            await asyncio.sleep(min(nodes * HEARTBEAT, _SLOWEST_READING))
            await self._read({})

    async def watch(self, stream: int, journal: SegmentHandle, listener: StatusListener) -> None:
        self.listeners[stream] = listener
        await self._call(NodeAgent.watch, stream, journal)

    def read(self, ended: dict[int, int]) -> asyncio.Task[None]:
        """Take a digest now. Don't cancel the task: that would lose the digest."""

        async def read() -> None:
            with contextlib.suppress(HeadraceError):  # `_keep_reading` finds out what is wrong.
                await self._read(ended)

        self._reads.add(task := asyncio.ensure_future(read()))
        task.add_done_callback(self._reads.discard)
        return task

    async def _read(self, ended: dict[int, int]) -> None:
        async with self._reading:  # Digests are taken in the order in which they were made.
            if self.task.done():
                return
            digest = await self._call(NodeAgent.read, ended)
        self._agents.on_digest(digest)
        for stream, listener in self.listeners.items():
            if status := digest.statuses.get(stream):
                listener.note_status(CollectorStatus(*status))
            elif silence := digest.silences.get(stream):
                listener.note_silence(silence)
        for stream in ended:
            self.listeners.pop(stream, None)
