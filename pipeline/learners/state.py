"""A learner's whole state as flat tensors, the form that a checkpoint's `extra` takes."""

from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from headrace import CheckpointError
from headrace.learners import Learner


def flat_state(learner: Learner) -> dict[str, Tensor]:
    """Copy the networks, the counters and the optimizers' moments to the CPU."""
    state = {f"module/{name}": value for name, value in learner.state_dict().items()}
    for number, optimizer in enumerate(learner.optimizers):
        for weight, moments in optimizer.state_dict()["state"].items():
            state |= {f"optimizer{number}/{weight}/{name}": moments[name] for name in moments}
    return {name: value.detach().to("cpu", copy=True) for name, value in state.items()}


def load_flat_state(learner: Learner, state: Mapping[str, Tensor]) -> None:
    """Undo `flat_state`. The learner keeps its own learning rate.

    Raises:
        CheckpointError: The state is that of another learner or network.
    """
    try:
        learner.load_state_dict(_under("module/", state))
    except RuntimeError as error:
        raise CheckpointError(f"The checkpoint is of another learner or network. {error}") from None
    for number, optimizer in enumerate(learner.optimizers):
        moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, value in _under(f"optimizer{number}/", state).items():
            weight, name = key.split("/")
            moments[int(weight)][name] = value.clone()
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})


def _under(prefix: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
