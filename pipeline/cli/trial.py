"""Trying a learner before any actor starts, so that a mistake in it costs no training."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import create_empty_array
from tensordict import TensorDict
from torch import Tensor, nn

import headrace as hr
from headrace import OptionError
from headrace.learners.observations import Observations, examples, from_envs
from headrace.learners.state import state_of
from headrace.storage.checkpoint.extra import Packed

_COUNT = 3
_HOOKS = {
    "sample_options": (Mapping, "a dict"),
    "greedy_weights": (Mapping, "a dict"),
    "policy_to_save": (nn.Module, "a module"),
}


def try_learner(
    learner: hr.Learner, observations: gym.Space[Any], actions: gym.Space[Any], device: str
) -> None:
    """Raise `OptionError` unless it can act in this env, be evaluated and be saved."""
    name, policy = type(learner).__name__, getattr(learner, "policy", None)
    if not isinstance(policy, nn.Module):
        raise OptionError(f"{name} must set self.policy to the module that chooses actions.")
    _check_hooks(name, learner)
    if actions.shape is not None:
        _check_actions(name, _actions_of(name, policy, observations, device), actions)
    if unknown := sorted(learner.greedy_weights().keys() - policy.state_dict().keys()):
        raise OptionError(
            f"{name}.greedy_weights names {unknown[0]!r}, but the policy's state dict has only: "
            f"{', '.join(policy.state_dict())}."
        )
    _check_saving(name, learner)


def _check_hooks(name: str, learner: hr.Learner) -> None:
    for hook, (kind, words) in _HOOKS.items():
        if not callable(method := getattr(learner, hook)):
            raise OptionError(f"{name}.{hook} must be a method that returns {words}.")
        if not isinstance(value := method(), kind):
            raise OptionError(f"{name}.{hook} must return {words}, not a {type(value).__name__}.")
    if "batch_size" in learner.sample_options():
        raise OptionError(f"{name}.sample_options can't give batch_size. Make it a setting.")


def _check_saving(name: str, learner: hr.Learner) -> None:
    try:
        Packed(state_of(learner, updates=0))
    except OptionError as error:
        raise OptionError(f"{name}'s state can't be saved: {error}") from None
    torch.save(learner.policy_to_save().state_dict(), file := io.BytesIO())
    file.seek(0)
    try:
        torch.load(file, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise OptionError(
            f"{name}'s policy.pt couldn't be loaded without running code. Keep only tensors and "
            "Python's own values in the policy's state dict, and none of NumPy's."
        ) from None


def _actions_of(name: str, policy: nn.Module, space: gym.Space[Any], device: str) -> Any:
    """None for a TensorDictModule that needs more than observations. Collectors will try it."""
    try:
        try:
            return _act(policy, examples(space, _COUNT, device))
        except Exception:  # Random values can be huge, and a random mask can allow no action.
            ones = create_empty_array(space, _COUNT, np.ones)
            return _act(policy, from_envs(ones, torch.device(device)))
    except Exception as error:
        if hasattr(policy, "in_keys"):
            return None
        raise OptionError(f"{name}'s policy fails on {space}: {error!r}") from error


@torch.no_grad()
def _act(policy: nn.Module, observations: Observations) -> Any:
    """In eval mode, as in a collector, so that BatchNorm learns nothing from made-up values."""
    modes = {module: module.training for module in policy.modules()}
    try:
        policy.eval()
        if hasattr(policy, "in_keys"):
            return policy(TensorDict({"observation": observations}, [_COUNT]))["action"]
        return policy(observations)
    finally:
        for module, training in modes.items():
            module.training = training


def _check_actions(name: str, chosen: Any, space: gym.Space[Any]) -> None:
    if not isinstance(chosen, Tensor):
        return
    shape = [_COUNT, *(space.shape or ())]
    whole = space.dtype is not None and space.dtype.kind != "f"
    fractions = whole and chosen.is_floating_point() and bool(chosen.frac().any())
    if list(chosen.shape) != shape or fractions:
        raise OptionError(
            f"{name} doesn't suit the action space {space}. For {_COUNT} observations its policy "
            f"gave {list(chosen.shape)} of {chosen.dtype}, not {shape} of {space.dtype}."
        )
