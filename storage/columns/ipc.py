"""GPU memory that other processes on this machine can open, through CUDA IPC."""

import inspect
import os
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

from headrace.storage.columns import cuda
from headrace.storage.errors import CapacityError, DeviceError
from headrace.storage.shm.memory import size

_shared: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def allocate(nbytes: int, device: str) -> torch.Tensor:
    """Zeroed GPU memory."""
    with cuda.working_on(place := cuda.resolve(device)):
        try:
            memory = torch.zeros(nbytes, dtype=torch.uint8, device=place)
        except torch.OutOfMemoryError:
            free, total = torch.cuda.mem_get_info(place)
            raise CapacityError(
                f"The buffer needs {size(nbytes)} on {place}, which has {size(free)} free of "
                f"{size(total)}. Lower capacity, use compact=True, or pass device='cpu'."
            ) from None
    cuda.settle(place)  # Writes on other streams must come after the zeroing.
    return memory


@dataclass(frozen=True)
class Share:
    """A CUDA IPC handle, good for one `open`. The memory lasts only as long as its owner."""

    pid: int
    identity: int
    gpu: str
    rebuild: Any

    @classmethod
    def of(cls, memory: torch.Tensor, for_pid: int) -> "Share":
        _shared[id(memory)] = memory
        try:
            rebuild = for_pid != os.getpid() and reduce_tensor(memory)
        except RuntimeError as error:
            raise _refusal(error) from error
        return cls(os.getpid(), id(memory), cuda.name_of(memory.device), rebuild)

    def open(self) -> torch.Tensor:
        if self.pid == os.getpid():  # CUDA can't open a handle in the process that made it.
            return _shared[self.identity]
        place, (function, arguments) = cuda.resolve(self.gpu), self.rebuild
        if torch.cuda.get_allocator_backend() != "native":
            raise DeviceError(
                "PyTorch can't open another process's GPU memory with backend:cudaMallocAsync. "
                "Take that out of PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF, or keep the "
                "rows on the host."
            )
        # PyTorch's handle has the number that the GPU has in its owner's process.
        named = inspect.signature(function).bind(*arguments).arguments
        try:
            with cuda.working_on(place):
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
