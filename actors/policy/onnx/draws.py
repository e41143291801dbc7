"""PyTorch's random operators as plain arithmetic on standard noise.

ONNX's own would begin their stream anew in each session, and share its seed among all actors.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from headrace.actors.policy.onnx.graph import Law

_GAMMA_TRIES = 8  # Each succeeds 19 times in 20, or more often.
_TINY = torch.finfo(torch.float32).tiny


class Source(Protocol):
    def noise(self, law: Law, shape: Sequence[int], dtype: torch.dtype = ...) -> Tensor: ...

    def check(self, condition: Tensor) -> None: ...


Arguments = dict[str, Any]


def _uniform(source: Source, shape: torch.Size, given: Arguments) -> Tensor:
    noise = source.noise("random", shape)
    return noise * (given["to"] - given["from"]) + given["from"] if "to" in given else noise


def _normal(source: Source, shape: torch.Size, given: Arguments) -> Tensor:
    noise = source.noise("standard_normal", shape)
    return noise * given["std"] + given["mean"] if "std" in given else noise


def _integers(source: Source, shape: torch.Size, given: Arguments) -> Tensor | None:
    low, high = given.get("low", given.get("from", 0)), given.get("high", given.get("to"))
    if high is None:
        return None
    drawn: Tensor = (source.noise("random", shape, torch.float64) * (high - low)).long() + low
    return drawn


def _bernoulli(source: Source, shape: torch.Size, given: Arguments) -> Tensor:
    chance: Any = given.get("p", given["self"])
    if isinstance(chance, Tensor):
        source.check((chance >= 0) & (chance <= 1))
    return source.noise("random", shape).lt(chance)


def _waits(source: Source, shape: Sequence[int]) -> Tensor:
    """Drawn as float64, as one in ten million float32s would be zero."""
    return source.noise("standard_exponential", shape, torch.float64).float()


def _multinomial(source: Source, shape: torch.Size, given: Arguments) -> Tensor:
    """A race: each choice waits for an exponential time, at a rate of its weight."""
    weights: Tensor = given["self"]
    count = given["num_samples"]
    source.check((weights.amin(-1) >= 0) & (weights.sum(-1) > 0))
    if count == 1:
        speeds = weights / _waits(source, weights.shape)
        return speeds.argmax(-1, keepdim=True)
    if given["replacement"]:
        speeds = weights.unsqueeze(-2) / _waits(source, (*shape, weights.shape[-1]))
        return speeds.argmax(-1)
    speeds = weights / _waits(source, weights.shape)
    return speeds.topk(count).indices


def _log_gamma(source: Source, concentration: Tensor) -> Tensor:
    """Marsaglia and Tsang (2000) for a concentration that is larger by 1, and then scaled down."""
    tries = (_GAMMA_TRIES, *concentration.shape)
    d, normal = concentration + 2 / 3, source.noise("standard_normal", tries)
    log_v = 3 * (1 + normal / (9 * d).sqrt()).clamp(min=_TINY).log()
    accepted = -_waits(source, tries) < normal * normal / 2 + d * (1 - log_v.exp() + log_v)
    first = log_v.gather(0, accepted.float().argmax(0, keepdim=True))[0]
    return d.log() + first - _waits(source, concentration.shape) / concentration


def _gamma(source: Source, shape: torch.Size, given: Arguments) -> Tensor:
    return _log_gamma(source, given["self"]).exp().clamp(min=_TINY)


def _dirichlet(source: Source, shape: torch.Size, given: Arguments) -> Tensor:
    return _log_gamma(source, given["self"]).softmax(-1).clamp(_TINY, 1 - 2**-24)


# By the operator's name, less its underscores at either end. None is for a form that isn't covered.
DRAWS: dict[str, Callable[[Source, torch.Size, Arguments], Tensor | None]] = {
    **dict.fromkeys(("rand", "rand_like", "uniform"), _uniform),
    **dict.fromkeys(("randn", "randn_like", "normal"), _normal),
    **dict.fromkeys(("randint", "randint_like", "random"), _integers),
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
    "standard_gamma": _gamma,
    "sample_dirichlet": _dirichlet,
    "exponential": lambda source, shape, given: _waits(source, shape) / given["lambd"],
    "log_normal": lambda source, shape, given: _normal(source, shape, given).exp(),
    "randperm": lambda source, shape, given: source.noise("random", shape).argsort(),
}
