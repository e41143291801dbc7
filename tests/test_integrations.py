"""The manual's programs for torchrun, Ray Tune and notebooks, each run as its reader would."""

import os
import re
import socket
import subprocess
import sys

import pytest
from jupyter_client.manager import start_new_kernel

from tests.manual import BLOCK, ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


def blocks(page, language):
    text = (ROOT / "docs/how-to" / page).read_text()
    return [code for found, code in BLOCK.findall(text) if found == language]


def output_of(page, name, folder, *launcher):
    (program,) = [code for code in blocks(page, "python") if code.startswith(f"# {name}\n")]
    (folder / "program.py").write_text(
        program.replace("[0.01, 0.1]", "[0.1]")
    )  # One trial will do.
    ended = subprocess.run(
        [sys.executable, *launcher, "program.py"],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def test_two_ddp_ranks_end_together_with_the_same_weights(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = f"--master-port={free.getsockname()[1]}"
    printed = output_of(
        "more-learners.md",
        "ranks.py",
        tmp_path,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        port,
    )
    first, second = re.findall(r"rank \d: (\d+) updates, bias (\S+)", printed)
    assert first == second
    assert int(first[0]) >= 4 * 4096 // 512 - 1


def test_each_trial_of_ray_tune_runs_a_pipeline(tmp_path):
    assert "errors: 0 best: {'lr': 0.1}" in output_of("clusters.md", "search.py", tmp_path)


def test_a_notebook_runs_cell_by_cell_and_outlasts_an_interrupt(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    kernel, client = start_new_kernel(cwd=tmp_path)
    printed = []

    def show(message):
        printed.append(text := message["content"].get("text", ""))
        if "waiting" in text:
            kernel.interrupt_kernel()

    def error_of(cell):
        reply = client.execute_interactive(cell, output_hook=show, stop_on_error=False)["content"]
        return reply.get("ename") and (reply["ename"], reply["evalue"])

    try:
        start, *cells = blocks("watch.md", "ipython")
        assert not error_of(start)
        assert error_of("print('waiting', flush=True); pipe.join()")[0] == "KeyboardInterrupt"
        assert [error_of(cell) for cell in cells] == [None] * 3
    finally:
        client.stop_channels()
        kernel.shutdown_kernel()
    assert "torch.Size([32]) (100, 100)\n" in "".join(printed)
    assert "torch.Size([8])\n" in "".join(printed)
