"""`call` and `set_attr`: reaching every collector's envs, those of later collectors too."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from headrace.actors.collect.collector import Collector
from headrace.actors.envs.steering import Answer, Request
from headrace.actors.runtime.deadline import Deadline
from headrace.actors.runtime.failure import ActorLostError, Failure
from headrace.actors.runtime.runtime import Runtime
from headrace.storage import checks
from headrace.storage.errors import HeadraceError, OptionError, WorkerError
from headrace.storage.threads import in_thread

if TYPE_CHECKING:
    from headrace.control.collectors import CollectorWorker

_COLLECTORS_OWN = ("reset", "step", "close")


class SteeringCalls(ABC):
    """What a pipeline and a program that is attached to it can both do to its collectors."""

    @abstractmethod
    async def _steer(self, request: Callable[[Runtime], Request]) -> list[Answer]:
        """Make the request with the runtime that copies for actors, and send it."""

    @abstractmethod
    async def _scale(self, count: int) -> None: ...

    async def scale(self, num_collectors: int) -> None:
        """Add or retire collectors. Returns once `stats()` shows them, or shows them as pending.

        A retired collector finishes its rollout and closes its envs. No stored step is lost, and
        `total_steps` stays exact. A cancelled call still takes effect.

        Raises:
            OptionError: The pipeline has a list of envs or `max_policy_lag`, or Ray has no room.
            WorkerError: A new collector failed to start. Either way, nothing was changed.
        """
        await self._scale(
            checks.whole("num_collectors", num_collectors, limit=checks.MAX_COLLECTORS)
        )

    async def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[object]:
        """Call a method of every env, between two of its steps and through its wrappers.

        An attribute that isn't callable is read. Arguments and results are copies.

        Returns:
            The results, by `env_index`.

        Raises:
            WorkerError: The method raised in some env. Collecting goes on.
        """
        checks.instance("name", name, str, "a string")
        if name in _COLLECTORS_OWN:
            raise OptionError(f"call({name!r}) would make stored steps false: collectors call it.")
        answers = await self._steer(
            lambda runtime: Request(name, runtime.copier((args, kwargs), "An argument"), sets=False)
        )
        return await in_thread(lambda: [each for answer in answers for each in answer()])

    async def set_attr(self, name: str, value: Any) -> None:
        """Give every env a copy of `value`, between two of its steps and through its wrappers.

        The envs of a restarted or added collector get it too, before their first reset.
        """
        checks.instance("name", name, str, "a string")
        await self._steer(
            lambda runtime: Request(name, runtime.copier([value], "The value"), sets=True)
        )


class Steering:
    """Lives on the background loop. All collectors see requests in the same order.

    Attributes:
        attributes: What `set_attr` has set, oldest first, for collectors that start later.
    """

    def __init__(self, collectors: Sequence["CollectorWorker"]) -> None:
        self.attributes: dict[str, Request] = {}
        self._collectors = collectors
        self._lock = asyncio.Lock()

    async def send(self, request: Request, guard: Callable[[], object]) -> list[Answer]:
        """Each collector's answer. `guard` raises once the pipeline has failed or closed."""
        async with self._lock:
            before = self.attributes
            if request.sets:  # At once, so that no collector that starts meanwhile misses it.
                others = {name: each for name, each in before.items() if name != request.name}
                self.attributes = others | {request.name: request}
            calls = (_ask(collector, request, guard) for collector in self._collectors)
            answers = []
            for answer in await asyncio.gather(*calls, return_exceptions=True):
                if isinstance(answer, BaseException):
                    self.attributes = before
                    raise answer
                answers.append(answer)
            return answers


async def _ask(
    collector: "CollectorWorker", request: Request, guard: Callable[[], object]
) -> Answer:
    """If its actor is lost, its successor is asked, but only one: the call may be the cause."""
    what = f"{'set_attr' if request.sets else 'call'}({request.name!r})"
    deadline, lost = Deadline(what), None
    while True:
        guard()
        if collector.leaving or (collector.pending and request.sets):  # It has no envs.
            return list
        actor = collector.actor
        if actor is lost and collector.done:  # Nothing replaces one that has finished.
            if request.sets:
                return list
            raise WorkerError(f"{what} can't reach {collector}, which has finished and died.")
        if actor is lost or collector.restarting:
            await asyncio.sleep(min(0.02, deadline.allow(f"{collector} to restart.")))
            continue
        try:
            answer = await deadline.wait(
                actor.call(Collector.steer, request), f"{collector} to answer."
            )
        except ActorLostError:
            if lost is not None and not collector.leaving:
                guard()
                raise WorkerError(f"{what} failed: {collector} died or hung twice in it.") from None
        except HeadraceError as error:
            if collector.leaving:
                continue
            failure = Failure.of(error)
            if failure.kind is OptionError:
                raise
            raise failure.blame(f"{what} failed in {collector}").error() from None
        else:
            guard()
            if actor is collector.actor and not (collector.restarting or collector.leaving):
                return answer
        lost = actor
