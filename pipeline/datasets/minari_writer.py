"""Writing a Minari dataset.

Invariant: its path holds a whole dataset or none. It is written in a hidden folder beside that
path, synced, and renamed, which fails rather than replace anything but an empty folder. The writer
locks its hidden folder, so one that nobody has locked is a killed writer's, and is removed.
"""

import contextlib
import dataclasses
import errno
import fcntl
import functools
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from headrace.actors.envs.spaces import box_of
from headrace.datasets.dataset import USUAL_NAMES, nested_key
from headrace.datasets.files import import_h5py, open_hdf5
from headrace.datasets.minari import (
    MAIN_FILE,
    WITHOUT_END,
    WITHOUT_START,
    declared_fields,
    import_minari,
)
from headrace.storage.errors import (
    DatasetExistsError,
    DiskError,
    OptionError,
    SchemaError,
    key_name,
)
from headrace.storage.schema import ACTION, OBSERVATION, Array, Field, Key, Schema, under

_CHUNK_BYTES = 1 << 20  # Of an array that may grow.
_SPARE = 1 << 20  # For HDF5's own records.


class MinariWriter:
    """Every call blocks. Closing `stack` removes what `commit` hasn't renamed.

    Attributes:
        keys: The key and the type of each array of observations or actions, by its name.
    """

    def __init__(self, path: Path, env: Any, schema: Schema, stack: contextlib.ExitStack) -> None:
        """`env` is None, a Gymnasium id, an env or a factory."""
        self._h5py, self._version = import_h5py(), import_minari().__version__
        import_minari("PIL")  # Minari's HDF5 storage needs it.
        storage = import_minari("minari.dataset.minari_storage").MinariStorage
        observation_space, action_space, spec = _spaces_and_spec(env, schema)
        spaces = {"observations": observation_space, "actions": action_space}
        self.keys = _matched_keys(declared_fields(spaces), schema)
        self._path, self._id = path, _dataset_id(path)
        self._episodes = self._steps = self._reserved = 0
        self._without_start: list[int] = []
        self._without_end: list[int] = []
        self._growing: dict[str, Any] = {}
        self._type = functools.cache(self._h5py.h5t.py_create)
        self._space = functools.lru_cache(self._h5py.h5s.create_simple)
        with self._writing():
            if path.exists() and not (path.is_dir() and not any(path.iterdir())):
                raise FileExistsError(errno.ENOTEMPTY, "")
            self._hidden = _claim_folder(path.parent, stack)
            data = self._hidden / "data"
            self._storage = storage.new(
                data, observation_space, action_space, spec, jpeg_encoding=False
            )
            self._descriptor = stack.enter_context((data / MAIN_FILE).open("r+b")).fileno()
            os.posix_fallocate(self._descriptor, 0, _SPARE)  # Opening it frees this again.
            self._file = open_hdf5(data / MAIN_FILE, stack, "w")
            self._reserve({})
            # Minari prints no episode that lacks `infos`. All of them share this empty group.
            self._infos = self._h5py.h5g.create(self._file.id, None)

    def add(self, arrays: Mapping[str, Array], *, has_start: bool, may_grow: bool) -> None:
        """Write an episode, by the names of its arrays. With `may_grow`, `extend` may follow."""
        h5py, steps = self._h5py, len(arrays["rewards"])
        with self._writing():
            self._reserve(arrays)
            # h5py's usual calls cost several times as much as writing a short episode.
            group = h5py.h5g.create(self._file.id, b"episode_%d" % self._episodes)
            h5py.h5o.link(self._infos, group, b"infos")
            self._group, self._growing = h5py.Group(group), {}
            for name, array in arrays.items():
                if may_grow:
                    self._growing[name] = self._create_growing(name, array)
                elif "/" in name:
                    self._group.create_dataset(name, data=array)
                else:
                    kind, space = self._type(array.dtype), self._space(array.shape)
                    saved = h5py.h5d.create(group, name.encode(), kind, space)
                    saved.write(h5py.h5s.ALL, h5py.h5s.ALL, array, kind)
            kind, space = self._type(np.dtype(np.int64)), self._space(())
            for attribute, value in ((b"id", self._episodes), (b"total_steps", steps)):
                h5py.h5a.create(group, attribute, kind, space).write(np.array(value), kind)
        if not has_start:
            self._without_start.append(self._episodes)
        self._without_end.append(self._episodes)
        self._episodes, self._steps = self._episodes + 1, self._steps + steps

    def _create_growing(self, name: str, array: Array) -> Any:
        row = array.shape[1:]
        chunks = (max(1, min(len(array), _CHUNK_BYTES // array[:1].nbytes)), *row)
        return self._group.create_dataset(  # Filling would have each chunk copied, and read back.
            name, data=array, chunks=chunks, maxshape=(None, *row), fill_time="never"
        )

    def extend(self, arrays: Mapping[str, Array]) -> None:
        """Add steps to the last episode, which was written as if it were truncated."""
        steps, before = len(arrays["rewards"]), len(self._growing["rewards"])
        with self._writing():
            self._reserve(arrays)
            for name, array in arrays.items():
                self._growing[name].resize(before + len(array), 0)
                self._growing[name][before:] = array
            self._growing["truncations"][before - 1] = False
            self._group.attrs["total_steps"] = before + steps
        self._steps += steps

    def mark_ended(self) -> None:
        """The last step that was written is its episode's true end."""
        self._without_end.pop()

    def commit(self) -> None:
        with self._writing():
            self._file.flush()
            size = self._file.id.get_filesize()
            self._file.close()
            os.ftruncate(self._descriptor, min(size, os.fstat(self._descriptor).st_size))
            self._storage.update_metadata(
                {
                    "dataset_id": self._id,
                    "minari_version": self._version,
                    "total_episodes": self._episodes,
                    "total_steps": self._steps,
                    "dataset_size": self._storage.get_size(),
                    WITHOUT_START: self._without_start,
                    WITHOUT_END: self._without_end,
                }
            )
            for written in (*self._hidden.rglob("*"), self._hidden):
                _sync(written)
            self._hidden.rename(self._path)
            _sync(self._path.parent)

    def _reserve(self, arrays: Mapping[str, Array]) -> None:
        """Meet a full disk here. HDF5 may crash the program some time after a write has failed."""
        needed = self._file.id.get_filesize() + _SPARE
        needed += sum(array.nbytes + _CHUNK_BYTES for array in arrays.values())
        if needed > self._reserved:
            os.posix_fallocate(self._descriptor, self._reserved, needed + _SPARE - self._reserved)
            self._reserved = needed + _SPARE

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            if getattr(error, "errno", None) == errno.ENOTEMPTY:
                raise DatasetExistsError(
                    f"{str(self._path)!r} exists, and export() replaces nothing. Remove it, or "
                    "choose another path."
                ) from None
            raise DiskError(f"Can't write the dataset {str(self._path)!r}: {error}") from error


def _claim_folder(parent: Path, stack: contextlib.ExitStack) -> Path:
    """Make and lock a hidden folder, and remove those of killed writers."""

    def lock(folder: Path, held: contextlib.ExitStack) -> None:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        held.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    for stale in parent.glob(".headrace-" + "[0-9a-f]" * 16 + ".partial"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            if any(stale.iterdir()):  # An empty one is just being made.
                lock(stale, held)
                shutil.rmtree(stale)
    hidden = parent / f".headrace-{secrets.token_hex(8)}.partial"
    hidden.mkdir(parents=True)
    stack.callback(shutil.rmtree, hidden, ignore_errors=True)
    with contextlib.suppress(OSError):  # Where folders have no locks, none is removed either.
        lock(hidden, stack)
    return hidden


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _dataset_id(path: Path) -> str:
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    if root not in path.resolve().parents:
        name = re.sub(r"[^-\w]", "_", path.name)
        return name if re.search(r".-v\d+$", name) else f"{name}-v0"
    name = str(path.resolve().relative_to(root))
    try:
        import_minari("minari.dataset.minari_dataset").parse_dataset_id(name)
    except (TypeError, ValueError):  # Minari raises TypeError for a name with no version.
        raise OptionError(
            f"Can't export to {str(path)!r}: with a name like that in its folder, Minari would "
            "list none of its datasets. Use letters, digits, '_' and '-', and end with '-v0'."
        ) from None
    return name


def _spaces_and_spec(env: Any, schema: Schema) -> tuple[gym.Space[Any], gym.Space[Any], Any]:
    if env is None:
        return _unbounded(schema, OBSERVATION), _unbounded(schema, ACTION), None
    if isinstance(env, gym.vector.VectorEnv):
        return env.single_observation_space, env.single_action_space, None
    if isinstance(env, gym.Env):
        return env.observation_space, env.action_space, _saved_spec(env.spec)
    if not (isinstance(env, str) or callable(env)):
        raise OptionError(f"env must be a Gymnasium id, env or factory, not {env!r}.")
    try:
        made = gym.make(env) if isinstance(env, str) else env()
    except gym.error.Error as error:
        raise OptionError(f"Can't make env={env!r}: {error}") from error
    if not isinstance(made, gym.Env | gym.vector.VectorEnv):
        raise OptionError(f"env must make a Gymnasium env, but it gave {made!r}.")
    with contextlib.closing(made):
        return _spaces_and_spec(made, schema)


def _saved_spec(spec: Any) -> Any:
    """The spec as JSON can hold it, or None if it has code or objects that have no name."""
    if spec is None:
        return None
    maker = spec.entry_point
    if getattr(maker, "__qualname__", "").isidentifier():
        spec = dataclasses.replace(spec, entry_point=f"{maker.__module__}:{maker.__qualname__}")
    try:
        spec.to_json()
    except (TypeError, ValueError):
        return None
    return spec


def _unbounded(schema: Schema, root: Key) -> gym.Space[Any]:
    if root in schema:
        return box_of(schema[root].shape, schema[root].numpy)
    names = dict.fromkeys(key[len(root)] for key in schema if under(key, root))
    places = [str(place) for place in range(len(names))]
    if set(names) == set(places):
        return gym.spaces.Tuple(_unbounded(schema, (*root, name)) for name in places)
    return gym.spaces.Dict({name: _unbounded(schema, (*root, name)) for name in names})


def _matched_keys(declared: Mapping[str, Field], schema: Schema) -> dict[str, tuple[Key, str]]:
    """Refuses spaces that the stored rows don't fit. Only the width of a type may differ."""
    matched, fields = {}, {}
    for name, field in declared.items():
        group, _, inner = name.partition("/")
        key = USUAL_NAMES[group] + nested_key(inner)
        matched[name], fields[key] = (key, field.dtype), field
    for key in [*fields, *(key for key in schema if key[:1] in (OBSERVATION, ACTION))]:
        ours, theirs = schema.get(key), fields.get(key)
        if not (ours and theirs) or _kind(ours) != _kind(theirs):
            raise SchemaError(
                f"{key_name(key)} is {ours or 'absent'} in the buffer, but {theirs or 'absent'} in "
                "env's space. Pass the env with the wrappers that it was collected with, or leave "
                "env out."
            )
    return matched


def _kind(field: Field) -> tuple[tuple[int, ...], str]:
    discrete = not field.shape and field.numpy.kind in "iu"
    return field.shape, "int" if discrete else "float" if field.numpy.kind == "f" else field.dtype
