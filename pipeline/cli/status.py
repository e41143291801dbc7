"""`headrace status` and `headrace scale`, which attach to another program's pipeline."""

import asyncio
import contextlib
import dataclasses

from rich.console import Console

import headrace as hr
from headrace.cli.options import ScaleOptions, StatusOptions
from headrace.cli.terminal import Result, print_result, stdout_to_stderr
from headrace.cli.view import REFRESH_INTERVAL, History, display, line, panel

_MEASURED_SECONDS = 1.0


def status(options: StatusOptions) -> None:
    """Print the state of the pipeline or buffer with this name."""
    name, watch, as_json = options.name, options.watch, options.json
    with stdout_to_stderr(as_json):
        seen = asyncio.run(_observe(name, options.address, watch))
    if isinstance(seen, hr.BufferStats):
        print_result({"name": name, **dataclasses.asdict(seen)}, as_json=as_json)
    elif as_json:
        print_result(_as_result(name, seen), as_json=True)
    elif not watch:
        console = Console()
        if console.is_terminal:
            console.print(panel(name, seen, console.width))
        else:
            print(f"{name}  {seen.stats.state}  {line(seen)}")


def scale(options: ScaleOptions) -> None:
    """Scale the pipeline, and print how many of its collectors run, and how many are pending."""
    name = options.name
    with stdout_to_stderr(options.json):
        stats = asyncio.run(_scale(name, options.num_collectors, options.address))
    running = sum(actor.role == "collector" for actor in stats.actors)
    pending = sum(actor.role == "collector" for actor in stats.pending)
    print_result({"name": name, "collectors": running, "pending": pending}, as_json=options.json)


async def _scale(name: str, count: int, address: str | None) -> hr.PipelineStats:
    async with await hr.connect(name, address=address) as attached:
        if isinstance(attached, hr.ReplayBuffer):
            raise hr.OptionError(f"{name!r} is a buffer, which has no collectors. Name a pipeline.")
        await attached.scale(count)
        return await attached.stats()


async def _observe(name: str, address: str | None, watch: bool) -> History | hr.BufferStats:
    async with await hr.connect(name, address=address) as attached:
        if isinstance(attached, hr.ReplayBuffer):
            return await attached.stats()
        progress = History(await attached.stats())
        if not watch:
            await asyncio.sleep(_MEASURED_SECONDS)
            progress.add(await attached.stats())
            return progress
        with display(name, progress) as redraw, contextlib.suppress(hr.ClosedError):
            while True:
                await asyncio.sleep(REFRESH_INTERVAL)
                progress.add(await attached.stats())
                redraw()
        return progress


def _as_result(name: str, progress: History) -> Result:
    return {
        "name": name,
        "steps_per_second": progress.steps_per_second,
        "samples_per_second": progress.samples_per_second,
        **dataclasses.asdict(progress.stats),
    }
