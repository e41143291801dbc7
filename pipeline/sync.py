"""`Pipeline`, `ReplayBuffer` and `connect` without `await`, for ordinary loops and notebooks.

Collecting and prefetching go on while the caller computes. The arguments are the async classes'.
"""

import functools
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from headrace import attached, buffer, pipeline
from headrace.control.service import Service, Stream
from headrace.storage.tensors import cuda
from headrace.storage.threads import LoopThread

P = ParamSpec("P")
T = TypeVar("T")
S = TypeVar("S", bound=Service)
B = TypeVar("B", bound=pipeline.Pipeline | attached.AttachedPipeline)


@functools.cache
def _thread() -> LoopThread:
    """Not the background loop: a slow transform must not hold up supervision."""
    return LoopThread("headrace-sync")


def _wait(work: Coroutine[Any, Any, T]) -> T:
    adopt_stream = cuda.lend_stream()

    async def as_the_caller() -> T:
        adopt_stream()
        return await work

    future = _thread().submit(as_the_caller())
    try:
        return future.result()
    finally:
        future.cancel()  # On Ctrl-C.


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _wait(method(self.asynchronous, *args, **kwargs))

    return call


def _iterating(
    method: Callable[Concatenate[Any, P], Stream[T]],
) -> Callable[Concatenate[Any, P], Iterator[T]]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        return _Steps(method(self.asynchronous, *args, **kwargs))

    return call


class _Steps(Generic[T]):
    def __init__(self, stream: Stream[T]) -> None:
        self._stream = stream

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            return _wait(self._stream.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self) -> None:
        self._stream.close()


class _Wrapper(Generic[S]):
    asynchronous: S
    """The async object that does the work."""

    @classmethod
    def wrap(cls, asynchronous: S) -> Self:
        """The blocking face of an async object."""
        wrapper = cls.__new__(cls)
        wrapper.asynchronous = asynchronous
        return wrapper

    def start(self) -> Self:
        try:
            _wait(self.asynchronous.start())
        except KeyboardInterrupt:
            self.close()
            raise
        return self

    close = _blocking(Service.close)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.close()


class ReplayBuffer(_Wrapper[buffer.ReplayBuffer]):
    """`hr.ReplayBuffer` without `await`."""

    def __init__(self, capacity: int, **options: Any) -> None:
        self.asynchronous = buffer.ReplayBuffer(capacity, **options)

    extend = _blocking(buffer.ReplayBuffer.extend)
    add = _blocking(buffer.ReplayBuffer.add)
    sample = _blocking(buffer.ReplayBuffer.sample)
    batches = _iterating(buffer.ReplayBuffer.batches)  # type: ignore[arg-type]
    update_priority = _blocking(buffer.ReplayBuffer.update_priority)
    stats = _blocking(buffer.ReplayBuffer.stats)
    clear = _blocking(buffer.ReplayBuffer.clear)
    save = _blocking(buffer.ReplayBuffer.save)
    restore = _blocking(buffer.ReplayBuffer.restore)


class _Buffered(_Wrapper[B]):
    @property
    def buffer(self) -> ReplayBuffer | None:
        inner = self.asynchronous.buffer
        return None if inner is None else ReplayBuffer.wrap(inner)


class Pipeline(_Buffered[pipeline.Pipeline]):
    """`hr.Pipeline` without `await`. Its buffer may be of either kind."""

    def __init__(self, env: Any, *, buffer: Any = None, **options: Any) -> None:
        inner = buffer.asynchronous if isinstance(buffer, ReplayBuffer) else buffer
        self.asynchronous = pipeline.Pipeline(env, buffer=inner, **options)

    @property
    def restored_extra(self) -> dict[str, Any]:
        return self.asynchronous.restored_extra

    sample = _blocking(pipeline.Pipeline.sample)  # type: ignore[arg-type]
    batches = _iterating(pipeline.Pipeline.batches)  # type: ignore[arg-type]
    update_priority = _blocking(pipeline.Pipeline.update_priority)
    update_policy = _blocking(pipeline.Pipeline.update_policy)
    weights = _blocking(pipeline.Pipeline.weights)
    rollouts = _iterating(pipeline.Pipeline.rollouts)
    episodes = _iterating(pipeline.Pipeline.episodes)
    pause = _blocking(pipeline.Pipeline.pause)
    resume = _blocking(pipeline.Pipeline.resume)
    join = _blocking(pipeline.Pipeline.join)
    stats = _blocking(pipeline.Pipeline.stats)
    save = _blocking(pipeline.Pipeline.save)


class AttachedPipeline(_Buffered[attached.AttachedPipeline]):
    """`hr.AttachedPipeline` without `await`."""

    sample = _blocking(attached.AttachedPipeline.sample)  # type: ignore[arg-type]
    batches = _iterating(attached.AttachedPipeline.batches)  # type: ignore[arg-type]
    update_priority = _blocking(attached.AttachedPipeline.update_priority)
    update_policy = _blocking(attached.AttachedPipeline.update_policy)
    weights = _blocking(attached.AttachedPipeline.weights)
    stats = _blocking(attached.AttachedPipeline.stats)


def connect(name: str, address: str | None = None) -> Any:
    """`hr.connect` without `await`."""
    found = _wait(attached.connect(name, address))
    is_buffer = isinstance(found, buffer.ReplayBuffer)
    return ReplayBuffer.wrap(found) if is_buffer else AttachedPipeline.wrap(found)
