"""From the arguments of `sample` to a checked order, and from sampled arrays to a TensorDict."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from headrace.storage import checks
from headrace.storage.errors import OptionError, SchemaError
from headrace.storage.ring import kernels
from headrace.storage.ring.layout import Spec
from headrace.storage.sample.items import Part
from headrace.storage.sample.samplers import Prioritized, Request, Sampler
from headrace.storage.schema import INDEX, PRIORITY_WEIGHT, Array, Schema
from headrace.storage.tensors import cuda
from headrace.storage.tensors.arrays import to_array, to_tensor

_HOST = torch.device("cpu")


class Order(NamedTuple):
    """One call's wishes."""

    request: Request
    count: int  # type: ignore[assignment]
    beta: float | None
    device: torch.device


@lru_cache(64, typed=True)
def _checked(batch_size: int, *form: Any) -> tuple[Request, int]:
    return Request.checked(*form), checks.whole("batch_size", batch_size)


class Batcher:
    """Makes one process's batches."""

    def __init__(
        self, spec: Spec, sampler: Sampler, transform: Callable[[Any], Any] | None
    ) -> None:
        from headrace.storage.tensors.tensordicts import (
            nest,  # Late, for the reason in `import_tensordict`.
        )

        self._spec, self._transform, self._nest = spec, transform, nest
        self._beta = sampler.beta if isinstance(sampler, Prioritized) else None
        gpus = [device for device in spec.devices if device != "cpu"]
        self._device = torch.device(gpus[0]) if gpus and cuda.available() else _HOST
        self._staging: dict[torch.device, cuda.Staging] = {}

    def order(
        self,
        batch_size: int,
        sequence_length: int | None = None,
        boundary: str = "strict",
        n_step: int = 1,
        gamma: float | None = None,
        beta: float | None = None,
        device: Any = None,
    ) -> Order:
        form = batch_size, sequence_length, boundary, n_step, gamma
        try:
            request, count = _checked(*form)
        except TypeError:  # Something unhashable, which the checks will name.
            request, count = _checked.__wrapped__(*form)
        if request.selective and request.length and request.length > self._spec.shard_capacity(0):
            raise OptionError(
                f"sequence_length={request.length} can never be met with "
                f"boundary={boundary!r}: a shard holds {self._spec.shard_capacity(0)} rows."
            )
        if beta is not None and self._beta is None:
            raise OptionError("beta needs a buffer with sampler=hr.Prioritized().")
        beta = self._beta if beta is None else checks.number("beta", beta)
        if device is not None and (device := cuda.resolve(device)).type == "cpu":
            device = _HOST
        return Order(request, count, beta, device or self._device)

    def build(self, order: Order, part: Part, schema: Schema, least_mass: float) -> Any:
        request, count, beta, device = order
        leaves, starts = part.leaves, {INDEX: part.keys}
        if part.masses is not None and beta is not None:
            starts[PRIORITY_WEIGHT] = np.empty(count, np.float32)
            kernels.weigh(part.masses, least_mass, beta, starts[PRIORITY_WEIGHT])
        shape = (count, request.length) if request.length else (count,)
        for key, values in starts.items():
            leaves[key] = values.repeat(request.length).reshape(shape) if request.length else values
        if device is not _HOST:
            batch = self._nest(self._on_gpu(leaves, schema, device), shape, device)
        else:
            for key, leaf in leaves.items():
                if type(leaf) is np.ndarray:
                    leaves[key] = (
                        to_tensor(leaf, schema[key]) if key in schema else torch.from_numpy(leaf)
                    )
            batch = self._nest(leaves, shape)
        if self._transform is None:
            return batch
        if (result := self._transform(batch)) is None:
            raise OptionError("transform returned None. It must return the batch.")
        return result

    def _on_gpu(
        self, leaves: dict[Any, Any], schema: Schema, device: torch.device
    ) -> dict[Any, Any]:
        if device not in self._staging:
            self._staging[device] = cuda.Staging(device, pinned=self._spec.pin_memory is not False)
        on_host = {key: leaf for key, leaf in leaves.items() if isinstance(leaf, np.ndarray)}
        made = leaves | self._staging[device].send(on_host, schema)
        for tensor in made.values():
            cuda.hand_over(tensor)
        return made


def priority_update(index: Any, priority: Any) -> tuple[Array, Array]:
    """The arguments of `update_priority` as two flat arrays of one length."""
    keys, priorities = _array("index", index), _array("priority", priority)
    if keys.dtype.kind not in "iu" and keys.size:
        raise SchemaError(f"index must be a sample's 'index', of integers, not {keys.dtype}.")
    if keys.ndim == 2 and keys.shape[1] and (keys == keys[:, :1]).all():  # A sequence's index.
        keys = keys[:, 0]
    if keys.ndim < 2 and priorities.shape in (keys.shape, (keys.size,), (keys.size, 1), ()):
        if not priorities.ndim:
            priorities = np.full(keys.size, priorities)
        return np.ascontiguousarray(keys, np.int64).ravel(), priorities.ravel()
    raise SchemaError(
        f"index and priority must be [B] or [B, 1], but they are {list(np.shape(index))} and "
        f"{list(priorities.shape)}. For sequences, reduce the priorities over time first."
    )


def _array(name: str, values: Any) -> Array:
    if isinstance(values, torch.Tensor):
        values = values.float() if values.dtype == torch.bfloat16 else values
        return to_array(values)
    array = np.array(values)
    if array.dtype.kind not in "biuf":
        raise SchemaError(f"{name} must be numbers, not {values!r:.80}.")
    return array
