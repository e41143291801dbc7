"""Where a rollout worker gets its actions: at random, from a policy here, or from a server.

This file imports no PyTorch, so a collector that has no policy of its own needs none.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from headrace.actors.policy.spec import Signature
from headrace.actors.transport.queue import Sender
from headrace.storage.schema import Arrays

RANDOM_VERSION = -1

Result = tuple[Arrays, int]
"""The outputs for a batch, and the version of the weights that chose them."""


class ActionSource(ABC):
    """Chooses actions for numbered groups of envs. Each group has one request open at a time.

    A rollout worker calls it like this:

        source.begin_rollout(steps)
        for _ in range(steps):
            result = source.submit(group, inputs)
            ...  # Other groups may step meanwhile.
            while not (result := result or source.result(group)):
                await source.wait(group)

    Attributes:
        signature: The keys and fields of the inputs and outputs.
    """

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self._random, self._steps_to_check = random.Random(0), 0

    def begin_rollout(self, steps: int) -> None:
        """Choose one of the next `steps` requests, at which a compiled policy is checked."""
        self._steps_to_check = self._random.randint(1, min(steps, self._steps_to_check or steps))

    def _is_checked_step(self) -> bool:
        """Count a request, and say whether it is the chosen one."""
        if not self._steps_to_check:
            return False
        self._steps_to_check -= 1
        return not self._steps_to_check

    @abstractmethod
    def submit(self, group: int, inputs: Arrays) -> Result | None:
        """Ask for the actions of a batch of any size. Returns the answer, if it comes at once.

        A policy may change `inputs` in place. An answer is valid until the next request.
        """

    def result(self, group: int) -> Result | None:
        """The answer that `submit` didn't have, or None if it has yet to come.

        It is valid until the group's next request, so only such a source can serve several groups.
        """
        return None

    async def wait(self, group: int) -> None:  # noqa: B027
        """Return once the group's request is answered."""


class RandomSource(ActionSource):
    """Takes the actions from `draw(group, inputs)`.

    Recurrent state stays as it is, and the policy's other outputs are zero.
    """

    def __init__(self, signature: Signature, draw: Callable[[int, Arrays], Arrays]) -> None:
        super().__init__(signature)
        self._draw = draw

    def submit(self, group: int, inputs: Arrays) -> Result:
        outputs = self._draw(group, inputs)
        for key, field in self.signature.outputs.items():
            if key[0] == "next":
                outputs[key] = inputs[key[1:]]
            elif key not in outputs:
                count = len(next(iter(inputs.values())))
                outputs[key] = np.zeros((count, *field.shape), field.numpy)
        return outputs, RANDOM_VERSION


class RemoteSource(ActionSource):
    """Asks an inference server. Each group has a slot of `sender`, for up to its size in `groups`.

    A request's note says whether to check the policy on it. The server writes the outputs
    into the slot, and replies with the version.
    """

    def __init__(self, signature: Signature, sender: Sender, groups: Sequence[int]) -> None:
        super().__init__(signature)
        self._sender, self._schema = sender, signature.inputs | signature.outputs
        for slot, size in zip(sender.slots, groups, strict=True):
            slot.fit(self._schema, (size,))

    def submit(self, group: int, inputs: Arrays) -> None:
        slot = self._sender.slots[group]
        arrays = slot.fit(self._schema, (len(next(iter(inputs.values()))),))
        for key in self.signature.inputs:
            arrays[key][...] = inputs[key]
        self._sender.commit(slot, self._is_checked_step())

    def result(self, group: int) -> Result | None:
        slot = self._sender.slots[group]
        if not self._sender.is_back(slot):
            return None
        return {key: slot.arrays[key] for key in self.signature.outputs}, slot.reply

    async def wait(self, group: int) -> None:
        await self._sender.returned(self._sender.slots[group])
