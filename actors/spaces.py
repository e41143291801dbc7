"""Gymnasium spaces as flat fields, and values of them as rows of arrays."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from headrace.storage.errors import SchemaError, key_name, missing_key
from headrace.storage.schema import Array, Arrays, Field, Key, Schema

_FIXED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Shape:
    """A space under the key `root`. Dict and Tuple spaces nest; a Tuple's keys are "0", "1"..."""

    def __init__(self, space: spaces.Space[Any], root: Key, float64: bool) -> None:
        self.space, self.root = space, root
        self.schema: Schema = {}
        self._paths: dict[Key, tuple[Any, ...]] = {}
        self._add(space, (), float64)
        self.plain = isinstance(space, _FIXED)

    def _add(self, space: spaces.Space[Any], path: tuple[Any, ...], float64: bool) -> None:
        key = self.root + tuple(map(str, path))
        if isinstance(space, spaces.Dict | spaces.Tuple):
            for name, inner in _children(space):
                self._add(inner, (*path, name), float64)
        elif isinstance(space, _FIXED):
            dtype = "int64" if isinstance(space, spaces.Discrete) else np.dtype(space.dtype).name
            self.schema[key] = Field(space.shape or (), stored_type(dtype, float64))
            self._paths[key] = path
        else:
            raise SchemaError(
                f"{key_name(key)} is a {type(space).__name__} space, which has no fixed size. Wrap "
                "the env to encode it as a Box, as with TransformObservation or TransformAction, "
                "or drop it with FilterObservation."
            )

    def empty(self, count: int) -> Arrays:
        return {key: np.zeros((count, *f.shape), f.numpy) for key, f in self.schema.items()}

    def split(self, value: Any, who: str) -> dict[Key, Any]:
        """The leaves of a value of the space, or of a batch of them, from `who`."""
        if self.plain:
            return {self.root: value}
        leaves = {}
        for key, path in self._paths.items():
            leaf = value
            for name in path:
                try:
                    leaf = leaf[str(name) if hasattr(leaf, "batch_size") else name]
                except (KeyError, IndexError, TypeError):
                    present = leaf.keys() if hasattr(leaf, "keys") else ()
                    raise missing_key(key, f"The space, for what {who} gave,", present) from None
            leaves[key] = leaf
        return leaves

    def build(self, leaf: Callable[[Key, Any], Any]) -> Any:
        """A value with the space's nesting, from `leaf(key, its space)`."""

        def visit(space: spaces.Space[Any], key: Key) -> Any:
            if not isinstance(space, spaces.Dict | spaces.Tuple):
                return leaf(key, space)
            built = {name: visit(inner, (*key, str(name))) for name, inner in _children(space)}
            return built if isinstance(space, spaces.Dict) else tuple(built.values())

        return visit(self.space, self.root)


def _children(space: Any) -> Any:
    return space.spaces.items() if isinstance(space.spaces, Mapping) else enumerate(space.spaces)


def stored_type(dtype: str, float64: bool) -> str:
    return "float32" if dtype == "float64" and not float64 else dtype


def exact(value: Any, shape: tuple[int, ...], dtype: np.dtype[Any], key: Key, who: str) -> Array:
    """`value` as an array of this shape that fits `dtype`. numpy would broadcast and truncate."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise SchemaError(f"{who} gave {value!r:.80} for {key_name(key)}, which needs numbers.")
    if array.shape != shape:
        raise SchemaError(
            f"{who} gave {key_name(key)} the shape {list(array.shape)}, but it must have the "
            f"shape {list(shape)}."
        )
    if array.dtype != dtype and dtype.kind != "f":
        with np.errstate(invalid="ignore"):
            changed = array.astype(dtype) != array
        if changed.any():
            raise SchemaError(
                f"{who} gave {array[changed].flat[0]} for {key_name(key)}, which its type, "
                f"{dtype}, can't hold. Declare the type that it really has."
            )
    return array
