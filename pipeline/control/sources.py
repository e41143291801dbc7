"""Checking the envs and the policy that a pipeline is given, without building any."""

import contextlib
import copy
import importlib
from typing import Any

import gymnasium as gym
import torch
from gymnasium.envs import registration
from gymnasium.vector import VectorEnv

from headrace.storage import checks
from headrace.storage.errors import OptionError


def env_sources(env: Any, num_collectors: int | None) -> list[Any]:
    """One source for each collector."""
    if num_collectors is not None:
        num_collectors = checks.whole("num_collectors", num_collectors)
    if not isinstance(env, list | tuple):
        return [_source(env)] * (num_collectors or 2)
    if not env or len(env) != (num_collectors or len(env)):
        raise OptionError(
            f"env lists {len(env)} envs, but it needs one for each collector, and "
            f"num_collectors={num_collectors}."
        )
    return [_source(one) for one in env]


def _source(env: Any) -> Any:
    if isinstance(env, str):
        return env if ":" in env else _spec(env)  # "module:Id" is imported where it is made.
    if isinstance(env, gym.Env | VectorEnv | registration.EnvSpec) or callable(env):
        return env
    raise OptionError(f"env must be a Gymnasium id, a factory, an env or a list, not {env!r}.")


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
    """The policy, or a copy of it on the CPU if it is on a GPU, which an actor may not have."""
    if isinstance(policy, torch.nn.Module):
        tensors = [*policy.parameters(), *policy.buffers()]
        if not all(tensor.is_cpu for tensor in tensors):
            return copy.deepcopy(policy).cpu()
    return policy
