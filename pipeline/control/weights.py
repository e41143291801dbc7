"""Checking the weights that a learner gives, and publishing them."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from headrace.actors.policy.spec import TiedWeight
from headrace.actors.policy.weights import Fields, WeightStore
from headrace.storage.errors import MissingKeyError, OptionError, SchemaError, missing_key
from headrace.storage.schema import Array, Field
from headrace.storage.shm.mutex import BusyError
from headrace.storage.tensors import to_array, to_tensor
from headrace.storage.threads import in_thread

_INLINE_BYTES = 16 << 20
# The levels that torch.compile, DataParallel, DDP, FSDP and activation checkpointing add to a name.
_WRAPPERS = ("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
# A state dict's entries that are no tensors, and the counter of an AveragedModel.
_NO_WEIGHTS = ("__batch_size", "__device", "_extra_state", "n_averaged")


def checked(weights: Any, fields: Fields, *, saved: bool = False) -> dict[str, Array]:
    """A module's or a state dict's tensors, as arrays that fit the policy, under all their names.

    Tied names must agree. Of `saved` weights the last one counts, as in `load_state_dict`.
    """
    given = _state_dict(weights, fields)
    arrays: dict[str, Array] = {}
    for name, value in zip(_own_names(list(given), fields), given.values(), strict=True):
        field = fields[name]
        array = _array(name, value, field)
        for alias in field.names if isinstance(field, TiedWeight) else (name,):
            earlier, arrays[alias] = arrays.get(alias), array
            if not (saved or earlier is None or _same(earlier, array)):
                raise SchemaError(
                    f"The update has two values for the weight {name!r}, which is one tensor in "
                    f"the policy, named {getattr(field, 'names', name)}. Give one of them, or tie "
                    "them in the learner's module too. Nothing was updated."
                )
    return arrays


def _state_dict(weights: Any, fields: Fields) -> dict[Any, Any]:
    given = weights
    if not isinstance(weights, Mapping) and hasattr(weights, "state_dict"):
        given = weights.state_dict()
    if not isinstance(given, Mapping):
        raise OptionError(f"The weights must be a module or a state dict, not {weights!r:.80}.")
    if hasattr(given, "flatten_keys"):  # A TensorDict.
        given = given.flatten_keys(".")
    return {
        name: value
        for name, value in given.items()
        if name in fields or not str(name).endswith(_NO_WEIGHTS)
    }


def _own_names(names: list[Any], fields: Fields) -> list[str]:
    """The policy's names for the weights, whichever side's module is wrapped."""
    if names and not fields:
        raise MissingKeyError(
            f"The update has the key {names[0]!r}, but the policy has no weights. Pass the "
            "module itself as policy=, not a function or method that calls it."
        )
    inner = names
    while not fields.keys() >= set(inner):
        outermost = [str(name).partition(".") for name in inner]
        if not all(level in _WRAPPERS for level, _, _ in outermost):
            break
        inner = [rest for _, _, rest in outermost]
    else:
        return inner
    matches = defaultdict[str, list[str]](list)
    for own in fields:
        matches[_unwrapped(own)].append(own)
    for name in names:
        if name not in fields and len(matches[_unwrapped(name)]) != 1:
            raise missing_key(name, "The update, to be loaded into the policy,", fields)
    return [name if name in fields else matches[_unwrapped(name)][0] for name in names]


def _unwrapped(name: object) -> str:
    return ".".join(level for level in str(name).split(".") if level not in _WRAPPERS)


def _array(name: str, value: Any, field: Field) -> Array:
    try:
        tensor = value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError):
        raise SchemaError(f"The weight {name!r} must be a tensor, not {value!r:.80}.") from None
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor) or hasattr(tensor, "full_tensor"):
        raise SchemaError(
            f"The weight {name!r} has no values here: it is lazy, sharded or on the meta device. "
            "Call a lazy module once first, and gather a sharded one. Nothing was updated."
        )
    dtype = getattr(torch, field.dtype)
    if tensor.shape != field.shape or not (
        tensor.dtype == dtype or torch.can_cast(tensor.dtype, dtype)
    ):
        raise SchemaError(
            f"The weight {name!r} is {str(tensor.dtype).removeprefix('torch.')} "
            f"{list(tensor.shape)}, but the policy's is {field}. Nothing was updated."
        )
    if tensor.dtype == dtype:
        return to_array(tensor)
    cast = tensor.detach().to(dtype)
    rounds = dtype.is_floating_point or dtype.is_complex
    if (cast.isinf() != tensor.isinf() if rounds else cast != tensor).any():
        raise SchemaError(
            f"The weight {name!r} has values that the policy's {field.dtype} can't hold. Nothing "
            "was updated."
        )
    return to_array(cast)


def _same(one: Array, other: Array) -> bool:
    """Without reading them, if they are the same memory."""
    if one.__array_interface__ == other.__array_interface__:
        return True
    return np.array_equal(one, other, equal_nan=True)


def as_tensors(arrays: Mapping[str, Array], fields: Fields) -> dict[str, torch.Tensor]:
    """They share the arrays' memory, except where that is read-only, as through Ray."""
    return {n: to_tensor(np.require(a, requirements="W"), fields[n]) for n, a in arrays.items()}


async def publish(home: WeightStore, weights: Any) -> int:
    """It reads the weights before it awaits, or another task's optimizer step could tear them."""
    arrays = checked(weights, home.fields)
    if sum(field.nbytes for field in home.fields.values()) <= _INLINE_BYTES:  # All are copied.
        with contextlib.suppress(BusyError):
            return home.publish(arrays, wait=False)
    copies = {name: array.copy() for name, array in arrays.items()}  # The caller may be cancelled.
    return await in_thread(lambda: home.publish(copies, wait=True))
