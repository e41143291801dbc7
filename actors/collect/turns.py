"""A group of turn-based envs, whose rows are complete only some steps after they begin."""

import numpy as np

from headrace.actors.collect.group import Group
from headrace.actors.collect.rollout import TRACK
from headrace.actors.envs.base import Envs
from headrace.actors.envs.turn_based import TurnBasedEnvs
from headrace.actors.policy.spec import PLAYER, Signature
from headrace.actors.policy.weights import UNLIMITED
from headrace.storage.errors import OptionError
from headrace.storage.schema import IS_INIT, POLICY_VERSION, REWARD, Field, Schema

_TRACKS = 1 << 20  # As many as a shard tells apart.


class TurnGroup(Group):
    """Swaps the first half of each new row on the tape for that of the row that was completed.

    Each player of each env is a track, with a state of its own.
    """

    envs: TurnBasedEnvs

    def __init__(
        self, envs: TurnBasedEnvs, places: slice, first_env: int, signature: Signature
    ) -> None:
        super().__init__(envs, places, first_env, signature)
        if places.stop * envs.players > _TRACKS:
            raise OptionError(
                f"A collector can have {_TRACKS:,} players over all its envs, and each has "
                f"{envs.players:,}. Lower envs_per_collector."
            )
        schema, shape = self.schema, (envs.count, envs.players)
        self._held = {
            key: np.zeros(shape + schema[key].shape, schema[key].numpy)
            for key in (*self.inputs, *signature.outputs, POLICY_VERSION)
        }
        self._held[POLICY_VERSION][:] = UNLIMITED  # So that no skipped row is the oldest.
        self._memory = {key: np.zeros_like(self._held[key]) for key, _, _ in self._carried}
        self._each = np.arange(envs.count)

    @property
    def schema(self) -> Schema:
        return super().schema | {TRACK: Field((), "int64")}

    def _carry(self, step: int) -> None:
        envs, each, columns = self.envs, self._each, self._columns
        moved, to_move = columns[PLAYER][step], self.inputs[PLAYER]
        for key, source, initial in self._carried:
            if source == REWARD:
                self.inputs[key][...] = envs.earned
            else:
                self._memory[key][each, moved] = columns[source][step]
                self.inputs[key][...] = self._memory[key][each, to_move]
            self.inputs[key][self.inputs[IS_INIT][:, 0]] = initial
        for key, held in self._held.items():
            held[each, envs.begun] = columns[key][step]
            columns[key][step] = held[each, envs.completed]
        columns[TRACK][step] = (each + self.places.start) * envs.players + columns[PLAYER][step]

    def actions_taken(self) -> int:
        return self.envs.count


def group_of(envs: Envs, places: slice, first_env: int, signature: Signature) -> Group:
    if isinstance(envs, TurnBasedEnvs):
        return TurnGroup(envs, places, first_env, signature)
    return Group(envs, places, first_env, signature)
