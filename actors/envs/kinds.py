"""One adapter for each kind of env, and the choice between them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym

from headrace.actors.envs.base import Envs, Settings
from headrace.actors.envs.envpool import EnvPoolEnvs
from headrace.actors.envs.layers import is_a
from headrace.actors.envs.parallel import ParallelEnvs
from headrace.actors.envs.single import SingleEnvs, unpack_sync
from headrace.actors.envs.turn_based import TurnBasedEnvs
from headrace.actors.envs.vector import VectorEnvs, is_batched
from headrace.storage.errors import OptionError

TAKEN = (
    "a Gymnasium env or vector env; a batched env with num_envs, single_observation_space, "
    "single_action_space, reset and step; a PettingZoo env, parallel or turn-based; or a "
    "TorchRL env"
)


class Kind(NamedTuple):
    """`batched` says that one such env is all of a collector's envs."""

    adapter: Callable[[Sequence[Any], Sequence[int], int, Settings], Envs]
    batched: bool


def kind_of(env: Any) -> Kind | None:
    """None if `env` fits no adapter."""
    if isinstance(env, type):
        return None
    if is_a(env, "torchrl.envs", "EnvBase"):
        from headrace.actors.envs.torchrl import TorchRLEnvs

        return Kind(TorchRLEnvs, batched=bool(env.batch_size))
    if is_a(env, "pettingzoo", "ParallelEnv"):
        return Kind(ParallelEnvs, batched=False)
    if is_a(env, "pettingzoo", "AECEnv"):
        return Kind(TurnBasedEnvs, batched=False)
    if type(env) is gym.vector.SyncVectorEnv:
        return Kind(unpack_sync, batched=True)
    if is_batched(env):
        pool = is_a(getattr(env, "unwrapped", env), "envpool.python.envpool", "EnvPoolMixin")
        return Kind(EnvPoolEnvs if pool else VectorEnvs, batched=True)
    return Kind(SingleEnvs, batched=False) if isinstance(env, gym.Env) else None


def common_kind(envs: Sequence[Any]) -> Kind:
    """That of a collector's envs so far, of which only the last is new."""
    kind = kind_of(envs[-1])
    if kind is None or kind != kind_of(envs[0]):
        names = " and ".join(dict.fromkeys(type(env).__name__ for env in (envs[0], envs[-1])))
        raise OptionError(f"The env factory returned envs of different kinds: {names}.")
    return kind
