"""From sampled items to a TensorDict on the device where it is wanted."""

import contextlib
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from headrace.storage.columns import cuda
from headrace.storage.errors import DeviceError
from headrace.storage.ring.layout import Spec
from headrace.storage.sample.items import Items
from headrace.storage.sample.request import Request
from headrace.storage.schema import INDEX, Arrays, Schema
from headrace.storage.tensors import to_tensor

if TYPE_CHECKING:
    from tensordict import TensorDict

HOST = torch.device("cpu")


class Batcher:
    """Makes one process's batches."""

    def __init__(self, spec: Spec) -> None:
        from headrace.storage.tensordicts import nest, with_agent_axes  # It loads slowly.

        self._with_agent_axes = with_agent_axes
        self._nest, self._pinned = nest, spec.pin_memory is not False
        self._default = HOST
        if spec.devices and spec.devices[0] != "cpu":
            with contextlib.suppress(DeviceError):  # A learner elsewhere may have no such card.
                self._default = cuda.resolve(spec.devices[0])
        self._staging: dict[torch.device, cuda.Staging] = {}

    def device(self, given: Any) -> torch.device:
        """Where a batch goes: by default, where the rows are."""
        if given is None:
            return self._default
        return HOST if (device := cuda.resolve(given)).type == "cpu" else device

    def build(
        self, request: Request, items: Items, device: torch.device, by_item: Arrays
    ) -> "TensorDict":
        """`by_item` has further keys, with one value for each item."""
        leaves, fields, length = items.leaves, request.fields, request.window.length
        shape = (len(items.ids), length) if length else items.ids.shape
        by_item[INDEX] = items.ids
        for key, values in by_item.items():
            leaves[key] = values.repeat(length).reshape(shape) if length else values
        if device is not HOST:
            batch = self._nest(self._on_gpu(leaves, fields, device), shape, device)
            return self._with_agent_axes(batch, tuple(leaves))
        for key, leaf in leaves.items():
            if type(leaf) is np.ndarray:
                leaves[key] = (
                    to_tensor(leaf, fields[key]) if key in fields else torch.from_numpy(leaf)
                )
        return self._with_agent_axes(self._nest(leaves, shape), tuple(leaves))

    def _on_gpu(
        self, leaves: dict[Any, Any], fields: Schema, device: torch.device
    ) -> dict[Any, Any]:
        if device not in self._staging:
            self._staging[device] = cuda.Staging(device, pinned=self._pinned)
        on_host = {key: leaf for key, leaf in leaves.items() if isinstance(leaf, np.ndarray)}
        for key, leaf in leaves.items():
            if key not in on_host:
                cuda.hand_over(leaf)
        return leaves | self._staging[device].send(on_host, fields)
