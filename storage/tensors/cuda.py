"""Every call into CUDA. Nothing else in the library touches `torch.cuda`."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor

from headrace.storage.errors import CapacityError, DeviceError
from headrace.storage.schema import Array, Arrays, Key, Schema, aligned
from headrace.storage.shm.memory import Segment, size
from headrace.storage.threads import in_thread

T = TypeVar("T")

_PORTABLE_AND_MAPPED = 0x01 | 0x02  # cudaHostRegisterPortable | cudaHostRegisterMapped
_HOST_POINTERS_WORK = 91  # CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM


def available() -> bool:
    return torch.cuda.is_available()


def require(what: str, remedy: str) -> None:
    if not available():
        build = "no GPU is visible" if torch.version.cuda else "this PyTorch is built without it"
        raise DeviceError(f"{what} needs CUDA, but {build}. {remedy}")


def resolve(device: Any, option: str = "device") -> torch.device:
    """Check a user's device, and give `"cuda"` its index."""
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise DeviceError(f"{option} must be 'cpu', 'cuda' or 'cuda:N', not {device!r}.")
    if parsed.type == "cpu":
        return torch.device("cpu")
    require(f"{option}={str(parsed)!r}", f"Pass {option}='cpu', or install a CUDA build.")
    index = torch.cuda.current_device() if parsed.index is None else parsed.index
    if index >= (count := torch.cuda.device_count()):
        raise DeviceError(
            f"{option}={str(parsed)!r} doesn't exist. Choose cuda:0 to cuda:{count - 1}."
        )
    return torch.device("cuda", index)


async def read_in_thread(read: Callable[[], T]) -> T:
    """`in_thread` for reading a caller's tensors, which its own stream may still be computing."""
    if not torch.cuda.is_initialized():
        return await in_thread(read)
    stream = torch.cuda.current_stream()

    def on_stream() -> T:
        with torch.cuda.stream(stream):
            return read()

    return await in_thread(on_stream)


def allocate(nbytes: int, device: str) -> torch.Tensor:
    """Zeroed GPU memory."""
    place = resolve(device)
    try:
        memory = torch.zeros(nbytes, dtype=torch.uint8, device=place)
    except torch.OutOfMemoryError:
        free, total = torch.cuda.mem_get_info(place)
        raise CapacityError(
            f"The shard needs {size(nbytes)} on {device}, which has {size(free)} free of "
            f"{size(total)}. Lower capacity, use compact=True, or pass device='cpu'."
        ) from None
    torch.cuda.synchronize(place)  # Writes on other streams must come after the zeroing.
    return memory


_shared: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Share:
    """A CUDA IPC handle, good for one `open`. The memory lasts only as long as its owner."""

    pid: int
    identity: int
    rebuild: Any

    @classmethod
    def of(cls, memory: torch.Tensor, for_pid: int) -> "Share":
        _shared[id(memory)] = memory
        return cls(os.getpid(), id(memory), for_pid != os.getpid() and reduce_tensor(memory))

    def open(self) -> torch.Tensor:
        if self.pid == os.getpid():  # CUDA can't open a handle in the process that made it.
            return _shared[self.identity]
        function, arguments = self.rebuild
        memory: torch.Tensor = function(*arguments)
        return memory


_pinned: weakref.WeakSet[Segment] = weakref.WeakSet()
_pinning = threading.Lock()


def pin(segment: Segment) -> None:
    """Register a segment with CUDA in this process, until the segment is dropped."""
    with _pinning:  # Registering a range twice is an error.
        if segment in _pinned:
            return
        runtime, nbytes = torch.cuda.cudart(), len(segment.bytes)
        if code := int(runtime.cudaHostRegister(segment.address, nbytes, _PORTABLE_AND_MAPPED)):
            _clear_error()
            raise DeviceError(
                f"CUDA could not pin {size(nbytes)} of shared memory: "
                f"{torch.cuda.CudaError(code)}. Lower capacity, or pass pin_memory=False."
            )
        _pinned.add(segment)
    weakref.finalize(segment, _unpin, runtime, segment.address, segment.bytes).atexit = False


def _unpin(runtime: Any, address: int, mapping: Array) -> None:
    """`mapping` keeps the pages mapped until they are unregistered."""
    runtime.cudaHostUnregister(address)


def _clear_error() -> None:
    """A failed call leaves its error for the next kernel launch to raise. Let this one take it."""
    try:
        torch.ones(1, device="cuda")
    except RuntimeError:
        return


class _Exposed:
    """Pinned memory, described as CUDA memory at the same address."""

    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self.__cuda_array_interface__ = {
            "shape": (len(segment.bytes),),
            "typestr": "|u1",
            "data": (segment.address, False),
            "version": 2,
        }


def pin_and_map(segment: Segment, device: torch.device) -> torch.Tensor:
    """A CUDA tensor over a segment, which kernels read across the bus with no staging copy."""
    with torch.cuda.device(device):
        if _reads_host_pointers(device):
            pin(segment)
            mapped = torch.as_tensor(_Exposed(segment), device=device)
            if mapped.data_ptr() == segment.address:  # A copy would never see later writes.
                return mapped
    raise DeviceError(f"{device} can't read pinned memory in place. Leave pin_memory out.")


def _reads_host_pointers(device: torch.device) -> bool:
    """Whether kernels may use the host's address of registered memory. PyTorch doesn't say."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    handle, answer = ctypes.c_int(), ctypes.c_int()
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(handle), device.index)
        or driver.cuDeviceGetAttribute(ctypes.byref(answer), _HOST_POINTERS_WORK, handle)
    )
    return not failed and bool(answer.value)


class Stream:
    """An ordered queue of copies beside the caller's. On the CPU, work runs at once."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def run(self, work: Callable[[], object]) -> None:
        """Enqueue what `work` launches. It may not have happened when this returns."""
        if self._stream is None:
            work()
            return
        with torch.cuda.stream(self._stream):
            work()

    def wait(self) -> None:
        """Block on an event until all enqueued work has happened."""
        if self._stream is not None:
            self._stream.record_event().synchronize()


def settle(tensor: torch.Tensor) -> None:
    """Block until this thread's stream has finished making the tensor."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()


def lend_stream() -> Callable[[], None]:
    """A function that gives another thread this thread's current device and stream."""
    if not torch.cuda.is_initialized():
        return lambda: None
    stream = torch.cuda.current_stream()

    def adopt() -> None:
        torch.cuda.set_device(stream.device)
        torch.cuda.set_stream(stream)

    return adopt


def hand_over(tensor: torch.Tensor) -> None:
    """Keep a side stream's tensor from reuse while the caller's stream still works on it."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))


class Staging:
    """Moves host arrays to a GPU in one transfer, through pinned memory that is reused."""

    def __init__(self, device: torch.device, *, pinned: bool = True) -> None:
        self._device = device
        self._pinned = pinned and device.type == "cuda"
        self._stream = Stream(device)
        self._memory = torch.empty(0, dtype=torch.uint8)
        self._lock = threading.Lock()

    def send(self, arrays: Arrays, schema: Schema) -> dict[Key, torch.Tensor]:
        """The arrays as tensors, which have arrived when this returns. `schema` may name types."""
        ends = np.cumsum([aligned(array.nbytes) for array in arrays.values()]).tolist()
        starts, sent = dict(zip(arrays, [0, *ends], strict=False)), []
        with self._lock:
            if len(self._memory) < ends[-1]:
                self._memory = torch.empty(ends[-1], dtype=torch.uint8, pin_memory=self._pinned)
            staged = self._memory[: ends[-1]]
            for key, array in arrays.items():
                np.ndarray(array.shape, array.dtype, staged.numpy(), starts[key])[...] = array
            self._stream.run(
                lambda: sent.append(staged.to(self._device, non_blocking=True, copy=True))
            )
            self._stream.wait()
        hand_over(sent[0])
        tensors = {}
        for key, array in arrays.items():
            carried = key in schema and schema[key].numpy == array.dtype
            dtype = getattr(torch, schema[key].dtype if carried else array.dtype.name)
            raw = sent[0][starts[key] : starts[key] + array.nbytes]
            tensors[key] = raw.view(dtype).view(array.shape)
        return tensors
