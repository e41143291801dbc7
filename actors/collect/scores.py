"""Adding up the first episode of each env, and no later one, so short episodes don't count more."""

from typing import Any, NamedTuple

import numpy as np

from headrace.actors.collect.rollout import FLAGS
from headrace.actors.envs.base import Envs
from headrace.actors.policy.spec import PLAYER
from headrace.storage.schema import SKIP, TERMINATED, TRUNCATED, Arrays


class Score(NamedTuple):
    """One episode. It is `cut` if it didn't end by itself."""

    episode_return: float
    length: int
    info: dict[str, Any]
    player: int | None
    cut: bool


class Scoreboard:
    """Follows the first `count` of `envs` from their reset. Arrays are `[count, players]`."""

    def __init__(self, envs: Envs, count: int, max_steps: int) -> None:
        self._envs, self._max_steps = envs, max_steps
        shape = min(count, envs.count), max(envs.players, 1)
        self._returns, self._lengths = np.zeros(shape), np.zeros(shape, np.int64)
        self._over = np.zeros(shape, bool)
        self._infos: dict[tuple[int, int], dict[str, Any]] = {}
        self._steps_left = (max_steps + 1) * shape[1]  # For a player whose turn never comes again.

    def playing(self, envs: int | None = None) -> bool:
        """Whether an episode is still under way in any env, or in the first so many."""
        return self._steps_left > 0 and not self._over[:envs].all()

    def add(self, tape: Arrays) -> None:
        """Count a tape of one step."""
        envs, count = self._envs, len(self._over)
        self._steps_left -= 1
        real = tape[FLAGS][0] < SKIP
        done = (tape[TERMINATED] | tape[TRUNCATED])[0, :, 0] & real
        infos = dict(zip(done.nonzero()[0].tolist(), envs.final_infos, strict=False))
        envs.final_infos.clear()
        rows = real[:count].nonzero()[0]
        players = tape[PLAYER][0, rows] if envs.players else np.zeros_like(rows)
        counts = ~self._over[rows, players]
        if envs.players:  # The next game has begun, so whoever has had no turn isn't playing.
            self._over[rows[~counts]] |= self._lengths[rows[~counts]] == 0
        places = rows, players = rows[counts], players[counts]
        for key in envs.rewards.keys() & tape.keys():
            self._returns[places] += tape[key].reshape(envs.count, -1).sum(1, np.float64)[rows]
        self._lengths[places] += 1
        self._over[places] = done[rows] | (self._lengths[places] >= self._max_steps)
        for place in done[rows].nonzero()[0]:
            self._infos[rows[place], players[place]] = infos[rows[place]]

    def scores(self) -> list[Score]:
        return [
            Score(
                float(self._returns[env, player]),
                int(self._lengths[env, player]),
                self._infos.get((env, player), {}),
                player if self._envs.players else None,
                (env, player) not in self._infos,
            )
            for env, player in np.argwhere(self._lengths).tolist()
        ]
