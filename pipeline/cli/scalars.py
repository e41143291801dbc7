"""A run's figures, for TensorBoard."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from headrace.cli.progress import Progress


class ScalarLog:
    """Writes figures against env steps. Without a folder it writes nothing."""

    _writer: SummaryWriter | None = None

    @contextlib.contextmanager
    def writing_to(self, folder: Path) -> Iterator[None]:
        with SummaryWriter(str(folder), flush_secs=10) as self._writer:
            yield

    def add(self, tag: str, value: float | None, steps: int) -> None:
        if self._writer and value is not None:
            self._writer.add_scalar(tag, value, steps)

    def add_progress(self, progress: Progress) -> None:
        stats = progress.stats
        scalars = {
            "return/train": progress.mean_return,
            "speed/steps_per_second": progress.steps_per_second,
            "speed/samples_per_second": progress.samples_per_second,
            "pipeline/rows": stats.buffer.size if stats.buffer else None,
            "pipeline/policy_lag": stats.policy_lag,
            "pipeline/restarts": stats.restarts,
            **{f"time/{name}": share for name, share in progress.shares.items()},
            **{f"learner/{name}": float(value) for name, value in progress.metrics.items()},
        }
        for tag, value in scalars.items():
            self.add(tag, value, stats.steps)
