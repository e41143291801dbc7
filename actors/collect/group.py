"""Envs that act together, with what their policy carries from step to step."""

import numpy as np

from headrace.actors.collect.envs import SKIPPED, Envs
from headrace.actors.collect.rollout import DERIVED, FLAGS
from headrace.actors.policy.signature import ENV_INDEX, PREVIOUS_ACTION, PREVIOUS_REWARD, Signature
from headrace.storage.schema import (
    ACTION,
    IS_INIT,
    REWARD,
    SKIP,
    Arrays,
    Key,
    Schema,
    bytes_of,
    schema_of,
    under,
)

_Copy = tuple[memoryview, int, int, memoryview]  # A column, its stride, an offset, and a source.


class Group:
    """`envs` as the columns `lanes` of a collector's tapes. `first_env` is their global number."""

    def __init__(self, envs: Envs, lanes: slice, first_env: int, signature: Signature) -> None:
        self.envs, self.lanes = envs, lanes
        self._signature = signature
        self.inputs = dict(envs.inputs)
        # For each carried input: the key that it is copied from, and its value at a reset.
        self._carried: list[tuple[Key, Key, object]] = []
        for key, field in signature.inputs.items():
            if key in self.inputs:
                continue
            array = self.inputs[key] = np.zeros((envs.count, *field.shape), field.numpy)
            if key == ENV_INDEX:
                array[:] = np.arange(first_env, first_env + envs.count)
            elif key in signature.state:
                array[:] = signature.state[key]
                self._carried.append((key, ("next", *key), signature.state[key]))
            elif key == PREVIOUS_REWARD:
                self._carried.append((key, REWARD, 0))
            elif under(key, PREVIOUS_ACTION):
                self._carried.append((key, ACTION + key[1:], 0))

    @property
    def schema(self) -> Schema:
        """All that a step records. Keys of `info` join it after the first step."""
        results = {key: f for key, f in schema_of(self.envs.results).items() if key != SKIPPED}
        inputs = schema_of(self.inputs) | self._signature.inputs
        return inputs | self._signature.outputs | results | DERIVED

    def random_outputs(self) -> Arrays:
        """Random actions. The state stays as it is, and the policy's other outputs are zero."""
        outputs, count = self.envs.random_actions(), self.envs.count
        for key, field in self._signature.outputs.items():
            if key[0] == "next":
                outputs[key] = self.inputs[key[1:]]
            elif key not in outputs:
                outputs[key] = np.zeros((count, *field.shape), field.numpy)
        return outputs

    def attach(self, tape: Arrays) -> None:
        """Record on this tape from now on. Looking its columns up once saves time at each step."""
        self.columns = {key: array[:, self.lanes] for key, array in tape.items()}
        results = dict(self.envs.results)
        self._skipped = results.pop(SKIPPED, None)
        self._before, self._after = self._copies(self.inputs, tape), self._copies(results, tape)

    def _copies(self, sources: Arrays, tape: Arrays) -> list[_Copy]:
        copies = []
        for key, source in sources.items():
            column, offset = tape[key], self.lanes.start * source.nbytes // len(source)
            copies.append((bytes_of(column), column[0].nbytes, offset, bytes_of(source)))
        return copies

    def begin(self, step: int) -> None:
        """Record the inputs, before a policy can change them."""
        _record(self._before, step)

    def finish(self, step: int) -> None:
        """Record what followed the actions, and make the step's state the next one's input."""
        _record(self._after, step)
        if self._skipped is not None:
            np.multiply(self._skipped.view(np.uint8), SKIP, out=self.columns[FLAGS][step])
        for key, source, initial in self._carried:
            self.inputs[key][...] = self.columns[source][step]
            self.inputs[key][self.inputs[IS_INIT][:, 0]] = initial


def _record(copies: list[_Copy], step: int) -> None:
    for column, stride, offset, source in copies:
        start = step * stride + offset
        column[start : start + len(source)] = source
