"""EnvPool's pools and ALE's vector env, which step their envs in threads of their own."""

from typing import Any

import numpy as np

from headrace.actors.envs.base import Tracks
from headrace.actors.envs.checks import checked_reset
from headrace.actors.envs.info import batched
from headrace.actors.envs.layers import layers
from headrace.actors.envs.vector import VectorEnvs
from headrace.storage.errors import OptionError
from headrace.storage.schema import Array


class EnvPoolEnvs(VectorEnvs):
    """A pool takes no seed at a reset, so `with_seed` comes first."""

    def _start(self, env: Any, seed: int) -> None:
        config = env.unwrapped.config
        if config["batch_size"] not in (0, config["num_envs"]):
            raise OptionError(
                f"The EnvPool has batch_size={config['batch_size']}, so each step would answer for "
                f"other envs of its {config['num_envs']}. Leave batch_size out."
            )
        if config["max_num_players"] > 1:
            raise OptionError(
                f"The EnvPool has {config['max_num_players']} players in each env, and only pools "
                "with one are supported. Pass the game as a PettingZoo env, such as "
                "lambda: pettingzoo.make('aec', 'classic/go')."
            )
        seen, self._info = checked_reset(env.reset())
        self._env = env
        self.observation.put(self.inputs, slice(None), seen)

    def _may_play_on(self, last: dict[str, Any]) -> bool:
        return last.get("terminated") == 0  # With episodic_life, Atari's says if the game is over.

    def _began_anew(self, track: int) -> bool:
        return False


def with_seed(env: Any, seed: int) -> Any:
    """`env` around a pool that was made with this seed, which is the only way to seed one."""
    *wrappers, pool = layers(env)
    if pool.config["seed"] == seed:
        return env
    seeded = type(pool)(type(pool.spec)(pool.spec.config._replace(seed=seed)))
    vars(seeded).update({name: v for name, v in vars(pool).items() if name not in vars(seeded)})
    pool.close()
    if not wrappers:
        return seeded
    wrappers[-1].env = seeded
    return env


class AleEnvs(VectorEnvs):
    """With `life_loss_info`, an env terminates and plays on. Only its frame numbers show that."""

    def _start(self, env: Any, seed: int) -> None:
        super()._start(env, seed)
        self._began = _first_frames(self._info)
        self._is_new = np.zeros(self.count, bool)  # Whose last step began a game.

    def _record(self, tracks: Tracks, result: Any) -> None:
        began = _first_frames(result[4])
        self._is_new[tracks], self._began[tracks] = began != self._began[tracks], began
        super()._record(tracks, result)

    def _resets(self, tracks: Tracks, info: Any) -> Array:
        return np.asarray(self._resetting[tracks] & self._is_new[tracks])

    def _may_play_on(self, last: dict[str, Any]) -> bool:
        return last.get("lives") != 0

    def _began_anew(self, track: int) -> bool:
        return bool(self._is_new[track])


def _first_frames(info: Any) -> Array:
    """The frame at which each env's game began."""
    info = batched(info)
    return np.asarray(info["frame_number"] - info["episode_frame_number"])
