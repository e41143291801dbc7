"""Keeping what was set on an env that is copied by calling its constructor again.

Gymnasium's `EzPickle` does that for MuJoCo, Box2D, ALE and many of PettingZoo's envs, and so would
lose `env.unwrapped.gravity = 0`. What differs from a newly built env travels beside the copy.
"""

import contextlib
import copy
import io
import logging
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.utils import EzPickle

Changes = list[tuple[Any, dict[str, Any]]]
"""Objects with the attributes to set on them. Copying the list with an env keeps the two joined."""

_VALUES = (type(None), bool, int, float, complex, str, bytes, range, np.generic, gym.Space)

_log = logging.getLogger("headrace")


class _Finder(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the objects that pickling would rebuild, also those that a factory closes over."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.found: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, EzPickle):
            self.found.append(value)
        return super().reducer_override(value)


def changes_in(value: Any) -> Changes:
    finder, changes = _Finder(), Changes()
    with contextlib.suppress(Exception):  # Whoever copies it reports what can't be.
        finder.dump(value)
    for each in finder.found:
        with contextlib.suppress(Exception):  # Or what can't be built again.
            changes.append((each, _changed(each)))
    return changes


def apply(changes: Changes) -> None:
    for target, attributes in changes:
        for name, value in attributes.items():
            old = vars(target).get(name)
            if type(old) is type(value) is np.ndarray and old.base is not None:
                old[...] = value  # It may be a view of the simulator's own memory.
            else:
                target.__dict__[name] = value


def _changed(original: Any) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:

        def rebuilt() -> dict[str, Any]:
            new = copy.copy(original)
            stack.callback(getattr(new, "close", bool))
            return {name: _pickled(value) for name, value in vars(new).items()}

        new, own = rebuilt(), vars(original)
        names = [name for name, value in own.items() if _pickled(value) != new.get(name, b"")]
        if names:  # What two new envs don't share is each one's own, such as a port.
            other = rebuilt()
            names = [name for name in names if new.get(name) == other.get(name)]
    carried = {
        name: own[name]
        for name in names
        if _is_data(own[name]) or (name not in new and _pickled(own[name]))
    }
    if lost := [name for name in names if name not in carried and name != "_np_random"]:
        _log.warning(
            "Copies of %s are built anew from its constructor's arguments, so they lack what has "
            "changed since in %s. If that matters, pass a factory that builds and changes the env.",
            type(original).__name__,
            ", ".join(map(repr, lost)),
        )
    return carried


def _pickled(value: Any) -> bytes | None:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception:
        return None


def _is_data(value: Any) -> bool:
    """Whether it can't refer to a simulator, so that it is safe to put in another env."""
    if isinstance(value, dict):
        return all(map(_is_data, value.values()))
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_data, value))
    if isinstance(value, np.ndarray):
        return bool(value.dtype != object)
    return isinstance(value, (*_VALUES, gym.envs.registration.EnvSpec))
