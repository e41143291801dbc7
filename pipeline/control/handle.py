"""What users hold of a buffer or a pipeline.

The service behind a handle never refers back to it. So a handle that its user has dropped is
collected, and its service is then closed.
"""

import inspect
import weakref
from collections.abc import Collection
from typing import Any, ClassVar, Generic, Self, TypeVar

from headrace.control.service import Service

S = TypeVar("S", bound=Service)
T = TypeVar("T", bound=type)


class Lifeline:
    """Closes a service when the last reference to this is gone."""

    def __init__(self, service: Service) -> None:
        finalizer = weakref.finalize(self, service.abandon)
        finalizer.atexit = False
        service.undo.callback(finalizer.detach)


class FixedOptions:
    """Refuses to set an attribute named as an option, which would only seem to work."""

    _options: ClassVar[Collection[str]] = ()

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        own = cls.__module__.partition(".")[0] == "headrace"  # A subclass may keep its arguments.
        cls._options = set(inspect.signature(cls).parameters) if own else ()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (kind := type(self))._options:
            raise AttributeError(
                f"{name} is fixed when a {kind.__name__} is made. Pass it as "
                f"{kind.__name__}(..., {name}={value!r:.40})."
            )
        super().__setattr__(name, value)


def inherited(base: T) -> T:
    """Keep a base's name, which users never see, out of the TypeError of a wrong call."""
    for method in filter(inspect.isfunction, vars(base).values()):
        method.__qualname__ = method.__name__
    return base


@inherited
class Handle(FixedOptions, Generic[S]):
    _service: S
    _lifeline: Lifeline | None = None

    async def start(self) -> Self:
        """Start the actors. A second call does nothing. A start that fails leaves nothing."""
        if not self._service.started:
            self._lifeline = Lifeline(self._service)
        await self._service.start()
        return self

    async def close(self) -> None:
        """End the actors and free the memory. Calls that are waiting raise ClosedError."""
        await self._service.close()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
