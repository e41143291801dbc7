"""Compressing frames: with LZ4, which loses nothing, or as JPEG.

A codec works on many frames at a time, and shares a large job among the cores.
"""

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

import numpy as np

from headrace.storage import checks, extras
from headrace.storage.errors import OptionError, SchemaError, key_name
from headrace.storage.ring import kernels
from headrace.storage.ring.rows import Spans
from headrace.storage.schema import Array, Field, Key, as_key
from headrace.storage.shm.machine import usable_cpus
from headrace.storage.threads import may_block, start_thread

T = TypeVar("T")

_JPEG_QUALITY = 90
_JPEG_SIDES = range(8, 65_501)
_MOST_THREADS = 8
_cpus = cache(usable_cpus)


class Codec(ABC):
    """Compresses frames of one shape and type. Making one refuses frames that it can't take."""

    module: str  # The library that does the work.
    grain: int  # The bytes of frames that take a millisecond or two, and so are worth a thread.

    def __init__(self, key: Key, frame: Field) -> None:
        self.key, self.frame = key, frame

    @classmethod
    def library(cls) -> Any:
        return extras.require(cls.module, "compress", "compress=")

    @abstractmethod
    def encode(self, addresses: Array) -> Spans:
        """Compress the frames at these addresses."""

    @abstractmethod
    def decode(self, packed: Spans, out: Array) -> None:
        """Unpack each value into a line of `out`, which is bytes. An empty value gives zeros."""

    def _in_parts(self, count: int, work: Callable[[slice], T]) -> list[T]:
        """Call `work` on slices of `count` frames, each on a core of its own."""
        grains = count * self.frame.nbytes // self.grain
        if grains > 4:
            may_block()
        parts = max(1, min(grains, count, _cpus(), _MOST_THREADS))
        first, *rest = (slice(count * n // parts, count * (n + 1) // parts) for n in range(parts))
        others = [start_thread(work, part) for part in rest]
        return [work(first), *(other.result() for other in others)]


class Lz4(Codec):
    """The kernels call the C library inside the `lz4` package, as a call from Python would take
    longer than unpacking a frame does.
    """

    module, grain = "lz4.block._block", 4 << 20

    def __init__(self, key: Key, frame: Field) -> None:
        super().__init__(key, frame)
        library = ctypes.CDLL(self.library().__file__)
        self._bound: int = library.LZ4_compressBound(frame.nbytes)
        self._compress = ctypes.cast(library.LZ4_compress_default, ctypes.c_void_p).value
        self._decompress = ctypes.cast(library.LZ4_decompress_safe, ctypes.c_void_p).value

    def encode(self, addresses: Array) -> Spans:
        packed, lengths = np.empty((2, len(addresses)), np.int64)

        def work(part: slice) -> Array:
            out = np.empty(len(addresses[part]) * self._bound, np.uint8)  # Little of it is touched.
            kernels.compress(
                self._compress, addresses[part], self.frame.nbytes, out, packed[part], lengths[part]
            )
            return out

        return Spans(packed, lengths, self._in_parts(len(addresses), work))

    def decode(self, packed: Spans, out: Array) -> None:
        def work(part: slice) -> int:
            addresses, lengths = packed.addresses[part], packed.lengths[part]
            return int(kernels.decompress(self._decompress, addresses, lengths, out[part]))

        if any(self._in_parts(len(out), work)):
            raise SchemaError(f"The compressed bytes of {key_name(self.key)} are damaged.")


class Jpeg(Codec):
    """A frame is an image with its three colours last or first, or a grey one.

    Any further leading axes hold more images, which are stored as one tall image.
    """

    module, grain = "simplejpeg", 256 << 10

    def __init__(self, key: Key, frame: Field) -> None:
        super().__init__(key, frame)
        shape = frame.shape
        self._planar = shape[-3:-2] == (3,) and shape[-1] not in (1, 3)
        if self._planar:
            shape = (*shape[:-3], *shape[-2:], 3)
        elif len(shape) < 3 or shape[-1] not in (1, 3):
            shape = (*shape, 1)
        self._shape = (math.prod(shape[:-2]), *shape[-2:])
        self._colours = "RGB" if shape[-1] == 3 else "GRAY"
        if frame.dtype != "uint8" or not all(side in _JPEG_SIDES for side in self._shape[:2]):
            raise SchemaError(
                f"compress= asks for JPEG, but {key_name(key)} is {frame}. It must be uint8, as "
                "[height, width, 3], [3, height, width] or grey, with sides of 8 to 65,500. Name "
                "only the cameras' keys."
            )
        self._jpeg = self.library()

    def _image(self, line: Array) -> Array:
        """A view of a frame's bytes, with the colours last."""
        if self._planar:
            return np.moveaxis(line.reshape(self.frame.shape), -3, -1)
        return line.reshape(self._shape)

    def encode(self, addresses: Array) -> Spans:
        def one(address: int) -> bytes:
            image = np.ascontiguousarray(self._image(_at(address, self.frame.nbytes)))
            encoded = self._jpeg.encode_jpeg(
                image.reshape(self._shape), _JPEG_QUALITY, self._colours
            )
            return bytes(encoded)

        parts = self._in_parts(
            len(addresses), lambda part: list(map(one, addresses[part].tolist()))
        )
        return Spans.of_bytes([value for part in parts for value in part])

    def decode(self, packed: Spans, out: Array) -> None:
        lines: dict[bytes, list[int]] = {}  # Windows repeat frames, and each is unpacked once.
        for line, span in enumerate(
            zip(packed.addresses.tolist(), packed.lengths.tolist(), strict=True)
        ):
            lines.setdefault(ctypes.string_at(*span), []).append(line)
        out[lines.pop(b"", [])] = 0
        values = list(lines.items())

        def work(part: slice) -> None:
            for value, (first, *repeats) in values[part]:
                if self._planar:
                    target = self._image(out[first])
                    target[...] = self._jpeg.decode_jpeg(value, "RGB").reshape(target.shape)
                else:
                    self._jpeg.decode_jpeg(value, self._colours, buffer=out[first])
                out[repeats] = out[first]

        self._in_parts(len(values), work)


def _at(address: int, nbytes: int) -> Array:
    return np.frombuffer(memoryview((ctypes.c_ubyte * nbytes).from_address(address)), np.uint8)


CODECS: dict[str, type[Codec]] = {"lz4": Lz4, "jpeg": Jpeg}


def codecs_for(compress: object) -> tuple[tuple[Key, str], ...]:
    """Check a user's `compress=`, and give it as `Spec` has it."""
    checks.instance("compress", compress, (bool, Mapping), "True, False or a dict of keys")
    chosen: list[tuple[Key, object]] = [((), True)] if compress is True else []
    if isinstance(compress, Mapping):
        chosen = [(as_key("compress", key), value) for key, value in compress.items()]
    pairs = []
    for key, value in chosen:
        if value is not True and not (isinstance(value, str) and value == "jpeg"):
            raise OptionError(f"compress= takes True or 'jpeg' for {key_name(key)}, not {value!r}.")
        pairs.append((key, name := "lz4" if value is True else "jpeg"))
        CODECS[name].library()
    return tuple(pairs)
