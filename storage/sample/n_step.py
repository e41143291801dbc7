"""N-step returns: rewards summed over the next steps, and the other `"next"` keys from the last.

An agent that leaves before the others has a shorter window than its row. Its group's keys come from
its own last step, and the group gets a discount for each agent.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from headrace.storage.columns.gather import Gather
from headrace.storage.errors import SchemaError, missing_key
from headrace.storage.sample.batch import on_host
from headrace.storage.sample.rings import Rings
from headrace.storage.schema import (
    CARRIERS,
    DISCOUNT,
    REWARD,
    STEPS,
    TERMINATES,
    Array,
    Field,
    Key,
    Schema,
    under,
)

_AT_A_TIME = 1 << 20  # Steps whose rewards are gathered at once.


class _GroupKeys(NamedTuple):
    """The keys of a group whose agents have episode flags of their own.

    Attributes:
        flags: Those that are stored. The first says whether an agent has terminated.
        lasts: The wanted keys that come from an agent's last step.
    """

    name: str
    flags: tuple[Key, ...]
    reward: Key | None
    lasts: tuple[Key, ...]


@dataclass(frozen=True)
class NStep:
    """The `Lookahead` that sums rewards over up to `rows` steps of one episode."""

    rows: int
    gamma: float
    rewards: tuple[Key, ...] = ()
    lasts: tuple[Key, ...] = ()
    groups: tuple[_GroupKeys, ...] = ()
    gives: Schema = field(default_factory=dict)
    adds: tuple[Key, ...] = ()

    def fit(self, stored: Schema, wanted: Schema) -> Self:
        if not any(map(_is_reward, stored)):
            raise missing_key(REWARD, "An n-step sample", stored)
        ahead = {key: field for key, field in wanted.items() if key[0] == "next"}
        for key in filter(_is_reward, ahead):
            if ahead[key].dtype in CARRIERS or ahead[key].numpy.kind in "cO":
                raise SchemaError(f"An n-step sample can't sum {ahead[key].dtype} rewards.")
        # Beside rewards with no last axis, a column of discounts would broadcast to a matrix.
        shape = () if REWARD in stored and not stored[REWARD].shape else (1,)
        added = {STEPS: Field(shape, "int64"), DISCOUNT: Field(shape, "float32")}
        groups = _groups(stored, wanted)
        for group in groups:
            agents = stored[group.flags[0]].shape
            added[group.name, *STEPS] = Field(agents, "int64")
            added[group.name, *DISCOUNT] = Field(agents, "float32")
        by_agent = {key for group in groups for key in (group.reward, *group.lasts)}
        if self.rows == 1:  # The row's own values stand, and only a sum changes a reward's type.
            summed = [k for k in filter(_is_reward, ahead) if ahead[k].numpy.kind != "f"]
            ahead = {key: f for key, f in ahead.items() if key in by_agent or key in summed}
        by_row = [key for key in ahead if key not in by_agent]
        return replace(
            self,
            rewards=tuple(filter(_is_reward, by_row)),
            lasts=tuple(key for key in by_row if not _is_reward(key)),
            groups=groups,
            gives=ahead | added,
            adds=tuple(added),
        )

    def derive(self, rings: Rings, gather: Gather, ids: Array, seed: int) -> dict[Key, Any]:
        starts = ids.ravel()
        hops, lasts, flags = rings.reach(starts, self.rows - 1)
        steps = hops + (starts >= 0)
        width = int(steps.max())
        discounts = (self.gamma ** np.arange(width + 1)).astype(np.float32)
        discounts[0] = 0  # For padding, and for episodes that terminated.
        goes_on = flags < TERMINATES

        def along_windows(lines: slice) -> dict[Key, Any]:
            windows, _ = rings.follow(starts[lines], width)
            # A write may have linked more rows since the steps were counted.
            windows[np.arange(width) >= steps[lines, None]] = -1
            part = {key: gather.returns(key, windows, self.gamma) for key in self.rewards}
            for group in self.groups:
                part |= self._for_each_agent(group, gather, windows, goes_on[lines])
            return part

        count = max(1, _AT_A_TIME // width)
        firsts = range(0, len(starts), count) if self.rewards or self.groups else ()
        parts = [along_windows(slice(first, first + count)) for first in firsts]
        derived = parts[0] if parts else {}
        if len(parts) > 1:
            derived = {key: np.concatenate([on_host(p[key]) for p in parts]) for key in derived}
        derived |= {STEPS: steps, DISCOUNT: discounts[steps * goes_on]}
        leaves = gather(lasts.reshape(ids.shape), self.lasts) if self.lasts else {}
        for key, values in derived.items():
            leaves[key] = values.reshape(ids.shape + self.gives[key].shape)
        return leaves

    def _for_each_agent(
        self, group: _GroupKeys, gather: Gather, windows: Array, goes_on: Array
    ) -> dict[Key, Array]:
        """A group's derived keys, as `[windows, agents, ...]`."""
        gathered = gather(windows, group.flags)
        flags = [on_host(gathered[key]).reshape(*windows.shape, -1) != 0 for key in group.flags]
        left = np.logical_or.reduce(flags)
        row_steps = (windows >= 0).sum(1, keepdims=True)
        steps = np.where(left.any(1), left.argmax(1) + 1, row_steps)
        lines, agents = np.indices(steps.shape, sparse=True)
        bootstraps = np.where(left.any(1), ~flags[0][lines, steps - 1, agents], goes_on[:, None])
        discounts = self.gamma**steps * (bootstraps & (steps > 0))
        leaves = {
            (group.name, *STEPS): steps,
            (group.name, *DISCOUNT): discounts.astype(np.float32),
        }
        last_ids, places = np.unique(windows[lines, steps - 1], return_inverse=True)
        for key, values in gather(last_ids, group.lasts).items():
            leaves[key] = on_host(values)[places.reshape(steps.shape), agents]
        if group.reward:
            rewards = on_host(gather(windows, (group.reward,))[group.reward])
            times = np.arange(windows.shape[1])[:, None]
            weights = self.gamma**times * (times < steps[:, None])
            total = np.einsum("ita...,ita->ia...", rewards, weights)
            leaves[group.reward] = total.astype(
                rewards.dtype if rewards.dtype.kind == "f" else "f4"
            )
        return leaves


def _groups(stored: Schema, wanted: Schema) -> tuple[_GroupKeys, ...]:
    groups = []
    for reward in stored:
        if reward == REWARD or not _is_reward(reward):
            continue
        name, agents = reward[1], stored[reward].shape[:1]
        named = (("next", name, flag) for flag in ("terminated", "done", "truncated"))
        flags = tuple(k for k in named if k in stored and stored[k].shape in (agents, (*agents, 1)))
        if not agents or not flags or flags[0][-1] == "truncated":
            continue
        own = [k for k in wanted if under(k, reward[:2]) and stored[k].shape[:1] == agents]
        if own:
            lasts = tuple(key for key in own if key != reward)
            groups.append(_GroupKeys(name, flags, reward if reward in own else None, lasts))
    return tuple(groups)


def _is_reward(key: Key) -> bool:
    """The env's reward, or that of a group of agents."""
    return key == REWARD or (
        len(key) == 3 and key[::2] == REWARD and key[1] not in ("observation", "info", "state")
    )
