"""Copies of a learner's policy, to evaluate and to save while it goes on learning."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

import headrace as hr


@dataclass(frozen=True)
class Snapshot:
    """`greedy` is for `evaluate`, and `saved` is the part that goes to a file."""

    greedy: dict[str, Tensor]
    saved: dict[str, Tensor]


def snapshot(learner: hr.Learner) -> Snapshot:
    greedy = _copy(learner.policy) | dict(learner.greedy_weights())
    return Snapshot(greedy, _copy(learner.policy_to_save()))


def snapshot_with(learner: hr.Learner, saved: Mapping[str, Tensor]) -> Snapshot:
    """The same with a file's weights. The learner is left as it was.

    Raises:
        CheckpointError: They are another network's.
    """
    module = learner.policy_to_save()
    own = copy.deepcopy(module.state_dict())
    try:
        module.load_state_dict(saved)
        return snapshot(learner)
    except (RuntimeError, TypeError) as error:
        raise hr.CheckpointError(f"The saved policy is of another network. {error}") from None
    finally:
        module.load_state_dict(own)


def _copy(module: nn.Module) -> dict[str, Tensor]:
    weights = module.state_dict()  # Kept, because it carries the modules' versions.
    for name, value in weights.items():
        weights[name] = value.to("cpu", copy=True) if isinstance(value, Tensor) else value
    return weights
