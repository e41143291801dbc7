"""The collector's inner loop: choose actions, step the envs, record the step on a tape."""

import asyncio
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING

from headrace.actors.collect.group import Group
from headrace.actors.collect.outside import OutsideLoop
from headrace.actors.collect.rollout import FLAGS
from headrace.actors.collect.stopwatch import Stopwatch
from headrace.actors.policy import weight_store
from headrace.actors.policy.onnx.session import OnnxPolicy
from headrace.actors.policy.signature import Signature
from headrace.actors.policy.weight_store import WeightStore
from headrace.actors.transport.queue import Outlet
from headrace.storage.schema import Arrays, Schema

if TYPE_CHECKING:
    from headrace.actors.policy.policy import Policy

_YIELD_EVERY = 0.01  # Seconds of stepping after which the actor's other calls get their turn.


class Recorder:
    """Steps `groups`, with actions from `policy`, through `requests`, or else at random.

    With `requests` each group has a slot there, and steps while the others wait for actions.
    """

    def __init__(
        self,
        groups: list[Group],
        signature: Signature,
        policy: "Policy | OnnxPolicy | None",
        requests: Outlet | None,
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
        self._random_steps = steps if self._policy or self._requests else weight_store.UNLIMITED

    @property
    def unconfirmed(self) -> bool:
        """Whether the last step's rows may be handed on only after another step."""
        return any(group.envs.unconfirmed for group in self._groups)

    async def record(self, fit: Callable[[Schema], Arrays], first: int, end: int) -> Arrays:
        """Record the steps `[first, end)` of the tape that `fit` gives. Returns that tape."""
        tape, switch, words = fit(self.schema), self._clock.switch, self._store.words
        tape[FLAGS][first:end] = 0
        for group in self._groups:
            group.attach(tape)
        asked = False
        for step in range(first, end):
            if words[weight_store.PAUSED] or perf_counter() - self._yielded > _YIELD_EVERY:
                await self._breathe()
            at_random = self._random_steps > 0
            if self._requests and not at_random and not asked:
                for place in range(len(self._groups)):
                    self._ask(self._requests, place)
            # The last step asks for nothing: the next rollout may have to wait for new weights.
            asked = self._requests is not None and not at_random and step + 1 < end
            for place, group in enumerate(self._groups):
                group.begin(step)
                switch("inference")
                if at_random:
                    outputs, version = group.random_outputs(), -1
                elif self._policy:
                    self._policy.refresh()
                    outputs, version = self._policy.act(group.inputs), self._policy.version
                elif self._requests:
                    slot = await self._requests.returned(self._requests.slots[place])
                    outputs = {key: slot.arrays[key] for key in self._signature.outputs}
                    version = slot.reply
                switch("envs")
                with self._outside:
                    grown = group.act(step, outputs, version)
                if grown:
                    tape = self._widen(group, tape, fit)
                group.finish(step)
                if asked and self._requests:
                    self._ask(self._requests, place)
            if at_random:
                self._random_steps -= sum([group.actions_taken() for group in self._groups])
        return tape

    def _ask(self, requests: Outlet, place: int) -> None:
        slot, inputs = requests.slots[place], self._groups[place].inputs
        for key in self._signature.inputs:
            slot.arrays[key][...] = inputs[key]
        requests.commit(slot)

    def _widen(self, group: Group, tape: Arrays, fit: Callable[[Schema], Arrays]) -> Arrays:
        """Make room for the keys whose shapes the first row has shown."""
        recorded = {key: array.copy() for key, array in tape.items()}
        self.schema = self.schema | group.schema
        tape = fit(self.schema)
        for key, array in recorded.items():
            tape[key][...] = array
        for each in self._groups:
            each.attach(tape)
        return tape

    async def _breathe(self) -> None:
        await self.wait_until(lambda words: not words[weight_store.PAUSED], "paused")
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
