"""Giving an actor its own random numbers."""

import contextlib
import random
from collections.abc import Callable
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

    def __init__(self, seed: int, device: torch.device) -> None:
        super().__init__()
        self._generators = {d.type: torch.Generator(d).manual_seed(seed) for d in {device, _CPU}}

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


def seeded(
    seed: int, device: torch.device = _CPU, *, shares_process: bool
) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """A scope to run user code in. Its torch draws are the same on either runtime.

    An actor with a process of its own seeds the global generators. One in the caller's process
    must leave those alone, so only its torch draws are its own.
    """
    if shares_process:
        mode = _OwnGenerator(seed, device)
        return lambda: mode
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    return contextlib.nullcontext
