"""Checking the envs and the policy that a pipeline is given, without building any."""

import contextlib
import copy
import importlib
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import torch
from gymnasium.envs import registration

from headrace.actors.collect import adapters
from headrace.actors.collect.source import EnvSource
from headrace.storage import checks, limits
from headrace.storage.errors import OptionError


def env_sources(env: Any, num_collectors: int | None, kwargs: Any = None) -> list[EnvSource]:
    """One source for each collector. `kwargs` are the user's `env_kwargs`."""
    checks.instance("env_kwargs", kwargs, (Mapping, type(None)), "a dict")
    kwargs = dict(kwargs or {})
    for name in kwargs:
        checks.instance("A key of env_kwargs", name, str, "a string")
    if num_collectors is not None:
        num_collectors = checks.whole("num_collectors", num_collectors, limit=limits.COLLECTORS)
    if not isinstance(env, list | tuple):
        return [_source(env, kwargs)] * (num_collectors or 2)
    checks.whole("len(env)", len(env), 0, limit=limits.COLLECTORS)
    if not env or len(env) != (num_collectors or len(env)):
        raise OptionError(
            f"env lists {len(env)} envs, but it needs one for each collector, and "
            f"num_collectors={num_collectors}."
        )
    return [_source(one, kwargs) for one in env]


def _source(env: Any, kwargs: dict[str, Any]) -> EnvSource:
    if isinstance(env, str):  # "module:Id" is imported where it is made.
        return EnvSource(env if ":" in env else _spec(env), kwargs)
    if adapters.kind_of(env):
        if kwargs:
            raise OptionError("env_kwargs are for an id or a factory, but env is already made.")
    elif not callable(env) and not isinstance(env, registration.EnvSpec):
        raise OptionError(
            f"env must be a Gymnasium id, a factory, an env or a list, not {env!r:.80}. An env is "
            f"{adapters.TAKEN}."
        )
    return EnvSource(env, kwargs)


def _spec(name: str) -> registration.EnvSpec:
    """An id's spec, which carries to the actors an id that only this process has registered."""
    if name not in gym.registry:
        with contextlib.suppress(ImportError):
            importlib.import_module("ale_py")  # Importing it registers the Atari games.
    try:
        namespace, base, version = registration.parse_env_id(name)
        if version is None and name not in gym.registry:
            version = registration.find_highest_version(namespace, base)
        return gym.spec(registration.get_env_id(namespace, base, version))
    except gym.error.Error as error:
        atari = name.startswith("ALE/") and not any(n.startswith("ALE/") for n in gym.registry)
        hint = " Atari games need the package ale-py: install the 'atari' extra." if atari else ""
        raise OptionError(f"env={name!r} isn't registered. {error}{hint}") from None


def check_policy(policy: Any, factory: Any) -> None:
    checks.optional_callable("policy", policy)
    checks.optional_callable("policy_factory", factory)
    if policy is not None and factory is not None:
        raise OptionError("Pass policy or policy_factory, not both.")
    if isinstance(factory, torch.nn.Module):
        raise OptionError("policy_factory must build a policy. Pass a module as policy=.")
    if isinstance(policy, type):
        raise OptionError(f"policy is the class {policy.__name__}. Pass it as policy_factory=.")


def on_host(policy: Any) -> Any:
    """The policy, or if actors couldn't take that, a copy on the CPU with no history."""
    if not isinstance(policy, torch.nn.Module):
        return policy
    # Pruning and weight_norm keep a computed weight as an attribute, which deepcopy refuses.
    attributes = [value for module in policy.modules() for value in vars(module).values()]
    tensors = filter(torch.is_tensor, attributes)
    computed = {id(t): t.detach().to("cpu", copy=True) for t in tensors if t.grad_fn}
    if computed or not all(t.is_cpu for t in (*policy.parameters(), *policy.buffers())):
        return copy.deepcopy(policy, computed).cpu()
    return policy


def state_on_host(state: Mapping[Any, Any] | None) -> Mapping[Any, Any] | None:
    """Unpickling a CUDA tensor would start CUDA in each actor, before it is given its card."""
    if not state:
        return state
    return {key: v.detach().cpu() if torch.is_tensor(v) else v for key, v in state.items()}
