"""Steps and envs are shared out evenly, and a lack of room is reported."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import headrace as hr
from headrace import placement
from tests.faults import counter


@given(st.integers(0, 500), st.lists(st.integers(1, 40), min_size=1, max_size=5), st.booleans())
def test_quotas_are_the_fewest_whole_rollouts_that_make_the_steps(steps, sizes, in_rounds):
    quotas = placement.quotas(steps, sizes, in_rounds=in_rounds)
    rollouts = [quota / size for quota, size in zip(quotas, sizes, strict=True)]
    assert all(count.is_integer() for count in rollouts)
    assert max(rollouts) - min(rollouts) <= (0 if in_rounds else 1)
    assert 0 <= sum(quotas) - steps < (sum(sizes) if in_rounds else max(sizes))


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 8)), min_size=1, max_size=5),
    st.lists(st.sampled_from("abc"), min_size=1, max_size=5),
)
def test_every_shard_gets_an_env_if_there_are_enough(collectors, shards):
    lanes, counts = placement.lanes(collectors, shards), [count for _, count in collectors]
    if sum(counts) < len(shards):
        assert lanes is None
    else:
        assert [len(own) for own in lanes] == counts
        assert {shard for own in lanes for shard in own} == set(range(len(shards)))


@pytest.mark.parametrize(
    ("collectors", "shards", "lanes"),
    [
        ([("a", 2), ("b", 2)], "ba", [[1, 1], [0, 0]]),
        ([("a", 2), ("a", 2), ("a", 2)], "aa", [[0, 0], [0, 1], [1, 1]]),
        ([("a", 2), ("c", 2)], "ab", [[0, 0], [1, 1]]),
        ([("a", 4)], "ab", [[0, 0, 1, 1]]),
    ],
    ids=["own node", "evenly", "a node without shards", "a node without collectors"],
)
def test_envs_go_to_their_own_nodes_shards_where_they_can(collectors, shards, lanes):
    assert placement.lanes(collectors, shards) == lanes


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
