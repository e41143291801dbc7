"""Granting `total_steps` and `random_steps` to collectors whose number changes.

Invariant: every step of the budget is spare, or in one collector's grant. Steps move only through
the spare ones: a grant falls when its actor has agreed, or is gone and its stored steps are known.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from headrace.actors.policy.weights import UNLIMITED


@dataclass(eq=False)
class Grant:
    """One collector's steps, counted over all its actors.

    Attributes:
        envs: How many envs it has.
        position: Its steps that are stored.
        limit: No actor of its takes a step beyond this position.
        target: The limit that it should have. This is lower while it is asked to give steps back.
        random_until: The position up to which it acts at random.
    """

    envs: int = 0
    position: int = 0
    limit: int = 0
    target: int = 0
    random_until: int = 0

    def end_at(self, position: int) -> None:
        """Give back all steps beyond this position, which no actor can take any more."""
        self.limit = self.target = position


def whole_rollouts(steps: int, sizes: Sequence[int], *, in_rounds: bool = False) -> list[int]:
    """Each collector's steps: whole rollouts of its size, in turn, until they make `steps`."""
    rounds, rest = divmod(max(steps, 0), sum(sizes))
    shares, extra_round = [], in_rounds and rest > 0
    for size in sizes:
        shares.append(size * (rounds + (extra_round or rest > 0)))
        rest -= size
    return shares


class Budget:
    """The steps of one run.

    Args:
        total: The steps to take, or None for no end.
        random: How many of the first are random.
        length: The `rollout_length`.
        divisible: Whether the consumer takes part of a rollout, as a buffer does.
    """

    def __init__(self, total: int | None, random: int, length: int, *, divisible: bool) -> None:
        self.total, self._random = total, random
        self._length, self._divisible = length, divisible
        self.active: list[Grant] = []
        self._grants: set[Grant] = set()
        self._forgotten = 0

    @property
    def stored(self) -> int:
        """The steps that are stored. Any thread may ask."""
        return self._forgotten + sum(grant.position for grant in self._grants.copy())

    def is_met(self, steps: int) -> bool:
        return self.total is not None and steps >= self.total

    def forget(self, grant: Grant) -> None:
        """Keep only the count of a collector that is gone for good."""
        if grant in self._grants:
            self._grants.remove(grant)
            self._forgotten += grant.position

    def share_out(self, active: list[Grant]) -> None:
        """Grant the spare steps to the collectors that can take some, so that they end together.

        When one is new among them, those that hold more than their share are asked for it back.
        """
        joined, changed = not set(active) <= set(self.active), active != self.active
        self.active = active
        self._grants.update(active)
        if not active:
            return
        if changed and (random := self._random - self.stored) > 0:
            each_env = -(-random // sum(grant.envs for grant in active))
            for grant in active:
                grant.random_until = grant.position + each_env * grant.envs
        if self.total is None:
            for grant in active:
                grant.limit = grant.target = UNLIMITED
            return
        granted = sum(max(grant.limit, grant.position) for grant in self._grants)
        if (spare := max(0, self.total - self._forgotten - granted)) or joined:
            self.total += self._level(spare, ask_back=joined)

    def _level(self, spare: int, *, ask_back: bool) -> int:
        """Returns the steps that rounding up to whole rollouts has added."""
        left = spare + sum(max(0, grant.limit - grant.position) for grant in self.active)
        sizes = [grant.envs * self._length for grant in self.active]
        for grant, size, share in zip(self.active, sizes, whole_rollouts(left, sizes), strict=True):
            held, fair = max(grant.limit, grant.position), grant.position + share
            if (more := min(fair - held, spare)) > 0:
                more += 0 if self._divisible else -more % size
                grant.limit = grant.target = held + more
                spare -= more
            elif ask_back and fair < held:
                grant.target = fair
        return max(0, -spare)
