"""EnvPool's pools and ALE's vector env, which step their envs in threads of their own."""

from typing import Any

import numpy as np

from headrace.actors.envs.base import Tracks
from headrace.actors.envs.checks import checked_reset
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

    def _resets(self, tracks: Tracks, info: Any) -> Array | None:
        resets = super()._resets(tracks, info)
        if resets is not None:
            began = _first_frames(info)
            resets &= began != self._began[tracks]
            self._began[tracks] = began
        return resets


def _first_frames(info: Any) -> Array:
    """The frame at which each env's game began."""
    return np.asarray(info["frame_number"] - info["episode_frame_number"])
