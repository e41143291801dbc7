"""What the user gave as `env`, from which each collector makes envs of its own."""

import functools
import inspect
import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
from gymnasium.utils import EzPickle

from headrace.actors.envs.base import Envs, EnvSettings
from headrace.actors.envs.layers import is_a, is_async
from headrace.actors.envs.pettingzoo import ParallelEnvs, TurnBasedEnvs
from headrace.actors.envs.pools import AleEnvs, EnvPoolEnvs
from headrace.actors.envs.single import AsyncEnvs, SingleEnvs, unpack_sync
from headrace.actors.envs.vector import VectorEnvs, is_batched
from headrace.actors.options import Context, call, takes
from headrace.storage.errors import OptionError

TAKEN = (
    "a Gymnasium env or vector env; an env with Gymnasium's spaces and async def reset and step; "
    "a batched env with num_envs, single_observation_space, single_action_space, reset and step; "
    "a PettingZoo env, parallel or turn-based; or a TorchRL env"
)


class EnvKind(NamedTuple):
    """`batched` says that one such env is all of a collector's envs."""

    adapter: Callable[[Sequence[Any], Sequence[int], int, EnvSettings], Envs]
    batched: bool


def kind_of(env: Any) -> EnvKind | None:
    """The adapter for `env`, or None if it fits none."""
    if isinstance(env, type):
        return None
    if is_a(env, "torchrl.envs", "EnvBase"):
        from headrace.actors.envs.torchrl import TorchRLEnvs

        return EnvKind(TorchRLEnvs, batched=bool(env.batch_size))
    if is_a(env, "pettingzoo", "ParallelEnv"):
        return EnvKind(ParallelEnvs, batched=False)
    if is_a(env, "pettingzoo", "AECEnv"):
        return EnvKind(TurnBasedEnvs, batched=False)
    if type(env) is gym.vector.SyncVectorEnv:
        return EnvKind(unpack_sync, batched=True)
    if not is_batched(env):
        if is_async(env) and hasattr(env, "observation_space") and hasattr(env, "action_space"):
            return EnvKind(AsyncEnvs, batched=False)
        return EnvKind(SingleEnvs, batched=False) if isinstance(env, gym.Env) else None
    inner = getattr(env, "unwrapped", env)
    if is_a(inner, "envpool.python.envpool", "EnvPoolMixin"):
        return EnvKind(EnvPoolEnvs, batched=True)
    if is_a(inner, "ale_py.vector_env", "AtariVectorEnv"):
        return EnvKind(AleEnvs, batched=True)
    return EnvKind(VectorEnvs, batched=True)


class EnvSource:
    """An id, a spec, a factory or an env. A copy of the source has a faithful copy of its env."""

    def __init__(self, env: Any, kwargs: Mapping[str, Any]) -> None:
        self._env, self._kwargs = env, kwargs
        self._is_env = kind_of(env) is not None

    def make(self, context: Context) -> Any:
        """An env, or whatever else a factory returns."""
        if self._is_env:
            return self._env
        if isinstance(self._env, str | gym.envs.registration.EnvSpec):
            return gym.make(self._env, **self._kwargs)
        return call(functools.partial(self._env, **self._kwargs), context)

    @property
    def needs_loop(self) -> bool:
        """Whether it is an `async def` factory or a class of such envs, which may use the loop."""
        return inspect.iscoroutinefunction(self._env) or is_async(self._env)

    @property
    def wants_context(self) -> bool:
        """Whether it is a factory that may build another env for each collector."""
        return not self._is_env and callable(self._env) and takes(self._env, "context")

    def rendering(self) -> "EnvSource":
        """The same with `render_mode="rgb_array"`, if it is an id or a factory that takes that."""
        if self._is_env or (callable(self._env) and not takes(self._env, "render_mode")):
            return self
        return EnvSource(self._env, {**self._kwargs, "render_mode": "rgb_array"})

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (_EnvPickler(None).pickled((self._env, self._kwargs)), [])

    def __deepcopy__(self, memo: dict[int, Any]) -> "EnvSource":
        """Unlike `deepcopy`, pickling gives a wrapper's function the copy of the env it names."""
        if not self._is_env:  # A factory may hold what can't be copied, and is shared as it is.
            return self
        classes: list[type] = []
        try:
            return _unpickled(_EnvPickler(classes).pickled((self._env, self._kwargs)), classes)
        except Exception as error:
            raise OptionError(
                f"The env can't be copied for the collectors ({type(error).__name__}: {error}). "
                "Pass a factory that builds it."
            ) from error


class _EnvPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Given `classes`, it lists them there. Unpickling one in its own process would change it."""

    def __init__(self, classes: list[type] | None) -> None:
        self._file, self._classes = io.BytesIO(), classes
        super().__init__(self._file)

    def pickled(self, value: Any) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def persistent_id(self, value: Any) -> int | None:
        if self._classes is None or not isinstance(value, type):
            return None
        self._classes.append(value)
        return len(self._classes) - 1

    def reducer_override(self, value: Any) -> Any:
        # EzPickle calls the constructor again, which would lose whatever has changed since.
        if isinstance(value, EzPickle) and type(value).__getstate__ is EzPickle.__getstate__:
            return object.__new__, (type(value),), vars(value), None, None, _set_attributes
        return super().reducer_override(value)


def _set_attributes(env: Any, attributes: dict[str, Any]) -> None:
    vars(env).update(attributes)


def _unpickled(data: bytes, classes: list[type]) -> EnvSource:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> type:
            return classes[number]

    return EnvSource(*Unpickler(io.BytesIO(data)).load())
