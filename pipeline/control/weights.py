"""Publishing weights: checking them, and carrying them to each machine once."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from headrace.actors.policy import weight_store
from headrace.actors.policy.relay import Relay
from headrace.actors.policy.weight_store import Address, Fields, WeightStore
from headrace.actors.runtime.failure import ActorLostError
from headrace.actors.runtime.runtime import Actor, Runtime
from headrace.storage.errors import MissingKeyError, OptionError, SchemaError, missing_key
from headrace.storage.schema import Array
from headrace.storage.shm.mutex import BusyError
from headrace.storage.tensors.arrays import to_array, to_tensor
from headrace.storage.threads import in_thread, stop

_INLINE_BYTES = 16 << 20


def checked(weights: Any, fields: Fields) -> dict[str, Array]:
    """A module's or a state dict's tensors, as arrays that fit the policy."""
    given = weights
    if not isinstance(weights, Mapping) and hasattr(weights, "state_dict"):
        given = weights.state_dict()
    if not isinstance(given, Mapping):
        raise OptionError(f"update_policy takes a module or a state dict, not {weights!r:.80}.")
    if hasattr(given, "flatten_keys"):  # A TensorDict.
        given = given.flatten_keys(".")
    arrays = {}
    for name, value in given.items():
        field = fields.get(name)
        if (
            field is None
            and isinstance(name, str)
            and name.endswith(("__batch_size", "__device", "_extra_state"))
        ):
            continue  # A state dict's entries that are no tensors.
        if field is None:
            name = {_uncompiled(own): own for own in fields}.get(_uncompiled(name), name)
            if not fields:
                raise MissingKeyError(
                    f"The update has the key {name!r}, but the policy has no weights. Pass the "
                    "module itself as policy=, not a function or method that calls it."
                )
            if (field := fields.get(name)) is None:
                raise missing_key(name, "The update, to be loaded into the policy,", fields)
        try:
            tensor = value if isinstance(value, torch.Tensor) else torch.as_tensor(value)
        except (TypeError, ValueError, RuntimeError):
            raise SchemaError(f"The weight {name!r} must be a tensor, not {value!r:.80}.") from None
        dtype = getattr(torch, field.dtype)
        if tensor.shape != field.shape or not (
            tensor.dtype == dtype or torch.can_cast(tensor.dtype, dtype)
        ):
            raise SchemaError(
                f"The weight {name!r} is {str(tensor.dtype).removeprefix('torch.')} "
                f"{list(tensor.shape)}, but the policy's is {field}. Nothing was updated."
            )
        arrays[name] = to_array(tensor if tensor.dtype == dtype else tensor.detach().to(dtype))
    return arrays


def _uncompiled(name: object) -> str:
    """A weight's name without the level that `torch.compile` adds."""
    return str(name).replace("_orig_mod.", "")


def as_tensors(arrays: Mapping[str, Array], fields: Fields) -> dict[str, torch.Tensor]:
    return {name: to_tensor(array.copy(), fields[name]) for name, array in arrays.items()}


async def publish(home: WeightStore, weights: Any) -> int:
    arrays = checked(weights, home.fields)
    if sum(field.nbytes for field in home.fields.values()) <= _INLINE_BYTES:  # All are copied.
        with contextlib.suppress(BusyError):
            return home.publish(arrays, wait=False)
    copies = {name: array.copy() for name, array in arrays.items()}  # The caller may be cancelled.
    return await in_thread(lambda: home.publish(copies, wait=True))


class WeightStores:
    """The home store, and a relay that mirrors it on each other machine that has an actor."""

    def __init__(self, runtime: Runtime, fields: Fields) -> None:
        self.home = WeightStore(fields)
        self._runtime = runtime
        self._relays: dict[str, tuple[Actor, Address]] = {}
        self._changing = asyncio.Lock()
        self._sent = -1
        self._mirroring: asyncio.Task[None] | None = None

    async def on(self, node: str) -> Address:
        if node == self._runtime.here():
            return self.home.address
        async with self._changing:
            if node not in self._relays:
                relay = await self._runtime.spawn("relay", Relay, node=node)
                try:
                    address = await relay.call(Relay.open, self.home.fields)
                    words = self.home.words.tolist()
                    await relay.call(Relay.mirror, *await in_thread(self.home.copy))
                    await relay.call(
                        Relay.switch, words[weight_store.PAUSED], words[weight_store.ROUNDS]
                    )
                except BaseException:
                    relay.kill()
                    raise
                self._relays[node] = relay, address
                self._mirroring = self._mirroring or asyncio.ensure_future(self._mirror())
            return self._relays[node][1]

    def serves(self, node: str, address: Address) -> bool:
        """Whether the weight store at `address` is still kept up to date."""
        return address is self.home.address or self._relays.get(node, (None, None))[1] is address

    async def _mirror(self) -> None:
        while True:
            mark = self.home.notifier.mark()
            async with self._changing:
                words = self.home.words.tolist()
                if words[weight_store.VERSION] != self._sent:
                    self._sent, weights = await in_thread(self.home.copy, self._sent)
                    await self._tell(Relay.mirror, self._sent, weights)
                # Only now, so that no collector begins a round before its weights are everywhere.
                await self._tell(
                    Relay.switch, words[weight_store.PAUSED], words[weight_store.ROUNDS]
                )
            await self.home.notifier.wait(mark, 1.0)

    async def _tell(self, method: str, *args: Any) -> None:
        async def tell(node: str, relay: Actor) -> None:
            try:
                await relay.call(method, *args)
            except ActorLostError:
                del self._relays[node]

        await asyncio.gather(*(tell(node, relay) for node, (relay, _) in self._relays.items()))

    async def close(self) -> None:
        if self._mirroring:
            await stop(self._mirroring)
        for relay, _ in self._relays.values():
            relay.kill()
