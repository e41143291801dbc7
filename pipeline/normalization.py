"""Running statistics as modules, which travel with a policy's weights and into checkpoints."""

import itertools
import logging
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from headrace.actors.collect.rollout import ID_BITS
from headrace.actors.envs.spaces import PLAYER
from headrace.storage import checks
from headrace.storage.errors import OptionError, SchemaError, missing_key
from headrace.storage.schema import DONE, MASK, REWARD, TERMINATED, TRAJ_IDS, Array, Key, as_key

_PRIOR = 1e-4  # The weight of the first mean and variance, 0 and 1, as in Gymnasium.
_TRACKS = 1 << 20  # Past this many returns under way, the one that has waited longest is dropped.

_log = logging.getLogger("headrace")


def _tensor(values: Any) -> torch.Tensor:
    return values if isinstance(values, torch.Tensor) else torch.as_tensor(values)


class _Moments(torch.nn.Module):
    """The mean and variance of all finite values so far, for each element of `shape`."""

    mean: torch.Tensor
    var: torch.Tensor
    count: torch.Tensor

    def __init__(self, shape: int | Sequence[int], epsilon: float, clip: float | None) -> None:
        super().__init__()
        sizes = shape if isinstance(shape, Sequence) else [shape]
        self.shape = tuple(checks.whole("shape", size) for size in sizes)
        self.epsilon = checks.number("epsilon", epsilon, zero=False)
        self.clip = None if clip is None else checks.number("clip", clip, zero=False)
        self._warned = False
        for name, first in (("mean", 0.0), ("var", 1.0), ("count", _PRIOR)):
            self.register_buffer(name, torch.full(self.shape, first, dtype=torch.float64))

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

    def _add(self, rows: torch.Tensor) -> None:
        """Chan's merge of two sets' moments."""
        finite = rows.square().isfinite()
        if not (self._warned or finite.all()):
            self._warned = True
            _log.warning(
                "%s.update got values that are NaN, infinite or too large to square, and leaves "
                "them out. Look for their source in the env.",
                type(self).__name__,
            )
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
    """

    def __init__(
        self, shape: int | Sequence[int], *, epsilon: float = 1e-8, clip: float | None = None
    ) -> None:
        super().__init__(shape, epsilon, clip)

    def forward(self, values: Any) -> torch.Tensor:
        self._check_shape(values := _tensor(values))
        return self._scaled(values, self.mean)

    def update(self, values: Any) -> None:
        """Count `[..., *shape]` values. Those that aren't finite are left out."""
        self._add(self._rows(values))


class ReturnScale(_Moments):
    """Divides rewards by the deviation of the discounted return, as `NormalizeReward` does.

    Args:
        gamma: The discount.
        shape: That of one row's reward, if it is a vector. Each element gets its own scale.
        clip: Keep the result within plus and minus this.
    """

    def __init__(
        self,
        gamma: float,
        *,
        shape: int | Sequence[int] = (),
        epsilon: float = 1e-8,
        clip: float | None = None,
    ) -> None:
        super().__init__(shape, epsilon, clip)
        self.gamma = checks.number("gamma", gamma, maximum=1)
        self._carried: dict[Hashable, Array] = {}  # The returns so far, by a name of their track.

    def forward(self, rewards: Any) -> torch.Tensor:
        return self._scaled(_tensor(rewards), None)

    def update(self, rollout: Any, terminated: Any = None, *, key: str | Key = REWARD) -> None:
        """Count a rollout's returns. Give each rollout once, in the order that they came.

        Args:
            rollout: `[envs, time]` or `[time]`, from any collectors. With `terminated`, it is bare
                rewards of that shape, whose envs keep their places from call to call.
            terminated: Where episodes terminate, for bare rewards.
            key: Where the rewards are, as `("next", "agent", "reward")` for a group of agents.
        """
        steps = _Steps(rollout, terminated, as_key("key", key))
        self._check_shape(torch.from_numpy(steps.rewards))
        tracks, envs = steps.tracks(), np.arange(len(steps.rewards))
        carried = np.zeros((len(envs), steps.players.max(initial=0) + 1, *steps.rewards.shape[2:]))
        for track in tracks:
            begun = track.first if track.first in self._carried else track.env
            carried[track.place] = self._carried.pop(begun, 0)
        returns = np.empty_like(steps.rewards)
        with np.errstate(all="ignore"):
            for time in range(returns.shape[1]):
                before = carried[places := (envs, steps.players[:, time])]
                kept = np.where(steps.terminated[:, time], 0, self.gamma * before.T).T
                now = returns[:, time] = kept + steps.rewards[:, time]
                counts = (np.isfinite(now * now).T & steps.real[:, time]).T
                carried[places] = np.where(counts, now, before)
        for track in tracks:
            self._carried[track.last or track.env] = carried[track.place].copy()
        for old in list(itertools.islice(self._carried, max(0, len(self._carried) - _TRACKS))):
            del self._carried[old]
        self._add(self._rows(returns[steps.real]))


class _Track(NamedTuple):
    """One player's steps in one row of a rollout.

    Attributes:
        env: Names it in every rollout, as long as those come whole.
        first: Names the episode that it begins in, and `last` the one that it leaves unfinished.
    """

    place: tuple[int, int]
    env: Hashable
    first: Hashable
    last: Hashable


class _Steps:
    """What `ReturnScale` needs of a rollout, as `[envs, time]` arrays."""

    def __init__(self, rollout: Any, terminated: Any, key: Key) -> None:
        if terminated is not None:
            shape, given = tuple(np.shape(terminated)), {key: rollout, TERMINATED: terminated}
            shape = shape[:2] if shape[2:] == (1,) else shape
        elif hasattr(rollout, "batch_size"):
            shape = tuple(rollout.batch_size)
            wanted = key, TERMINATED, DONE, TRAJ_IDS, PLAYER, MASK
            given = {k: value for k in wanted if (value := rollout.get(k, None)) is not None}
            for needed in (key, TERMINATED):
                if needed not in given:
                    raise missing_key(needed, "ReturnScale.update", rollout.keys(True, True))
        else:
            raise OptionError("ReturnScale.update takes a rollout, or rewards and `terminated`.")
        rewards = torch.as_tensor(given[key], dtype=torch.float64).numpy(force=True)
        if len(shape) > 2 or rewards.shape[: len(shape)] != shape:
            raise SchemaError(
                "ReturnScale.update takes steps of [envs, time] or [time], with a reward each, but "
                f"the steps are {list(shape)} and the rewards {list(rewards.shape)}."
            )
        grid = (1, 1, *shape)[-2:]

        def column(key: Key, default: int) -> Array:
            values = torch.as_tensor(given.get(key, np.full(grid, default)))
            return values.numpy(force=True).reshape(grid)

        self.rewards = rewards.reshape(*grid, *rewards.shape[len(shape) :])
        self.terminated, self.real = column(TERMINATED, 0) != 0, column(MASK, 1) != 0
        self.players, self._ids, self._done = (
            column(PLAYER, 0),
            column(TRAJ_IDS, -1),
            column(DONE, 0),
        )

    def tracks(self) -> list[_Track]:
        tracks, rows_of = [], Counter[int]()
        for row, (ids, players) in enumerate(zip(self._ids, self.players, strict=True)):
            collector = int(ids.max(initial=-1)) >> ID_BITS
            rows_of[collector] += 1
            for player in set(players[self.real[row]].tolist()):
                first, last = np.flatnonzero(self.real[row] & (players == player))[[0, -1]]
                goes_on = ids[last] >= 0 and not self._done[row, last]
                env = collector, rows_of[collector], player
                names = (int(ids[first]), player), (int(ids[last]), player) if goes_on else None
                tracks.append(_Track((row, player), env, *names))
        return tracks
