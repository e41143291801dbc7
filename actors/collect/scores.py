"""Adding up the first episode of each env, and no later one, so short episodes don't count more."""

from typing import Any, NamedTuple

import numpy as np

from headrace.actors.collect.episodes import EpisodeTracker
from headrace.actors.collect.rollout import Finished
from headrace.actors.envs.base import Envs


class Score(NamedTuple):
    """One episode. It is `cut` if it didn't end by itself."""

    episode_return: float
    length: int
    info: dict[str, Any]
    player: int | None
    cut: bool


class Scoreboard:
    """Follows the first `count` of `envs` from their reset."""

    def __init__(self, envs: Envs, count: int, max_steps: int, first_env: int) -> None:
        self._players, self._max_steps, self._first_env = envs.players, max_steps, first_env
        self._over = np.zeros((min(count, envs.count), max(envs.players, 1)), bool)
        self._scores: dict[tuple[int, int], Score] = {}
        self._steps_left = (max_steps + 1) * 2 * self._over.shape[1]  # For a turn that never comes.

    def playing(self, envs: int | None = None) -> bool:
        """Whether an episode is still under way in any env, or in the first so many."""
        return not self._over[:envs].all()

    def add(self, finished: Finished, under_way: EpisodeTracker) -> None:
        """Count the episodes that a step has ended, and cut off those that are too long."""
        self._steps_left -= 1
        for n, env in enumerate((finished.envs - self._first_env).tolist()):
            info = finished.infos[n] if finished.infos else {}
            player = max(int(finished.players[n]), 0)
            self._end(env, player, finished.returns[n], finished.lengths[n], info, cut=False)
        shape = -1, self._over.shape[1]
        returns, lengths = under_way.returns.reshape(shape), under_way.lengths.reshape(shape)
        for env, player in np.argwhere((lengths >= self._max_steps) | (self._steps_left <= 0)):
            self._end(env, player, returns[env, player], lengths[env, player], {}, cut=True)

    def _end(
        self, env: int, player: int, total: float, length: int, info: dict[str, Any], cut: bool
    ) -> None:
        if env >= len(self._over):
            return
        if self._over[env, player]:
            if not cut and (env, player) in self._scores and not self._scores[env, player].cut:
                # A second game is over, so whoever has had no turn in the first wasn't playing.
                self._over[env] = True
            return
        self._over[env, player] = True
        if length or not cut:
            own = int(player) if self._players else None
            self._scores[env, player] = Score(float(total), int(length), info, own, cut)

    def scores(self) -> list[Score]:
        return [score for _, score in sorted(self._scores.items())]
