"""Stepping a batched env of tensors without waiting for its device.

With same-step autoreset, no step needs to know which envs have ended. So a step only queues plain
PyTorch operations, which are the same on any device. Once a rollout, the flags and rewards come to
the host, the values are checked, and the infos are read.
"""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from headrace.actors.collect.rollout import DERIVED, Finished
from headrace.actors.collect.rollout_worker import Lane, Rollout, RolloutWorker
from headrace.actors.envs.base import Envs
from headrace.actors.envs.checks import checked_step
from headrace.actors.envs.info import batched
from headrace.actors.envs.spaces import exact
from headrace.actors.envs.tensors import arrays_in
from headrace.actors.envs.vector import VectorEnvs
from headrace.actors.policy.torch_policy import TorchPolicy
from headrace.actors.transport.queue import Slot
from headrace.actors.transport.tensors import SharedTensors, SlotTensors, Tensors
from headrace.storage.columns import cuda
from headrace.storage.errors import DeviceError, SchemaError, key_name
from headrace.storage.schema import (
    IS_INIT,
    POLICY_VERSION,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Key,
)
from headrace.storage.tensors import to_tensor

_FINAL = ("final_obs", "final_observation")  # ManiSkill has the latter.


def keeps_tensors(envs: Envs, policy: TorchPolicy) -> bool:
    """Whether a `TensorWorker` can step these envs with this policy."""
    if not (isinstance(envs, VectorEnvs) and envs.bridge):
        return False
    reads_info = any("info" in key[:-1] for key in policy.signature.inputs)
    same_device = torch.empty(0, device=envs.bridge.device).device == policy.device
    return same_device and type(policy) is TorchPolicy and not reads_info


class TensorWorker(RolloutWorker):
    """Takes whole rollouts on `device`. Random steps and part of a rollout go through the host.

    `shares` says whether the consumer takes tensors on that device.
    """

    _envs: VectorEnvs
    _source: TorchPolicy

    def __init__(self, *arguments: Any, device: torch.device, shares: bool, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._device, self._shares = device, shares
        self.device_name = cuda.name_of(device) if device.type == "cuda" else None
        self._current: Tensors = {}  # The next inputs, unless the host has them.
        self._rows: SlotTensors | None = None  # Set while a rollout is recorded on the device.
        self._infos: list[dict[str, Any]] = []  # A copy of each step's.
        self._slots: dict[int, SlotTensors] = {}
        self._lossy: dict[tuple[str, Key], torch.Tensor] = {}  # Whether a cast changed a value.

    async def collect(self, slot: Slot, length: int, room: int) -> Rollout:
        self.open(slot, length, room)
        try:
            rollout = await super().collect(slot, length, room)
            return rollout._replace(tensors=self._rows and self._hand_on(self._rows))
        finally:
            self._rows = None

    def open(self, slot: Slot, length: int, room: int) -> None:
        """Choose where the next rollout is recorded, and bring the next inputs there."""
        envs, schema, shape = self._envs, self._buffer.schema, (length, self._envs.count)
        whole = room >= length * envs.count and not self._buffer.carries
        if not (whole and self.random_steps <= 0 and schema.keys() >= set(envs.given())):
            for key, tensor in self._current.items():
                to_tensor(self._inputs[key], schema[key]).copy_(tensor)
            self._current = {}
            return
        arrays = slot.fit(schema, shape)
        if slot.index not in self._slots or self._slots[slot.index].arrays is not arrays:
            derived = {*DERIVED, IS_INIT} - self._inputs.keys()
            kept = {k: f for k, f in schema.items() if k not in derived and "info" not in k[:2]}
            self._slots[slot.index] = SlotTensors(arrays, kept, shape, self._device)
        self._rows, self._infos = self._slots[slot.index], []
        if not self._current:
            self._current = {key: self._sent(key, array) for key, array in self._inputs.items()}
            self._initial = {key: self._sent(key, value) for key, _, value in self._carried}

    def _sent(self, key: Key, values: Any) -> torch.Tensor:
        field = self._buffer.schema[key]
        return to_tensor(np.array(values, field.numpy), field).to(self._device)

    def fetch(self, slot: int) -> None:
        """Bring that slot's last rollout to the host, for a consumer on another machine."""
        self._slots[slot].fetch()

    def _begin(self, lane: Lane) -> None:
        if self._rows is None:
            super()._begin(lane)
            return
        lane.line, lane.source = lane.line + 1, self._source
        self._buffer.begun += self._envs.count
        row = self._rows.lines[lane.line]
        for key, tensor in self._current.items():
            row[key].copy_(tensor)
        self._clock.switch("inference")
        lane.result = self._source.submit_tensors(self._current)
        self._clock.switch("envs")

    def _step(self, lane: Lane, result: tuple[dict[Key, Any], int]) -> None:
        if self._rows is None:
            super()._step(lane, result)
            return
        outputs, version = result
        envs, row = self._envs, self._rows.lines[lane.line]
        envs.rows[POLICY_VERSION][lane.line] = version
        for key, value in outputs.items():
            self._put(row[key], value, key, "The policy")

        def for_env(key: Key, space: Any) -> Any:
            given = outputs[key] if torch.is_tensor(outputs[key]) else row[key]
            return given.to(self._device, getattr(torch, space.dtype.name), copy=True)

        assert envs.bridge is not None
        self._take_result(row, *checked_step(envs.bridge.env.step(envs.action.build(for_env))))

    def _take_result(self, row: Tensors, *result: Any) -> None:
        current = self._current
        envs, (seen, reward, terminated, truncated, info) = self._envs, result
        for key, value in ((REWARD, reward), (TERMINATED, terminated), (TRUNCATED, truncated)):
            is_flat = np.ndim(value) == 1 and row[key].shape[1:] == (1,)
            self._put(row[key].squeeze(1) if is_flat else row[key], value, key)
        ended = torch.logical_or(row[TERMINATED], row[TRUNCATED], out=current.get(IS_INIT))
        for key, leaf in envs.observation.split(seen, "the env").items():
            self._put(current[key], leaf, key)
        entries = dict(batched(info).items())
        final = next((entries.pop(name) for name in _FINAL if name in entries), None)
        last = row if envs.settings.recording.final_fallback == "previous" else current
        last = last if final is None else self._final_leaves(final, seen, row)
        for key in envs.derived:
            _select(ended, last[key], current[key], out=row["next", *key])
        for key, source, _ in self._carried:
            _select(ended, self._initial[key], row[source], out=current[key])
        # Of a final observation, the host needs to know only that there was one.
        self._infos.append(_copied(entries) | ({} if final is None else {"final_obs": ()}))

    def _final_leaves(self, final: Any, seen: Any, row: Tensors) -> Tensors:
        """The final observations of all envs, of which only those that ended mean anything."""
        shape = self._envs.observation
        leaves = {key: row["next", *key] for key in shape.schema}
        if isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object):
            for place, own in enumerate(final):  # As Gymnasium's vector envs give them.
                for key, leaf in shape.split(own, "the env").items() if own is not None else ():
                    self._put(leaves[key][place], leaf, key)
            return leaves
        fresh = shape.split(seen, "the env")
        for key, leaf in shape.split(final, "the env").items():
            if (
                torch.is_tensor(leaf)
                and not leaf.is_meta
                and leaf.data_ptr() == fresh[key].data_ptr()
            ):
                raise SchemaError(
                    "The batched env's final_obs is the same array as its observation, so the "
                    "reset has overwritten it. Return a copy from before the reset."
                )
            fits = torch.is_tensor(leaf) and _form(leaf) == _form(leaves[key])
            if fits:
                leaves[key] = leaf.detach()
            else:
                self._put(leaves[key], leaf, key)
        return leaves

    def _put(self, target: torch.Tensor, value: Any, key: Key, who: str = "The env") -> None:
        """Copy a value whose shape fits. Whether it fits the type is known once a rollout."""
        if not torch.is_tensor(value) or value.shape != target.shape:
            dtype = self._buffer.schema[key].numpy
            value = torch.from_numpy(np.array(exact(value, tuple(target.shape), dtype, key, who)))
        target.copy_(value.detach())
        if value.dtype != target.dtype and not target.is_floating_point():
            changed = (target != value.to(target.device)).any()
            self._lossy[who, key] = changed | self._lossy.get((who, key), False)

    def _close(self, room: int | None) -> Finished:
        """Bring the flags and rewards to the host, and refuse what the host's loop would."""
        if (rows := self._rows) is None:
            return super()._close(room)
        envs, host = self._envs, self._envs.rows
        lossy, self._lossy = self._lossy, {}
        for (who, key), changed in lossy.items():
            if changed:
                dtype = self._buffer.schema[key].dtype
                raise SchemaError(
                    f"{who} gave a value for {key_name(key)} that {dtype} can't hold."
                )
        leaves = envs.action.leaves.items()
        choices = [key for key, space in leaves if not isinstance(space, spaces.Box)]
        rows.fetch(REWARD, TERMINATED, TRUNCATED, *choices)
        for time, ended in enumerate((host[TERMINATED] | host[TRUNCATED])[..., 0]):
            envs.record_info(time, ended, arrays_in(self._infos[time]))
        checked = rows.tensors.keys() & {*envs.given(), *envs.action.schema}
        floats = [rows.tensors[key] for key in checked if rows.tensors[key].is_floating_point()]
        if not torch.stack([each.sum(dtype=torch.float32) for each in floats]).isfinite().all():
            rows.fetch()
            self._source.check_finite_actions(host)
            checked = set()
        return self.episodes.add(host, self._buffer.close(room, on_device=checked))

    def _hand_on(self, rows: SlotTensors) -> SharedTensors | None:
        if self._shares:
            with contextlib.suppress(DeviceError):  # They then pass through the host.
                return rows.shared(shares_process=self._envs.settings.shares_process)
        rows.fetch()
        return None


def _form(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _select(
    ended: torch.Tensor, first: torch.Tensor, second: torch.Tensor, out: torch.Tensor
) -> None:
    """`first` for the envs that have ended, and `second` for the others."""
    torch.where(ended.view(-1, *[1] * (out.ndim - 1)), first, second, out=out)


def _copied(value: Any) -> Any:
    """An info whose tensors the env can't overwrite."""
    if isinstance(value, Mapping):
        return {name: _copied(inner) for name, inner in value.items()}
    return value.clone() if torch.is_tensor(value) else copy.copy(value)
