"""Which saved array becomes which key, and reading it in the shape and type of collected rows."""

import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from headrace.datasets.files import Saved
from headrace.storage.errors import DatasetError, OptionError, key_name
from headrace.storage.schema import (
    ACTION,
    CARRIERS,
    DONE,
    DTYPES,
    IS_INIT,
    OBSERVATION,
    REWARD,
    TERMINATED,
    TRAJ_IDS,
    TRUNCATED,
    Array,
    Field,
    Key,
    Schema,
    as_key,
    check_keys,
    under,
)

NEXT_OBSERVATION: Key = ("next", *OBSERVATION)
FLAG = Field((1,), "bool")
FLAGS = (TERMINATED, TRUNCATED, DONE)
USUAL_NAMES = {
    "observations": OBSERVATION,
    "next_observations": NEXT_OBSERVATION,
    "actions": ACTION,
    "rewards": REWARD,
    "terminals": TERMINATED,
    "terminations": TERMINATED,
    "timeouts": TRUNCATED,
    "truncations": TRUNCATED,
}
_LEARNED_FROM = (OBSERVATION, NEXT_OBSERVATION, ACTION, REWARD)

_log = logging.getLogger("headrace")


def renames(keys: object) -> dict[str, Key]:
    """Check the `keys` of `load`. A usual name may stand for its key."""
    if not isinstance(keys, Mapping) or not all(isinstance(name, str) for name in keys):
        raise OptionError(
            "keys must map names in the file to keys of a row, as in keys={'obs': 'observation', "
            f"'r': ('next', 'reward')}}, not {keys!r}."
        )
    given = {name.strip("/"): as_key("keys", key) for name, key in keys.items()}
    for key in given.values():
        if key in (IS_INIT, TRAJ_IDS):
            raise OptionError(f"keys can't name {key_name(key)}, which the episodes determine.")
    return {name: USUAL_NAMES.get("/".join(key), key) for name, key in given.items()}


def choose(
    arrays: Mapping[str, Saved], usual: Mapping[str, Key], renamed: Mapping[str, Key]
) -> dict[Key, str]:
    """The name of each key's array. A group's name stands for all that is in it."""
    for name in renamed:
        if not any(under(_path(other), _path(name)) for other in arrays):
            raise DatasetError(
                f"keys names {name!r}, which isn't among its arrays: {listing(arrays)}. keys maps "
                "names in the file to keys of a row, as in keys={'obs': 'observation'}."
            )
    wanted = {name: key for name, key in usual.items() if key not in renamed.values()}
    wanted.update(renamed)
    chosen: dict[Key, str] = {}
    for name, saved in arrays.items():
        path = _path(name)
        if not (groups := [group for group in wanted if under(path, _path(group))]):
            continue
        group = max(groups, key=len)
        inner = path[len(_path(group)) :]
        key = wanted[group] + tuple(level.removeprefix("_index_") for level in inner)  # A Tuple's.
        if key in chosen:
            raise DatasetError(
                f"both {chosen[key]!r} and {name!r} would be {key_name(key)}. Choose with keys=."
            )
        if inner and _is_text(saved):
            _log.warning("The dataset's %r is left out, as text can't be stored.", name)
        else:
            chosen[key] = name
    check_keys(chosen)
    return chosen


def _is_text(saved: Saved) -> bool:
    hdf5: Mapping[str, object] = saved.dtype.metadata or {}
    return saved.dtype.kind in "SU" or hdf5.get("vlen") in (str, bytes)


def _path(name: str) -> Key:
    return tuple(name.split("/"))


def listing(names: Collection[str]) -> str:
    return (", ".join(map(repr, sorted(names)[:30])) or "none") + ", ..." * (len(names) > 30)


def require_keys(chosen: Collection[Key], arrays: Collection[str], *needed: Key) -> None:
    for key in needed:
        if not any(under(other, key) for other in chosen):
            usual = next(name for name, meaning in USUAL_NAMES.items() if meaning == key)
            raise DatasetError(
                f"it has no {usual!r}. Its arrays are {listing(arrays)}. If one of them is that, "
                f"say so with keys={{'its name': {key_name(key)}}}."
            )


@dataclass(frozen=True)
class Column:
    """What a saved array must become. `complete` refuses NaN."""

    name: str
    field: Field
    complete: bool

    @classmethod
    def of(cls, key: Key, name: str, saved: Saved, known: Schema) -> "Column":
        """`known` has the fields that the buffer or the dataset's spaces state."""
        if not saved.shape or saved.dtype.name not in DTYPES or saved.dtype.kind == "c":
            held = "pickled objects" if saved.dtype.kind == "O" else saved.dtype
            raise DatasetError(
                f"{name!r} holds {held} in the shape {list(saved.shape or ())}, but it must have "
                "real numbers, a row for each step. Nothing is unpickled: save plain arrays."
            )
        shape = saved.shape[1:]
        field = known.get(key) or _as_collected(key, shape, saved.dtype)
        if field.dtype in CARRIERS or _squeezed(shape) != _squeezed(field.shape):
            raise DatasetError(
                f"a row of {name!r} is {Field(shape, saved.dtype.name)}, but {key_name(key)} must "
                f"be {field}, as a flag, or in this buffer, or by the dataset's own spaces."
            )
        return cls(name, field, any(under(key, root) for root in _LEARNED_FROM))

    def convert(self, saved: Array, first: int = 0, group: str = "") -> Array:
        """Check and convert the rows from number `first` on. No value changes, but by rounding."""
        kind = self.field.numpy.kind
        if saved.size != len(saved) * math.prod(self.field.shape):
            raise DatasetError(f"the rows of {group + self.name!r} differ in shape from the first.")
        array, wrong = saved, None
        if saved.dtype != self.field.numpy:
            with np.errstate(all="ignore"):
                array = saved.astype(self.field.numpy)
            if kind != "f":
                wrong = array != saved
        if kind == "f" and not np.isfinite(array).all():
            wrong = np.isinf(array) & ~np.isinf(saved) | (np.isnan(array) & self.complete)
        if wrong is not None and wrong.any():
            place = tuple(np.argwhere(wrong)[0])
            wanted = "0 or 1" if kind == "b" else f"a number that {self.field.dtype} can hold"
            raise DatasetError(
                f"{group + self.name!r} has {saved[place]} in row {first + place[0]:,}, where it "
                f"needs {wanted}. Mend or remove that step."
            )
        return array.reshape(len(array), *self.field.shape)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return () if shape == (1,) else shape


def _as_collected(key: Key, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Field:
    if key in FLAGS:
        return FLAG
    if key == REWARD:
        return Field(shape or (1,), "float32")
    discrete = not shape and dtype.kind in "iu"
    return Field(shape, "int64" if discrete else rounded(dtype.name))


def rounded(dtype: str) -> str:
    return "float32" if dtype == "float64" else dtype
