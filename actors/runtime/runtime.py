"""What Headrace needs from whatever places its actors.

An actor is a plain class with async methods. A runtime gives it an event loop of its own, and
gives others an `Actor` to call it through.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, Self

from headrace.storage.threads import in_thread

Role = Literal["collector", "inference", "shard", "keeper", "relay"]


class Actor(ABC):
    """A handle to a running actor. It can be pickled, and used from any loop."""

    node: str
    pid: int

    @abstractmethod
    async def call(self, method: str, *args: Any) -> Any:
        """Raises ActorLostError if the actor is gone, or the method's error as `Failure` has it.

        Calls may arrive out of order, and a cancelled call may still run.
        """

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

    def sampling_host(self, node: str) -> str | None:
        """The address on which a node's shards serve samples themselves, if they do. Blocks."""
        return None

    @abstractmethod
    def parcel(self, value: Any, what: str) -> Callable[[], Any]:
        """Wrap a user's object for actors. Each call of the result gives the actor its copy."""

    @abstractmethod
    async def spawn(
        self,
        role: Role,
        cls: type,
        *args: Any,
        index: int = 0,
        node: str | None = None,
        name: str | None = None,
        device: str = "cpu",
    ) -> Actor:
        """Start `cls(*args)` on `node`, or else spread over the nodes by `index`."""

    @abstractmethod
    async def find(self, name: str) -> Actor | None:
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
