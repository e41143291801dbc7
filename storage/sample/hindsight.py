"""Hindsight experience replay (Andrychowicz et al., 2017): goals that were reached, as if meant."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from headrace.storage import checks
from headrace.storage.columns.gather import Gather
from headrace.storage.errors import OptionError, SchemaError, key_name, missing_key
from headrace.storage.sample.batch import Batch, on_host
from headrace.storage.sample.future import FUTURE, LaterRow
from headrace.storage.sample.rings import Rings
from headrace.storage.schema import CARRIERS, REWARD, Array, Key, Schema, under

ACHIEVED: Key = ("next", "observation", "achieved_goal")
_DESIRED = ("observation", "desired_goal"), ("next", "observation", "desired_goal")
_INFO: Key = ("next", "info")
_OWN = "_own"  # Before the keys that `compute_reward` needs, whichever the caller asked for.


@dataclass(frozen=True)
class Hindsight:
    """Has `sample` give a share of its rows a goal that this or a later row of theirs achieved.

    That goal replaces both `desired_goal`s, and the reward is computed anew. Flags stay.

    Attributes:
        compute_reward: As Gymnasium-Robotics' is: it gets arrays of the rows' next achieved goals
            and of their new goals, and a dict of their stored infos. It gives a reward for each.
        share: The share of each batch that is relabelled.
    """

    compute_reward: Callable[[Array, Array, dict[str, Any]], Any]
    share: float = 0.8

    def __post_init__(self) -> None:
        if not callable(self.compute_reward):
            raise OptionError(f"compute_reward must be callable, not {self.compute_reward!r}.")
        checks.number("share", self.share, maximum=1)

    def lookahead(self) -> LaterRow:
        """Not public: what reads the goals."""
        return _Goals((ACHIEVED,), 1.0)

    def relabel(self, batch: Batch, random: np.random.Generator) -> None:
        """Not public. It runs in the learner's process, so `compute_reward` is never pickled."""
        leaves = batch.leaves
        count = int(self.share * len(batch) + random.random())  # Rounded so as to be fair.
        chosen = random.permutation(len(batch))[:count]
        own = {key[1:]: on_host(leaves.pop(key))[chosen] for key in list(leaves) if key[0] == _OWN}
        if not count:
            return
        goals, info = on_host(leaves[FUTURE + ACHIEVED])[chosen], dict[str, Any]()
        achieved = own.pop(ACHIEVED)
        for key, values in own.items():
            level = info
            for name in key[len(_INFO) : -1]:
                level = level.setdefault(name, {})
            level[key[-1]] = values
        try:
            rewards = np.asarray(self.compute_reward(achieved, goals.copy(), info))
        except Exception as error:
            error.add_note("Hindsight calls compute_reward(achieved, desired, info) with arrays.")
            raise
        for key, values in ((_DESIRED[0], goals), (_DESIRED[1], goals), (REWARD, rewards)):
            if key in leaves:
                leaf = leaves[key] = on_host(leaves[key])
                leaf[chosen] = _fitted(values, leaf[chosen]) if key == REWARD else values


def _fitted(rewards: Array, stored: Array) -> Array:
    fits = rewards.size == stored.size and rewards.shape[:1] == stored.shape[:1]
    if not fits or rewards.dtype.kind not in "biuf":
        raise OptionError(
            f"compute_reward must give a reward for each of the {len(stored)} goals that it gets, "
            f"but it gave {rewards.dtype} {list(rewards.shape)}. Compare goals along axis=-1."
        )
    if stored.dtype.kind != "f" and (rewards.astype(stored.dtype) != rewards).any():
        raise SchemaError(f"compute_reward gave rewards that the stored {stored.dtype} can't hold.")
    return rewards.reshape(stored.shape)


@dataclass(frozen=True)
class _Goals(LaterRow):
    """Also gathers the keys of each row itself that `compute_reward` needs, which are `own`."""

    own: tuple[Key, ...] = ()

    def fit(self, stored: Schema, wanted: Schema) -> Self:
        for key in (ACHIEVED, *_DESIRED, REWARD):
            if key not in stored:
                raise missing_key(key, "Hindsight", stored)
            if stored[key].dtype in CARRIERS:
                raise SchemaError(f"Hindsight can't relabel {key_name(key)} of {stored[key]}.")
        for key in _DESIRED:
            goal, achieved = stored[key], stored[ACHIEVED]
            if goal.shape != achieved.shape or not np.can_cast(
                achieved.numpy, goal.numpy, "same_kind"
            ):
                raise SchemaError(
                    f"Hindsight needs goals alike, but {key_name(ACHIEVED)} is {achieved} and "
                    f"{key_name(key)} is {goal}."
                )
        own = (ACHIEVED, *(key for key in stored if under(key, _INFO) and key != _INFO))
        return replace(self, gives=super().fit(stored, wanted).gives, own=own)

    def derive(self, rings: Rings, gather: Gather, ids: Array, seed: int) -> dict[Key, Any]:
        own = {(_OWN, *key): leaf for key, leaf in gather(ids, self.own).items()}
        return super().derive(rings, gather, ids, seed) | own
