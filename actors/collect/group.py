"""Envs that act together, with what their policy carries from step to step."""

import numpy as np

from headrace.actors.collect.rollout import DERIVED, FLAGS
from headrace.actors.envs.base import Envs
from headrace.actors.envs.checks import explain_step
from headrace.actors.policy.spec import ENV_INDEX, Signature
from headrace.storage.errors import HeadraceError, SchemaError, key_name
from headrace.storage.schema import (
    IS_INIT,
    POLICY_VERSION,
    SKIP,
    Arrays,
    Key,
    Schema,
    bytes_of,
    schema_of,
)

_Copy = tuple[memoryview, int, int, memoryview]  # A column, its stride, an offset, and a source.


class Group:
    """`envs` as the columns `places` of a collector's tapes. `first_env` is their global number.

    One step is `begin`, the policy's call on `inputs`, `act`, and `finish`.
    """

    def __init__(self, envs: Envs, places: slice, first_env: int, signature: Signature) -> None:
        self.envs, self.places = envs, places
        self._signature = signature
        envs.offer({k: f for k, f in signature.inputs.items() if k not in signature.state})
        self.inputs = dict(envs.inputs)
        # For each carried input: the key that it is copied from, and its value at a reset.
        self._carried: list[tuple[Key, Key, object]] = []
        for key, field in signature.inputs.items():
            if key in self.inputs and key not in signature.state:
                continue
            array = self.inputs[key] = np.zeros((envs.count, *field.shape), field.numpy)
            if key == ENV_INDEX:
                array[:] = np.arange(first_env, first_env + envs.count)
            elif key in signature.state:
                array[:] = signature.state[key]
                self._carried.append((key, ("next", *key), signature.state[key]))
            else:
                self._carried.append((key, signature.previous[key], 0))
        self._known_results = len(envs.results)

    @property
    def schema(self) -> Schema:
        """All that a step records. What only the first row can show joins it then."""
        inputs = schema_of(self.inputs) | self._signature.inputs
        outputs = self._signature.outputs | self.envs.action.schema
        return inputs | outputs | schema_of(self._results()) | DERIVED

    def _results(self) -> Arrays:
        """A policy's state takes the place of an env's own, which TorchRL's primers declare."""
        return {k: a for k, a in self.envs.results.items() if k not in self._signature.outputs}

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
        self._columns = {key: array[:, self.places] for key, array in tape.items()}
        self._before = self._copies(self.inputs, tape)
        self._after = self._copies(self._results(), tape)
        self._known_results = len(self.envs.results)
        for key, source, _ in self._carried:
            if source in tape and tape[source].shape[2:] != self.inputs[key].shape[1:]:
                raise SchemaError(
                    f"The policy was given {key_name(key)} of shape "
                    f"{list(self.inputs[key].shape[1:])}, but {key_name(source)} has the shape "
                    f"{list(tape[source].shape[2:])}. If that is a reward, give the env's "
                    "outermost wrapper the reward_space of what it returns."
                )

    def _copies(self, sources: Arrays, tape: Arrays) -> list[_Copy]:
        copies = []
        for key, source in sources.items():
            column, offset = tape[key], self.places.start * source.nbytes // len(source)
            copies.append((bytes_of(column), column[0].nbytes, offset, bytes_of(source)))
        return copies

    def begin(self, step: int) -> None:
        """Record the inputs, before a policy can change them."""
        _record(self._before, step)

    def act(self, step: int, outputs: Arrays, version: int) -> bool:
        """Record the outputs and step the envs. Returns whether the schema has grown by that."""
        columns = self._columns
        for key, array in outputs.items():
            columns[key][step] = array
        columns[POLICY_VERSION][step] = version
        try:
            self.envs.step(outputs)
        except Exception as error:
            if not isinstance(error, HeadraceError):
                explain_step(error, self.envs.action, outputs)
            raise
        return len(self.envs.results) > self._known_results

    def finish(self, step: int) -> None:
        """Record what followed the actions, and make the step's state the next one's input."""
        _record(self._after, step)
        if (skipped := self.envs.skipped) is not None:
            np.multiply(skipped.view(np.uint8), SKIP, out=self._columns[FLAGS][step])
        self._carry(step)

    def _carry(self, step: int) -> None:
        for key, source, initial in self._carried:
            self.inputs[key][...] = self._columns[source][step]
            self.inputs[key][self.inputs[IS_INIT][:, 0]] = initial

    def actions_taken(self) -> int:
        """How many of the last step's actions are or will be in a row."""
        skipped = self.envs.skipped
        return self.envs.count - (0 if skipped is None else int(np.count_nonzero(skipped)))


def _record(copies: list[_Copy], step: int) -> None:
    for column, stride, offset, source in copies:
        start = step * stride + offset
        column[start : start + len(source)] = source
