"""Calls into CUDA: naming GPUs, streams, pinned memory, and memory that processes share."""

import contextlib
import ctypes
import inspect
import os
import re
import socket
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor

from headrace.storage.errors import CapacityError, DeviceError
from headrace.storage.schema import Array, Arrays, Key, Schema, aligned
from headrace.storage.shm.memory import Segment, size
from headrace.storage.tensors import to_tensor
from headrace.storage.threads import in_thread

T = TypeVar("T")

_NAME = re.compile(r"(cuda:\d+) \(GPU-(\S+) on (.*)\)")
_OWN_CAPTURES_ONLY = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
_PORTABLE_AND_MAPPED = 0x01 | 0x02  # cudaHostRegisterPortable | cudaHostRegisterMapped
_HOST_POINTERS_WORK = 91  # CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM


def available() -> bool:
    return torch.cuda.is_available()


def require(what: str, remedy: str) -> None:
    if not available():
        raise DeviceError(f"{what} needs CUDA, but {_obstacle()}. {remedy}")


def _obstacle() -> str:
    """`is_available` doesn't tell a machine with no GPU from one whose driver is too old."""
    if not torch.version.cuda:
        return "this PyTorch is built without it"
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0].rstrip(". ")
        return f"PyTorch can't start CUDA {torch.version.cuda}: {cause}"
    return "no GPU is visible"


def resolve(device: Any, option: str = "device") -> torch.device:
    """Check a user's device, and give `"cuda"` its index. It also takes what `name_of` gives."""
    if isinstance(device, str) and (named := _NAME.fullmatch(device)):
        return _find(named, option)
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


def name_of(device: torch.device) -> str:
    """A name for other processes, which may number the GPUs differently or see only some.

    On this machine it means this very GPU. On another, it means the GPU with this number.
    """
    if device.type == "cpu":
        return "cpu"
    return f"{device} (GPU-{_uuid(device.index)} on {socket.gethostname()})"


def _uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)


def _find(name: re.Match[str], option: str) -> torch.device:
    numbered, uuid, machine = name.groups()
    for index in range(torch.cuda.device_count() if available() else 0):
        if _uuid(index) == uuid:
            return torch.device("cuda", index)
    if machine != socket.gethostname():
        return resolve(numbered, option)
    raise DeviceError(
        f"This process can't see the GPU that another calls {name[0]}. Add it to "
        "CUDA_VISIBLE_DEVICES, for this program and for `ray start`. A Ray actor with num_gpus "
        "sees only its own GPUs, unless RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES is 1."
    )


def use(device: str) -> None:
    """Make a GPU this thread's current one, so that CUDA makes no context on GPU 0 as well."""
    torch.cuda.set_device(resolve(device))


@cache
def _driver() -> Any:
    """CUDA's driver, for the two calls that PyTorch doesn't offer. None if it can't be had."""
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        return None if driver.cuInit(0) else driver
    return None


@contextlib.contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """Work on a GPU from any thread: on no other GPU, and clear of other threads' captures.

    By default, CUDA fails a wait or an allocation while any thread captures a graph, and fails
    that capture too.
    """
    driver, mode = _driver(), ctypes.pointer(ctypes.c_int(_OWN_CAPTURES_ONLY))
    swapped = driver is not None and not driver.cuThreadExchangeStreamCaptureMode(mode)
    try:
        with torch.cuda.device(device):
            yield
    finally:
        if swapped:
            driver.cuThreadExchangeStreamCaptureMode(mode)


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
    device = torch.device("cuda", torch.cuda.current_device())
    weakref.finalize(segment, _unpin, device, segment.address, segment.bytes).atexit = False


def _unpin(device: torch.device, address: int, mapping: Array) -> None:
    """`mapping` keeps the pages mapped until they are unregistered."""
    if torch.cuda.is_initialized():  # It isn't in a fork, where any call into CUDA raises.
        with working_on(device):
            torch.cuda.cudart().cudaHostUnregister(address)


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
    with working_on(device):
        if _reads_host_pointers(device):
            pin(segment)
            mapped = torch.as_tensor(_Exposed(segment), device=device)
            if mapped.data_ptr() == segment.address:  # A copy would never see later writes.
                return mapped
    raise DeviceError(f"{device} can't read pinned memory in place. Leave pin_memory out.")


def _reads_host_pointers(device: torch.device) -> bool:
    """Whether kernels may use the host's address of registered memory."""
    if (driver := _driver()) is None:
        return False
    handle, answer = ctypes.c_int(), ctypes.pointer(ctypes.c_int())
    failed = driver.cuDeviceGet(ctypes.byref(handle), device.index)
    failed = failed or driver.cuDeviceGetAttribute(answer, _HOST_POINTERS_WORK, handle)
    return not failed and bool(answer[0])


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each GPU, as PyTorch caches memory by stream.

    PyTorch deals streams from a small pool for each priority. One of the usual priority could be
    the very stream on which the learner computes, or captures a graph.
    """
    with working_on(device):
        return torch.cuda.Stream(device, priority=-1)


class Stream:
    """An ordered queue of copies beside the caller's. On the CPU, work runs at once."""

    def __init__(self, device: torch.device) -> None:
        self._stream = _side_stream(device) if device.type == "cuda" else None

    def run(self, work: Callable[[], object]) -> None:
        """Enqueue what `work` launches. It may not have happened when this returns."""
        if self._stream is None:
            work()
            return
        with working_on(self._stream.device), torch.cuda.stream(self._stream):
            try:
                work()
            except BaseException:  # As when memory runs out. The caller will let go of its locks.
                self._stream.synchronize()
                raise

    def wait(self) -> None:
        """Block on an event until all enqueued work has happened."""
        if self._stream is not None:
            with working_on(self._stream.device):
                self._stream.record_event().synchronize()


def finished(stream: Stream, work: Callable[[], T]) -> T:
    """The result of work on a stream, once it has happened. Any stream may then read it."""
    results: list[T] = []
    stream.run(lambda: results.append(work()))
    stream.wait()
    return results[0]


def settle(device: torch.device) -> None:
    """Block until this thread's stream has finished making its tensors."""
    if device.type == "cuda":
        with working_on(device):
            torch.cuda.current_stream(device).synchronize()


def lend_stream() -> Callable[[], None]:
    """A function that gives another thread this thread's current device and stream."""
    if not torch.cuda.is_initialized():
        return lambda: None
    stream = torch.cuda.current_stream()

    def adopt() -> None:
        if torch.cuda.current_device() != stream.device.index:  # Setting one makes its context.
            torch.cuda.set_device(stream.device)
        torch.cuda.set_stream(stream)

    return adopt


async def read_in_thread(read: Callable[[], T]) -> T:
    """`in_thread` for reading a caller's tensors, which its own stream may still be computing."""
    adopt_stream = lend_stream()

    def as_the_caller() -> T:
        adopt_stream()
        return read()

    return await in_thread(as_the_caller)


def hand_over(tensor: torch.Tensor) -> None:
    """Keep a side stream's tensor from reuse while the caller's stream still works on it."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))


class Staging:
    """Moves host arrays to a GPU, through pinned memory that is reused."""

    def __init__(self, device: torch.device, *, pinned: bool = True) -> None:
        self._device = device
        self._pinned = pinned and device.type == "cuda"
        self._stream = Stream(device)
        self._memory: Array = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def send(self, arrays: Arrays, schema: Schema) -> dict[Key, torch.Tensor]:
        """The arrays as tensors, which have arrived when this returns. `schema` may name types.

        Each has a storage of its own. As views of one, they would share the version that autograd
        checks, and `torch.save` would refuse their different types.
        """
        with self._lock:
            staged = self._stage(arrays, schema)
            sent = finished(self._stream, lambda: {k: self._copy(v) for k, v in staged.items()})
        for tensor in sent.values():
            hand_over(tensor)
        return sent

    def _copy(self, staged: torch.Tensor) -> torch.Tensor:
        return staged.to(self._device, non_blocking=True, copy=True)

    def _stage(self, arrays: Arrays, schema: Schema) -> dict[Key, torch.Tensor]:
        nbytes = sum(aligned(array.nbytes) for array in arrays.values())
        if len(self._memory) < nbytes:
            self._memory = self._reserve(nbytes)
        staged, start = {}, 0
        for key, array in arrays.items():
            copy: Array = np.ndarray(array.shape, array.dtype, self._memory, start)
            copy[...] = array
            carried = key in schema and schema[key].numpy == array.dtype
            staged[key] = to_tensor(copy, schema[key]) if carried else torch.from_numpy(copy)
            start += aligned(array.nbytes)
        return staged

    def _reserve(self, nbytes: int) -> Array:
        if not self._pinned:
            return np.empty(nbytes, np.uint8)
        with working_on(self._device):
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


_shared: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def allocate(nbytes: int, device: str) -> torch.Tensor:
    """Zeroed GPU memory."""
    with working_on(place := resolve(device)):
        try:
            memory = torch.zeros(nbytes, dtype=torch.uint8, device=place)
        except torch.OutOfMemoryError:
            free, total = torch.cuda.mem_get_info(place)
            raise CapacityError(
                f"The buffer needs {size(nbytes)} on {place}, which has {size(free)} free of "
                f"{size(total)}. Lower capacity, use compact=True, or pass device='cpu'."
            ) from None
    settle(place)  # Writes on other streams must come after the zeroing.
    return memory


@dataclass(frozen=True)
class IpcHandle:
    """A CUDA IPC handle, good for one `open`. The memory lasts only as long as its owner."""

    pid: int
    identity: int
    gpu: str
    rebuild: Any

    @classmethod
    def of(cls, memory: torch.Tensor, for_pid: int) -> "IpcHandle":
        _shared[id(memory)] = memory
        try:
            rebuild = for_pid != os.getpid() and reduce_tensor(memory)
        except RuntimeError as error:
            raise _refusal(error) from error
        return cls(os.getpid(), id(memory), name_of(memory.device), rebuild)

    def open(self) -> torch.Tensor:
        if self.pid == os.getpid():  # CUDA can't open a handle in the process that made it.
            return _shared[self.identity]
        place, (function, arguments) = resolve(self.gpu), self.rebuild
        if torch.cuda.get_allocator_backend() != "native":
            raise DeviceError(
                "PyTorch can't open another process's GPU memory with backend:cudaMallocAsync. "
                "Take that out of PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF, or keep the "
                "rows on the host."
            )
        # PyTorch's handle has the number that the GPU has in its owner's process.
        named = inspect.signature(function).bind(*arguments).arguments
        try:
            with working_on(place):
                memory: torch.Tensor = function(**named | {"storage_device": place.index})
        except RuntimeError as error:
            raise _refusal(error) from error
        return memory


def _refusal(error: RuntimeError) -> DeviceError:
    cause = str(error).partition("\n")[0]
    return DeviceError(
        f"CUDA can't share the buffer's memory between processes here: {cause}. Keep the rows on "
        "the host and sample with device='cuda', or use runtime=hr.Inline()."
    )
