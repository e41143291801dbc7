"""A learner's whole state, in the form that a checkpoint's `extra` takes."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from headrace import CheckpointError
from headrace.learner import Learner


def state_of(learner: Learner, updates: int) -> dict[str, Any]:
    """The state shares the learner's memory."""
    optimizers = {name: each.state_dict() for name, each in _optimizers(learner).items()}
    return {"module": learner.state_dict(), "optimizers": optimizers, "updates": updates}


def load_state(learner: Learner, state: Mapping[str, Any]) -> int:
    """Undo `state_of`, and return the updates. Only a scheduled learning rate is restored.

    Raises:
        CheckpointError: The state is that of another learner or network.
    """
    if "module/updates" in state:
        state = _nested(state)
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


def _nested(flat: Mapping[str, Tensor]) -> dict[str, Any]:
    """Checkpoint format 1 holds DQN or SAC as `module/NAME` and `optimizerN/WEIGHT/MOMENT`."""
    module = {}
    optimizers: dict[str, Any] = defaultdict(lambda: {"state": defaultdict(dict)})
    for key, value in flat.items():
        owner, name = key.split("/", 1)
        if owner == "module":
            module[name] = value
        else:
            weight, moment = name.split("/")
            moments = optimizers[f"optimizers/{owner.removeprefix('optimizer')}"]["state"]
            moments[int(weight)][moment] = value.clone()
    return {"module": module, "optimizers": optimizers, "updates": module["updates"]}
