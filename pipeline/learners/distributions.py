"""How a network's outputs, `[batch, width]`, become actions inside the env's action space."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, TypeGuard

import numpy as np
import torch
from gymnasium import Space, spaces
from tensordict.nn import InteractionType
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn

import headrace as hr
from headrace import OptionError
from headrace.learners.networks import Observations, from_batch

MASK = "action_mask"

_UNBOUNDED = 1e30  # Envs declare the largest float to mean that there is no bound.
_MOST_CHOICES = 10_000
_ILLEGAL = -1e30  # A logit whose probability is 0. With -inf, the entropy would be NaN.


class BuiltInPolicy(nn.Module, ABC):
    """What the collectors run. It explores, except in an evaluation."""

    @abstractmethod
    def act(self, observations: Observations, mask: Any, greedy: bool) -> Tensor:
        """A batch of actions. `mask` is the one from `info`, or None."""

    def forward(self, inputs: Any) -> Any:
        greedy = interaction_type() is InteractionType.DETERMINISTIC
        if not hasattr(self, "in_keys"):
            return self.act(inputs, None, greedy)
        observations = from_batch(self._space, inputs["observation"])
        return inputs.set("action", self.act(observations, inputs["info", MASK], greedy))

    def greedy(self, observations: Observations, mask: Any = None) -> Tensor:
        """The best actions."""
        return self.act(observations, mask, greedy=True)

    def read_mask_from_info(self, space: Space[Any], flags: int) -> "hr.Recording":
        """Take TensorDicts from now on. Returns the recording that stores the next mask too."""
        self._space = space
        self.in_keys, self.out_keys = ["observation", ("info", MASK)], ["action"]
        return hr.Recording(info_keys={MASK: np.ones(flags, np.int8)})


def legal_flags(observations: Observations, mask: Any) -> Tensor | None:
    """`[batch, flags]` bools, from the observations' mask or else from `mask`, if there is one."""
    if isinstance(observations, Mapping) and MASK in observations:
        mask = observations[MASK]
    if mask is None:
        return None
    parts = mask if isinstance(mask, tuple) else (mask,)
    return torch.cat([part.flatten(1) != 0 for part in parts], dim=1)


def check_mask(observation_space: Space[Any], flags: int) -> None:
    """Refuse observations whose mask doesn't fit the actions."""
    if isinstance(observation_space, spaces.Dict) and MASK in observation_space.spaces:
        mask = observation_space[MASK]
        parts = mask.spaces if isinstance(mask, spaces.Tuple) else [mask]
        if sum(math.prod(part.shape or ()) for part in parts) != flags:
            raise OptionError(f"The observation's {MASK} is {mask}, but must have {flags} flags.")


def is_bounded_box(space: Space[Any]) -> TypeGuard[spaces.Box]:
    if not (isinstance(space, spaces.Box) and space.dtype.kind == "f"):
        return False
    return bool((np.abs([space.low, space.high], dtype=np.float64) < _UNBOUNDED).all())


def ignore_saved_bounds(module: nn.Module) -> None:
    """Let it load a state dict of run folder format 1 or 2, which holds the action space.

    Those entries are kept, as the checkpoint's other parts name them too, and are never read.
    """

    def keep(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        for name in ("low", "high", "centre", "radius", "starts"):
            if prefix + name in state and not hasattr(module, name):
                module.register_buffer(name, state[prefix + name].clone())
            elif hasattr(module, name):
                state.setdefault(prefix + name, getattr(module, name))

    module.register_load_state_dict_pre_hook(keep)


class Bounds(nn.Module):
    """Maps [-1, 1] to a Box of floats. A range with an open end keeps the env's own units.

    It is no part of the state dict, so a resumed run acts in the space that its env has now.
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.shape, self.size = space.shape, math.prod(space.shape)
        low, high = (
            np.clip(bound.astype(np.float64).ravel(), -_UNBOUNDED, _UNBOUNDED)
            for bound in (space.low, space.high)
        )
        bounded = (low > -_UNBOUNDED) & (high < _UNBOUNDED) & (low < high)
        inner_low, inner_high = low.astype(np.float32), high.astype(np.float32)
        arrays = {  # Rounding to float32 must not move a bound outwards.
            "low": np.where(inner_low < low, np.nextafter(inner_low, np.inf), inner_low),
            "high": np.where(inner_high > high, np.nextafter(inner_high, -np.inf), inner_high),
            "centre": np.where(bounded, (high + low) / 2, np.clip(0, low, high)),
            "radius": np.where(bounded, (high - low) / 2, 1),
        }
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array, dtype=torch.float32), persistent=False)

    def stretch(self, units: Tensor) -> Tensor:
        """Actions from `[batch, size]` numbers. Those beyond a bound are moved onto it."""
        actions = torch.addcmul(self.centre, self.radius, units).clamp(self.low, self.high)
        return actions.reshape(-1, *self.shape)

    def shrink(self, actions: Tensor) -> Tensor:
        """The inverse of `stretch`."""
        return (actions.reshape(-1, self.size).float() - self.centre) / self.radius


class Categoricals(nn.Module):
    """An independent choice for each field of an action, from that field's logits.

    Attributes:
        flags: The size of a mask: one for each choice or, if `binary`, for each bit that may be 1.
    """

    meaning = "a logit for each choice"
    firsts: Tensor

    def __init__(self, counts: np.ndarray, firsts: np.ndarray, binary: bool = False) -> None:
        super().__init__()
        self.shape, self.counts, self.binary = counts.shape, counts.ravel().tolist(), binary
        self.width: int = sum(self.counts)
        self.flags = counts.size if binary else self.width
        self.register_buffer("firsts", torch.tensor(firsts.ravel()).long(), persistent=False)
        ignore_saved_bounds(self)

    def masked(self, logits: Tensor, legal: Tensor | None) -> Tensor:
        """The logits without the choices that `legal` forbids, or that the network gave -inf."""
        if legal is not None:
            if self.binary:
                legal = torch.stack([torch.ones_like(legal), legal], dim=2).flatten(1)
            logits = logits.where(legal, _ILLEGAL)
        return logits.clamp(min=_ILLEGAL)

    def forward(self, logits: Tensor, greedy: bool) -> Tensor:
        if not greedy:  # The largest of the logits plus Gumbel noise is a draw from their softmax.
            logits = logits - (-torch.rand_like(logits).clamp(min=1e-30).log()).log()
        choices = torch.stack([each.argmax(dim=1) for each in logits.split(self.counts, 1)], dim=1)
        return (choices + self.firsts).reshape(-1, *self.shape)

    def draws(self, logits: Tensor, actions: Tensor) -> Tensor:
        """What `log_prob` takes for these stored actions."""
        return actions.reshape(len(actions), -1).long() - self.firsts

    def log_prob(self, logits: Tensor, draws: Tensor) -> Tensor:
        pairs = zip(self._log_softmax(logits), draws.split(1, 1), strict=True)
        return torch.cat([each.gather(1, choice) for each, choice in pairs], dim=1).sum(dim=1)

    def entropy(self, logits: Tensor) -> Tensor:
        logs = torch.cat(self._log_softmax(logits), dim=1)
        return -(logs.exp() * logs).sum(dim=1).mean()

    def _log_softmax(self, logits: Tensor) -> list[Tensor]:
        return [each.log_softmax(dim=1) for each in logits.split(self.counts, 1)]


class ClippedGaussian(nn.Module):
    """A Gaussian whose draws are clipped to the space. Its units have the bounds at -1 and 1.

    PPO learns from the draw before it was clipped, and a row holds only the action. So for an
    action on a bound, `draws` takes a new one from that tail, which has the same distribution.
    With `tails`, such an action has the whole tail's probability (Fujita and Maeda, 2018).
    """

    meaning = "the action's means"
    flags = 0

    def __init__(self, space: spaces.Box, std: float, tails: bool) -> None:
        super().__init__()
        self.bounds, self.tails = Bounds(space), tails
        self.width = self.bounds.size
        self.log_std = nn.Parameter(torch.full([self.width], math.log(std)))
        ignore_saved_bounds(self)

    def masked(self, mean: Tensor, legal: Tensor | None) -> Tensor:
        """Continuous actions have no mask."""
        return mean

    def forward(self, mean: Tensor, greedy: bool) -> Tensor:
        drawn = mean if greedy else mean + self.log_std.exp() * torch.randn_like(mean)
        return self.bounds.stretch(drawn)

    def draws(self, mean: Tensor, actions: Tensor) -> Tensor:
        """What `log_prob` takes for these stored actions, which were drawn around `mean`."""
        if self.tails:
            return actions
        units, side, std = self.bounds.shrink(actions), self._side(actions), self.log_std.exp()
        tail = torch.special.ndtr(side * (units - mean) / std)
        noise = torch.special.ndtri((tail * torch.rand_like(tail)).clamp(1e-30, 1 - 1e-7))
        return units.where(side == 0, mean + side * std * noise)

    def log_prob(self, mean: Tensor, draws: Tensor) -> Tensor:
        """Up to a constant."""
        noise = ((self.bounds.shrink(draws) if self.tails else draws) - mean) / self.log_std.exp()
        logs = -0.5 * noise.square() - self.log_std
        if self.tails:
            side = self._side(draws)
            logs = logs.where(side == 0, torch.special.log_ndtr(side * noise))
        return logs.sum(dim=1)

    def entropy(self, mean: Tensor) -> Tensor:
        """That of the Gaussian before it is clipped."""
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()

    def _side(self, actions: Tensor) -> Tensor:
        """1 on the lower bound, -1 on the upper, and 0 between them."""
        actions = actions.reshape(-1, self.width).float()
        return (actions <= self.bounds.low).float() - (actions >= self.bounds.high).float()


def distribution_for(
    space: Space[Any], std: float, tails: bool = False
) -> Categoricals | ClippedGaussian:
    """PPO's distribution over this space."""
    match space:
        case spaces.Discrete():
            return Categoricals(np.array(space.n), np.array(space.start))
        case spaces.MultiDiscrete():
            return Categoricals(space.nvec, space.start)
        case spaces.MultiBinary():
            return Categoricals(np.full(space.shape, 2), np.zeros(space.shape), binary=True)
        case spaces.Box() if space.dtype.kind == "f":
            return ClippedGaussian(space, std, tails)
        case spaces.Box():
            counts = space.high.astype(np.float64) - space.low + 1
            if counts.max() <= _MOST_CHOICES:
                return Categoricals(counts.astype(np.int64), space.low.astype(np.int64))
    raise OptionError(
        "PPO needs Discrete, MultiDiscrete, MultiBinary or Box actions, and for whole numbers "
        f"bounds with at most {_MOST_CHOICES:,} choices between them. It can't act in {space}. "
        "Wrap the env in TransformAction."
    )
