"""An env's `info`: chosen keys as columns, and an episode's last numbers as plain dicts.

A batched env gives one dict of arrays, in which `_name` marks the envs that have `name`, or a list
of dicts, which `batched` turns into that.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from headrace.actors.envs.spaces import exact, on_host, put, stored_type
from headrace.actors.options import Recording
from headrace.storage.errors import MissingKeyError, missing_key
from headrace.storage.schema import IS_INIT, Array, Arrays, Field, Key, Schema, under

_PLAIN = (bool, int, float)


class InfoColumns:
    """Copies chosen keys of info into `arrays`, under `prefix`.

    A key's default fixes its shape and type. A key with no default is added to `arrays` when its
    first value comes.

    Attributes:
        keys: Each chosen key, with its path in an info.
    """

    def __init__(
        self,
        arrays: Arrays,
        prefix: Key,
        needed_by: str,
        agents: tuple[int, ...],
        recording: Recording,
    ) -> None:
        self.keys: dict[Key, Key] = {}
        self._arrays, self._prefix, self._needed_by = arrays, prefix, needed_by
        self._agents = agents
        self._defaults, self._float64 = recording.info_defaults(), recording.float64

    def choose_recorded(self) -> Schema:
        """Choose `info_keys`. Returns the fields of those that have a default."""
        self.keys = {self._prefix + path: path for path in self._defaults}
        given = {key: self._defaults[path] for key, path in self.keys.items()}
        return {key: self._field(key, value) for key, value in given.items() if value is not None}

    def choose(self, wanted: Schema) -> None:
        for key, field in wanted.items():
            if under(key, self._prefix) and key not in self._arrays:
                self.keys[key] = key[len(self._prefix) :]
                self._add(key, field)

    def examples(self, leaves: Arrays, count: int) -> Arrays:
        """A batch of each of one env's `leaves`, and of each default, as a policy would get it."""
        given = {path: np.asarray(v) for path, v in self._defaults.items() if v is not None}
        batches = {}
        for path, typed in (leaves | given).items():
            value = leaves.get(path, typed)
            value = value if value.shape == typed.shape else typed
            batch = np.broadcast_to(value, (count, *self._agents, *value.shape))
            dtype = stored_type(typed.dtype.name, self._float64)
            batches[self._prefix + path] = batch.astype(dtype)
        return batches

    def clear(self, place: Any) -> None:
        for key in self.keys.keys() & self._arrays.keys():
            self._arrays[key][place] = 0

    def put(self, place: Any, info: Any) -> None:
        """Take one env's info."""
        for key, path in self.keys.items():
            self._put(key, place, _find(info, path), info)

    def put_batch(self, place: Sequence[Array], info: Any, chosen: Array) -> None:
        """Take a batched info for the envs that `chosen` marks. `place` has an index for each."""
        count = len(chosen)
        for key, path in self.keys.items():
            values, left = _find(info, path), chosen
            if is_column := _is_column(values, count):
                present = _find(info, (*path[:-1], f"_{path[-1]}"))
                given = chosen if present is None else chosen & np.asarray(present)
                if given.any():
                    column = self._column(key, values[0])
                    put(column, tuple(index[given] for index in place), values[given], key)
                left = chosen & ~given
            lacking = is_column or values is None
            if lacking and (default := self._defaults.get(path)) is not None:
                self._arrays[key][tuple(index[left] for index in place)] = default
                continue
            for number in left.nonzero()[0].tolist():
                one = of_env(info, number, count)
                self._put(key, tuple(index[number] for index in place), _find(one, path), one)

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
            self._add(key, self._field(key, value))
        return self._arrays[key]

    def _field(self, key: Key, value: Any) -> Field:
        array = exact(value, tuple(np.shape(value)), np.dtype(float), key, "The env")
        return Field(self._agents + array.shape, stored_type(array.dtype.name, self._float64))

    def _add(self, key: Key, field: Field) -> None:
        leading = self._arrays[IS_INIT].shape[:-1]
        self._arrays[key] = np.zeros(leading + field.shape, field.numpy)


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


def batched(info: Any) -> Mapping[Any, Any]:
    """A batched env's info as one dict."""
    if not isinstance(info, list):
        return info or {}
    merged: dict[Any, Any] = {}
    for name in dict.fromkeys(name for one in info for name in one or ()):
        values = [(one or {}).get(name) for one in info]
        nested = name != "final_obs" and all(v is None or isinstance(v, Mapping) for v in values)
        merged[name] = batched(values) if nested else values
        merged[f"_{name}"] = np.array([value is not None for value in values])
    return merged


def of_env(info: Mapping[Any, Any], place: int, count: int) -> dict[Any, Any]:
    """One env's share of a batched info."""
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


def statistics_key(wrapper: Any) -> str:
    """Where in info Gymnasium's episode statistics, or Stable-Baselines3's Monitor, report."""
    return str(getattr(wrapper, "__dict__", {}).get("_stats_key", "episode"))


def reported_score(key: str, last: dict[str, Any]) -> tuple[float, int] | None:
    """The return and length that such a wrapper has put among the numbers of a last info."""
    reported = last.get(key)
    if isinstance(reported, dict) and {"r", "l"} <= reported.keys():
        return reported["r"], int(reported["l"])
    return None
