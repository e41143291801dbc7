"""What the user gave as `env`, from which each collector makes envs of its own."""

import contextlib
import copy
import functools
import threading
import weakref
from collections.abc import Mapping
from types import CellType, FunctionType
from typing import Any

import gymnasium as gym

from headrace.actors.envs import ezpickle, kinds
from headrace.actors.envs.checks import Warnings
from headrace.actors.envs.layers import every_layer
from headrace.actors.options import Context, call, takes
from headrace.storage.errors import OptionError

_holders: "weakref.WeakValueDictionary[int, OwnEnvs]" = weakref.WeakValueDictionary()  # By env.
_lock = threading.Lock()


class EnvSource:
    """An id, a spec, a factory or an env. A copy of the source has a faithful copy of its env."""

    def __init__(self, env: Any, kwargs: Mapping[str, Any]) -> None:
        self._env, self._kwargs = env, kwargs
        self._is_env = kinds.kind_of(env) is not None
        self._changes: ezpickle.Changes | None = None

    def make(self, context: Context) -> Any:
        if self._is_env:
            return self._env
        if isinstance(self._env, str | gym.envs.registration.EnvSpec):
            return gym.make(self._env, **self._kwargs)
        env = call(functools.partial(self._env, **self._kwargs), context)
        if kinds.kind_of(env) is None:
            raise OptionError(f"The env factory returned {env!r:.80}, but an env is {kinds.TAKEN}.")
        return env

    def rendering(self) -> "EnvSource":
        """The same with `render_mode="rgb_array"`, if it is an id or a factory that takes that."""
        if self._is_env or (callable(self._env) and not takes(self._env, "render_mode")):
            return self
        return EnvSource(self._env, {**self._kwargs, "render_mode": "rgb_array"})

    def _with_changes(self) -> tuple[Any, Mapping[str, Any], ezpickle.Changes]:
        if self._changes is None:
            self._changes = ezpickle.changes_in(self._env)
        return self._env, self._kwargs, self._changes

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, self._with_changes()

    def __deepcopy__(self, memo: dict[int, Any]) -> "EnvSource":
        if not self._is_env:  # A factory may hold what can't be copied, and is shared as it is.
            return self
        try:
            copies: dict[int, Any] = {}
            env, kwargs, changes = copy.deepcopy(self._with_changes(), copies)
        except Exception as error:
            raise OptionError(
                f"The env can't be copied for the collectors ({type(error).__name__}: {error}). "
                "Pass a factory that builds it."
            ) from error
        originals = {id(layer) for layer in every_layer(self._env, held=True)}
        layer_copies = {number: copies[number] for number in originals & copies.keys()}
        for attributes in (getattr(layer, "__dict__", {}) for layer in layer_copies.values()):
            attributes |= {
                name: _rebound(value, layer_copies)
                for name, value in attributes.items()
                if isinstance(value, FunctionType)
            }
        return _restored(env, kwargs, changes)


def _rebound(function: FunctionType, copies: Mapping[int, Any]) -> FunctionType:
    """The function for a copy of an env. `deepcopy` leaves it referring to the original."""
    scope, cells = function.__globals__, list(function.__closure__ or ())
    named = {
        n: copies[id(scope[n])] for n in function.__code__.co_names if id(scope.get(n)) in copies
    }
    for place, cell in enumerate(cells):
        with contextlib.suppress(KeyError, ValueError):  # No env, or nothing yet.
            cells[place] = CellType(copies[id(cell.cell_contents)])
    defaults = tuple(copies.get(id(value), value) for value in function.__defaults__ or ())
    new = FunctionType(
        function.__code__, scope | named if named else scope, None, defaults, (*cells,)
    )
    new.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(new, function)  # type: ignore[return-value]


def _restored(env: Any, kwargs: Mapping[str, Any], changes: ezpickle.Changes) -> EnvSource:
    ezpickle.apply(changes)
    source = EnvSource(env, kwargs)
    source._changes = changes
    return source


class OwnEnvs:
    """The envs that one collector has open. No two in a process may step the same object."""

    def __init__(self, warnings: Warnings) -> None:
        self.envs: list[Any] = []
        self._warnings = warnings
        self._layers: list[list[Any]] = []

    def add(self, env: Any) -> None:
        own, wrapped = list(every_layer(env, held=True)), list(every_layer(env))
        with _lock:
            if len({id(layer) for layer in wrapped}) < len(wrapped) or any(
                id(layer) in _holders for layer in wrapped
            ):
                raise OptionError(
                    "The env factory returned the same env twice, or wrappers around the same env, "
                    "so its steps would mix. Make a new one in each call."
                )
            if shared := [layer for layer in own if id(layer) in _holders]:
                self._warnings.once(
                    "same env",
                    f"Several envs hold the same env, a {type(shared[0]).__name__}. If they step "
                    "it, the stored steps are false. Make a new one in each call of the factory.",
                )
            _holders.update(dict.fromkeys(map(id, own), self))
        self.envs.append(env)
        self._layers.append(own)

    def close_one(self) -> None:
        with _lock:
            for layer in self._layers.pop():
                _holders.pop(id(layer), None)
        if close := getattr(self.envs.pop(), "close", None):
            close()
