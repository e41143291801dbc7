"""Ray's options for actors, and what happens when there is no room for one."""

import os
import signal
import threading

import pytest

import headrace as hr
from tests.faults import counter


def test_direct_sampling_must_be_a_bool():
    with pytest.raises(hr.OptionError, match="direct_sampling must be True or False"):
        hr.Ray(direct_sampling="yes")


@pytest.mark.parametrize("option", ["name", "lifetime", "max_restarts"])
def test_ray_options_that_headrace_manages_are_refused(option):
    with pytest.raises(hr.OptionError, match=f"collector_options can't set '{option}'"):
        hr.Ray(collector_options={option: 1})


@pytest.fixture(scope="module")
def two_cpus():
    with hr.Ray("local", init_options={"num_cpus": 2}) as runtime:
        yield runtime


async def test_two_cpus_run_four_collectors_and_two_shards(two_cpus):
    buffer = hr.ReplayBuffer(4096, shards=2)
    options = {"num_collectors": 4, "total_steps": 4096, "runtime": two_cpus}
    async with hr.Pipeline(counter, buffer=buffer, **options) as pipe:
        await pipe.join()
        stats = await pipe.stats()
    assert stats.buffer.shard_sizes == (2048, 2048)
    assert len({actor.pid for actor in stats.actors}) == 6


async def test_a_shortfall_is_reported_with_what_was_asked_and_what_is_free(two_cpus):
    runtime = hr.Ray(collector_options={"num_cpus": 1})
    with pytest.raises(hr.OptionError, match=r"no room for collector \d.* 1 CPU, and 0 is free"):
        await hr.Pipeline(counter, num_collectors=3, runtime=runtime).start()


async def test_an_option_that_ray_does_not_know_is_named(two_cpus):
    with pytest.raises(hr.OptionError, match=r"collector_options.*num_cups"):
        await hr.Pipeline(counter, runtime=hr.Ray(collector_options={"num_cups": 1})).start()


class Surroundings:
    def __init__(self):
        signal.signal(signal.SIGABRT, signal.SIG_DFL)  # As Isaac Lab does.

    async def look(self, copy):
        copy()
        on_main_thread = threading.get_native_id() == os.getpid()
        return on_main_thread, os.getcwd(), os.environ.get("SET_LATE")


@pytest.mark.parametrize("role", ["collector", "evaluator"])
@pytest.mark.parametrize("options", [None, {"runtime_env": {"env_vars": {"OTHER": "1"}}}])
async def test_envs_get_the_main_thread_and_the_users_folder_and_variables(
    ray_runtime, role, options, tmp_path, monkeypatch
):
    monkeypatch.setenv("SET_LATE", "yes")
    runtime = hr.Ray(collector_options=options)
    actor = await runtime.spawn(role, Surroundings)
    try:
        monkeypatch.chdir(tmp_path)
        copy = runtime.copier(None, "Nothing")
        assert await actor.call(Surroundings.look, copy) == (True, str(tmp_path), "yes")
    finally:
        actor.kill()
