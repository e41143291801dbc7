"""What a policy keeps in Python, which would stand still in its export."""

import inspect
import random
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_DEPTH = 3  # Levels of containers and objects that are looked into, from a module or a function.
_LIBRARIES = ("torch", "tensordict", "torchrl", "logging", "headrace")


def snapshot(policy: Any) -> dict[str, object]:
    """The numbers and random generators that the policy can reach, by name."""
    generators = {"random": random.getstate(), "numpy.random": repr(np.random.get_state())}
    return dict(_walk("policy", policy, _DEPTH, set())) | generators


def _walk(name: str, value: Any, depth: int, seen: set[int]) -> Iterator[tuple[str, object]]:
    if isinstance(value, int | float | np.number):
        yield name, repr(value)
    elif isinstance(value, np.ndarray):
        yield name, hash(value.tobytes())
    elif isinstance(value, np.random.Generator):
        yield name, repr(value.bit_generator.state)
    elif isinstance(value, np.random.RandomState):
        yield name, repr(value.get_state())
    elif type(value) is random.Random:
        yield name, value.getstate()
    elif id(value) not in seen and not isinstance(value, torch.Tensor | ModuleType | type):
        seen.add(id(value))
        depth = _DEPTH if isinstance(value, torch.nn.Module) else depth - 1
        for inner_name, inner in _parts(name, value) if depth >= 0 else ():
            yield from _walk(inner_name, inner, depth, seen)


def _parts(name: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"{name}[{key!r}]", inner) for key, inner in list(items)]
    if isinstance(value, MethodType):
        return [(name, value.__self__), (name, value.__func__)]
    is_library = str(getattr(value, "__module__", "")).partition(".")[0] in _LIBRARIES
    if isinstance(value, FunctionType):
        used = inspect.getclosurevars(value)
        return [] if is_library else [*used.nonlocals.items(), *used.globals.items()]
    parts = dict(getattr(value, "__dict__", {}))
    if isinstance(value, torch.nn.Module):
        parts |= dict(value.named_children()) | {"forward": type(value).forward}
        parts.pop("_modules")
    elif is_library:
        return []
    return [(f"{name}.{key}", inner) for key, inner in parts.items()]
