"""EnvPool's pools and ALE's vector env, which step their envs in threads of their own.

With a `batch_size` below `num_envs`, a step answers for whichever envs were done first, and names
them in its info. The next actions are for just those.
"""

from typing import Any

import numpy as np

from headrace.actors.envs.base import Tracks
from headrace.actors.envs.checks import checked_reset
from headrace.actors.envs.info import batched
from headrace.actors.envs.layers import layers
from headrace.actors.envs.vector import VectorEnvs
from headrace.storage.errors import OptionError
from headrace.storage.schema import Array, Arrays


class _PoolEnvs(VectorEnvs):
    def _take_first(self, env: Any, seen: Any, info: Any, batch_size: int) -> None:
        """Take the answer to the first reset. The envs that it lacks answer in later steps."""
        self._env, self._info = env, batched(info)
        self._ready: Tracks = slice(0, self.count)
        if 0 < batch_size < self.count:
            if env is not env.unwrapped:
                raise OptionError(
                    f"{type(env).__name__} expects each step to answer for all envs, but the pool "
                    f"has batch_size={batch_size}. Leave out the wrapper or batch_size."
                )
            self.asynchronous, self.lockstep, self.dense = True, False, False
            self._ready = info["env_id"].astype(np.int64)
            self.waiting[:] = self._resetting[:] = True
            self.waiting[self._ready] = self._resetting[self._ready] = False
        self.observation.put(self.inputs, self._ready, seen)

    def ready(self, lane: slice) -> Tracks:
        return self._ready

    def step(self, tracks: Tracks, actions: Arrays) -> None:
        if self.lockstep:
            super().step(tracks, actions)
            return
        self.waiting[tracks] = True
        self._send(self.action.for_env(actions, slice(None)), tracks)
        result = self._env.recv()
        self._ready = result[4]["env_id"].astype(np.int64)
        self.waiting[self._ready] = False
        self._record(self._ready, result)

    def _send(self, actions: Any, tracks: Tracks) -> None:
        self._env.send(actions, tracks)


class EnvPoolEnvs(_PoolEnvs):
    """A pool takes no seed at a reset, so `with_seed` comes first."""

    def _start(self, env: Any, seed: int) -> None:
        config = env.unwrapped.config
        if config["max_num_players"] > 1:
            raise OptionError(
                f"The EnvPool has {config['max_num_players']} players in each env, and only pools "
                "with one are supported. Pass the game as a PettingZoo env, such as "
                "lambda: pettingzoo.make('aec', 'classic/go')."
            )
        self._take_first(env, *checked_reset(env.reset()), config["batch_size"])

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


class AleEnvs(_PoolEnvs):
    """With `life_loss_info`, an env terminates and plays on. Only its frame numbers show that."""

    def _start(self, env: Any, seed: int) -> None:
        seen, info = checked_reset(env.reset(seed=seed, **self.settings.options()))
        self._take_first(env, seen, info, env.unwrapped.batch_size)
        self._began = np.full(self.count, -1)
        self._began[self._ready] = _first_frames(info)
        self._is_new = np.zeros(self.count, bool)  # Whose last step began a game.

    def _send(self, actions: Any, tracks: Tracks) -> None:
        self._env.send(actions)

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
