"""From collectors' slots to the `[envs, time]` TensorDict that `rollouts()` gives."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict

from headrace.actors.collect.rollout import HIDDEN
from headrace.actors.transport.queue import Slot
from headrace.storage import tensordicts
from headrace.storage.columns import cuda
from headrace.storage.errors import SchemaError
from headrace.storage.recycling import Recycler
from headrace.storage.schema import Array, Arrays, Field, Key, Schema, agent_groups, narrow
from headrace.storage.tensors import to_tensor
from headrace.storage.threads import QUICK_BYTES

_LARGE_KEY = 1 << 20  # Bytes of one key of a rollout.
_LARGE_ROW = 1024  # Bytes of an observation, from which on its repeats aren't sent to a device.


@dataclass(frozen=True)
class RolloutForm:
    """The checked options of `rollouts()`. With no `device`, it stays where it was recorded.

    Attributes:
        device: A GPU to deliver it on.
        on_host: Whether to deliver it on the host, also if it was recorded on a GPU.
    """

    lazy: bool
    keys: tuple[Key, ...] | None
    device: torch.device | None
    on_host: bool = False


def _by_env(item: Slot) -> tuple[Arrays, Schema, tuple[int, ...]]:
    """Views of a slot with envs first, as users see it."""
    schema = {key: field for key, field in item.schema.items() if key not in HIDDEN}
    if not item.note.time_major:
        return item.arrays, schema, item.shape
    return {key: item.arrays[key].swapaxes(0, 1) for key in schema}, schema, item.shape[::-1]


def is_quick(items: list[Slot], form: RolloutForm) -> bool:
    """Whether their rollout may be made on an event loop. Lending a slot again copies nothing."""
    new = [item for item in items if not form.lazy or item.cache is None]
    nbytes = sum([array.nbytes for item in new for array in item.arrays.values()])
    return nbytes <= QUICK_BYTES and not (form.device or items[0].note.device)


def rollout_of(items: list[Slot], form: RolloutForm, recycler: Recycler) -> Any:
    lazy = form.lazy and not any(0 in item.shape for item in items)  # A stack needs members.
    if not any(item.note.device for item in items):
        return lent(items) if lazy else copied(items, form, recycler)
    rollout = _from_gpu(items, form)
    stack_dim = int(len(items) == 1 and rollout.ndim == 2)
    return (
        LazyStackedTensorDict(*rollout.unbind(stack_dim), stack_dim=stack_dim) if lazy else rollout
    )


def _from_gpu(items: list[Slot], form: RolloutForm) -> Any:
    """A copy of rollouts whose envs are on a GPU. Keys that were recorded there stay there."""
    blocks, schema, shape = _joinable(items)
    schema = narrow(schema, form.keys, "keys=")
    gpus = [cuda.resolve(item.note.device) for item in items if item.note.device]
    device = torch.device("cpu") if form.on_host else form.device or gpus[0]
    pieces: dict[Key, list[torch.Tensor]] = {key: [] for key in schema}
    with cuda.working_on(gpus[0]):
        for item, block in zip(items, blocks, strict=True):
            shared = item.note.tensors.open() if item.note.tensors else {}
            for key, field in schema.items():
                piece = (
                    shared[key].transpose(0, 1) if key in shared else to_tensor(block[key], field)
                )
                pieces[key].append(piece.to(device))
        leaves = {key: torch.cat(own).contiguous() for key, own in pieces.items()}
    for each in {device, *gpus}:  # The collectors may then use their slots again.
        cuda.settle(each)
    return tensordicts.nest(leaves, shape, device)


def _joinable(items: list[Slot]) -> tuple[Sequence[Arrays], Schema, tuple[int, ...]]:
    """The slots with envs first, and the schema and shape that they have together."""
    blocks, schemas, shapes = zip(*map(_by_env, items), strict=True)
    for schema, shape in zip(schemas[1:], shapes[1:], strict=True):
        if schema != schemas[0] or shape[1:] != shapes[0][1:]:
            raise SchemaError(
                "The collectors' rollouts differ in keys or shapes, so can't be joined."
            )
    return blocks, schemas[0], (sum(shape[0] for shape in shapes), *shapes[0][1:])


def copied(items: list[Slot], form: RolloutForm, recycler: Recycler) -> Any:
    blocks, whole, shape = _joinable(items)
    schema, leaves = narrow(whole, form.keys, "keys="), dict[Key, Any]()
    if form.device and len(shape) == 2 and all(shape):
        for key, field in schema.items():
            if field.nbytes >= _LARGE_ROW and whole.get(following := ("next", *key)) == field:
                sent = [send_frames(b[key], b[following], field, form.device) for b in blocks]
                for name, parts in zip((key, following), zip(*sent, strict=True), strict=True):
                    if name in schema:
                        leaves[name] = torch.cat([frames[index] for frames, index in parts])
                        leaves[name] = leaves[name].reshape(shape + field.shape)
    for key, field in schema.items():
        if key not in leaves:
            array = recycler.empty(shape + field.shape, field.numpy)
            _concatenate([block[key] for block in blocks], array, field)
            if field.variable:
                leaves |= tensordicts.from_objects(key, array, field, form.device)
            else:
                leaves[key] = to_tensor(array, field).to(form.device)
    in_order = {key: leaves[key] for key in schema} | leaves
    rollout = tensordicts.nest(in_order, shape, form.device)
    return tensordicts.set_agent_axes(rollout, agent_groups(schema))


def _concatenate(pieces: list[Array], out: Array, field: Field) -> None:
    """numpy reorders a large key in two thirds of the time if each of its rows is one item."""
    if out.nbytes >= _LARGE_KEY and not field.variable:
        axes, row = out.ndim - len(field.shape), math.prod(field.shape)
        *pieces, out = (
            each.reshape(*each.shape[:axes], row).view(f"V{field.nbytes}")
            for each in (*pieces, out)
        )
    np.concatenate(pieces, out=out)


def send_frames(
    seen: Array, following: Array, field: Field, device: torch.device
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Move `[envs, time]` observations and next observations, with no frame that only repeats.

    An observation usually equals the last step's next one, and a stack of frames along its first
    axis shifts by one. Both are verified byte for byte. Returns, for each of the two arrays, the
    frames on the device and the index that rebuilds it from them.
    """
    envs, length, stack = seen.shape[0], seen.shape[1], field.shape[0]
    seen, following = (each.reshape(envs, length, stack, -1) for each in (seen, following))
    is_new = np.ones((2, envs, length, stack), bool)
    for step in range(length):
        if step:
            is_new[0, :, step] = _differs(seen[:, step], following[:, step - 1])[:, None]
        is_new[1, :, step, :-1] = _differs(following[:, step, :-1], seen[:, step, 1:])[:, None]
    index = is_new.cumsum().reshape(is_new.shape) - 1
    for step in range(length):
        now, after = index[:, :, step]
        if step:
            np.copyto(now, index[1, :, step - 1], where=~is_new[0, :, step])
        np.copyto(after[:, :-1], now[:, 1:], where=~is_new[1, :, step, :-1])
    frames = to_tensor(np.concatenate([seen[is_new[0]], following[is_new[1]]]), field).to(device)
    return [(frames, each) for each in torch.from_numpy(index).to(device)]


def _differs(one: Array, other: Array) -> Array:
    """For each env, whether any byte differs. So NaN equals itself, and -0.0 is not 0.0."""
    return np.array([a.tobytes() != b.tobytes() for a, b in zip(one, other, strict=True)])


def lent(items: list[Slot]) -> Any:
    """A lazy stack over the slots' own memory: of steps, or of envs for several collectors."""
    stack_dim = int(len(items) == 1 and len(items[0].shape) == 2)
    for item in items:
        if item.cache is None:  # Once a slot: building one takes longer than copying would.
            arrays, schema, shape = _by_env(item)
            arrays = {key: np.require(arrays[key], requirements="W") for key in schema}
            members = tensordicts.from_arrays(arrays, schema, shape).unbind(stack_dim)
            item.cache = LazyStackedTensorDict(*members, stack_dim=stack_dim).lock_()
    if len(items) == 1:
        return items[0].cache
    return LazyStackedTensorDict(*itertools.chain(*(item.cache.tensordicts for item in items)))
