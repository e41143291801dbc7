"""Gymnasium spaces as flat fields, and values of them as rows of arrays.

Every value that an env returns reaches an array through `exact`, which checks its shape and type.
Text and sequences are held in arrays of objects.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from headrace.storage.errors import SchemaError, key_name, missing_key
from headrace.storage.schema import Array, Arrays, Field, Key, Schema, under

ENV_INDEX: Key = ("env_index",)
PLAYER: Key = ("player",)

_FIXED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Shape:
    """A space under the key `root`. Dict and Tuple spaces nest; a Tuple's keys are "0", "1"...

    Attributes:
        schema: Its leaves as they are stored.
        unrounded: The same with float64 kept, as actions are on their way to the env.
        leaves: Each leaf's own space.
    """

    def __init__(self, space: spaces.Space[Any], root: Key, float64: bool) -> None:
        self.space, self.root = space, root
        self.schema: Schema = {}
        self.unrounded: Schema = {}
        self.leaves: dict[Key, Any] = {}
        self._paths: dict[Key, tuple[Any, ...]] = {}
        self._add(space, (), float64)
        self.plain = isinstance(space, _FIXED)

    def _add(self, space: spaces.Space[Any], path: tuple[Any, ...], float64: bool) -> None:
        key = self.root + tuple(map(str, path))
        if isinstance(space, spaces.Dict | spaces.Tuple):
            for name, inner in _children(space):
                self._add(inner, (*path, name), float64)
        else:
            self.schema[key] = _field(key, space, float64)
            self.unrounded[key] = _field(key, space, True)
            self.leaves[key], self._paths[key] = space, path

    @property
    def variable(self) -> list[Key]:
        """The keys of text and sequences."""
        return [key for key, field in self.schema.items() if field.variable]

    def require_fixed(self, what: str) -> None:
        for key in self.variable:
            raise SchemaError(
                f"{key_name(key)} is a {type(self.leaves[key]).__name__} space, but {what} must "
                "have a fixed size. Wrap the env to encode it as a Box."
            )

    def empty(self, count: int) -> Arrays:
        return {key: field.zeros((count,)) for key, field in self.schema.items()}

    def split(self, value: Any, who: str) -> dict[Key, Any]:
        """The leaves of a value of the space, or of a batch of them, from `who`."""
        if self.plain:
            return {self.root: value}
        leaves = {}
        for key, path in self._paths.items():
            leaf = value
            for depth, name in enumerate(path):
                if not self.root and not hasattr(leaf, "keys") and self._is_only(key, depth):
                    break
                try:
                    leaf = leaf[str(name) if hasattr(leaf, "batch_size") else name]
                except (KeyError, IndexError, TypeError):
                    present = leaf.keys() if hasattr(leaf, "keys") else ()
                    raise missing_key(key, f"The space, for what {who} gave,", present) from None
            leaves[key] = leaf
        return leaves

    def _is_only(self, key: Key, depth: int) -> bool:
        """Whether a level holds only this leaf. A policy may then give the leaf in its place."""
        return sum(under(other, key[:depth]) for other in self._paths) == 1

    def put(self, arrays: Arrays, place: Any, value: Any, prefix: Key = ()) -> None:
        """Check what an env gave, and copy it to `place` of the arrays under `prefix`."""
        if self.plain:
            put(arrays[prefix + self.root], place, value, self.root)
            return
        for key, leaf in self.split(value, "the env").items():
            array = arrays[prefix + key]
            index = (*place, ...) if isinstance(place, tuple) else (place, ...)
            array[index] = self.checked(key, leaf, array[index].shape)

    def checked(self, key: Key, leaf: Any, shape: tuple[int, ...]) -> Array:
        """What an env gave for this key, as an array of `shape`."""
        field = self.schema[key]
        if not field.variable:
            return exact(leaf, shape, field.numpy, key, "The env")
        values = list(leaf) if shape and isinstance(leaf, tuple | list | np.ndarray) else [leaf]
        if shape and len(values) != shape[0]:
            raise SchemaError(
                f"The env gave {len(values)} values for {key_name(key)}, but has {shape[0]} envs."
            )
        objects = (_variable_value(value, field.item, key) for value in values)
        return np.fromiter(objects, object, len(values)).reshape(shape)

    def for_env(self, arrays: Arrays, place: Any) -> Any:
        """A copy of the value at `place` in the space's own types, which an env may keep."""
        if self.plain:
            return arrays[self.root][place].astype(self.space.dtype)
        return self.build(lambda key, space: arrays[key][place].astype(space.dtype))

    def build(self, leaf: Callable[[Key, Any], Any]) -> Any:
        """A value with the space's nesting, from `leaf(key, its space)`."""

        def visit(space: spaces.Space[Any], key: Key) -> Any:
            if not isinstance(space, spaces.Dict | spaces.Tuple):
                return leaf(key, space)
            built = {name: visit(inner, (*key, str(name))) for name, inner in _children(space)}
            return built if isinstance(space, spaces.Dict) else tuple(built.values())

        return visit(self.space, self.root)


@dataclass
class Interface:
    """A collector's envs as a policy meets them.

    Attributes:
        example: Real first values of all that the envs offer a policy.
        rewards: The keys of the rewards, with their fields.
        agents: The size of each group of agents, whose keys have that axis after the envs'.
        recorded: The keys that the envs fill in.
    """

    observation: Shape
    action: Shape
    example: Arrays
    rewards: Schema
    agents: dict[str, int]
    recorded: list[Key]

    def previous(self) -> dict[Key, tuple[Key, Field]]:
        """`previous_action` and the like, each with the key that it repeats and its field."""
        found = {}
        for source, own in (self.action.schema | self.rewards).items():
            key = source[1:] if source in self.rewards else source
            at = key.index("action") if "action" in key else len(key) - 1
            found[*key[:at], f"previous_{key[at]}", *key[at + 1 :]] = source, own
        return found


def _field(key: Key, space: Any, float64: bool) -> Field:
    if isinstance(space, _FIXED):
        dtype = "int64" if isinstance(space, spaces.Discrete) else np.dtype(space.dtype).name
        return Field(space.shape or (), stored_type(dtype, float64))
    if (
        getattr(getattr(space, "dtype", None), "kind", None) == "U"
    ):  # As Text, or MiniGrid's mission.
        return Field((), "text")
    if isinstance(space, spaces.Sequence) and isinstance(space.feature_space, _FIXED):
        return Field((), "ragged", item=_field(key, space.feature_space, float64))
    raise SchemaError(
        f"{key_name(key)} is the space {space!r:.80}, but a row holds only arrays, text, and "
        "sequences of arrays. Wrap the env to encode it, as with TransformObservation or "
        "TransformAction, or drop it with FilterObservation."
    )


def _variable_value(value: Any, item: Field | None, key: Key) -> Any:
    """A `str`, or a copy of a sequence of `item`s as one array."""
    if item is None and isinstance(value, str):
        return str(value)
    if item is None or not (isinstance(value, tuple | list) or np.ndim(value)):
        wanted = "a str" if item is None else "a sequence"
        raise SchemaError(f"The env gave {value!r:.80} for {key_name(key)}, which needs {wanted}.")
    if not len(value):
        return item.zeros((0,))
    return exact(value, (len(value), *item.shape), item.numpy, key, "The env").astype(item.numpy)


def _children(space: Any) -> Any:
    return space.spaces.items() if isinstance(space.spaces, Mapping) else enumerate(space.spaces)


def box_of(shape: tuple[int, ...], dtype: np.dtype[Any]) -> spaces.Box:
    """The space of all arrays of this shape and type."""
    if dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, shape, dtype.type)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return spaces.Box(low, high, shape, dtype.type)


def stored_type(dtype: str, float64: bool) -> str:
    return "float32" if dtype == "float64" and not float64 else dtype


def on_host(value: Any) -> Any:
    """A tensor as an array, from any device. Anything else as it is."""
    if not hasattr(value, "is_floating_point") or hasattr(value, "keys"):
        return value
    if value.is_floating_point() and value.element_size() < 4:  # numpy has no bfloat16.
        value = value.float()
    return value.numpy(force=True)


def put(array: Array, place: Any, value: Any, key: Key) -> None:
    """Copy what an env gave for `key` to `place`, which is any index of the array."""
    array[place] = exact(value, array[place].shape, array.dtype, key, "The env")


def exact(value: Any, shape: tuple[int, ...], dtype: np.dtype[Any], key: Key, who: str) -> Array:
    """`value` as an array of this shape that fits `dtype`. numpy would broadcast and truncate."""
    if type(value) is np.ndarray and value.dtype is dtype and value.shape == shape:
        return value
    try:
        array = np.asarray(value if type(value) is np.ndarray else on_host(value))
    except (TypeError, ValueError, RuntimeError):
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
