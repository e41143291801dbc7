"""Sharing `total_steps` and `random_steps` among collectors whose number changes.

Invariant: the quotas add up to no more than the budget, as steps are given to one collector only
after another has given them up. The run has finished when none is spare and each quota is met.
"""

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING

from headrace.actors.policy.weights import UNLIMITED
from headrace.control import placement

if TYPE_CHECKING:
    from headrace.control.collectors import CollectorWorker
    from headrace.control.crew import Crew


class Budget:
    """`done` are the steps of earlier runs.

    Attributes:
        uneven: Whether `share_out` has something to do.
    """

    def __init__(self, crew: "Crew", done: int) -> None:
        self.uneven = False
        self._crew, self._plan, self._done = crew, crew.plan, done
        self._total: int | None = None

    @property
    def spare(self) -> int:
        """The steps that are in nobody's quota."""
        crew = self._crew
        held = sum(max(each.quota, each.position) for each in crew.collectors + crew.leaving)
        return 0 if self._total is None else max(0, self._total - crew.gone_steps - held)

    def taken(self, positions: Mapping[int, int]) -> bool:
        """Whether all steps are in these positions, by writer. Any thread may ask."""
        if self._total is None:
            return False
        crew, gone = self._crew, self._crew.gone_steps  # Read first, so that none counts twice.
        taken = {each: positions.get(each.writer, 0) for each in crew.collectors + crew.leaving}
        all_met = all(steps >= each.quota for each, steps in taken.items())
        return all_met and gone + sum(taken.values()) >= self._total

    def divide(self) -> None:
        """Give the first collectors their shares."""
        plan, collectors = self._plan, self._crew.collectors
        steps = plan.total_steps and plan.total_steps - self._done
        sizes = [each.rollout_steps for each in collectors]
        quotas = placement.quotas(steps, sizes, in_rounds=plan.max_policy_lag is not None)
        self._total = None if steps is None else sum(quotas)
        for each, quota, random in zip(collectors, quotas, self._random(collectors), strict=True):
            each.quota, each.random_until = quota, random

    def _random(self, collectors: list["CollectorWorker"]) -> list[int]:
        left = max(0, self._plan.random_steps - self._done - self._crew.steps)
        envs = [each.ready.envs for each in collectors]
        each_env = -(-left // (sum(envs) or 1))
        return [each_env * count for count in envs]

    async def share_out(self) -> None:
        """Even out what is left among the collectors that can still take steps."""
        self.uneven, collectors = False, self._crew.collectors
        able = [each for each in collectors if not (each.pending or (each.done and each.started))]
        shares = zip(able, self._random(able), strict=True)
        await asyncio.gather(*(each.act_at_random(steps) for each, steps in shares if steps))
        if self._total is None:
            await self._limit({each: UNLIMITED for each in able if each.quota < UNLIMITED})
            return
        await self._limit({each: 0 for each in collectors if each.pending})
        if able:
            await self._even_out(able)
        for each in able:  # Those in their last rollouts refuse more.
            if spare := self.spare:
                await self._limit({each: each.quota + self._whole(each, spare)})
        if spare := self.spare:
            finished = [each for each in collectors if each.done and not each.pending]
            self.uneven = True
            for each in finished[:1]:
                each.renew(self._whole(each, spare))
                self._crew.supervisor.add(each)

    async def _even_out(self, able: list["CollectorWorker"]) -> None:
        left = self.spare + sum(max(0, each.quota - each.position) for each in able)
        shares = placement.quotas(left, [each.rollout_steps for each in able], in_rounds=False)
        fair = {each: each.position + share for each, share in zip(able, shares, strict=True)}
        await self._limit({each: quota for each, quota in fair.items() if quota < each.quota})
        spare, raised = self.spare, {}
        for each, quota in fair.items():
            if (more := min(quota - each.quota, spare)) > 0:
                raised[each] = each.quota + self._whole(each, more)
                spare -= raised[each] - each.quota
        await self._limit(raised)

    def _whole(self, collector: "CollectorWorker", steps: int) -> int:
        """Only a buffer takes part of a rollout."""
        return steps if self._plan.buffered else steps + -steps % collector.rollout_steps

    async def _limit(self, quotas: dict["CollectorWorker", int]) -> None:
        async def limit(collector: "CollectorWorker", quota: int) -> None:
            if not await collector.limit(quota):
                self.uneven = True
            self._crew.supervisor.add(collector)  # It may have had nothing to do until now.

        await asyncio.gather(*(limit(each, quota) for each, quota in quotas.items()))
