"""However the driver ends, nothing stays; and any kind of event loop will do."""

import asyncio
import os
import signal
from pathlib import Path

import psutil
import pytest
import uvloop

import headrace as hr
from tests.envs import assert_transitions
from tests.faults import DEADLINE, EPISODE, counter, ended, outputs, program, said, until

DRIVER = """
    import asyncio, pathlib, signal, sys, time
    import headrace as hr
    from headrace.actors.runtime import ray_connection
    from tests.envs import Counter

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    folder, seconds = pathlib.Path(sys.argv[1]), float(sys.argv[2])

    class SlowToClose(Counter):
        def close(self):
            time.sleep(seconds)
            (folder / str(self.name)).touch()

    pipe = hr.Pipeline(
        SlowToClose,
        buffer=hr.ReplayBuffer(1000, samples_per_insert=1),
        envs_per_collector=2,
        runtime=hr.Inline() if "inline" in sys.argv else hr.Ray("local"),
    )

    async def main():
        await pipe.start()
        await pipe.sample(1)
        if cluster := ray_connection.private_cluster():
            print(cluster.folder)
        if await asyncio.to_thread(input) == "join":
            async with pipe:
                print("joining")
                await pipe.join()

    asyncio.run(main())
"""


class Traces:
    """What a driver has running. Its shared memory has no name, and ends with these processes."""

    def __init__(self, driver):
        self.folder = Path(said(driver))
        self.processes = psutil.Process(driver.pid).children(recursive=True)
        assert self.folder.is_dir()
        assert any("HeadraceActor" in "".join(p.cmdline()) for p in self.processes if not ended(p))

    def gone(self):
        return all(map(ended, self.processes)) and not self.folder.exists()


def test_ctrl_c_closes_every_slow_env_and_leaves_nothing(tmp_path):
    with program(DRIVER, tmp_path, 2) as driver:
        traces = Traces(driver)
        print("join", file=driver.stdin, flush=True)
        said(driver)
        os.killpg(driver.pid, signal.SIGINT)
        assert driver.wait(DEADLINE) == -signal.SIGINT
        assert driver.stderr.read().splitlines()[-1] == "KeyboardInterrupt"
    assert len(list(tmp_path.iterdir())) == 4
    assert traces.gone()


def test_a_driver_that_exits_without_closing_still_closes_its_envs(tmp_path):
    with program(DRIVER, tmp_path, 0, "inline") as driver:
        assert outputs(driver, "exit\n") == ("", "")
        assert driver.returncode == 0
    assert len(list(tmp_path.iterdir())) == 4


async def test_a_killed_driver_leaves_no_process_memory_or_folder(tmp_path):
    with program(DRIVER, tmp_path, 0) as driver:
        traces = Traces(driver)
        maps = Path(f"/proc/{driver.pid}/maps").read_text().splitlines()
        shared = [line.split(maxsplit=5)[-1] for line in maps if " rw-s " in line]
        driver.kill()
        await until(traces.gone)
    assert any("headrace" in name for name in shared)
    assert not any(map(os.path.exists, shared))


async def _sample():
    async with hr.Pipeline(counter, buffer=hr.ReplayBuffer(256), runtime=hr.Inline()) as pipe:
        return await pipe.sample(8)


async def _sample_without_await():
    with hr.sync.Pipeline(counter, buffer=hr.ReplayBuffer(256), runtime=hr.Inline()) as pipe:
        return pipe.sample(8)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("main", [_sample, _sample_without_await], ids=["awaited", "notebook"])
def test_any_event_loop_will_do(run, main):
    assert_transitions(run(main()), EPISODE)
