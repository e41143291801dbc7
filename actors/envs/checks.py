"""Checks of what envs return and are given, with errors that say who has to mend what.

Shapes and types are checked as each value is copied, by `spaces.exact`. The form of a result is
checked here at each call, and the values once a rollout.
"""

import logging
import math
import threading
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from headrace.actors.envs.spaces import Shape, exact
from headrace.storage.errors import SchemaError, key_name
from headrace.storage.schema import Array, Arrays, Key

_OLD_API = (
    "That is the old Gym interface. Update the env, or wrap it with Shimmy's GymV21Compatibility."
)
_BOOL = np.dtype(bool)

_log = logging.getLogger("headrace")
_telling = threading.Lock()


class Warnings:
    """What is suspect but may be meant. Each cause is told once in a pipeline.

    A copy in another process has no way to the user's log, so it holds its messages for `take`.
    """

    def __init__(self, holds: bool = False) -> None:
        self._told: set[Hashable] = set()
        self._held: dict[Hashable, str] | None = {} if holds else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Warnings, (True,)

    def once(self, cause: Hashable, message: str) -> None:
        with _telling:
            if cause in self._told:
                return
            self._told.add(cause)
        if self._held is None:
            _log.warning("%s", message)
        else:
            self._held[cause] = message

    def take(self) -> dict[Hashable, str]:
        taken = dict(self._held or {})
        if self._held:
            self._held.clear()
        return taken


def checked_reset(result: Any) -> tuple[Any, Any]:
    if isinstance(result, (tuple, list)) and len(result) == 2:
        seen, info = result
        if type(info) is dict or info is None or isinstance(info, Mapping | list):
            return seen, info
    raise SchemaError(
        f"The env's reset() returned {result!r:.80}, but must return (observation, info). "
        + _OLD_API
    )


def checked_step(result: Any) -> tuple[Any, Any, Any, Any, Any]:
    is_sequence = isinstance(result, (tuple, list))
    if is_sequence and len(result) == 5:
        info = result[4]
        if type(info) is dict or info is None or isinstance(info, Mapping | list):
            return result  # type: ignore[no-any-return]
    raise SchemaError(
        "The env's step() must return 5 values: (observation, reward, terminated, truncated, "
        f"info), of which info is a dict. It returned {result!r:.120}. "
        + (_OLD_API if is_sequence and len(result) == 4 else "")
    )


def checked_flag(value: Any, key: Key) -> bool:
    """One env's `terminated` or `truncated`, which may be a number or an array of one."""
    if type(value) is bool or type(value) is np.bool_:
        return bool(value)
    return bool(exact(value, (1,) if np.shape(value) else (), _BOOL, key, "The env").item())


def checked_flags(values: Any, count: int, key: Key) -> Array:
    """A batch's `terminated` or `truncated`, which may be a column."""
    if type(values) is np.ndarray and values.dtype is _BOOL and values.shape == (count,):
        return values
    shape = (count, 1) if np.ndim(values) == 2 else (count,)
    return exact(values, shape, _BOOL, key, "The env").reshape(count).astype(bool)


def check_finite(rows: Arrays, kept: Any, keys: Iterable[Key]) -> None:
    """Refuse NaN and infinite values under `keys`, in the rows that `kept` marks."""
    for key in keys:
        array = rows[key]
        if array.dtype == object and len(values := array[kept]) and not isinstance(values[0], str):
            check_finite({key: np.concatenate(list(values))}, ..., [key])
        if array.dtype.kind != "f":
            continue
        with np.errstate(over="ignore", invalid="ignore"):
            if math.isfinite(np.vdot(array, array)):  # The quickest pass that numpy has.
                continue
        if len(odd := array[kept][~np.isfinite(array[kept])]):
            raise SchemaError(
                f"The env gave {odd[0]} for {key_name(key)}, or a number too large for "
                f"{array.dtype}. Mend the env, or wrap it to replace such values. To store them, "
                "pass recording=hr.Recording(allow_nan=True)."
            )


def check_actions(action: Shape, actions: Arrays, kept: Any = ...) -> None:
    """Refuse discrete actions outside their space, in the rows that `kept` marks."""
    for key, space in action.leaves.items():
        suspect = _stray_action(key, space, actions[key])
        if suspect and (stray := _stray_action(key, space, actions[key][kept])):
            raise SchemaError(stray)


def _stray_action(key: Key, space: Any, chosen: Array) -> str | None:
    first: Any
    last: Any
    if isinstance(space, spaces.Box) or not chosen.size:
        return None
    if isinstance(space, spaces.MultiBinary):
        first, last = 0, 1
    else:
        choices = space.n if isinstance(space, spaces.Discrete) else space.nvec
        first, last = space.start, space.start + (choices - 1)
    if not (outside := (chosen < first) | (chosen > last)).any():
        return None
    return (
        f"The policy gave {chosen[outside].flat[0]} for {key_name(key)}, which is outside the "
        f"action space {space}. Give the policy one output for each choice."
    )
