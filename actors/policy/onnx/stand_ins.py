"""What is exported in the place of an operator that ONNX lacks, or computes differently."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten


def _log_gamma(x: Tensor) -> Tensor:
    """Stirling's series at x + 4, for the positive numbers of a Beta's or Dirichlet's density."""
    z = x + 4
    series = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + (1 - 1 / (30 * z * z)) / (12 * z)
    return series - x.log() - ((x + 1) * (x + 2) * (x + 3)).log()


def _extremes(x: Tensor, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    axes = list(range(x.ndim)) if dim is None else [dim]
    return x.amin(axes, keepdim), x.amax(axes, keepdim)


def _tanh(x: Tensor) -> Tensor:
    """ONNX Runtime's can exceed 1, and so put an action out of its bounds."""
    return x.tanh().clamp(-1.0, 1.0)


def _sigmoid(x: Tensor) -> Tensor:
    """ONNX Runtime's can exceed 1 too, and rounds small probabilities to 0."""
    return (1 + (-x).exp()).reciprocal()


def _log_add_exp(x: Tensor, y: Tensor) -> Tensor:
    """The exporter's overflows."""
    gap = torch.where(x == y, 0, (x - y).abs())  # They may be infinite.
    return x.maximum(y) + (-gap).exp().log1p()


def _angle(y: Tensor, x: Tensor) -> Tensor:
    """The exporter's gives -pi for pi, and 0 for NaN. A reciprocal shows the sign of a zero."""
    slope = torch.where((x == 0) & (y == 0), 0, y.abs() / x.abs())
    upper = torch.where(x.reciprocal() < 0, math.pi - slope.atan(), slope.atan())
    return torch.where(y.reciprocal() < 0, -upper, upper)


def _where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """ONNX Runtime has none for booleans."""
    if x.dtype == y.dtype == torch.bool:
        return (condition & x) | (~condition & y)
    return torch.where(condition, x, y)


STAND_INS: dict[Any, Callable[..., Any]] = {
    _aten.lift_fresh.default: torch.clone,
    _aten._is_all_true.default: torch.all,  # As torch.distributions validate with.
    _aten.lgamma.default: _log_gamma,
    _aten.aminmax.default: _extremes,
    _aten.tanh.default: _tanh,
    _aten.sigmoid.default: _sigmoid,
    _aten.logaddexp.default: _log_add_exp,
    _aten.atan2.default: _angle,
    _aten.where.self: _where,
}
