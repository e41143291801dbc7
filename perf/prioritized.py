"""A prioritized sample and the update of its rows' priorities, in each library."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numba
import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

import headrace as hr
from perf.benchmark import Measure, Unavailable, check
from perf.buffers import fill_cpprb, fill_headrace, start_torchrl
from perf.data import Workload, check_batch, check_draws, columns_of
from perf.timing import per_await, per_call, wait

ALPHA, BETA = 0.6, 0.4


def _priorities(work: Workload) -> np.ndarray:
    return np.random.default_rng(0).uniform(0.1, 2, work.batch).astype(np.float32)


def _check(
    work: Workload,
    sample: Callable[[], tuple[TensorDictBase, Any]],
    update: Callable[[Any, np.ndarray], object],
) -> None:
    """Batches are whole rows, and rows given a huge priority fill the next batch."""
    check_draws(lambda: sample()[0], work.data, work.batch)
    batch, index = sample()
    favoured = check_batch(batch, work.data, work.batch)
    update(index, np.full(work.batch, 1e10, np.float32))
    drawn = check_batch(sample()[0], work.data, work.batch)
    check(torch.isin(drawn, favoured).float().mean() > 0.9, "priorities have no effect")
    update(index, np.ones(work.batch, np.float32))


@numba.njit
def _descend(tree: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Walks all draws down a level at a time, so that their cache misses overlap."""
    leaves = len(tree) // 2
    nodes, masses = np.ones(len(shares), np.int64), shares * tree[1]
    while nodes[0] < leaves:
        for i in range(len(nodes)):
            left = tree[2 * nodes[i]]
            right = masses[i] >= left
            masses[i] -= left * right
            nodes[i] = 2 * nodes[i] + right
    return nodes - leaves


@numba.njit
def _assign(tree: np.ndarray, index: np.ndarray, priorities: np.ndarray) -> None:
    nodes = index + len(tree) // 2
    for i in range(len(nodes)):
        tree[nodes[i]] = priorities[i] ** ALPHA
    while nodes[0] > 1:
        for i in range(len(nodes)):
            nodes[i] //= 2
            tree[nodes[i]] = tree[2 * nodes[i]] + tree[2 * nodes[i] + 1]


def bare(work: Workload, stack: ExitStack) -> Measure:
    """A compiled sum tree and a gather, with no importance weights and no locks."""
    tree = np.zeros(2 << (work.rows - 1).bit_length())
    _assign(tree, np.arange(work.rows), np.ones(work.rows, np.float32))
    columns, random = columns_of(work.data).items(), np.random.default_rng(0).random
    priorities = _priorities(work)

    def sample() -> tuple[dict[object, np.ndarray], np.ndarray]:
        index = _descend(tree, random(work.batch))
        return {key: column.take(index, 0) for key, column in columns}, index

    def sample_tensordict() -> tuple[TensorDict, np.ndarray]:
        batch, index = sample()
        return TensorDict(batch, [work.batch]), index

    _check(work, sample_tensordict, lambda index, new: _assign(tree, index, new))
    return per_call(lambda: _assign(tree, sample()[1], priorities))


def headrace(work: Workload, stack: ExitStack) -> Measure:
    buffer = fill_headrace(stack, work.data, sampler=hr.Prioritized(ALPHA, BETA))
    priorities = torch.from_numpy(_priorities(work))

    def sample() -> tuple[TensorDictBase, torch.Tensor]:
        batch = wait(buffer.sample(work.batch))
        return batch, batch["index"]

    async def sample_and_update() -> None:
        batch = await buffer.sample(work.batch)
        await buffer.update_priority(batch["index"], priorities)

    _check(work, sample, lambda i, new: wait(buffer.update_priority(i, torch.from_numpy(new))))
    return per_await(sample_and_update)


def cpprb(work: Workload, stack: ExitStack) -> Measure:
    buffer, as_tensordict = fill_cpprb(work.data, "PrioritizedReplayBuffer", alpha=ALPHA)
    priorities = _priorities(work)

    def sample() -> tuple[TensorDictBase, np.ndarray]:
        batch = buffer.sample(work.batch, beta=BETA)
        return as_tensordict(batch), batch["indexes"].copy()

    def sample_and_update() -> None:
        buffer.update_priorities(buffer.sample(work.batch, beta=BETA)["indexes"], priorities)

    _check(work, sample, buffer.update_priorities)
    return per_call(sample_and_update)


def torchrl(work: Workload, stack: ExitStack) -> Measure:
    try:
        import torchrl._torchrl  # noqa: F401
        from torchrl.data import PrioritizedSampler
    except ImportError as error:
        message = f"its compiled priority tree doesn't load with torch {torch.__version__}"
        raise Unavailable(message) from error
    sampler = PrioritizedSampler(work.rows, ALPHA, BETA)
    buffer = start_torchrl(stack, "local", work.rows, sampler=sampler, batch_size=work.batch)
    buffer.extend(work.data)
    priorities = torch.from_numpy(_priorities(work))

    def sample() -> tuple[TensorDictBase, torch.Tensor]:
        batch, info = buffer.sample(return_info=True)
        return batch, info["index"]

    _check(work, sample, lambda index, new: buffer.update_priority(index, torch.from_numpy(new)))
    return per_call(lambda: buffer.update_priority(sample()[1], priorities))
