"""With no address, Headrace joins the cluster that the user started, if it still runs."""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import headrace as hr
from headrace.actors.runtime import cluster, ray_connection
from perf.isolation import isolated_ray
from tests.faults import ended, outputs, program, until

WHICH_CLUSTER = """
    import headrace as hr
    from headrace.actors.runtime import ray_connection

    try:
        with hr.Ray():
            print("private" if ray_connection.private_cluster() else "joined")
    except hr.HeadraceError as error:
        print(error)
"""


def which_cluster():
    with program(WHICH_CLUSTER) as user:
        output, errors = outputs(user)
    assert user.returncode == 0, errors
    return output.strip()


@pytest.fixture
def address_file(monkeypatch):
    """Where `ray start` records its cluster. Ray contacts nothing outside meanwhile."""
    with isolated_ray() as environment:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("RAY_ADDRESS", raising=False)
        yield Path(environment["RAY_TMPDIR"], "ray", "ray_current_cluster")


@contextlib.asynccontextmanager
async def ray_start(address_file):
    """Yields a new cluster's address. It is killed on the way out, so its file stays."""
    options = (
        "start --head --block --node-ip-address=127.0.0.1 --port=0 --min-worker-port=0 "
        "--max-worker-port=0 --dashboard-agent-listen-port=0 --include-dashboard=false "
        "--num-cpus=0 --object-store-memory=100000000"
    )
    command = [sys.executable, "-m", "ray.scripts.scripts", *options.split()]
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as head:
        try:
            await until(lambda: ended(head) or (address_file.exists() and address_file.read_text()))
            yield address_file.read_text()
        finally:
            processes = [head, *head.children(recursive=True)]
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            await until(lambda: all(map(ended, processes)))


async def test_the_cluster_of_ray_start_is_joined_only_while_it_runs(address_file, monkeypatch):
    async with ray_start(address_file) as address:
        assert which_cluster() == "joined"
        assert cluster.listening(address)

        monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 64)
        refusal = which_cluster()
        assert f"Could not connect to Ray at {address}" in refusal
        assert "`ray start`" in refusal
        assert "'local'" in refusal

    assert address_file.read_text() == address
    assert ray_connection.users_cluster() is None


def test_an_address_that_a_killed_cluster_left_is_not_contacted(address_file):
    address_file.parent.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        address_file.write_text(f"127.0.0.1:{stranger.getsockname()[1]}")
        assert which_cluster() == "private"
        stranger.setblocking(False)
        with pytest.raises(BlockingIOError):
            stranger.accept()


def test_a_dead_cluster_in_ray_address_is_an_error_that_names_the_variable(monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(hr.OptionError, match=r"No Ray cluster answers.*RAY_ADDRESS.*'local'"):
            hr.Ray().acquire()
