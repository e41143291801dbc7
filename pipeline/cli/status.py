"""`headrace status`: a look at another program's pipeline."""

import asyncio
import contextlib
import dataclasses

from rich.console import Console

import headrace as hr
from headrace.cli.progress import Progress
from headrace.cli.terminal import Result, print_result, stdout_to_stderr
from headrace.cli.view import REFRESH_INTERVAL, display, line, panel

_MEASURED_SECONDS = 1.0


def show(name: str, address: str | None, *, watch: bool, as_json: bool) -> None:
    """Print the state of the pipeline or buffer with this name."""
    with stdout_to_stderr(as_json):
        seen = asyncio.run(_observe(name, address, watch))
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


async def _observe(name: str, address: str | None, watch: bool) -> Progress | hr.BufferStats:
    async with await hr.connect(name, address=address) as attached:
        if isinstance(attached, hr.ReplayBuffer):
            return await attached.stats()
        progress = Progress(await attached.stats())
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


def _as_result(name: str, progress: Progress) -> Result:
    return {
        "name": name,
        "steps_per_second": progress.steps_per_second,
        "samples_per_second": progress.samples_per_second,
        **dataclasses.asdict(progress.stats),
    }
