"""A learner's state for a checkpoint, and copies of its policy to evaluate and to save."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from headrace import CheckpointError, OptionError
from headrace.learner import Learner
from headrace.storage.checkpoint.extra import Packed


@dataclass(frozen=True)
class PolicyCopy:
    """`greedy` is for `evaluate`, and `saved` is the part that goes to a file."""

    greedy: dict[str, Tensor]
    saved: dict[str, Tensor]


def copy_policy(learner: Learner, saved: Mapping[str, Tensor] | None = None) -> PolicyCopy:
    """The policy's weights on the CPU, with those of a file if given. The learner stays as it is.

    Raises:
        CheckpointError: The file's weights are another network's.
    """
    module = learner.policy_to_save()
    if saved is None:
        return PolicyCopy(_copy(learner.policy) | dict(learner.greedy_weights()), _copy(module))
    own = copy.deepcopy(module.state_dict())
    try:
        module.load_state_dict(saved)
        return copy_policy(learner)
    except (RuntimeError, TypeError) as error:
        raise CheckpointError(f"The saved policy is of another network. {error}") from None
    finally:
        module.load_state_dict(own)


def check_savable(learner: Learner) -> None:
    """Raise OptionError now, rather than at the first checkpoint, if the state can't be saved."""
    try:
        Packed(state_of(learner, updates=0))
    except OptionError as error:
        raise OptionError(f"{type(learner).__name__}'s state can't be saved: {error}") from None


def state_of(learner: Learner, updates: int) -> dict[str, Any]:
    """The state shares the learner's memory."""
    optimizers = {name: each.state_dict() for name, each in _optimizers(learner).items()}
    state = {"module": learner.state_dict(), "optimizers": optimizers, "updates": updates}
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return state | {"random": [torch.get_rng_state(), *gpus]}


def restore_random_state(state: Mapping[str, Any]) -> None:
    """Let PyTorch's generators go on from where they were when `state_of` was called."""
    if saved := state.get("random"):
        torch.set_rng_state(saved[0])
        torch.cuda.set_rng_state_all(saved[1 : 1 + torch.cuda.device_count()])


def load_state(learner: Learner, state: Mapping[str, Any]) -> int:
    """Undo `state_of`, and return the updates. Only a scheduled learning rate is restored.

    Raises:
        CheckpointError: The state is that of another learner or network.
    """
    optimizers = _optimizers(learner)
    scheduled = [each.optimizer for each in optimizers.values() if isinstance(each, LRScheduler)]
    try:
        _make_value_estimators(learner, state["module"])
        learner.load_state_dict(state["module"])
        for name, each in optimizers.items():
            saved = state["optimizers"][name]
            if isinstance(each, Optimizer) and each not in scheduled:
                saved = each.state_dict() | {"state": saved["state"]}
            each.load_state_dict(saved)
    except (AttributeError, KeyError, RuntimeError, ValueError) as error:
        cause = f"It lacks {error}." if isinstance(error, KeyError) else error
        raise CheckpointError(f"The checkpoint is of another learner or network. {cause}") from None
    return int(state["updates"])


def _make_value_estimators(learner: Learner, saved: Mapping[str, Any]) -> None:
    """A TorchRL loss makes its estimator on first use, so a new one has no place for its state."""
    for name in saved:
        loss, _, entry = name.partition("._value_estimator.")
        if entry:
            learner.get_submodule(loss).value_estimator  # noqa: B018 (reading it makes it)


def _optimizers(learner: Learner) -> dict[str, Optimizer | LRScheduler]:
    """The optimizers and schedulers, each under the first attribute or entry that holds it."""
    found: dict[str, Optimizer | LRScheduler] = {}
    attributes = {
        f"{prefix}.{name}".removeprefix("."): value
        for prefix, module in learner.named_modules()
        for name, value in vars(module).items()
    }
    for name, value in attributes.items():
        entries = dict(enumerate(value)) if isinstance(value, list | tuple) else value
        held = {f"{name}/{k}": v for k, v in entries.items()} if isinstance(entries, dict) else {}
        for path, each in (held or {name: value}).items():
            if isinstance(each, Optimizer | LRScheduler) and each not in found.values():
                found[path] = each
    return found


def _copy(module: nn.Module) -> dict[str, Tensor]:
    weights = module.state_dict()  # Kept, because it carries the modules' versions.
    for name, value in weights.items():
        weights[name] = value.to("cpu", copy=True) if isinstance(value, Tensor) else value
    return weights
