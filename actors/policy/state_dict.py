"""A user's module or state dict as the fields and arrays of a weight store, and back."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from headrace.actors.policy import attributes
from headrace.actors.policy.weights import (
    ATTRIBUTES,
    ATTRIBUTES_FIELD,
    PlainAttributes,
    WeightFields,
)
from headrace.storage.errors import MissingKeyError, OptionError, SchemaError, missing_key
from headrace.storage.schema import Array, Field
from headrace.storage.tensors import field_of, to_array, to_tensor

# A state dict's entries that are no tensors, and the counter of an AveragedModel.
_NO_WEIGHTS = ("__batch_size", "__device", "_extra_state", "n_averaged", ATTRIBUTES)


@dataclass(frozen=True)
class TiedWeight(Field):
    """An entry of a state dict that has several `names`."""

    names: tuple[str, ...]


def weights_of(module: Any) -> WeightFields:
    return fields_of(module.state_dict() if hasattr(module, "state_dict") else {})


def fields_of(state: Mapping[str, Any]) -> WeightFields:
    """The tensors of a state dict. Names of the same numbers, as of a shared layer, are tied."""
    fields, names = WeightFields(), defaultdict[object, list[str]](list)
    for name, value in state.items():
        if name != ATTRIBUTES and torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value):
            fields[name] = field = field_of((name,), value, 0)
            names[value.data_ptr() or name, field, value.stride()].append(name)
    for tied in names.values():
        if len(tied) > 1:
            first = fields[tied[0]]
            fields.update(dict.fromkeys(tied, TiedWeight(first.shape, first.dtype, tuple(tied))))
    return fields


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
    return arrays | changed_attributes(weights, fields)


def changed_attributes(weights: Any, fields: WeightFields) -> dict[str, Array]:
    """Those of a module, or of a state dict that Headrace has saved."""
    if isinstance(weights, torch.nn.Module) and fields.attributes.texts:
        return {ATTRIBUTES: attributes.changes(weights, fields.attributes)}
    if type(weights) is dict and ATTRIBUTES in weights:
        return {ATTRIBUTES: _array(ATTRIBUTES, weights[ATTRIBUTES], ATTRIBUTES_FIELD)}
    return {}


def snapshot(weights: Any) -> tuple[dict[str, torch.Tensor], WeightFields]:
    """A copy of a module's or a state dict's tensors on the host, and what they are."""
    given = {n: _tensor(n, value) for n, value in state_dict_of(weights, WeightFields()).items()}
    fields, copies = fields_of(given), dict[str, torch.Tensor]()
    fields.attributes = PlainAttributes(attributes.texts_of(weights))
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
        if not all(level in attributes.WRAPPERS for level, _, _ in outermost):
            break
        inner = [rest for _, _, rest in outermost]
    else:
        return inner
    matches = defaultdict[str, list[str]](list)
    for own in fields:
        matches[attributes.unwrapped(own)].append(own)
    for name in names:
        if name not in fields and len(matches[attributes.unwrapped(name)]) != 1:
            raise missing_key(name, "The update, to be loaded into the policy,", fields)
    return [name if name in fields else matches[attributes.unwrapped(name)][0] for name in names]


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
    return {
        n: to_tensor(np.require(a, requirements="W"), fields.get(n, ATTRIBUTES_FIELD))
        for n, a in arrays.items()
    }


def loader(module: Any, fields: WeightFields) -> Callable[[Mapping[str, Array]], None]:
    """Check that the module has just these weights. Returns what copies them into it."""
    own = fields_of(module.state_dict())
    try:
        names = dict(zip(fields, _own_names(list(fields), own), strict=True))
    except MissingKeyError:
        lacking = [name for name in fields if name not in own]
        raise MissingKeyError(
            f"The module lacks published weights, such as {lacking[:3]}. Its own begin with "
            f"{list(own)[:3]}. Pull into the kind of module that update_policy() was given. "
            "Nothing was loaded."
        ) from None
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
        if ATTRIBUTES in arrays:
            attributes.apply(module, arrays[ATTRIBUTES])

    return load
