"""PettingZoo's turn-based envs. A row runs from a player's turn to its next.

Each step makes one move in each env, which begins a row, and hands on one row that is complete.
Invariant: with P players, P - 1 rows of each env are held back between steps. At most that many can
wait for their player, as the one whose turn it is has none open. So after the first P - 1 steps,
which are skipped, every step has a complete row to hand on, and none is ever dropped.
"""

import copy
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from headrace.actors.envs.base import Envs, Settings
from headrace.actors.envs.info import InfoColumns, numbers
from headrace.actors.envs.pettingzoo import possible_agents, shared_space
from headrace.actors.envs.random_actions import RandomActions, masks_of
from headrace.actors.envs.spaces import Shape
from headrace.actors.policy.spec import PLAYER
from headrace.storage.errors import SchemaError
from headrace.storage.schema import ACTION, OBSERVATION, REWARD, Arrays


class _Outcome(NamedTuple):
    """What followed the move whose row is held in `place`."""

    place: int
    seen: Arrays
    reward: Any
    terminated: bool
    truncated: bool
    info: Any


class TurnBasedEnvs(Envs):
    """Whoever records the first half of each row holds it in one of P places of its env.

    Attributes:
        begun: For each env, the place for the row that the last step began.
        completed: The place of the row that `results` completes.
        earned: The reward of the player whose turn it is, since its last one.
    """

    def __init__(
        self, envs: Sequence[Any], seeds: Sequence[int], action_seed: int, settings: Settings
    ) -> None:
        env, agents, float64 = envs[0], possible_agents(envs), settings.recording.float64
        seen = shared_space(env.observation_space, agents, "a turn-based env", "observation")
        chosen = shared_space(env.action_space, agents, "a turn-based env", "action")
        shapes = Shape(seen, OBSERVATION, float64), Shape(chosen, ACTION, float64)
        super().__init__(len(envs), *shapes, settings)
        self._add_reward(env, agents[0])
        self._read_info, self._stored_info = self._add_info()
        self._envs, self.players = envs, len(agents)
        self._numbers = {agent: number for number, agent in enumerate(agents)}
        spaces = [env.action_space(agents[0]) for env in envs]
        self._random = RandomActions(self.action, spaces, action_seed, settings.warnings)
        self.inputs[PLAYER] = np.zeros(self.count, np.int64)
        self.skipped = np.ones(self.count, bool)
        self.begun = np.zeros(self.count, np.int64)
        self.completed = np.full(self.count, self.players - 1)
        self.earned = np.zeros((self.count, *self.rewards[REWARD].shape), np.float32)
        self._steps = 0
        self._open: list[dict[Any, int]] = [{} for _ in envs]  # Each waiting player's place.
        self._complete: list[deque[_Outcome]] = [deque() for _ in envs]
        self._latest: list[Any] = [None] * self.count
        for number, (env, seed) in enumerate(zip(envs, seeds, strict=True)):
            env.reset(seed=seed, **settings.options())
            self._next_turn(number)

    def step(self, actions: Arrays) -> None:
        self.begun[:] = self._steps if self._steps < self.players else self.completed
        self._steps += 1
        for number, env in enumerate(self._envs):
            self._open[number][env.agent_selection] = int(self.begun[number])
            env.step(self.action.for_env(actions, number))
            self._next_turn(number)
        if self._steps >= self.players:
            self.skipped[:] = False  # type: ignore[index]
            for number, complete in enumerate(self._complete):
                self._hand_on(number, complete.popleft())

    def _next_turn(self, number: int) -> None:
        """Go on to a player that can move, past those that have left and the game's end."""
        env, waiting = self._envs[number], self._open[number]
        while True:
            if not env.agents:
                if waiting:
                    raise SchemaError(
                        f"The game ended with no last turn for {next(iter(waiting))!r}. An agent "
                        "must stay in `agents` until its step(None), as api_test checks."
                    )
                env.reset(**self._settings.options())
                continue
            agent = env.agent_selection
            if agent not in self._numbers:
                raise SchemaError(f"The env has the agent {agent!r}, but not in possible_agents.")
            seen, reward, terminated, truncated, info = env.last()
            over, place = terminated or truncated, waiting.pop(agent, None)
            self._put_observation(number, seen, over)
            if place is not None:
                copies = {key: self.inputs[key][number].copy() for key in self.observation.schema}
                kept = copy.deepcopy(info) if self._stored_info.keys else over and numbers(info)
                outcome = _Outcome(place, copies, np.array(reward), terminated, truncated, kept)
                self._complete[number].append(outcome)
            if not over:
                break
            env.step(None)
        self.inputs[PLAYER][number], self._is_init[number] = self._numbers[agent], place is None
        self.earned[number], self._latest[number] = reward, info
        self._read_info.put(number, info)

    def _put_observation(self, number: int, seen: Any, over: bool) -> None:
        if seen is None and over:  # PettingZoo lets an agent that has left see nothing.
            for key in self.observation.schema:
                self.inputs[key][number] = 0
        else:
            self.observation.put(self.inputs, number, seen)

    def _hand_on(self, number: int, outcome: _Outcome) -> None:
        self.completed[number] = outcome.place
        for key, array in outcome.seen.items():
            self.results["next", *key][number] = array
        self._put_reward(number, outcome.reward)
        self._terminated[number], self._truncated[number] = outcome.terminated, outcome.truncated
        self._stored_info.put(number, outcome.info)
        if outcome.terminated or outcome.truncated:
            self.final_infos.append(numbers(outcome.info))

    def random_actions(self) -> Arrays:
        return self._random.draw(masks_of(self.observation, self.inputs, self._latest))

    def _infos(self) -> Iterable[tuple[InfoColumns, Any, Any]]:
        return ((self._read_info, number, info) for number, info in enumerate(self._latest))
