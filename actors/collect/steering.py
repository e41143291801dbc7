"""Calling a method of each env, and setting an attribute of each, through their wrappers."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym

from headrace.actors.collect.layers import is_a, layers, members, own
from headrace.actors.collect.mistakes import Warnings
from headrace.storage.errors import OptionError


def call_each(
    env: Any, count: int, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """One result for each of the `count` envs in `env`. A batch that is one object answers once."""
    args, kwargs = copy.deepcopy((args, kwargs))
    for layer in layers(env, held=True):
        if inner := members(layer):
            share = count // len(inner)
            return [r for member in inner for r in call_each(member, share, name, args, kwargs)]
        if isinstance(layer, gym.vector.AsyncVectorEnv):
            _check_workers_have(layer, name)
            return list(layer.call(name, *args, **kwargs))
        if own(layer, name) and not _passes_on(layer, name):
            break
        if _has_workers(layer):  # It asks each worker, and lists their answers.
            results = _answer(getattr(layer, name), args, kwargs)
            return [result for result in results for _ in range(count // len(results))]
    else:
        layer = env  # Its __getattr__ may still know the name, or else says that it doesn't.
    return [_answer(getattr(layer, name), args, kwargs)] * count


def _answer(found: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return found(*args, **kwargs) if callable(found) else found


def set_each(env: Any, name: str, value: Any, warnings: Warnings) -> None:
    """Give each env in `env` its own copy, on the outermost layer that has the attribute."""
    for layer in layers(env, held=True):
        if inner := members(layer):
            for member in inner:
                set_each(member, name, value, warnings)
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
        warnings.once(
            ("set_attr", name),
            f"set_attr({name!r}) made a new attribute, as neither {type(layer).__name__} nor its "
            "wrappers had one of that name. If it is misspelt, it has no effect.",
        )
    setattr(layer, name, copy.deepcopy(value))


def _passes_on(layer: Any, name: str) -> bool:
    """Whether a wrapper only has the attribute because all have, as with `render`."""
    return isinstance(layer, gym.vector.VectorWrapper) and hasattr(gym.vector.VectorWrapper, name)


def _check_workers_have(env: gym.vector.AsyncVectorEnv, name: str) -> None:
    """An error in a worker ends it, so the likeliest one is ruled out first."""
    if not all(env.call("has_wrapper_attr", name)):
        raise AttributeError(f"The envs in the AsyncVectorEnv have no attribute {name!r}.")


def _has_workers(layer: Any) -> bool:
    return is_a(layer, "torchrl.envs", "ParallelEnv")
