"""The published settings for each family of envs, where they differ from a learner's defaults.

Those defaults are the preset `control`. The numbers here are the papers', as CleanRL runs them.
"""

import dataclasses
from typing import Any

from headrace.learner import Learner
from headrace.learners.dqn import DQN
from headrace.learners.ppo import PPO
from headrace.learners.sac import SAC
from headrace.learners.td3 import TD3

# The packages whose envs make up each family.
_FAMILIES = {
    "atari": ("ale_py", "envpool.atari"),
    "mujoco": ("gymnasium.envs.mujoco", "envpool.mujoco"),
}

# Options of the run, for every learner.
OPTIONS: dict[str, dict[str, Any]] = {
    "control": {},
    "atari": {"total_steps": 10_000_000, "capacity": 1_000_000, "eval_episodes": 8},
    "mujoco": {"total_steps": 1_000_000, "capacity": 1_000_000},
}

_NATURE_NETWORK = {"hidden_size": 512, "hidden_layers": 1}
_SETTINGS: dict[tuple[str, type[Learner]], dict[str, Any]] = {
    ("atari", DQN): {
        **_NATURE_NETWORK,
        "layer_norm": False,
        "huber": True,
        "learning_rate": 1e-4,
        "batch_size": 32,
        "samples_per_insert": 8.0,  # An update every 4 steps.
        "random_steps": 80_000,
        "target_interval": 250,  # 1,000 steps.
        "final_epsilon": 0.01,
        "exploration_updates": 250_000,  # A million steps.
    },
    ("atari", PPO): {
        **_NATURE_NETWORK,
        "activation": "relu",
        "shared_layers": True,
        "learning_rate": 2.5e-4,
        "envs_per_collector": 4,
        "rollout_length": 128,
        "epochs": 4,
        "batch_size": 256,
        "clip": 0.1,
        "clip_value": True,
        "value_weight": 0.25,
        "entropy_weight": 0.01,
        "normalize_observations": False,
        "scale_rewards": False,
    },
    ("mujoco", SAC): {"learning_rate": 3e-4, "critic_learning_rate": 1e-3, "random_steps": 5_000},
    ("mujoco", TD3): {"learning_rate": 3e-4, "random_steps": 25_000},
    ("mujoco", PPO): {
        "learning_rate": 3e-4,
        "envs_per_collector": 2,
        "rollout_length": 512,
        "batch_size": 64,
        "clip_value": True,
        "value_weight": 0.25,
    },
}


def family_of(env: Any) -> str:
    """The name of the preset that suits this env."""
    modules = [kind.__module__ for kind in type(getattr(env, "unwrapped", env)).__mro__]
    spec = getattr(env, "spec", None)
    modules.append(type(spec).__module__)  # EnvPool's classes are made at run time.
    if isinstance(entry_point := getattr(spec, "entry_point", None), str):  # Of a vector env.
        modules.append(entry_point)
    for name, packages in _FAMILIES.items():
        if any(module.startswith(packages) for module in modules):
            return name
    return "control"


def settings_of(preset: str, kind: type[Learner]) -> dict[str, Any]:
    """The preset's settings for a built-in learner. A subclass keeps the defaults that it sets."""
    for (name, base), settings in _SETTINGS.items():
        if name == preset and issubclass(kind, base):
            return inherited(settings, kind, base)
    return {}


def inherited(settings: dict[str, Any], kind: type[Learner], base: type[Learner]) -> dict[str, Any]:
    """Those of the settings whose fields `kind` takes from `base` as they are."""
    shared = {*dataclasses.fields(kind.Settings)} & {*dataclasses.fields(base.Settings)}
    return {each.name: settings[each.name] for each in shared if each.name in settings}
