"""Between single tensors and arrays. It spares actors with a plain policy importing tensordict."""

from functools import lru_cache

import numpy as np
import torch

from headrace.storage.errors import SchemaError, key_name
from headrace.storage.schema import CARRIERS, DTYPES, Array, Field, Key

_CARRIERS = {getattr(torch, name): getattr(torch, carrier) for name, carrier in CARRIERS.items()}


def field_of(key: Key, value: torch.Tensor | Array, batch_dims: int) -> Field:
    if isinstance(value, np.ndarray):
        return Field.of(value, batch_dims)
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise SchemaError(
            f"{key_name(key)} is a sparse, ragged or quantized tensor. Make it dense, or name "
            "a ragged key in ReplayBuffer(ragged=)."
        )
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
