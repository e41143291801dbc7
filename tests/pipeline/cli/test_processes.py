"""The commands as a shell runs them, on Ray."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest

import headrace as hr

ROOT = Path(__file__).parents[3]
# -P leaves the current folder off the import path, as the installed script does.
SCRIPT = [sys.executable, "-P", "-m", "headrace"]


@contextlib.contextmanager
def launched(command, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*SCRIPT, *command.split()], **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)


@pytest.mark.parametrize("command", [[], ["run"], ["eval"], ["serve"], ["status"]], ids=str)
def test_help_imports_nothing_slow(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "headrace", *command, "--help"]
    shown = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in shown.stderr.splitlines()}
    assert "usage" in shown.stdout
    assert "tyro" in imported
    assert not imported & {"torch", "ray", "gymnasium", "numpy"}


@pytest.mark.timeout(400)
def test_cartpole_is_solved_with_one_object_on_stdout_and_no_noise(tmp_path):
    with launched("run --env CartPole-v1 --json", cwd=tmp_path) as process:
        out, err = process.communicate()
    assert process.returncode == 0, err
    result = json.loads(out)
    assert result["eval_return"] >= 475
    lines = [line for line in err.splitlines() if "has waited" not in line]  # On a busy machine.
    assert all(line.startswith(("Starting", "DQN on", "0:")) for line in lines), err


def test_a_refused_run_ends_the_cluster_that_it_started_early(project):
    (project / "spy.py").write_text(
        "import json, pathlib, psutil\n"
        "def make_env():\n"
        "    [host] = psutil.Process().children()\n"
        "    pathlib.Path('host').write_text(json.dumps([host.pid, host.cmdline()[-2]]))\n"
        "    raise ValueError('no licence')\n"
    )
    with launched("run --env spy:make_env") as process:
        _, err = process.communicate()
    assert process.returncode == 2, err
    assert "no licence" in err
    pid, folder = json.loads((project / "host").read_text())
    assert Path(folder).name.startswith("headrace-")
    assert not Path(folder).exists()
    assert not psutil.pid_exists(pid)


def test_sigterm_saves_a_users_run_and_it_resumes(project, headrace):
    command = (
        "run --env lab:make_env --policy lab:make_network --num-collectors 1 --run-dir a "
        "--total-steps 100000000 --checkpoint-interval 1 --json"
    )
    with launched(command) as process:
        wait_for((project / "a/checkpoint").exists, process)
        process.terminate()
        out, err = process.communicate()
    assert process.returncode == 128 + signal.SIGTERM, err
    assert "Traceback" not in err
    stopped = json.loads(out)
    assert stopped["stopped_by"] == "signal"

    budget = stopped["steps"] + 2_048
    status, out, err = headrace(f"run --resume a --runtime inline --total-steps {budget} --json")
    assert status == 0, err
    resumed = json.loads(out)
    assert resumed["steps"] == budget
    assert resumed["updates"] > stopped["updates"]


def test_two_learners_and_status_attach_to_a_served_pipeline(tmp_path, headrace):
    name = f"[bold]{uuid.uuid4().hex}"
    command = (
        f"serve --name {name} --policy examples.two_learners:make_policy --num-collectors 1 "
        f"--samples-per-insert 16 --run-dir {tmp_path} --json"
    )
    with launched(command, cwd=ROOT, start_new_session=True) as server:
        assert f"Serving CartPole-v1 as {name}\n" in server.stderr
        example = [sys.executable, "examples/two_learners.py", "--name", name, "--updates", "32"]
        learned = subprocess.check_output(example, cwd=ROOT, text=True)
        status = json.loads(headrace(f"status {name} --json").out)
        os.killpg(server.pid, signal.SIGINT)  # As a terminal sends Ctrl-C.
        out, err = server.communicate()

    assert sorted(line.split()[-1] for line in learned.splitlines()) == ["4", "8"]
    assert (status["name"], status["state"], status["policy_version"]) == (name, "running", 2)
    assert status["buffer"]["sampled"] >= 2 * 32 * 128
    assert server.returncode == 128 + signal.SIGINT, err
    assert json.loads(out)["steps"] >= status["steps"]
    assert (tmp_path / "checkpoint").exists()


@pytest.mark.slow
def test_a_buffer_with_no_env_is_served_and_saved(tmp_path):
    name = uuid.uuid4().hex
    rows = "{'x': [torch.ones(n) for n in (1, 2, 3)], 'policy_version': torch.zeros(3).long()}"
    write = f"import torch, headrace as hr; hr.sync.connect({name!r}).extend({rows})"
    flags = f"--name {name} --queue --ragged x --max-staleness 1 --run-dir {tmp_path} --json"
    with launched(f"serve --env none {flags}") as server:
        assert f"Serving a buffer as {name}\n" in server.stderr
        subprocess.run([sys.executable, "-c", write], check=True)
        server.terminate()
        out, err = server.communicate()
    assert (server.returncode, json.loads(out)["size"]) == (128 + signal.SIGTERM, 3), err
    assert hr.sync.read_checkpoint(tmp_path / "checkpoint").size == 3
