"""The running statistics by which envs normalize, and copying them into an evaluation's envs.

They are those of Gymnasium's `NormalizeObservation` and `NormalizeReward`, and of TorchRL's
`VecNorm` and `VecNormV2`. Two envs that were built alike list theirs in the same order.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from gymnasium.vector import AsyncVectorEnv
from gymnasium.wrappers.utils import RunningMeanStd

from headrace.actors.envs.layers import every_layer, is_a, own

STATISTICS = "the envs' running statistics"  # The name of the request for them. No attribute's.
_GYMNASIUM = ("obs_rms", "return_rms")
_TORCHRL = ("VecNorm", "VecNormV2")


class Normalizer(NamedTuple):
    """`take` gets what `read` has given in another env, and stops the updates where it can."""

    read: Callable[[], Any]
    take: Callable[[Any], None]


def normalizers(env: Any) -> Iterator[Normalizer]:
    """Those of all the env's layers, and of the envs that it steps, here or in workers."""
    for layer in every_layer(env):
        for name in _GYMNASIUM:
            if own(layer, name):
                yield Normalizer(partial(getattr, layer, name), partial(_set_frozen, layer, name))
            elif isinstance(layer, AsyncVectorEnv) and all(layer.call("has_wrapper_attr", name)):
                yield Normalizer(partial(layer.get_attr, name), partial(_set_each, layer, name))
        if is_a(layer, "torchrl.envs", "TransformedEnv"):
            for transform in layer.transform.modules():
                if any(is_a(transform, "torchrl.envs", name) for name in _TORCHRL):
                    yield Normalizer(transform.get_extra_state, partial(_load_frozen, transform))
        # Only a ParallelEnv's state dict reaches its workers' transforms.
        names = layer.state_dict()["worker0"] if is_a(layer, "torchrl.envs", "ParallelEnv") else ()
        if any(name.endswith("_extra_state") for name in names):
            yield Normalizer(layer.state_dict, layer.load_state_dict)


class _Frozen(RunningMeanStd):
    """A wrapper's own switch can't be reached through another wrapper that has one too."""

    def __init__(self, trained: Any) -> None:
        vars(self).update(vars(trained))

    def update(self, x: Any) -> None:
        pass


def _set_frozen(wrapper: Any, name: str, trained: Any) -> None:
    setattr(wrapper, name, _Frozen(trained))


def _set_each(env: AsyncVectorEnv, name: str, trained: Any) -> None:
    env.set_attr(name, [_Frozen(each) for each in trained])


def _load_frozen(transform: Any, trained: Any) -> None:
    if is_a(transform, "torchrl.envs", "VecNorm"):
        # Its own method would copy only the keys that it has seen, and into shared memory.
        transform._td = sys.modules["tensordict"].TensorDict(trained).unflatten_keys(transform.SEP)
    else:
        transform.set_extra_state(trained)
    transform.freeze()
