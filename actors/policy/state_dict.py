"""A user's module or state dict as the fields and arrays of a weight store, and back."""

import argparse
import enum
import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from headrace.actors.policy.weights import WeightFields
from headrace.storage.errors import MissingKeyError, OptionError, SchemaError, missing_key
from headrace.storage.schema import Array, Field
from headrace.storage.tensors import field_of, to_array, to_tensor

# The levels that torch.compile, DataParallel, DDP, FSDP and activation checkpointing add to a name.
_WRAPPERS = ("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
# A state dict's entries that are no tensors, and the counter of an AveragedModel.
_NO_WEIGHTS = ("__batch_size", "__device", "_extra_state", "n_averaged")
_MODULES_OWN = frozenset(vars(torch.nn.Module()))
_LIBRARIES = ("torch.", "tensordict.", "torchrl.")  # Their private attributes are only caches.
_LARGEST_ATTRIBUTE = 4096  # Numbers. Comparing a larger table at each update would cost too much.


@dataclass(frozen=True)
class TiedWeight(Field):
    """An entry of a state dict that has several `names`."""

    names: tuple[str, ...]


def weights_of(module: Any) -> WeightFields:
    """The tensors of a module's state dict, and its other attributes."""
    fields = fields_of(module.state_dict() if hasattr(module, "state_dict") else {})
    fields.attributes = attributes_of(module)
    return fields


def fields_of(state: Mapping[str, Any]) -> WeightFields:
    """The tensors of a state dict. Names of the same numbers, as of a shared layer, are tied."""
    fields, names = WeightFields(), defaultdict[object, list[str]](list)
    for name, value in state.items():
        if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
            fields[name] = field = field_of((name,), value, 0)
            names[value.data_ptr() or name, field, value.stride()].append(name)
    for tied in names.values():
        if len(tied) > 1:
            first = fields[tied[0]]
            fields.update(dict.fromkeys(tied, TiedWeight(first.shape, first.dtype, tuple(tied))))
    return fields


def attributes_of(module: Any) -> dict[str, str]:
    """A text for each plain value of a module that its state dict lacks, such as an epsilon."""
    texts = {}
    for prefix, part in module.named_modules() if isinstance(module, torch.nn.Module) else ():
        values = {name: value for name, value in vars(part).items() if name not in _MODULES_OWN}
        values |= {name: part._buffers.get(name) for name in part._non_persistent_buffers_set}
        if part._forward_pre_hooks:  # Pruning and weight_norm compute a weight before each call.
            values = {name: value for name, value in values.items() if not torch.is_tensor(value)}
        is_librarys = type(part).__module__.startswith(_LIBRARIES)
        for name, value in values.items():
            if not (is_librarys and name.startswith("_")) and (text := _text_of(value)):
                texts[_unwrapped(f"{prefix}.{name}" if prefix else name)] = text
    return texts


def _text_of(value: Any) -> str | None:
    """Equal for equal values. None for anything but numbers, text, and small groups of those."""
    if isinstance(value, int | float | np.number | np.bool_):
        return repr(float(value))
    if value is None or isinstance(value, str | enum.Enum):
        return repr(value)
    if isinstance(value, argparse.Namespace | SimpleNamespace) or is_dataclass(value):
        value = dict(getattr(value, "__dict__", {}))
    if isinstance(value, list | tuple | dict) and len(value) <= _LARGEST_ATTRIBUTE:
        items = value.items() if isinstance(value, dict) else value
        texts = [_text_of(item) or "..." for item in items if not isinstance(item, list | dict)]
        return f"[{', '.join(texts)}]"
    if type(value) is torch.Tensor and value.grad_fn is None and not value.is_meta:
        small = value.layout == torch.strided and value.numel() <= _LARGEST_ATTRIBUTE
        value = value.detach().float().numpy(force=True) if small else None
    if isinstance(value, np.ndarray) and value.size <= _LARGEST_ATTRIBUTE:
        digest = hashlib.sha1(value.tobytes(), usedforsecurity=False).hexdigest()[:8]
        return repr(value.item()) if value.size == 1 else f"an array with the hash {digest}"
    return None


def check_attributes(attributes: Mapping[str, str], fields: WeightFields) -> None:
    """Only a state dict travels, so a change to anything else would be lost in silence."""
    for name, now in attributes.items():
        if (before := fields.attributes.get(name, now)) != now:
            raise SchemaError(
                f"The module's attribute {name!r} is {now:.80}, but the policy's is {before:.80}, "
                "and only the state dict is published. Keep it in a persistent buffer. If acting "
                "doesn't depend on it, pass module.state_dict(). Nothing was updated."
            )


def checked(weights: Any, fields: WeightFields, *, saved: bool = False) -> dict[str, Array]:
    """A module's or a state dict's tensors, as arrays that fit the policy, under all their names.

    Tied names must agree. Of `saved` weights the last one counts, as in `load_state_dict`.
    """
    given = state_dict_of(weights, fields)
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
    if fields.attributes:
        check_attributes(attributes_of(weights), fields)
    return arrays


def snapshot(weights: Any) -> tuple[dict[str, torch.Tensor], WeightFields]:
    """A copy of a module's or a state dict's tensors on the host, and what they are."""
    given = {n: _tensor(n, value) for n, value in state_dict_of(weights, WeightFields()).items()}
    fields, copies = fields_of(given), dict[str, torch.Tensor]()
    fields.attributes = attributes_of(weights)
    for name, tensor in given.items():
        first = getattr(fields[name], "names", [name])[0]
        copies[name] = copies[first] if first != name else tensor.detach().to("cpu", copy=True)
    return copies, fields


def state_dict_of(weights: Any, fields: WeightFields) -> dict[Any, Any]:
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


def _own_names(names: list[Any], fields: WeightFields) -> list[str]:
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


def _tensor(name: str, value: Any) -> torch.Tensor:
    try:
        tensor = value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError):
        raise SchemaError(f"The weight {name!r} must be a tensor, not {value!r:.80}.") from None
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor) or hasattr(tensor, "full_tensor"):
        raise SchemaError(
            f"The weight {name!r} has no values here: it is lazy, sharded or on the meta device. "
            "Call a lazy module once first, and gather a sharded one. Nothing was updated."
        )
    return tensor


def _array(name: str, value: Any, field: Field) -> Array:
    tensor, dtype = _tensor(name, value), getattr(torch, field.dtype)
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


def as_tensors(arrays: Mapping[str, Array], fields: WeightFields) -> dict[str, torch.Tensor]:
    """They share the arrays' memory, except where that is read-only, as through Ray."""
    return {n: to_tensor(np.require(a, requirements="W"), fields[n]) for n, a in arrays.items()}


def loader(module: Any, fields: WeightFields) -> Callable[[Mapping[str, Array]], None]:
    """Check that the module has just these weights. Returns what copies them into it."""
    own = fields_of(module.state_dict())
    names = dict(zip(fields, _own_names(list(fields), own), strict=True))
    given = {alias for name in names.values() for alias in getattr(own[name], "names", [name])}
    if absent := [name for name in state_dict_of(module, own) if name not in given]:
        raise missing_key(absent[0], "The module", fields)
    state = module.state_dict()
    for name, own_name in names.items():
        if fields[name].shape != own[own_name].shape or state[own_name].is_meta:
            raise SchemaError(
                f"The weight {name!r} is {fields[name]}, but the module's is {own[own_name]} on "
                f"{state[own_name].device}. Nothing was loaded."
            )

    def load(arrays: Mapping[str, Array]) -> None:
        if unset := names.keys() - arrays.keys():
            raise SchemaError(
                f"The weight {min(unset)!r} has never been published: a policy_factory made it. "
                "Call update_policy with a whole module first."
            )
        for name, own_name in names.items():
            state[own_name].copy_(as_tensors({name: arrays[name]}, fields)[name])

    return load
