"""A program's exit ends none of Headrace's threads in the middle of its work."""

import subprocess
import sys

import pytest

PROGRAM = """
import threading, time
from headrace.storage.threads import LoopThread, start_thread

begun = threading.Event()

def work(seconds=0.1):
    begun.set()
    time.sleep(seconds)
    print("finished")

{start}
begun.wait()
"""


@pytest.mark.parametrize(
    ("start", "printed"),
    [
        ("start_thread(work)", "finished\n"),
        ("LoopThread('running').loop.call_soon_threadsafe(work)", "finished\n"),
        ("t = LoopThread('ending'); t.loop.call_soon_threadsafe(work); t.stop()", "finished\n"),
        ("start_thread(work, 1_000)", ""),
    ],
)
def test_an_exit_waits_for_work_under_way_but_not_for_ever(start, printed):
    command = [sys.executable, "-c", PROGRAM.format(start=start)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=100, check=True)
    assert (ended.stdout, ended.stderr) == (printed, "")
