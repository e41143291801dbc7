"""Shared memory that has no name to leak and no /dev/shm limit.

A segment is a `memfd`, or a file for rings on disk. Another process opens it through the owner's
`/proc/PID/fd`, which the kernel allows to the same user only. It is freed when the last process
drops it, and a mapping lasts as long as any view of it, so no array outlives its memory.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import secrets
import shutil
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from headrace.storage.errors import CapacityError, DiskError, OptionError
from headrace.storage.schema import Array, aligned
from headrace.storage.shm.machine import free_memory

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_MAP_FIXED, _MAP_FAILED = 0x10, ctypes.c_void_p(-1).value
_MFD_CLOEXEC = 1
_MADV_POPULATE_READ, _MADV_COLLAPSE = 22, 25
_HUGE_PAGE = 2 << 20
_SPARE = 128 << 20  # Left free, so that a full ring doesn't wake the OOM killer.

_spare, _spared_for = _SPARE, ""


@dataclass(frozen=True)
class SegmentHandle:
    """What a process on the same machine needs to open a segment."""

    pid: int
    descriptor: int
    name: str
    on_disk: bool

    @property
    def path(self) -> str:
        return f"/proc/{self.pid}/fd/{self.descriptor}"

    def alive(self) -> bool:
        """Whether the owner still holds it. The name tells it from a reused descriptor."""
        try:
            return self.name in os.readlink(self.path)
        except OSError:
            return False


class Segment:
    """A mapping of shared memory, as the byte array `bytes`."""

    def __init__(self, descriptor: int, handle: SegmentHandle) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.handle = handle
        self.remove_file: Callable[[], object] = lambda: None
        self.bytes = _map(descriptor)
        self.address: int = self.bytes.ctypes.data

    @classmethod
    def create(
        cls, nbytes: int, directory: str | None = None, *, sparse: bool = False
    ) -> "Segment":
        """Make a zeroed segment. Unless it is `sparse`, all of it is reserved now.

        Reserving takes a second or two a gigabyte, so keep big ones off the event loop.
        """
        nbytes = max(nbytes, mmap.PAGESIZE)
        if directory is None:
            path = Path(f"headrace-{secrets.token_hex(8)}")
            descriptor = _memfd(path.name)
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, nbytes)
        else:
            descriptor, path = _ring_file(directory, nbytes)
        segment = cls(
            descriptor, SegmentHandle(os.getpid(), descriptor, path.name, directory is not None)
        )
        if directory is not None:
            segment.remove_file = weakref.finalize(segment, path.unlink, missing_ok=True)
        if not sparse:
            segment.reserve(0, nbytes)
        return segment

    @classmethod
    def open(cls, handle: SegmentHandle) -> "Segment":
        """Map another process's segment.

        Raises:
            ConnectionError: Its owner is gone.
            OptionError: Its owner lives, but Linux keeps this process out.
        """
        try:
            if handle.name in os.readlink(handle.path):
                return cls(os.open(handle.path, os.O_RDWR), handle)
        except (FileNotFoundError, ProcessLookupError):
            pass
        except PermissionError:
            if _has_memory(handle.pid):  # Linux also denies the files of one that is exiting.
                raise OptionError(
                    f"Linux denies {handle.path}, through which Headrace shares memory. Process "
                    f"{handle.pid} belongs to another user or user namespace, or changed its user "
                    "after it started. Start Ray and every program as one user, in one container."
                ) from None
        raise ConnectionError(
            f"Process {handle.pid}, which held this shared memory, has ended or belongs to "
            "another user or container."
        )

    def array(self, offset: int, shape: tuple[int, ...], dtype: Any) -> Array:
        return np.ndarray(shape, dtype, self.bytes, offset)

    @property
    def _folder(self) -> str | None:
        if not self.handle.on_disk:
            return None
        return os.path.dirname(os.readlink(f"/proc/self/fd/{self.descriptor}"))

    def check_room(self, nbytes: int) -> None:
        """Raise unless so many more bytes could be reserved."""
        check_room(nbytes, self._folder)

    def reserve(self, offset: int, nbytes: int) -> None:
        """Back a range with real pages or blocks, so that touching it can't raise SIGBUS."""
        check_room(nbytes, folder := self._folder)
        try:
            if nbytes:
                if folder is None:
                    self._use_huge_pages(offset, nbytes)
                os.posix_fallocate(self.descriptor, offset, nbytes)
        except OSError as error:
            kind = CapacityError if folder is None else DiskError
            place = folder or "shared memory"
            raise kind(f"Could not reserve {size(nbytes)} in {place}: {error}.") from error

    def _use_huge_pages(self, offset: int, nbytes: int) -> None:
        """Where Linux can (6.1 on), back a range with huge pages. Random rows then miss no TLB.

        Shared memory rarely gets them by default. Collapsing needs one page in each to exist.
        """
        pages = range(aligned(offset, _HUGE_PAGE), offset + nbytes - _HUGE_PAGE + 1, _HUGE_PAGE)
        for page in pages:
            os.posix_fallocate(self.descriptor, page, 1)
            self.bytes[page] = 0
            if _libc.madvise(self.address + page, _HUGE_PAGE, _MADV_COLLAPSE):
                return

    def warm(self, offset: int, nbytes: int) -> None:
        """Map reserved pages now, to spare the first reads their page faults."""
        if not self.handle.on_disk:
            _libc.madvise(self.address + offset, nbytes, _MADV_POPULATE_READ)


def _has_memory(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).memory_info().vms > 0
    return False


def _memfd(name: str) -> int:
    """Some builds of Python, conda-forge's among them, have no `os.memfd_create`."""
    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _map(descriptor: int) -> Array:
    """Map a whole file at the start of a huge page, until the last view of it is dropped."""
    nbytes = os.fstat(descriptor).st_size
    span = nbytes + _HUGE_PAGE
    area = _libc.mmap(None, span, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if area != _MAP_FAILED:
        start = aligned(area, _HUGE_PAGE)
        memory = (ctypes.c_ubyte * nbytes).from_address(start)
        weakref.finalize(memory, _libc.munmap, area, span).atexit = False
        access, sharing = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        if _libc.mmap(start, nbytes, access, sharing, descriptor, 0) == start:
            return np.frombuffer(memoryview(memory), np.uint8)
    raise CapacityError(f"Could not map {size(nbytes)}: {os.strerror(ctypes.get_errno())}.")


def _ring_file(directory: str, nbytes: int) -> tuple[int, Path]:
    try:
        descriptor, path = claim_file(Path(directory), ".ring", 0o600)
        try:
            os.ftruncate(descriptor, nbytes)
        except OSError:
            os.close(descriptor)
            path.unlink()
            raise
    except OSError as error:
        raise DiskError(f"directory={directory!r} can't be written: {error}.") from error
    return descriptor, path


def claim_file(folder: Path, suffix: str, mode: int) -> tuple[int, Path]:
    """Make and lock a working file. Removes those of killed runs, which nobody has locked."""
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("headrace-" + "[0-9a-f]" * 16 + suffix):
        with contextlib.suppress(OSError), stale.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if stale.stat().st_size:  # An empty one is just being made.
                stale.unlink()
    path = folder / f"headrace-{secrets.token_hex(8)}{suffix}"
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    return descriptor, path


def check_room(nbytes: int, directory: str | None = None) -> None:
    """Refuse `nbytes` more of memory, or of the disk under `directory`, if they aren't free."""
    if directory is not None:
        existing = next(p for p in (Path(directory), *Path(directory).parents) if p.exists())
        free = shutil.disk_usage(existing).free
        if nbytes > free:
            raise DiskError(
                f"The disk under {directory!r} is too full: the buffer needs {size(nbytes)} of "
                f"space and {size(free)} is free. Lower capacity, or choose another directory."
            )
    elif nbytes > 1 << 20 and nbytes > (free := max(0, free_memory() - _spare)):
        raise CapacityError(
            f"Not enough memory: {size(nbytes)} is needed and {size(free)} is available"
            f"{_spared_for}. Lower capacity, or use compact=True or directory=."
        )


def keep_free(nbytes: int, reason: str) -> None:
    """Have `check_room` leave this much more memory free, and say why when it refuses."""
    global _spare, _spared_for
    _spare, _spared_for = _SPARE + nbytes, f", beside the {size(nbytes)} {reason}"


def size(nbytes: int) -> str:
    """Spell a size for an error message."""
    return f"{nbytes / 1e9:,.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:,.1f} MB"
