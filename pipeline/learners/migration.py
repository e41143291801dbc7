"""Lets a run folder of format 1 or 2 go on as it began.

Such a folder records only the settings that were given. Its learner had the defaults below.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from headrace.learner import Learner
from headrace.learners.dqn import DQN
from headrace.learners.ppo import PPO
from headrace.learners.presets import inherited
from headrace.learners.sac import SAC

_log = logging.getLogger("headrace")

# Atari games had no-ops at their start, and nothing else of the classic protocol.
ATARI = {"noop_max": 30, "use_fire_reset": False, "episodic_life": False, "reward_clipping": False}

_OFF_POLICY = {
    "gamma": 0.99,
    "n_step": 3,
    "batch_size": 128,
    "hidden_size": 128,
    "hidden_layers": 2,
    "random_steps": 1_000,
    "rollout_length": 32,
}
_DEFAULTS: dict[type[Learner], dict[str, Any]] = {
    DQN: {
        **_OFF_POLICY,
        "learning_rate": 2e-3,
        "tau": 0.03,
        "final_epsilon": 0.05,
        "exploration_updates": 2_000,
        "layer_norm": False,
        "huber": False,
        "max_grad_norm": math.inf,
        "double": True,
        "dueling": True,
        "info_mask": False,
        "samples_per_insert": 8.0,
        "envs_per_collector": 8,
    },
    SAC: {
        **_OFF_POLICY,
        "learning_rate": 1e-3,
        "tau": 0.01,
        "initial_alpha": 0.2,
        "samples_per_insert": 32.0,
        "envs_per_collector": 4,
    },
    PPO: {
        "learning_rate": 1e-3,
        "gamma": 0.99,
        "gae_lambda": 0.95,
        "clip": 0.2,
        "entropy_weight": 0.0,
        "max_grad_norm": 0.5,
        "epochs": 10,
        "batch_size": 256,
        "hidden_size": 64,
        "initial_std": 0.6,
        "anneal": True,
        "hidden_layers": 2,
        "normalize_advantages": "rollout",
        "tail_probability": True,
        "info_mask": False,
        "envs_per_collector": 8,
        "rollout_length": 128,
    },
}


def defaults_of(kind: type[Learner], own_network: bool) -> dict[str, Any]:
    """The defaults that the settings of a built-in learner had, also in a subclass."""
    for base, defaults in _DEFAULTS.items():
        if issubclass(kind, base):
            shaped = {"dueling": False} if base is DQN and own_network else {}
            return inherited(defaults | shaped, kind, base)
    return {}


def removed_settings(kind: type[Learner]) -> Collection[str]:
    """Keys that such a folder's config may hold, and that the learner no longer has."""
    return ("novelty",) if issubclass(kind, DQN) else ()


def upgraded(learner: Learner, state: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's `extra` in the form that `load_state` takes."""
    state = _nested(state) if "module/updates" in state else dict(state)
    if isinstance(learner, PPO) and "module" in state:
        state["module"] = {"_extra_state": torch.zeros(0)} | state["module"]
    bonus = [name for name in state.get("module", ()) if name.startswith("novelty.")]
    if bonus and isinstance(learner, DQN) and not hasattr(learner, "novelty"):
        state["module"] = {k: value for k, value in state["module"].items() if k not in bonus}
        _log.warning(
            "This run's DQN had a novelty bonus, which is gone. It goes on without one, with its "
            "other settings as they were. examples/novelty_dqn.py is a learner with the bonus."
        )
    return state


def _nested(flat: Mapping[str, Tensor]) -> dict[str, Any]:
    """Checkpoint format 1 holds DQN or SAC as `module/NAME` and `optimizerN/WEIGHT/MOMENT`."""
    module = {}
    optimizers: dict[str, Any] = defaultdict(lambda: {"state": defaultdict(dict)})
    for key, value in flat.items():
        owner, name = key.split("/", 1)
        if owner == "module":
            module[name] = value
        else:
            weight, moment = name.split("/")
            moments = optimizers[f"optimizers/{owner.removeprefix('optimizer')}"]["state"]
            moments[int(weight)][moment] = value.clone()
    return {"module": module, "optimizers": optimizers, "updates": module["updates"]}
