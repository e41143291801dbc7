"""Ray clusters of several nodes on this machine, which contact nothing outside it."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from headrace.actors.runtime import ray_connection
from perf.isolation import isolated_ray

_NODE = {"num_cpus": 1, "object_store_memory": 200 << 20}
_STEPS = "initialization setup head_setup worker_setup head_start_ray worker_start_ray"


def add_second_node(nodes):
    nodes.add_node(**_NODE, resources={"second": 100})


@contextlib.contextmanager
def two_nodes():
    """Yields a `ray.cluster_utils.Cluster`, with this process connected to its head.

    The nodes have the resources "first" and "second".
    """
    with isolated_ray() as environment, ray_connection.settings(environment):
        import ray
        from ray.cluster_utils import Cluster

        head = {"include_dashboard": False, "resources": {"first": 100}}
        # By default a lost node is noticed after some 20 s.
        head["_system_config"] = {"health_check_period_ms": 500}
        head["temp_dir"] = f"{environment['RAY_TMPDIR']}/ray"
        nodes = Cluster(initialize_head=True, head_node_args=_NODE | head)
        try:
            add_second_node(nodes)
            ray.init(address=nodes.address, log_to_driver=False, logging_level="ERROR")
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


@contextlib.contextmanager
def ray_start(environment, *options):
    """Runs `ray start --head` on loopback, and ends all its processes on the way out.

    Ray's `AutoscalingCluster` would instead end every Ray process on the machine.
    """
    fixed = (
        "start --head --block --node-ip-address=127.0.0.1 --min-worker-port=0 --max-worker-port=0 "
        "--dashboard-agent-listen-port=0 --object-store-memory=100000000"
    )
    command = [sys.executable, "-m", "ray.scripts.scripts", *fixed.split(), *options]
    inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    address_file = Path(environment["RAY_TMPDIR"], "ray", "ray_current_cluster")
    with psutil.Popen(command, env=inherited | environment, stdout=subprocess.DEVNULL) as head:
        try:
            while not (address_file.exists() and address_file.read_text()):
                assert head.poll() is None, "ray start failed."
                time.sleep(0.1)
            yield address_file.read_text()
        finally:
            _kill([head, *head.children(recursive=True)])


def _kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


def kill_node(pid):
    """End the node of this actor at once, as a spot machine vanishes."""
    raylet = next(each for each in psutil.Process(pid).parents() if each.name() == "raylet")
    _kill([raylet, *raylet.children(recursive=True)])


@contextlib.contextmanager
def autoscaling(*, version, workers, idle_seconds):
    """A head with Ray's own autoscaler, on its fake provider. This process is connected to it.

    The head has 1 of the resource "seat". Each worker has 1 too, and 1 of "shelf".
    """
    address, head_id = f"127.0.0.1:{free_port()}", "f" * 51 + "00000"
    resources = {"CPU": 1, "seat": 1, "shelf": 1, "object_store_memory": 100_000_000}
    config = {
        "cluster_name": "fake",
        "max_workers": workers,
        "idle_timeout_minutes": idle_seconds / 60,
        "provider": {
            # Ray's wheel lacks the file of defaults that the type "fake_multinode" reads.
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": address,
            "head_node_id": head_id,
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        **{name: {} for name in ("auth", "docker", "file_mounts")},
        **{f"{step}_commands": [] for step in _STEPS.split()},
        "cluster_synced_files": [],
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"seat": 1}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": resources, "node_config": {}, "max_workers": workers},
        },
    }
    health = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 1000}
    with isolated_ray() as environment, ray_connection.settings(environment):
        import ray

        (file := Path(environment["HOME"], "cluster.json")).write_text(json.dumps(config))
        own = {
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": str(int(version == 2)),
            "RAY_CLOUD_INSTANCE_ID": head_id,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head_id,
        }
        options = [
            f"--port={address.partition(':')[2]}",
            f"--autoscaling-config={file}",
            f"--system-config={json.dumps(health)}",
            '--resources={"seat": 1}',
            "--num-cpus=0",
            "--include-dashboard=false",
        ]
        with ray_start(environment | own, *options):
            ray.init(address=address, log_to_driver=False, logging_level="ERROR")
            try:
                yield
            finally:
                ray.shutdown()
