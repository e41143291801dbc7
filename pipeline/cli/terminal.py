"""A command's contract with the shell: its streams and signals."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import sys
from collections.abc import Coroutine, Iterator, Mapping
from typing import Any, TypeVar

Result = Mapping[str, Any]
T = TypeVar("T")

_log = logging.getLogger("headrace")
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interruption:
    """Turns Ctrl-C and SIGTERM into a cancelled task, so that a command can save and close.

    Attributes:
        signal: The first signal that came, if one did.
    """

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None

    @property
    def status(self) -> int:
        """The exit status: 0, or the shell's for the signal."""
        return 128 + self.signal if self.signal else 0

    async def guard(self, work: Coroutine[Any, Any, T], *, patient: bool = False) -> T | None:
        """Run `work` until it ends, or a signal cuts it short. Then return `None`.

        If `patient`, the command's first signal is only recorded.
        """
        loop = asyncio.get_running_loop()
        task = loop.create_task(work)

        def stop(number: int, _: object) -> None:
            if self.signal or not patient:
                loop.call_soon_threadsafe(task.cancel)
            self.signal = self.signal or signal.Signals(number)

        # Set for each piece of work, because starting Ray replaces the SIGTERM handler.
        before = {number: signal.signal(number, stop) for number in _SIGNALS}
        try:
            return await task
        except asyncio.CancelledError:
            if self.signal is None:
                raise
            return None
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def print_result(result: Result, *, as_json: bool) -> None:
    """Print one JSON object, or a line for each entry."""
    if as_json:
        print(json_line(result), end="", flush=True)
        return
    width = max(map(len, result))
    for name, value in result.items():
        if value is not None:
            text = rounded(value) if isinstance(value, float) else value
            print(f"{name:{width}}  {text}", flush=True)


def json_line(values: Result) -> str:
    """JSON has no NaN or infinity, so they become null."""
    return json.dumps(json.loads(json.dumps(values), parse_constant=lambda _: None)) + "\n"


def rounded(value: float | None) -> str:
    """A figure for people to read."""
    if value is None:
        return "-"
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.2f}"


def note(message: str) -> None:
    """Tell the user something, as plain text on standard error."""
    print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def stdout_to_stderr(active: bool) -> Iterator[None]:
    """Keep what envs, C libraries and child processes print out of the JSON."""
    if not active:
        yield
        return
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


class _Notes(logging.Handler):
    """Looks standard error up for each record, because the live view replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        verbose = _log.isEnabledFor(logging.INFO)
        note(self.format(record) if verbose else record.getMessage())  # With its traceback, or not.


@contextlib.contextmanager
def log_to_stderr(verbose: bool) -> Iterator[None]:
    """Show Headrace's warnings, or its whole log."""
    handler, level = _Notes(), _log.level
    _log.addHandler(handler)
    _log.setLevel(logging.INFO if verbose else logging.WARNING)
    try:
        yield
    finally:
        _log.setLevel(level)
        _log.removeHandler(handler)
