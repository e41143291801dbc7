"""What a module keeps outside its state dict, such as an epsilon in a plain attribute.

A version must act as the module that was published. So numbers and text that differ from the first
policy's travel with the weights. A change to any other attribute that acting reads is refused.
Only the user's own classes count, as those of libraries keep their workings in such attributes.
"""

import argparse
import contextlib
import dataclasses
import enum
import hashlib
import json
import weakref
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from headrace.actors.policy.weights import ATTRIBUTES_FIELD, PlainAttributes
from headrace.storage.errors import SchemaError
from headrace.storage.schema import Array

# The levels that torch.compile, DataParallel, DDP, FSDP and activation checkpointing add to a name.
WRAPPERS = ("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")

_MODULES_OWN = frozenset(vars(torch.nn.Module()))
_LIBRARIES = ("torch.", "tensordict.", "torchrl.")
_LARGEST = 4096  # Numbers. Comparing a larger table at each update would cost too much.

# For each module that has been given other values: those that it had before.
_originals = weakref.WeakKeyDictionary[torch.nn.Module, dict[str, Any]]()


def unwrapped(name: object) -> str:
    return ".".join(level for level in str(name).split(".") if level not in WRAPPERS)


def _parts(module: Any) -> Iterator[tuple[str, torch.nn.Module]]:
    """The module's parts of the user's classes, each with the prefix of its attributes' names."""
    for name, part in module.named_modules() if isinstance(module, torch.nn.Module) else ():
        if not type(part).__module__.startswith(_LIBRARIES):
            yield f"{prefix}." if (prefix := unwrapped(name)) else "", part


def _own(part: torch.nn.Module) -> dict[str, Any]:
    """A part's attributes, with the numbers and text that its classes give as defaults."""
    own: dict[str, Any] = {}
    for kind in reversed(type(part).__mro__):
        if not kind.__module__.startswith(_LIBRARIES):
            own |= {n: v for n, v in vars(kind).items() if _travels(v) and not n.startswith("__")}
    return own | {name: value for name, value in vars(part).items() if name not in _MODULES_OWN}


def _values(module: Any) -> dict[str, Any]:
    values = {}
    for prefix, part in _parts(module):
        buffers = {name: part._buffers.get(name) for name in part._non_persistent_buffers_set}
        computes = bool(part._forward_pre_hooks)  # As pruning computes a weight before each call.
        for name, value in (_own(part) | buffers).items():
            if not (computes and torch.is_tensor(value)):
                values[prefix + name] = value.item() if isinstance(value, np.generic) else value
    return values


def _travels(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def _text(value: Any, room: int = _LARGEST) -> str:
    """Equal for equal numbers, text, and small groups of those. Of all else, it gives the type."""
    if _travels(value) or isinstance(value, enum.Enum | np.generic):
        return repr(value)
    if isinstance(value, argparse.Namespace | SimpleNamespace) or dataclasses.is_dataclass(value):
        value = dict(getattr(value, "__dict__", {}))
    if isinstance(value, list | tuple | dict) and len(value) <= room:
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return f"[{', '.join(_text(item, room // (len(value) + 1)) for item in items)}]"
    is_dense = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_meta
    if is_dense and value.numel() <= _LARGEST:
        value = value.detach().float().numpy(force=True)
    if isinstance(value, np.ndarray) and value.size <= _LARGEST:
        digest = hashlib.sha1(value.tobytes(), usedforsecurity=False).hexdigest()[:8]
        return repr(value.item()) if value.size == 1 else f"an array with the hash {digest}"
    return f"a {type(value).__name__}"


def texts_of(module: Any) -> dict[str, str]:
    return {name: _text(value) for name, value in _values(module).items()}


@contextlib.contextmanager
def noting_reads(module: Any) -> Iterator[set[str]]:
    """Gives the names of the attributes that are read within the block."""
    reads, parts = set[str](), [(prefix, part, type(part)) for prefix, part in _parts(module)]

    def noting(prefix: str, kind: Any) -> type:
        def read(self: Any, name: str) -> Any:
            reads.add(prefix + name)
            return kind.__getattribute__(self, name)

        return type(kind.__name__, (kind,), {"__getattribute__": read})

    try:
        for prefix, part, kind in parts:
            if not isinstance(part, torch.nn.modules.lazy.LazyModuleMixin):  # It changes its class.
                part.__class__ = noting(prefix, kind)
        yield reads
    finally:
        for _, part, kind in parts:
            if type(part).__bases__ == (kind,):
                part.__class__ = kind


def changes(module: Any, first: PlainAttributes) -> Array:
    """The module's numbers and text that differ from the first policy's, as bytes."""
    changed = {}
    for name, value in _values(module).items():
        travels = first.travel and _travels(value)
        if name not in first.texts or not (travels or name in first.read):
            continue
        if (now := _text(value)) == first.texts[name]:
            continue
        if travels:
            changed[name] = value
        else:
            raise SchemaError(
                f"The module's attribute {name!r} is {now:.80}, but the policy's is "
                f"{first.texts[name]:.80}, and such a change can't be published. Keep it in a "
                "persistent buffer, or pass module.state_dict() to leave it as it is. Nothing was "
                "updated."
            )
    if len(encoded := json.dumps(changed).encode()) > ATTRIBUTES_FIELD.nbytes:
        raise SchemaError(
            f"The module's changed attributes, such as {next(iter(changed))!r}, take over "
            f"{ATTRIBUTES_FIELD.nbytes:,} bytes. Pass module.state_dict(). Nothing was updated."
        )
    return np.frombuffer(bytearray(encoded.ljust(ATTRIBUTES_FIELD.nbytes)), np.uint8)


def apply(module: Any, encoded: Array) -> None:
    """Give the module these `changes`, in place of any that it was given before."""
    try:
        changed = json.loads(encoded.tobytes())
    except ValueError:  # A publisher is writing them. The store will have them loaded again.
        return
    for prefix, part in _parts(module) if changed or module in _originals else ():
        originals = _originals.setdefault(module, {})
        for name in _own(part):
            if (whole := prefix + name) in changed:
                originals.setdefault(whole, getattr(part, name))
                setattr(part, name, changed[whole])
            elif whole in originals:
                setattr(part, name, originals.pop(whole))
