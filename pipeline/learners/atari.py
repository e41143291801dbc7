"""Atari games under the protocol of their id.

`ALE/Pong-v5` follows Machado et al. (2018): sticky actions, and no other help. Older ids, such as
`PongNoFrameskip-v4`, follow Mnih et al. (2015): up to 30 no-ops and FIRE at a game's start, and a
training episode ends at each lost life. Under both, the stored rewards are clipped, and a score is
that of a whole game, unclipped.
"""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from headrace.storage.extras import require

_ID = re.compile(r"ale_py:.*|ALE/.*|\w+NoFrameskip-v\d+")
_FRAMES = 4


def is_atari(name: str) -> bool:
    return _ID.fullmatch(name) is not None


def make(
    name: str, count: int, arguments: Mapping[str, Any]
) -> gym.vector.VectorEnv[Any, Any, Any]:
    """`count` games as one vector env.

    `arguments` may change the protocol's `noop_max`, `use_fire_reset`, `episodic_life` and
    `reward_clipping`. The others go to ALE's vector env or, if it lacks one, such as `obs_type`
    or `render_mode`, to single envs.
    """
    ale_py = require("ale_py", "atari", "An Atari game")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    name = name.removeprefix("ale_py:")
    spec = gym.spec(name if re.search(r"-v\d+$", name) else f"{name}-v5")
    classic = spec.version != 5
    options: dict[str, Any] = {"noop_max": 30 if classic else 0, "use_fire_reset": classic}
    options |= {**spec.kwargs, "frameskip": _FRAMES, **arguments}
    episodic_life = options.pop("episodic_life", classic)
    clip = options.pop("reward_clipping", True)

    if options.keys() <= inspect.signature(ale_py.AtariVectorEnv).parameters.keys():
        fixed = {"reward_clipping": False, "autoreset_mode": AutoresetMode.SAME_STEP}
        envs = ale_py.AtariVectorEnv(num_envs=count, **{"num_threads": 1} | options | fixed)
    else:
        makers = [lambda: _single(spec.id, **options)] * count
        envs = SyncVectorEnv(makers, autoreset_mode=AutoresetMode.SAME_STEP)
    return TrainingSignals(RecordEpisodeStatistics(envs), episodic_life, clip)


def _single(name: str, noop_max: int, use_fire_reset: bool, frameskip: int, **more: Any) -> Any:
    if more.get("obs_type") == "ram":
        return RandomStart(gym.make(name, frameskip=frameskip, **more), noop_max, use_fire_reset)
    env = RandomStart(gym.make(name, frameskip=1, **more), noop_max, use_fire_reset)
    frames = AtariPreprocessing(env, noop_max=0, frame_skip=frameskip)
    return FrameStackObservation(frames, _FRAMES, padding_type="zero")


class RandomStart(gym.Wrapper[Any, Any, Any, Any]):
    """Begins a game as ALE's vector env does: with FIRE if the game has it, and some no-ops."""

    def __init__(self, env: Any, noop_max: int, fire: bool) -> None:
        super().__init__(env)
        self._noop_max = noop_max
        self._first = [1] if fire and env.unwrapped.get_action_meanings()[1] == "FIRE" else []

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**arguments)
        for action in self._first + [0] * self.np_random.integers(self._noop_max + 1):
            observation, *_, info = self.env.step(action)
        return observation, info


class TrainingSignals(VectorWrapper[Any, Any, Any]):
    """Clips the rewards, and ends an episode at each lost life while the game goes on."""

    def __init__(self, env: Any, episodic_life: bool, clip: bool) -> None:
        super().__init__(env)
        self.autoreset_mode = AutoresetMode.SAME_STEP
        self._episodic_life, self._clip = episodic_life, clip

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        observations, info = self.env.reset(**arguments)
        self._lives = info["lives"].copy()
        return observations, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        over = terminated | truncated
        lost = (info["lives"] < self._lives) & ~over
        self._lives = info["lives"].copy()
        if self._episodic_life and lost.any():
            final = observations.copy()
            for number in np.flatnonzero(over):
                final[number] = info["final_obs"][number]
            terminated = terminated | lost
            info = info | {"final_obs": final, "_final_obs": over | lost}
        rewards = np.clip(rewards, -1, 1) if self._clip else rewards
        return observations, rewards, terminated, truncated, info
