"""This process's one connection to Ray, shared by every buffer and pipeline in it."""

import contextlib
import ctypes
import logging
import os
import random
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from headrace.actors.runtime import cluster, fork_server, ray_private
from headrace.storage.errors import OptionError, WorkerError

# Options of ray.init that concern the connecting program rather than the cluster.
_JOB_OPTIONS = {
    "configure_logging",
    "job_config",
    "log_to_driver",
    "logging_config",
    "logging_format",
    "logging_level",
    "namespace",
    "runtime_env",
}


class _Connection:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.undo = contextlib.ExitStack()
        self.access: cluster.ClusterAccess | None = None
        self.address: str | None = None
        self.modules: list[str] = []  # For the workers of a cluster that is about to start.
        self.early: cluster.Cluster | None = None
        self.inherited = False


_connection = _Connection()
_libc = ctypes.CDLL(None)


def connected() -> bool:
    return "ray" in sys.modules and bool(getattr(sys.modules["ray"], "is_initialized", bool)())


def inherited() -> bool:
    """Whether this is a fork of a process that used Ray. It has Ray's state but not its threads."""
    return _connection.inherited


def usable() -> bool:
    """Whether this process is connected. Raises if the connection is its parent's."""
    if _connection.inherited:
        raise OptionError(
            "This process was forked from one that has connected to Ray, and Ray doesn't survive a "
            "fork. Start it with multiprocessing's 'spawn' method and call hr.connect(name) in it, "
            "or give it a buffer or pipeline of its own with runtime=hr.Inline()."
        )
    return connected()


def _forked() -> None:
    used = ray_private.was_connected() or connected()
    _connection.inherited = used or _connection.lock.locked()
    _connection.lock = threading.Lock()
    if connected():
        ray_private.disown_connection()


os.register_at_fork(after_in_child=_forked)


def private_cluster() -> cluster.ClusterAccess | None:
    """The cluster that this process is connected to, if Headrace started it."""
    return _connection.access


def preload(modules: list[str]) -> None:
    """Have a private cluster import these once for all its workers, now or when it starts."""
    _connection.modules = [*dict.fromkeys(_connection.modules + modules)]
    if access := _connection.access:
        fork_server.preload(access.folder, modules)


@contextlib.contextmanager
def start_early(address: str | None, modules: list[str]) -> Iterator[None]:
    """If `acquire(address, {})` will start a private cluster, start it now, without waiting."""
    if address == "local" or not (address or users_cluster()):
        _connection.early = cluster.Cluster({}, modules, forwards_logs=False)
    try:
        yield
    finally:
        if unused := _take_early():
            unused.stop()


def _take_early() -> cluster.Cluster | None:
    early, _connection.early = _connection.early, None
    return early


def acquire(address: str | None, options: Mapping[str, Any]) -> None:
    with _connection.lock:
        if not usable():
            with contextlib.ExitStack() as undo:
                _connect(address, options, undo)
                _connection.undo = undo.pop_all()
        elif _connection.address and not _names_this_cluster(address):
            raise OptionError(
                f"address={address!r} can't be joined: this process is connected to "
                f"{_connection.address}, and Ray allows one cluster a process."
            )
        _connection.users += 1


def _names_this_cluster(address: str | None) -> bool:
    private = address == "local" and _connection.access is not None
    return private or address in (None, "auto", _connection.address)


def release() -> None:
    with _connection.lock:
        _connection.users -= 1
        if not (_connection.users or _connection.inherited):
            _connection.access = _connection.address = None
            _connection.modules = []
            _connection.undo.close()


def users_cluster() -> str | None:
    """The address of a cluster that the user started, from RAY_ADDRESS or `ray start`."""
    if address := os.environ.get("RAY_ADDRESS"):
        return None if address == "local" else address
    root = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    with contextlib.suppress(OSError, UnicodeDecodeError):
        address = Path(root, "ray", "ray_current_cluster").read_text().strip()
        # The file outlives a killed cluster, and by now its address may be a stranger's.
        if _has_a_node_here(address) and cluster.listening(address):
            return address
    return None


def _has_a_node_here(address: str) -> bool:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.name() == "raylet" and f"--gcs-address={address}" in process.cmdline():
                return True
    return False


def _unusable(address: str) -> str | None:
    """Why no cluster can be joined there. Ray would retry for many minutes before it said so."""
    if address == "auto":
        return None
    if "://" in address:
        return (
            f"address={address!r} is a Ray Client address. Headrace shares memory with its "
            "actors, so run the program on a node of the cluster and pass HOST:PORT."
        )
    if not cluster.listening(address):
        return f"No Ray cluster answers at address={address!r}. It must be HOST:PORT."
    encrypted = os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true")
    if not encrypted and not cluster.speaks_grpc(address):
        return (
            f"What listens at address={address!r} doesn't answer as Ray does. Use the port that "
            "`ray start` prints, by default 6379, and set RAY_USE_TLS=1 if the cluster has it."
        )
    return None


def _connect(address: str | None, options: Mapping[str, Any], undo: contextlib.ExitStack) -> None:
    source = "RAY_ADDRESS" if os.environ.get("RAY_ADDRESS") else "`ray start`"
    hint = "" if address else f" The address is from {source}; pass 'local' for a private cluster."
    address = None if address == "local" else address or users_cluster()
    job = {"log_to_driver": False, "logging_level": logging.ERROR, **options}
    if address is None:
        own = {key: value for key, value in options.items() if key not in _JOB_OPTIONS}
        started = (None if options else _take_early()) or cluster.Cluster(
            own, _connection.modules, forwards_logs=bool(job["log_to_driver"])
        )
        undo.callback(started.stop)
        undo.enter_context(settings(started.environment))  # It imports Ray meanwhile.
        access: cluster.ClusterAccess | None = started.wait()
        job = {key: value for key, value in job.items() if key in _JOB_OPTIONS}
    elif problem := _unusable(address):
        raise OptionError(problem + hint)
    else:
        access = next((found for found in cluster.running() if found.address == address), None)
        if access is not None:
            undo.enter_context(settings(access.environment))
    address, ray = access.address if access else address, import_ray()
    try:
        with _undisturbed():
            ray.init(address=address, **job)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise WorkerError(f"Could not connect to Ray at {address}.{hint}\n{error}") from error
    if not job["log_to_driver"]:
        ray_private.print_deaths(False)
        undo.callback(ray_private.print_deaths, True)
    undo.callback(_undisturbed()(ray.shutdown))  # It runs first, as it prints repeated deaths.
    _connection.access, _connection.address = access, address
    preload(_connection.modules)


def import_ray() -> Any:
    with _undisturbed():
        import ray
    return ray


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Put back what importing or connecting to Ray changes in the caller's process."""
    state, hook, factory = random.getstate(), sys.excepthook, logging.getLogRecordFactory()
    # Ray's C++ sets a handler too, from any thread, and the signal module can't see or undo that.
    sigaction, action = _libc.sigaction, ctypes.create_string_buffer(256)
    handler = signal.getsignal(signal.SIGTERM)
    sigaction(signal.SIGTERM, None, action)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
        sigaction(signal.SIGTERM, action, None)
        random.setstate(state)
        sys.excepthook = hook
        logging.setLogRecordFactory(factory)


@contextlib.contextmanager
def settings(environment: Mapping[str, str]) -> Iterator[None]:
    """Give Ray these environment variables, even if it has been imported."""
    if "ray" in sys.modules and not ray_private.tested_ray():
        raise OptionError(
            f"Ray {sys.modules['ray'].__version__} has already read its settings in this process, "
            "so it can't keep to a private cluster's loopback and token. Join a cluster from "
            f"`ray start`, or install ray=={ray_private.TESTED[-1]}*."
        )
    before = {name: os.environ.get(name) for name in environment}
    os.environ.update(environment)
    try:
        import_ray()
        ray_private.reload_settings()
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if not sys.is_finalizing():
            ray_private.reload_settings()
