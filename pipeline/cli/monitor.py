"""What goes on beside a running pipeline: the view, TensorBoard and checkpoints."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import Any, TypeVar

from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

import headrace as hr
from headrace.cli.folder import RunFolder
from headrace.cli.progress import Progress
from headrace.cli.view import REFRESH_INTERVAL, display

T = TypeVar("T")


class Monitor:
    """Reports on a started pipeline while some work runs.

    Attributes:
        metrics: The learner's latest figures, logged with the pipeline's.
    """

    def __init__(self, pipe: hr.Pipeline, progress: Progress, folder: RunFolder | None) -> None:
        self.progress = progress
        self.metrics: Mapping[str, Tensor] = {}
        self._pipe = pipe
        self._folder = folder
        self._writer: SummaryWriter | None = None

    async def watch(
        self,
        work: Coroutine[Any, Any, T],
        title: str,
        save: Callable[[], Coroutine[Any, Any, None]],
        save_interval: float,
    ) -> T:
        """Run `work`. Call `save` every `save_interval` seconds, and if an actor fails."""
        task = asyncio.create_task(work)
        saved = time.monotonic()
        try:
            with self._tensorboard(), display(title, self.progress) as redraw:
                while not task.done():
                    await asyncio.wait([task], timeout=REFRESH_INTERVAL)
                    self.progress.add(await self._pipe.stats())
                    self._log()
                    redraw()
                    if not task.done() and time.monotonic() - saved >= save_interval:
                        await save()
                        saved = time.monotonic()
            return task.result()
        except hr.WorkerError:
            await save()
            raise
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    def add_evaluation(self, mean_return: float) -> None:
        self.progress.eval_return = mean_return
        if self._writer:
            self._writer.add_scalar("return/eval", mean_return, self.progress.stats.steps)

    @contextlib.contextmanager
    def _tensorboard(self) -> Iterator[None]:
        if self._folder is None:
            yield
            return
        with SummaryWriter(str(self._folder.path), flush_secs=10) as self._writer:
            yield

    def _log(self) -> None:
        if self._writer is None:
            return
        progress, stats = self.progress, self.progress.stats
        scalars = {
            "return/train": progress.mean_return,
            "speed/steps_per_second": progress.steps_per_second,
            "speed/samples_per_second": progress.samples_per_second,
            "pipeline/rows": stats.buffer and stats.buffer.size,
            "pipeline/policy_lag": stats.policy_lag,
            "pipeline/restarts": stats.restarts,
            **{f"time/{name}": share for name, share in progress.shares.items()},
            **{f"learner/{name}": float(value) for name, value in self.metrics.items()},
        }
        for tag, value in scalars.items():
            if value is not None:
                self._writer.add_scalar(tag, value, stats.steps)
