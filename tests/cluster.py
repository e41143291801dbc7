"""A Ray cluster of two nodes on this machine, which contacts nothing outside it."""

import contextlib

from headrace.actors.runtime import ray_connection
from perf.isolation import isolated_ray

_NODE = {"num_cpus": 1, "object_store_memory": 200 << 20}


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
