"""Starting a private Ray cluster, and finding those that this user's other programs started.

Such a cluster listens on loopback, asks for a token, and contacts nothing outside. Its folder,
which only its user can read, holds its address, its token and the names that it serves.

A helper process runs the cluster, and ends all of it when the driver goes. Ray started in the
driver would block it for seconds, die with the thread that started it, and leave its agents behind
for a minute after a SIGKILL.
"""

import contextlib
import ctypes
import gc
import hashlib
import json
import os
import pickle
import secrets
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from headrace.actors.runtime import fork_server, ray_private
from headrace.storage.errors import WorkerError
from headrace.storage.shm.machine import usable_cpus

# Without the first, Ray replaces 127.0.0.1 with the address of its route to a public server.
# Despite its name it works on Linux.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
# With this program's path, so that the workers' modules are the very ones that it has.
_HELPER = "import sys; sys.path = {path!a}; import {module} as m; m.run_helper()"
_PR_SET_CHILD_SUBREAPER = 36
_START_TIMEOUT = 120.0
_REPLY_TIMEOUT = 20.0
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


def private_environment(folder: Path) -> dict[str, str]:
    """The variables for a new cluster: loopback, a new token, and a home made in `folder`."""
    home = folder / "home"
    home.mkdir(exist_ok=True)
    # Without this file in its home, Ray asks cloud metadata addresses.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {**ClusterAccess(folder, "", secrets.token_hex(32)).environment, "HOME": str(home)}


def _root() -> Path:
    """Ray puts sockets under the cluster's folder, and a socket's path has 107 bytes at most."""
    root = tempfile.gettempdir()
    return Path(root if len(os.fsencode(root)) <= 20 else "/tmp")


def _dial(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    return socket.create_connection((host.strip("[]"), int(port)), timeout=3)


def listening(address: str) -> bool:
    try:
        _dial(address).close()
    except (OSError, ValueError):
        return False
    return True


def speaks_grpc(address: str) -> bool:
    """Whether the server opens as HTTP/2 requires: with a frame of settings, type 4."""
    try:
        with _dial(address) as connection, connection.makefile("rb") as reply:
            connection.settimeout(_REPLY_TIMEOUT)
            connection.sendall(_HTTP2_PREFACE)
            return reply.read(4)[3:] == b"\x04"
    except OSError:
        return False


@dataclass(frozen=True)
class ClusterAccess:
    """How to join a private cluster."""

    folder: Path
    address: str
    token: str

    @classmethod
    def read(cls, folder: Path) -> "ClusterAccess":
        return cls(folder, **json.loads((folder / "access.json").read_text()))

    @property
    def environment(self) -> dict[str, str]:
        return {
            **LOOPBACK,
            ray_private.UV_HOOK: "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
        }

    def marker(self, name: str) -> Path:
        """The file that says that `name` is served here. A name may hold any text."""
        return self.folder / f"name-{hashlib.sha256(name.encode(errors='replace')).hexdigest()}"


def running() -> Iterator[ClusterAccess]:
    """This user's private clusters on this machine."""
    for folder in sorted(_root().glob("headrace-*")):
        with contextlib.suppress(OSError, ValueError, TypeError):
            status = folder.lstat()
            if status.st_uid == os.getuid() and not status.st_mode & 0o077:
                access = ClusterAccess.read(folder)
                if listening(access.address):
                    yield access


class Cluster:
    """A private cluster. It starts now, and ends with `stop` or with this process.

    Its workers begin with `modules` imported. `environment` is what a driver needs to join it.
    """

    def __init__(
        self, options: Mapping[str, Any], modules: list[str], *, forwards_logs: bool
    ) -> None:
        options = {"include_dashboard": False, "num_cpus": usable_cpus(), **options}
        message = pickle.dumps((options, modules, str(Path.home()), forwards_logs))
        self._folder = Path(tempfile.mkdtemp(prefix="headrace-", dir=_root()))
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by stop())
        private = private_environment(self._folder)
        self.environment = {name: value for name, value in private.items() if name != "HOME"}
        environment = {
            **os.environ,
            **private,
            # The user's own site-packages would move with HOME.
            "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
            # Ray counts shared rings once for each actor that maps them, and would kill those.
            "RAY_memory_monitor_refresh_ms": "0",
            # At Ray's 15, any busy program starves the actors, also while one holds a lock.
            "RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112
            # It keeps dead actors' log files open until it has this many, by default 200.
            "RAY_LOG_MONITOR_MAX_OPEN_FILES": "16",
            # Its control store keeps a record of each dead actor and worker, by default 100,000.
            "RAY_maximum_gcs_destroyed_actor_cached_count": "100",
            "RAY_maximum_gcs_dead_worker_cached_count": "100",
            # A fork is quick, so none is made before it is needed.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }
        program = _HELPER.format(
            path=[os.path.abspath(entry) for entry in sys.path], module=__name__
        )
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", program, self._folder, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=environment,
            start_new_session=True,  # Ctrl-C must reach the driver only, which closes the envs.
        )
        assert self._process.stdin is not None
        self._process.stdin.write(message)
        self._process.stdin.flush()

    def wait(self) -> ClusterAccess:
        deadline = time.monotonic() + _START_TIMEOUT
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(FileNotFoundError):
                return ClusterAccess.read(self._folder)
            time.sleep(0.02)
        self._log.seek(0)
        raise WorkerError(
            f"Ray did not start.\n\n{self._log.read().decode(errors='replace')[-4000:]}"
        )

    def stop(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(b"\n")
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        self._log.close()


def run_helper() -> None:
    """The helper process. Its arguments are the cluster's folder and the driver's pid.

    The driver holds the other end of its standard input, and sends the settings through that.
    """
    folder, driver = Path(sys.argv[1]), int(sys.argv[2])
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans stay within reach.
    try:
        _start_head(folder, *pickle.load(sys.stdin.buffer))
        # A child that the driver forked keeps the pipe open, so the parent is watched too.
        while os.getppid() == driver and not select.select([sys.stdin], [], [], 1.0)[0]:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(-1, os.WNOHANG)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        sys.stderr.flush()
    _end_descendants()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _start_head(
    folder: Path, options: dict[str, Any], modules: list[str], home: str, forwards_logs: bool
) -> None:
    gc.disable()  # It would slow Ray's import by a fifth.
    import ray

    if ray_private.tested_ray():
        fork_server.start(folder, home, modules)
    dashboard = options["include_dashboard"] is not False
    ray_private.trim_head(fork_server.__file__, dashboard=dashboard, forwards_logs=forwards_logs)
    # Ray opens the folder that it is given to all users, so it gets one inside the private one.
    context: Any = ray.init(address="local", _temp_dir=str(folder / "r"), **options)
    gc.freeze()
    gc.enable()
    access = {"address": context.address_info["gcs_address"], "token": os.environ["RAY_AUTH_TOKEN"]}
    partial = folder / "access.partial"
    partial.touch(0o600)
    partial.write_text(json.dumps(access))
    partial.rename(folder / "access.json")


def _end_descendants() -> None:
    while children := psutil.Process().children(recursive=True):
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        psutil.wait_procs(children, timeout=5)
