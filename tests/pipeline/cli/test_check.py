"""`headrace check`: its paths on stand-in cards, and its runner on paths that go wrong."""

import json
import sys

import psutil
import pytest

import headrace as hr
from headrace.cli import check as runner
from headrace.cli import check_paths as paths
from headrace.cli import main
from headrace.cli.check_paths import CheckError
from headrace.storage.columns import device as device_ring
from tests.buffers import use_device_ring
from tests.cards import cards as cards

# Stands in for a path's process, on a machine with two GPUs.
SCRIPT = """
import json, os, signal, sys, time
result, _, *path = sys.argv[1:]
if path == ["Ray", "cpu"]:
    print(os.getpid(), flush=True)
    time.sleep(600)
if path == ["pinned memory", "cuda:0"]:
    print("illegal [bold]access", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
outcome = ["failed", "No IPC."] if path == ["GPU storage", "cuda:1"] else ["passed", "fast"]
json.dump(outcome if path else ["passed", ["A", "B"]], open(result, "w"))
"""


@pytest.fixture
def brief(monkeypatch):
    for name, value in {"_SECONDS": 0.01, "_CAPACITY": 128, "_BATCH": 4}.items():
        monkeypatch.setattr(paths, name, value)


@pytest.mark.parametrize("path", runner.GPU_PATHS)
@pytest.mark.usefixtures("brief")
async def test_each_gpu_path_passes_on_a_card_and_uses_no_other(path, cards, monkeypatch):
    monkeypatch.setattr(paths, "_ray", hr.Inline)
    assert paths.find_gpus() == ["Stand-in"] * 2
    assert (await paths.run(path, "cuda:1")).endswith("rows/s sampled")
    assert cards.contexts == {1}


@pytest.mark.usefixtures("brief", "cards")
async def test_one_wrong_bit_fails_a_path(monkeypatch):
    def flipping(selection, leaf, target):
        copy(selection, leaf, target)
        if leaf.field.nbytes > 1000:
            target[:, -1] ^= 1

    copy = device_ring._Selection.copy
    monkeypatch.setattr(device_ring._Selection, "copy", flipping)
    monkeypatch.setattr(paths, "_ray", hr.Inline)
    with pytest.raises(CheckError, match="'observation' differs"):
        await paths.run("GPU storage", "cuda:1")


@pytest.mark.slow
@pytest.mark.usefixtures("brief", "ray_runtime")
async def test_the_storage_path_passes_across_processes_on_the_device_ring(monkeypatch):
    use_device_ring(monkeypatch)
    assert (await paths.run("GPU storage", "cpu")).endswith("rows/s sampled")


def test_a_paths_error_is_its_cause(cards, monkeypatch, tmp_path):
    monkeypatch.setattr(paths.signal, "alarm", lambda seconds: None)
    cards.refusal = 2
    paths.main(str(tmp_path / "result"), "60", "pinned memory", "cuda:1")
    status, cause = json.loads((tmp_path / "result").read_text())
    assert (status, cause[:18]) == ("failed", "CUDA could not pin")


@pytest.mark.slow
def test_paths_that_hang_crash_or_fail_are_named_and_hold_up_no_other(monkeypatch, capsys):
    monkeypatch.setattr(runner, "_WORKER", (sys.executable, "-S", "-c", SCRIPT))
    assert main(["check", "--timeout", "10"]) == 1
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    failed = sorted(line for line in lines if not line.endswith("passed fast"))
    assert (len(lines), len(failed)) == (8, 3)
    assert failed[0] == "GPU storage cuda:1 failed No IPC."
    assert failed[1].startswith("Ray cpu failed It didn't end within")
    assert failed[2].endswith("killed: Killed. It last printed: illegal [bold]access")
    pid = int(failed[1].split()[-1])
    assert not psutil.pid_exists(pid) or psutil.Process(pid).wait(30) is not None


@pytest.mark.parametrize("timeout", ["0", "-1", "nan", "1e30"])
def test_a_timeout_that_makes_no_sense_is_refused(timeout, capsys):
    assert main(["check", "--timeout", timeout]) == 2
    assert "timeout can't be" in capsys.readouterr().err


def assert_machine_passes(capsys, gpu_status):
    assert main(["check", "--json", "--verbose", "--timeout", "170"]) == 0
    found = {(p["path"], p["status"]) for p in json.loads(capsys.readouterr().out)["paths"]}
    host = {(path, "passed") for path in runner.HOST_PATHS}
    assert found == host | {(path, gpu_status) for path in runner.GPU_PATHS}


@pytest.mark.slow
def test_without_a_gpu_the_hosts_paths_pass_and_the_others_are_skipped(capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert_machine_passes(capsys, "skipped")


@pytest.mark.cuda
def test_every_path_passes_on_every_gpu(capsys):
    pytest.importorskip("ray")
    assert_machine_passes(capsys, "passed")
