"""The arrays in an npz or HDF5 file, by name, each of which can be read a few rows at a time."""

import contextlib
import math
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any, Protocol

import numpy as np

from headrace.datasets.extra import require
from headrace.storage.schema import Array


class Saved(Protocol):
    """An array on disk. Reading is quick if each slice starts in or after the last one's end."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, rows: slice, /) -> Array: ...


class Npy:
    """A member of an npz file. Only its bytes are read, so nothing is ever unpickled."""

    def __init__(self, stream: IO[bytes]) -> None:
        npy = np.lib.format
        old = npy.read_magic(stream) == (1, 0)
        header = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(stream)
        self.shape, self._by_column, self.dtype = header
        self._stream, self._offset = stream, stream.tell()
        self._kept, self._kept_from = np.empty((0, *self.shape[1:]), self.dtype), 0

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        if self._by_column:  # Its rows don't lie side by side, so it is read whole.
            if not len(self._kept):
                self._kept = self._read(0, self.shape[0]).reshape(self.shape, order="F")
            return self._kept[start:stop]
        # The last row is kept, as a step back in a compressed stream starts it over.
        again = len(self._kept) if start == self._kept_from and stop > start else 0
        array = self._read(start + again, stop).reshape(stop - start - again, *self.shape[1:])
        if again:
            array = np.concatenate([self._kept, array])
        self._kept, self._kept_from = array[-1:].copy(), stop - 1
        return array

    def _read(self, start: int, stop: int) -> Array:
        width = math.prod(self.shape[1:])
        self._stream.seek(self._offset + start * width * self.dtype.itemsize)
        count = (stop - start) * width
        return np.frombuffer(self._stream.read(count * self.dtype.itemsize), self.dtype, count)


def npz_arrays(path: str, stack: contextlib.ExitStack) -> dict[str, Saved]:
    archive = stack.enter_context(zipfile.ZipFile(path))
    return {
        name.removesuffix(".npy"): Npy(stack.enter_context(archive.open(name)))
        for name in archive.namelist()
        if name.endswith(".npy")
    }


def open_hdf5(path: str, stack: contextlib.ExitStack) -> Any:
    return stack.enter_context(require("h5py").File(path, "r"))


def hdf5_arrays(group: Mapping[str, Any]) -> dict[str, Saved]:
    """Those in groups have names like `"infos/qpos"`."""

    def walk(group: Mapping[str, Any], prefix: str, above: list[Any]) -> Iterator[tuple[str, Any]]:
        for name, member in group.items():
            if hasattr(member, "shape"):
                yield prefix + name, member
            elif isinstance(member, Mapping) and member not in above:  # A link may lead back.
                yield from walk(member, f"{prefix}{name}/", [*above, member])

    return dict(walk(group, "", [group]))


class QuickGroup:
    """Opens arrays through h5py's low-level calls, as its usual ones cost more than short reads."""

    def __init__(self, file: Any, name: str) -> None:
        self._h5py = require("h5py")
        self._group = self._h5py.h5g.open(file.id, name.encode())

    def array(self, name: str) -> Saved:
        return _QuickArray(self._h5py, self._h5py.h5d.open(self._group, name.encode()))


class _QuickArray:
    def __init__(self, h5py: Any, handle: Any) -> None:
        self._h5py, self._handle = h5py, handle
        self.shape, self.dtype = handle.shape, handle.dtype

    def __getitem__(self, rows: slice) -> Array:
        if rows.indices(self.shape[0])[:2] != (0, self.shape[0]) or self.dtype.hasobject:
            return np.asarray(self._h5py.Dataset(self._handle)[rows])
        array = np.empty(self.shape, self.dtype)
        self._handle.read(self._h5py.h5s.ALL, self._h5py.h5s.ALL, array)
        return array
