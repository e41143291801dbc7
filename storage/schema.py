"""The keys of a row, and the shape and type of each."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from headrace.storage.errors import OptionError, SchemaError, key_name, missing_key

Key = tuple[str, ...]
Array = np.ndarray[Any, Any]
Arrays = dict[Key, Array]

OBSERVATION: Key = ("observation",)
ACTION: Key = ("action",)
REWARD: Key = ("next", "reward")
TERMINATED: Key = ("next", "terminated")
TRUNCATED: Key = ("next", "truncated")
DONE: Key = ("next", "done")
IS_INIT: Key = ("is_init",)
TRAJ_IDS: Key = ("collector", "traj_ids")
POLICY_VERSION: Key = ("policy_version",)
PRIORITY: Key = ("priority",)
# Sampling adds these.
INDEX: Key = ("index",)
PRIORITY_WEIGHT: Key = ("priority_weight",)
LENGTH: Key = ("length",)  # Before each ragged key.
# Windows add these.
MASK: Key = ("collector", "mask")
STEPS: Key = ("steps_to_next_obs",)
DISCOUNT: Key = ("discount",)

# Bits of a row's flags. Only the first two are stored.
ENDS, TERMINATES = 1, 2
GAP = 4  # Steps are missing before this one, so no earlier row leads to it.
SKIP = 8  # No transition happened, as where a vector env only reset, so the row isn't stored.
STARTS = 16  # The row is known to be the first of its episode. Only a queue is told.
INDEPENDENT = 32  # It was written as part of no episode. Only a restore tells a queue this way.

# PyTorch types that numpy lacks travel as unsigned integers of the same width.
CARRIERS = {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}
DTYPES = {
    *CARRIERS,
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}
_VARIABLE = ("text", "ragged", "bytes")  # Only a restore has the last, for compressed values.


@dataclass(frozen=True)
class Field:
    """The shape and type of one key in one row. The type's name is PyTorch's and numpy's.

    With `agents`, the key's first name, or the one after "next", is that of a group of agents, and
    its first axis is theirs.

    Two types have values of any size, which arrays hold as objects. One of `"text"` is a `str`.
    One of `"ragged"` is an array of any number of `item`s.
    """

    shape: tuple[int, ...]
    dtype: str
    item: "Field | None" = dataclasses.field(default=None, kw_only=True)
    agents: bool = dataclasses.field(default=False, compare=False, kw_only=True, repr=False)

    @classmethod
    def of(cls, array: Array, batch_dims: int = 1) -> "Field":
        """An array of objects is taken for text."""
        return cls(array.shape[batch_dims:], "text" if array.dtype == object else array.dtype.name)

    @property
    def variable(self) -> bool:
        return self.dtype in _VARIABLE

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(object if self.variable else CARRIERS.get(self.dtype, self.dtype))

    def zeros(self, shape: tuple[int, ...]) -> Array:
        """An array with these leading axes, of zeros or of empty values."""
        array = np.zeros(shape + self.shape, self.numpy)
        if self.variable:
            array.fill(self.item.zeros((0,)) if self.item else "")
        return array

    @cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.numpy.itemsize

    def __str__(self) -> str:
        if self.item:
            sizes = ", ".join(map(str, (*self.shape, "any", *self.item.shape)))
            return f"ragged {self.item.dtype} [{sizes}]"
        return f"{self.dtype} {list(self.shape)}"


Schema = dict[Key, Field]


def schema_of(arrays: Mapping[Key, Array], batch_dims: int = 1) -> Schema:
    return {key: Field.of(array, batch_dims) for key, array in arrays.items()}


def with_agents(schema: Schema, groups: Collection[str]) -> Schema:
    """The schema in which these names are groups of agents."""
    return {
        key: dataclasses.replace(field, agents=True) if group_of(key) in groups else field
        for key, field in schema.items()
    }


def agent_groups(schema: Schema) -> set[str]:
    return {group_of(key) for key, field in schema.items() if field.agents}


def group_of(key: Key) -> str:
    """A key's first name, or the one after "next"."""
    return key[1] if key[0] == "next" and len(key) > 1 else key[0]


def as_key(name: str, key: object) -> Key:
    """Turn a user's `"action"` or `("next", "reward")` into a key. `name` is the option's."""
    parts = (key,) if isinstance(key, str) else key
    if not (isinstance(parts, tuple) and parts and all(isinstance(p, str) for p in parts)):
        raise OptionError(f"{name} takes strings or tuples of strings, not {key!r}.")
    return parts


def as_keys(name: str, keys: object) -> tuple[Key, ...]:
    """Turn a user's list of keys into keys."""
    if not isinstance(keys, list | tuple | set):
        raise OptionError(f"{name} must be a list of keys, not {keys!r}.")
    return tuple(as_key(name, key) for key in keys)


def as_wanted(name: str, keys: object) -> tuple[Key, ...]:
    """`as_keys` for reading, where a nested key without its list would pass as several."""
    names = isinstance(keys, tuple) and all(isinstance(key, str) for key in keys) and keys
    if names and len(names) > 1 and names[0] in ("next", "collector"):
        raise OptionError(f"{name} takes a list. For the one nested key, pass [{keys}].")
    return as_keys(name, keys)


def under(key: Key, prefix: Key) -> bool:
    """Whether `key` is `prefix` or nested in it."""
    return key[: len(prefix)] == prefix


def named(key: Key, prefix: Key) -> bool:
    """Whether an option that names `prefix` covers `key`, as it does its twin under "next"."""
    return under(key, prefix) or under(key, ("next", *prefix))


def narrow(schema: Schema, wanted: Collection[Key] | None, option: str = "store_keys") -> Schema:
    """Keep the keys that are in `wanted`, which is an option's value, or nested in one of them."""
    if wanted is None:
        return schema
    paths, names = {key[:n] for key in schema for n in range(1, len(key) + 1)}, set(wanted)
    for prefix in wanted:
        if prefix not in paths:
            raise missing_key(prefix, option, schema)
    return {k: f for k, f in schema.items() if any(k[: n + 1] in names for n in range(len(k)))}


def check_keys(keys: Collection[Key]) -> None:
    """Refuse keys that no TensorDict could hold together."""
    for key in keys:
        for depth in range(1, len(key)):
            if key[:depth] in keys:
                raise SchemaError(f"{key_name(key[:depth])} can't hold both a tensor and {key}.")


def check_fits(given: Schema, schema: Schema) -> None:
    """Refuse rows that `schema` can't hold without loss."""
    for key, field in schema.items():
        if key not in given:
            raise missing_key(key, "The buffer's schema", given)
        if given[key] != field and not _widens(given[key], field):
            new, old = given[key].shape, field.shape
            only_length = len(new) == len(old) and new != old and new[1:] == old[1:]
            raise SchemaError(
                f"{key_name(key)} is {given[key]} in these rows, but the buffer stores {field}. "
                "The first write fixed the schema; convert the data to it."
                + " If its length varies, name it in ReplayBuffer(ragged=)."
                * only_length
            )
    for key in given:
        if key not in schema:
            raise SchemaError(
                f"{key_name(key)} is not in the buffer's schema, which the first write fixed: "
                f"{', '.join(map(key_name, schema))}. Remove the key, or pass store_keys=."
            )


def _widens(given: Field, field: Field) -> bool:
    if given.item and field.item:
        return given.shape == field.shape and _widens(given.item, field.item)
    if given.variable or field.variable:
        return False
    if given.shape != field.shape or given.dtype in CARRIERS or field.dtype in CARRIERS:
        return False
    # numpy calls int64 to float64 safe, though it rounds above 2**53.
    rounds = given.numpy.kind in "iu" and given.numpy.itemsize == 8
    return bool(np.can_cast(given.numpy, field.numpy)) and not rounds


def bytes_of(array: Array) -> memoryview:
    """A contiguous array's memory. On cold caches, a small copy through it costs far less."""
    return array.reshape(-1, copy=False).view(np.uint8).data


def aligned(offset: int, alignment: int = 64) -> int:
    """Round up, by default to a cache line."""
    return -(-offset // alignment) * alignment


class Block:
    """`rows` rows of a schema in one run of bytes, one field after another."""

    def __init__(self, schema: Schema, rows: int) -> None:
        self.schema = schema
        self.offsets: dict[Key, int] = {}
        self.nbytes = 0
        for key, field in schema.items():
            self.offsets[key] = self.nbytes
            self.nbytes = aligned(self.nbytes + rows * field.nbytes)

    def views(self, memory: Array, shape: tuple[int, ...]) -> Arrays:
        """One array a field over `memory`, with `shape` as the leading axes."""
        return {
            key: np.ndarray(shape + field.shape, field.numpy, memory, self.offsets[key])
            for key, field in self.schema.items()
        }
