"""The private cluster keeps to itself, and connecting leaves the caller's process as it was."""

import ipaddress
import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import headrace as hr
from headrace.actors.runtime import cluster, ray_connection
from tests.faults import DEADLINE, ended, outputs, program


def test_connecting_leaves_the_callers_process_as_it_was():
    source = """
        import asyncio, gc, logging, os, random, signal, sys
        import numpy, torch
        import headrace as hr

        assert "ray" not in sys.modules
        caught = []
        signal.signal(signal.SIGTERM, lambda *_: caught.append(1))

        def state():
            root, mark = logging.getLogger(), len(caught)
            signal.raise_signal(signal.SIGTERM)
            return {
                "sigterm reaches its handler": len(caught) - mark,
                "signals": [signal.getsignal(s) for s in (signal.SIGTERM, signal.SIGINT)],
                "random": random.getstate(),
                "numpy": numpy.random.get_state()[1].tolist(),
                "torch": (torch.get_rng_state().tolist(), torch.get_num_threads()),
                "excepthook": sys.excepthook,
                "collects garbage": gc.isenabled(),
                "logging": (root.level, list(root.handlers), logging.getLogRecordFactory()),
                "loop policy": asyncio.get_event_loop_policy(),
            }

        def changed():
            return [name for name, value in state().items() if value != before[name]]

        before = state()
        with hr.sync.ReplayBuffer(8, runtime=hr.Ray("local")):
            assert not changed(), changed()
        assert not changed(), changed()
        with hr.Ray("local"):
            assert not changed(), changed()
        assert not changed(), changed()
        assert "RAY_AUTH_TOKEN" not in os.environ
    """
    with program(source) as caller:
        assert outputs(caller) == ("", "")
        assert caller.returncode == 0


@pytest.mark.parametrize(
    ("address", "remedy"), [("ray://127.0.0.1:1", "Ray Client"), ("no-port", "HOST:PORT")]
)
def test_an_address_that_cannot_work_is_refused(address, remedy):
    with pytest.raises(hr.OptionError, match=remedy):
        hr.Ray(address).acquire()


def test_an_address_where_nothing_listens_is_refused_at_once():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(hr.OptionError, match="No Ray cluster answers"):
            hr.Ray(f"127.0.0.1:{unused.getsockname()[1]}").acquire()


def test_a_port_that_is_not_rays_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as dashboard, ThreadPoolExecutor(1) as pool:
        dashboard.settimeout(DEADLINE)
        joining = pool.submit(hr.Ray(f"127.0.0.1:{dashboard.getsockname()[1]}").acquire)
        while True:
            with dashboard.accept()[0] as connection:
                if connection.recv(1024):
                    connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
                    break
        with pytest.raises(hr.OptionError, match="doesn't answer as Ray does"):
            joining.result()


def _is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


async def test_the_private_cluster_uses_loopback_only(ray_runtime):
    async with hr.ReplayBuffer(8, runtime=ray_runtime):
        driver, ends = psutil.Process(), set()
        for process in [driver, *driver.children(recursive=True)]:
            try:
                sockets, name = process.net_connections("inet"), process.name()
            except psutil.NoSuchProcess:
                continue
            ends |= {(name, end.ip) for s in sockets for end in (s.laddr, s.raddr) if end}
    assert {"gcs_server", "raylet"} <= {name for name, _ in ends}
    assert [end for end in ends if not _is_loopback(end[1])] == []


def test_the_private_cluster_runs_no_autoscaler_no_log_monitor_and_no_dashboard(ray_runtime):
    children = psutil.Process().children(recursive=True)
    commands = [" ".join(child.cmdline()) for child in children if not ended(child)]
    assert any("gcs_server" in command for command in commands)
    programs = [command.split(" --")[0] for command in commands]
    assert not any("monitor.py" in name or "dashboard.py" in name for name in programs)


def test_workers_have_the_users_home_and_the_head_one_that_keeps_it_quiet(ray_runtime):
    ray = ray_connection.import_ray()
    assert ray.get(ray.remote(lambda: Path.home()).remote()) == Path.home()
    children = [child for child in psutil.Process().children(recursive=True) if not ended(child)]
    (head,) = [child for child in children if child.name() == "gcs_server"]
    assert Path(head.environ()["HOME"]) == ray_connection.private_cluster().folder / "home"


def test_the_private_cluster_admits_only_its_token(ray_runtime):
    access = ray_connection.private_cluster()
    assert access in cluster.running()
    assert stat.S_IMODE(access.folder.stat().st_mode) == 0o700
    source = """
        import os, sys
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=input())
        import ray
        try:
            ray._raylet.GcsClient(sys.argv[1], sys.argv[2]).internal_kv_get(b"key", timeout=30)
            print("admitted")
        except ray.exceptions.AuthenticationError:
            print("refused")
    """
    identity = ray_connection.import_ray()._private.worker.global_worker.gcs_client.cluster_id.hex()
    for token, answer in ((access.token, "admitted"), ("0" * 64, "refused")):
        with program(source, access.address, identity) as client:
            output, errors = client.communicate(token, DEADLINE)
            assert output.splitlines()[-1:] == [answer], errors


def test_a_process_joins_one_cluster(ray_runtime):
    with hr.Ray(), hr.Ray("local"), hr.Ray(ray_connection.private_cluster().address):
        assert ray_connection.connected()
    with pytest.raises(hr.OptionError, match="one cluster a process"):
        hr.Ray("127.0.0.1:1").acquire()
    assert ray_connection.connected()


@pytest.mark.slow
def test_an_untested_release_of_ray_works_without_its_private_names():
    source = """
        import headrace as hr
        from headrace.actors.runtime import cluster, ray_private

        ray_private.TESTED = ("0.0.",)
        untested = "import headrace.actors.runtime.ray_private as p; p.TESTED = ('0.0.',); "
        cluster._HELPER = cluster._HELPER.replace("import {module}", untested + "import {module}")
        options = {"num_collectors": 1, "total_steps": 1, "runtime": hr.Ray("local")}
        with hr.sync.Pipeline("CartPole-v1", **options) as pipe:
            print(len(list(pipe.rollouts())))
        try:
            hr.Ray("local").acquire()
        except hr.OptionError as error:
            print("install ray==" in str(error))
    """
    with program(source) as caller:
        assert outputs(caller)[0].split() == ["1", "True"]
