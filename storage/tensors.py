"""Between single tensors and arrays. It spares actors with a plain policy importing tensordict."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import starmap
from typing import Any

import numpy as np
import torch
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from headrace.storage.errors import SchemaError, key_name
from headrace.storage.schema import CARRIERS, DTYPES, Array, Field, Key

_CARRIERS = {getattr(torch, name): getattr(torch, carrier) for name, carrier in CARRIERS.items()}


def field_of(key: Key, value: torch.Tensor, batch_dims: int) -> Field:
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise SchemaError(f"{key_name(key)} is a sparse, ragged or quantized tensor.")
    if (field := _field(value.shape, batch_dims, value.dtype)) is None:
        raise SchemaError(
            f"{key_name(key)} has the type {value.dtype}, which can't be stored. Convert it to a "
            "wider one."
        )
    return field


@lru_cache(1024)
def _field(shape: torch.Size, batch_dims: int, dtype: torch.dtype) -> Field | None:
    name = str(dtype).removeprefix("torch.")
    return Field(tuple(shape)[batch_dims:], name) if name in DTYPES else None


def to_array(value: torch.Tensor | Array) -> Array:
    """A tensor's values on the host, copied only if they must be."""
    if isinstance(value, np.ndarray):
        return value
    if carrier := _CARRIERS.get(value.dtype):
        value = value.detach().view(carrier)
    try:
        return value.numpy()
    except (RuntimeError, TypeError):  # It needs grad, or is on a GPU.
        return value.numpy(force=True)


def to_tensor(array: Array, field: Field) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(getattr(torch, field.dtype)) if field.dtype in CARRIERS else tensor


def torch_outputs(
    fields: Sequence[Field], shape: tuple[int, ...]
) -> Callable[[], tuple[list[Any], list[int]]]:
    """For a gather whose results go straight into a batch.

    PyTorch's private `_empty_strided_cpu` makes a tensor in under half the time of `torch.empty`.
    """
    forms = []
    for field in fields:
        size = shape + field.shape
        strides = tuple(math.prod(size[axis + 1 :]) for axis in range(len(size)))
        forms.append((size, strides, getattr(torch, field.dtype)))

    def allocate() -> tuple[list[Any], list[int]]:
        made = list(starmap(_empty_strided_cpu, forms))
        return made, list(map(torch.Tensor.data_ptr, made))

    return allocate
