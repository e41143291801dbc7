"""What Headrace needs from whatever places its actors.

An actor is a plain class with async methods. A runtime gives it an event loop of its own, and
gives others an `Actor` to call it through.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Concatenate, Generic, Literal, ParamSpec, Self, TypeVar

from headrace.actors.runtime import gpus
from headrace.actors.runtime.deadline import answered
from headrace.actors.runtime.failure import Failure
from headrace.storage.errors import CapacityError, OptionError
from headrace.storage.shm.machine import free_memory
from headrace.storage.shm.memory import size
from headrace.storage.threads import in_thread

Role = Literal["collector", "evaluator", "inference", "shard", "owner", "agent", "gateway"]
Answer = tuple[Any, Failure | None]
Demand = dict[str, float]  # The resources that an actor reserves.
OnPending = Callable[[Demand | None], None]

A = TypeVar("A", covariant=True)
P = ParamSpec("P")
T = TypeVar("T")
M = TypeVar("M", bound=Callable[..., Awaitable[Any]])

_PROCESS_BYTES = 50 << 20  # Less than any Ray worker takes.


def repeatable(method: M) -> M:
    """Mark an actor's method that is harmless to run twice, and whose answers are large.

    When a call fails on its way, such a method runs again. Any other runs once: its answer is kept
    until the caller has it.
    """
    vars(method)["repeatable"] = True
    return method


class Host:
    """Holds one actor where it runs, and turns whatever the actor raises into a Failure."""

    def __init__(self) -> None:
        self._instance: object = self

    async def build(self, factory: Callable[[], object]) -> None:
        """The first call, which makes the actor that answers all later ones."""
        self._instance = factory()

    async def answer(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        try:
            return await getattr(self._instance, method)(*args, **kwargs), None
        except (Exception, SystemExit) as error:
            return None, Failure.of(error)


class Named:
    """An actor that other programs find by its name.

    Attributes:
        description: Tells them what they have found. It is None until that is ready for them.
    """

    description: object = None

    async def describe(self) -> object:
        return self.description


class Actor(ABC, Generic[A]):
    """A handle to a running actor of the class `A`. It can be pickled, and used from any loop."""

    node: str
    pid: int

    async def call(
        self, method: Callable[Concatenate[A, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run one of the actor's methods, as in `await shard.call(Shard.close)`.

        Calls may arrive out of order, and a cancelled call may still run. A call that fails on its
        way is sent again for as long as the actor lives, and takes effect once.

        Raises:
            ActorLostError: The actor is gone.
            HeadraceError: The method raised. The error is as `Failure` has it.
        """
        name, repeatable = method.__name__, hasattr(method, "repeatable")
        value, failure = await self._send(name, args, kwargs, repeatable=repeatable)
        if failure is not None:
            raise failure.error()
        return value  # type: ignore[no-any-return]

    @abstractmethod
    async def _send(
        self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], *, repeatable: bool
    ) -> Answer:
        """Have the actor's `Host` answer."""

    @abstractmethod
    def kill(self) -> None:
        """End the actor now, without waiting."""


class Runtime(ABC):
    """Places actors. `with` or `async with` keeps it connected across several pipelines."""

    shares_process: bool  # Whether actors run in the caller's process.

    @property
    def joins_cluster(self) -> bool:
        """Whether it uses a cluster of the user's, which may have other machines and their GPUs."""
        return False

    def check_room(self, option: str, actors: int, remedy: str) -> None:
        """Refuse an option that asks for more processes than this machine's memory can hold."""
        if self.shares_process or self.joins_cluster:
            return
        if (needed := actors * _PROCESS_BYTES) > (free := free_memory()):
            raise CapacityError(
                f"{option}={actors} needs over {size(needed)} for its processes, and {size(free)} "
                f"is available. {remedy}"
            )

    def preload(self, *modules: str) -> None:  # noqa: B027
        """Say what the next actors will import, or as `module:function`, call.

        That may then be done once for all of them, so it must start no thread, nor CUDA.
        """

    @abstractmethod
    def acquire(self) -> None:
        """Connect, if this is the first user. Blocks."""

    @abstractmethod
    def release(self) -> None:
        """Undo one `acquire`. Blocks."""

    @abstractmethod
    def here(self) -> str:
        """The node of the calling process."""

    @abstractmethod
    def nodes(self) -> list[str]:
        """The live nodes that can take actors, this one first."""

    def may_wait(self, role: Role, device: str = "cpu") -> bool:
        """Whether such an actor reserves resources, for which a cluster may have no room yet."""
        return False

    def sampling_host(self, node: str) -> str | None:
        """The address on which a node's shards serve samples themselves, if they do. Blocks."""
        return None

    @abstractmethod
    def copier(self, value: Any, what: str) -> Callable[[], Any]:
        """Wrap a user's object for actors. Each call of the result gives the actor its copy."""

    async def spawn(
        self,
        role: Role,
        factory: Callable[[], T],
        *,
        index: int = 0,
        node: str | None = None,
        name: str | None = None,
        device: str = "cpu",
        on_pending: OnPending = lambda _: None,
    ) -> Actor[T]:
        """Start `factory()` on `node`, or else spread over the nodes by `index`.

        If it has to wait for an autoscaler, `on_pending` gets what it asks for, and then None.
        """
        if name is not None and await self.find(name):
            raise OptionError(f"name={name!r} is taken by another buffer or pipeline.")
        if device != "cpu":
            factory = self._on_gpu(role, index, device, factory)
        host = await self._place(role, index, node, name, device, on_pending)
        try:
            await answered(host.call(Host.build, factory), f"{role} {index}", "start", None)
        except BaseException:
            host.kill()
            raise
        return host

    def _on_gpu(
        self, role: Role, index: int, device: str, factory: Callable[[], T]
    ) -> Callable[[], T]:
        """`factory`, after the actor has taken its card."""
        return partial(gpus.on_card, device, factory)

    @abstractmethod
    async def _place(
        self,
        role: Role,
        index: int,
        node: str | None,
        name: str | None,
        device: str,
        on_pending: OnPending,
    ) -> Actor[Any]:
        """Start an empty `Host`."""

    @abstractmethod
    async def find(self, name: str) -> Actor[Any] | None:
        """The actor that was spawned with `name`."""

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    async def __aenter__(self) -> Self:
        await in_thread(self.acquire)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await in_thread(self.release)
