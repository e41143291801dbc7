"""Publishing and pulling weights, alike on a buffer, a pipeline, and a connection to either.

There is one store, on the machine of the program that started the buffer or pipeline. Processes
there open it. The others call the actor that carries the buffer's or the pipeline's name.
"""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import numpy as np
import torch

from headrace.actors.policy import state_dict
from headrace.actors.policy.weights import (
    ATTRIBUTES,
    REPLACED,
    WeightFields,
    WeightServer,
    WeightStore,
)
from headrace.actors.runtime.deadline import Deadline
from headrace.actors.runtime.runtime import Actor
from headrace.control.lifecycle import inherited
from headrace.storage import checks
from headrace.storage.errors import OptionError
from headrace.storage.schema import Array
from headrace.storage.threads import WouldBlockError, in_thread, shielded, try_on_loop

T = TypeVar("T")
Ask = Callable[[Callable[[Actor[WeightServer]], Awaitable[T]]], Awaitable[T]]


class WeightClient:
    """One process's use of the weights.

    Args:
        check: Raises if the buffer or pipeline has ended.
        store: The store, if this process has made it.
        ask: Otherwise, makes a call to the store's server.
        on_publish: Is awaited with each version that this client publishes.

    Attributes:
        local: Whether the server is on this machine.
    """

    def __init__(
        self,
        check: Callable[[], object],
        *,
        store: WeightStore | None = None,
        ask: Ask[Any] | None = None,
        on_publish: Callable[[int], Awaitable[None]] | None = None,
    ) -> None:
        self._check, self._store, self.local = check, store, True
        self._ask, self._on_publish, self._follows = ask, on_publish, store is None

    def close(self) -> None:
        """Let go of the store's memory."""
        self._store = None

    async def _call(self, method: Callable[..., Awaitable[T]], *args: Any) -> T:
        assert self._ask is not None
        answer: T = await self._ask(lambda server: server.call(method, *args))
        return answer

    def _open_store(self) -> WeightStore | None:
        """The store, if it is open in this process and still in use."""
        self._check()
        if self._follows and self._store and self._store.words[REPLACED]:
            self._store = None
        return self._store

    async def _fields(self, first: WeightFields | None = None) -> WeightFields | None:
        """What the store holds, or None if there is none yet. It opens one that is here."""
        if store := self._open_store():
            return store.fields
        address = await self._call(WeightServer.weights_address, first)
        if address and self.local:
            with contextlib.suppress(ConnectionError):  # The next call says what has ended.
                self._store = WeightStore.open(address)
        return address.fields if address else None

    async def publish(self, weights: Any) -> int:
        """It reads the weights before it awaits, or another task's optimizer could tear them."""
        if store := self._open_store():
            arrays = state_dict.checked(weights, store.fields)
            with contextlib.suppress(WouldBlockError):
                return await self._announce(try_on_loop(store.publish, arrays))
            copies = {name: array.copy() for name, array in arrays.items()}
            return await shielded(self._publish(copies))
        snapshot, own = state_dict.snapshot(weights)
        fields = await self._fields(own)
        assert fields is not None
        changed = state_dict.changed_attributes(weights, fields)
        arrays = await in_thread(state_dict.checked, snapshot, fields)
        return await shielded(self._publish(arrays | changed))

    async def _publish(self, arrays: dict[str, Array]) -> int:
        if self._store:
            return await self._announce(await in_thread(self._store.publish, arrays))
        return await self._announce(await self._call(WeightServer.publish_weights, arrays))

    async def _announce(self, version: int) -> int:
        if self._on_publish:
            await self._on_publish(version)
        return version

    async def copy(self) -> tuple[int, dict[str, torch.Tensor]]:
        """The newest version and its weights, or -1 and none."""
        if (fields := await self._fields()) is None:
            return -1, {}
        if self._store:
            version, arrays = await in_thread(self._store.copy)
        else:
            version, shared = await self._call(WeightServer.copy_weights)
            arrays = await in_thread(lambda: {name: np.array(a) for name, a in shared.items()})
        return version, state_dict.as_tensors(arrays, fields)

    async def pull(self, module: Any, newer_than: int, deadline: Deadline) -> int:
        """It writes the module in one go, so no other task sees a mix of two versions."""
        reason = "update_policy() to publish " + (
            f"a version after {newer_than}." if newer_than >= 0 else "the first weights."
        )
        seconds = 0.0
        while True:
            fields = await self._fields()
            load = fields is not None and state_dict.loader(module, fields)
            if store := self._store:
                version = await store.wait_for_version(newer_than, seconds)
            else:
                version = await self._call(WeightServer.wait_for_version, newer_than, seconds)
            if version <= newer_than:
                seconds = deadline.allow(reason)
            elif load and store:
                await store.until_unlocked()
                return store.load(-1, load)
            elif load:
                version, arrays = await self._call(WeightServer.copy_weights)
                load(arrays)
                return version


@inherited
class WeightCalls(ABC):
    @abstractmethod
    def _weights(self) -> WeightClient:
        """This process's client. Raises if the buffer or pipeline isn't running."""

    async def update_policy(self, weights: Any) -> int:
        """Publish a module's or a state dict's parameters and buffers. Returns the new version.

        A pipeline's own policy is version 0. On a buffer with no pipeline the first update is, and
        it fixes the names and shapes. A partial dict updates only its keys. All publishers share
        one series of versions, and actors on this machine use it from their next step.

        Raises:
            SchemaError: A key is unknown, or has another shape. Nothing was updated.
        """
        version = await self._weights().publish(weights)
        await asyncio.sleep(0)
        return version

    async def pull_policy(
        self,
        module: torch.nn.Module,
        *,
        newer_than: int | None = None,
        timeout: float | None = None,
    ) -> int:
        """Load the newest whole version into the module, on its device. Returns that version.

        Args:
            module: It must have the published names and shapes. Its types may differ.
            newer_than: Wait for a version above this one. By default it waits only for the first.
            timeout: Seconds to wait, before raising StallError. The module is then unchanged.
        """
        if not isinstance(module, torch.nn.Module):
            raise OptionError(f"pull_policy() needs a module to load into, not {module!r:.80}.")
        newest = -1 if newer_than is None else checks.whole("newer_than", newer_than, -1)
        deadline = Deadline("pull_policy()", checks.timeout(timeout))
        await asyncio.sleep(0)
        return await self._weights().pull(module, newest, deadline)

    async def weights(self) -> dict[str, torch.Tensor]:
        """A copy of the newest weights. Of a factory's policy, only those ever published."""
        _, weights = await self._weights().copy()
        weights.pop(ATTRIBUTES, None)
        return weights
