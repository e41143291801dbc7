"""Headrace carries experience from Gymnasium environments to PyTorch learners.

Names load on first use. Actors and the command line import this package too, and PyTorch would
cost each of them seconds.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from headrace.storage.errors import (
    CapacityError,
    CheckpointError,
    ClosedError,
    DatasetError,
    DeviceError,
    DiskError,
    EvictedError,
    FinishedError,
    HeadraceError,
    MissingKeyError,
    OptionError,
    SchemaError,
    StallError,
    WorkerError,
)

if TYPE_CHECKING:
    from headrace import sync
    from headrace.actors.options import Acting, Central, Context, Recording
    from headrace.actors.runtime.inline import Inline
    from headrace.actors.runtime.ray_runtime import Ray
    from headrace.attached import AttachedPipeline, connect
    from headrace.buffer import ReplayBuffer
    from headrace.checkpoint import Checkpoint, read_checkpoint
    from headrace.cli.trained import load_policy
    from headrace.evaluation import evaluate
    from headrace.learner import Learner
    from headrace.mixing import Mix, mix
    from headrace.normalization import ReturnScale, RunningNorm
    from headrace.pipeline import Pipeline
    from headrace.stats import (
        ActorInfo,
        BufferStats,
        Episode,
        Evaluation,
        PendingActor,
        PipelineStats,
        Times,
    )
    from headrace.storage.sample.future import Future
    from headrace.storage.sample.hindsight import Hindsight
    from headrace.storage.sample.samplers import (
        Fifo,
        Prioritized,
        Recent,
        Sampler,
        ShardView,
        Uniform,
        WithoutReplacement,
    )

__version__ = "0.1.0"
__all__ = [
    "Acting",
    "ActorInfo",
    "AttachedPipeline",
    "BufferStats",
    "CapacityError",
    "Central",
    "Checkpoint",
    "CheckpointError",
    "ClosedError",
    "Context",
    "DatasetError",
    "DeviceError",
    "DiskError",
    "Episode",
    "Evaluation",
    "EvictedError",
    "Fifo",
    "FinishedError",
    "Future",
    "HeadraceError",
    "Hindsight",
    "Inline",
    "Learner",
    "MissingKeyError",
    "Mix",
    "OptionError",
    "PendingActor",
    "Pipeline",
    "PipelineStats",
    "Prioritized",
    "Ray",
    "Recent",
    "Recording",
    "ReplayBuffer",
    "ReturnScale",
    "RunningNorm",
    "Sampler",
    "SchemaError",
    "ShardView",
    "StallError",
    "Times",
    "Uniform",
    "WithoutReplacement",
    "WorkerError",
    "connect",
    "evaluate",
    "load_policy",
    "mix",
    "read_checkpoint",
    "sync",
]

_MODULES = {
    "actors.runtime.inline": ("Inline",),
    "actors.options": ("Acting", "Central", "Context", "Recording"),
    "actors.runtime.ray_runtime": ("Ray",),
    "attached": ("AttachedPipeline", "connect"),
    "buffer": ("ReplayBuffer",),
    "checkpoint": ("Checkpoint", "read_checkpoint"),
    "cli.trained": ("load_policy",),
    "evaluation": ("evaluate",),
    "learner": ("Learner",),
    "mixing": ("Mix", "mix"),
    "normalization": ("ReturnScale", "RunningNorm"),
    "pipeline": ("Pipeline",),
    "stats": (
        "ActorInfo",
        "BufferStats",
        "Episode",
        "Evaluation",
        "PendingActor",
        "PipelineStats",
        "Times",
    ),
    "storage.sample.future": ("Future",),
    "storage.sample.hindsight": ("Hindsight",),
    "storage.sample.samplers": (
        "Fifo",
        "Prioritized",
        "Recent",
        "Sampler",
        "ShardView",
        "Uniform",
        "WithoutReplacement",
    ),
}

_DOCKER = "in the Docker image that its Dockerfile builds"
_ELSEWHERE = {
    "darwin": f"this is macOS. Run it {_DOCKER}",
    "win32": f"this is Windows. Run it under WSL 2, or {_DOCKER}",
}


def require_linux() -> None:
    """Call this before importing anything that only Linux has."""
    if sys.platform != "linux":
        advice = _ELSEWHERE.get(sys.platform, f"this is {sys.platform}. Run it {_DOCKER}")
        raise HeadraceError(f"Headrace needs Linux's shared memory, and {advice}.")


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in __all__:
            require_linux()
        if name == "sync":
            return importlib.import_module("headrace.sync")
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"headrace.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
