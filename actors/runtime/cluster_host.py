"""The process that runs an embedded Ray cluster, and ends all of it when the driver goes.

Ray started in the driver would block it for seconds, die with the thread that started it, and
leave its agents behind for a minute after a SIGKILL. This file is run as a script, with the
cluster's folder and the driver's pid. The driver holds the other end of standard input.
"""

import contextlib
import ctypes
import functools
import json
import os
import pickle
import select
import shutil
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def _adjust(ray: Any, forwards_logs: bool, home: str) -> None:
    """Set what `ray.init` has no option for. `test_ray_connection.py` checks it."""
    # The autoscaler and the log monitor each cost most of a second to start.
    parameter, services = ray._private.parameter, ray._private.services
    parameter.RayParams = functools.partial(
        parameter.RayParams, no_monitor=True, include_log_monitor=forwards_logs
    )
    start_raylet = services.start_raylet

    # Only the head's processes need the quiet home. Workers inherit the raylet's environment; a
    # runtime_env would do too, but makes each import Ray twice.
    def start_at_home(*args: Any, **options: Any) -> Any:
        with mock.patch.dict(os.environ, HOME=home):
            return start_raylet(*args, **options)

    services.start_raylet = start_at_home


def _serve(folder: Path, driver: int) -> None:
    options, forwards_logs, home = pickle.load(sys.stdin.buffer)
    import ray

    _adjust(ray, forwards_logs, home)
    # Ray opens the folder that it is given to all users, so it gets one inside the private one.
    context: Any = ray.init(address="local", _temp_dir=str(folder / "r"), **options)
    address = context.address_info["gcs_address"]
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


if __name__ == "__main__":
    main()
