"""A value as one pickle, with its large arrays left where they lie.

Ray would treat each small array of a batch on its own, which takes longer than copying it.
"""

import pickle
from collections.abc import Iterable
from typing import Any

_LARGE = 1 << 16  # Bytes.


def pack(value: Any) -> tuple[bytes, list[pickle.PickleBuffer]]:
    large: list[pickle.PickleBuffer] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= _LARGE:
            large.append(buffer)
        return not is_large

    return pickle.dumps(value, 5, buffer_callback=stays_inside), large


def unpack(body: bytes | memoryview, large: Iterable[Any]) -> Any:
    """The value. Its large arrays share the memory of `large`, which may be read-only."""
    return pickle.loads(body, buffers=large)
