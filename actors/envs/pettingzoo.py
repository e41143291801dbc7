"""PettingZoo's envs, parallel and turn-based."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from headrace.actors.envs.base import Envs, EnvSettings, Tracks, reward_shape
from headrace.actors.envs.checks import checked_flag, checked_reset, checked_step
from headrace.actors.envs.info import InfoColumns, numbers, numeric_leaves
from headrace.actors.envs.random_actions import MASK, RandomActions, flat_mask
from headrace.actors.envs.spaces import PLAYER, Shape, box_of, exact, put
from headrace.storage.errors import OptionError, SchemaError, missing_key
from headrace.storage.schema import (
    ACTION,
    OBSERVATION,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Array,
    Arrays,
    Field,
    Key,
)

_MAX_TRACKS = 1 << 20  # As many as a shard tells apart.
_STATE: Key = ("state",)
_FLAGS = ("terminated", "truncated", "done")
_TAKEN_NAMES = frozenset(
    "action collector discount done future index info is_init is_pad length next observation "  # noqa: SIM905
    "policy_version priority reward source state terminated truncated".split()
)


class _AgentGroup:
    """Agents with the same spaces. Its shapes are those of one agent."""

    def __init__(self, name: str, agents: list[Any], env: Any, info: Any, float64: bool) -> None:
        self.name, self.agents = name, agents
        seen = _shared_space(env.observation_space, agents, f"the group {name!r}", "observation")
        chosen = _shared_space(env.action_space, agents, f"the group {name!r}", "action")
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
        self.observation.require_fixed("what an agent of a parallel env observes")

    def input_space(self) -> spaces.Dict:
        count = len(self.agents)
        inputs = {"observation": batch_space(self.observation.space, count)}
        if self.mask_shape is not None:
            inputs[MASK] = spaces.Box(0, 1, (count, *self.mask_shape), np.bool_)
        return spaces.Dict({**inputs, "mask": spaces.Box(0, 1, (count,), np.bool_)})


class ParallelEnvs(Envs):
    """A row is one joint step, in TorchRL's layout.

    Agents named `name_N` are the group `name`, and each of a group's keys has an axis for its
    agents. An agent that has left has zeros after its last observation, and keeps the flags that
    it left with, so nothing bootstraps past it.
    """

    def __init__(
        self, envs: Sequence[Any], seeds: Sequence[int], action_seed: int, settings: EnvSettings
    ) -> None:
        self._envs, float64 = envs, settings.recording.float64
        resets = [
            checked_reset(env.reset(seed=seed, **settings.options()))
            for env, seed in zip(envs, seeds, strict=True)
        ]
        self._groups = [
            _AgentGroup(name, agents, envs[0], resets[0][1], float64)
            for name, agents in _grouped(_possible_agents(envs)).items()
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
        self._draws: dict[str, RandomActions] = {}
        self._info: dict[str, tuple[InfoColumns, InfoColumns]] = {}
        self._agent_flags: Arrays = {}  # Each agent's latest in its episode.
        for number, group in enumerate(self._groups):
            name, size = group.name, len(group.agents)
            self.agents[name], self._info[name] = size, self._add_info((name,), size)
            rewards = (size, *reward_shape(envs[0], group.agents[0]))
            self.rewards["next", name, "reward"] = Field(rewards, "float32")
            for flag in _FLAGS:
                self.results["next", name, flag] = Field((size, 1), "bool")
                self._agent_flags["next", name, flag] = np.zeros((self.count, size, 1), bool)
            own = [env.action_space(agent) for env in envs for agent in group.agents]
            self._draws[name] = RandomActions(group.action, own, action_seed + number)
        self.results |= self.rewards
        self._present: list[list[Any]] = [[] for _ in envs]
        self._latest: list[Any] = [{}] * len(envs)
        for track, (seen, info) in enumerate(resets):
            self._begin(track, seen, info)

    def _begin(self, track: int, seen: Any, info: Any) -> None:
        _check_has_agents(self._envs[track])
        self._present[track], self._latest[track] = list(self._envs[track].agents), info or {}
        for flags in self._agent_flags.values():
            flags[track] = False
        self._observe(track, seen, self._present[track])

    def _observe(self, track: int, seen: Any, agents: list[Any]) -> None:
        """Put what `agents` see into the inputs, and zeros for the others."""
        inputs, present = self.inputs, set(self._present[track])
        for key in self.derived:
            inputs[key][track] = 0
        for columns in self._read:
            columns.clear(track)
        for agent in agents:
            if agent not in self._places:
                raise _unknown(agent)
            if agent not in seen:
                if agent in present:
                    raise missing_key(agent, "As that agent is to act, the observation", seen)
                continue
            (group, number), info = self._places[agent], self._latest[track].get(agent)
            group.observation.put(inputs, (track, number), seen[agent])
            if agent in present:
                inputs[group.name, "mask"][track, number] = True
                self._info[group.name][0].put((track, number), info)
            if group.mask_shape is not None:
                key, mask = (group.name, MASK), seen[agent] if group.observes_mask else info
                if (mask := (mask or {}).get(MASK)) is None:
                    inputs[key][track, number] = True
                else:
                    put(inputs[key], (track, number), flat_mask(mask), key)
        if self._state:
            self._state.put(inputs, track, self._envs[track].state())

    def step(self, tracks: Tracks, actions: Arrays) -> None:
        at = self.at(tracks)
        for key in self.rewards:
            self.rows[key][at] = 0
        for columns in self._stored:
            columns.clear(at)
        for place, track in enumerate(self._all[tracks].tolist()):
            chosen = {}
            for agent in self._present[track]:
                group, number = self._places[agent]
                chosen[agent] = group.action.for_env(actions, (place, number))
            self._record(track, *checked_step(self._envs[track].step(chosen)))

    def _record(
        self, track: int, seen: Any, rewards: Any, terminations: Any, truncations: Any, info: Any
    ) -> None:
        env, rows, at = self._envs[track], self.rows, self.at(track)
        terminated = {a for a, flag in terminations.items() if checked_flag(flag, TERMINATED)}
        truncated = {a for a, flag in truncations.items() if checked_flag(flag, TRUNCATED)}
        present = [a for a in env.agents if a not in terminated and a not in truncated]
        involved = list(dict.fromkeys([*self._present[track], *present]))
        truncated |= set(involved) - terminated - set(present)  # They left with no flag.
        self._present[track], self._latest[track] = present, info or {}
        self._observe(track, seen, involved)
        for agent, reward in rewards.items():  # One that has left may still be paid.
            if agent not in self._places:
                raise _unknown(agent)
            self._record_agent_reward(at, agent, reward)
        for agent in involved:
            group, number = self._places[agent]
            values = agent in terminated, agent in truncated, agent not in present
            for flag, value in zip(_FLAGS, values, strict=True):
                self._agent_flags["next", group.name, flag][track, number] = value
            self._info[group.name][1].put((*at, number), self._latest[track].get(agent))
        for key, flags in self._agent_flags.items():
            rows[key][at] = flags[track]
        if present:
            return
        rows[TERMINATED][at] = terminated.issuperset(involved)
        rows[TRUNCATED][at] = not truncated.isdisjoint(involved)
        for key in self.derived:
            rows["next", *key][at] = self.inputs[key][track]
        self._note(track).info = numbers(info)
        self._begin(track, *checked_reset(env.reset(**self.settings.options())))

    def _record_agent_reward(self, at: tuple[Any, Any], agent: Any, reward: Any) -> None:
        group, number = self._places[agent]
        array = self.rows[key := ("next", group.name, "reward")]
        if array.shape[3:] != (1,) or not isinstance(reward, float | int | np.floating):
            shape = () if array.shape[3:] == (1,) and not np.shape(reward) else array.shape[3:]
            reward = exact(reward, shape, array.dtype, key, "The env")
        array[*at, number] = reward

    def random_actions(self, tracks: Tracks) -> Arrays:
        actions = {}
        for group in self._groups:
            size, masks = len(group.agents), self.inputs.get((group.name, MASK))
            places = (self._all[tracks, None] * size + np.arange(size)).ravel()
            flat = None if masks is None else masks[tracks].reshape(-1, *masks.shape[2:])
            for key, array in self._draws[group.name].draw(places, flat).items():
                actions[key] = array.reshape(-1, size, *array.shape[1:])
        return actions

    def _infos(self, tracks: Array) -> list[tuple[InfoColumns, Any, Any]]:
        infos = []
        for track in tracks.tolist():
            for agent in self._present[track]:
                (group, number), info = self._places[agent], self._latest[track].get(agent)
                infos.append((self._info[group.name][0], (track, number), info))
        return infos


class TurnBasedEnvs(Envs):
    """Each player is a track. Its row runs from its turn to its next, with the rewards between."""

    lockstep = dense = False

    def __init__(
        self, envs: Sequence[Any], seeds: Sequence[int], action_seed: int, settings: EnvSettings
    ) -> None:
        env, agents, float64 = envs[0], _possible_agents(envs), settings.recording.float64
        if len(envs) * len(agents) > _MAX_TRACKS:
            raise OptionError(
                f"A collector can have {_MAX_TRACKS:,} players over all its envs, and each has "
                f"{len(agents):,}. Lower envs_per_collector."
            )
        seen = _shared_space(env.observation_space, agents, "a turn-based env", "observation")
        chosen = _shared_space(env.action_space, agents, "a turn-based env", "action")
        shapes = Shape(seen, OBSERVATION, float64), Shape(chosen, ACTION, float64)
        super().__init__(len(envs), *shapes, settings, players=len(agents))
        self._add_reward(env, agents[0])
        self._read_info, self._stored_info = self._add_info()
        self._envs, self._numbers = envs, {agent: number for number, agent in enumerate(agents)}
        own = [env.action_space(agents[0]) for env in envs]
        self._random = RandomActions(self.action, own, action_seed)
        self.inputs[PLAYER] = self._all % self.players
        self._to_move = np.zeros(self.count, np.int64)  # A track of each env.
        self._latest: list[Any] = [None] * self.count  # Its info.
        for number, (env, seed) in enumerate(zip(envs, seeds, strict=True)):
            env.reset(seed=seed, **settings.options())
            self._next_turn(number)

    def ready(self, lane: slice) -> Tracks:
        return self._to_move[lane].copy()

    def step(self, tracks: Tracks, actions: Arrays) -> None:
        self.waiting[tracks] = True
        for place, number in enumerate((self._all[tracks] // self.players).tolist()):
            self._envs[number].step(self.action.for_env(actions, place))
            self._next_turn(number)

    def _next_turn(self, number: int) -> None:
        """Go on to a player that can move, past those that have left and the game's end."""
        env, first = self._envs[number], number * self.players
        while True:
            if not env.agents:
                if (waiting := self.waiting[first : first + self.players]).any():
                    agent = list(self._numbers)[waiting.argmax()]
                    raise SchemaError(
                        f"The game ended with no last turn for {agent!r}. An agent must stay in "
                        "`agents` until its step(None), as api_test checks."
                    )
                env.reset(**self.settings.options())
                _check_has_agents(env)
            if env.agent_selection not in self._numbers:
                raise _unknown(env.agent_selection)
            track = first + self._numbers[env.agent_selection]
            seen, reward, terminated, truncated, info = env.last()
            flags = checked_flag(terminated, TERMINATED), checked_flag(truncated, TRUNCATED)
            self._record(track, seen, reward, flags, info)
            if not any(flags):
                break
            env.step(None)
        self.observation.put(self.inputs, track, seen)
        self._read_info.put(track, info)
        self._to_move[number], self._latest[number] = track, info

    def _record(self, track: int, seen: Any, reward: Any, flags: Sequence[bool], info: Any) -> None:
        """Complete the player's row. What it gets before its first move counts in its score."""
        over, first_turn = any(flags), not self.waiting[track]
        self.waiting[track] = False
        if first_turn:
            amount = exact(
                reward, tuple(np.shape(reward)), np.dtype(float), REWARD, "The env"
            ).sum()
            if amount or over:
                note = self._note(track)
                note.after = [*note.after, (float(amount), numbers(info) if over else None)]
            return
        at = self.at(track)
        self._record_reward(at, reward)
        self._stored_info.put(at, info)
        if not over:
            return
        self.rows[TERMINATED][at], self.rows[TRUNCATED][at] = flags
        self._note(track).info = numbers(info)
        if seen is None and flags[0]:  # Nothing is learned from what a terminated player sees.
            for key, field in self.observation.schema.items():
                self.rows["next", *key][*at, ...] = field.zeros(())
        else:
            self.observation.put(self.rows, at, seen, ("next",))

    def _infos(self, tracks: Array) -> list[tuple[InfoColumns, Any, Any]]:
        return [(self._read_info, t, self._latest[t // self.players]) for t in tracks.tolist()]


def _check_has_agents(env: Any) -> None:
    if not env.agents:
        raise SchemaError("The env has no `agents` after its reset, so nobody can act.")


def _unknown(agent: Any) -> SchemaError:
    return SchemaError(f"The env has the agent {agent!r}, but not in possible_agents.")


def _grouped(agents: list[Any]) -> Mapping[str, list[Any]]:
    """PettingZoo names agents `type_N`. A type that is also a row's key gets `_agents` added."""
    groups: dict[str, list[Any]] = {}
    for agent in agents:
        name = "agent" if str(agent).isdigit() else re.sub(r"(?<=.)_\d+$", "", str(agent))
        groups.setdefault(f"{name}_agents" if name in _TAKEN_NAMES else name, []).append(agent)
    return groups


def _possible_agents(envs: Sequence[Any]) -> list[Any]:
    agents = [list(getattr(env, "possible_agents", ())) for env in envs]
    if not agents[0] or any(each != agents[0] for each in agents):
        raise SchemaError(
            "A row has a place for each agent, so all of a collector's PettingZoo envs need the "
            "same possible_agents, with every agent that may ever appear."
        )
    return agents[0]


def _shared_space(space_of: Callable[[Any], Any], agents: list[Any], who: str, what: str) -> Any:
    """The one space of these agents. `what` says which, and `who` names them in an error."""
    first = space_of(agents[0])
    for agent in agents[1:]:
        if (other := space_of(agent)) != first:
            raise SchemaError(
                f"The agents of {who} need equal {what} spaces, but {agents[0]!r} has {first} and "
                f"{agent!r} has {other}. Pad the spaces, as SuperSuit's wrappers do, or use a "
                "parallel env in which such agents have different names before their numbers."
            )
    return first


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
