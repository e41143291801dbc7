"""An env's `info`: chosen keys as columns, and an episode's last numbers as plain dicts.

A batched env gives one dict of arrays, in which `_name` marks the envs that have `name`, or a list
of dicts.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from headrace.actors.envs.spaces import exact, on_host, put, stored_type
from headrace.actors.options import Recording
from headrace.storage.errors import MissingKeyError, missing_key
from headrace.storage.schema import Array, Arrays, Field, Key, Schema, under

_PLAIN = (bool, int, float)


class InfoColumns:
    """Keeps keys of info in `arrays`, under `prefix` and with the leading axes `shape`.

    A key's default fixes its field, or else its first value, which `learned` remembers.
    """

    def __init__(
        self,
        arrays: Arrays,
        prefix: Key,
        needed_by: str,
        shape: tuple[int, ...],
        recording: Recording,
        learned: Schema,
    ) -> None:
        self.keys: dict[Key, Key] = {}  # Each chosen key, with its path in an info.
        self._arrays, self._prefix, self._needed_by, self._shape = arrays, prefix, needed_by, shape
        self._defaults, self._float64 = recording.info_defaults(), recording.float64
        self._learned = learned

    def choose_recorded(self) -> None:
        for path, default in self._defaults.items():
            self.keys[self._prefix + path] = path
            if default is not None:
                self._column(self._prefix + path, default)

    def choose(self, wanted: Schema) -> None:
        for key, field in wanted.items():
            if under(key, self._prefix) and key not in self._arrays:
                self.keys[key] = key[len(self._prefix) :]
                self._arrays[key] = np.zeros((self._shape[0], *field.shape), field.numpy)

    def examples(self, leaves: Arrays) -> Arrays:
        """A batch of each of one env's `leaves`, and of each default, as a policy would get it."""
        given = {path: np.asarray(v) for path, v in self._defaults.items() if v is not None}
        batches = {}
        for path, typed in (leaves | given).items():
            value = leaves.get(path, typed)
            value = value if value.shape == typed.shape else typed
            batch = np.broadcast_to(value, self._shape + value.shape)
            batches[self._prefix + path] = batch.astype(
                stored_type(typed.dtype.name, self._float64)
            )
        return batches

    def clear(self) -> None:
        for key in self.keys.keys() & self._arrays.keys():
            self._arrays[key][:] = 0

    def put(self, place: Any, info: Any) -> None:
        """Take one env's info."""
        for key, path in self.keys.items():
            self._put(key, place, _find(info, path), info)

    def put_batch(self, info: Any, unless: Array | None = None) -> None:
        """Take a batched env's info, but for the envs that `unless` marks."""
        count = self._shape[0]
        for key, path in self.keys.items():
            places = np.arange(count) if unless is None else np.flatnonzero(~unless)
            values = _find(info, path)
            if _is_column(values, count):
                present = _find(info, (*path[:-1], f"_{path[-1]}"))
                has = np.ones(len(places), bool) if present is None else np.asarray(present)[places]
                if len(given := places[has]):
                    column = self._column(key, values[given[0]])
                    put(column, given, values[given], key)
                places = places[~has]
            if (default := self._defaults.get(path)) is not None and (
                _is_column(values, count) or (values is None and isinstance(info, Mapping))
            ):
                self._arrays[key][places] = default
                continue
            for place in places.tolist():
                one = of_env(info, place, count)
                self._put(key, place, _find(one, path), one)

    def _put(self, key: Key, place: Any, value: Any, info: Any) -> None:
        if value is None and (value := self._defaults.get(self.keys[key])) is None:
            path = self.keys[key]
            name = path[0] if len(path) == 1 else path
            raise MissingKeyError(
                f"{missing_key(path, f'{self._needed_by}, in each info,', info or ())} Give a "
                f"default for the steps that lack it: hr.Recording(info_keys={{{name!r}: 0.0}})."
            )
        put(self._column(key, value), place, value, key)

    def _column(self, key: Key, value: Any) -> Array:
        if key not in self._arrays:
            first = exact(value, tuple(np.shape(value)), np.dtype(float), key, "The env")
            own = Field(first.shape, stored_type(first.dtype.name, self._float64))
            field = self._learned.setdefault(key, own)
            self._arrays[key] = np.zeros(self._shape + field.shape, field.numpy)
        return self._arrays[key]


def _find(info: Any, path: Key) -> Any:
    for name in path:
        if not isinstance(info, Mapping):
            return None
        info = info.get(name)
    return info


def _is_column(value: Any, count: int) -> bool:
    return type(value) is np.ndarray and value.shape[:1] == (count,) and value.dtype.kind in "biuf"


def _entries(info: Mapping[Any, Any]) -> list[tuple[Any, Any, Any]]:
    """Each name of a batched info with its values, and the mask of the envs that have it."""
    masks = {f"_{name}" for name in info}
    return [(name, v, info.get(f"_{name}")) for name, v in info.items() if name not in masks]


def of_env(info: Any, place: int, count: int) -> Any:
    """One env's share of a batched info."""
    if not isinstance(info, Mapping):
        return info[place] if info is not None and len(info) else {}
    own = {}
    for name, value, mask in _entries(info):
        if mask is None or mask[place]:
            if isinstance(value, Mapping):
                value = of_env(value, place, count)
            elif isinstance(value, list | tuple) or np.ndim(value):
                value = value[place] if len(value) == count else value
            own[name] = value
    return own


def numeric_leaves(info: Any, path: Key = ()) -> Arrays:
    """The numbers and arrays of them in one env's info."""
    if isinstance(info, Mapping):
        named = [(name, value) for name, value in info.items() if isinstance(name, str)]
        return {k: a for name, v in named for k, a in numeric_leaves(v, (*path, name)).items()}
    try:
        array = np.asarray(on_host(info))
    except (TypeError, ValueError, RuntimeError):
        return {}
    return {path: array} if array.dtype.kind in "biuf" else {}


def numbers(info: Any) -> dict[str, Any]:
    """The single numbers in one env's info, nested as they are there, as Python's own types."""
    found = {}
    for name, value in info.items() if type(info) is dict or isinstance(info, Mapping) else ():
        if type(value) in _PLAIN:
            found[name] = value
        elif isinstance(value, Mapping):
            if inner := numbers(value):
                found[name] = inner
        elif getattr(value, "shape", None) in ((), (1,)) and type(n := _item(value)) in _PLAIN:
            found[name] = n
    return found


def _item(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else None


def numbers_of_batch(info: Any, places: Array, count: int) -> list[dict[str, Any]]:
    """`numbers` of each of these envs. It goes column by column, as many may end at once."""
    if not len(places) or info is None or not len(info):
        return [{}] * len(places)
    if not isinstance(info, Mapping):
        return [numbers(info[place]) for place in places.tolist()]
    found: list[dict[str, Any]] = [{} for _ in places]
    for name, values, mask in _entries(info):
        column: list[Any]
        if name in ("final_obs", "final_observation"):
            continue
        if isinstance(values, Mapping):
            column = [inner or None for inner in numbers_of_batch(values, places, count)]
        elif _is_column(values, count):
            column = values[places].ravel().tolist() if values.shape[1:] in ((), (1,)) else []
        else:
            each = [of_env({name: values}, place, count) for place in places.tolist()]
            column = [numbers(one).get(name) for one in each]
        has = [True] * len(places) if mask is None else np.asarray(mask)[places].tolist()
        for own, value, present in zip(found, column, has, strict=False):
            if present and value is not None:
                own[name] = value
    return found
