"""Writing a Minari dataset.

Invariant: its path holds a whole dataset or none. It is written in a hidden folder beside that
path, synced, and renamed, which fails rather than replace anything but an empty folder.
"""

import contextlib
import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.datasets.extra import require
from headrace.datasets.minari import MAIN_FILE
from headrace.storage.errors import DatasetExistsError, DiskError
from headrace.storage.schema import Array

if TYPE_CHECKING:
    from headrace.datasets.spaces import Spaces

_CHUNK_BYTES = 1 << 20  # Of an array that may grow.
_SPARE = 1 << 20  # For HDF5's own records.


class MinariWriter:
    """Every call blocks. Closing `stack` removes what `commit` hasn't renamed."""

    def __init__(self, path: Path, spaces: "Spaces", stack: contextlib.ExitStack) -> None:
        self._h5py, self._version = require("h5py"), require("minari").__version__
        storage = require("minari.dataset.minari_storage").MinariStorage
        require("PIL")
        self._path, self._hidden = path, path.parent / f".headrace-{secrets.token_hex(8)}.partial"
        self._episodes = self._steps = self._reserved = 0
        self._growing: dict[str, Any] = {}
        with self._writing():
            if path.exists() and not (path.is_dir() and not any(path.iterdir())):
                raise FileExistsError(errno.ENOTEMPTY, "")
            self._hidden.mkdir(parents=True)
            stack.callback(shutil.rmtree, self._hidden, ignore_errors=True)
            data = self._hidden / "data"
            self._storage = storage.new(
                data, spaces.observation, spaces.action, spaces.env_spec, jpeg_encoding=False
            )
            self._descriptor = stack.enter_context((data / MAIN_FILE).open("r+b")).fileno()
            os.posix_fallocate(self._descriptor, 0, _SPARE)  # Opening it frees this again.
            file = self._h5py.File(data / MAIN_FILE, "w", rdcc_nbytes=0)  # A cache would only copy.
            self._file = stack.enter_context(file)
            self._reserve({})

    def add(self, arrays: Mapping[str, Array], *, goes_on: bool) -> None:
        """Write an episode, by the names of its arrays. With `goes_on`, `extend` may follow."""
        h5py, steps = self._h5py, len(arrays["rewards"])
        with self._writing():
            self._reserve(arrays)
            # h5py's usual calls cost several times as much as writing a short episode.
            group = h5py.h5g.create(self._file.id, b"episode_%d" % self._episodes)
            self._group, self._growing = h5py.Group(group), {}
            for name, array in arrays.items():
                if goes_on or "/" in name:
                    self._growing[name] = self._create(name, array, growing=goes_on)
                else:
                    kind, space = (
                        h5py.h5t.py_create(array.dtype),
                        h5py.h5s.create_simple(array.shape),
                    )
                    saved = h5py.h5d.create(group, name.encode(), kind, space)
                    saved.write(h5py.h5s.ALL, h5py.h5s.ALL, array, kind)
            self._group.attrs.update(id=self._episodes, total_steps=steps)
        self._episodes, self._steps = self._episodes + 1, self._steps + steps

    def _create(self, name: str, array: Array, *, growing: bool) -> Any:
        if not growing:
            return self._group.create_dataset(name, data=array)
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

    def commit(self) -> None:
        root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()
        # In Minari's own folder, it lists only datasets whose ids say where they are.
        within = root.resolve() if root.resolve() in self._path.parents else self._path.parent
        name = re.sub(r"[^-\w/]", "_", str(self._path.relative_to(within)))
        with self._writing():
            self._file.flush()
            size = self._file.id.get_filesize()
            self._file.close()
            os.ftruncate(self._descriptor, min(size, os.fstat(self._descriptor).st_size))
            self._storage.update_metadata(
                {
                    "dataset_id": name if re.search(r".-v\d+$", name) else f"{name}-v0",
                    "minari_version": self._version,
                    "total_episodes": self._episodes,
                    "total_steps": self._steps,
                    "dataset_size": self._storage.get_size(),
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


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
