"""`headrace check`: a small real pipeline through each path that this machine has.

Each path runs in a process of its own, so one that crashes, hangs or spoils its CUDA context harms
no other. This process imports no PyTorch, so a driver that hangs can't hold it up.
"""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from headrace.cli.options import CheckOptions
from headrace.cli.terminal import Interruption, note, print_result

HOST_PATHS = ("shared memory", "Ray")
GPU_PATHS = ("pinned memory", "GPU storage", "GPU inference")
_WORKER = (sys.executable, "-P", "-m", "headrace.cli.check_paths")
_TIME_ALONE = 0.15  # The share of the time that a path has its device to itself.


class PathResult(NamedTuple):
    """`detail` is the speed, the cause or the reason, for passed, failed or skipped."""

    path: str
    device: str
    status: str
    detail: Any


class CheckCommand:
    """Each device's paths run in turn, and the devices side by side."""

    def __init__(self, options: CheckOptions) -> None:
        self._timeout, self._as_json, self._verbose = options.timeout, options.json, options.verbose
        self._outcomes: list[PathResult] = []

    def execute(self) -> int:
        """Returns the exit status."""
        self._end, interruption = monotonic() + self._timeout, Interruption()
        asyncio.run(interruption.guard(self._all()))
        if interruption.signal:
            return interruption.status
        failed = any(outcome.status == "failed" for outcome in self._outcomes)
        if self._as_json:
            paths = [outcome._asdict() for outcome in self._outcomes]
            print_result({"passed": not failed, "paths": paths}, as_json=True)
        if failed and not self._verbose:
            note("--verbose shows what the failed paths printed.")
        return int(failed)

    async def _all(self) -> None:
        await asyncio.gather(self._in_turn(HOST_PATHS, "cpu"), self._gpus())

    async def _gpus(self) -> None:
        status, found = await self._in_process()
        if status != "passed":
            for path in GPU_PATHS:
                self._report(PathResult(path, "cuda", status, found))
            return
        for number, model in enumerate(found):
            note(f"cuda:{number} is {model}.")
        await asyncio.gather(*(self._in_turn(GPU_PATHS, f"cuda:{n}") for n in range(len(found))))

    async def _in_turn(self, paths: Sequence[str], device: str) -> None:
        """A path that is slow or hangs doesn't use up the next one's time."""

        async def run(path: str) -> None:
            self._report(PathResult(path, device, *await self._in_process(path, device)))

        async with asyncio.TaskGroup() as running:
            for path in paths:
                task = running.create_task(run(path))
                await asyncio.wait([task], timeout=_TIME_ALONE * self._timeout)

    async def _in_process(self, *path: str) -> tuple[str, Any]:
        seconds = max(0.0, self._end - monotonic())
        with tempfile.TemporaryDirectory(prefix="check-") as folder:
            result, log = Path(folder, "result"), Path(folder, "log")
            with log.open("wb") as output:
                code = await _exit_code(
                    [*_WORKER, str(result), str(seconds), *path], output, seconds
                )
            printed = log.read_text(errors="replace").strip()
            if result.exists() and code is not None:
                status, detail = json.loads(result.read_text())
            else:
                status, detail = "failed", _cause(code, seconds, printed)
        if status == "failed" and self._verbose and printed:
            note(printed)
        return status, detail

    def _report(self, outcome: PathResult) -> None:
        self._outcomes.append(outcome)
        if not self._as_json:
            path, device, status, detail = outcome
            print(f"{path:14} {device:7} {status:8} {detail}", flush=True)


async def _exit_code(command: list[str], output: Any, seconds: float) -> int | None:
    """None if the time ran out. A private Ray cluster ends by itself when its program does."""
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
    )
    end = monotonic() + seconds
    try:
        while (code := process.poll()) is None and monotonic() < end:
            await asyncio.sleep(0.05)
        return code
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in a driver.
                process.wait(0.1)


def _cause(code: int | None, seconds: float, printed: str) -> str:
    if code is None:
        cause = f"It didn't end within {seconds:.0f} s. On a slow machine, raise --timeout."
    elif code < 0:
        cause = f"Its process was killed: {signal.strsignal(-code)}."
    else:
        cause = f"Its process ended with status {code}."
    return f"{cause} It last printed: {printed.splitlines()[-1]}" if printed else cause
