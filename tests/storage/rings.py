"""Rings with no actor around them, and a writer that kills itself at a chosen line.

It imports no PyTorch, so the process starts quickly.
"""

import contextlib
import itertools
import os
import pickle
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np

from headrace.storage import allocation
from headrace.storage.checkpoint.archive import ArchiveWriter
from headrace.storage.ring.column import Write, WriteId
from headrace.storage.ring.layout import Layout, Spec
from headrace.storage.ring.priorities import Priorities
from headrace.storage.ring.queue import Claim
from headrace.storage.ring.rows import Rows
from headrace.storage.sample.request import Request
from headrace.storage.sample.samplers import Prioritized, Uniform
from headrace.storage.sample.windows import Padded, Window
from headrace.storage.schema import Field
from headrace.storage.table import Table

SEEN, NEXT, WIDE = ("observation",), ("next", "observation"), ("wide",)
SCHEMA = {SEEN: Field((), "int64"), NEXT: Field((), "int64"), WIDE: Field((100,), "int64")}


def new_ring(capacity, **options):
    spec = Spec(capacity, **options)
    allocation.prepare_kernels(spec, "write", "read")
    return allocation.create_rings(Layout(spec, SCHEMA), {0: 0})[0]


def counting(first, end, after=-1, position=None):
    """A write of one chain's steps, which follow the row with the serial `after`."""
    count = np.arange(first, end)
    arrays = {SEEN: count, NEXT: count + 1, WIDE: count[:, None].repeat(100, 1)}
    zeros, id = np.zeros(len(count), np.int64), position and WriteId(7, position)
    rows, last = Rows.of(arrays, SCHEMA), np.array([after])
    return Write(rows, count - first, zeros.astype(np.uint8), zeros, last, None, id)


def table_of(ring):
    sampler = Uniform() if ring.layout.spec.alpha is None else Prioritized()
    return Table(ring.layout, {0: ring}, sampler, random.Random(0))


def request_for(ring, window):
    (request := Request(window)).fit(ring.layout)
    return request


def draw(ring, count, window=Window(), device=None):  # noqa: B008
    return table_of(ring).sample(request_for(ring, window), count, device)


def steps_in(ring):
    """The steps that sampling finds. Each must be whole, and lead only to the step after it."""
    items = draw(ring, 50 * ring.capacity, Padded(2))
    if items is None:
        return []
    leaves = items.on_host().leaves
    seen, real = leaves[SEEN], leaves["collector", "mask"]
    assert (leaves[NEXT] == seen + 1)[real].all()
    assert (leaves[WIDE] == seen[..., None]).all()
    assert (seen[:, 1] == seen[:, 0] + 1)[real[:, 1]].all()
    return np.unique(seen[:, 0]).tolist()


def read_and_write(layout, handle, pipe):
    allocation.prepare_kernels(layout.spec, "write", "read")
    ring = allocation.open_ring(layout, 0, handle)
    pipe.send((str(ring.fixed.memory.device), steps_in(ring)))
    ring.write(counting(8, 11, after=7))


def write_on(layout, handle):
    ring = allocation.open_ring(layout, 0, handle)
    return lambda: ring.write(counting(8, 11, after=7, position=2))


def update_on(layout, handle):
    ring = allocation.open_ring(layout, 0, handle)
    return lambda: Priorities.of(ring).set_masses(np.arange(0, 80, 9), np.full(9, 3.0))


def restate(ring, serials, by):
    """Rewrite every key of the rows that `counting` wrote, as if it had begun `by` steps on."""
    steps = np.array(serials) + by
    arrays = {SEEN: steps, NEXT: steps + 1, WIDE: steps[:, None].repeat(100, 1)}
    ring.rewrite(np.array(serials), Rows.of(arrays, SCHEMA))


def rewrite_on(layout, handle):
    ring = allocation.open_ring(layout, 0, handle)
    return lambda: restate(ring, [1, 2, 5], 100)


def lock_on(layout, handle):
    ring = allocation.open_ring(layout, 0, handle)
    return ring.lock


def take(ring, count, token, window=Window(), own=True):  # noqa: B008
    """The steps that a queue hands out under this token. The claim stays open."""
    claim = Claim(token, count, flush=True, own=own)
    items = table_of(ring).take(request_for(ring, window), claim, None)
    if items is None:
        return []
    seen, real = items.leaves[SEEN].ravel(), items.claimed.ravel() >= 0
    return seen[real].tolist()


def take_on(layout, handle, read, own):
    ring = allocation.open_ring(layout, 0, handle)

    def work():
        take(ring, 1, 7, Padded(3), own)
        table_of(ring).settle(7, read)

    return work


def save_to(path):
    def save():
        archive = ArchiveWriter(path)
        archive.commit({"rows": archive.add(np.arange(5, 9))})

    return save


def _run_until(line, files, work):
    lines = itertools.count(1)

    def trace(frame, event, argument):
        if event == "line" and next(lines) == line:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace if Path(frame.f_code.co_filename).name in files else None

    sys.settrace(trace)
    work()


def _serve():
    """Fork a victim for each job. This process has one thread, which the tests' has not."""
    allocation.prepare_kernels(
        Spec(1, alpha=1.0, compact=True, queue=True), "write", "read", "heap"
    )
    while job := pickle.load(sys.stdin.buffer):
        line, files, name, arguments = job
        if not (pid := os.fork()):
            try:
                _run_until(line, files, globals()[name](*arguments))
                os._exit(0)
            finally:
                os._exit(1)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


@contextlib.contextmanager
def victims():
    """Yields `killed(line, files, job, *arguments)`, which is False if the job got to its end."""
    command, root = [sys.executable, "-m", __name__], Path(__file__).parents[2]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=root) as host:

        def send(job):
            pickle.dump(job, host.stdin)
            host.stdin.flush()

        def killed(line, files, job, *arguments):
            send((line, files, job.__name__, arguments))
            status = int(host.stdout.readline())
            assert status in (0, -signal.SIGKILL)
            return status != 0

        try:
            yield killed
        finally:
            send(None)


if __name__ == "__main__":
    _serve()
