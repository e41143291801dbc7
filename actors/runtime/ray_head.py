"""Starting a private cluster with only the processes that it needs. It runs in `cluster_host.py`.

This sets what `ray.init` has no option for, through Ray's private names. `test_ray_connection.py`
fails if they change.
"""

import functools
import os
import select
import shlex
import socket
import subprocess
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from headrace.actors.runtime import fork_server

_KNOWN_RAY = "2.61."  # Its raylet is known to do without agents. Other releases get theirs.


@dataclass(frozen=True)
class Head:
    """How to start a cluster.

    Attributes:
        options: Those of `ray.init`.
        home: The user's, which the workers get.
        modules: What the fork server is to import first.
    """

    options: Mapping[str, Any]
    forwards_logs: bool
    home: str
    modules: list[str]


def start(head: Head, folder: Path) -> str:
    """Returns the cluster's address. The process must have no other thread."""
    import ray

    script = Path(ray.__file__).parent / "_private/workers/default_worker.py"
    # Only the head's processes need the quiet home. Workers inherit the raylet's environment; a
    # runtime_env would do too, but makes each import Ray twice.
    with mock.patch.dict(os.environ, HOME=head.home):
        for_raylet = {"HOME": head.home, **fork_server.start(folder, script, head.modules)}
    _adjust(ray, head.forwards_logs, for_raylet)
    watched = head.options["include_dashboard"] is not False
    if ray.__version__.startswith(_KNOWN_RAY) and not watched:
        _do_without_dashboard(ray, keep_agents="_metrics_export_port" in head.options)
    # Ray opens the folder that it is given to all users, so it gets one inside the private one.
    context: Any = ray.init(address="local", _temp_dir=str(folder / "r"), **head.options)
    return str(context.address_info["gcs_address"])


def _adjust(ray: Any, forwards_logs: bool, for_raylet: dict[str, str]) -> None:
    parameter, services = ray._private.parameter, ray._private.services
    # The autoscaler and the log monitor each cost most of a second to start.
    parameter.RayParams = functools.partial(
        parameter.RayParams,
        no_monitor=True,
        include_log_monitor=forwards_logs,
        worker_path=fork_server.__file__,
    )
    services.start_raylet = mock.patch.dict(os.environ, for_raylet)(services.start_raylet)


def _do_without_dashboard(ray: Any, *, keep_agents: bool) -> None:
    """Even with no dashboard, Ray starts its head and two agents, at most of a second each."""
    services, start_process = ray._private.services, ray._private.services.start_ray_process

    def start_without_agents(command: list[str], kind: str, **options: Any) -> Any:
        if kind == "raylet":
            _stand_in_for_agents(ray._raylet, dict(flag.partition("=")[::2] for flag in command))
            command = [*command, "--dashboard_agent_command= ", "--runtime_env_agent_command= "]
        return start_process(command, kind, **options)

    services.start_api_server = lambda *args, **options: ("", None)
    if not keep_agents:
        services.start_ray_process = start_without_agents


def _stand_in_for_agents(raylet: Any, flags: Mapping[str, str]) -> None:
    """Give the raylet their ports. The one for a `runtime_env` starts when it is first called."""
    listener = socket.create_server((flags["--node_ip_address"], 0))
    environment = {**os.environ, "RAY_RAYLET_PID": str(os.getpid())}  # It watches its parent.
    port, unused = listener.getsockname()[1], -1
    for name, number in {
        raylet.METRICS_AGENT_PORT_NAME: unused,
        raylet.METRICS_EXPORT_PORT_NAME: unused,
        raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME: unused,
        raylet.RUNTIME_ENV_AGENT_PORT_NAME: port,
    }.items():
        raylet.persist_port(flags["--session_dir"], flags["--node_id"], name, number)

    def start_when_called() -> None:
        with listener:  # The raylet then tries again, until the agent has the port.
            select.select([listener], [], [])
        agent = shlex.split(flags["--runtime_env_agent_command"])
        subprocess.call([*agent, f"--runtime-env-agent-port={port}"], env=environment)

    threading.Thread(target=start_when_called, daemon=True).start()
