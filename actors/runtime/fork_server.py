"""Forking a private cluster's workers from one process, which has done their imports.

A worker would take seconds to import Ray, numba and PyTorch, and hold a copy of each. The server
has one thread, and runs no PyTorch, CUDA or user's code, so a fork is as good as a new process.

The raylet runs this file in place of the script that sets a worker up. It then asks the server for
a fork, and ends. A worker with a user's `runtime_env`, or one that finds no server, starts as Ray
would start it.
"""

import atexit
import contextlib
import ctypes
import gc
import json
import marshal
import os
import pkgutil
import resource
import runpy
import signal
import socket
import sys

FORKABLE = "HEADRACE_FORKABLE"  # Marks a `runtime_env` whose variables no import has read.

_FOLDER, _HOME = "HEADRACE_CLUSTER_FOLDER", "HEADRACE_USERS_HOME"
_CONTEXT = "--serialized-runtime-env-context="
_SOCKET = "fork-server"  # In the cluster's folder, which only its user can enter.
_PR_SET_PDEATHSIG = 1

Worker = tuple[list[str], dict[str, str], tuple[int, int]]
"""Its arguments, its environment, and its limits on open files, which Ray raises for the raylet."""


def start(folder: os.PathLike[str], home: str, modules: list[str]) -> None:
    """Fork the server from this process, which must have no other thread, and start Ray next.

    Workers get the user's `home`. Only Ray's own processes need the one that keeps them quiet.
    """
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(os.path.join(folder, _SOCKET))
        listener.listen(socket.SOMAXCONN)
        if not os.fork():
            try:
                os.environ["HOME"] = home
                _become(*_serve(listener, modules))
            except Exception:
                sys.excepthook(*sys.exc_info())
            finally:  # A worker's exit hooks still run, but none of this process's callers.
                atexit._run_exitfuncs()
                os._exit(0)
    os.environ.update({_FOLDER: os.fspath(folder), _HOME: home})


def preload(folder: os.PathLike[str], modules: list[str]) -> None:
    """Have the server import these before it forks again. This doesn't wait for it."""
    _send(os.fspath(folder), modules, None)


def _send(folder: str, modules: list[str], worker: Worker | None) -> bool:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.path.join(folder, _SOCKET))
        connection.sendall(marshal.dumps((modules, worker)))
        return True
    return False


def _serve(listener: socket.socket, modules: list[str]) -> Worker:
    """Returns only in a fork."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # As Ray sets it for an actor of up to one CPU.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the workers.
    gc.disable()
    worker: Worker | None = None
    with listener:
        while True:
            for module in modules:
                with contextlib.suppress(Exception):  # The worker that needs it will say why.
                    if callable(found := pkgutil.resolve_name(module)):
                        found()
            gc.freeze()  # Or each fork's collections would copy the pages that they all share.
            if worker and not os.fork():
                return worker
            modules, worker = _receive(listener)


def _receive(listener: socket.socket) -> tuple[list[str], Worker | None]:
    with listener.accept()[0] as connection, connection.makefile("rb") as message:
        try:
            modules, worker = marshal.load(message)
        except EOFError:  # Its sender was interrupted or killed.
            return [], None
    return modules, worker


def _become(arguments: list[str], environment: dict[str, str], files: tuple[int, int]) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, files)
    os.setpgid(0, 0)  # The raylet ends a worker together with its group.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    gc.enable()
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # As the raylet does, so that the kernel kills workers before it.
    os.environ.clear()
    os.environ.update(environment)
    for name in {"numpy.random", "torch"} & sys.modules.keys():
        sys.modules[name].seed()
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


def _ask_for_fork() -> None:
    """The arguments are Python's flags, the worker's script, and its flags and the set-up's."""
    folder, os.environ["HOME"] = os.environ.pop(_FOLDER), os.environ.pop(_HOME)
    given = sys.argv[1:]
    script = next(each for each in given if not each.startswith("-"))
    context = next((json.loads(a[len(_CONTEXT) :]) for a in given if a.startswith(_CONTEXT)), None)
    variables = context["env_vars"] if context else {}
    if "--runtime-env-hash=0" in given or FORKABLE in variables:
        flags = given[given.index(script) :]
        flags = [flag for flag in flags if not flag.startswith((_CONTEXT, "--language="))]
        worker = flags, {**os.environ, **variables}, resource.getrlimit(resource.RLIMIT_NOFILE)
        if _send(folder, [], worker):
            return
    if "--language=PYTHON" in given:
        given.insert(0, os.path.join(os.path.dirname(script), "setup_worker.py"))
    os.execv(sys.executable, [sys.executable, *given])


if __name__ == "__main__":
    _ask_for_fork()
