"""From the rows that a client has read to the TensorDict that a learner gets."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from headrace.actors.replay import state
from headrace.control.buffer_service import BufferService
from headrace.storage import checks
from headrace.storage.columns import cuda
from headrace.storage.errors import DeviceError, OptionError
from headrace.storage.ids import NO_IDS
from headrace.storage.ring import kernels
from headrace.storage.ring.layout import Spec
from headrace.storage.sample.batch import Batch
from headrace.storage.sample.future import Future
from headrace.storage.sample.hindsight import Hindsight
from headrace.storage.sample.offsets import KeyOffsets
from headrace.storage.sample.request import Request
from headrace.storage.sample.samplers import Prioritized
from headrace.storage.schema import INDEX, PRIORITY_WEIGHT, Key, agent_groups
from headrace.storage.tensors import to_tensor

if TYPE_CHECKING:
    from tensordict import TensorDict

Nest = Callable[[dict[Key, Any]], "TensorDict"]

HOST = torch.device("cpu")


def destination(spec: Spec, device: Any) -> torch.device:
    """Where a batch goes: to `device`, and by default to where the rows are."""
    if device is None:
        device = HOST
        if spec.devices:
            with contextlib.suppress(DeviceError):  # A learner elsewhere may have no such GPU.
                device = cuda.resolve(spec.devices[0])
    return HOST if (resolved := cuda.resolve(device)).type == "cpu" else resolved


class Collator:
    """Makes the batches of all calls that pass the same options to one buffer.

    Attributes:
        request: What to ask the client for.
        device: Where the batches go.
        hindsight: What relabels their goals, if anything does.
    """

    def __init__(
        self,
        buffer: BufferService,
        device: torch.device | None,
        keys: tuple[Key, ...] | None,
        sequence_length: int | None,
        boundary: str,
        n_step: int,
        gamma: float | None,
        future: Future | Hindsight | None,
        offsets: KeyOffsets,
        jagged: bool,
    ) -> None:
        self.client, self._transform = buffer.client, buffer.transform
        spec, sampler = self.client.config.spec, self.client.sampler
        self.request = Request.of(
            spec, keys, sequence_length, boundary, n_step, gamma, future, offsets, jagged
        )
        self.device = destination(spec, device)
        self.hindsight = future if isinstance(future, Hindsight) else None
        self._beta = sampler.beta if isinstance(sampler, Prioritized) else None
        self._largest = checks.MAX_BATCH_ROWS // self.request.rows
        self._gamma = gamma
        self._needs_links = n_step > 1 or future is not None or bool(offsets)
        self._staging: cuda.Staging | None = None
        self._last: tuple[object, Nest] | None = None  # The latest batch's form, and its maker.

    def count(self, batch_size: Any) -> int:
        """Check a call's `batch_size`, and that the rows are linked if it needs that."""
        if self._needs_links:
            self._check_linked()
        if type(batch_size) is int and 0 < batch_size <= self._largest:
            return batch_size
        count = checks.whole("batch_size", batch_size, limit=checks.MAX_BATCH_ROWS)
        rows = count * self.request.rows
        checks.whole("batch_size * sequence_length", rows, limit=checks.MAX_BATCH_ROWS)
        return count

    def beta(self, given: float | None) -> float | None:
        """The exponent of the importance weights, or None for a buffer without priorities."""
        if given is None:
            return self._beta
        if self._beta is None:
            raise OptionError("beta needs a buffer with sampler=hr.Prioritized().")
        return checks.number("beta", given)

    def deliver(
        self, batch: Batch, beta: float | None, collated: "TensorDict | None" = None
    ) -> "TensorDict":
        """What the learner gets for a sample. If that can't be made, the rows are given back."""
        try:
            data = self.transformed(self.collate(batch, beta) if collated is None else collated)
        except BaseException:
            self.client.give_back(self.request, batch)
            raise
        self.client.commit(self.request, batch)
        return data

    def transformed(self, data: "TensorDict") -> "TensorDict":
        """What the buffer's `transform` makes of a batch."""
        if self._transform is not None and (data := self._transform(data)) is None:
            raise OptionError("transform returned None. It must return the batch.")
        return data

    def collate(self, batch: Batch, beta: float | None = None) -> "TensorDict":
        """The rows with their index, importance weights and new goals. It uses `batch` up."""
        leaves, length = batch.leaves, self.request.window.length
        shape = (len(batch.ids), length) if length else batch.ids.shape
        if self._needs_links:  # The rows may have come while the call waited.
            self._check_linked()
        if self.hindsight:
            self.hindsight.relabel(batch, self.client.random, self._gamma)
        if beta is not None and batch.masses is not None:
            weights = np.empty(len(batch.ids), np.float32)
            kernels.weigh(batch.masses, self.client.least_mass(), beta, weights)
            leaves[PRIORITY_WEIGHT] = weights.repeat(length).reshape(shape) if length else weights
        if not length:
            leaves[INDEX] = batch.ids
        objects = {key: leaves.pop(key) for key in self.request.variable}
        if self.device is not HOST:
            leaves = self._on_gpu(leaves)
        fields = self.request.fields
        for key, leaf in leaves.items():
            if type(leaf) is np.ndarray:
                leaves[key] = (
                    to_tensor(leaf, fields[key]) if key in fields else torch.from_numpy(leaf)
                )
        for key, values in objects.items():
            from headrace.storage.tensordicts import from_objects  # See `import_tensordict`.

            leaves |= from_objects(key, values, fields[key], self.device, self.request.jagged)
        # A request's keys differ from batch to batch only by the weights, which `get` lacks.
        form, last = (shape, len(leaves)), self._last
        if last is None or last[0] != form:
            last = self._last = form, self._nester(tuple(leaves), shape)
        return last[1](leaves)

    def empty(self, beta: float | None) -> "TensorDict | None":
        """A sample of no rows, or None if only real ones can show its keys."""
        if self._transform or (layout := self.client.layout) is None:
            return None
        if not self.request.fitted:
            self.request.fit(layout)
        return self.collate(Batch(NO_IDS.copy(), np.empty(0), self.request.empty()), beta)

    def _nester(self, keys: tuple[Key, ...], shape: tuple[int, ...]) -> Nest:
        from headrace.storage import tensordicts  # See `import_tensordict`.

        nest = tensordicts.nester(keys, shape, None if self.device is HOST else self.device)
        if not (groups := agent_groups(self.request.fields)):
            return nest
        return lambda leaves: tensordicts.set_agent_axes(nest(leaves), groups)

    def _on_gpu(self, leaves: dict[Key, Any]) -> dict[Key, Any]:
        if self._staging is None:
            pinned = self.client.config.spec.pin_memory is not False
            self._staging = cuda.Staging(self.device, pinned=pinned)
        on_host = {key: leaf for key, leaf in leaves.items() if isinstance(leaf, np.ndarray)}
        for key, leaf in leaves.items():
            if key not in on_host:
                cuda.hand_over(leaf)
        return leaves | self._staging.send(on_host, self.request.fields)

    def _check_linked(self) -> None:
        if self.client.state.has_flag(state.UNLINKED):
            if layout := self.client.layout:
                self.request.fit(layout)  # A key that is missing is the more basic fault.
            raise OptionError(
                "n_step, future and offsets need to know which row follows which, but some rows "
                "are independent: extend() got them as [rows] with no ('collector', 'traj_ids'), "
                "or a postprocess flattened or reordered them. To link them, keep them as [envs, "
                "time], as data.unsqueeze(0) does for one env, or give extend() ids. If no step "
                "should follow them, write or return them as [rows, 1], with unsqueeze(1)."
            )
