"""The ways in which `batches()` gets its batches, by its `prefetch`."""

from functools import partial
from typing import TYPE_CHECKING, Protocol

from headrace.actors.replay.sampling import Guard, Order
from headrace.replay.access import Access
from headrace.replay.prefetch import Prefetcher
from headrace.replay.stock import Stock

if TYPE_CHECKING:
    from tensordict import TensorDict


class Supply(Protocol):
    async def next(self, timeout: float | None) -> "TensorDict": ...

    def take(self) -> "TensorDict | None":
        """The next batch, if that needs no event loop."""

    def close(self) -> None:
        """Give back the batches that were never taken."""


def supply(
    access: Access, order: Order, beta: float | None, guard: Guard, prefetch: int | None
) -> Supply:
    if not access.sampling.selection.prefetches:
        prefetch = 0
    if prefetch is None:
        return Stock(access, order, beta, guard)
    return _Samples(access, order, beta, guard, prefetch)


class _Samples:
    """Plain samples, of which `depth` are made ahead."""

    def __init__(
        self, access: Access, order: Order, beta: float | None, guard: Guard, depth: int
    ) -> None:
        self._sample, self._ahead = partial(access.sample, order, beta, guard=guard), None
        if depth:
            self._ahead = Prefetcher(
                self._sample, lambda sampled: access.sampling.give_back(order, sampled[1]), depth
            )

    async def next(self, timeout: float | None) -> "TensorDict":
        return (await (self._ahead.take(timeout) if self._ahead else self._sample(timeout)))[0]

    def take(self) -> None:
        return None

    def close(self) -> None:
        if self._ahead:
            self._ahead.close()
