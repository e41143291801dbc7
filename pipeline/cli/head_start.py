"""Starting a private cluster while a command is still importing PyTorch. Each takes seconds."""

import atexit
import contextlib
import gc
import importlib
import sys
from collections.abc import Iterator

from headrace.actors.runtime import ray_connection
from headrace.cli.options import Options

_FOR_ACTORS = [
    "headrace.actors.runtime.ray_host",
    "headrace.actors.collect.collector",
    "headrace.actors.replay.shard:load_kernels",
]


@contextlib.contextmanager
def head_start(options: Options, command: str, *for_actors: str) -> Iterator[None]:
    """Import the module `command`. The cluster has no actor until a pipeline starts on it."""
    with contextlib.ExitStack() as stack:
        if "torch" not in sys.modules:
            if options.runtime != "inline":
                modules = [*_FOR_ACTORS, *for_actors]
                stack.enter_context(ray_connection.start_early(options.address, modules))
            gc.disable()  # It would take a third of the time, and find nothing.
            importlib.import_module(command)
            gc.freeze()
            atexit.register(gc.unfreeze)  # Or Triton's bindings print their objects as leaks.
            gc.enable()
        yield
