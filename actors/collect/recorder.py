"""The collector's inner loop: choose actions, step the envs, record the step on a tape."""

import asyncio
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING

from headrace.actors.collect.group import Group
from headrace.actors.collect.rollout import FLAGS
from headrace.actors.collect.stopwatch import Stopwatch
from headrace.actors.envs.outside import OutsideLoop
from headrace.actors.policy.spec import Signature
from headrace.actors.policy.weights import PAUSED, UNLIMITED, WeightStore
from headrace.actors.transport.queue import Sender
from headrace.storage.schema import Arrays, Schema

if TYPE_CHECKING:
    from headrace.actors.policy.torch_policy import TorchPolicy

_YIELD_EVERY = 0.01  # Seconds of stepping after which the actor's other calls get their turn.


class Recorder:
    """Steps `groups`, with actions from `policy`, through `requests`, or else at random.

    With `requests` each group has a slot there, and steps while the others wait for actions.
    """

    def __init__(
        self,
        groups: list[Group],
        signature: Signature,
        policy: "TorchPolicy | None",
        requests: Sender | None,
        store: WeightStore,
        random_steps: int,
        clock: Stopwatch,
        outside: OutsideLoop,
    ) -> None:
        self.schema = groups[0].schema
        self._groups, self._signature, self._policy = groups, signature, policy
        self._requests, self._store, self._clock = requests, store, clock
        self.act_at_random(random_steps)
        self._outside = outside
        self._yielded = perf_counter()
        for group, slot in zip(groups, requests.slots if requests else (), strict=False):
            slot.fit(signature.inputs | signature.outputs, (group.envs.count,))

    def act_at_random(self, steps: int) -> None:
        """For so many further steps, or for ever if there is no policy."""
        self._random_steps = steps if self._policy or self._requests else UNLIMITED

    @property
    def unconfirmed(self) -> bool:
        """Whether the last step's rows may be handed on only after another step."""
        return any(group.envs.unconfirmed for group in self._groups)

    async def record(self, fit: Callable[[Schema], Arrays], first: int, end: int) -> Arrays:
        """Record the steps `[first, end)` of the tape that `fit` gives. Returns that tape."""
        self._fit, self._tape = fit, fit(self.schema)
        self._tape[FLAGS][first:end] = 0
        for group in self._groups:
            group.attach(self._tape)
        step = first
        if self._policy:
            self._policy.begin_rollout(end - first)
        while step < end:
            if self._must_breathe():
                await self._breathe()
            if self._random_steps > 0:
                with self._outside:
                    step = self._at_random(step)
            elif self._policy:
                with self._outside:
                    step = self._with_policy(self._policy, step, end)
            elif self._requests:
                step = await self._with_requests(self._requests, step, end)
        return self._tape

    # Each of these three takes one step or more, and returns the number of the next.

    def _at_random(self, step: int) -> int:
        for group in self._groups:
            group.begin(step)
            self._clock.switch("inference")
            self._take(group, step, group.random_outputs(), -1)
            self._random_steps -= group.actions_taken()
        return step + 1

    def _with_policy(self, policy: "TorchPolicy", first: int, end: int) -> int:
        [group] = self._groups
        for step in range(first, end):
            group.begin(step)
            self._clock.switch("inference")
            policy.refresh()
            self._take(group, step, policy.act(group.inputs), policy.version)
            if self._must_breathe():
                break
        return step + 1

    async def _with_requests(self, requests: Sender, first: int, end: int) -> int:
        for place in range(len(self._groups)):
            self._ask(requests, place)
        for step in range(first, end):
            if self._must_breathe():
                await self._breathe()
            for place, group in enumerate(self._groups):
                group.begin(step)
                self._clock.switch("inference")
                slot = await requests.returned(requests.slots[place])
                outputs = {key: slot.arrays[key] for key in self._signature.outputs}
                with self._outside:
                    self._take(group, step, outputs, slot.reply)
                if step + 1 < end:  # The next rollout may have to wait for new weights.
                    self._ask(requests, place)
        return end

    def _take(self, group: Group, step: int, outputs: Arrays, version: int) -> None:
        self._clock.switch("envs")
        if group.act(step, outputs, version):
            self._widen(group)
        group.finish(step)

    def _must_breathe(self) -> bool:
        paused = self._store.words[PAUSED]
        return bool(paused) or perf_counter() - self._yielded > _YIELD_EVERY

    def _ask(self, requests: Sender, place: int) -> None:
        slot, inputs = requests.slots[place], self._groups[place].inputs
        for key in self._signature.inputs:
            slot.arrays[key][...] = inputs[key]
        requests.commit(slot)

    def _widen(self, group: Group) -> None:
        """Make room for the keys whose shapes the first row has shown."""
        recorded = {key: array.copy() for key, array in self._tape.items()}
        self.schema = self.schema | group.schema
        tape = self._tape = self._fit(self.schema)
        for key, array in recorded.items():
            tape[key][...] = array
        for each in self._groups:
            each.attach(tape)

    async def _breathe(self) -> None:
        await self.wait_until(lambda words: not words[PAUSED], "paused")
        for _ in range(4):  # A call from outside takes a few turns of the loop.
            await asyncio.sleep(0)
        self._yielded = perf_counter()

    async def wait_until(self, condition: Callable[[memoryview], bool], activity: str) -> None:
        notifier, before = self._store.notifier, self._clock.activity
        while True:
            mark = notifier.mark()
            if condition(self._store.words):
                self._clock.switch(before)
                return
            self._clock.switch(activity)
            await notifier.wait(mark, 1.0)
