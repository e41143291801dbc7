"""Hindsight experience replay (Andrychowicz et al., 2017): goals that were reached, as if meant."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np

from headrace.storage import checks
from headrace.storage.columns.gather import Gather
from headrace.storage.errors import OptionError, SchemaError, key_name, missing_key
from headrace.storage.sample.batch import Batch, on_host
from headrace.storage.sample.future import FUTURE, LaterRow
from headrace.storage.sample.rings import Rings
from headrace.storage.schema import (
    CARRIERS,
    DISCOUNT,
    DONE,
    REWARD,
    TERMINATED,
    TERMINATES,
    TRUNCATED,
    Array,
    Field,
    Key,
    Schema,
    under,
)

ACHIEVED: Key = ("next", "observation", "achieved_goal")
_DESIRED = ("observation", "desired_goal"), ("next", "observation", "desired_goal")
_INFO: Key = ("next", "info")
_OWN: Key = ("_own",)  # Before the keys that relabelling needs, whichever the caller asked for.
_TERMINATES: Key = ("_terminates",)  # Whether the row's episode ended by terminating.

GoalFunction = Callable[[Any, Any, dict[str, Any]], Any]


@dataclass(frozen=True)
class Hindsight:
    """Has `sample` give a share of its rows a goal that this or a later row of theirs achieved.

    That goal replaces both `desired_goal`s, and the reward and the flags are computed anew.

    Attributes:
        compute_reward: As Gymnasium-Robotics' is: it gets arrays of the rows' next achieved goals
            and of their new goals, and a dict of their stored infos. It gives a reward for each.
        compute_terminated: Gets the same, and gives a bool for each. Without it, episodes that
            terminate are refused, as that may depend on the goal.
        share: The share of each batch that is relabelled. It may also be the second argument.
    """

    compute_reward: GoalFunction
    compute_terminated: GoalFunction | None = None
    share: float = 0.8

    def __post_init__(self) -> None:
        second: object = self.compute_terminated
        if isinstance(second, Real) and not isinstance(second, bool):
            object.__setattr__(self, "share", second)
            object.__setattr__(self, "compute_terminated", None)
        if not callable(self.compute_reward):
            raise OptionError(f"compute_reward must be callable, not {self.compute_reward!r}.")
        checks.optional_callable("compute_terminated", self.compute_terminated)
        checks.number("share", self.share, maximum=1)

    def lookahead(self) -> LaterRow:
        """Not public: what reads the goals."""
        return _Goals((ACHIEVED,), 1.0)

    def relabel(self, batch: Batch, random: np.random.Generator, gamma: float | None) -> None:
        """Not public. It runs in the learner's process, so the functions are never pickled."""
        leaves = batch.leaves
        if (
            leaves.pop(_TERMINATES, np.empty(0)).any()
            and self.share
            and not self.compute_terminated
        ):
            raise OptionError(
                "Some of these episodes terminate, and with another goal they may do so elsewhere. "
                "Pass hr.Hindsight(compute_reward, compute_terminated=), which gets the same "
                "arguments and gives a bool for each row."
            )
        count = int(self.share * len(batch) + random.random())  # Rounded so as to be fair.
        chosen = random.permutation(len(batch))[:count]
        own = {k[1:]: on_host(leaves.pop(k))[chosen] for k in list(leaves) if under(k, _OWN)}
        if not count:
            return
        goals = on_host(leaves[FUTURE + ACHIEVED])[chosen]
        new = dict.fromkeys(_DESIRED, goals)

        def computed(name: str, function: GoalFunction, stored: Array) -> Array:
            arguments = own[ACHIEVED].copy(), goals.copy(), _nested(own, _INFO)
            try:
                result = np.asarray(function(*arguments))
            except Exception as error:
                error.add_note(f"Hindsight calls {name}(achieved, desired, info) with arrays.")
                raise
            return _fitted(name, result, stored)

        new[REWARD] = computed("compute_reward", self.compute_reward, own[REWARD])
        if self.compute_terminated:
            terminated = computed(
                "compute_terminated", self.compute_terminated, np.empty(count, bool)
            )
            truncated = own[TRUNCATED].reshape(count) != 0 if TRUNCATED in own else False
            new |= {TERMINATED: terminated, DONE: terminated | truncated}
            if gamma is not None:
                new[DISCOUNT] = gamma * ~terminated
        for key in new.keys() & leaves.keys():
            leaf = leaves[key] = on_host(leaves[key])
            leaf[chosen] = new[key].reshape(count, *leaf.shape[1:])


def _nested(leaves: dict[Key, Array], group: Key) -> Any:
    """A copy of one key's values, or a nested dict of those under it."""
    if group in leaves:
        return leaves[group].copy()
    names = dict.fromkeys(key[len(group)] for key in leaves if under(key, group))
    return {name: _nested(leaves, (*group, name)) for name in names}


def _fitted(name: str, result: Array, stored: Array) -> Array:
    """What a user's function gave, if it can take the place of `stored`."""
    fits = result.size == stored.size and result.shape[:1] == stored.shape[:1]
    if not fits or result.dtype.kind not in "biuf":
        raise OptionError(
            f"{name} must give a {'reward' if name == 'compute_reward' else 'bool'} for each of "
            f"the {len(stored)} goals that it gets, but it gave {result.dtype} "
            f"{list(result.shape)}. Compare goals along axis=-1."
        )
    if not np.isfinite(result).all():
        raise SchemaError(f"{name} gave values that are NaN or infinite.")
    if stored.dtype.kind != "f" and (result.astype(stored.dtype) != result).any():
        raise SchemaError(f"{name} gave values that the stored {stored.dtype} can't hold.")
    return result.astype(stored.dtype)


@dataclass(frozen=True)
class _Goals(LaterRow):
    """Also gathers the keys of each row itself that relabelling needs, which are `own`."""

    own: tuple[Key, ...] = ()

    def fit(self, stored: Schema, wanted: Schema) -> Self:
        achieved, *desired = (_goal(stored, key) for key in (ACHIEVED, *_DESIRED))
        if REWARD not in stored:
            raise missing_key(REWARD, "Hindsight", stored)
        for field in (achieved, stored[REWARD]):
            if field.dtype in CARRIERS or field.variable:
                raise SchemaError(f"Hindsight can't relabel goals or rewards of {field.dtype}.")
        for key, goal in zip(_DESIRED, desired, strict=True):
            if (
                goal.shape != achieved.shape
                or goal.dtype in CARRIERS
                or not np.can_cast(achieved.numpy, goal.numpy, "same_kind")
            ):
                raise SchemaError(
                    f"Hindsight needs goals alike, but {key_name(ACHIEVED)} is "
                    f"{achieved} and {key_name(key)} is {goal}."
                )
        needed = ACHIEVED, _INFO, REWARD, TRUNCATED
        own = tuple(key for key in stored if any(under(key, group) for group in needed))
        return replace(super().fit(stored, wanted), own=own)

    def derive(self, rings: Rings, gather: Gather, ids: Array, seed: int) -> dict[Key, Any]:
        own = {_OWN + key: leaf for key, leaf in gather(ids, self.own).items()}
        own[_TERMINATES] = rings.reach(ids, rings.layout.rows).flags & TERMINATES
        return super().derive(rings, gather, ids, seed) | own


def _goal(stored: Schema, goal: Key) -> Field:
    if goal in stored:
        return stored[goal]
    if any(under(key, goal) for key in stored):
        raise SchemaError(
            f"Hindsight needs each goal as one array, but {key_name(goal)} is a group of keys. "
            "Wrap the env to give flat goals, with gymnasium.spaces.flatten."
        )
    raise missing_key(goal, "Hindsight", stored)
