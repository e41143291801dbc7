"""PettingZoo's parallel envs. A row is one joint step, in TorchRL's layout.

Agents named `name_N` are the group `name`, and each of a group's keys has an axis for its agents.
An absent agent has zeros, and keeps the flags that it left with, so nothing bootstraps past it.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from headrace.actors.envs.base import Envs, Settings, reward_shape
from headrace.actors.envs.checks import checked_reset, first_reset
from headrace.actors.envs.info import InfoColumns, numbers, numeric_leaves
from headrace.actors.envs.pettingzoo import possible_agents, shared_space
from headrace.actors.envs.random_actions import MASK, RandomActions, flat_mask
from headrace.actors.envs.spaces import Shape, box_of, exact, put
from headrace.storage.errors import SchemaError, missing_key
from headrace.storage.schema import Arrays, Field, Key

_STATE: Key = ("state",)
_FLAGS = ("terminated", "truncated", "done")
_TAKEN_NAMES = frozenset(
    "action collector discount done future index info is_init next observation policy_version "  # noqa: SIM905
    "priority reward source state terminated truncated".split()
)


class _AgentGroup:
    """Agents with the same spaces. Its shapes are those of one agent."""

    def __init__(self, name: str, agents: list[Any], env: Any, info: Any, float64: bool) -> None:
        self.name, self.agents = name, agents
        seen = shared_space(env.observation_space, agents, f"the group {name!r}", "observation")
        chosen = shared_space(env.action_space, agents, f"the group {name!r}", "action")
        # As in TorchRL, a mask moves from the observation or the info to a key of its own.
        self.observes_mask = isinstance(seen, spaces.Dict) and MASK in seen.spaces
        masks = [one[MASK] for a in agents if MASK in (one := (info or {}).get(a) or {})]
        self.mask_shape = (int(chosen.n),) if isinstance(chosen, spaces.Discrete) else None
        if self.observes_mask:
            self.mask_shape = flat_mask(seen[MASK].sample()).shape
            seen = spaces.Dict({k: space for k, space in seen.spaces.items() if k != MASK})
        elif masks:
            self.mask_shape = flat_mask(masks[0]).shape
        self.observation = Shape(seen, (name, "observation"), float64)
        self.action = Shape(chosen, (name, "action"), float64)

    def input_space(self) -> spaces.Dict:
        count = len(self.agents)
        inputs = {"observation": batch_space(self.observation.space, count)}
        if self.mask_shape is not None:
            inputs[MASK] = spaces.Box(0, 1, (count, *self.mask_shape), np.bool_)
        return spaces.Dict({**inputs, "mask": spaces.Box(0, 1, (count,), np.bool_)})


class ParallelEnvs(Envs):
    def __init__(
        self, envs: Sequence[Any], seeds: Sequence[int], action_seed: int, settings: Settings
    ) -> None:
        self._envs, float64 = envs, settings.recording.float64
        resets = [
            first_reset(env, seed=seed, **settings.options())
            for env, seed in zip(envs, seeds, strict=True)
        ]
        self._groups = [
            _AgentGroup(name, agents, envs[0], resets[0][1], float64)
            for name, agents in _grouped(possible_agents(envs)).items()
        ]
        inputs: dict[str, Any] = {group.name: group.input_space() for group in self._groups}
        state = _state_space(envs[0])
        self._state = None if state is None else Shape(state, _STATE, float64)
        inputs |= {} if state is None else {"state": state}
        actions = {
            group.name: spaces.Dict(action=batch_space(group.action.space, len(group.agents)))
            for group in self._groups
        }
        shapes = (Shape(spaces.Dict(each), (), float64) for each in (inputs, actions))  # type: ignore[arg-type]
        super().__init__(len(envs), next(shapes), next(shapes), settings)

        self._places = {a: (g, n) for g in self._groups for n, a in enumerate(g.agents)}
        self._random: dict[str, RandomActions] = {}
        self._info: dict[str, tuple[InfoColumns, InfoColumns]] = {}
        for number, group in enumerate(self._groups):
            name, size = group.name, len(group.agents)
            self.agents[name], self._info[name] = size, self._add_info((name,), size)
            rewards = (size, *reward_shape(envs[0], group.agents[0]))
            self.rewards["next", name, "reward"] = Field(rewards, "float32")
            self.results["next", name, "reward"] = np.zeros((self.count, *rewards), np.float32)
            for flag in _FLAGS:
                self.results["next", name, flag] = np.zeros((self.count, size, 1), bool)
            own = [env.action_space(agent) for env in envs for agent in group.agents]
            self._random[name] = RandomActions(
                group.action, own, action_seed + number, settings.warnings
            )
        self._flags = [self.results["next", g.name, flag] for g in self._groups for flag in _FLAGS]
        self._cleared = [
            array
            for key, array in self.results.items()
            if key[1] in self.agents and key[2] not in _FLAGS
        ]
        self._present: list[list[Any]] = [[] for _ in envs]
        self._latest: list[Any] = [{}] * len(envs)
        for place, (seen, info) in enumerate(resets):
            self._begin(place, seen, info)

    def _begin(self, place: int, seen: Any, info: Any) -> None:
        for key in self.observation.schema:
            self.inputs[key][place] = 0
        self._present[place], self._latest[place] = list(self._envs[place].agents), info or {}
        self._observe(self.inputs, (), place, seen, self._present[place])

    def _observe(self, arrays: Arrays, at: Key, place: int, seen: Any, agents: list[Any]) -> None:
        """Put what `agents` see under the prefix `at`."""
        present = set(self._present[place])
        for agent in agents:
            if agent not in self._places:
                raise SchemaError(f"The env has the agent {agent!r}, but not in possible_agents.")
            if agent not in seen:
                if agent in present:
                    raise missing_key(agent, "As that agent is to act, the observation", seen)
                continue
            group, number = self._places[agent]
            group.observation.put(arrays, (place, number), seen[agent], at)
            arrays[*at, group.name, "mask"][place, number] = agent in present
            if group.mask_shape is not None:
                source = seen[agent] if group.observes_mask else self._latest[place].get(agent)
                key, mask = (*at, group.name, MASK), (source or {}).get(MASK)
                if mask is None:
                    arrays[key][place, number] = True
                else:
                    put(arrays[key], (place, number), flat_mask(mask), key)
        if self._state:
            self._state.put(arrays, place, self._envs[place].state(), at)

    def step(self, actions: Arrays) -> None:
        for array in self._cleared:
            array[:] = 0
        for array in self._flags:
            array[self._is_init] = False
        for columns in (*self._read, *self._stored):
            columns.clear()
        for place in range(self.count):
            self._step_one(place, actions)
        self._carry()
        np.logical_or(self._terminated, self._truncated, out=self._is_init)
        for place in self._is_init.nonzero()[0].tolist():
            self._begin(place, *checked_reset(self._envs[place].reset(**self._settings.options())))
        if any(columns.keys for columns in self._read):
            for columns, where, info in self._infos():
                columns.put(where, info)

    def _step_one(self, place: int, actions: Arrays) -> None:
        env, acting, chosen = self._envs[place], self._present[place], {}
        for agent in acting:
            group, number = self._places[agent]
            chosen[agent] = group.action.for_env(actions, (place, number))
        seen, rewards, terminations, truncations, info = env.step(chosen)
        present = [a for a in env.agents if not (terminations.get(a) or truncations.get(a))]
        self._present[place], self._latest[place] = present, info or {}
        involved = list(dict.fromkeys([*acting, *present]))
        self._observe(self.results, ("next",), place, seen, involved)
        for agent, reward in rewards.items():  # One that has left may still be paid.
            if agent in self._places:
                self._put_agent_reward(place, agent, reward)
        cut_off = False
        for agent in involved:
            group, number = self._places[agent]
            terminated = bool(terminations.get(agent))
            truncated = bool(truncations.get(agent)) or not (terminated or agent in present)
            for flag, value in zip(
                _FLAGS, (terminated, truncated, terminated or truncated), strict=True
            ):
                self.results["next", group.name, flag][place, number] = value
            self._info[group.name][1].put((place, number), self._latest[place].get(agent))
            cut_off |= truncated
        over = not present
        self._terminated[place] = over and all(terminations.get(agent) for agent in involved)
        self._truncated[place] = over and cut_off
        if over:
            self.final_infos.append(numbers(info))

    def _put_agent_reward(self, place: int, agent: Any, reward: Any) -> None:
        group, number = self._places[agent]
        array = self.results[key := ("next", group.name, "reward")]
        if array.shape[2:] != (1,) or not isinstance(reward, float | int | np.floating):
            shape = () if array.shape[2:] == (1,) and not np.shape(reward) else array.shape[2:]
            reward = exact(reward, shape, array.dtype, key, "The env")
        array[place, number] = reward

    def random_actions(self) -> Arrays:
        actions = {}
        for group in self._groups:
            masks = self.inputs.get((group.name, MASK))
            flat = None if masks is None else masks.reshape(-1, *masks.shape[2:])
            for key, array in self._random[group.name].draw(flat).items():
                actions[key] = array.reshape(self.count, -1, *array.shape[1:])
        return actions

    def _infos(self) -> Iterable[tuple[InfoColumns, Any, Any]]:
        for place, present in enumerate(self._present):
            for agent in present:
                group, number = self._places[agent]
                yield self._info[group.name][0], (place, number), self._latest[place].get(agent)


def _grouped(agents: list[Any]) -> Mapping[str, list[Any]]:
    groups: dict[str, list[Any]] = {}
    for agent in agents:
        name = "agent" if str(agent).isdigit() else re.sub(r"(?<=.)_\d+$", "", str(agent))
        if name in _TAKEN_NAMES:
            raise SchemaError(
                f"The agent {agent!r} would form the group {name!r}, which is the name of another "
                "key of a row. Rename the agent."
            )
        groups.setdefault(name, []).append(agent)
    return groups


def _state_space(env: Any) -> Any:
    """None if the env has no state. Those without one fail in several ways when asked for it."""
    declared = getattr(env, "state_space", None)
    try:
        state = env.state()
    except (NotImplementedError, AttributeError, TypeError) as error:
        if declared is None or isinstance(error, NotImplementedError):
            return None
        raise
    if declared is not None or state is None:
        return declared
    if (array := numeric_leaves(state).get(())) is None:
        raise SchemaError("The env's state() is no array, so the env needs a state_space for it.")
    return box_of(array.shape, array.dtype)
