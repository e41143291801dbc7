import pytest

from tests.cluster import add_second_node, two_nodes


@pytest.fixture(scope="module")
def shared_cluster():
    with two_nodes() as cluster:
        yield cluster


@pytest.fixture
def nodes(shared_cluster):
    if not shared_cluster.worker_nodes:  # An earlier test has removed it.
        add_second_node(shared_cluster)
    return shared_cluster
