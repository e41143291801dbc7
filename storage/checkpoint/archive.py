"""The checkpoint's container: arrays and a JSON manifest in one checksummed file.

Invariant: a path holds a whole archive or what it held before. An archive is written to a
temporary file beside it, synced, and renamed. Reading one runs none of its content.
The manual describes the format.
"""

import contextlib
import json
import math
import os
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from headrace.storage.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    DiskError,
    HeadraceError,
)
from headrace.storage.schema import DTYPES, Array, Field, aligned
from headrace.storage.shm.memory import claim_file

VERSION = 3
MAGIC = b"HEADRACE"
_HEADER = struct.Struct("<8sQ")  # Magic, version.
_TRAILER = struct.Struct("<QQ8s")  # The manifest's offset, XXH3-64 of all before this, magic.
_SEAL = struct.Struct("<QQ")  # Where the rows end, XXH3-64 of later arrays and the manifest.
_STEP = 8 << 20

Entry = dict[str, Any]


class ArchiveWriter:
    """Streams arrays to a temporary file. Call `commit` or `abandon`. Every call blocks."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        if os.fspath(path).endswith(os.sep) or (os.path.exists(path) and not os.path.isfile(path)):
            raise CheckpointError(
                f"{str(path)!r} is a folder or a device. A checkpoint is one ordinary file."
            )
        try:
            with contextlib.suppress(FileNotFoundError):  # Renaming would replace a read-only one.
                os.close(os.open(path, os.O_WRONLY))
            descriptor, self._temporary = claim_file(self._path.parent, ".partial", 0o666)
        except OSError as error:
            raise self._failure(error) from error
        self._file = os.fdopen(descriptor, "wb", buffering=0)
        self._hash = xxhash.xxh3_64()
        self._offset = self._sent = 0
        self._after_rows: tuple[int, xxhash.xxh3_64] | None = None
        try:
            self._write(_HEADER.pack(MAGIC, VERSION))
        except DiskError:
            self.abandon()
            raise

    def add(self, array: Array, dtype: str | None = None) -> Entry:
        """Append an array. Returns what the manifest needs to find it again."""
        self._write(bytes(aligned(self._offset) - self._offset))
        entry = {"offset": self._offset, "shape": array.shape, "dtype": dtype or array.dtype.name}
        self._write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return entry

    def end_rows(self) -> tuple[int, xxhash.xxh3_64]:
        """What follows gets a checksum of its own, so that it can be read without the rows."""
        self._after_rows = self._after_rows or (self._offset, xxhash.xxh3_64())
        return self._after_rows

    def commit(self, manifest: dict[str, Any]) -> None:
        text, (start, seal) = json.dumps(manifest).encode(), self.end_rows()
        seal.update(text)
        self._write(_SEAL.pack(start, seal.intdigest()))
        offset = self._offset
        self._write(text)
        self._write(_TRAILER.pack(offset, self._hash.intdigest(), MAGIC))
        try:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(self._path, self._temporary)
            os.fsync(self._file.fileno())
            self._temporary.replace(self._path)
            folder = os.open(self._path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        except OSError as error:
            raise self._failure(error) from error

    def abandon(self) -> None:
        """Remove the temporary file, if `commit` hasn't renamed it."""
        self._temporary.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self._file.close()

    def _write(self, data: bytes | memoryview) -> None:
        self._hash.update(data)
        if self._after_rows:
            self._after_rows[1].update(data)
        self._offset += len(data)
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
            if (unsent := self._offset - self._sent) >= _STEP:  # The disk starts before the fsync.
                os.posix_fadvise(self._file.fileno(), self._sent, unsent, os.POSIX_FADV_DONTNEED)
                self._sent = self._offset
        except OSError as error:
            raise self._failure(error) from error

    def _failure(self, error: OSError) -> DiskError:
        return DiskError(f"Could not write the checkpoint {str(self._path)!r}: {error}.")


class Archive:
    """An archive whose checksum has been verified. Opening one reads all of it, and blocks.

    Without `rows`, they are neither read nor verified, unless the format is 1.
    """

    def __init__(self, path: str | os.PathLike[str], *, rows: bool = True) -> None:
        self.name = repr(os.fspath(path))
        try:
            self._file = open(path, "rb")  # noqa: SIM115 (closed by close())
        except FileNotFoundError:
            raise CheckpointNotFoundError(f"There is no checkpoint at {self.name}.") from None
        except OSError as error:
            raise CheckpointError(f"Could not read the checkpoint {self.name}: {error}.") from error
        try:
            self.manifest: dict[str, Any] = self._verify(rows)
        except BaseException:
            self.close()
            raise

    def _verify(self, rows: bool) -> Any:
        end = self._nbytes = os.fstat(self._file.fileno()).st_size - _TRAILER.size
        header = self._file.read(_HEADER.size)
        if not MAGIC.startswith(header[:8]):
            raise CheckpointError(
                f"{self.name} is not a Headrace checkpoint. If it is a dataset, use load()."
            )
        if end >= _HEADER.size and (version := _HEADER.unpack(header)[1]) > VERSION:
            raise CheckpointError(
                f"The checkpoint {self.name} has format version {version}, newer than the "
                f"{VERSION} that this Headrace reads. Upgrade Headrace."
            )
        trailer = os.pread(self._file.fileno(), _TRAILER.size, max(0, end))
        if end < _HEADER.size or not trailer.endswith(MAGIC):
            raise CheckpointError(f"The checkpoint {self.name} is cut short: its end is missing.")
        offset, checksum, _ = _TRAILER.unpack(trailer)
        spans = [(0, end)]
        if not rows and version > 1 and _SEAL.size <= offset < end:
            seal = offset - _SEAL.size
            start, checksum = _SEAL.unpack(os.pread(self._file.fileno(), _SEAL.size, seal))
            spans = [(start, seal), (offset, end)]
        if offset < end and self._checksum(spans) == checksum:
            with contextlib.suppress(ValueError, RecursionError):
                manifest = json.loads(os.pread(self._file.fileno(), end - offset, offset))
                if isinstance(manifest, dict):
                    return manifest
        raise CheckpointError(f"The checkpoint {self.name} is corrupt: its checksum doesn't match.")

    def _checksum(self, spans: list[tuple[int, int]]) -> int:
        found = xxhash.xxh3_64()
        for first, end in spans:
            for start in range(first, end, _STEP):
                found.update(os.pread(self._file.fileno(), min(_STEP, end - start), start))
        return found.intdigest()

    def check(self, entry: Entry) -> None:
        """Refuse an entry that names no array of this file."""
        numbers = [entry["offset"], *entry["shape"]]
        sound = all(type(n) is int and n >= 0 for n in numbers) and entry["dtype"] in DTYPES
        if not sound or entry["offset"] + _field(entry).nbytes > self._nbytes:
            raise CheckpointError(f"The checkpoint {self.name} is corrupt: an array can't be read.")

    def array(self, entry: Entry) -> Array:
        """Read an array, in its carrier type if numpy lacks its own."""
        self.check(entry)
        field = _field(entry)
        self._file.seek(entry["offset"])
        return np.fromfile(self._file, field.numpy, math.prod(field.shape)).reshape(field.shape)

    @contextlib.contextmanager
    def parsing(self) -> Iterator[None]:
        """Turn what a manifest of the wrong form makes the block raise into a CheckpointError."""
        try:
            yield
        except HeadraceError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise CheckpointError(
                f"The checkpoint {self.name} has a malformed manifest: {error}."
            ) from error

    def close(self) -> None:
        self._file.close()


def _field(entry: Entry) -> Field:
    return Field(tuple(entry["shape"]), entry["dtype"])
