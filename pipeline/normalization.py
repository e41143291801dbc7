"""Running statistics as modules, which travel with a policy's weights and into checkpoints."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from headrace.storage import checks
from headrace.storage.errors import OptionError, SchemaError, missing_key
from headrace.storage.schema import MASK, REWARD, TERMINATED, TRAJ_IDS, Array, Key, as_key

_PRIOR = 1e-4  # The weight of the first mean and variance, 0 and 1, as in Gymnasium.
_EPISODES = 1 << 20  # Past this many returns under way, the one that has waited longest is dropped.
_FLAGS = ("terminated", "truncated", "done")


def _tensor(values: Any) -> torch.Tensor:
    return values if isinstance(values, torch.Tensor) else torch.as_tensor(values)


class _Moments(torch.nn.Module):
    """The mean and variance of all finite values so far, for each element of `shape`."""

    mean: torch.Tensor
    var: torch.Tensor
    count: torch.Tensor

    def __init__(
        self, shape: int | Sequence[int], epsilon: float, clip: float | None, allow_nan: bool
    ) -> None:
        super().__init__()
        checks.instance("allow_nan", allow_nan, bool, "True or False")
        self.allow_nan = allow_nan
        sizes = shape if isinstance(shape, Sequence) else [shape]
        self.shape = tuple(checks.whole("shape", size) for size in sizes)
        self.epsilon = checks.number("epsilon", epsilon, zero=False)
        self.clip = None if clip is None else checks.number("clip", clip, zero=False)
        for name, first in (("mean", 0.0), ("var", 1.0), ("count", _PRIOR)):
            self.register_buffer(name, torch.full(self.shape, first, dtype=torch.float64))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Follow the module to another device, but stay float64 when it is cast.

        In 16 bits the count would stop growing, and the mean would stop following the values.
        """

        def moved(statistic: torch.Tensor) -> torch.Tensor:
            result = fn(statistic)
            return result if result.dtype == statistic.dtype else statistic.to(result.device)

        super()._apply(moved, recurse)  # type: ignore[no-untyped-call]
        return self

    def extra_repr(self) -> str:
        return f"shape={self.shape}, clip={self.clip}"

    def _scaled(self, values: torch.Tensor, center: torch.Tensor | None) -> torch.Tensor:
        dtype = values.dtype if values.is_floating_point() else torch.float32
        if center is not None:
            values = values.to(center.dtype) - center
        values = (values / (self.var + self.epsilon).sqrt()).to(dtype)
        return values if self.clip is None else values.clamp(-self.clip, self.clip)

    def _rows(self, values: Any) -> torch.Tensor:
        """`values` as float64 `[rows, *shape]`."""
        rows = torch.as_tensor(values, dtype=torch.float64, device=self.mean.device).detach()
        self._check_shape(rows)
        return rows.reshape(-1, *self.shape)

    def _check_shape(self, values: torch.Tensor) -> None:
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return
        if self.shape and values.shape[-len(self.shape) :] != self.shape:
            raise SchemaError(
                f"{type(self).__name__} has the shape {list(self.shape)}, so it takes "
                f"[..., {', '.join(map(str, self.shape))}], not {list(values.shape)}."
            )

    def _check_finite(self, values: torch.Tensor) -> None:
        if not self.allow_nan and len(odd := values[~values.square().isfinite()]):
            raise SchemaError(
                f"{type(self).__name__}.update got {odd[0].item()}, which has no finite square. To "
                "leave such values out of the statistics, make it with allow_nan=True. Nothing "
                "was updated."
            )

    def _add(self, rows: torch.Tensor, counted: torch.Tensor | None = None) -> None:
        """Count the values, or those that are `counted`, by Chan's merge of two sets' moments."""
        finite = rows.square().isfinite()
        if counted is not None:
            finite &= counted
        added = finite.sum(0)
        mean = rows.where(finite, 0).sum(0) / added.clamp(min=1)
        squares = (rows - mean).where(finite, 0).square().sum(0)
        count, shift = self.count + added, mean - self.mean
        share = added / count
        var = (self.var + shift.square() * share) * (self.count / count) + squares / count
        sound = var.isfinite()
        self.mean.copy_((self.mean + shift * share).where(sound, self.mean))
        self.var.copy_(var.where(sound, self.var))
        self.count.copy_(count.where(sound, self.count))


class RunningNorm(_Moments):
    """`(x - mean) / sqrt(var + epsilon)`, as Gymnasium's `NormalizeObservation` computes it.

    Make it the policy's first layer. Calling it changes nothing: the learner calls `update`, and
    `update_policy` brings the statistics to the actors.

    Args:
        shape: Of one observation. Each element has statistics of its own.
        clip: Keep the result within plus and minus this.
        allow_nan: Leave NaN and infinite values out of an update, rather than refuse them. An
            update then never waits for a GPU.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        *,
        epsilon: float = 1e-8,
        clip: float | None = None,
        allow_nan: bool = False,
    ) -> None:
        super().__init__(shape, epsilon, clip, allow_nan)

    def forward(self, values: Any) -> torch.Tensor:
        self._check_shape(values := _tensor(values))
        return self._scaled(values, self.mean)

    def update(self, values: Any) -> None:
        """Count `[..., *shape]` values."""
        self._check_finite(rows := self._rows(values))
        self._add(rows)


class ReturnScale(_Moments):
    """Divides rewards by the deviation of the discounted return within episodes.

    Args:
        gamma: The discount.
        shape: That of one row's reward, if it is a vector. Each element gets its own scale.
        clip: Keep the result within plus and minus this.
        allow_nan: Leave NaN and infinite rewards out of an update, rather than refuse them.
    """

    def __init__(
        self,
        gamma: float,
        *,
        shape: int | Sequence[int] = (),
        epsilon: float = 1e-8,
        clip: float | None = None,
        allow_nan: bool = False,
    ) -> None:
        super().__init__(shape, epsilon, clip, allow_nan)
        self.gamma = checks.number("gamma", gamma, maximum=1)
        self._carried: dict[tuple[Key, int], Array] = {}  # The returns of unfinished episodes.

    def forward(self, rewards: Any) -> torch.Tensor:
        return self._scaled(_tensor(rewards), None)

    def update(
        self,
        rollout: Any,
        terminated: Any = None,
        truncated: Any = None,
        *,
        key: str | Key = REWARD,
    ) -> None:
        """Count a rollout's returns. Give each rollout once, in the order that they came.

        Args:
            rollout: `[envs, time]` or `[time]`, from any collectors. With `terminated`, it is bare
                rewards of that shape, and row `i` of each call must come from the same env.
            terminated: Where episodes terminate, for bare rewards.
            truncated: Where they are cut off, for bare rewards.
            key: Where the rewards are, as `("next", "agent", "reward")` for a group of agents.
        """
        key = as_key("key", key)
        if terminated is not None:
            steps = _bare_steps(rollout, terminated, truncated)
        elif hasattr(rollout, "batch_size") and truncated is None:
            steps = _rollout_steps(rollout, key)
        else:
            raise OptionError("ReturnScale.update takes a rollout, or rewards and `terminated`.")
        self._check_finite(self._rows(np.where(steps.real, steps.rewards, 0)))
        episodes, places = np.unique(steps.episodes, return_inverse=True)
        carried = np.zeros((len(episodes), *steps.rewards.shape[2:]))
        for place, episode in enumerate(episodes.tolist()):
            carried[place] = self._carried.pop((key, episode), 0)
        returns = np.empty_like(steps.rewards)
        with np.errstate(all="ignore"):
            for time, at in enumerate(places.reshape(steps.episodes.shape).T):
                now = returns[:, time] = self.gamma * carried[at] + steps.rewards[:, time]
                going_on = np.where(np.isfinite(now * now) & steps.real[:, time], now, carried[at])
                carried[at] = np.where(steps.ends[:, time], 0, going_on)
        for episode, total in zip(episodes.tolist(), carried, strict=True):
            if total.any():
                self._carried[key, episode] = total.copy()
        for old in list(itertools.islice(self._carried, max(0, len(self._carried) - _EPISODES))):
            del self._carried[old]
        real = np.broadcast_to(steps.real, returns.shape).copy()
        self._add(self._rows(np.where(real, returns, 0)), self._rows(real).bool())


class _RewardSteps(NamedTuple):
    """What `ReturnScale` needs of a rollout, as arrays that begin with `[envs, time]`.

    Attributes:
        ends: Where an episode ends, or an agent leaves it. It broadcasts to the rewards.
        real: Where a step is no padding, and its agent is present. It broadcasts too.
        episodes: A number that each step shares with the earlier steps of its episode.
    """

    rewards: Array
    ends: Array
    real: Array
    episodes: Array


def _bare_steps(rewards: Any, terminated: Any, truncated: Any) -> _RewardSteps:
    shape = tuple(np.shape(terminated))
    if shape[1:] == (1,) and shape[0] > 1:
        raise SchemaError(
            f"terminated is {list(shape)}, which may be one env's steps or one step of each env. "
            "Pass the first as [time], and the second as [envs, 1, 1], with the rewards alike."
        )
    if truncated is not None and tuple(np.shape(truncated)) != shape:
        raise SchemaError(
            f"terminated is {list(shape)}, but truncated {list(np.shape(truncated))}."
        )
    flags = [terminated] if truncated is None else [terminated, truncated]
    return _steps(shape[:2] if shape[2:] == (1,) else shape, rewards, flags, [], None, None)


def _rollout_steps(rollout: Any, key: Key) -> _RewardSteps:
    stored = dict(rollout.items(True, True))

    def values(*keys: Key) -> list[Any]:
        return [stored[name] for key in keys if (name := key if key[1:] else key[0]) in stored]

    for needed in (key, TERMINATED):
        if not values(needed):
            raise missing_key(needed, "ReturnScale.update", stored)
    flags = values(*((*level, flag) for level in {("next",), key[:-1]} for flag in _FLAGS))
    masks = values(MASK, (key[1], "mask")) if len(key) == 3 else values(MASK)
    ids, players = stored.get(TRAJ_IDS), stored.get("player")
    return _steps(tuple(rollout.batch_size), values(key)[0], flags, masks, ids, players)


def _steps(
    shape: tuple[int, ...], rewards: Any, flags: list[Any], masks: list[Any], ids: Any, players: Any
) -> _RewardSteps:
    """`shape` is that of the steps. With no `ids`, each env and player has its own episodes."""
    rewards = torch.as_tensor(rewards, dtype=torch.float64).numpy(force=True)
    if len(shape) > 2 or rewards.shape[: len(shape)] != shape:
        raise SchemaError(
            "ReturnScale.update takes steps of [envs, time] or [time], with a reward each, but "
            f"the steps are {list(shape)} and the rewards {list(rewards.shape)}."
        )
    grid, own_axes = (1, 1, *shape)[-2:], rewards.shape[len(shape) :]

    def array(values: Any) -> Array:
        return torch.as_tensor(values).numpy(force=True)

    def aligned(values: Any) -> Array:
        """One flag for each step, or for each of its agents, with the rewards' number of axes."""
        agents = np.shape(values)[len(shape) :][:1]
        axes = (*agents, *(1 for _ in own_axes))[: len(own_axes)]
        return array(values).reshape(*grid, *axes).astype(bool)

    ends, real = aligned(np.zeros(shape)), aligned(np.ones(shape))
    for flag in flags:
        ends = ends | aligned(flag)
    for mask in masks:
        real = real & aligned(mask)
    if ids is None:
        turns = np.zeros(grid, np.int64) if players is None else array(players).reshape(grid)
        episodes = -2 - (turns << 32 | np.arange(grid[0])[:, None])
    else:
        episodes = array(ids).reshape(grid)
    # Padding must not touch the return of the episode whose id it happens to have.
    padding = ~real.any(tuple(range(2, real.ndim))) & ~ends.any(tuple(range(2, ends.ndim)))
    return _RewardSteps(
        rewards.reshape(*grid, *own_axes), ends, real, np.where(padding, -1, episodes)
    )
