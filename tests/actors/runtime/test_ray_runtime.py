"""Ray's options for actors, and what happens when there is no room for one."""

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
