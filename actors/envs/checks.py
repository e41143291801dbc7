"""Common mistakes of envs and policies, each named for what it is and who made it."""

import inspect
import logging
import threading
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from headrace.actors.envs.layers import layers
from headrace.actors.envs.spaces import Shape
from headrace.storage.errors import SchemaError, key_name
from headrace.storage.schema import Array, Arrays, Key

_OLD_API = (
    "That is the old Gym interface. Update the env, or wrap it with Shimmy's GymV21Compatibility."
)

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

    def __contains__(self, cause: Hashable) -> bool:
        return cause in self._told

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


def first_reset(env: Any, **arguments: Any) -> tuple[Any, Any]:
    try:
        return checked_reset(env.reset(**arguments))
    except TypeError as error:
        for layer in layers(env):
            code = getattr(inspect.unwrap(layer.reset), "__code__", None)
            if (
                code
                and not code.co_flags & inspect.CO_VARKEYWORDS
                and "seed" not in code.co_varnames
            ):
                raise SchemaError(
                    f"{type(layer).__name__}.reset() takes no seed ({error}). It must be "
                    f"reset(self, *, seed=None, options=None). {_OLD_API}"
                ) from error
        raise


def checked_reset(result: Any) -> tuple[Any, Any]:
    if isinstance(result, (tuple, list)) and len(result) == 2:
        seen, info = result
        if type(info) is dict or info is None or isinstance(info, Mapping | list):
            return seen, info
    raise SchemaError(
        f"The env's reset() returned {result!r:.80}, but must return (observation, info). "
        + _OLD_API
    )


def explain_step(error: Exception, action: Shape, actions: Arrays) -> None:
    """Raise a better error for one from a step, if a restart would only repeat it."""
    # Python's own words are all there is to go by, as a wrapper may have done the unpacking.
    if isinstance(error, ValueError) and "values to unpack (expected 5" in str(error):
        raise SchemaError(
            "The env's step() must return 5 values: (observation, reward, terminated, truncated, "
            f"info), but there were {error}. {_OLD_API if 'got 4' in str(error) else ''}"
        ) from error
    for key, space in action.leaves.items():
        if stray := _stray_action(key, space, actions[key]):
            raise SchemaError(f"{stray} The env raised {error!r:.200}.") from error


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
    if chosen.min() >= np.max(first) and chosen.max() <= np.min(last):  # Quick, and usual.
        return None
    if not (outside := (chosen < first) | (chosen > last)).any():
        return None
    return (
        f"The policy gave {chosen[outside].flat[0]} for {key_name(key)}, which is outside the "
        f"action space {space}. Give the policy one output for each choice."
    )


def warn_of_values(
    tape: Arrays, kept: Array, from_env: list[Key], action: Shape, warnings: Warnings
) -> None:
    """Look over a rollout's real rows. Once a rollout costs far less than once a step."""
    for key in from_env:
        array = tape[key]
        suspect = array.dtype.kind == "f" and "NaN" not in warnings and not np.isfinite(array).all()
        if suspect and len(odd := array[kept][~np.isfinite(array[kept])]):
            warnings.once(
                "NaN",
                f"The env gave {odd[0]} for {key_name(key)}, or a number too large for "
                f"{array.dtype}, and the row is stored with it. NaN and infinite values spoil most "
                "losses: mend the env, or wrap it to replace them.",
            )
    for key, space in action.leaves.items():
        suspect = key not in warnings and bool(_stray_action(key, space, tape[key]))
        if suspect and (stray := _stray_action(key, space, tape[key][kept])):
            warnings.once(key, stray)
