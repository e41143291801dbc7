"""Giving an actor its own random numbers."""

import contextlib
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

_CPU = torch.device("cpu")
_DRAWING = frozenset(
    "bernoulli bernoulli_ binomial cauchy_ exponential_ geometric_ log_normal_ multinomial normal "  # noqa: SIM905
    "normal_ poisson rand rand_like randint randint_like randn randn_like random_ randperm "
    "uniform_ _sample_dirichlet _standard_gamma".split()
)


class _OwnGenerator(TorchFunctionMode):
    """Hands torch's drawing functions a generator, on the thread that enters it only."""

    def __init__(self, generators: dict[str, torch.Generator]) -> None:
        super().__init__()
        self._generators = generators

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        draws = getattr(func, "__name__", "") in _DRAWING or "generator" in kwargs
        if draws and kwargs.get("generator") is None:
            tensors = [a for a in (*args, *kwargs.values()) if isinstance(a, torch.Tensor)]
            device = kwargs.get("device") or (tensors[0].device if tensors else "cpu")
            kwargs = {**kwargs, "generator": self._generators.get(torch.device(device).type)}
        return func(*args, **kwargs)


@dataclass(frozen=True)
class RandomScope:
    """Run user code in `with scope():`. Its torch draws on the CPU come from `generator`."""

    generator: torch.Generator
    mode: TorchFunctionMode | None = None

    def __call__(self) -> contextlib.AbstractContextManager[Any]:
        return self.mode or contextlib.nullcontext()


def seeded(seed: int, device: torch.device = _CPU, *, shares_process: bool) -> RandomScope:
    """A scope whose torch draws are the same on either runtime.

    An actor with a process of its own seeds the global generators. One in the caller's process
    must leave those alone, so only its torch draws are its own.
    """
    if shares_process:
        generators = {each.type: torch.Generator(each).manual_seed(seed) for each in {device, _CPU}}
        return RandomScope(generators["cpu"], _OwnGenerator(generators))
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    return RandomScope(torch.default_generator)
