"""What `run` and `serve` share: start a pipeline or a buffer, watch it, save it and report."""

import asyncio
import contextlib
import shlex
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

import headrace as hr
from headrace.cli.config import expand
from headrace.cli.factories import EnvFactory
from headrace.cli.folder import MetricsLog, RunFolder, checkpoint_to_resume
from headrace.cli.options import RunOptions, ServeOptions
from headrace.cli.terminal import (
    Interruption,
    Result,
    log_to_stderr,
    note,
    print_result,
    stdout_to_stderr,
)
from headrace.cli.view import REFRESH_INTERVAL, History, display
from headrace.storage.threads import stop

Options = TypeVar("Options", RunOptions, ServeOptions)
Refresh = Callable[[], Awaitable[None]]


def runtime_of(options: RunOptions | ServeOptions) -> "hr.Inline | hr.Ray":
    return hr.Inline() if options.runtime == "inline" else hr.Ray(address=options.address)


def build_buffer(options: RunOptions | ServeOptions, cwd: Path, **more: Any) -> hr.ReplayBuffer:
    """`more` has the arguments that depend on the command, or on its learner."""
    prioritized = hr.Prioritized(alpha=options.alpha, beta=options.beta)
    arguments: dict[str, Any] = {
        "shards": options.shards,
        "sampler": prioritized if options.prioritized else hr.Uniform(),
        "seed": options.seed,
        "device": options.buffer_device,
        "directory": options.buffer_directory and cwd / expand(options.buffer_directory),
        "compact": options.compact,
        "frame_stack": options.frame_stack,
        "compress": options.compress,
    }
    return hr.ReplayBuffer(options.capacity, **arguments | more)


class Command(ABC, Generic[Options]):
    """One launch. `execute` calls `prepare`, `start`, `work` inside `view`, and `finish`."""

    name: str
    folder: RunFolder | None = None

    def __init__(self, options: Options) -> None:
        self.options: Options = options
        self.record = vars(options)  # What goes to `config.toml`.
        self.cwd = Path.cwd()  # Before any of the user's code can change it.
        self.undo = contextlib.AsyncExitStack()

    @abstractmethod
    def prepare(self) -> None:
        """Make what is to run, and set `folder` if there is one."""

    @abstractmethod
    async def start(self) -> None:
        """Start the actors, and write the first files."""

    @abstractmethod
    def view(self) -> contextlib.AbstractContextManager[Refresh]:
        """Shows the progress. It gives a function that brings that up to date."""

    async def work(self) -> None:
        """Use the started actors. A signal cancels this."""
        await asyncio.Event().wait()

    @abstractmethod
    async def save(self) -> None:
        """Called every `checkpoint_interval`, and when an actor fails for good."""

    @abstractmethod
    async def finish(self) -> Result:
        """Save for the last time, and return what to print."""

    def execute(self) -> int:
        """Print the result, and return the exit status: 0, or the shell's for a signal."""
        interruption = Interruption()
        with log_to_stderr(self.options.verbose), stdout_to_stderr(self.options.json):
            self.prepare()
            result = asyncio.run(self._execute(interruption))
        if result is not None:
            print_result(result, as_json=self.options.json)
        return interruption.status

    async def _execute(self, interruption: Interruption) -> Result | None:
        """Returns None if a signal cut the start or the last save short."""
        async with self.undo:
            await interruption.guard(self.start())
            if interruption.signal:
                return None
            await interruption.guard(self._watch())
            if interruption.signal and self.folder:
                note("Saving. Another Ctrl-C would cut that short.")
            result = await interruption.guard(self.finish(), patient=True)
        if self.folder and result is None:
            note("The save was cut short. Any earlier checkpoint stays.")
        elif self.folder and interruption.signal:
            folder = shlex.quote(str(self.folder.shown))
            note(f"Saved. To go on: headrace {self.name} --resume {folder}")
        return result

    async def _watch(self) -> None:
        """Run `work`, and beside it the view and the checkpoints."""
        work = asyncio.create_task(self.work())
        interval, saved = self.options.checkpoint_interval, time.monotonic()
        try:
            with self.view() as refresh:
                while not work.done():
                    await asyncio.wait([work], timeout=REFRESH_INTERVAL)
                    await refresh()
                    if not work.done() and time.monotonic() - saved >= interval:
                        await self.save()
                        saved = time.monotonic()
            work.result()
        except hr.WorkerError:
            await self.save()
            raise
        finally:
            await stop(work)


class PipelineCommand(Command[Options]):
    """A command that collects. Its `prepare` sets `pipe` and `title`."""

    title: str
    pipe: hr.Pipeline
    progress: History
    _log: MetricsLog | None = None

    @abstractmethod
    def result(self, stats: hr.PipelineStats) -> Result:
        """The entries that are this command's own."""

    def build_pipeline(self, make_env: EnvFactory, **more: Any) -> hr.Pipeline:
        """`more` has the arguments that depend on the command, or on its learner."""
        options = self.options
        return hr.Pipeline(
            make_env,
            num_collectors=options.num_collectors,
            envs_per_collector=options.envs_per_collector,
            rollout_length=options.rollout_length,
            inference=options.inference,
            total_steps=options.total_steps,
            seed=options.seed,
            max_restarts=options.max_restarts,
            step_timeout=options.step_timeout,
            restore_from=checkpoint_to_resume(options, self.cwd),
            name=options.name,
            runtime=runtime_of(options),
            **more,
        )

    async def start(self) -> None:
        self.undo.push_async_callback(self.pipe.close)
        await self.pipe.start()
        self.progress = History(await self.pipe.stats())
        self.earlier_steps = self.progress.stats.steps if self.options.resume else 0
        if self.folder:  # Only now have the options proved to work.
            self.folder.record_launch(self.record)
            self._log = MetricsLog(self.folder, self.record)
            self.undo.callback(self._log.close)

    @contextlib.contextmanager
    def view(self) -> Iterator[Refresh]:
        with display(self.title, self.progress) as redraw:

            async def refresh() -> None:
                self.progress.add(await self.pipe.stats())
                self.log(self.scalars(), self.progress.stats.steps)
                redraw()

            yield refresh

    def scalars(self) -> dict[str, float | None]:
        """The figures to log now, by tag."""
        return self.progress.scalars

    def log(self, scalars: dict[str, float | None], steps: int) -> None:
        """Write figures, if there is a run folder."""
        if self._log:
            self._log.write(scalars, steps)

    async def finish(self) -> Result:
        await self.pipe.pause()
        last = await self.pipe.stats()
        await self.save()
        return {
            "env": self.options.env,
            **self.result(last),
            "steps": last.steps,
            "steps_per_second": (last.steps - self.earlier_steps) / last.elapsed,
            "seconds": last.elapsed,
            "run_dir": self.folder and str(self.folder.shown),
        }
