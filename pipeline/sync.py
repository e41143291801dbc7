"""`Pipeline`, `ReplayBuffer` and `connect` without `await`, for ordinary loops and notebooks.

Collecting and prefetching go on while the caller computes. The arguments are the async classes'.
"""

import functools
import threading
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from headrace import attached, buffer, checkpoint, evaluation, mixing, pipeline
from headrace.calls import ReplayCalls
from headrace.control.lifecycle import FixedOptions, Handle
from headrace.control.weights import WeightCalls
from headrace.pipeline import PipelineCalls
from headrace.prefetch import Iteration
from headrace.storage.columns import cuda
from headrace.storage.threads import background

P = ParamSpec("P")
T = TypeVar("T")
H = TypeVar("H", bound=Handle[Any])
B = TypeVar("B", bound=pipeline.Pipeline | attached.AttachedPipeline)

_LOOP = "headrace-sync"


def _wait(work: Coroutine[Any, Any, T]) -> T:
    adopt_stream = cuda.lend_stream()

    async def as_the_caller() -> T:
        adopt_stream()
        return await work

    # On a loop of its own: a slow transform must not hold up supervision. A transform that calls
    # this blocks that loop, and so gets the next.
    thread = threading.current_thread().name
    future = background(f"{thread}+" if thread.startswith(_LOOP) else _LOOP).submit(as_the_caller())
    try:
        return future.result()
    finally:
        future.cancel()  # On Ctrl-C.


def _making(kind: Callable[P, object]) -> Callable[Concatenate[Any, P], None]:
    @functools.wraps(vars(kind)["__init__"])
    def initialize(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> None:
        self.asynchronous = kind(*args, **kwargs)

    return initialize


def _plain(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return _wait(function(*args, **kwargs))

    return call


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _wait(method(self.asynchronous, *args, **kwargs))

    return call


def _iterating(
    method: Callable[Concatenate[Any, P], Iteration[T]],
) -> Callable[Concatenate[Any, P], "_Steps[T]"]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> _Steps[T]:
        return _Steps(method(self.asynchronous, *args, **kwargs))

    return call


class _Steps(Generic[T]):
    def __init__(self, steps: Iteration[T]) -> None:
        self._steps = steps

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if (value := self._steps._next_at_hand()) is not None:
            return value
        try:
            return _wait(self._steps.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self) -> None:
        self._steps.close()


class _Wrapper(FixedOptions, Generic[H]):
    asynchronous: H
    """The async object that does the work."""

    @classmethod
    def wrap(cls, asynchronous: H) -> Self:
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

    close = _blocking(Handle.close)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.close()

    sample = _blocking(ReplayCalls.sample)
    batches = _iterating(ReplayCalls.batches)
    update_priority = _blocking(ReplayCalls.update_priority)
    get = _blocking(ReplayCalls.get)
    rows = _iterating(ReplayCalls.rows)
    update = _blocking(ReplayCalls.update)
    load = _blocking(ReplayCalls.load)
    export = _blocking(ReplayCalls.export)
    update_policy = _blocking(WeightCalls.update_policy)
    pull_policy = _blocking(WeightCalls.pull_policy)
    weights = _blocking(WeightCalls.weights)


_make_buffer, _make_pipeline = _making(buffer.ReplayBuffer), _making(pipeline.Pipeline)


class ReplayBuffer(_Wrapper[buffer.ReplayBuffer]):
    """`hr.ReplayBuffer` without `await`."""

    __init__ = _make_buffer
    extend = _blocking(buffer.ReplayBuffer.extend)
    add = _blocking(buffer.ReplayBuffer.add)
    stats = _blocking(buffer.ReplayBuffer.stats)
    finish = _blocking(buffer.ReplayBuffer.finish)
    clear = _blocking(buffer.ReplayBuffer.clear)
    save = _blocking(buffer.ReplayBuffer.save)
    restore = _blocking(buffer.ReplayBuffer.restore)


class _Buffered(_Wrapper[B]):
    call = _blocking(PipelineCalls.call)
    set_attr = _blocking(PipelineCalls.set_attr)
    evaluate = _blocking(PipelineCalls.evaluate)
    scale = _blocking(PipelineCalls.scale)

    @property
    def buffer(self) -> ReplayBuffer | None:
        inner = self.asynchronous.buffer
        return None if inner is None else ReplayBuffer.wrap(inner)


class Pipeline(_Buffered[pipeline.Pipeline]):
    """`hr.Pipeline` without `await`. Its buffer may be of either kind."""

    __init__ = _make_pipeline
    rollouts = _iterating(pipeline.Pipeline.rollouts)
    episodes = _iterating(pipeline.Pipeline.episodes)
    pause = _blocking(pipeline.Pipeline.pause)
    resume = _blocking(pipeline.Pipeline.resume)
    join = _blocking(pipeline.Pipeline.join)
    stats = _blocking(pipeline.Pipeline.stats)
    save = _blocking(pipeline.Pipeline.save)

    @property
    def restored_extra(self) -> dict[Any, Any]:
        return self.asynchronous.restored_extra


class AttachedPipeline(_Buffered[attached.AttachedPipeline]):
    """`hr.AttachedPipeline` without `await`."""

    stats = _blocking(attached.AttachedPipeline.stats)


class Mix:
    """`hr.Mix` without `await`."""

    def __init__(self, shares: Mapping[Any, float]) -> None:
        self.asynchronous = mixing.Mix(shares)

    sample = _blocking(mixing.Mix.sample)
    batches = _iterating(mixing.Mix.batches)
    update_priority = _blocking(mixing.Mix.update_priority)
    update = _blocking(mixing.Mix.update)


def mix(shares: Mapping[Any, float]) -> Mix:
    """`hr.mix`, whose calls need no `await`."""
    return Mix(shares)


evaluate = _plain(evaluation.evaluate)
read_checkpoint = _plain(checkpoint.read_checkpoint)


def connect(name: str, address: str | None = None) -> ReplayBuffer | AttachedPipeline:
    """`hr.connect` without `await`."""
    found = _wait(attached.connect(name, address))
    face: type[Any] = ReplayBuffer if isinstance(found, buffer.ReplayBuffer) else AttachedPipeline
    blocking: ReplayBuffer | AttachedPipeline = face.wrap(found)
    return blocking
