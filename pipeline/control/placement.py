"""Sharing out a run: steps among collectors, and collectors' envs among shards."""

from collections.abc import Sequence

from headrace.actors.policy.weights import UNLIMITED


def quotas(steps: int | None, sizes: Sequence[int], *, in_rounds: bool) -> list[int]:
    """Each collector's steps: whole rollouts of its size, in turn, until they make `steps`."""
    if steps is None:
        return [UNLIMITED] * len(sizes)
    rounds, rest = divmod(max(steps, 0), sum(sizes))
    shares, extra_round = [], in_rounds and rest > 0
    for size in sizes:
        shares.append(size * (rounds + (extra_round or rest > 0)))
        rest -= size
    return shares


def env_shards(
    collectors: Sequence[tuple[str, int]], shards: Sequence[str]
) -> list[list[int]] | None:
    """A shard for each env of each collector, given as (node, envs). `shards` has their nodes.

    Envs go to their own node's shards, evenly and in runs. Those on a node with none go to the
    emptiest shards, and a shard that is left without any takes some from the fullest. None means
    that there are fewer envs than shards, so whole episodes have to be placed instead.
    """
    nodes = [node for node, count in collectors for _ in range(count)]
    if len(nodes) < len(shards):
        return None
    owned: list[list[int]] = [[] for _ in shards]
    for node in dict.fromkeys(shards):
        envs = [env for env, where in enumerate(nodes) if where == node]
        local = [shard for shard, where in enumerate(shards) if where == node]
        for place, env in enumerate(envs):
            owned[local[place * len(local) // len(envs)]].append(env)
    for env, node in enumerate(nodes):
        if node not in shards:
            min(owned, key=len).append(env)
    starved = [envs for envs in owned if not envs]
    while starved and len(max(owned, key=len)) > len(poorest := min(starved, key=len)) + 1:
        poorest.append(max(owned, key=len).pop())
    shard_of = iter(sorted((env, shard) for shard, envs in enumerate(owned) for env in envs))
    return [[next(shard_of)[1] for _ in range(count)] for _, count in collectors]
