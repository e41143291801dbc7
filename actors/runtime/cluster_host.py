"""The process that runs an embedded Ray cluster, and ends all of it when the driver goes.

Ray started in the driver would block it for seconds, die with the thread that started it, and
leave its agents behind for a minute after a SIGKILL. The arguments of `main` are the
cluster's folder and the driver's pid. The driver holds the other end of standard input.
"""

import contextlib
import ctypes
import gc
import json
import os
import pickle
import select
import shutil
import sys
from pathlib import Path

import psutil

from headrace.actors.runtime import ray_head

_PR_SET_CHILD_SUBREAPER = 36


def _serve(folder: Path, driver: int) -> None:
    gc.disable()  # It would slow Ray's import by a fifth.
    address = ray_head.start(pickle.load(sys.stdin.buffer), folder)
    gc.freeze()
    gc.enable()
    partial = folder / "access.partial"
    partial.touch(0o600)
    partial.write_text(json.dumps({"address": address, "token": os.environ["RAY_AUTH_TOKEN"]}))
    partial.rename(folder / "access.json")
    # A child that the driver forked keeps the pipe open, so the parent is watched too.
    while os.getppid() == driver and not select.select([sys.stdin], [], [], 1.0)[0]:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)


def _end_descendants() -> None:
    while children := psutil.Process().children(recursive=True):
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        psutil.wait_procs(children, timeout=5)


def main() -> None:
    folder, driver = Path(sys.argv[1]), int(sys.argv[2])
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans stay within reach.
    try:
        _serve(folder, driver)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        sys.stderr.flush()
    _end_descendants()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)
