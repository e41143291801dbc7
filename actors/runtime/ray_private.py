"""Every use of Ray's private names, which are touched only on the releases in `TESTED`.

On any other release, each function here does nothing, or gives a plain default. Headrace then
starts more slowly, steps envs off the main thread, and can't say why Ray has no room for an actor.
The tests in `tests/actors/runtime/` fail if one of these names changes.
"""

import atexit
import ctypes
import functools
import importlib
import json
import math
import os
import re
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

TESTED = ("2.61.",)

# Under `uv run`, Ray would copy the project and start each worker through uv, which a cluster on
# this machine and this Python doesn't need.
UV_HOOK = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
# Names a function that a worker calls on its main thread, before it takes its first task.
_SETUP_HOOK = "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"
_JOBS_HOOK = "HEADRACE_JOBS_SETUP_HOOK"


def tested_ray() -> Any:
    """The module `ray`, which must have been imported, or None on an untested release."""
    ray = sys.modules["ray"]
    return ray if ray.__version__.startswith(TESTED) else None


def trim_head(launcher: str, *, dashboard: bool, forwards_logs: bool) -> None:
    """Have the next `ray.init` start workers through the script `launcher`, and start less.

    The autoscaler, the log monitor and an unused dashboard each take most of a second to start.
    """
    if ray := tested_ray():
        parameter = ray._private.parameter
        parameter.RayParams = functools.partial(
            parameter.RayParams,
            no_monitor=True,
            include_log_monitor=forwards_logs,
            setup_worker_path=launcher,
        )
        if not dashboard:
            ray._private.services.start_api_server = lambda *args, **options: ("", None)


def reload_settings() -> None:
    """Make Ray read its loopback and token settings again. It reads them once by itself."""
    if ray := tested_ray():
        constants = ray._private.ray_constants
        constants.ENABLE_RAY_CLUSTER = constants.env_bool(
            constants.ENABLE_RAY_CLUSTERS_ENV_VAR, True
        )
        constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = constants.env_bool(UV_HOOK, True)
        ray._raylet.Config.initialize("")
        ray._raylet.AuthenticationTokenLoader.instance().reset_cache()


def print_deaths(enabled: bool) -> None:
    """Even without `log_to_driver`, Ray prints each actor's death on standard output."""
    if ray := tested_ray():
        ray._private.worker._worker_logs_enabled = enabled


def was_connected() -> bool:
    """Whether this process has ever connected. gRPC's state outlasts a connection."""
    ray: Any = sys.modules.get("ray")
    if not hasattr(ray, "init") or not (ray := tested_ray()):  # Its import may be under way.
        return False
    return hasattr(ray._private.worker.global_worker, "listener_thread")


def disown_connection() -> None:
    """At a fork's exit, Ray's hooks would end the parent's connection and then crash."""
    atexit.unregister(sys.modules["ray"].shutdown)
    if ray := tested_ray():
        worker = ray._private.worker
        kept = worker.global_worker, worker._global_node, ray._private.state.state
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)


def setup_variables(hook: Callable[[], None]) -> dict[str, str]:
    """The environment in which a new worker calls `hook`, which may call `take_main_thread`."""
    if not (ray := tested_ray()):
        return {}
    variables = {_SETUP_HOOK: f"{hook.__module__}.{hook.__name__}"}
    if jobs := ray.get_runtime_context().runtime_env.get("env_vars", {}).get(_SETUP_HOOK):
        variables[_JOBS_HOOK] = jobs
    return variables


def take_main_thread(main: Callable[[], None]) -> None:
    """Have this worker's main thread run `main`, and another thread take Ray's tasks.

    Ray binds its task queues to the thread that makes them, so only a setup hook is early enough.
    """
    worker = tested_ray()._private.worker.global_worker
    if jobs := os.environ.pop(_JOBS_HOOK, None):
        hooks = importlib.import_module("ray._private.runtime_env.setup_hook")
        if error := hooks.load_and_execute_setup_hook(jobs):
            raise RuntimeError(error)

    def take_tasks() -> None:
        try:
            worker.core_worker.run_task_loop()
        finally:
            os._exit(0)

    def main_loop() -> None:
        threading.Thread(target=take_tasks, name="ray-tasks", daemon=True).start()
        main()

    worker.main_loop = main_loop


class Room(NamedTuple):
    """What a cluster can offer an actor.

    Attributes:
        free: The resources that nothing has reserved, on each live node.
        queued: How many actors wait for just the same resources. One that is slow to start doesn't.
    """

    free: list[dict[str, float]]
    queued: int
    autoscales: bool


def room_for(demand: Mapping[str, float]) -> Room:
    if not (ray := tested_ray()):
        return Room([], 0, False)
    from ray.core.generated.gcs_pb2 import ResourceUsageBatchData  # type: ignore[attr-defined]

    state = ray._private.state.state
    usage = state._connect_and_get_accessor().get_all_resource_usage()
    load = ResourceUsageBatchData.FromString(usage).resource_load_by_shape
    queued = sum(
        waiting.num_ready_requests_queued + waiting.num_infeasible_requests_queued
        for waiting in load.resource_demands
        if all(math.isclose(waiting.shape.get(k, 0), n, rel_tol=1e-3) for k, n in demand.items())
    )
    return Room(list(state.available_resources_per_node().values()), queued, _autoscales(ray))


def _autoscales(ray: Any) -> bool:
    """Whether the cluster has an autoscaler that can add nodes.

    Every `ray start --head` runs one, but with no provider it only serves `ray status`. Version 1
    then makes up a node type for each node, and version 2 has no machine's id for the head.
    """
    from ray.autoscaler.v2 import sdk, utils

    client = ray._private.worker.global_worker.gcs_client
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
    ray = tested_ray()
    given = ray._private.state.state.get_system_config() if ray else {}

    def setting(name: str, default: float) -> float:
        return float(given.get(name, os.environ.get(f"RAY_{name}", default)))

    if not setting("memory_monitor_refresh_ms", 250):
        return 0
    margin = total * (1 - setting("memory_usage_threshold", 0.95))
    least = setting("min_memory_free_bytes", -1)
    return int(margin if least < 0 else min(margin, least))
