"""Arrays in npz, HDF5 and Arrow files, by name, each of which can be read a few rows at a time."""

import io
import math
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from headrace.storage.errors import DatasetError
from headrace.storage.extras import require
from headrace.storage.schema import Array

_METADATA_CACHE = 1 << 20


class SavedArray(Protocol):
    """An array on disk. Reading is quick if each slice starts where the last one ended."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, rows: slice, /) -> Array: ...


class LazyArrays(Mapping[str, SavedArray]):
    """Arrays that are opened only when they are asked for."""

    def __init__(self, names: Collection[str], open_array: Callable[[str], SavedArray]) -> None:
        self._names, self._open = names, open_array

    def __getitem__(self, name: str) -> SavedArray:
        return self._open(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Images:
    """An array whose rows are saved as the bytes of JPEG or PNG files."""

    def __init__(self, files: SavedArray) -> None:
        self._files, self._open = files, require("PIL.Image", "datasets", "A saved image").open
        first = self[:1] if files.shape[0] else np.empty(0)
        self.shape, self.dtype = (files.shape[0], *first.shape[1:]), first.dtype

    def __getitem__(self, rows: slice) -> Array:
        files = self._files[rows]
        return np.stack([self._open(io.BytesIO(file), formats=["JPEG", "PNG"]) for file in files])


def from_arrow(values: Any, name: str) -> Array:
    """An Arrow array of numbers or text, in lists of any depth."""
    shape = [len(values)]
    values = getattr(values, "storage", values)  # Hugging Face's Array2D wraps plain lists.
    while not values.null_count and hasattr(values, "value_lengths"):
        if len(lengths := values.value_lengths().unique()) > 1:
            raise DatasetError(f"the rows of {name!r} differ in shape. Leave it out with keys=.")
        shape.append(lengths[0].as_py() if len(lengths) else 0)
        values = values.flatten()
    if values.null_count:
        raise DatasetError(f"{name!r} has missing values. Leave it out with keys=.")
    array: Array = values.to_numpy(zero_copy_only=False).reshape(shape)
    return array.astype(str) if str(values.type).endswith("string") else array


def npz_arrays(path: Path, stack: ExitStack) -> dict[str, SavedArray]:
    archive = stack.enter_context(zipfile.ZipFile(path))
    return {
        name.removesuffix(".npy"): _NpyArray(stack.enter_context(archive.open(name)))
        for name in archive.namelist()
        if name.endswith(".npy")
    }


class _NpyArray:
    """A member of an npz file. Only its bytes are read, so nothing is ever unpickled."""

    def __init__(self, stream: IO[bytes]) -> None:
        npy = np.lib.format
        old = npy.read_magic(stream) == (1, 0)
        header = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(stream)
        self.shape, self._by_column, self.dtype = header
        self._stream, self._offset = stream, stream.tell()
        self._whole: Array | None = None

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        if not self._by_column:
            return self._read(start, stop).reshape(stop - start, *self.shape[1:])
        if self._whole is None:  # Its rows don't lie side by side.
            self._whole = self._read(0, self.shape[0]).reshape(self.shape, order="F")
        return self._whole[start:stop]

    def _read(self, start: int, stop: int) -> Array:
        width = math.prod(self.shape[1:])
        self._stream.seek(self._offset + start * width * self.dtype.itemsize)
        count = (stop - start) * width
        return np.frombuffer(self._stream.read(count * self.dtype.itemsize), self.dtype, count)


def import_h5py() -> Any:
    return require("h5py", "datasets", "An HDF5 dataset")


def open_hdf5(path: Path, stack: ExitStack, mode: str = "r") -> Any:
    file = stack.enter_context(import_h5py().File(path, mode, rdcc_nbytes=0))
    # With a group for each episode, the default cache of metadata grows to hundreds of MB.
    cache = file.id.get_mdc_config()
    cache.set_initial_size = True
    cache.initial_size = cache.min_size = cache.max_size = _METADATA_CACHE
    file.id.set_mdc_config(cache)
    return file


class Hdf5Arrays(Mapping[str, SavedArray]):
    """The arrays in a group of an open file. Nested ones have names like `"infos/qpos"`.

    They are opened through h5py's low-level calls, as its usual ones cost more than a short read.
    """

    def __init__(self, file: Any, group: str = "/") -> None:
        self._h5py = import_h5py()
        self._group = self._h5py.h5g.open(file.id, group.encode())

    def __getitem__(self, name: str) -> SavedArray:
        return _Hdf5Array(self._h5py, self._group, name)

    def __iter__(self) -> Iterator[str]:
        return self._names("", [self._h5py.Group(self._group)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _names(self, prefix: str, groups: list[Any]) -> Iterator[str]:
        for name, member in groups[-1].items():
            if isinstance(member, self._h5py.Dataset):
                yield prefix + name
            elif isinstance(member, Mapping) and member not in groups:  # A link may lead back.
                yield from self._names(f"{prefix}{name}/", [*groups, member])


class _Hdf5Array:
    def __init__(self, h5py: Any, group: Any, name: str) -> None:
        self._h5py, self._group, self._name = h5py, group, name
        self._handle = h5py.h5d.open(group, name.encode())
        self.shape: tuple[int, ...] = self._handle.shape or ()
        self.dtype = self._handle.dtype
        self._dataset: Any = None

    def __getitem__(self, rows: slice) -> Array:
        try:
            if rows.indices(self.shape[0])[:2] == (0, self.shape[0]) and not self.dtype.hasobject:
                array = np.empty(self.shape, self.dtype)
                self._handle.read(self._h5py.h5s.ALL, self._h5py.h5s.ALL, array)
                return array
            if self._dataset is None:
                self._dataset = self._with_cache()
            return np.asarray(self._dataset[rows])
        except OSError:
            self._check_filters()
            raise

    def _with_cache(self) -> Any:
        """Reopen it with room for the chunks that one row touches, so each is unpacked once."""
        dataset = self._h5py.Dataset(self._handle)
        if not (dataset.chunks and self._handle.get_create_plist().get_nfilters()):
            return dataset
        chunks = dataset.chunks
        count = math.prod(-(-n // size) for n, size in zip(self.shape[1:], chunks[1:], strict=True))
        access = self._h5py.h5p.create(self._h5py.h5p.DATASET_ACCESS)
        access.set_chunk_cache(16 * count + 1, count * math.prod(chunks) * self.dtype.itemsize, 1)
        self._handle.close()  # An array that is still open keeps its cache.
        self._handle = self._h5py.h5d.open(self._group, self._name.encode(), access)
        return self._h5py.Dataset(self._handle)

    def _check_filters(self) -> None:
        properties = self._handle.get_create_plist()
        for number in range(properties.get_nfilters()):
            code, *_ = properties.get_filter(number)
            if not self._h5py.h5z.filter_avail(code):
                raise DatasetError(
                    f"{self._name!r} is compressed with HDF5 filter {code}, which h5py lacks. "
                    "Install hdf5plugin, and import it before the load."
                )
