"""What the built-in learners share: common settings, gradient steps and target networks.

No update reads a number back from its device, so it can be compiled, and captured in a CUDA graph.
"""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from gymnasium import Space
from tensordict import TensorDictBase
from tensordict.nn import CudaGraphModule
from torch import Tensor, nn

import headrace as hr
from headrace.learners.networks import Observations, encoder, from_batch, mlp
from headrace.storage import checks

Figures = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class UpdateSettings:
    """The settings of every built-in learner. The defaults suit small control tasks.

    Attributes:
        learning_rate: Adam's step size.
        gamma: The discount.
        hidden_size: The width of the hidden layers, in the networks that the learner builds.
        hidden_layers: How many of those there are, after any convolutions.
        compile_update: Run each gradient step through `torch.compile`, and a CUDA graph too.
    """

    learning_rate: float = 1e-3
    gamma: float = 0.99
    hidden_size: int = 256
    hidden_layers: int = 2
    compile_update: Literal["none", "torch", "cudagraph"] = "none"

    def __post_init__(self) -> None:
        checks.number("learning_rate", self.learning_rate, zero=False, maximum=1_000)
        checks.number("gamma", self.gamma, maximum=1)
        checks.whole("hidden_size", self.hidden_size, limit=32_768)
        checks.whole("hidden_layers", self.hidden_layers, limit=100)


@dataclass(frozen=True, kw_only=True)
class OffPolicySettings(UpdateSettings):
    """`n_step` rewards are summed before the target network takes over. The papers have 1."""

    n_step: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.whole("n_step", self.n_step, limit=100_000)


def compiled(
    update: Callable[[TensorDictBase], Figures], settings: UpdateSettings, device: str
) -> Callable[[TensorDictBase], Figures]:
    """The update as `compile_update` asks for it."""
    if settings.compile_update == "none":
        return update
    if settings.compile_update == "torch":
        return torch.compile(update)
    if torch.device(device).type != "cuda":
        raise hr.OptionError("compile_update 'cudagraph' needs --device cuda. Use 'torch'.")
    step: Any = torch.compile(update)
    graphed: Callable[[TensorDictBase], Figures] = CudaGraphModule(step, warmup=5)
    return graphed


def adam(
    weights: Iterable[Tensor], rate: float, settings: UpdateSettings, eps: float = 1e-8
) -> torch.optim.Optimizer:
    """An optimizer for those of the weights that are not frozen."""
    trained = [weight for weight in weights if weight.requires_grad]
    capturable = settings.compile_update == "cudagraph"
    return torch.optim.Adam(trained, rate, eps=eps, fused=True, capturable=capturable)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, max_norm: float = math.inf) -> None:
    """Take a gradient step. Only the optimizer's own weights get gradients."""
    weights = optimizer.param_groups[0]["params"]
    for weight in weights:
        weight.grad = None
    loss.backward(inputs=weights)
    if max_norm < math.inf:
        nn.utils.clip_grad_norm_(weights, max_norm, foreach=weights[0].is_cpu or None)
    optimizer.step()


class OffPolicyLearner(hr.Learner):
    """A learner that samples a buffer, and has target networks that trail the trained ones.

    Attributes:
        count: The updates so far. The buffer `updates` carries it into checkpoints.
    """

    updates: Tensor

    def __init__(self, observation_space: Space[Any], settings: OffPolicySettings) -> None:
        super().__init__()
        self.observation_space, self.settings = observation_space, settings
        self.optimizers: list[torch.optim.Optimizer] = []
        self.count = 0
        self._targets: list[Tensor] = []
        self._trained: list[Tensor] = []
        self.register_buffer("updates", torch.tensor(0))
        self.register_load_state_dict_post_hook(_restore_count)  # type: ignore[no-untyped-call]

    def sample_options(self) -> dict[str, Any]:
        return {"n_step": self.settings.n_step, "gamma": self.settings.gamma}

    def policy_to_save(self) -> nn.Module:
        return self.policy.get_submodule("network")

    def _target_of(self, trained: nn.Module) -> nn.Module:
        target = copy.deepcopy(trained).requires_grad_(False)
        self._targets += target.parameters()
        self._trained += trained.parameters()
        return target

    @torch.no_grad()
    def _move_targets(self, share: float) -> None:
        torch._foreach_lerp_(self._targets, self._trained, share)

    def _count_update(self) -> None:
        self.count += 1
        self.updates.fill_(self.count)

    def _observations(self, batch: TensorDictBase) -> tuple[Observations, Observations]:
        """Each row's observation, and the one that follows it."""
        space = self.observation_space
        observation = from_batch(space, batch["observation"])
        return observation, from_batch(space, batch["next", "observation"])


def _restore_count(learner: OffPolicyLearner, _: object) -> None:
    learner.count = int(learner.updates)


class Critics(nn.Module):
    """Two estimates of a continuous action's value, `[2, batch]`."""

    def __init__(self, space: Space[Any], action_size: int, settings: UpdateSettings) -> None:
        super().__init__()
        self.encoder = encoder(space)
        sizes = self.encoder.width + action_size, settings.hidden_size, settings.hidden_layers, 1
        self.heads = nn.ModuleList(mlp(*sizes) for _ in range(2))

    def forward(self, observations: Observations, action: Tensor, count: int = 2) -> Tensor:
        inputs = torch.cat([self.encoder(observations), action], dim=1)
        return torch.stack([self.heads[n](inputs) for n in range(count)]).squeeze(2)


def td_target(batch: TensorDictBase, future: Tensor) -> Tensor:
    """Each row's reward, plus the discounted value of what follows it. Both are `[batch]`."""
    return torch.addcmul(batch["next", "reward"].squeeze(1), batch["discount"].squeeze(1), future)


def weighted_mean(batch: TensorDictBase, losses: Tensor) -> Tensor:
    """The mean of the rows' losses, with each row's importance weight if it has one."""
    weight = batch.get("priority_weight", None)
    mean: Tensor = (losses if weight is None else weight * losses).mean()
    return mean
