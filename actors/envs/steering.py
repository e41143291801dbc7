"""Calling a method of each env, and setting an attribute of each, through their wrappers."""

import copy
import functools
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import gymnasium as gym

from headrace.actors.envs.checks import Warnings
from headrace.actors.envs.layers import is_a, layers, members, own
from headrace.storage.errors import OptionError

Answer = Callable[[], list[Any]]
"""Gives a collector's results. They stay pickled on their way, as only the caller needs them."""


@dataclass(frozen=True)
class EnvRequest:
    """Each call of `given` gives a copy of `(args, kwargs)`, or if it `sets`, of `[value]`."""

    name: str
    given: Callable[[], Any]
    sets: bool


def call_each(request: EnvRequest, envs: Sequence[Any], count: int) -> list[Any]:
    """Call each of the `count` envs in `envs`."""
    return [each for env in envs for each in _call(env, count // len(envs), request)]


def answer(request: EnvRequest, results: list[Any], shares_process: bool) -> Answer:
    """Copy the results of a call."""
    try:
        if shares_process:
            return copy.deepcopy(results).copy
        return functools.partial(pickle.loads, cloudpickle.dumps(results))
    except Exception as error:
        raise OptionError(
            f"The result of call({request.name!r}) can't be copied out of the collector "
            f"({type(error).__name__}: {error}). Have the method return plain data."
        ) from error


def _call(env: Any, count: int, request: EnvRequest) -> list[Any]:
    """One result for each of the `count` envs in `env`. A batch that is one object answers once."""
    name, (args, kwargs) = request.name, request.given()

    def result_of(found: Any) -> Any:
        return found(*args, **kwargs) if callable(found) else found

    for layer in layers(env, held=True):
        if inner := members(layer):
            return [each for one in inner for each in _call(one, count // len(inner), request)]
        if isinstance(layer, gym.vector.AsyncVectorEnv):
            _check_workers_have(layer, name)
            return list(layer.call(name, *args, **kwargs))
        if own(layer, name) and not _passes_on(layer, name):
            return [result_of(getattr(layer, name))] * count
        if _has_workers(layer):  # It asks each worker, and lists their answers.
            results = list(result_of(getattr(layer, name)))
            return [result for result in results for _ in range(count // len(results))]
    return [result_of(getattr(env, name))] * count  # Its __getattr__ may still know the name.


def assign(env: Any, request: EnvRequest, warnings: Warnings) -> None:
    """Give each env in `env` its own copy, on the outermost layer that has the attribute."""
    name, [value] = request.name, request.given()
    for layer in layers(env, held=True):
        if inner := members(layer):
            for member in inner:
                assign(member, request, warnings)
            return
        if isinstance(layer, gym.vector.AsyncVectorEnv):
            layer.set_attr(name, [value] * layer.num_envs)
            return
        if own(layer, name):
            break
        if _has_workers(layer):
            raise OptionError(
                "TorchRL's ParallelEnv can't set attributes in its workers. Give the env a method "
                "that sets it, and use call()."
            )
    else:
        *_, layer = layers(env)
        warnings.once(
            ("set_attr", name),
            f"set_attr({name!r}) made a new attribute, as neither {type(layer).__name__} nor its "
            "wrappers had one of that name. If it is misspelt, it has no effect.",
        )
    setattr(layer, name, value)


def _passes_on(layer: Any, name: str) -> bool:
    """Whether a wrapper only has the attribute because all have, as with `render`."""
    return isinstance(layer, gym.vector.VectorWrapper) and hasattr(gym.vector.VectorWrapper, name)


def _check_workers_have(env: gym.vector.AsyncVectorEnv, name: str) -> None:
    """An error in a worker ends it, so the likeliest one is ruled out first."""
    if not all(env.call("has_wrapper_attr", name)):
        raise AttributeError(f"The envs in the AsyncVectorEnv have no attribute {name!r}.")


def _has_workers(layer: Any) -> bool:
    return is_a(layer, "torchrl.envs", "ParallelEnv")
