"""What a policy keeps in Python, which would stand still in its export."""

import contextlib
import functools
import inspect
import itertools
import random
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_DEPTH = 3  # Levels of containers and objects that are looked into, from a module or a function.
_LIBRARIES = ("torch", "tensordict", "torchrl", "logging", "builtins", "headrace")


def snapshot(policy: Any) -> dict[str, list[object]]:
    """The numbers and random generators that the policy can reach, by name. Some share one."""
    found: dict[str, list[object]] = {}
    for name, state in _walk("policy", policy, _DEPTH, set()):
        found.setdefault(name, []).append(state)
    return found | {"random": [random.getstate()], "numpy.random": [repr(np.random.get_state())]}


def _walk(name: str, value: Any, depth: int, seen: set[int]) -> Iterator[tuple[str, object]]:
    if isinstance(value, int | float | np.number | itertools.count):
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
    if isinstance(value, dict | list | tuple | deque):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"{name}[{key!r}]", inner) for key, inner in list(items)]
    if isinstance(value, MethodType):
        return [(name, value.__self__), (name, value.__func__)]
    if isinstance(value, functools.partial):
        return [(name, value.func), (f"{name}.args", value.args), *value.keywords.items()]
    if isinstance(value, FunctionType):
        return [] if _is_library(value) else list(_variables(value))
    if _is_library(value) and not isinstance(value, torch.nn.Module):
        return []
    parts: dict[str, Any] = {}
    for kind in reversed(type(value).__mro__):
        parts |= {} if _is_library(kind) else vars(kind)
    parts |= getattr(value, "__dict__", {})
    if isinstance(value, torch.nn.Module):
        parts |= parts.pop("_modules")
    return [(f"{name}.{key}", inner) for key, inner in parts.items()]


def _is_library(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] in _LIBRARIES


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """What a function can use besides the arguments that it is given."""
    for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
        yield name, parameter.default
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is yet to be assigned.
            yield name, cell.cell_contents
    names = _names(function.__code__)
    for name in names & function.__globals__.keys():
        yield name, (value := function.__globals__[name])
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] not in _LIBRARIES:
            yield from ((f"{name}.{key}", vars(value)[key]) for key in names & vars(value).keys())


def _names(code: CodeType) -> set[str]:
    """The globals and attributes that it names, also in its comprehensions and inner functions."""
    inner = [_names(each) for each in code.co_consts if isinstance(each, CodeType)]
    return set(code.co_names).union(*inner)
