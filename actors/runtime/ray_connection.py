"""This process's one connection to Ray, shared by every buffer and pipeline in it.

This is the one module that uses Ray's private names, but for `ray_head.py`. Ray reads its
loopback and token settings once, so `_reload_settings` makes a process that has already imported it
read them again. `tests/actors/runtime/test_ray_connection.py` fails if those names change.
"""

import atexit
import contextlib
import ctypes
import json
import logging
import math
import os
import random
import re
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from headrace.actors.runtime import cluster, fork_server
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
        self.access: cluster.Access | None = None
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
    worker = sys.modules.get("ray._private.worker")
    # gRPC's state outlasts a connection, and would hang the child's next one.
    was_connected = hasattr(getattr(worker, "global_worker", None), "listener_thread")
    _connection.inherited = was_connected or connected() or _connection.lock.locked()
    _connection.lock = threading.Lock()
    if worker and connected():
        # At exit, Ray's hooks would end the parent's connection, and its destructors would crash.
        ray = sys.modules["ray"]
        atexit.unregister(ray.shutdown)
        kept = worker.global_worker, worker._global_node, ray._private.state.state
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
        _libc.on_exit(_libc._exit, None)


os.register_at_fork(after_in_child=_forked)


def private_cluster() -> cluster.Access | None:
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
        import_ray()
        access: cluster.Access | None = started.wait()
        job = {key: value for key, value in job.items() if key in _JOB_OPTIONS}
    elif problem := _unusable(address):
        raise OptionError(problem + hint)
    else:
        access = next((found for found in cluster.running() if found.address == address), None)
    ray = import_ray()
    if access is not None:
        address = access.address
        undo.enter_context(settings(access.environment))
    try:
        with _undisturbed():
            ray.init(address=address, **job)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise WorkerError(f"Could not connect to Ray at {address}.{hint}\n{error}") from error
    if not job["log_to_driver"]:  # Ray would still print each actor's death on standard output.
        ray._private.worker._worker_logs_enabled = False
        undo.callback(setattr, ray._private.worker, "_worker_logs_enabled", True)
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
    before = {name: os.environ.get(name) for name in environment}
    os.environ.update(environment)
    ray = import_ray()
    try:
        _reload_settings(ray)
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if not sys.is_finalizing():
            _reload_settings(ray)


def _reload_settings(ray: Any) -> None:
    constants = ray._private.ray_constants
    constants.ENABLE_RAY_CLUSTER = constants.env_bool(constants.ENABLE_RAY_CLUSTERS_ENV_VAR, True)
    constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = constants.env_bool(cluster.UV_HOOK, True)
    ray._raylet.Config.initialize("")
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()


def free_on_nodes() -> list[dict[str, float]]:
    """The resources that nothing has reserved, on each live node."""
    return list(import_ray()._private.state.state.available_resources_per_node().values())


def queued(demand: Mapping[str, float]) -> int:
    """How many actors wait for just these resources. One that is slow to start doesn't."""
    ray = import_ray()
    from ray.core.generated.gcs_pb2 import ResourceUsageBatchData  # type: ignore[attr-defined]

    usage = ray._private.state.state._connect_and_get_accessor().get_all_resource_usage()
    load = ResourceUsageBatchData.FromString(usage).resource_load_by_shape
    return sum(
        waiting.num_ready_requests_queued + waiting.num_infeasible_requests_queued
        for waiting in load.resource_demands
        if all(math.isclose(waiting.shape.get(k, 0), n, rel_tol=1e-3) for k, n in demand.items())
    )


def autoscales() -> bool:
    """Whether the cluster has an autoscaler that can add nodes.

    Every `ray start --head` runs one, but with no provider it only serves `ray status`. Version 1
    then makes up a node type for each node, and version 2 has no machine's id for the head.
    """
    client = import_ray()._private.worker.global_worker.gcs_client
    from ray.autoscaler.v2 import sdk, utils

    if utils.is_autoscaler_v2(fetch_from_server=True, gcs_client=client):
        nodes = sdk.get_cluster_resource_state(client).node_states
        return any(node.instance_id for node in nodes if utils.is_head_node(node))
    status = json.loads(client.internal_kv_get(b"__autoscaling_status", None) or "{}")
    types = status.get("autoscaler_report", {}).get("active_nodes", ())
    return any(not re.fullmatch("node_[0-9a-f]+", name) for name in types)


def monitored_margin(total: int) -> int:
    """The bytes of a node's `total` that must stay free, or Ray's memory monitor kills workers.

    Call it in a worker, which has the environment that its node was started with.
    """
    given = import_ray()._private.state.state.get_system_config()

    def setting(name: str, default: float) -> float:
        return float(given.get(name, os.environ.get(f"RAY_{name}", default)))

    if not setting("memory_monitor_refresh_ms", 250):
        return 0
    margin, least = (
        total * (1 - setting("memory_usage_threshold", 0.95)),
        setting("min_memory_free_bytes", -1),
    )
    return int(margin if least < 0 else min(margin, least))
