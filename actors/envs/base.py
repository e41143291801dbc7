"""What a rollout worker needs of its envs, whatever library they come from.

A *track* is whoever a row belongs to: an env, or one player of a turn-based env. An adapter is
made with its envs, and resets them. From then on the worker calls it like this:

    tracks = envs.ready(lane)   # Whose turn it is. `inputs` has what those tracks observe.
    ...                         # It begins a row for each of them, and gets their actions.
    envs.step(tracks, actions)  # What follows an action is written into its track's newest row.

An outcome may come in a later call, as it does for a player. Its track is `waiting` until then.
A row's next observation is its track's next one, so an adapter writes only an episode's last.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.actors.envs.info import InfoColumns, numeric_leaves
from headrace.actors.envs.layers import is_a, layers, own
from headrace.actors.envs.random_actions import MASK, RandomActions, observed_masks
from headrace.actors.envs.spaces import Interface, Shape, exact
from headrace.actors.options import Recording
from headrace.storage.errors import SchemaError
from headrace.storage.schema import (
    IS_INIT,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Array,
    Arrays,
    Field,
    Key,
    Schema,
)

Tracks = slice | Array
"""Some tracks: a slice of them that always step together, or an array of their numbers."""

FLAG = Field((1,), "bool")
RESET, LOST = 1, 2  # The marks of a row that was only a reset, and of a step with no outcome.


@dataclass(frozen=True)
class EnvSettings:
    """The user's options for the envs.

    Attributes:
        shares_process: Whether they run in the user's own.
        step_timeout: Seconds that a call of an `async def` env may take, or None.
        max_restarts: How often such an env is rebuilt before it has finished another episode.
    """

    recording: Recording
    reset_options: Mapping[str, Any] | None
    shares_process: bool
    step_timeout: float | None = None
    max_restarts: int = 0

    def options(self) -> dict[str, Any]:
        """The arguments that pass `reset_options` to a reset, which may change its copy."""
        return {} if self.reset_options is None else {"options": dict(self.reset_options)}


@dataclass(slots=True)
class EpisodeNote:
    """What an adapter knows about the episode of a row, beyond what the rows show.

    Attributes:
        info: The numbers in the info, if the row ends an episode.
        score: The return and length that the env itself reports for that episode.
        goes_on: Whether the game that is scored goes on past the row's end, as after a lost life.
        after: Rewards that came after the row and belong to none. One that comes with an info
            ends the game that is scored.
    """

    info: dict[str, Any]
    score: tuple[float, int] | None = None
    goes_on: bool = False
    after: Sequence[tuple[float, dict[str, Any] | None]] = ()


class Envs(ABC):
    """`count` envs. A subclass takes `(envs, seeds, action_seed, settings)`.

    Attributes:
        players: How many take turns in one env, or 0. Player `p` of env `e` is the track
            `e * players + p`.
        lockstep: Whether a lane's envs are always all ready, so that its tracks are a slice.
        asynchronous: Whether it depends on timing which envs are ready.
        can_wait: Whether an env that is ready can be left out of a step.
        divisible: Whether some of the envs can step without the others.
        dense: Whether each call of `step` completes one row of each env.
        inputs: What each track's next action may depend on.
        results: The fields that the adapter writes into a row.
        rewards: Those of them that add up to an episode's return.
        derived: The keys whose next value is that of the track's next row.
        writes_final: False if an episode's last observation is itself the next row's, as when
            the next step is a reset.
        agents: The size of each group of agents, whose keys have that axis after the envs'.
        waiting: For each track, whether its newest row still lacks its outcome.
        rows: The `[time, tracks]` arrays that the worker is filling. An adapter adds a key whose
            first value shows its shape.
        marks: The same for the mark of each row: 0, or RESET or LOST if it is no transition.
        time: For each track, the line of `rows` with its newest row.
        line: With `lockstep`, that of the tracks that step, as `time` is set only between rollouts.
        notes: Notes on rows, by their place in the flattened `rows`.
        scope: The scope in which the envs' code has to run.
    """

    lockstep = True
    asynchronous = False
    can_wait = False
    divisible = True
    dense = True
    writes_final = True
    marks: Array
    scope: AbstractContextManager[Any]
    _random: RandomActions

    def __init__(
        self, count: int, observation: Shape, action: Shape, settings: EnvSettings, players: int = 0
    ) -> None:
        action.require_fixed("an action")
        self.count, self.players, self.tracks = count, players, count * max(players, 1)
        self.observation, self.action, self.settings = observation, action, settings
        self.inputs = observation.empty(self.tracks) | {IS_INIT: np.ones((self.tracks, 1), bool)}
        self.results: Schema = {("next", *key): f for key, f in observation.schema.items()}
        self.results |= {TERMINATED: FLAG, TRUNCATED: FLAG}
        self.rewards: Schema = {}
        self.derived = list(observation.schema)
        self.agents: dict[str, int] = {}
        self.waiting = np.zeros(self.tracks, bool)
        self.rows: Arrays = {}
        self.time, self.line = np.full(self.tracks, -1), -1
        self.notes: dict[int, EpisodeNote] = {}
        self._all = np.arange(self.tracks)
        self._read: list[InfoColumns] = []
        self._stored: list[InfoColumns] = []

    def lanes(self, overlap: bool) -> list[slice]:
        """The ranges of envs that act together. With `overlap`, one steps while the other waits."""
        half = self.count // 2 if overlap and self.divisible else 0
        return [slice(0, half), slice(half, self.count)] if half else [slice(0, self.count)]

    def ready(self, lane: slice) -> Tracks:
        """The tracks of these envs that can act now."""
        return lane

    async def wait(self) -> None:  # noqa: B027
        """Return once more tracks may be ready."""

    @abstractmethod
    def step(self, tracks: Tracks, actions: Arrays) -> None:
        """Take the policy's outputs for these tracks, and reset the envs that end."""

    def random_actions(self, tracks: Tracks) -> Arrays:
        """Actions for these tracks, within the masks of their observations or else their infos."""
        places = self._all[tracks]
        masks = observed_masks(self.observation, self.inputs, places)
        if masks is None:
            masks = self._masks_in_infos(places)
        return self._random.draw(places // max(self.players, 1), masks)

    def _masks_in_infos(self, tracks: Array) -> list[Any] | None:
        masks = [info.get(MASK) if info else None for _, _, info in self._infos(tracks)]
        return masks if any(mask is not None for mask in masks) else None

    def _infos(self, tracks: Array) -> list[tuple[InfoColumns, Any, Any]]:
        """The infos that came with these tracks' observations, and where their keys would go."""
        return []

    def counted(self, env: int) -> tuple[float, int] | None:
        """The return and length so far by the env's own episode statistics, if it has any."""
        return None

    def at(self, tracks: Tracks | int) -> tuple[Any, Any]:
        """The index in `rows` of these tracks' newest rows."""
        return self.line if self.lockstep else self.time[tracks], tracks

    def attach(self) -> None:  # noqa: B027
        """Note that `rows` has new arrays."""

    @property
    def settled(self) -> bool:
        """Whether `results` has all its keys. Otherwise the first row adds some."""
        wanted = [*self.rewards, *(key for columns in self._stored for key in columns.keys)]
        return all(key in self.results for key in wanted)

    def given(self) -> list[Key]:
        """The keys of a row whose values come from the envs."""
        infos = [key for columns in (*self._read, *self._stored) for key in columns.keys]
        return list(dict.fromkeys([*self.results, *self.rewards, *self.observation.schema, *infos]))

    def interface(self) -> Interface:
        """The envs as a policy meets them, with every number of their first infos on offer."""
        ready = self._all[self.ready(slice(0, self.count))]
        example = {key: array[ready] for key, array in self.inputs.items()}
        offered: dict[InfoColumns, Arrays] = {columns: {} for columns in self._read}
        for columns, _, info in self._infos(ready):
            offered[columns] = numeric_leaves(info) | offered[columns]
        for columns, leaves in offered.items():
            example |= columns.examples(leaves, len(ready))
        recorded = [*self.results, *self.rewards, *self.inputs]
        return Interface(
            self.observation, self.action, example, self.rewards, self.agents, recorded
        )

    def offer(self, wanted: Schema, written: Schema) -> None:
        """Keep the keys of info that the policy reads in `inputs`, and leave it those it writes."""
        for columns in self._read:
            columns.choose(wanted)
        for columns, place, info in self._infos(self._all[self.ready(slice(0, self.count))]):
            columns.put(place, info)

    def _add_info(self, group: Key = (), *agents: int) -> tuple[InfoColumns, InfoColumns]:
        """The columns for the info that a policy reads, and for the info that is stored."""
        recording = self.settings.recording
        read = InfoColumns(self.inputs, (*group, "info"), "The policy", agents, recording)
        stored = InfoColumns(self.rows, ("next", *group, "info"), "info_keys", agents, recording)
        self.results |= stored.choose_recorded()
        self._read.append(read)
        self._stored.append(stored)
        return read, stored

    def _note(self, track: int) -> EpisodeNote:
        """The note on the track's newest row."""
        return self.notes.setdefault(int(self.at(track)[0]) * self.tracks + track, EpisodeNote({}))

    def _add_reward(self, env: Any, agent: Any = None) -> None:
        self.rewards[REWARD] = Field(reward_shape(env, agent), "float32")
        if self.rewards[REWARD].shape == (1,):
            self.results[REWARD] = self.rewards[REWARD]

    def _record_reward(self, at: tuple[Any, Any], value: Any, batch: tuple[int, ...] = ()) -> None:
        """A wrapper may add up a vector of rewards and keep its space, so the first one decides."""
        floats = type(value) is np.ndarray and value.dtype.kind == "f"
        if floats and value.shape == batch and REWARD in self.results:
            self.rows[REWARD][*at, 0] = value
            return
        declared, scalar = self.rewards[REWARD].shape, np.shape(value) in (batch, (*batch, 1))
        if REWARD not in self.rows:
            shape = (1,) if scalar else declared
            self.rows[REWARD] = np.zeros(self.marks.shape + shape, np.float32)
        array = self.rows[REWARD]
        if scalar and array.shape[2:] == (1,):
            rewards = exact(value, tuple(np.shape(value)), array.dtype, REWARD, "The env")
            array[*at, 0] = rewards.reshape(batch)
        elif declared == (1,):
            raise SchemaError(
                f"The env gave ('next', 'reward') the shape {list(np.shape(value))}, but it must "
                f"have the shape {list(batch)}. An env with a vector of rewards needs a "
                "reward_space."
            )
        else:
            array[at] = exact(value, batch + array.shape[2:], array.dtype, REWARD, "The env")


def reward_shape(env: Any, agent: Any = None) -> tuple[int, ...]:
    """That of the env's `reward_space`, which a multi-agent env has for each agent, or `(1,)`."""
    for layer in layers(env):
        if is_a(layer, "mo_gymnasium.wrappers", "LinearReward"):
            break
        if own(layer, "reward_space"):
            space = layer.reward_space
            return getattr(space(agent) if callable(space) else space, "shape", None) or (1,)
    return (1,)
