"""A pipeline's part of a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from headrace.actors.replay import checkpoint
from headrace.storage import checks
from headrace.storage.checkpoint.archive import Archive, ArchiveWriter
from headrace.storage.checkpoint.extra import Extra, Packed, read_extra
from headrace.storage.errors import CheckpointError


@dataclass(frozen=True)
class Saved:
    """What a run goes on from. `writers` is the last number given to a collector."""

    steps: int = 0
    episodes: int = 0
    returns: Sequence[float] = ()
    version: int = 0
    writers: int = 0
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    extra: Extra = field(default_factory=dict)

    @classmethod
    def read(cls, archive: Archive) -> Self:
        if "pipeline" not in archive.manifest:
            raise CheckpointError(
                f"The checkpoint {archive.name} holds only a buffer. Load it with "
                "ReplayBuffer.restore."
            )
        with archive.parsing():
            saved = archive.manifest["pipeline"]
            counts = [saved[name] for name in ("steps", "episodes", "version", "streams")]
            if not all(type(count) is int and 0 <= count < 2**61 for count in counts):
                raise ValueError("a counter is out of range")
            steps, episodes, version, writers = counts
            return cls(
                steps,
                episodes,
                list(map(float, saved["returns"])),
                version,
                min(writers, checks.MAX_WRITERS),
                checkpoint.read_tensors(archive, saved["weights"]),
                read_extra(archive, saved["extra"]),
            )

    async def add_to(self, archive: ArchiveWriter, extra: Packed) -> dict[str, Any]:
        """Add the tensors to the archive. Returns the pipeline's part of the manifest."""
        archive.end_rows()
        return {
            "steps": self.steps,
            "episodes": self.episodes,
            "returns": self.returns,
            "version": self.version,
            "streams": self.writers,
            "weights": await checkpoint.add_tensors(archive, self.weights),
            "extra": await checkpoint.add_extra(archive, extra),
        }
