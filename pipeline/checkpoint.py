"""Looking into a checkpoint, with no pipeline."""

import contextlib
import os
from dataclasses import dataclass, field
from typing import Any

import torch

from headrace.actors.policy.weights import ATTRIBUTES
from headrace.actors.replay.checkpoint import read_weights
from headrace.control.progress import Saved
from headrace.storage import checks
from headrace.storage.checkpoint.archive import Archive
from headrace.storage.threads import in_thread


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """All that a checkpoint holds but its rows. What it lacks is empty or 0.

    Attributes:
        weights: The newest published weights, on the CPU.
        extra: What `save` was given.
        policy_version: The version of those weights.
        steps: The pipeline's counter, as are `episodes` and `recent_returns`.
        size: Rows that are saved.
        inserted: The buffer's counter, as is `sampled`.
    """

    weights: dict[str, torch.Tensor] = field(repr=False)
    extra: dict[Any, Any] = field(repr=False)
    policy_version: int
    steps: int
    episodes: int
    recent_returns: tuple[float, ...] = field(repr=False)
    size: int
    inserted: int
    sampled: int


async def read_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """The weights, `extra` and counters of a checkpoint. It starts no actor, and skips the rows.

    Raises:
        CheckpointError: The file is missing, damaged or too new.
    """
    return await in_thread(_read, checks.path("path", path))


def _read(path: str) -> Checkpoint:
    with contextlib.closing(Archive(path, rows=False)) as archive, archive.parsing():
        if "pipeline" in archive.manifest:
            saved = Saved.read(archive)
        else:
            version, weights = read_weights(archive)
            saved = Saved(version=max(version, 0), weights=weights)
        buffer = archive.manifest.get("buffer") or {"shards": [], "inserted": 0, "sampled": 0}
        size = sum(int(chunk["links"]["shape"][0]) for shard in buffer["shards"] for chunk in shard)
        return Checkpoint(
            {name: tensor for name, tensor in saved.weights.items() if name != ATTRIBUTES},
            saved.extra,
            saved.version,
            saved.steps,
            saved.episodes,
            tuple(saved.returns),
            size,
            int(buffer["inserted"]),
            int(buffer["sampled"]),
        )
