"""A learner's nested state as JSON and arrays. Reading it builds only the types named here.

JSON's own values stand for themselves, and an object for a tensor. All else is a list that begins
with its kind.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from headrace.storage import checks
from headrace.storage.checkpoint.archive import Archive, ArchiveWriter, Entry
from headrace.storage.errors import OptionError
from headrace.storage.schema import CARRIERS, DTYPES, Array, Field
from headrace.storage.tensors import field_of, to_array, to_tensor

Extra = dict[Any, Any]
_Path = tuple[object, ...]

_SEQUENCES: dict[str, type] = {"size": torch.Size, "tuple": tuple, "list": list}
# They are saved as their bytes. Viewing bytes as a quantized type would crash PyTorch.
_RARE_DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)
}


class Packed:
    """A checked copy of `extra`, which no later change to the original affects."""

    def __init__(self, extra: Mapping[Any, Any] | None) -> None:
        checks.instance("extra", extra, (Mapping, type(None)), "a dict")
        self._arrays: list[tuple[Entry, torch.Tensor | Array, str]] = []
        self._holders: set[int] = set()
        self._count = 0
        self._tree = ["dict", []] if extra is None else ["dict", self._pack(extra, ())[1]]

    def add_to(self, archive: ArchiveWriter) -> Any:
        """Add the arrays to the archive. Returns the manifest's part. Blocks."""
        for entry, array, dtype in self._arrays:
            entry.update(archive.add(to_array(array), dtype))
        return self._tree

    def _pack(self, value: Any, path: _Path) -> Any:
        match value:
            case torch.Tensor():
                return self._tensor(value, path)
            case np.ndarray() | np.number() | np.bool_():
                return self._numpy(value, path)
            case None | str():
                return value
            case int():
                return value if value.bit_length() < 64 else ["int", hex(value)]
            case float():
                return value if math.isfinite(value) else ["float", str(float(value))]
            case complex():
                return ["complex", repr(complex(value))]
            case bytes():
                return ["bytes", self._entry(np.frombuffer(value, np.uint8), "uint8")]
            case torch.device():
                return ["device", str(value)]
            case Mapping() | list() | tuple():
                return self._nested(value, path)
        raise OptionError(
            f"{_name(path)} is a {type(value).__name__}, which a checkpoint can't hold, as loading "
            "one runs no code. Give its state_dict(), or dicts and lists of tensors, arrays, "
            "numbers and text."
        )

    def _nested(self, holder: Any, path: _Path) -> list[Any]:
        if id(holder) in self._holders:
            raise OptionError(f"{_name(path)} contains itself. Leave out the reference.")
        if len(path) >= checks.MAX_KEY_DEPTH:
            raise OptionError(
                f"{_name(path[:1])} nests deeper than Headrace's limit of {checks.MAX_KEY_DEPTH}."
            )
        self._count += len(holder.keys() if isinstance(holder, Mapping) else holder)
        if self._count > checks.MAX_EXTRA_VALUES:
            raise OptionError(
                f"With {_name(path)}, extra has more values than Headrace's limit of "
                f"{checks.MAX_EXTRA_VALUES:,}. Make long lists into tensors, which count as one."
            )
        self._holders.add(id(holder))
        packed = (self._mapping if isinstance(holder, Mapping) else self._sequence)(holder, path)
        self._holders.remove(id(holder))
        return packed

    def _sequence(self, values: Any, path: _Path) -> list[Any]:
        kind = next(name for name, kind in _SEQUENCES.items() if isinstance(values, kind))
        return [kind, [self._pack(value, (*path, place)) for place, value in enumerate(values)]]

    def _mapping(self, mapping: Any, path: _Path) -> list[Any]:
        pairs = []
        for key, value in mapping.items():
            if not isinstance(key, str | int | np.integer):
                raise OptionError(f"A key of {_name(path)} must be text or an int, not {key!r}.")
            pairs.append([self._pack(key, path), self._pack(value, (*path, key))])
        if hasattr(mapping, "batch_size"):
            return ["tensordict", pairs, list(mapping.batch_size)]
        return ["counter" if isinstance(mapping, Counter) else "dict", pairs]

    def _tensor(self, tensor: torch.Tensor, path: _Path) -> Any:
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor) or hasattr(tensor, "full_tensor"):
            raise OptionError(
                f"{_name(path)} has no values here: it is lazy, sharded or on the meta device. "
                "Call a lazy module once first, and gather a sharded one."
            )
        dtype = str(tensor.dtype).removeprefix("torch.")
        if dtype in _RARE_DTYPES and dtype not in DTYPES:
            raw = tensor.detach().contiguous().view(-1).view(torch.uint8)
            return ["tensor", self._tensor(raw, path), dtype, list(tensor.shape)]
        field_of((_name(path),), tensor, 0)  # It refuses sparse and quantized ones.
        return self._entry(tensor.detach().clone(), dtype)

    def _numpy(self, value: Any, path: _Path) -> list[Any]:
        dtype = value.dtype.name
        if dtype not in DTYPES or dtype in CARRIERS or isinstance(value, np.ma.MaskedArray):
            raise OptionError(
                f"{_name(path)} is a {type(value).__name__} of {value.dtype}, but a checkpoint "
                "holds only plain arrays of numbers. Convert it, as with tolist()."
            )
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return [kind, self._entry(np.array(value, dtype), dtype)]

    def _entry(self, array: torch.Tensor | Array, dtype: str) -> Entry:
        """It stays empty until the array has its place in an archive."""
        entry: Entry = {}
        self._arrays.append((entry, array, dtype))
        return entry


def _name(path: _Path) -> str:
    return "extra" + "".join(f"[{step!r}]" for step in path)


def read_extra(archive: Archive, saved: Any) -> Extra:
    """Undo `Packed`, within `archive.parsing()`. Format 1 has an object of tensors."""

    def unpack(value: Any) -> Any:
        if isinstance(value, dict):
            return to_tensor(archive.array(value), Field((), value["dtype"]))
        return kinds[value[0]](*value[1:]) if isinstance(value, list) else value

    def mapping(pairs: Any) -> Extra:
        return {unpack(key): unpack(value) for key, value in pairs}

    def tensordict(pairs: Any, batch_size: list[int]) -> Any:
        from tensordict import TensorDict

        return TensorDict(mapping(pairs), batch_size)

    kinds: dict[str, Callable[..., Any]] = {
        "dict": mapping,
        "counter": lambda pairs: Counter(mapping(pairs)),
        "tensordict": tensordict,
        "list": lambda values: list(map(unpack, values)),
        "tuple": lambda values: tuple(map(unpack, values)),
        "size": lambda values: torch.Size(map(unpack, values)),
        "int": lambda digits: int(digits, 16),
        "float": float,
        "complex": complex,
        "device": torch.device,
        "bytes": lambda entry: archive.array(entry).tobytes(),
        "array": archive.array,
        "scalar": lambda entry: archive.array(entry)[()],
        "tensor": lambda raw, dtype, shape: unpack(raw).view(_RARE_DTYPES[dtype]).view(shape),
    }
    try:
        return mapping(saved.items() if isinstance(saved, dict) else saved[1])
    except RuntimeError as error:  # PyTorch's refusals, and too deep a nesting.
        raise ValueError(error) from error
