"""An env as a stack of wrappers, whichever library's they are."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

import gymnasium as gym

_MISSING: Any = object()
_INNER = ("env", "aec_env", "base_env", "_env")
_TORCH_MEMBERS = ("_buffers", "_parameters", "_modules")  # A module keeps these apart.
_ENVS = (gym.Env, gym.vector.VectorEnv)
_WRAPPERS = (gym.Wrapper, gym.vector.VectorWrapper)


def layers(env: Any, *, held: bool = False) -> Iterator[Any]:
    """The env, and each one that it wraps, from the outside in.

    With `held`, it goes on to an env that a plain Gymnasium env keeps, and may or may not pass on.
    """
    seen: list[Any] = []
    while env is not None and not any(env is layer for layer in seen):
        yield env
        seen.append(env)
        if isinstance(env, _ENVS) and not isinstance(env, _WRAPPERS) and not held:
            return
        inner = {**(names := getattr(env, "__dict__", {})), **names.get("_modules", {})}
        env = next((inner[name] for name in _INNER if _steps(inner.get(name))), None)


def _steps(value: Any) -> bool:
    return hasattr(type(value), "step") and hasattr(type(value), "reset")


def is_a(env: Any, module: str, name: str) -> bool:
    """Whether it is of that class. An object of a library's classes has imported the library."""
    return isinstance(env, getattr(sys.modules.get(module), name, ()))


def is_async(env: Any) -> bool:
    """Whether the `step` of this env, or of this class of envs, is an `async def`."""
    return inspect.iscoroutinefunction(inspect.getattr_static(env, "step", None))


def own(layer: Any, name: str) -> bool:
    """Whether the layer has the attribute itself, rather than by asking the env that it wraps."""
    registered = (getattr(layer, "__dict__", {}).get(kind, ()) for kind in _TORCH_MEMBERS)
    static = inspect.getattr_static(layer, name, _MISSING) is not _MISSING
    return static or any(name in names for names in registered)


def attribute(env: Any, name: str) -> Any:
    """The attribute of the outermost layer that has it, or None."""
    for layer in layers(env):
        # TorchRL's batched envs answer for any name, with a list or a call to their workers.
        if own(layer, name) if is_a(layer, "torchrl.envs", "EnvBase") else hasattr(layer, name):
            return getattr(layer, name)
    return None


def members(layer: Any) -> list[Any]:
    """The envs of a layer that steps several in this process."""
    if isinstance(layer, gym.vector.SyncVectorEnv):
        return list(layer.envs)
    serial = getattr(layer, "__dict__", {}).get("_envs")  # As TorchRL's SerialEnv has them.
    return list(serial) if isinstance(serial, list) and all(map(_steps, serial)) else []


def every_layer(env: Any) -> Iterator[Any]:
    """The env's layers, and those of its members."""
    for layer in layers(env):
        yield layer
        for member in members(layer):
            yield from every_layer(member)


def start_members(env: Any) -> None:
    """TorchRL's batched envs build theirs only when first used. Until then none can be reached."""
    for layer in every_layer(env):
        if is_a(layer, "torchrl.envs.batched_envs", "BatchedEnvBase") and layer.is_closed:
            layer.start()


def parts(env: Any) -> list[Any]:
    """Every env that this one may step. One that several of its members have is listed for each."""
    found, inner = {id(env): env}, []
    queue = [env]
    for layer in queue:
        inner += members(layer)
        attributes = getattr(layer, "__dict__", {}).values()
        for held in (*layers(layer, held=True), *(a for a in attributes if isinstance(a, _ENVS))):
            if id(held) not in found:
                found[id(held)] = held
                queue.append(held)
    own = [layer for layer in queue if not any(layer is member for member in inner)]
    return own + [part for member in inner for part in parts(member)]


def statistics_wrapper(env: Any) -> Any:
    """The innermost layer that reports whole episodes in their last info, or None."""
    recorders = (gym.wrappers.RecordEpisodeStatistics, gym.wrappers.vector.RecordEpisodeStatistics)
    found = [
        layer
        for layer in layers(env)
        if isinstance(layer, recorders)
        or is_a(layer, "stable_baselines3.common.monitor", "Monitor")
    ]
    return found[-1] if found else None
