"""Steps and envs are shared out evenly."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.control.budget import Budget, Grant, whole_rollouts
from headrace.control.routing import env_shards


@given(st.integers(0, 500), st.lists(st.integers(1, 40), min_size=1, max_size=5), st.booleans())
def test_quotas_are_the_fewest_whole_rollouts_that_make_the_steps(steps, sizes, in_rounds):
    quotas = whole_rollouts(steps, sizes, in_rounds=in_rounds)
    rollouts = [quota / size for quota, size in zip(quotas, sizes, strict=True)]
    assert all(count.is_integer() for count in rollouts)
    assert max(rollouts) - min(rollouts) <= (0 if in_rounds else 1)
    assert 0 <= sum(quotas) - steps < (sum(sizes) if in_rounds else max(sizes))


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 8)), min_size=1, max_size=5),
    st.lists(st.sampled_from("abc"), min_size=1, max_size=5),
)
def test_every_shard_gets_an_env_if_there_are_enough(collectors, shards):
    lanes, counts = env_shards(collectors, shards), [count for _, count in collectors]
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
    assert env_shards(collectors, shards) == lanes


@given(
    st.integers(1, 400), st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9))), st.booleans()
)
def test_the_grants_add_up_to_the_budget_as_collectors_come_and_go(rollouts, moves, divisible):
    budget, active = Budget(8 * rollouts, 0, 4, divisible=divisible), [Grant(2)]
    for move, number in [(3, 0), *moves]:
        grant = active[number % len(active)]
        if move == 0:
            active.append(Grant(2))
        elif move == 1 and len(active) > 1:
            active.remove(grant)
            budget.forget(grant)
        elif move == 2:  # It stores some rollouts, and agrees to give back what it was asked for.
            grant.position = min(grant.limit, grant.position + 8 * number)
            grant.end_at(max(grant.target, grant.position))
        budget.share_out(list(active))
        left = sum(grant.limit - grant.position for grant in active)
        assert budget.stored + left == budget.total == 8 * rollouts
