"""The program of the how-to runs through `ray job submit`."""

import importlib.util
import os
import subprocess
import sys

import pytest

from perf.isolation import isolated_ray
from tests.cluster import free_port, ray_start
from tests.manual import ROOT, programs_in

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(400),
    pytest.mark.skipif(not importlib.util.find_spec("aiohttp_cors"), reason="needs ray[default]"),
]


def test_the_how_tos_program_runs_as_a_ray_job(tmp_path):
    (tmp_path / "train.py").write_text(programs_in(ROOT / "docs/how-to/clusters.md")[0])
    port = free_port()
    options = ["--port=0", "--num-cpus=2", f"--dashboard-port={port}", "--dashboard-host=127.0.0.1"]
    options += [f"--ray-client-server-port={free_port()}"]
    options += [f"--dashboard-agent-listen-port={free_port()}"]
    submit = [sys.executable, "-m", "ray.scripts.scripts", "job", "submit"]
    submit += [f"--address=http://127.0.0.1:{port}", "--working-dir=.", "--", "python", "train.py"]
    with isolated_ray() as own:
        own["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        with ray_start(own, *options):
            job = subprocess.run(
                submit, cwd=tmp_path, env=inherited | own, capture_output=True, text=True
            )
    assert job.returncode == 0, job.stdout + job.stderr
    assert "collector 2" in job.stdout
    assert "shard 1" in job.stdout
