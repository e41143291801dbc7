"""What a collector needs of its envs, whatever library they come from.

An adapter is made with its envs, and resets them. From then on `inputs` has what the policy may
read next. After `step`, `results` has what followed each action, with an episode's true final
observation. The next step overwrites both.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from headrace.actors.envs.checks import Warnings
from headrace.actors.envs.info import InfoColumns, numeric_leaves
from headrace.actors.envs.layers import layers, own
from headrace.actors.envs.spaces import Shape, exact
from headrace.actors.options import Recording
from headrace.actors.policy.spec import Interface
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
    bytes_of,
)


@dataclass(frozen=True)
class Settings:
    """What the adapters of one collector share.

    Attributes:
        learned: The fields of the keys whose first value says what they hold.
        final_infos: Gains the numbers in the info of each row that ends an episode, in order.
    """

    recording: Recording
    reset_options: Mapping[str, Any] | None
    shares_process: bool
    warnings: Warnings
    learned: Schema = field(default_factory=dict)
    final_infos: list[dict[str, Any]] = field(default_factory=list)

    def options(self) -> dict[str, Any]:
        """The arguments that pass `reset_options` to a reset, which may change its copy."""
        return {} if self.reset_options is None else {"options": dict(self.reset_options)}


class Envs(ABC):
    """`count` envs. A subclass takes `(envs, seeds, action_seed, settings)`.

    Attributes:
        rewards: The keys of `results` that add up to an episode's return, with their fields.
        agents: The size of each group of agents, whose keys have that axis after the envs'.
        players: How many take turns in one env, or 0 if every step is the next row of the env.
        skipped: Where a step may give no row: for which envs the last one gave none.
        unconfirmed: Whether only another step can show that the last one's rows are true.
    """

    players = 0
    skipped: Array | None = None
    unconfirmed = False

    def __init__(self, count: int, observation: Shape, action: Shape, settings: Settings) -> None:
        self.count, self.observation, self.action = count, observation, action
        self._settings = settings
        self.inputs: Arrays = {**observation.empty(count), IS_INIT: np.ones((count, 1), bool)}
        self.results: Arrays = {("next", *k): a for k, a in observation.empty(count).items()}
        self.results |= {key: np.zeros((count, 1), bool) for key in (TERMINATED, TRUNCATED)}
        self.rewards: Schema = {}
        self.agents: dict[str, int] = {}
        self.final_infos = settings.final_infos
        self._is_init = self.inputs[IS_INIT][:, 0]
        self._terminated, self._truncated = (self.results[k][:, 0] for k in (TERMINATED, TRUNCATED))
        self._carries = [
            (bytes_of(self.inputs[key]), bytes_of(self.results["next", *key]))
            for key in observation.schema
        ]
        self._read: list[InfoColumns] = []
        self._stored: list[InfoColumns] = []

    @abstractmethod
    def step(self, actions: Arrays) -> None:
        """Take the policy's outputs, and reset the envs that end."""

    @abstractmethod
    def random_actions(self) -> Arrays:
        """Actions that the masks allow, where there are any."""

    def _infos(self) -> Iterable[tuple[InfoColumns, Any, Any]]:
        """The info that came with each observation in `inputs`, and where its keys would go."""
        return ()

    @property
    def settled(self) -> bool:
        """Whether `results` has all its keys. Otherwise the first row adds some."""
        wanted = [*self.rewards, *(key for columns in self._stored for key in columns.keys)]
        return all(key in self.results for key in wanted)

    def interface(self) -> Interface:
        """The envs as a policy meets them, with every number of their first infos on offer."""
        example = {key: array.copy() for key, array in self.inputs.items()}
        offered: dict[InfoColumns, Arrays] = {columns: {} for columns in self._read}
        for columns, _, info in self._infos():
            offered[columns] = numeric_leaves(info) | offered[columns]
        for columns, leaves in offered.items():
            example |= columns.examples(leaves)
        recorded = [*self.results, *self.rewards, *self.inputs]
        return Interface(
            self.observation, self.action, example, self.rewards, self.agents, recorded
        )

    def offer(self, wanted: Schema) -> None:
        """From now on, keep in `inputs` the keys of info that the policy reads."""
        for columns in self._read:
            columns.choose(wanted)
        for columns, place, info in self._infos():
            columns.put(place, info)

    def _add_info(self, group: Key = (), *axes: int) -> tuple[InfoColumns, InfoColumns]:
        """The columns for the info that a policy reads, and for the info that is stored."""
        shape, recording = (self.count, *axes), self._settings.recording
        shared = shape, recording, self._settings.learned
        read = InfoColumns(self.inputs, (*group, "info"), "The policy", *shared)
        stored = InfoColumns(self.results, ("next", *group, "info"), "info_keys", *shared)
        stored.choose_recorded()
        self._read.append(read)
        self._stored.append(stored)
        return read, stored

    def _carry(self) -> None:
        """Make the observations that followed the step the next ones."""
        for current, following in self._carries:
            current[:] = following

    def _add_reward(self, env: Any, agent: Any = None) -> None:
        """A wrapper may add up a vector of rewards and still show its space, so a step decides."""
        self._reward_shape = reward_shape(env, agent)
        stack = list(layers(env))
        declared = next((n for n, layer in enumerate(stack) if own(layer, "reward_space")), 0)
        scalarized = any(map(_may_scalarize, stack[:declared]))
        self.rewards[REWARD] = Field((1,) if scalarized else self._reward_shape, "float32")
        if self._reward_shape == (1,):
            self.results[REWARD] = np.zeros((self.count, 1), np.float32)

    def _put_reward(self, place: int | slice, value: Any) -> None:
        axes = (self.count,) if isinstance(place, slice) else ()
        scalar = np.shape(value) in (axes, (*axes, 1))
        if REWARD not in self.results:
            first = Field((1,) if scalar else self._reward_shape, "float32")
            shape = self._settings.learned.setdefault(REWARD, first).shape
            self.results[REWARD] = np.zeros((self.count, *shape), np.float32)
        array = self.results[REWARD]
        if scalar and array.shape[1:] == (1,):
            rewards = exact(value, tuple(np.shape(value)), array.dtype, REWARD, "The env")
            array[place, 0] = rewards.reshape(axes)
        elif self._reward_shape == (1,):
            raise SchemaError(
                f"The env gave ('next', 'reward') the shape {list(np.shape(value))}, but it must "
                f"have the shape {list(axes)}. An env with a vector of rewards needs a "
                "reward_space."
            )
        else:
            array[place] = exact(value, axes + array.shape[1:], array.dtype, REWARD, "The env")


def reward_shape(env: Any, agent: Any = None) -> tuple[int, ...]:
    """That of the env's `reward_space`, which a multi-agent env has for each agent, or `(1,)`."""
    spaces = (layer.reward_space for layer in layers(env) if own(layer, "reward_space"))
    space = next(spaces, None)
    space = space(agent) if callable(space) else space
    return getattr(space, "shape", None) or (1,)


def _may_scalarize(wrapper: Any) -> bool:
    kind = type(wrapper)
    library = kind.__module__.partition(".")[0]
    return "Reward" in kind.__name__ or library not in ("gymnasium", "mo_gymnasium", "pettingzoo")
