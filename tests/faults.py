"""What the tests of processes and clusters share: waiting, other programs, and auditing rows."""

import asyncio
import contextlib
import functools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import psutil
import torch

import headrace as hr
from tests.envs import Counter, assert_transitions

DEADLINE = 120
EPISODE = 10
counter = functools.partial(Counter, EPISODE)


class Constant(torch.nn.Module):
    """Takes the action that its one weight names, after calling `fault`."""

    def __init__(self, fault=bool):
        super().__init__()
        self.register_buffer("action", torch.zeros((), dtype=torch.int64))
        self.fault = fault

    def forward(self, observation):
        self.fault()
        return self.action.expand(len(observation))


async def until(condition):
    """The first true result of `condition`, which may be async."""
    async with asyncio.timeout(DEADLINE):
        while True:
            result = condition()
            if result := await result if asyncio.iscoroutine(result) else result:
                return result
            await asyncio.sleep(0.02)


async def actor(pipe, role, index=0):
    return next(
        (a for a in (await pipe.stats()).actors if (a.role, a.index) == (role, index)), None
    )


def ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def every_row(buffer, folder):
    """All that a buffer holds, each row once, whatever its sampler."""
    await buffer.save(folder / "rows")
    capacity, sampler = (await buffer.stats()).capacity, hr.WithoutReplacement()
    async with hr.ReplayBuffer(capacity, sampler=sampler, runtime=hr.Inline()) as copy:
        await copy.restore(folder / "rows")
        return await copy.sample((await copy.stats()).size)


def assert_nothing_lost_or_repeated(rows):
    """Each Counter's rows are its steps from the first on, each once."""
    assert_transitions(rows, EPISODE)
    names, episodes, times = rows["observation"].numpy().T
    for name in np.unique(names):
        steps = np.sort((episodes * EPISODE + times)[names == name])
        assert steps.tolist() == list(range(len(steps)))


@contextlib.contextmanager
def program(source, *arguments):
    """Another Python program, in a process group of its own. It is killed on the way out."""
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, "PYTHONUNBUFFERED": "1"},
        cwd=Path(__file__).parents[1],
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def said(process):
    """A program's next line."""
    line = process.stdout.readline()
    assert line, process.stderr.read()
    return line.strip()


def outputs(process, text=""):
    """What a program prints until it ends, less the log lines that a busy machine causes."""
    output, errors = process.communicate(text, DEADLINE)
    return output, "".join(line for line in errors.splitlines(True) if " has waited " not in line)
